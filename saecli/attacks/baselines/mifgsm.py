"""MI-FGSM (Dong et al., 2018). It learns nothing beforehand, and attacks each image afresh."""

from cil_export.common.errors import InputError
from cil_export.common.images import Size
from saecli.attacks.settings import AttackSettings
from saecli.common.inputs import MIB
from saecli.models.classifier import OnnxClassifier
from saecli.perturbations.per_image import Iteration, PerImageAttack
from saecli.perturbations.universal import MAX_FILE_BYTES


def pack(
    model: OnnxClassifier, size: Size, settings: AttackSettings, target: int
) -> PerImageAttack:
    """All that `evaluate` needs to run it."""
    graph = model.file.with_weights().SerializeToString()
    if len(graph) > MAX_FILE_BYTES - MIB:
        raise InputError(
            f"MI-FGSM's file holds f_1, and {model.path} is beyond its {MAX_FILE_BYTES // MIB} MiB."
        )
    iteration = Iteration(
        feeding=model.spec.feeding,
        learned=model.learned().tolist(),
        output=target,
        **settings.model_dump(include={"steps", "micro_batch", "seed", "defense"}),
    )
    facts = {"kind": "iterative", "iteration": iteration.model_dump(mode="json")}
    return PerImageAttack(graph, size, settings.target, settings.eps, facts)
