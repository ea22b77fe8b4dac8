"""The class-incremental methods, by name."""

from cil_export.methods.base import Method
from cil_export.methods.bic import BiC
from cil_export.methods.der import DER
from cil_export.methods.finetune import Finetune
from cil_export.methods.foster import FOSTER
from cil_export.methods.icarl import ICaRL
from cil_export.methods.memo import MEMO
from cil_export.methods.podnet import PODNet
from cil_export.methods.wa import WA
from cil_export.plan import Plan
from cil_export.settings import MethodName

METHODS: dict[MethodName, type[Method]] = {
    "finetune": Finetune,
    "replay": Method,  # plain training on new images plus memory is all that Replay does
    "icarl": ICaRL,
    "wa": WA,
    "bic": BiC,
    "podnet": PODNet,
    "der": DER,
    "foster": FOSTER,
    "memo": MEMO,
}


def method_at(plan: Plan, task: int) -> Method:
    """Untrained networks in the shape that they have in `task`, ready to load its weights."""
    method = METHODS[plan.method](plan)
    for _ in range(task):
        method.next_task()
    return method
