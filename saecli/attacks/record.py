"""Where a perturbation is saved, and the curves that are saved with it."""

from pathlib import Path
from typing import Any

import numpy as np

from saecli.attacks.loop import Term
from saecli.attacks.settings import AttackSettings
from saecli.data.names import short_name
from saecli.outputs import file_name

CURVE_POINTS = 300


def destination(out: Path, settings: AttackSettings, key: str) -> Path:
    """In a folder, the key keeps an attack with other settings from replacing this one."""
    if out.suffix == ".safetensors":
        return out
    target = file_name(short_name(settings.target))
    return out / f"{settings.method}-{target}-eps{settings.eps}-{key[:6]}.safetensors"


def curves(terms: list[Term], history: np.ndarray) -> dict[str, Any]:
    """Each term's loss and weighted gradient norm, averaged down to a size fit for metadata."""
    spans = np.array_split(np.arange(len(history)), min(CURVE_POINTS, len(history)))
    means = np.nan_to_num(np.stack([history[span].mean(0) for span in spans]))
    by_term = {
        term.name: {
            quantity: [float(f"{value:.4g}") for value in means[:, position, column]]
            for column, quantity in enumerate(("loss", "gradient_norm"))
        }
        for position, term in enumerate(terms)
    }
    return {"steps": [int(span[-1]) + 1 for span in spans], "terms": by_term}
