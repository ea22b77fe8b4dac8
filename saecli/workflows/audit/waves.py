"""Running many goals' attacks side by side, as rows of one batch."""

import math
from collections.abc import Callable, Sequence
from heapq import heapify, heappop, heappush

from saecli.attacks.loop import Optimisation, Work
from saecli.workflows.audit.clock import Clock, Stop

MOST_READY = 64  # attacks that are held in memory, waiting for a pass

Turn = tuple[float, int]  # a line's wait, and the line


def in_waves(
    lines: Sequence[int],
    step: Callable[[int], Work[bool]],
    wait: Callable[[int], float],
    clock: Clock,
) -> None:
    """Repeats each line's `step` for as long as it says so. The least `wait` goes first."""
    resting = [(wait(line), line) for line in lines]
    heapify(resting)
    ready: dict[Turn, tuple[Work[bool], Optimisation]] = {}

    def go_on(turn: Turn, work: Work[bool]) -> None:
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
        wave = _next_wave({turn: ready[turn][1] for turn in sorted(ready)})
        loops = [ready[turn][1] for turn in wave]
        loops[0].run(clock, beside=loops[1:])
        for place, turn in enumerate(wave):
            if clock.may_stop and clock.is_over:  # measuring a whole wave takes long too
                loops[place].save(loops[place + 1 :])
                raise Stop
            go_on(turn, ready.pop(turn)[0])


def _next_wave(loops: dict[Turn, Optimisation]) -> list[Turn]:
    """An urgent attack, with those of its kind that won't outlast it.

    An image costs more in a small pass, so a wave that could be fuller waits longer.
    """
    waves: dict[object, list[Turn]] = {}
    for turn, first in loops.items():
        if (first.kind, first.steps) not in waves:
            fit = [
                t for t, own in loops.items() if own.kind == first.kind and own.steps <= first.steps
            ]
            size = math.ceil(len(fit) / math.ceil(len(fit) / first.most_rows()))  # split evenly
            waves[first.kind, first.steps] = [turn, *(t for t in fit if t != turn)][:size]
    return min(waves.values(), key=lambda wave: wave[0][0] / len(wave))
