"""What a direct limit costs for each class, in plain float32 gradients of the same network.

python -m benchmarks.audit_cost MODEL DATASET POOD --targets a,b [--eps 8 --informed --plain 8000]

A unit is the CPU time of one image's gradient at batch 16. `--plain` also runs a plain attack of
that many gradients on each class, to show whether the audit has kept its strength.
`--out` keeps the audit's folder and its cache. With OMP_NUM_THREADS=1 and 2, compare the clock.
"""

import argparse
import os
import resource
import time
from statistics import fmean
from tempfile import TemporaryDirectory
from unittest import mock

import torch

import saecli
from benchmarks.plain import Release, universal_pgd
from cil_export.common.allocator import keep_freed_memory
from saecli.models.operators.fixed_convolution import FixedConvolution
from saecli.models.operators.windows import convolution

BATCH, SECONDS_BETWEEN_TIMINGS = 16, 10
PLAIN = staticmethod(convolution)


class Unit:
    """A listener that times a plain gradient now and then, since a machine's pace drifts."""

    def __init__(self, release, images):
        self.release, self.images, self.times, self.due = release, images, [], 0

    def __call__(self, event):
        if time.monotonic() >= self.due:
            start = time.process_time()
            with mock.patch.object(FixedConvolution, "__call__", PLAIN), torch.enable_grad():
                universal_pgd(self.release, self.images, self.release.classes[0], 8, 1)
            self.times.append(time.process_time() - start)
            self.due = time.monotonic() + SECONDS_BETWEEN_TIMINGS + 20 * self.times[-1]

    @property
    def seconds(self):
        return fmean(self.times[1:] or self.times) / BATCH


def main(temporary):
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "dataset", "pood", "--labels", "--resize"):
        parser.add_argument(name)
    parser.add_argument("--targets", default="all")
    parser.add_argument("--eps", type=int, default=8)
    parser.add_argument("--max-direct-asr", type=float, default=0.2)
    parser.add_argument("--informed", action="store_true")
    parser.add_argument("--plain", type=int, default=0)
    parser.add_argument("--out", default=temporary)
    given = parser.parse_args()
    os.environ["SAECLI_CACHE"], folder = f"{given.out}/cache", f"{given.out}/audit"
    keep_freed_memory()
    io = saecli.ModelIO(resize=given.resize, problem_type="single-label")
    spec = saecli.find_models(given.model, labels=given.labels, io=io)[-1]
    test, pood = saecli.load_images(given.dataset), saecli.load_images(given.pood, "train")
    informed = saecli.load_images(given.dataset, "train") if given.informed else None
    release = Release(spec)
    practice = release.read((informed or pood).sample(3000, 0))
    unit = Unit(release, practice)

    def audit(listener):
        start = time.process_time()
        found = saecli.audit(
            *([spec], test, pood, saecli.AttackSettings(eps=given.eps, clip="none")),
            saecli.AuditSettings(targets=given.targets.split(",")),
            # Some builds of the network score better on a crop, which would stop the audit.
            gate=saecli.Gate(max_direct_asr=given.max_direct_asr, trust_preprocessing=True),
            informed=informed,
            out=folder,
            listener=listener,
        )
        return found, time.process_time() - start

    start = time.monotonic()
    found, seconds = audit(unit)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"The audit takes {time.monotonic() - start:.0f} s by the clock, and {peak:.2f} GiB.")
    each, unit = (seconds - sum(unit.times)) / len(found.direct), unit.seconds
    print(
        f"A unit is {1000 * unit:.1f} ms. A class takes {each:.0f} s, or {each / unit:,.0f} units."
    )
    print(
        f"A repeat takes {audit(lambda event: None)[1]:.0f} s, without starting Python.", flush=True
    )
    for result in found.direct:
        line = f"{result.target}: {result.verdict.status}, at {result.sasr:.1%}"
        line += f" after {result.support.steps} steps"
        if given.plain:
            delta = universal_pgd(release, practice, result.target, given.eps, given.plain // BATCH)
            clean = release.read(test, without=result.target)
            line += f"; the plain attack reaches {release.rate(clean + delta, result.target):.1%}"
        print(line, flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(temporary)
