"""The order in which an audit takes its threats, and how much it spends on each.

Whatever is decided here can only order the work, or leave a claim unproved.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np

from cil_export.common.errors import InputError
from cil_export.common.events import Message, about
from saecli.common.names import listing
from saecli.evaluation.bench import Bench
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

MANY_TARGETS = 200
MOST_SECONDS_UNASKED = 3600  # for that many
RANKING_SHARE = 0.25  # of a time limit
MOST_RANKING_SECONDS = 600
SKIPPED = "The audit stopped early, at the first claim that didn't hold."
SCREENING_IMAGES = 64
SCREENING_SHARE = 1 / 4  # of an attack's first stage


@dataclass
class Agenda:
    run: Run
    threats: list[Threat]
    settings: AuditSettings
    searches: list[Search] = field(default_factory=list)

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
        sentences = [f"Attacking {aims} {constraints}.", f"That takes {about(most)}."]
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
            is_short, needed = announces and self.announce(), self.needed
            for evidence in self._ranked(needed) if is_short or self.settings.fail_fast else needed:
                with self._unless_unattackable(evidence):
                    self._settle(evidence, uses_all_images=self.only_measures and not is_short)
            self._fill_in()
            if self.settings.search:
                self._search()
            for evidence in self.everything:  # any of that work may have found it a stronger δ
                run.consult(evidence)
                if evidence.is_finished:
                    run.narrow(evidence, uses_all_images=False)
        for evidence in self.everything:  # however the work ended
            if evidence.rows:
                with suppress(Stop):
                    run.consult(evidence)

    def _try_known_weaknesses(self) -> None:
        """What came near a limit in an earlier audit goes first, the strongest at the front."""
        by_goal: dict[Goal, list[ThreatEvidence]] = {}
        for evidence in self.everything:
            by_goal.setdefault(evidence.threat.goal, []).append(evidence)
        for held, rate in self.run.store.by_earlier_rate():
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
            case = Case(evidence.threat, member._replace(hardens=None))
            attacker, settings = self.run.attackers.of(case), member.settings.under(case.threat)
            pool = attacker.pool(case.threat.goal, settings)
            if settings.uses_clip:
                attacker.encoder(pool, settings)
        if evidence.threat.constraint.is_universal:
            first = Case(evidence.threat, evidence.members[0])
            self.run.attackers.of(first).model(evidence.threat, first.member.settings)
            if not evidence.threat.goal.has_target:  # a target always has a rival
                self.run.attackers.prepare(first).estimate_seconds()

    def _ranked(self, work: Sequence[ThreatEvidence]) -> list[ThreatEvidence]:
        """Likeliest to fail first: by how often the goal's classes are answered, and then by very
        short attacks, as far as the time allows. A goal's threats stay together."""
        run, firsts = self.run, dict[Goal, ThreatEvidence]()
        for evidence in work:
            if not evidence.obstacle:
                firsts.setdefault(evidence.threat.goal, evidence)
        if len(firsts) < 2:
            return list(work)
        bench, outputs = run.benches[0], run.releases.outputs[-1]
        answers = bench.answers(run.releases.pipeline(-1), bench.gallery())[:, 0]
        counts = np.bincount(answers[answers >= 0], minlength=len(outputs.classes))
        goals = sorted(firsts, key=lambda goal: -counts[outputs.outputs_of(goal.classes)].sum())
        seconds = RANKING_SHARE * run.clock.left
        end = time.monotonic() + (MOST_RANKING_SECONDS if math.isinf(seconds) else seconds)
        rates = dict.fromkeys(goals, -1.0)
        with Bench(run.releases, min(SCREENING_IMAGES, bench.count or SCREENING_IMAGES)) as few:
            for goal in goals:
                if time.monotonic() < end:
                    with self._unless_unattackable(firsts[goal]):
                        rates[goal] = self._screen(firsts[goal], few)
        order = sorted(goals, key=lambda goal: -rates[goal])
        return [each for goal in order for each in work if each.threat.goal == goal]

    def _screen(self, evidence: ThreatEvidence, bench: Bench) -> float:
        threat, member, judged = evidence.threat, evidence.members[0], evidence.judged
        brief = member._replace(stages=(math.ceil(SCREENING_SHARE * member.stages[0]),))
        case = Case(threat, brief)
        made = self.run.attackers.make(case, purpose="screening")
        numbers = sorted({judged[0], judged[len(judged) // 2], judged[-1]})
        rate = bench.measure(threat, [made], numbers).sasr
        self.run.store.add(made, case)
        return rate

    def _settle(self, evidence: ThreatEvidence, uses_all_images: bool) -> None:
        run, threat = self.run, evidence.threat
        if evidence.obstacle:
            return
        inherited = threat.having("first")
        is_thorough = self.settings.compares and not self.settings.fail_fast
        goes_on = threat.constraint.is_universal and (is_thorough or not evidence.failures())
        if threat.is_direct and goes_on and inherited in self.threats:
            self._begin(run.evidence(inherited))  # for a δ to start from
        run.attack(evidence, lambda result: not is_thorough and evidence.fails(result))
        run.narrow(evidence, uses_all_images)
        if evidence.claims:
            run.confirm_gradients(evidence)
        evidence.is_finished = True
        highest = max(evidence.highest(row.result) for row in evidence.standing())
        bound = "at least " if evidence.failures() and highest < 1 else ""
        attack = f"the {threat.knowledge.attacker} attack {threat.constraint.title}"
        run.clock(Message(f"{threat.goal.title}: {attack} reaches {bound}{highest:.1%}."))
        is_open = any(evidence.is_undecided(row.result) for row in evidence.finalists())
        if evidence.failures() or (is_open and self.settings.needs_pass):
            self._stop_if_failing_fast()

    def _begin(self, evidence: ThreatEvidence) -> None:
        if not evidence.obstacle:
            with self._unless_unattackable(evidence):
                self.run.begin(evidence)

    def _fill_in(self) -> None:
        """A figure without a claim gets one short attack. Of the failed goals, the worst does."""
        failed = {
            each.threat.goal: each.highest(row.result)
            for each in self.everything
            for row in each.failures()
        }
        worst = max(failed, key=failed.__getitem__, default=None)
        for evidence in self.everything:
            if evidence.threat.goal == worst or evidence.threat.goal not in failed:
                self._begin(evidence)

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
        for search in self.searches:
            search.carry_out()
