"""The order in which an audit attacks, and where it stops."""

import math
from collections.abc import Sequence
from contextlib import suppress

from cil_export.common.errors import InputError
from cil_export.common.events import Message, about
from saecli.data.names import listing, short_name
from saecli.evaluation.result import Result
from saecli.perturbations.per_image import AnyPerturbation
from saecli.workflows.audit.campaign import Campaign, Variant
from saecli.workflows.audit.clock import Clock, Stop
from saecli.workflows.audit.outcome import harm, worst_first
from saecli.workflows.audit.ranking import by_noise, by_short_attacks
from saecli.workflows.audit.settings import AuditSettings

MANY_TARGETS = 200
MOST_SECONDS_UNASKED = 3600  # for that many
RANKING_SHARE = 0.25  # of a time limit
MOST_RANKING_SECONDS = 600
PICTURED = 20
_Made = list[tuple[Variant | None, AnyPerturbation]]


class Schedule:
    def __init__(
        self,
        inherited: Campaign,
        direct: Campaign | None,
        targets: list[str],
        budgets: Sequence[int],
        settings: AuditSettings,
        clock: Clock,
    ) -> None:
        self.inherited, self.direct, self.settings, self.clock = inherited, direct, settings, clock
        self.targets, self.budgets = targets, sorted(budgets, reverse=True)
        self.results: dict[tuple[str, int], Result] = {}
        self.direct_results: dict[tuple[str, int], Result] = {}
        self.peaks: dict[tuple[str, int], Result] = {}
        self.covered: list[str] = []
        self.has_failed = False

    def run(self) -> None:
        self._announce()
        with suppress(Stop):
            for target in self._ranked():
                for eps in self.budgets:
                    if self.has_failed and self.settings.fail_fast:
                        return
                    self._attack(target, eps)
                self.covered.append(target)

    def _announce(self) -> None:
        variants = [*self.inherited.variants, *(self.direct.variants if self.direct else [])]
        lineup, bench = self.inherited.looks[0].lineup, self.inherited.looks[0]
        pace = (
            variants[0].seconds
            / variants[0].steps
            / variants[0].attacker.batch_size(variants[0].settings)
        )
        # Answering takes about a third as long as a gradient.
        self.measuring_seconds = pace / 3 * len(bench.images) * len(lineup.models)
        each = sum(variant.seconds for variant in variants)
        each += self.measuring_seconds * len(self.inherited.variants)
        self.seconds = each * len(self.targets) * len(self.budgets)
        self.is_short = self.clock.left < self.seconds
        for campaign in filter(None, (self.inherited, self.direct)):
            # Without a verdict to settle, a figure takes all the images, if there is the time.
            if not campaign.gate.is_set:
                is_gated = self.inherited.gate.is_set or self.settings.max_direct_asr is not None
                campaign.looks = (
                    campaign.looks[:1] if is_gated or self.is_short else campaign.looks[-1:]
                )
        settings, attack = self.settings, variants[0].settings
        is_unasked = len(self.targets) >= MANY_TARGETS and not (
            settings.targets or settings.time_limit
        )
        if is_unasked and self.seconds > MOST_SECONDS_UNASKED:
            raise InputError(
                f"Attacking all {len(self.targets):,} classes may take "
                f"{about(self.seconds)}. "
                "Give --time-limit 30m to search for the worst ones, --target a,b for those that "
                "matter, or --target all to go ahead."
            )
        limit = f", so it stops after {about(self.clock.left)}" if self.is_short else ""
        self.clock(
            Message(
                f"Attacking {lineup.models[0].path.name} with {attack.traits.title} towards "
                f"{listing(self.targets)} at ε {', '.join(f'{eps}/255' for eps in self.budgets)}: "
                f"preset {variants[0].attacker.preset(attack)} on {variants[0].attacker.device}. "
                f"That may take {about(self.seconds)}{limit}."
            )
        )

    def _ranked(self) -> list[str]:
        is_short, eps = self.is_short, self.budgets[0]
        if not (is_short or self.settings.fail_fast):
            return self.targets
        targets = by_noise(self.inherited.looks[0], self.targets, eps)
        seconds = RANKING_SHARE * self.clock.left if is_short else MOST_RANKING_SECONDS
        rounds = 1 if self.settings.fail_fast else 2
        targets, best = by_short_attacks(self.inherited, targets, eps, seconds, rounds)
        if best and self.settings.fail_fast:
            self._conclude(targets[0], [(None, best)], is_whole=False)
        return targets

    def _attack(self, target: str, eps: int) -> None:
        campaign, made = self.inherited, _Made()
        is_hurried = self.settings.fail_fast or self.is_short
        for variant in campaign.variants:
            variant = self._fitted(variant.with_(eps=eps))
            made.append((variant, variant.make(target, campaign.folder.perturbations)))
            if is_hurried and len(made) < len(campaign.variants):  # the end may come at any time
                self._conclude(target, made, is_whole=False)
                if self.has_failed and self.settings.fail_fast:
                    raise Stop
        against_last = self._against_last(target, eps) if len(campaign.numbers) == 1 else None
        # A lone model is both attackers' own, and whoever has the last can still use an old δ.
        own = [*made, *((None, found) for _, found in against_last or [])]
        result = self._conclude(target, own)
        text = f"{short_name(target)} at ε {eps}: SASR {result.sasr:.1%}"
        if self.has_failed and self.settings.fail_fast:
            self.clock(Message(f"{text}."))
            raise Stop
        if self.direct and (against_last := against_last or self._against_last(target, eps)):
            either = [*against_last, *((None, found) for _, found in made)]
            self._note(
                direct := self.direct.conclude(target, either).strongest, self.direct_results
            )
            text += f", direct ASR {direct.sasr:.1%}"
        self.clock(Message(f"{text}."))

    def _conclude(self, target: str, made: _Made, is_whole: bool = True) -> Result:
        strongest, peak = self.inherited.conclude(target, made, is_whole)
        self._note(strongest, self.results)
        self._note(peak, self.peaks)
        return strongest

    def _against_last(self, target: str, eps: int) -> _Made:
        if not self.direct:
            return []
        variant = self.direct.variants[0].with_(eps=eps)
        last = self.direct.looks[0].lineup.outputs[-1]
        if not self.direct.gate.is_set and last.output_of(target) not in last.learned:
            return []
        return [(variant, variant.make(target, self.direct.folder.perturbations))]

    def _fitted(self, variant: Variant) -> Variant:
        """The first attack is cut to the time left, so that there is a figure to show."""
        available = self.clock.left - 2 * self.measuring_seconds
        if self.results or variant.seconds <= available:
            return variant
        return variant.with_(steps=max(4, math.floor(variant.steps * available / variant.seconds)))

    def _note(self, result: Result, among: dict[tuple[str, int], Result]) -> None:
        gate, case = self.inherited.gate, (result.target, result.eps)
        earlier = among.get(case, result)
        has_failed = earlier.verdict and earlier.verdict.status == "failed"
        among[case] = earlier if has_failed and harm(earlier, gate) > harm(result, gate) else result
        self.has_failed |= bool(result.verdict and result.verdict.status == "failed")
        self.clock.may_stop = True
        # Only the worst keep their pictures, or a thousand targets' would fill the memory.
        pictured = worst_first([own for own in among.values() if own.pictures], gate)
        for own in pictured[PICTURED:]:
            among[own.target, own.eps] = own.model_copy(update={"pictures": None})
