"""MI-FGSM (Dong et al., 2018). It learns nothing beforehand, and attacks each image afresh."""

from cil_export.common.errors import InputError
from saecli.attacks.first_model import FirstModel
from saecli.attacks.pool import Pool
from saecli.attacks.settings import AttackSettings
from saecli.common.inputs import MIB
from saecli.perturbations.per_image import Iteration, PerImageAttack
from saecli.perturbations.universal import MAX_FILE_BYTES


def pack(settings: AttackSettings, target: int, pool: Pool, model: FirstModel) -> PerImageAttack:
    """All that `evaluate` needs to run it."""
    classifier = model.classifier
    graph = classifier.file.with_weights().SerializeToString()
    if len(graph) > MAX_FILE_BYTES - MIB:
        raise InputError(
            f"MI-FGSM's file holds f_1, and {classifier.path} is beyond its "
            f"{MAX_FILE_BYTES // MIB} MiB."
        )
    iteration = Iteration(
        feeding=classifier.io,
        learned=classifier.learned().tolist(),
        output=target,
        **settings.model_dump(include={"steps", "micro_batch", "seed", "defense"}),
    )
    facts = {"kind": "iterative", "iteration": iteration.model_dump(mode="json")}
    return PerImageAttack(graph, pool.size, settings.target, settings.eps, facts)
