"""Where a sweep runs and writes. Imports no torch."""

from pathlib import Path

from pydantic import Field

from cil_export.common.settings import Frozen

DEFAULT_FOLDER = Path("sae-sweep")


class Cluster(Frozen):
    """A Ray cluster, and what each job asks of it."""

    ray: str
    cpus: int = Field(1, ge=1)
    gpus: float | None = Field(None, ge=0, le=1)  # None: one, if the cluster has any
