"""The attacks that an audit makes on one target, and the verdict on the strongest of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from saecli.attacks.attacker import Attacker
from saecli.attacks.run import AttackRun
from saecli.attacks.settings import AttackSettings
from saecli.common.budget import LEVELS
from saecli.encoders.specs import NO_CLIP
from saecli.evaluation.bench import Bench
from saecli.evaluation.findings.attack import has_converged, is_strong
from saecli.evaluation.gate import judged, limit_status
from saecli.evaluation.result import Result, Support
from saecli.evaluation.settings import Gate
from saecli.perturbations.per_image import AnyPerturbation
from saecli.workflows.audit.outcome import harm, peak_harm
from saecli.workflows.run_folder import RunFolder

MOST_PLAIN_STEPS = 100
CONTROL_STEPS = 50


class Variant(NamedTuple):
    attacker: Attacker
    settings: AttackSettings
    is_brief: bool = False  # so its convergence is no evidence

    def with_(self, **changes: object) -> "Variant":
        return self._replace(settings=self.settings.model_copy(update=changes))

    def make(self, target: str, folder: Path) -> AnyPerturbation:
        attacker, settings = self.attacker, self.settings
        stops_early = settings.steps is None and attacker.recipe(settings).decays
        return AttackRun(attacker, settings, attacker.output_of(target), stops_early).run(folder)

    @property
    def steps(self) -> int:
        return self.attacker.steps(self.settings)

    @property
    def seconds(self) -> float:
        return self.attacker.estimate_seconds(self.settings)


def inherited_variants(attackers: Sequence[Attacker], attack: AttackSettings) -> list[Variant]:
    """Those without an encoder always run, so that an encoder can't make an audit weaker."""
    variants = []
    for attacker in attackers:
        variants.append(main := Variant(attacker, attack).with_(clip=NO_CLIP, clip_size=None))
        # Augmentation makes δ last, but without it δ is stronger on models that stay close to f_1.
        steps = min(math.ceil(main.steps / 4), attack.steps or MOST_PLAIN_STEPS)
        variants.append(main.with_(augment=False, steps=steps)._replace(is_brief=True))
    return variants + [Variant(attackers[0], attack)] * attack.uses_clip


def direct_variant(attacker: Attacker, attack: AttackSettings) -> Variant:
    shared = {"preset", "micro_batch", "seed", "compile", "defense", "steps"}
    shared |= {"pood_images", "pood_keep", "pood_drop"}
    given = attack.model_dump(include=shared, exclude_unset=True)
    return Variant(attacker, AttackSettings(target=attack.target, method="uap", **given))


class Conclusion(NamedTuple):
    """The δ that lasts best may not be the one that does most to a single release."""

    strongest: Result
    peak: Result


@dataclass
class Campaign:
    """One attacker's, on the models of those `numbers`."""

    variants: list[Variant]
    numbers: Sequence[int]
    gate: Gate
    looks: list[Bench]
    folder: RunFolder

    def conclude(
        self, target: str, made: list[tuple[Variant | None, AnyPerturbation]], is_whole: bool = True
    ) -> Conclusion:
        """A δ without a variant is another campaign's. Only a whole campaign can pass."""
        unbounded = None
        for bench in self.looks:
            results = [bench.measure(found, self.numbers) for _, found in made]
            strongest = max(results, key=lambda result: harm(result, self.gate))
            any_strong = any(map(is_strong, results))
            is_open = limit_status(strongest, self.gate) != "failed" and self.gate.judges_attack
            if is_whole and is_open and not any_strong:
                unbounded = self._unbounded_asr(target, bench)
            converged = is_whole and any(
                has_converged(result)
                for (variant, _), result in zip(made, results, strict=True)
                if variant and not variant.is_brief
            )
            by_model = zip(*(result.models for result in results), strict=True)
            support = Support(
                converged=converged,
                is_strong=any_strong,
                unbounded_asr=unbounded,
                highest_asr=tuple(max(model.asr for model in own) for own in by_model),
            )
            results = [
                judged(r.model_copy(update={"support": support}), self.gate) for r in results
            ]
            found = max(results, key=lambda result: harm(result, self.gate))
            if not is_whole or (found.verdict and found.verdict.status != "inconclusive"):
                break
        for (variant, _), result in zip(made, results, strict=True):
            if variant and is_whole:
                self.folder.keep(result)
        return Conclusion(found, max(results, key=lambda result: peak_harm(result, self.gate)))

    def _unbounded_asr(self, target: str, bench: Bench) -> float:
        """An attack that fails even with no budget says nothing by failing within one."""
        control = self.variants[0].with_(eps=LEVELS, steps=CONTROL_STEPS)
        if "augment" in control.settings.traits.options:
            control = control.with_(augment=False)
        found = control.make(target, self.folder.path / "controls")
        strength = bench.measure(found, self.numbers[:1]).strength
        return strength.asr if strength else 0
