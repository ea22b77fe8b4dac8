"""Making each case's perturbation, and measuring it on every judged release."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from saecli.attacks.loop import Work, alone
from saecli.common.budget import LEVELS
from saecli.common.intervals import z_for
from saecli.evaluation.bench import Bench
from saecli.evaluation.releases import Releases
from saecli.evaluation.result import Result
from saecli.judge.attack_checks import MIN_UNBOUNDED_RATE, is_strong
from saecli.judge.claims import Claim
from saecli.judge.gate import Gate
from saecli.perturbations.base import AnyPerturbation
from saecli.perturbations.files import load_perturbation
from saecli.perturbations.kinds import Loss
from saecli.perturbations.per_image import PerImageAttack
from saecli.threats.constraints import SharedDelta
from saecli.threats.goals import Target
from saecli.threats.threat import Threat
from saecli.workflows.audit.attackers import Attackers
from saecli.workflows.audit.clock import Clock
from saecli.workflows.audit.ensemble import Ensembles, Member
from saecli.workflows.audit.evidence import Case, Held, Row, ThreatEvidence
from saecli.workflows.audit.screen import Screen
from saecli.workflows.audit.stopping import next_case
from saecli.workflows.audit.store import Store
from saecli.workflows.run_folder import RunFolder

FIRST_SAMPLE = 256  # images. Universal attacks are compared on these
FIRST_SAMPLE_PER_IMAGE = 64
GROWTH = 4
LARGE_CLASS = 0.22  # of the images in a rate, as each of four is
# With no limit at all, δ may push every pixel to black or white, where it has no gradient.
CONTROL_BUDGETS = 128, 64, LEVELS
FEWEST_OF_A_RELEASE = 8  # images of its own classes, in the first sample
# The samples' chances of a miss add up to 5%, so whichever one ends it, the interval holds.
_EARLY_MISS = 0.002


def open_benches(releases: Releases, is_universal: bool, files: ExitStack) -> list[Bench]:
    """A few images are measured first, and more only while a claim is open."""
    count, counts = FIRST_SAMPLE if is_universal else FIRST_SAMPLE_PER_IMAGE, []
    share = min((outputs.truth(releases.sample) >= 0).mean() for outputs in releases.outputs)
    while 2 * count <= len(releases.sample):
        if count * share >= FEWEST_OF_A_RELEASE:
            counts.append(count)
        count *= GROWTH
    early = _EARLY_MISS if releases.is_gated else 0.05
    last = 0.05 - _EARLY_MISS * len(counts) if releases.is_gated else 0.05
    benches = [Bench(releases, count, z_for(early)) for count in counts]
    return [*map(files.enter_context, [*benches, Bench(releases, None, z_for(last))])]


class Run:
    def __init__(
        self,
        attackers: Attackers,
        ensembles: Ensembles,
        benches: list[Bench],
        gate: Gate,
        clock: Clock,
    ) -> None:
        self.attackers, self.ensembles, self.benches = attackers, ensembles, benches
        self.releases, self.gate, self.clock = attackers.releases, gate, clock
        self.table: dict[Threat, ThreatEvidence] = {}
        folders = attackers.folder, *attackers.earlier
        self.store = Store(attackers, folders, ensembles.attack.seed)
        self.screen = Screen(self.store, benches[0])

    def evidence(self, threat: Threat) -> ThreatEvidence:
        """With one release, both attackers have the same model, and so share their evidence."""
        is_lone = len(self.releases) == 1
        threat = threat.having("judged") if is_lone else threat
        if threat not in self.table:
            numbers = self.numbers(threat)
            defenses = dict.fromkeys(self.releases.channel(n).defense for n in reversed(numbers))
            sources, ties = self._sources(threat), self._ties(threat)
            members = self.ensembles.of(threat, list(defenses), is_lone, sources, ties)
            first = self.releases.first_asked(threat.goal)
            judged = [number for number in self.gate.judged(len(numbers)) if number >= first]
            self.table[threat] = ThreatEvidence(threat, members, [], judged)
        return self.table[threat]

    def _sources(self, threat: Threat) -> dict[str, int]:
        """Moving one large class may break a limit, where a δ for all classes moves none."""
        releases, goal = self.releases, threat.goal
        outputs, images = releases.outputs[self.numbers(threat)[0]], releases.sample_for(goal)
        truth = outputs.truth(images)[releases.tried(goal, images)]
        counts = Counter(truth.tolist()).most_common()
        if len(outputs.learned) < 3 or len(counts) < 2:  # every attack is such a one
            return {}
        large = (output for output, count in counts if count > LARGE_CLASS * len(truth))
        return {outputs.classes[output]: output for output in large if output >= 0}

    def _ties(self, threat: Threat) -> list[Loss]:
        """The first output wins a tie, so a floor that all scores share serves no other target."""
        goal, ties = threat.goal, list[Loss]()
        for outputs in (self.releases.outputs[number] for number in self.numbers(threat)):
            if outputs.may_tie:
                is_first = outputs.outputs_of(goal.classes) == [0]
                ties += ["ceiling", "floor"] if is_first or not goal.has_target else ["ceiling"]
        return list(dict.fromkeys(ties))

    def add_claim(self, claim: Claim) -> None:
        if claim.threat and not claim.obstacle and claim.states_limit:
            self.evidence(claim.threat).claims.append(claim)

    def numbers(self, threat: Threat) -> range:
        """Of the releases that it is measured on."""
        return range(len(self.releases))[-1 if threat.is_direct else 0 :]

    def advance(self, evidence: ThreatEvidence, is_enough: Callable[[Row], bool]) -> Work[bool]:
        """Takes one stage, and says whether more may be needed: none once a row is enough."""

        def has_enough() -> bool:
            return any(map(is_enough, evidence.rows))

        if not evidence.own():
            self.consult(evidence)
        if has_enough():
            return False
        case = next_case(evidence)
        if case is None:
            self.store.add_starts(evidence.threat)
            self.consult(evidence)
            return False
        yield from self.try_case(evidence, case)
        return not has_enough()

    def begin(self, evidence: ThreatEvidence) -> Work[None]:
        """One short attack, for a figure that no claim rests on."""
        if not evidence.progress(evidence.members[0]):
            yield from self.try_case(evidence, Case(evidence.threat, evidence.members[0]))
        self.consult(evidence)

    def consult(self, evidence: ThreatEvidence, among: Sequence[Held] | None = None) -> None:
        """Tries all in the store that the attacker could have made, and records the strongest."""
        threat, store = evidence.threat, self.store
        untried = [
            held for held in among or store.held.values() if held.source not in evidence.tried
        ]
        allowed = [held for held in untried if store.allows(threat, held)]
        was_finished, evidence.is_finished = evidence.is_finished, False  # if the time runs out
        for held in self.screen.strongest(evidence, allowed, self.numbers(threat)):
            self._record(evidence, store.with_a_file(held, threat))
        evidence.tried.update(held.source for held in untried)
        evidence.is_finished = was_finished

    def try_case(
        self, evidence: ThreatEvidence, case: Case, start: Row | None = None
    ) -> Work[None]:
        self.clock.check()
        start = evidence.progress(case.member)[-1] if case.stage else start
        origin = self.perturbation(start) if start else None
        if not start and case.member == evidence.members[0]:
            origin = self._head_start(evidence)
        elif not start and case.member.settings.uses_clip and case.threat.constraint.is_universal:
            origin = self._best_plain(evidence, case.member)
        if isinstance(origin, PerImageAttack):  # a network has no values to go on from
            origin = None
        made = yield from self.attackers.make(case, origin)
        self._record(evidence, case, made)
        # Only now, since an attack on each image does its work while it is measured.
        evidence.tried.add(self.store.add(made, case).source)

    def _head_start(self, evidence: ThreatEvidence) -> AnyPerturbation | None:
        """The direct attacker goes on from the best δ that was made on an earlier release.

        None from this release counts, or a repeated audit would start elsewhere and begin again.
        """
        threat, store = evidence.threat, self.store
        if not (threat.is_direct and threat.constraint.is_universal):
            return None
        inherited = self.table.get(threat.having("first"), evidence)
        rows = [] if inherited is evidence else inherited.own()
        made_now = {Path(row.result.perturbation) for row in rows}
        newest, others = self.releases.open(-1).file.sha256, []
        for held in store.held.values():
            is_same = (held.threat.goal, held.threat.constraint) == (threat.goal, threat.constraint)
            is_older = held.threat.is_direct and held.release not in (None, newest)
            if is_same and (is_older or held.source in made_now) and store.allows(threat, held):
                others.append(held)
        if not others:
            return None
        return store.load(others[self.screen.rates(threat, others, self.numbers(threat)).argmax()])

    def _best_plain(self, evidence: ThreatEvidence, member: Member) -> AnyPerturbation | None:
        """An encoder's steps are too costly to spend on what f_1 alone has already shown."""
        rows = [
            row
            for other in evidence.members
            if other.is_informed == member.is_informed and not other.settings.uses_clip
            for row in evidence.progress(other)
        ]
        best = max(rows, key=lambda row: evidence.highest(row.result), default=None)
        return self.perturbation(best) if best else None

    def _record(
        self, evidence: ThreatEvidence, case: Case | Held, made: AnyPerturbation | None = None
    ) -> None:
        row = self.measure(evidence, case, 0, made)
        # More images may prove a failure, for less than another attack would cost.
        for sample in range(1, len(self.benches)):
            if evidence.fails(row.result) or not _is_well_beyond(row.result, evidence.claims):
                break
            row = self.measure(evidence, case, sample, made)

    def narrow(self, evidence: ThreatEvidence, uses_all_images: bool) -> None:
        """Measures the strongest perturbations on more images, while a claim is open."""
        last = len(self.benches) - 1
        uses_all_images |= any(claim.is_change for claim in evidence.claims)
        while evidence.sample < last:
            is_open = any(evidence.is_undecided(row.result) for row in evidence.finalists())
            if not uses_all_images and (evidence.failures() or not is_open):
                break
            wider = last if uses_all_images else evidence.sample + 1
            for row in evidence.finalists():
                self.measure(evidence, row.case, wider)
            evidence.sample = wider

    def confirm_gradients(self, evidence: ThreatEvidence) -> Work[None]:
        """An attack that fails even with no budget says nothing by failing within one."""
        threat = evidence.threat
        if evidence.failures():
            return
        if threat.constraint.is_universal:  # an attack on each image says which were silent
            best = max(evidence.own(), key=lambda row: row.result.models[0].asr)
            first = Case(threat, evidence.members[0])
            evidence.silent_share = self.attackers.silent_share(first, self.perturbation(best))
        if has_strong_attack(evidence):
            return
        free = threat
        if threat.constraint.is_universal:
            # One δ can't make every image wrong, but it can send them all to one class.
            known = self.releases.outputs[self.numbers(threat)[0]].learned_names
            goal = threat.goal if threat.goal.classes else Target(classes=(known[-1],))
            free = threat.with_(goal=goal, constraint=SharedDelta(eps=LEVELS))
        for eps in CONTROL_BUDGETS:
            if threat.constraint.has_budget and eps < threat.constraint.eps:
                continue
            member = self.ensembles.control(evidence.members[0], eps != CONTROL_BUDGETS[0])
            case = Case(free.at(eps), member)
            control = yield from self.attackers.make(case, purpose="controls")
            result = self.benches[0].measure(free.at(eps), [control], self.numbers(threat)[:1])
            self.store.add(control, case)
            rate = result.strength.asr if result.strength else 0
            evidence.unbounded_rate = max(rate, evidence.unbounded_rate or 0)
            if rate >= MIN_UNBOUNDED_RATE:
                return

    def perturbation(self, row: Row) -> AnyPerturbation:
        """Rows don't hold them, or a thousand targets' would fill the memory."""
        if isinstance(row.case, Held):
            return self.store.load(row.case)
        if row.case.member.is_saved:
            return load_perturbation(Path(row.result.perturbation))
        return alone(self.attackers.make(row.case))

    def measure(
        self,
        evidence: ThreatEvidence,
        case: Case | Held,
        sample: int,
        made: AnyPerturbation | None = None,
    ) -> Row:
        earlier = evidence.on_sample(sample)
        for known in earlier:
            if known.case == case:
                return known
        result = self.result_of(evidence, case, sample, made).model_copy(update={"pictures": None})
        evidence.rows.append(row := Row(case, sample, result))
        if isinstance(case, Case) and case.member.is_saved:
            RunFolder(self.attackers.folder_of(case)).keep(result)
        self.clock.may_stop = True
        # One that would have been a finalist, had it come sooner, is one of them.
        leads = all(evidence.highest(result) > evidence.highest(own.result) for own in earlier)
        if sample < evidence.sample and (leads or evidence.is_undecided(result)):
            self.measure(evidence, case, evidence.sample, made)
        return row

    def tries(
        self, evidence: ThreatEvidence, case: Case | Held, made: AnyPerturbation | None = None
    ) -> list[AnyPerturbation]:
        """An attacker who treats each image by itself has broken it if any try so far has."""
        rows = evidence.on_sample(0)
        place = next((n for n, row in enumerate(rows) if row.case == case), len(rows))
        if made is None:
            made = (
                self.store.load(case) if isinstance(case, Held) else self.perturbation(rows[place])
            )
        if evidence.threat.constraint.is_universal:
            return [made]
        # The threat's own first attack leads, since the first try names the result.
        pairs = [(row.case, self.perturbation(row)) for row in rows[:place]] + [(case, made)]
        return [each for _, each in sorted(pairs, key=lambda pair: isinstance(pair[0], Held))]

    def result_of(
        self,
        evidence: ThreatEvidence,
        case: Case | Held,
        sample: int,
        made: AnyPerturbation | None = None,
    ) -> Result:
        threat, tries = evidence.threat, self.tries(evidence, case, made)
        return self.benches[sample].measure(threat, tries, self.numbers(threat))


def has_strong_attack(evidence: ThreatEvidence) -> bool:
    return any(is_strong(row.result) for row in evidence.own())


def _is_well_beyond(result: Result, claims: list[Claim]) -> bool:
    """Far enough for the next sample, whose interval is a third to a half as wide, to show it."""
    for claim in claims:
        figure = claim.figure(result) if claim.highest_rate is not None else None
        if figure:
            excess = claim.limit - figure.value if claim.is_floor else figure.value - claim.limit
            if excess > (figure.interval[1] - figure.interval[0]) / 6:
                return True
    return False
