"""An audit's goals, shared out among the workers of a Ray cluster.

A worker only leaves perturbations in the folder and answers in the cache. The audit itself then
goes through each share as it would after a restart, so every verdict is still its own.
"""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, ignore
from cil_export.common.settings import DeviceChoice
from saecli.threats.goals import Goal
from saecli.workflows.audit.clock import Clock, Stop
from saecli.workflows.ray_runner import RayRunner

SHARES_A_WORKER = 2  # so that one who ends early has more to take
WORKERS_TIME = 0.9  # of the time limit. The rest is for going through their work

AttackGoals = Callable[[Sequence[Goal], Clock], None]


@dataclass(frozen=True)
class Share:
    kind = "audit"
    attack: AttackGoals
    goals: Sequence[Goal]
    deadline: float  # by time.time, which machines have in common
    working_folder: Path  # that the user's paths start from

    def run(self, device: DeviceChoice, listener: Listener) -> None:
        os.chdir(self.working_folder)
        clock = Clock(self.deadline - time.time(), ignore)
        clock.may_stop = clock.has_new_work = True
        if not clock.is_over:
            self.attack(self.goals, clock)


def shared_out(
    runner: RayRunner[Share], attack: AttackGoals, clock: Clock, goals: Sequence[Goal]
) -> Iterator[Sequence[Goal]]:
    """Each share of the goals, once its worker has ended."""
    clock.note_new_work()
    count = min(len(goals), SHARES_A_WORKER * max(1, runner.slots))
    deadline, runner.deadline = time.time() + WORKERS_TIME * clock.left, clock.end
    runner.waiting = [Share(attack, goals[n::count], deadline, Path.cwd()) for n in range(count)]
    for share, failure in runner.finished():
        if failure:
            raise (RuntimeError if failure.is_unexpected else InputError)(failure.text)
        count -= 1
        yield share.goals
    if count:  # the time ran out
        raise Stop
