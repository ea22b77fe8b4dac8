"""Measuring a model before and after hardening."""

from dataclasses import replace

from saecli.evaluation.bench import Bench
from saecli.evaluation.lineup import Lineup
from saecli.workflows.audit.campaign import Variant, direct_variant, inherited_variants
from saecli.workflows.harden.job import Job
from saecli.workflows.harden.outcome import Change, Hardened, Trial


def fresh_attacks(job: Job) -> list[Variant]:
    """An audit's, so that it can't contradict the table."""
    attack = job.attack.model_copy(update={"steps": job.effort.trial_steps})
    return inherited_variants([job.first], attack)


def judge(job: Job) -> Hardened:
    """By attacks of another seed, on images that it didn't train on, through onnxruntime."""
    before = job.models[-1]
    after = replace(
        before,
        path=job.candidate,
        labels=job.newest.names(),
        feeding=job.newest.io,
        labels_from=None,
    )
    own = job.lineup
    lineup = Lineup(
        [before, after], own.images, own.size, own.settings, False, job.device, job.listener
    )
    fresh = fresh_attacks(job)
    directs = [direct_variant(job.attacker(spec, "direct"), job.attack) for spec in (before, after)]
    trials = []
    for variant in directs:
        variant.attacker.scored = job.scored
    with Bench(lineup) as bench:
        for target in job.tried:
            results = [bench.measure(own.make(target, job.work / "trials")) for own in fresh]
            direct = [
                bench.measure(
                    variant.with_(eps=job.attack.eps).make(target, job.work / "trials"),
                    [number],
                ).sasr
                for number, variant in enumerate(directs)
            ]
            inherited = Change(*(max(own.models[n].asr for own in results) for n in (0, 1)))
            trials.append(
                Trial(
                    target,
                    target in job.banked,
                    inherited,
                    Change(*map(max, direct, inherited)),
                )
            )
    accuracy = Change(*(model.clean_accuracy or 0 for model in results[0].models))
    return Hardened(job.candidate, accuracy, trials, len(bench.images), job.attack.clip)
