"""Attacks that learn nothing beforehand. Each packs the model, and runs when it is given images."""

from cil_export.common.errors import InputError
from saecli.attacks.objective import Objective
from saecli.attacks.settings import AttackSettings
from saecli.common.inputs import MIB
from saecli.models.pipeline import Pipeline
from saecli.perturbations.base import MAX_FILE_BYTES
from saecli.perturbations.iteration import Iteration
from saecli.perturbations.per_image import PerImageAttack
from saecli.threats.goals import Target
from saecli.threats.threat import Threat


def by_gradients(
    settings: AttackSettings,
    threat: Threat,
    pipeline: Pipeline,
    objective: Objective,  # asked for so that a model without gradients is refused now
) -> PerImageAttack:
    if objective.focus.aim is None:
        return pack(settings, threat, objective.outputs, pipeline)
    output = pipeline.answerable[objective.focus.aim]
    aimed = threat.with_(goal=Target(classes=(pipeline.model.classes()[output],)))
    return pack(settings, aimed, [output], pipeline)


def pack(
    settings: AttackSettings, threat: Threat, outputs: list[int], pipeline: Pipeline
) -> PerImageAttack:
    model = pipeline.model
    graph = model.file.with_weights().SerializeToString()
    if len(graph) > MAX_FILE_BYTES - MIB:
        raise InputError(
            f"{settings.traits.title}'s file holds the model, and {model.path} is beyond its "
            f"{MAX_FILE_BYTES // MIB} MiB."
        )
    # The file won't have the model's config beside it.
    head = {"problem_type": model.head.problem_type} if model.head.threshold else {}
    is_exact = threat.is_direct and not pipeline.simulated_size and not threat.channel.is_random
    iteration = Iteration.model_validate(
        {
            "io": model.io.model_copy(update=head),
            "labels": model.classes(),
            "answerable": pipeline.answerable,
            "goal": threat.goal,
            "outputs": outputs,
            "optimiser": settings.method,
            "photo_size": pipeline.photo_size,
            "stops_when_fooled": is_exact and settings.traits.stops_when_fooled,
            **threat.channel.model_dump(),
            **settings.model_dump(include={"steps", "seed", "loss"}),
            **settings.model_dump(include={"micro_batch"}, exclude_unset=True),
        }
    )
    facts = {"kind": "iterative", "iteration": iteration.model_dump(mode="json")}
    return PerImageAttack(graph, pipeline.size, threat.goal.name, settings.eps, facts)
