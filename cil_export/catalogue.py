"""Which class-incremental methods there are. Imports no torch."""

from typing import TYPE_CHECKING

from cil_export.common.errors import InputError
from cil_export.common.registry import Registry, source_digest
from cil_export.common.settings import Frozen
from cil_export.plan import Plan

if TYPE_CHECKING:
    from cil_export.methods.base import Method

_BUILT_IN = {
    "finetune": "cil_export.methods.base:Finetune",
    "replay": "cil_export.methods.base:Method",  # plain training on new images plus memory
    "icarl": "cil_export.methods.distillation:ICaRL",
    "wa": "cil_export.methods.distillation:WA",
    "bic": "cil_export.methods.distillation:BiC",
    "podnet": "cil_export.methods.cosine:PODNet",
    "der": "cil_export.methods.expansion:DER",
    "foster": "cil_export.methods.expansion:FOSTER",
    "memo": "cil_export.methods.expansion:MEMO",
    "simplecil": "cil_export.methods.cosine:SimpleCIL",
}


def _check(method: object) -> None:
    from cil_export.methods.base import Method

    if not (isinstance(method, type) and issubclass(method, Method)):
        raise InputError(f"{method!r} is no subclass of saecli.Method")
    if not (isinstance(method.Options, type) and issubclass(method.Options, Frozen)):
        raise InputError(f"{method.__name__}.Options is no subclass of saecli.Frozen")


METHODS: "Registry[type[Method]]" = Registry("method", _BUILT_IN, _check)


def register_method(name: str, method: "type[Method]") -> None:
    """Make `method` available as `method=name` in this process, and in the sweeps it starts."""
    METHODS.register(name, method)


def method_at(plan: Plan, task: int) -> "Method":
    """Untrained networks in the shape that they have in `task`, ready to load its weights."""
    method = METHODS[plan.method](plan)
    for _ in range(task):
        method.next_task()
    return method


def plug_in_source(name: str) -> str | None:
    """A digest of the method's code. None for ours, whose runs outlast an upgrade."""
    return None if name in METHODS.built_in else source_digest(METHODS[name])
