"""From f_1, class names, POOD images and an encoder to a perturbation."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, about, ignore
from cil_export.common.settings import DeviceChoice
from saecli.attacks.attacker import Attacker
from saecli.attacks.record import names_a_file
from saecli.attacks.run import AttackRun
from saecli.attacks.settings import AttackSettings
from saecli.attacks.targets import goals_to_attack
from saecli.data.dataset import ImageSet
from saecli.encoders.specs import NO_CLIP
from saecli.models.spec import ModelSpec
from saecli.perturbations.base import AnyPerturbation
from saecli.perturbations.provenance import WEAK_SUCCESS
from saecli.threats.goals import Goal, Target
from saecli.threats.threat import Threat


def attack(
    first_model: ModelSpec,
    pood: ImageSet,
    settings: AttackSettings | Threat,
    *,
    future_labels: Sequence[str] = (),
    guides: ImageSet | None = None,
    device: DeviceChoice = "auto",
    out: str | Path | None = None,
    listener: Listener = ignore,
) -> AnyPerturbation:
    """Make a perturbation. The arguments are the threat model: no later model, and no task data.

    `future_labels` adds class names that `first_model`'s own labels lack, and `guides` are public
    pictures of the target. Given `out`, a file or a folder, the result is saved there and an
    interrupted call resumes. For evasion, `pood` holds examples of the protected classes.
    """
    settings = AttackSettings.of(settings)
    is_informed = settings.knowledge.is_informed
    attacker = Attacker(first_model, pood, future_labels, guides, device, listener, is_informed)
    goals_to_attack([settings.target] if settings.target else [], settings.other_goals)
    goal = Target(classes=(settings.target,)) if settings.target else settings.other_goals[0]
    return next(attack_each(attacker, settings, [goal], out))


def attack_each(
    attacker: Attacker, settings: AttackSettings, goals: Sequence[Goal], out: str | Path | None
) -> Iterator[AnyPerturbation]:
    """Those that `out` already holds aren't made again."""
    place = Path(out) if out else None
    goals = list({tuple(attacker.outputs_of(goal)): goal for goal in goals}.values())
    if place and names_a_file(place, settings) and len(goals) > 1:
        raise InputError(f"{place} can't hold {len(goals)} perturbations. Give a folder as --out.")
    guides = attacker.guides
    if guides is not None:
        if "guides" not in settings.traits.reads:
            raise InputError(f"--guides has no effect with --method {settings.method}.")
        if not guides.class_names and len(goals) > 1:
            raise InputError(f"For several targets, {guides.origin} needs a folder for each.")
    _say_how_it_is_fed(attacker)
    threats = [attacker.threat(goal, settings) for goal in goals]
    for threat in threats:
        run = AttackRun(attacker, threat, settings)
        if threat is threats[0]:
            _announce(run, threats)
        made = run.run(place)
        success = made.facts.pood_success
        if success is not None and success < WEAK_SUCCESS:
            text = (
                f"δ fools this model on only {success:.0%} of the POOD images. Before reading that "
                f"as robustness, try {settings.traits.stronger}."
            )
            attacker.listener(Message(text, warning=True))
        yield made


def _announce(run: AttackRun, threats: Sequence[Threat]) -> None:
    attacker, settings, threat = run.attacker, run.settings, run.threat
    classes = tuple(name for each in threats for name in each.goal.classes)
    direction = threat.goal.model_copy(update={"classes": classes}).direction
    aim = direction, threat.constraint.title, threat.channel.title
    text = (
        f"Attacking {attacker.classifier.path.name} with {settings.traits.title} "
        f"{' '.join(filter(None, aim))}. The encoder is "
        f"{settings.clip if settings.uses_clip else NO_CLIP}, and the preset {settings.preset}. "
        f"On {attacker.device}, that takes {about(len(threats) * run.estimate_seconds())}."
    )
    attacker.listener(Message(text))


def _say_how_it_is_fed(attacker: Attacker) -> None:
    model = attacker.classifier
    for text in model.sources():
        attacker.listener(Message(text))
    if model.metadata is None and not model.io.declares_preprocessing:
        text = (
            f"No preprocessing is declared for {model.path.name}, so it gets "
            f"{model.preprocessing.flags()}. saecli inspect --dataset checks that."
        )
        attacker.listener(Message(text))
