"""How long an audit will take, from timed steps."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from saecli.attacks.costs import seconds_of
from saecli.threats.threat import Threat
from saecli.workflows.audit.plan import due_cases
from saecli.workflows.audit.run import Run
from saecli.workflows.audit.table import Case

TIMED_IMAGES = 4
INFERENCES_PER_GRADIENT = 3


class Estimate(NamedTuple):
    """In seconds, without an encoder's attacks."""

    least: float  # if the first attack settles each threat
    most: float  # if every attack runs as far as it is due, and no figure keeps rising


def estimate(run: Run, threats: Sequence[Threat]) -> Estimate:
    lineup, paces = run.lineup, {}
    inference = fmean(_seconds_an_image(run, number) for number in {0, len(lineup.models) - 1})

    def seconds(case: Case, looks: Iterable[int]) -> float:
        threat, settings = case.threat, case.member.settings
        images = sum(len(run.looks[look].gallery(threat.goal).images) for look in looks)
        measuring = images * len(run.numbers(threat)) * inference
        if not threat.constraint.is_learned:
            return measuring + case.new_steps * images * INFERENCES_PER_GRADIENT * inference
        if (kind := (threat.is_direct, settings.method, settings.augment)) not in paces:
            paces[kind] = run.attackers.prepare(case).estimate_seconds() / case.new_steps
        return measuring + paces[kind] * case.new_steps

    least = most = 0.0
    first_looks = [look for look in run.looks if look <= 0]
    for threat in threats:
        cases = [case for case in due_cases(run.evidence(threat)) if case.member.usual_steps]
        least += seconds(cases[0], first_looks[:1])
        most += sum(seconds(case, first_looks) for case in cases)
    return Estimate(least, most)


def _seconds_an_image(run: Run, number: int) -> float:
    bench, model = run.looks[0], run.lineup.open(number)
    places = np.arange(TIMED_IMAGES) % len(bench.images)
    pixels = bench.gallery().clean(bench.view(number)).take(places)
    return seconds_of(lambda: model.answers(pixels)) / TIMED_IMAGES
