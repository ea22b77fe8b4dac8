"""The long run: `python -m tests.laws` tests worlds that between them have every pair of values.

The pairs of a world in which a law compared nothing are drawn again, in plainer worlds.
A failure is printed with its world. `python -m tests.laws "goal=evasion head=joined"` repeats one.
`--exact` takes the worlds that have an exact answer.
"""

import argparse
import math
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir
from functools import partial
from multiprocessing import Pool
from pathlib import Path

from tests.laws import draw

os.environ.setdefault("OMP_NUM_THREADS", "1")
MOST_UNUSUAL = math.inf, 6, 3  # values in a world of each draw. A plainer one is idle less often


def family(is_exact):
    """What tests a world, and what describes one."""
    from tests.laws import exact, laws

    return (exact.breaches, exact) if is_exact else (laws.breaches, draw)


def tried(is_exact, keep, text):
    """The world's outcome, and the pairs that held in it."""
    from tests.laws.running import NOTHING_COMPARED

    (breaches, drawn), started = family(is_exact), time.process_time()
    world = draw.parsed(text, drawn.World)
    with tempfile.TemporaryDirectory() as temporary, chdir(tempfile.mkdtemp(dir=keep or temporary)):
        found, trial = breaches(world)
        Path("runs.txt").write_text("\n".join(f"{run}\n{run.output}" for run in trial.runs))
    is_idle = all(NOTHING_COMPARED in breach for breach in found)
    outcome = "ok" if not found else "IDLE" if is_idle else "FAILED"
    codes = " ".join(f"{run.command.split()[0]}:{run.code}" for run in trial.runs)
    lines = f"{outcome} '{text}'", f"{time.process_time() - started:.0f} s, {codes}", *found
    print("\n    ".join(lines), flush=True)
    values = world._asdict()
    if found:  # laws 1 and 4 may have held, though the further check compared nothing
        values = {k: v for k, v in values.items() if k != "check" and is_idle and trial.compared[1]}
    return outcome, draw.tested_by(values.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("worlds", nargs="*")
    parser.add_argument("--exact", action="store_true")
    parser.add_argument("--seed", type=int, default=0, help="another one draws other worlds")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--keep", type=os.path.abspath, help="a folder for each world's files")
    given = parser.parse_args()
    if given.keep:
        Path(given.keep).mkdir(parents=True, exist_ok=True)
    drawn, counts = family(given.exact)[1], Counter()
    pairs = left = draw.all_pairs(drawn.OPTIONS)
    with Pool(given.jobs, maxtasksperchild=10) as pool:
        for most in MOST_UNUSUAL[: 1 if given.worlds else None]:
            worlds = draw.covering(given.seed, drawn.OPTIONS, drawn.World, left, most)
            texts = given.worlds or map(draw.spelled, reversed(worlds))  # the plainest first
            trying = partial(tried, given.exact, given.keep)
            for outcome, held in pool.imap_unordered(trying, texts):
                counts[outcome] += 1
                left = left - held
    print(f"{counts['ok']} worlds held, {counts['FAILED']} failed and {counts['IDLE']} were idle.")
    if not given.worlds:
        print(f"{len(pairs) - len(left):,} of {len(pairs):,} pairs held. These did not:")
        print(*sorted(" ".join(map("=".join, sorted(pair))) for pair in left), sep="\n")
    return 1 if counts["FAILED"] else 0


if __name__ == "__main__":
    sys.exit(main())
