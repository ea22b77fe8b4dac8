"""How long an audit will take, from timed steps."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from saecli.models.costs import seconds_of
from saecli.threats.threat import Threat
from saecli.workflows.audit.evidence import Case, ThreatEvidence
from saecli.workflows.audit.run import Run

TIMED_IMAGES = 8
INFERENCES_PER_STEP = 20  # of an attack on each image, whose later runs take only some images


def estimate(run: Run, work: Sequence[ThreatEvidence], uses_all_images: bool) -> float:
    """In seconds, if every attack takes its fewest steps. An encoder's attacks are left out."""
    inference = fmean(_seconds_an_image(run, number) for number in {0, len(run.releases) - 1})
    paces: dict[object, float] = {}

    def seconds(case: Case, sample: int) -> float:
        threat, settings = case.threat, case.member.settings
        images = len(run.benches[sample].gallery(threat.goal).images)
        measuring = images * len(run.numbers(threat)) * inference
        if not threat.constraint.is_universal:
            return measuring + case.new_steps * images * INFERENCES_PER_STEP * inference
        kind = threat.is_direct, settings.method, settings.augment, str(settings.options)
        if kind not in paces:
            paces[kind] = run.attackers.prepare(case).estimate_seconds(len(work)) / case.new_steps
        return measuring + paces[kind] * case.new_steps

    made = Counter((own.release, own.threat.having("first")) for own in run.store.held.values())
    total, is_repeat = 0.0, bool(work) and _is_repeat(run, work[0].threat)
    for evidence in work:
        cases = [
            Case(evidence.threat, member, stage)
            for member in evidence.members
            for stage in range(member.stages_to_reach(member.fewest_steps))
            if member.usual_steps
        ]
        threat = evidence.threat
        release = run.releases.open(-1 if threat.is_direct else 0).file.sha256
        left = cases[made[release, threat.having("first")] :]
        total += sum(seconds(case, 0) for case in left)
        if not is_repeat:  # what needn't be made again must still be measured
            images = len(run.benches[0].gallery(threat.goal).images)
            total += (len(cases) - len(left)) * images * inference
        if left or (cases and not is_repeat):
            total += seconds(cases[0], -1 if uses_all_images else min(1, len(run.benches) - 1))
    return total


def _is_repeat(run: Run, threat: Threat) -> bool:
    view = run.releases.pipeline(run.numbers(threat)[0]).view
    now = run.releases.open(-1).file.sha256, run.benches[0].gallery(threat.goal).sha256(view)
    return any(own.measured_on == now for own in run.store.earlier)


def _seconds_an_image(run: Run, number: int) -> float:
    gallery, pipeline = run.benches[0].gallery(), run.releases.pipeline(number)
    pixels = gallery.clean(pipeline.view).take(np.arange(TIMED_IMAGES) % len(gallery.images))
    return seconds_of(lambda: pipeline.answers(pixels, 0)) / TIMED_IMAGES
