"""The order in which an audit takes its threats, and how much it spends on each."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from cil_export.common.errors import InputError
from cil_export.common.events import Message, about
from saecli.data.names import listing
from saecli.evaluation.gate import limit_status
from saecli.evaluation.result import Result
from saecli.evaluation.settings import Gate
from saecli.models.surrogate import Unattackable
from saecli.threats.threat import Threat
from saecli.workflows.audit.clock import Stop
from saecli.workflows.audit.estimate import estimate
from saecli.workflows.audit.judge import judge
from saecli.workflows.audit.ranking import likeliest_first
from saecli.workflows.audit.run import Run
from saecli.workflows.audit.search import Search
from saecli.workflows.audit.settings import AuditSettings
from saecli.workflows.audit.table import peak

MANY_TARGETS = 200
MOST_SECONDS_UNASKED = 3600  # for that many
RANKING_SHARE = 0.25  # of a time limit
MOST_RANKING_SECONDS = 600
LIKELIEST = 10  # goals that are taken from a longer list


@dataclass
class Agenda:
    run: Run
    threats: list[Threat]
    settings: AuditSettings
    gate: Gate
    finished: set[Threat] = field(default_factory=set)
    searches: list[Search] = field(default_factory=list)

    def gate_for(self, threat: Threat) -> Gate:
        return self.settings.gate_for(threat, self.gate)

    @property
    def runs_everything(self) -> bool:
        has_limit = any(self.gate_for(threat).judges_attack for threat in self.threats)
        return self.settings.compares or bool(self.gate.baseline) or not has_limit

    def needed(self) -> list[Threat]:
        """Those whose figure a verdict or a comparison rests on."""
        if self.runs_everything:
            return self.threats
        return [threat for threat in self.threats if self.gate_for(threat).judges_attack]

    def work(self, newer: Sequence[Threat]) -> None:
        """Of the `newer` threats, the likeliest join the others."""
        is_short = self._announce([*self.needed(), *newer[:LIKELIEST]])
        with suppress(Stop):
            if len({threat.goal for threat in newer}) > LIKELIEST:
                newer = self._ranked(newer, LIKELIEST)
            self.threats = [*self.threats, *newer]
            needed = self.needed()
            for threat in self._ranked(needed) if is_short or self.settings.fail_fast else needed:
                self._settle(threat, uses_all_images=self.runs_everything and not is_short)
            self._fill_in()
            if self.settings.search:
                self._search()

    def _announce(self, threats: list[Threat]) -> bool:
        """Whether time is short."""
        run, settings, (least, most) = self.run, self.settings, estimate(self.run, threats)
        names = list(dict.fromkeys(name for threat in threats for name in threat.goal.classes))
        is_unasked = len(names) >= MANY_TARGETS and not (settings.targets or settings.time_limit)
        if is_unasked and most > MOST_SECONDS_UNASKED:
            raise InputError(
                f"Attacking all {len(names):,} classes may take {about(most)}. "
                "Give --time-limit 30m to search for the worst ones, --target a,b for those that "
                "matter, or --target all to go ahead."
            )
        time = f"That takes {about(most)}"
        if not self.runs_everything:
            if about(least) != about(most):
                time = f"A clear failure takes {about(least)}, and a pass {about(most)}"
            time += " (longer near a limit)"
        extras = ["the encoder's attacks"] * run.ensembles.attack.uses_clip
        extras += ["the search"] * settings.search
        time += f", without {' and '.join(extras)}" * bool(extras)
        time += f", so it stops after {about(run.clock.left)}" if run.clock.left < most else ""
        constraints = ", ".join(dict.fromkeys(threat.constraint.title for threat in threats))
        preset = run.ensembles.preset
        run.clock(Message(f"Attacking {listing(names)} {constraints}, preset {preset}. {time}."))
        return run.clock.left < most

    def _ranked(self, threats: Sequence[Threat], most: int | None = None) -> list[Threat]:
        """A goal's threats stay together, and in their order."""
        seconds = RANKING_SHARE * self.run.clock.left
        seconds = MOST_RANKING_SECONDS if math.isinf(seconds) else seconds
        each = list({threat.goal: threat for threat in reversed(threats)}.values())[::-1]
        ranked = likeliest_first(self.run, each, self.gate, seconds)[:most]
        return [threat for first in ranked for threat in threats if threat.goal == first.goal]

    def _settle(self, threat: Threat, uses_all_images: bool) -> None:
        run, gate = self.run, self.gate_for(threat)
        if threat.is_direct and (inherited := threat.inherited) in self.threats:
            run.begin(inherited, self.gate_for(inherited))  # for a δ to start from

        def has_failed(result: Result) -> bool:
            return limit_status(result, gate) == "failed"

        is_thorough = self.runs_everything and not self.settings.fail_fast
        try:
            run.attack(threat, gate, None if is_thorough else has_failed)
        except Unattackable as error:
            self._do_without(threat, error)
            return
        run.narrow(threat, gate, uses_all_images)
        if gate.judges_attack or self.gate.baseline:
            run.confirm_gradients(threat, gate)
        self.finished.add(threat)
        result = judge(run.evidence(threat), gate).peak.result
        highest = peak(result, gate)
        rate = f"{'at least ' * (result.lower_bound and highest < 1)}{highest:.1%}"
        what = f"{listing(threat.goal.classes)} {threat.constraint.title}"
        run.clock(Message(f"{what}, {threat.knowledge.attacker} attacker: {rate}."))
        if self.settings.fail_fast and run.evidence(threat).failures(gate):
            raise Stop

    def _do_without(self, threat: Threat, error: Unattackable) -> None:
        if not threat.is_direct or self.gate_for(threat).judges_attack:
            raise error
        self.run.clock(Message(f"There is no direct attack. {error}", warning=True))
        self.threats = [other for other in self.threats if not other.is_direct]

    def _fill_in(self) -> None:
        """A figure without a limit gets one short attack. Of the failed goals, the worst does."""
        run, failed = self.run, {}
        for threat in self.finished:
            if failures := run.evidence(threat).failures(gate := self.gate_for(threat)):
                failed[threat.goal] = peak(failures[-1].result, gate)
        worst = max(self.threats, key=lambda threat: failed.get(threat.goal, 0)).goal
        for threat in self.threats:
            run.borrow(threat)
            if threat in self.threats and (threat.goal not in failed or threat.goal == worst):
                try:
                    run.begin(threat, self.gate_for(threat))
                except Unattackable as error:
                    self._do_without(threat, error)

    def _search(self) -> None:
        groups: dict[object, dict[object, Threat]] = {}
        for threat in self.threats:
            groups.setdefault((threat.is_direct, threat.goal.kind), {})[threat.goal] = threat
        for group in groups.values():
            threats = list(group.values())
            threats = self._ranked(threats, LIKELIEST) if len(threats) > 2 * LIKELIEST else threats
            self.searches.append(Search(threats, self.gate_for(threats[0])))
        for search in self.searches:
            search.run(self.run)
