"""The order in which an audit takes its threats, and how much it spends on each.

Whatever is decided here can only order the work, or leave a claim unproved.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np

from cil_export.common.errors import InputError
from cil_export.common.events import Message, Progress, about
from saecli.attacks.loop import Work, alone
from saecli.common.names import listing
from saecli.models.contest import NoRival
from saecli.models.surrogate import Unattackable
from saecli.threats.goals import Goal
from saecli.threats.threat import Threat
from saecli.workflows.audit.clock import Stop
from saecli.workflows.audit.estimate import estimate
from saecli.workflows.audit.evidence import Case, ThreatEvidence
from saecli.workflows.audit.run import Run
from saecli.workflows.audit.search import Search
from saecli.workflows.audit.settings import AuditSettings
from saecli.workflows.audit.stopping import share_done
from saecli.workflows.audit.waves import in_waves

MANY_TARGETS = 200
MOST_SECONDS_UNASKED = 3600  # for that many
SKIPPED = "The audit stopped early, at the first claim that didn't hold."
# Early rates mislead, so a threat at its limit gets only five times the steps of one at zero.
LEAST_URGENCY = 0.25

# Gives the goals in shares, each as soon as others have done its work.
InShares = Callable[[Sequence[Goal]], Iterable[Sequence[Goal]]]


@dataclass
class Agenda:
    run: Run
    threats: list[Threat]
    settings: AuditSettings
    searches: list[Search] = field(default_factory=list)
    in_shares: InShares = lambda goals: [goals]

    @property
    def everything(self) -> list[ThreatEvidence]:
        """Once each, though a lone release's two attackers share theirs."""
        return list({id(each): each for each in map(self.run.evidence, self.threats)}.values())

    @property
    def only_measures(self) -> bool:
        return self.settings.compares or not any(each.claims for each in self.everything)

    @property
    def needed(self) -> list[ThreatEvidence]:
        return [each for each in self.everything if each.claims or self.only_measures]

    def estimate(self) -> float:
        """A bad encoder or a lack of images is met here, before the long work."""
        for evidence in self.needed:
            with self._unless_unattackable(evidence):
                self._try_out(evidence)
        work = [evidence for evidence in self.needed if not evidence.obstacle]
        if not self.only_measures:
            work = [evidence for evidence in work if not evidence.failures()]
        return estimate(self.run, work, self.only_measures)

    def announce(self) -> bool:
        """Whether time is short."""
        run, settings, work, most = self.run, self.settings, self.needed, self.estimate()
        goals = list(dict.fromkeys(evidence.threat.goal for evidence in work))
        is_unasked = len(goals) >= MANY_TARGETS and not (settings.targets or settings.time_limit)
        if is_unasked and most > MOST_SECONDS_UNASKED:
            raise InputError(
                f"Attacking all {len(goals):,} classes may take {about(most)}. "
                "Give --time-limit 30m to search for the worst ones, --target a,b for those that "
                "matter, or --target all to go ahead."
            )
        aims = listing([goal.title for goal in goals], 5)
        constraints = ", ".join(dict.fromkeys(each.threat.constraint.title for each in work))
        how = (
            f"on {'cuda' if run.releases.has_gpu else 'cpu'} with the {run.ensembles.preset} preset"
        )
        sentences = [f"Attacking {aims} {constraints}, {how}.", f"That takes {about(most)}."]
        if not self.only_measures:
            sentences[1] = f"Proving every claim takes {about(most)}, or longer near a limit."
            if goals[1:] and not settings.fail_fast:
                sentences.append("--fail-fast stops at the first failure.")
        if any(member.settings.uses_clip for each in work for member in each.members):
            sentences.append("The encoder's attacks come on top of that; --clip none saves them.")
        if any(member.hardens for each in work for member in each.members):
            sentences.append("Hardening the attacker's own copy of f_1 may come on top of that.")
        if settings.search:
            sentences.append("The search comes on top of that.")
        if run.clock.left < most:
            sentences.append(f"The time limit stops it after {about(run.clock.left)}.")
        run.clock(Message(" ".join(sentences)))
        return run.clock.left < most

    def work(self, announces: bool = True) -> None:
        run = self.run
        with suppress(Stop):
            self._try_known_weaknesses()
            is_short = announces and self.announce()
            self.advance_together(uses_all_images=self.only_measures and not is_short)
            self._fill_in()
            if self.settings.search:
                self._search()
            for evidence in self.everything:
                if evidence.threat.is_direct:
                    run.consult(evidence)
        self.try_the_rest()
        run.clock.whole_job = None

    def try_the_rest(self) -> None:
        """However the work ended, any of it may have found a claim a stronger δ."""
        for evidence in self.everything:
            with suppress(Stop):
                if evidence.rows:
                    self.run.consult(evidence)
                if evidence.is_finished:
                    self.run.narrow(evidence, uses_all_images=False)

    def _try_known_weaknesses(self) -> None:
        """What came near a limit in an earlier audit goes first, the strongest at the front."""
        by_goal: dict[Goal, list[ThreatEvidence]] = {}
        for evidence in self.everything:
            by_goal.setdefault(evidence.threat.goal, []).append(evidence)
        for held, rate, _ in self.run.store.earlier:
            for evidence in by_goal.get(held.threat.goal, ()):
                limits = [limit for _, limit in evidence.watched if limit is not None]
                if limits and rate > min(limits) / 2 and not evidence.failures():
                    self.run.consult(evidence, [held])
                    if evidence.failures():
                        text = f"{held.source}, from an earlier audit, already breaks a limit."
                        self.run.clock(Message(f"{evidence.threat.goal.title}: {text}"))
                        self._stop_if_failing_fast()

    def _stop_if_failing_fast(self) -> None:
        if self.settings.fail_fast:
            for each in self.everything:
                each.cut_short = SKIPPED
            raise Stop

    @contextmanager
    def _unless_unattackable(self, evidence: ThreatEvidence) -> Iterator[None]:
        try:
            yield
        except (Unattackable, NoRival) as error:
            evidence.obstacle = str(error)
            self.run.clock(Message(str(error), warning=True))

    def _try_out(self, evidence: ThreatEvidence) -> None:
        for member in evidence.members:
            case = Case(evidence.threat, member.without_a_copy)
            attacker, settings = self.run.attackers.of(case), member.settings.under(case.threat)
            pool = attacker.pool(case.threat.goal, settings)
            if settings.uses_clip:
                attacker.encoder(pool, settings)
        if evidence.threat.constraint.is_universal:
            first = Case(evidence.threat, evidence.members[0])
            self.run.attackers.of(first).model(evidence.threat, first.member.settings)
            if not evidence.threat.goal.has_target:  # a target always has a rival
                self.run.attackers.prepare(first).estimate_seconds()

    def advance_together(self, uses_all_images: bool) -> None:
        """A stage at a time, of whichever goal is most urgent, so that failures come early."""
        queues = self._queues()
        shares = {id(evidence): 0.0 for queue in queues for evidence in queue}
        claims, settled = sum(len(each.claims) for queue in queues for each in queue), 0

        def show() -> None:
            detail = f"{settled:,} of {claims:,} claims settled" if claims else ""
            # The last share is for what follows the attacks.
            done, total = sum(shares.values()), len(shares) + 0.1
            self.run.clock.whole_job = Progress("Auditing", done, total, detail)

        def step(place: int) -> Work[bool]:
            nonlocal settled
            evidence, goes_on = queues[place][0], False
            with self._unless_unattackable(evidence):
                goes_on = yield from self._advance(evidence, uses_all_images)
            shares[id(evidence)] = min(0.95, share_done(evidence)) if goes_on else 1
            if not goes_on:
                settled += len(queues[place].pop(0).claims)
            show()
            return bool(queues[place])

        show()
        goals = [queue[0].threat.goal for queue in queues]
        for share in self.in_shares(list(dict.fromkeys(goals))):
            self.run.store.read_folders()
            places = [place for place, goal in enumerate(goals) if goal in share]
            in_waves(places, step, lambda place: _wait(queues[place][0]), self.run.clock)

    def _queues(self) -> list[list[ThreatEvidence]]:
        """Each is a goal at a budget, the commonest answer first. The direct attacker comes second
        in it, to go on from the other's δ."""
        releases, bench = self.run.releases, self.run.benches[0]
        queues: dict[Threat, list[ThreatEvidence]] = {}
        answers = bench.answers(releases.pipeline(-1), bench.gallery())[:, 0]
        counts = np.bincount(answers[answers >= 0], minlength=len(releases.outputs[-1].classes))

        def answered(evidence: ThreatEvidence) -> int:
            return counts[releases.outputs[-1].outputs_of(evidence.threat.goal.classes)].sum()

        for evidence in sorted(self.needed, key=answered, reverse=True):
            if not evidence.obstacle:
                queues.setdefault(evidence.threat.having("first"), []).append(evidence)
        return list(queues.values())

    def _advance(self, evidence: ThreatEvidence, uses_all_images: bool) -> Work[bool]:
        """Whether it needs more stages. If not, it is settled here."""
        run, threat = self.run, evidence.threat
        is_thorough = self.settings.compares and not self.settings.fail_fast
        # What f_1 shows may be hidden in the newest release, and its δ counts there too.
        inherited = run.table.get(threat.having("first"), evidence)
        if inherited is not evidence and not (inherited.rows or inherited.obstacle):
            with self._unless_unattackable(inherited):
                yield from run.begin(inherited)
        advancing = run.advance(
            evidence, lambda row: not is_thorough and evidence.fails(row.result)
        )
        if (yield from advancing):
            return True
        run.narrow(evidence, uses_all_images)
        if evidence.claims:
            yield from run.confirm_gradients(evidence)
        evidence.is_finished = True
        highest = max(evidence.highest(row.result) for row in evidence.standing())
        bound = "at least " if evidence.failures() and highest < 1 else ""
        attack = f"the {threat.knowledge.attacker} attack {threat.constraint.title}"
        run.clock(Message(f"{threat.goal.title}: {attack} reaches {bound}{highest:.1%}."))
        is_open = any(evidence.is_undecided(row.result) for row in evidence.finalists())
        if evidence.failures() or (is_open and self.settings.needs_pass):
            self._stop_if_failing_fast()
        return False

    def _fill_in(self) -> None:
        """Of the figures that have no claim, those of the worst goal get one short attack."""
        measured = [(each, row.result) for each in self.needed for row in each.standing()]
        worst = max(measured, key=lambda pair: pair[0].harm(pair[1]), default=None)
        for evidence in self.everything:
            is_of_worst = worst is None or evidence.threat.goal == worst[0].threat.goal
            if is_of_worst and not (evidence.claims or evidence.obstacle):
                with self._unless_unattackable(evidence):
                    alone(self.run.begin(evidence))

    def _search(self) -> None:
        groups: dict[object, dict[object, ThreatEvidence]] = {}
        for evidence in self.everything:
            threat = evidence.threat
            if not evidence.obstacle:
                groups.setdefault((threat.is_direct, threat.goal.kind), {})[threat.goal] = evidence
        is_quick = self.settings.quick_search
        for group in groups.values():
            work = list(group.values())
            is_asked = self.only_measures or any(evidence.claims for evidence in work)
            work = [evidence for evidence in work if evidence.claims] or work
            if is_asked or not is_quick:
                self.searches.append(Search(self.run, work, is_asked and not is_quick))
        for done, search in enumerate(self.searches):
            self.run.clock.whole_job = Progress("Searching", done, len(self.searches))
            search.carry_out()


def _wait(evidence: ThreatEvidence) -> float:
    """The stages that it has had and will have next, over how near it has come to a limit."""
    nearness = [
        min(1, rate.of(row.result) / (rate.limit or 1))
        for rate in evidence.watched
        for row in evidence.on_sample(0)
    ]
    return (len(evidence.own()) + 1) / (LEAST_URGENCY + max(nearness, default=0))
