"""Every perturbation that an audit has at hand, and which attackers could have made each."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from cil_export.common.errors import InputError
from cil_export.common.files import file_digest
from saecli.attacks.forms import form_of, starts
from saecli.attacks.loop import alone
from saecli.attacks.record import pattern_name
from saecli.evaluation.result import load_result
from saecli.perturbations.base import AnyPerturbation
from saecli.perturbations.files import load_perturbation
from saecli.threats.constraints import SharedDelta
from saecli.threats.threat import Threat
from saecli.workflows.audit.attackers import DIRECT, PURPOSES, Attackers
from saecli.workflows.audit.evidence import Case, Held
from saecli.workflows.run_folder import RunFolder

UNKNOWN = "unknown"  # in the place of the release that someone else's δ was made on


class Earlier(NamedTuple):
    """What a perturbation reached in the audit that made it."""

    held: Held
    rate: float
    measured_on: tuple[str, str]  # the SHA-256 of the newest release, and of the images


class Store:
    def __init__(self, attackers: Attackers, folders: Sequence[Path], seed: int) -> None:
        """`folders` hold what earlier audits made."""
        self.attackers, self.releases, self.seed = attackers, attackers.releases, seed
        self.folders = folders
        # What the inherited attacker has: f_1, and the copies that they made of it.
        self.inherited = {None, self.releases.open(0).file.sha256}
        self.held: dict[object, Held] = {}
        self._patterns: set[object] = set()
        self.read_folders()

    def read_folders(self) -> None:
        """For the files that have come since the last time."""
        for folder in self.folders:
            self.inherited.update(
                map(file_digest, self.attackers.copies_in(folder).glob("*/*.onnx"))
            )
        largest = max(_area(self.releases.pipeline(n).size) for n in range(len(self.releases)))
        for path in (path for path in _files_in(self.folders) if path not in self.held):
            with suppress(InputError):  # a damaged one is made again, if it is needed
                made = load_perturbation(path)
                if made.threat.constraint.is_universal and _area(made.size) <= largest:
                    self.add(made)

    def add(self, made: AnyPerturbation, case: Case | None = None) -> Held:
        """An attack that has no file is held as its `case`."""
        facts, is_saved = made.facts, case is None or case.member.is_saved
        source = case if case and not is_saved else Path(made.name)
        release = facts.surrogate_sha256 or (None if facts.method else UNKNOWN)
        trained_on = facts.pood.digest, facts.geometry, made.size
        held = Held(source, made.threat, release, *trained_on, facts.started_from)
        self.held[source] = held
        if case and not case.threat.is_direct:
            self.inherited.add(release)
        return held

    def add_starts(self, threat: Threat) -> None:
        """The plain patterns that attacks begin from. They take no model and no images."""
        constraint = threat.constraint
        constraint = constraint if constraint.is_universal else SharedDelta(eps=constraint.eps)
        size = self.releases.outputs[-1 if threat.is_direct else 0].size or self.releases.size
        form, plain = form_of(constraint, size), Threat(goal=threat.goal, constraint=constraint)
        if form in self._patterns:
            return
        self._patterns.add(form)
        facts = {"title": "a plain pattern", "threat": plain.model_dump(mode="json")}
        for values in *starts(form, "flat", self.seed), *starts(form, "random", self.seed):
            pattern = form.perturbation(values.float(), plain.goal.name, facts)
            self.held[pattern] = Held(pattern, plain)

    def allows(self, threat: Threat, held: Held) -> bool:
        """Whatever goal and channel it was made for. The newest release's holder may use any."""
        releases, made_for = self.releases, held.threat
        if not threat.constraint.covers(made_for.constraint):
            return False
        if not threat.is_direct and not {held.release, *held.started_from} <= self.inherited:
            return False
        if isinstance(held.source, Case):  # on other images, it would be a new attack
            return releases.sample_for(made_for.goal) is releases.sample_for(threat.goal)
        had_task_images = made_for.knowledge.is_informed or made_for.goal.examples
        if not (held.release and had_task_images and threat.constraint.is_universal):
            return True
        has_its_examples = bool(made_for.goal.examples) and made_for.goal == threat.goal
        has_such_images = has_its_examples or self.attackers.images.informed is not None
        return has_such_images and self.attackers.is_unseen(held, releases.sample_for(threat.goal))

    def load(self, held: Held) -> AnyPerturbation:
        if isinstance(held.source, Case):
            return alone(self.attackers.make(held.source))
        return load_perturbation(held.source) if isinstance(held.source, Path) else held.source

    def with_a_file(self, held: Held, threat: Threat) -> Held:
        """A plain pattern gets one once a figure rests on it, so that the user can try it."""
        if not isinstance(held.source, AnyPerturbation):
            return held
        pattern, plain = held.source, held.threat.with_(goal=threat.goal)
        facts = pattern.provenance | {"threat": plain.model_dump(mode="json")}
        path = self.attackers.folder / "patterns" / pattern_name(threat.goal.name, pattern.sha256)
        try:
            load_perturbation(path)
        except InputError:
            replace(pattern, target=threat.goal.name, provenance=facts).save(path)  # type: ignore[type-var]
        return held._replace(source=path)

    @cached_property
    def earlier(self) -> list[Earlier]:
        """The highest rate comes first."""
        found = []
        for held in self.held.values():
            if isinstance(held.source, Path):
                with suppress(InputError):
                    result = load_result(RunFolder(held.source.parents[1]).result_of(held.source))
                    rate, newest = max(model.asr for model in result.models), result.models[-1]
                    found.append(Earlier(held, rate, (newest.sha256, result.images_sha256)))
        return sorted(found, key=lambda own: -own.rate)


def _files_in(folders: Sequence[Path]) -> Iterator[Path]:
    for folder in dict.fromkeys(folders):
        for attacker in folder, folder / DIRECT:
            for purpose in PURPOSES:
                yield from sorted((attacker / purpose).glob("*.safetensors"))


def _area(size: tuple[int, int]) -> int:
    return size[0] * size[1]
