"""Jobs as Ray tasks. Only their descriptions travel; the files are in a shared folder."""

import logging
import math
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import lazy_loader

from cil_export.catalogue import METHODS
from cil_export.common.allocator import keep_freed_memory
from cil_export.common.errors import InputError, describe
from cil_export.common.events import Listener, Message, Progress
from cil_export.common.files import write_atomically
from cil_export.common.settings import DeviceChoice
from saecli.attacks.catalogue import ATTACKS
from saecli.workflows.runner import AnyJob, Cluster, Failure, Job, Runner, perform

ray = lazy_loader.load("ray")

RETRIES = 3
MOST_SUBMITTED = 2000  # each wait goes through them all


class RayRunner(Runner[Job]):
    def __init__(
        self, cluster: Cluster, device: DeviceChoice, folder: Path, listener: Listener
    ) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        has_gpu = any(node.get("GPU") for node in nodes)
        wanted = device == "cuda" or (device == "auto" and has_gpu)
        cpus, gpus = cluster.cpus, float(wanted) if cluster.gpus is None else cluster.gpus
        super().__init__("cuda" if gpus else "cpu", listener)
        if device not in ("auto", self.device):
            raise InputError(f"--device {device} doesn't go with --gpus {gpus:g}.")
        request = f"{cpus} CPUs and {gpus:g} GPUs"
        listener(Message(f"Each job asks Ray's {len(nodes)} nodes for {request}."))
        if not any(node.get("CPU", 0) >= cpus and node.get("GPU", 0) >= gpus for node in nodes):
            text = f"No node has {request}, so jobs wait until one joins. See --cpus and --gpus."
            listener(Message(text, warning=True))
        # A worker keeps its GPU's memory for as long as it lives, so there each does one job.
        remote = ray.remote(
            num_cpus=cpus, num_gpus=gpus, max_retries=RETRIES, max_calls=int(gpus > 0)
        )
        self.task = remote(_on_worker)
        self.marker = folder.resolve() / f".ray-{uuid.uuid4().hex}"  # which the workers look for
        self.cache = Path(os.environ.get("SAECLI_CACHE") or folder / "cache").resolve()
        self.slots = int(
            sum(node.get("GPU" if gpus else "CPU", 0) for node in nodes) / (gpus or cpus)
        )
        self.deadline = math.inf  # by time.monotonic. Jobs that are left then are dropped
        plug_ins = ray.put((ATTACKS.registered, METHODS.registered))
        self.arguments: tuple[Any, ...] = self.device, self.marker, self.cache, plug_ins

    def finished(self) -> Iterator[tuple[Job, Failure | None]]:
        running: dict[Any, Job] = {}
        write_atomically(self.marker, "")
        while (self.waiting or running) and time.monotonic() < self.deadline:
            while self.waiting and len(running) < MOST_SUBMITTED:
                job = self.waiting.pop(0)
                task = self.task.options(name=f"saecli-{job.kind}")
                running[task.remote(job, *self.arguments)] = job
            for reference in ray.wait(list(running), timeout=1)[0]:
                yield running.pop(reference), self._failure(reference)

    def _failure(self, reference: Any) -> Failure | None:
        try:
            failure, warnings = ray.get(reference)
        except ray.exceptions.RayError as error:
            return Failure(f"Ray couldn't finish the job: {describe(error)}.", True)
        for warning in warnings:
            self.listener(warning)
        return failure


def _on_worker(
    job: AnyJob,
    device: DeviceChoice,
    marker: Path,
    cache: Path,
    plug_ins: tuple[dict[str, Any], ...],
) -> tuple[Failure | None, list[Message]]:
    if not marker.exists():
        return Failure(f"A worker can't see {marker.parent}. Give a shared folder as --out."), []
    os.environ["SAECLI_CACHE"] = str(cache)
    ATTACKS.registered |= plug_ins[0]
    METHODS.registered |= plug_ins[1]
    keep_freed_memory()
    warnings = []

    def listen(event: Progress | Message) -> None:
        if isinstance(event, Message) and event.warning:
            warnings.append(event)

    return perform(job, device, listen), warnings


@contextmanager
def on_cluster(
    cluster: Cluster, device: DeviceChoice, folder: Path, listener: Listener
) -> Iterator[RayRunner[Any]]:
    """Meanwhile this process shares the workers' cache. Leaving ends whatever they still do."""
    if not find_spec("ray"):
        raise InputError("--ray needs Ray. Install saecli with its extra: pip install '.[ray]'.")
    try:
        ray.init(cluster.ray, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(f"There is no Ray cluster at {cluster.ray}: {describe(error)}.") from error
    with ExitStack() as cleanup:
        cleanup.callback(ray.shutdown)
        runner = RayRunner[Any](cluster, device, folder, listener)
        cleanup.callback(runner.marker.unlink, missing_ok=True)
        if not os.environ.get("SAECLI_CACHE"):
            os.environ["SAECLI_CACHE"] = str(runner.cache)
            cleanup.callback(os.environ.pop, "SAECLI_CACHE")
        yield runner
