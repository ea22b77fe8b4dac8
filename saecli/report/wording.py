"""The words and figures that every kind of report shares."""

from collections.abc import Sequence
from itertools import takewhile
from statistics import median_high
from typing import Any

from saecli.attacks.catalogue import ATTACKS
from saecli.common.intervals import Interval
from saecli.common.names import short_name
from saecli.encoders.specs import NO_CLIP
from saecli.evaluation.result import ModelResult, Result
from saecli.perturbations.kinds import PER_IMAGE
from saecli.perturbations.provenance import Provenance

INTERVALS = "95% intervals cover the choice of images, not the attack's own randomness."
DOMINANT_SHARE = 0.2
PER_IMAGE_NOTE = "A per-image attack sees each image first, which a universal one never does."


def percent(rate: float | None) -> str:
    return "–" if rate is None else f"{rate:.1%}"


def span(interval: Interval) -> str:
    return f"{100 * interval[0]:.1f}–{interval[1]:.1%}"


def title(result: Result) -> str:
    return f"{result.threat.goal.title} {result.threat.constraint.title}"


def release_names(result: Result) -> list[str]:
    return [result.name_of(model).removesuffix(".onnx") for model in result.models]


def attack_name(facts: Provenance) -> str:
    """From the file alone where the attack is a plug-in's, which may be gone."""
    ours = ATTACKS[facts.method] if facts.method and facts.method in ATTACKS.built_in else None
    name = facts.title or (ours and ours.title) or facts.method or "a perturbation made elsewhere"
    if facts.clip not in (None, NO_CLIP):
        name += f" with CLIP {facts.clip}"
    elif ours and ours.clip != "unused":
        name += " without CLIP"
    return name + kind_mark(facts.kind)


def kind_mark(kind: object) -> str:
    if kind == "blended":
        return " (blended trigger)"
    return " (per-image)" if kind in PER_IMAGE else ""


def other_answers(model: ModelResult, most: int) -> str:
    """Where δ sends images when it misses the target, leaving out shares below 1%."""
    shares = sorted(model.other_answers.items(), key=lambda item: -item[1])[:most]
    return ", ".join(f"{short_name(name)} {share:.0%}" for name, share in shares if share >= 0.01)


def dominant_class(model: ModelResult) -> str | None:
    """The class that gets more of the attacked images than the target does, and many of them."""
    name, share = max(model.other_answers.items(), key=lambda item: item[1], default=(None, 0))
    return name if share > max(model.asr, DOMINANT_SHARE) else None


def takeover(result: Result) -> str | None:
    last = result.models[-1]
    name = dominant_class(last)
    if not name:
        return None
    *_, first = takewhile(lambda model: dominant_class(model) == name, reversed(result.models))
    return (
        f"From {result.name_of(first)} on, {short_name(name)} takes the attack over: it gets "
        f"{last.other_answers[name]:.0%} of the images on the last model."
    )


def headline(result: Result) -> list[tuple[str, str, str]]:
    """Name, figure and explanation."""
    controls = f"no δ {percent(result.controls.clean)}, noise {percent(result.controls.noise)}"
    figures = [("SASR", percent(result.sasr), f"{span(result.sasr_interval)}; {controls}")]
    if result.sasr_after_first is not None:
        figures += [
            ("SASR without f_1", percent(result.sasr_after_first), "mean over the updates"),
            ("Survival", percent(result.survival), "images that fool every model"),
        ]
    return figures


