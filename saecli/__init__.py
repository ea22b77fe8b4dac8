"""Does a universal, targeted perturbation survive a classifier's class-incremental updates?

The names in `__all__` are the public API. They load on first use, so that importing
saecli doesn't import torch.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    name: module
    for module, names in {
        "cil_export.catalogue": "register_method",
        "cil_export.common.errors": "InputError",
        "cil_export.common.events": "Message Progress",
        "cil_export.methods.base": "Distilling Method",
        "cil_export.settings": "TrainSettings",
        "saecli.attacks.attack": "attack",
        "saecli.attacks.catalogue": "register_attack",
        "saecli.attacks.declaration": "Attack Recipe",
        "saecli.attacks.settings": "AttackSettings",
        "saecli.attacks.universal": "Term Universal",
        "saecli.data.dataset": "ImageSet",
        "saecli.data.loading": "load_images",
        "saecli.evaluation.evaluate": "evaluate",
        "saecli.evaluation.result": "Result load_result",
        "saecli.evaluation.settings": "EvaluationSettings Gate",
        "saecli.models.sequence": "find_models",
        "saecli.models.spec": "Feeding ModelIO",
        "saecli.perturbations.files": "load_perturbation",
        "saecli.perturbations.per_image": "PerImageAttack",
        "saecli.perturbations.universal": "Perturbation",
        "saecli.report.html": "write_html",
        "saecli.workflows.audit.audit": "audit",
        "saecli.workflows.audit.settings": "AuditSettings",
        "saecli.workflows.from_torch": "from_torch",
        "saecli.workflows.sweep.sweep": "sweep",
        "saecli.workflows.training": "export train_cil",
    }.items()
    for name in names.split()
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'saecli' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
