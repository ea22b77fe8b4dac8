"""An audit's time limit, and its listener."""

import math
import time

from cil_export.common.events import Listener, Message, Progress

_REPORT_SECONDS = 3


class Stop(Exception):
    """Ends an audit early, from within the work. An attack resumes from its checkpoint."""


class Clock:
    """A listener that says each message once, and ends the work at the limit once it `may_stop`."""

    def __init__(self, limit: float | None, listener: Listener) -> None:
        self.end = (
            time.monotonic() + limit - min(_REPORT_SECONDS, limit / 20) if limit else math.inf
        )
        self.listener, self.may_stop = listener, False
        self.said: set[Message] = set()

    @property
    def left(self) -> float:
        return self.end - time.monotonic()

    def __call__(self, event: Progress | Message) -> None:
        if isinstance(event, Message):
            if event in self.said:
                return
            self.said.add(event)
        elif self.may_stop and self.left <= 0:
            raise Stop
        self.listener(event)
