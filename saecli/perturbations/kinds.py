"""The words that a perturbation's file and the settings share. It imports no NumPy."""

from typing import Literal

# One δ; a sticker; one mask and pattern; a network, or an optimisation, run on each image.
Kind = Literal["additive", "patch", "blended", "generator", "iterative"]
PER_IMAGE: tuple[Kind, ...] = ("generator", "iterative")
Loss = Literal["cross-entropy", "margin", "ceiling", "floor"]
PixelRange = Literal["0,1", "-1,1", "0,255"]  # that someone else's δ may be stored for
