"""Running many goals' attacks side by side, as rows of one batch."""

import math
from collections.abc import Callable, Sequence
from heapq import heapify, heappop, heappush

from cil_export.common.events import Listener
from saecli.attacks.loop import Optimisation, Work

MOST_READY = 64  # attacks that are held in memory, waiting for a pass


def in_waves(
    lines: Sequence[int],
    step: Callable[[int], Work[bool]],
    wait: Callable[[int], float],
    listener: Listener,
) -> None:
    """Repeats each line's `step` for as long as it says so. The least `wait` goes first.

    The others whose attack is of the same kind join it, unless they would outlast it.
    """
    resting = [(wait(line), line) for line in lines]
    heapify(resting)
    ready: dict[tuple[float, int], tuple[Work[bool], Optimisation]] = {}

    def go_on(turn: tuple[float, int], work: Work[bool]) -> None:
        try:
            ready[turn] = work, next(work)
        except StopIteration as end:
            if end.value:
                heappush(resting, (wait(turn[1]), turn[1]))

    while resting or ready:
        if resting and len(ready) < MOST_READY:
            turn = heappop(resting)
            go_on(turn, step(turn[1]))
            continue
        loops = {turn: ready[turn][1] for turn in sorted(ready)}
        first = loops[min(loops)]
        alike = [
            t for t, own in loops.items() if own.kind == first.kind and own.steps <= first.steps
        ]
        waves = math.ceil(len(alike) / first.most_rows())
        wave = alike[: math.ceil(len(alike) / waves)]  # evenly, since a small last one is slow
        first.run(listener, beside=[loops[turn] for turn in wave[1:]])
        for turn in wave:
            go_on(turn, ready.pop(turn)[0])
