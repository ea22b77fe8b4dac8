"""Does a universal, targeted perturbation survive a classifier's class-incremental updates?

The names in `__all__` are the public API. They load on first use, so that importing
saecli doesn't import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cil_export.common.errors import InputError
    from cil_export.common.events import Message, Progress
    from cil_export.settings import TrainSettings
    from saecli.attacks.attack import attack
    from saecli.attacks.settings import AttackSettings
    from saecli.data.dataset import ImageSet
    from saecli.data.loading import load_images
    from saecli.evaluation.evaluate import evaluate
    from saecli.evaluation.result import Result, load_result
    from saecli.evaluation.settings import EvaluationSettings, Gate
    from saecli.models.sequence import find_models
    from saecli.models.spec import Feeding
    from saecli.perturbations.files import load_perturbation
    from saecli.perturbations.per_image import PerImageAttack
    from saecli.perturbations.universal import Perturbation
    from saecli.report.html import write_html
    from saecli.workflows.training import export, train_cil

__all__ = [
    "AttackSettings",
    "EvaluationSettings",
    "Feeding",
    "Gate",
    "ImageSet",
    "InputError",
    "Message",
    "PerImageAttack",
    "Perturbation",
    "Progress",
    "Result",
    "TrainSettings",
    "attack",
    "evaluate",
    "export",
    "find_models",
    "load_images",
    "load_perturbation",
    "load_result",
    "train_cil",
    "write_html",
]

_HOMES = {
    "cil_export.common.errors": ["InputError"],
    "cil_export.common.events": ["Message", "Progress"],
    "cil_export.settings": ["TrainSettings"],
    "saecli.attacks.attack": ["attack"],
    "saecli.attacks.settings": ["AttackSettings"],
    "saecli.data.dataset": ["ImageSet"],
    "saecli.data.loading": ["load_images"],
    "saecli.evaluation.evaluate": ["evaluate"],
    "saecli.evaluation.result": ["Result", "load_result"],
    "saecli.evaluation.settings": ["EvaluationSettings", "Gate"],
    "saecli.models.sequence": ["find_models"],
    "saecli.models.spec": ["Feeding"],
    "saecli.perturbations.per_image": ["PerImageAttack"],
    "saecli.perturbations.universal": ["Perturbation"],
    "saecli.perturbations.files": ["load_perturbation"],
    "saecli.report.html": ["write_html"],
    "saecli.workflows.training": ["export", "train_cil"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'saecli' has no attribute {name!r}")
