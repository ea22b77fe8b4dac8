"""The long run: `python -m tests.laws` tests worlds that between them have every pair of values.

A failure is printed with its world. `python -m tests.laws "goal=evasion head=joined"` repeats one.
`--exact` takes the worlds that have an exact answer.
"""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir
from pathlib import Path

from tests.laws import draw

os.environ.setdefault("OMP_NUM_THREADS", "1")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("worlds", nargs="*")
    parser.add_argument("--exact", action="store_true")
    parser.add_argument("--seed", type=int, default=0, help="another one draws other worlds")
    parser.add_argument("--start", type=int, default=0, help="the number of the first world")
    parser.add_argument("--stop", type=int, help="that of the first one to leave out")
    parser.add_argument("--keep", help="a folder to keep each world's files in")
    arguments = parser.parse_args()
    from tests.laws import exact, laws
    from tests.laws.running import NOTHING_COMPARED

    breaches, drawn = (exact.breaches, exact) if arguments.exact else (laws.breaches, draw)
    worlds = [draw.parsed(text, drawn.World) for text in arguments.worlds]
    worlds = worlds or draw.covering(arguments.seed, drawn.OPTIONS, drawn.World)
    pairs, counts = set(), Counter()
    for number, world in list(enumerate(worlds))[arguments.start : arguments.stop]:
        started = time.process_time()
        with tempfile.TemporaryDirectory() as temporary:
            folder = tempfile.mkdtemp(prefix=f"{number}-", dir=arguments.keep or temporary)
            with chdir(folder):
                found, trial = breaches(world)
        is_idle = all(NOTHING_COMPARED in text for text in found)
        outcome = "ok" if not found else "IDLE" if is_idle else "FAILED"
        counts[outcome] += 1
        if not found:
            pairs |= draw.tested_by(world._asdict().items())
        codes = " ".join(f"{run.command.split()[0]}:{run.code}" for run in trial.runs)
        seconds = time.process_time() - started
        print(f"{outcome} {number} '{draw.spelled(world)}'")
        print(f"{seconds:.0f} s, {codes}", *found, sep="\n    ", flush=True)
        if arguments.keep:
            Path(folder, "runs.txt").write_text("\n".join(f"{r}\n{r.output}" for r in trial.runs))
    print(f"{counts['FAILED']} worlds failed, and in {counts['IDLE']} a law compared nothing.")
    print(f"Those that held had {len(pairs)} of {len(draw.all_pairs(drawn.OPTIONS))} pairs.")
    return 1 if counts["FAILED"] else 0


sys.exit(main())
