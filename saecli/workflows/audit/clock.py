"""A command's time limit, and its listener."""

import math
import time

from cil_export.common.events import Listener, Message, Progress
from saecli.attacks.learner import Learner
from saecli.attacks.run import Kept
from saecli.evaluation.attacked import EACH_IMAGE, GROUP_STORED
from saecli.workflows.trainer.learner import Retraining

REPORT_SECONDS = 3
# However long it takes to get back to where it stopped, a repeated audit has this for new work.
NEW_WORK_SHARE = 0.25


class Stop(Exception):
    """Ends an audit early, from within the work. An attack resumes from its checkpoint."""


class Clock:
    """A listener that says each message once, and ends the work at the limit once it `may_stop`."""

    def __init__(self, limit: float | None, listener: Listener) -> None:
        self.limit, self.listener = limit or math.inf, listener
        self.end = time.monotonic() + self.limit - min(REPORT_SECONDS, self.limit / 20)
        self.may_stop = self.has_new_work = False
        self.whole_job: Progress | None = None  # is shown in the place of each of its parts
        self.said: set[object] = set()

    @property
    def left(self) -> float:
        return self.end - time.monotonic()

    @property
    def is_over(self) -> bool:
        return self.has_new_work and self.left <= 0

    def check(self) -> None:
        if self.may_stop and self.is_over:
            raise Stop

    def note_new_work(self) -> None:
        if not self.has_new_work:
            self.end = max(self.end, time.monotonic() + NEW_WORK_SHARE * self.limit)
            self.has_new_work = True

    def __call__(self, event: Progress | Message) -> None:
        if isinstance(event, Message):
            gist = Kept if isinstance(event, Kept) else event
            if gist in self.said or (gist is Kept and self.has_new_work):  # it may be this audit's
                return
            self.said.add(gist)
        elif event.job in (Learner.job, Retraining.job) or (
            event.job == EACH_IMAGE and event.detail == GROUP_STORED
        ):  # other work would be lost by stopping
            self.note_new_work()
            self.check()
        self.listener(self.whole_job or event if isinstance(event, Progress) else event)
