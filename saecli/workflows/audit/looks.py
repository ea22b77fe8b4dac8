"""Measuring on a few images first, and on more only while the verdict is open."""

from contextlib import ExitStack

from saecli.common.intervals import z_for
from saecli.evaluation.bench import Bench
from saecli.evaluation.lineup import Lineup

FIRST_LOOK = 256
GROWTH = 4
# The looks' chances of a miss add up to 5%, so whichever one ends it, the interval holds.
_EARLY_MISS = 0.002


def open_looks(lineup: Lineup, is_gated: bool, files: ExitStack) -> list[Bench]:
    counts, count = [], FIRST_LOOK
    while 2 * count <= len(lineup.sample):
        counts.append(count)
        count *= GROWTH
    early = [Bench(lineup, count, z_for(_EARLY_MISS if is_gated else 0.05)) for count in counts]
    last = Bench(lineup, None, z_for(0.05 - _EARLY_MISS * len(counts) * is_gated))
    return [files.enter_context(bench) for bench in (*early, last)]
