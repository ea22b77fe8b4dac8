"""What a module does with its parameters in one forward pass, whatever its classes are called."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_LAYERS = F.linear, F.conv1d, F.conv2d, F.conv3d


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None


class BatchNorm(NamedTuple):
    mean: Tensor
    variance: Tensor
    weight: Tensor
    bias: Tensor
    eps: float
    layer: Layer | None  # whose output it reads, and that an exporter may have folded it into

    @property
    def scale(self) -> Tensor:
        return self.weight / (self.variance + self.eps).sqrt()


class Usage(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.parameters: list[Tensor] = []  # in the order of their uses
        self.norms: list[BatchNorm] = []
        self._layers: dict[Tensor, Layer] = {}  # by their outputs

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        own = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, nn.Parameter)]
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):  # not just a shape
            self.parameters += own
        if func in _LAYERS and own and own[0].ndim > 1:
            self._layers[result] = Layer(*own)
        if func is F.batch_norm and len(own) == 2 and args[1] is not None:
            features, mean, variance = args
            layer = self._layers.get(features)
            self.norms.append(BatchNorm(mean, variance, own[0], own[1], kwargs["eps"], layer))
        return result
