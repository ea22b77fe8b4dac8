"""Running jobs, any of which may fail without stopping the others. Imports no torch."""

import traceback
from collections.abc import Iterator
from typing import Generic, NamedTuple, Protocol, TypeVar

from pydantic import Field

from cil_export.common.errors import as_input_error, describe
from cil_export.common.events import Listener, Message
from cil_export.common.settings import DeviceChoice, Frozen


class Cluster(Frozen):
    """A Ray cluster, and what each job asks of it."""

    ray: str
    cpus: int = Field(1, ge=1)
    gpus: float | None = Field(None, ge=0, le=1)  # None: one, if the cluster has any


class AnyJob(Protocol):
    """It writes its files whole, and can be done twice."""

    @property
    def kind(self) -> str: ...

    def run(self, device: DeviceChoice, listener: Listener) -> None: ...


Job = TypeVar("Job", bound=AnyJob)


class Failure(NamedTuple):
    text: str
    is_unexpected: bool = False


def perform(job: AnyJob, device: DeviceChoice, listener: Listener) -> Failure | None:
    try:
        job.run(device, listener)
    except Exception as error:  # the other jobs may still succeed
        known = as_input_error(error)
        if known:
            return Failure(str(known))
        for line in traceback.format_exc().splitlines():
            listener(Message(line, warning=True))
        return Failure(f"Unexpected {type(error).__name__}: {describe(error)}.", True)
    return None


class Runner(Generic[Job]):
    """Runs jobs here, one at a time."""

    def __init__(self, device: DeviceChoice, listener: Listener) -> None:
        """`device` is never auto, so that all jobs take the same."""
        self.device, self.listener = device, listener
        self.waiting: list[Job] = []

    def finished(self) -> Iterator[tuple[Job, Failure | None]]:
        """Each job as it ends. More may be added to `waiting` meanwhile."""
        while self.waiting:
            job = self.waiting.pop(0)
            yield job, perform(job, self.device, self.listener)
