"""Whether an attack's loss has stopped falling."""

import numpy as np

STEPS_BETWEEN_CHECKS = 25
# The share of all progress that the last third of the steps may still have brought.
_TO_STOP = 0.04
_TO_TRUST = 0.15
_FEWEST_TO_STOP = 100
_FEWEST_TO_TRUST = 12


def has_converged(losses: np.ndarray) -> bool:
    """More steps at this rate would be wasted."""
    return len(losses) >= _FEWEST_TO_STOP and _late_share(losses, 0) <= _TO_STOP


def has_levelled(losses: np.ndarray) -> bool:
    """Nothing shows that the attack was cut short."""
    return len(losses) >= _FEWEST_TO_TRUST and _late_share(losses, 2) <= _TO_TRUST


def _late_share(losses: np.ndarray, standard_errors: float) -> float:
    """The late progress is first lowered by so many of its standard errors."""
    _, middle, last = np.array_split(losses, 3)
    noise = np.diff(np.concatenate([middle, last])).std() / np.sqrt(len(last))
    late = middle.mean() - last.mean() - standard_errors * noise
    return 0 if late <= 0 else float(late / max(late, losses[:3].mean() - last.mean()))
