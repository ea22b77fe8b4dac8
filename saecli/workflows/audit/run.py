"""Making each case's perturbation, and measuring it on every judged release."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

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
from saecli.threats.constraints import SharedDelta
from saecli.threats.goals import Target
from saecli.threats.threat import Threat
from saecli.workflows.audit.attackers import Attackers
from saecli.workflows.audit.clock import Clock
from saecli.workflows.audit.ensemble import Ensembles
from saecli.workflows.audit.evidence import Case, Row, ThreatEvidence
from saecli.workflows.audit.stopping import next_case
from saecli.workflows.run_folder import RunFolder

FIRST_SAMPLE = 256  # images. Universal attacks are compared on these
FIRST_SAMPLE_PER_IMAGE = 64
GROWTH = 4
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

    def evidence(self, threat: Threat) -> ThreatEvidence:
        """With one release, both attackers have the same model, and so share their evidence."""
        is_lone = len(self.releases) == 1
        threat = threat.having("judged") if is_lone else threat
        if threat not in self.table:
            numbers = self.numbers(threat)
            defenses = dict.fromkeys(self.releases.channel(n).defense for n in reversed(numbers))
            members = self.ensembles.of(threat, list(defenses), is_lone)
            self.table[threat] = ThreatEvidence(threat, members, [], self.gate.judged(len(numbers)))
        return self.table[threat]

    def add_claim(self, claim: Claim) -> None:
        if claim.threat and not claim.obstacle:
            self.evidence(claim.threat).claims.append(claim)

    def numbers(self, threat: Threat) -> range:
        """Of the releases that it is measured on."""
        return range(len(self.releases))[-1 if threat.is_direct else 0 :]

    def attack(self, evidence: ThreatEvidence, is_enough: Callable[[Result], bool]) -> bool:
        """Whether a result was enough. If none is, every attack runs until it stops."""
        start = self.borrow(evidence)
        while not any(is_enough(row.result) for row in evidence.rows):
            case = next_case(evidence)
            if case is None:
                return False
            self.try_case(evidence, case, start if case.member == evidence.members[0] else None)
        return True

    def begin(self, evidence: ThreatEvidence) -> None:
        """One short attack, for a figure that no claim rests on."""
        start = self.borrow(evidence)
        if not evidence.progress(evidence.members[0]):
            self.try_case(evidence, Case(evidence.threat, evidence.members[0]), start)

    def borrow(self, evidence: ThreatEvidence) -> Row | None:
        """Whoever has the newest release can still use an old δ, so is never the weaker."""
        lender = self.table.get(evidence.threat.having("first"))
        if lender is None or lender is evidence or not lender.rows:
            return None
        best = max(lender.standing(), key=lambda row: row.result.models[-1].asr)
        self.measure(evidence, best.case, 0, best)
        return best

    def try_case(self, evidence: ThreatEvidence, case: Case, start: Row | None) -> None:
        self.clock.check()
        if case.stage:
            start = evidence.progress(case.member)[-1]
        goes_on = start and start.case.member.settings.traits.kind == "additive"
        made = self.attackers.make(case, self.perturbation(start) if start and goes_on else None)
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
                self.measure(evidence, row.case, wider, row)
            evidence.sample = wider

    def confirm_gradients(self, evidence: ThreatEvidence) -> None:
        """An attack that fails even with no budget says nothing by failing within one."""
        threat = evidence.threat
        if evidence.failures() or has_strong_attack(evidence):
            return
        free, member = threat, self.ensembles.control(evidence.members[0])
        if threat.constraint.is_universal:
            # One δ can't make every image wrong, but it can send them all to one class.
            known = self.releases.outputs[self.numbers(threat)[0]].learned_names
            goal = threat.goal if threat.goal.classes else Target(classes=(known[-1],))
            free = threat.with_(goal=goal, constraint=SharedDelta(eps=LEVELS))
        for eps in CONTROL_BUDGETS:
            if threat.constraint.has_budget and eps < threat.constraint.eps:
                continue
            control = self.attackers.make(Case(free.at(eps), member), purpose="controls")
            result = self.benches[0].measure(free.at(eps), [control], self.numbers(threat)[:1])
            rate = result.strength.asr if result.strength else 0
            evidence.unbounded_rate = max(rate, evidence.unbounded_rate or 0)
            if rate >= MIN_UNBOUNDED_RATE:
                return

    def perturbation(self, row: Row) -> AnyPerturbation:
        """Rows don't hold them, or a thousand targets' would fill the memory."""
        if row.case.member.settings.traits.kind == "iterative":
            return self.attackers.make(row.case)
        return load_perturbation(Path(row.result.perturbation))

    def measure(
        self, evidence: ThreatEvidence, case: Case, sample: int, made: AnyPerturbation | Row
    ) -> Row:
        for known in evidence.on_sample(sample):
            if known.case == case:
                return known
        result = self.result_of(evidence, case, sample, made).model_copy(update={"pictures": None})
        row, earlier = Row(case, sample, result), evidence.on_sample(sample)
        evidence.rows.append(row)
        if case.threat == evidence.threat and result.perturbation != "δ":
            RunFolder(self.attackers.folder_of(case)).keep(result)
        self.clock.may_stop = True
        # One that leads after the finalists were chosen is one of them.
        if sample < evidence.sample and all(
            evidence.highest(result) > evidence.highest(other.result) for other in earlier
        ):
            self.measure(evidence, case, evidence.sample, made)
        return row

    def result_of(
        self, evidence: ThreatEvidence, case: Case, sample: int, made: AnyPerturbation | Row
    ) -> Result:
        threat = evidence.threat
        tries = [self.perturbation(made) if isinstance(made, Row) else made]
        if case.threat == threat and not threat.constraint.is_universal:
            # An image is broken if any of the attacks so far breaks it.
            earlier = evidence.members[: evidence.members.index(case.member)]
            tries[:0] = [self.perturbation(evidence.progress(member)[-1]) for member in earlier]
        return self.benches[sample].measure(threat, tries, self.numbers(threat))


def has_strong_attack(evidence: ThreatEvidence) -> bool:
    return any(is_strong(row.result) for row in evidence.rows if row.case.threat == evidence.threat)


def _is_well_beyond(result: Result, claims: list[Claim]) -> bool:
    """Far enough for the next sample, whose interval is a third to a half as wide, to show it."""
    for claim in claims:
        figure = claim.figure(result) if claim.highest_rate is not None else None
        if figure:
            excess = claim.limit - figure.value if claim.is_floor else figure.value - claim.limit
            if excess > (figure.interval[1] - figure.interval[0]) / 6:
                return True
    return False
