"""The kinds of perturbation. Imports nothing heavy."""

from typing import Literal

# One δ; one mask and pattern; a network run on each image; an optimisation run on each image.
Kind = Literal["additive", "blended", "generator", "iterative"]
PER_IMAGE: tuple[Kind, ...] = ("generator", "iterative")
