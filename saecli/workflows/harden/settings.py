"""How long hardening takes. Imports no torch."""

from typing import NamedTuple

from cil_export.common.settings import Preset


class Effort(NamedTuple):
    bank: int  # perturbations
    bank_steps: int
    steps: int
    batch_size: int
    rate: float  # a step's change, as a share of each tensor's size
    images: int
    trial_steps: int  # of the fresh attacks that judge the result


EFFORTS: dict[Preset, Effort] = {
    "quick": Effort(48, 30, 2000, 32, 1e-2, 20_000, 150),
    "paper": Effort(256, 100, 20_000, 128, 1e-2, 500_000, 600),
}
