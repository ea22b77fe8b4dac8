"""The long run: `python -m tests.laws` tests worlds that between them have every pair of values.

A failure is printed with its world. `python -m tests.laws "goal=evasion head=joined"` repeats one.
"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

from tests.laws import draw

os.environ.setdefault("OMP_NUM_THREADS", "1")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("worlds", nargs="*", type=draw.parsed)
    parser.add_argument("--seed", type=int, default=0, help="another one draws other worlds")
    parser.add_argument("--start", type=int, default=0, help="the number of the first world")
    parser.add_argument("--stop", type=int, help="that of the first one to leave out")
    parser.add_argument("--keep", help="a folder to keep each world's files in")
    arguments = parser.parse_args()
    from tests.laws.laws import breaches

    worlds = arguments.worlds or draw.covering(arguments.seed)
    pairs, failures = set(), 0
    for number, world in list(enumerate(worlds))[arguments.start : arguments.stop]:
        started = time.process_time()
        with tempfile.TemporaryDirectory() as temporary:
            folder = tempfile.mkdtemp(prefix=f"{number}-", dir=arguments.keep or temporary)
            with chdir(folder):
                found, trial = breaches(world)
        pairs |= draw.tested_by(world._asdict().items())
        failures += bool(found)
        codes = " ".join(f"{run.command.split()[0]}:{run.code}" for run in trial.runs)
        seconds = time.process_time() - started
        print(f"{'FAILED' if found else 'ok'} {number} '{draw.spelled(world)}'")
        print(f"{seconds:.0f} s, {codes}", *found, sep="\n    ", flush=True)
        if arguments.keep:
            Path(folder, "runs.txt").write_text("\n".join(f"{r}\n{r.output}" for r in trial.runs))
    print(f"{failures} worlds failed. They had {len(pairs)} of {len(draw.all_pairs())} pairs.")
    return 1 if failures else 0


sys.exit(main())
