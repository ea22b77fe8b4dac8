"""Where a perturbation is saved, and the curves that are saved with it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from cil_export.common.errors import InputError
from saecli.attacks.settings import AttackSettings
from saecli.common.names import short_name
from saecli.common.outputs import file_name

CURVE_POINTS = 300


def names_a_file(out: Path, settings: AttackSettings) -> bool:
    """Otherwise it is a folder."""
    wanted = settings.traits.suffix
    if out.suffix in {".safetensors", ".onnx"} - {wanted}:
        raise InputError(f"--method {settings.method} writes a {wanted} file. Rename --out {out}.")
    return out.suffix == wanted


def default_name(settings: AttackSettings, key: str) -> str:
    """The key keeps an attack with other settings from replacing this one."""
    budget = "patch" if settings.patch else f"eps{settings.eps}"
    return f"{settings.method}-{_short(settings.target)}-{budget}-{key}{settings.traits.suffix}"


def pattern_name(target: str, key: str) -> str:
    return f"{_short(target)}-{key[:8]}.safetensors"


def _short(target: str) -> str:
    return file_name("+".join(map(short_name, target.split(" + "))))


def curves(terms: Iterable[str], history: np.ndarray) -> dict[str, Any]:
    """Each term's loss and weighted gradient norm, averaged down to a size fit for metadata."""
    spans = np.array_split(np.arange(len(history)), min(CURVE_POINTS, len(history)))
    means = np.nan_to_num(np.stack([history[span].mean(0) for span in spans]))
    by_term = {
        term: {
            quantity: [float(f"{value:.4g}") for value in means[:, position, column]]
            for column, quantity in enumerate(("loss", "gradient_norm"))
        }
        for position, term in enumerate(terms)
    }
    return {"steps": [int(span[-1]) + 1 for span in spans], "terms": by_term}