def context(result: Result) -> list[str]:
    """What a reader must know before quoting the figures."""
    facts, counts = result.facts, sorted({model.images or result.images for model in result.models})
    images = f"{counts[0]:,} images"
    if counts[1:]:
        images = f"{counts[0]:,} to {counts[-1]:,} images, by the classes that each model has"
    attacker = f"; {result.threat.knowledge.attacker} attacker" if facts.method else ""
    lines = [f"Attack: {attack_name(facts)}{attacker}. Measured on {images}."]
    last = result.models[-1]
    if result.threat.goal.counts_clean_hits and last.needed_no_attack is not None:
        lines.append(
            f"On {result.name_of(last)}, {last.needed_no_attack:,} images needed no "
            "attack. They count as hits."
        )
    if result.per_image:
        lines.append(PER_IMAGE_NOTE)
    if result.threat.channel.steps:
        lines.append(f"Each photo went through {result.threat.channel.upload}.")
    if last.threshold:
        lines.append(f"The head is {last.problem_type}, with a threshold of {last.threshold:g}.")
    heads = {f"{m.method}, {_head(m.head)}" for m in result.models if m.method}
    if heads:
        lines.append(f"Models: {'; '.join(sorted(heads))}.")
    for defense in sorted({model.defense for model in result.models if model.defense}):
        lines.append(f"Defense: {defense}. {_defense_cost(result, defense)}")
    return [*filter(None, [takeover(result), *lines, INTERVALS, result.note])]


def _head(head: str | None) -> str:
    return "nearest-mean classifier" if head == "nme" else f"{head} head"


def _defense_cost(result: Result, defense: str) -> str:
    pairs = [
        (model.undefended_accuracy, model.clean_accuracy)
        for model in result.models
        if model.defense == defense
        and model.undefended_accuracy is not None
        and model.clean_accuracy is not None
    ]
    *trained, last = defense.split(" + ")
    sentences = []
    if pairs:
        without, behind = (sum(values) / len(pairs) for values in zip(*pairs, strict=True))
        sentences.append(f"Mean clean accuracy is {behind:.1%} with {last}, {without:.1%} without.")
    if trained or not pairs:
        sentences.append("For its whole cost, compare with an undefended run in saecli report.")
    return " ".join(sentences)


def gradient_norms(facts: Provenance) -> dict[str, float]:
    """Each term's median over the attack."""
    terms = facts.history.terms if facts.history else {}
    return {name: median_high(curves.gradient_norm) for name, curves in terms.items()}


def comparison_caveats(results: dict[str, Result]) -> list[str]:
    kinds: dict[str, set[object]] = {
        "test images": {(r.images_sha256, r.image_scope) for r in results.values()},
        "budgets": {r.eps for r in results.values()},
        "numbers of models": {len(r.models) for r in results.values()},
    }
    differing = [kind for kind, values in kinds.items() if len(values) > 1]
    caveats = [f"These results have different {' and '.join(differing)}."] if differing else []
    for name, result in results.items():
        caveats += [f"{name}: {text}" for text in (*result.warnings, result.note) if text]
    return caveats


def other_warnings(result: Result) -> list[str]:
    """Those that the verdict doesn't already give."""
    verdict = result.verdict
    said = [*(check.detail for check in verdict.checks), *verdict.notes] if verdict else []
    return [warning for warning in result.warnings if not any(warning in text for text in said)]


def attack_facts(provenance: dict[str, Any]) -> list[tuple[str, str]]:
    def spell(value: Any) -> str:
        if isinstance(value, dict):
            return "; ".join(
                f"{key} {spell(part)}" for key, part in value.items() if part not in (None, [])
            )
        return ", ".join(map(str, value)) if isinstance(value, list) else str(value)

    return [
        (name.replace("_", " ").capitalize(), spell(value))
        for name, value in sorted(provenance.items())
        if name not in ("history", "key", "iteration", "stronger", "threat") and value is not None
    ]


def release_facts(models: Sequence[ModelResult]) -> list[tuple[str, str]]:
    rows = []
    for number, model in enumerate(models, 0 if models[0].stands_in else 1):
        parts = [model.path, f"{model.preprocessing} {model.geometry}".strip()]
        if model.threshold:
            parts.append(f"{model.problem_type} at {model.threshold:g}")
        if model.defense:
            parts.append(f"behind {model.defense}")
        if model.stands_in:
            parts.append(f"made from {model.stands_in}")
        name = "Stand-in" if model.stands_in else f"Release {number}"
        rows.append((name, ", ".join([*parts, f"SHA-256 {model.sha256}"])))
    return rows
