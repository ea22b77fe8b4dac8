"""A torch module as a model that attack, evaluate and audit accept."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from cil_export.common.errors import InputError, reading
from cil_export.common.files import write_atomically
from cil_export.common.tracing import trace
from saecli.common.cache import cache_folder
from saecli.common.names import tell_apart
from saecli.models.classifier import OnnxClassifier
from saecli.models.runtime import CPU, open_session
from saecli.models.spec import ModelIO, ModelSpec

# Of the largest logit, or of 1 if that is smaller.
TOLERANCE = 1e-3


class Logits(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: Tensor) -> Tensor:
        output = self.module(images)
        if isinstance(output, Mapping):
            output = output["logits"]
        output = getattr(output, "logits", output)
        if not isinstance(output, Tensor):
            raise ValueError("it must give logits: a tensor, or an output with that name")
        return output


def from_torch(
    module: nn.Module,
    class_names: Sequence[str],
    size: int | tuple[int, int],
    *,
    io: ModelIO | None = None,
    path: str | Path | None = None,
) -> ModelSpec:
    """Export a copy of `module`, in evaluation mode, to `path` or else into the cache.

    It gets RGB NCHW images of `size` (a side, or height and width) in [0,1], unless `io` declares
    a normalisation.
    """
    shape = (size, size) if isinstance(size, int) else size
    sample = torch.rand(3, 3, *shape, generator=torch.Generator().manual_seed(0))
    name, frozen = type(module).__name__, Logits(module)
    with reading(name, f"a classifier of {shape[0]}×{shape[1]} images"):
        frozen = copy.deepcopy(frozen).to("cpu", torch.float32).eval().requires_grad_(False)
        expected = frozen(sample).numpy()
        graph = trace(frozen, sample, ["logits"]).SerializeToString()
    (exported,) = open_session(name, CPU, graph).run(None, {"images": sample.numpy()})
    if not np.allclose(exported, expected, 0, TOLERANCE * max(1, np.abs(expected).max())):
        raise InputError(f"Exported to ONNX, {name} gives other logits than in torch.")
    path = path or cache_folder("models") / f"{name}-{hashlib.sha256(graph).hexdigest()[:12]}.onnx"
    spec = ModelSpec(Path(path), tell_apart(class_names), io or ModelIO())
    write_atomically(spec.path, graph)
    OnnxClassifier(spec).names()  # too few names are refused now, and not after an attack
    return spec
