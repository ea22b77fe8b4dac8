"""Trying the store's perturbations for a threat that they weren't made for.

A release's answers under a perturbation serve every goal, so each is run only once.
"""

from collections.abc import Sequence

import numpy as np

from saecli.evaluation.bench import Bench
from saecli.threats.threat import Threat
from saecli.workflows.audit.evidence import Held, ThreatEvidence
from saecli.workflows.audit.store import Store

MOST_NEAR_A_LIMIT = 3  # that more images may yet take beyond it, beside the strongest


class Screen:
    def __init__(self, store: Store, bench: Bench) -> None:
        self.store, self.bench = store, bench
        self._answers: dict[object, list[np.ndarray]] = {}

    def _hits(self, threat: Threat, held: Sequence[Held], numbers: range) -> list[np.ndarray]:
        """[perturbation, image], for each release."""
        goal, answers = threat.goal, []
        for each in held:
            key = each.source, self.bench.gallery(goal), numbers
            if key not in self._answers:
                self._answers[key] = self.bench.answers_under(self.store.load(each), goal, numbers)
            answers.append(self._answers[key])
        by_release = zip(numbers, zip(*answers, strict=True), strict=True)
        return [self.bench.hits(goal, number, tries) for number, tries in by_release]

    def rates(self, threat: Threat, held: Sequence[Held], numbers: range) -> np.ndarray:
        """[perturbation, release]."""
        return _shares(self._hits(threat, held, numbers))

    def strongest(
        self, evidence: ThreatEvidence, held: Sequence[Held], numbers: range
    ) -> list[Held]:
        """Those that would raise one of its figures, or that come near one of its limits."""
        if not held:
            return []
        hits = self._hits(evidence.threat, held, numbers)
        results = [row.result for row in evidence.on_sample(0)]
        if not evidence.threat.constraint.is_universal and results:
            broken = [own[counted] for own, counted in map(results[-1].hits, results[-1].models)]
            return [held[place] for place in _adding_most(np.hstack(hits), np.hstack(broken))]
        rates = _shares(hits)
        known = [[model.asr for model in result.models] for result in results]
        best = _with_means(np.array(known or [[0] * len(numbers)])).max(0)
        columns = _with_means(rates)
        chosen = list(columns.argmax(0)[columns.max(0) > best + 1e-9])
        for releases, limit in evidence.watched:
            watched = rates[:, releases].max(1) if releases else rates.mean(1)
            nearest = np.argsort(-watched, kind="stable")[:MOST_NEAR_A_LIMIT]
            chosen += [
                place for place in nearest if limit is not None and watched[place] > limit / 2
            ]
        return [held[place] for place in dict.fromkeys(chosen)]


def _shares(hits: list[np.ndarray]) -> np.ndarray:
    return np.stack([own.sum(1) / max(1, own.shape[1]) for own in hits], 1)


def _with_means(rates: np.ndarray) -> np.ndarray:
    return np.hstack([rates, rates.mean(1, keepdims=True)])


def _adding_most(hits: np.ndarray, is_broken: np.ndarray) -> list[int]:
    """As few of the rows as break every image that any of them does."""
    chosen = []
    while (gains := (hits & ~is_broken).sum(1)).any():
        chosen.append(int(gains.argmax()))
        is_broken = is_broken | hits[chosen[-1]]
    return chosen
