"""An ONNX model as a torch module whose weights can be trained."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from saecli.models.differentiable import Differentiable
from saecli.models.surrogate import Answer, Surrogate


class Student(nn.Module):
    """It holds each weight's change in a unit of its own.

    Folding BatchNorm leaves channels of any size, so no one rate would suit them all.
    """

    def __init__(self, model: Differentiable, weights: Mapping[str, Tensor], probe: Tensor) -> None:
        super().__init__()
        self.model, slopes = model, _slopes(model.surrogate, weights, probe)
        self.start = {name: _laid_out(own) for name, own in weights.items()}
        self.units = [_laid_out(_units(own, slopes.get(name))) for name, own in weights.items()]
        self.changes = nn.ParameterList(map(torch.zeros_like, self.start.values()))
        self.is_mixed = model.surrogate.is_faster_in_bfloat16

    def weights(self) -> dict[str, Tensor]:
        parts = zip(self.start.items(), self.units, self.changes, strict=True)
        return {name: start.addcmul(units, change) for (name, start), units, change in parts}

    def forward(self, images: Tensor) -> Answer:
        return self.answer(images, self.weights())

    def original(self, images: Tensor) -> Answer:
        """The answer before any training."""
        return self.answer(images, self.start)

    def answer(self, images: Tensor, weights: dict[str, Tensor]) -> Answer:
        self.model.surrogate.weights = weights
        with self.model.surrogate.in_bfloat16(self.is_mixed):
            return self.model.answer(images)


def _laid_out(weight: Tensor) -> Tensor:
    """As the images are, or each convolution would copy its weights in every step."""
    return weight.contiguous(memory_format=torch.channels_last) if weight.ndim == 4 else weight


def _units(weight: Tensor, slopes: Tensor | None) -> Tensor:
    units = _matrix_units(weight) if slopes is None else _vector_units(weight, slopes)
    is_pruned = weight.ndim > 1 and weight.any()  # training never leaves an exact zero
    return units.where(weight != 0, 0) if is_pruned else units


def _matrix_units(weight: Tensor) -> Tensor:
    """The size of each weight's row, times that of its column."""
    matrix = weight.squeeze()
    units = torch.ones_like(matrix)
    for axis in (0, 1, 0, 1):
        others = [other for other in range(matrix.ndim) if other != axis]
        squares = (matrix / units).nan_to_num().square().sum(others, keepdim=True)
        counts = (matrix != 0).sum(others, keepdim=True).clamp(min=1)
        units = units * (squares / counts).sqrt()
    return units.view_as(weight)


def _vector_units(vector: Tensor, slopes: Tensor) -> Tensor:
    """The vector's size, or less where so large a change would move the scores by more than 1."""
    size = float(vector.square().mean().sqrt()) or 1
    return (1 / slopes).clamp(max=size)


def _slopes(
    surrogate: Surrogate, weights: Mapping[str, Tensor], probe: Tensor
) -> dict[str, Tensor]:
    """How strongly the scores depend on each entry of the biases and scales."""
    vectors = {
        name: tensor.clone().requires_grad_()
        for name, tensor in weights.items()
        if tensor.squeeze().ndim < 2
    }
    squares = {name: torch.zeros_like(tensor) for name, tensor in vectors.items()}
    surrogate.weights, generator = {**weights, **vectors}, torch.Generator().manual_seed(0)
    for image in probe.split(1) if vectors else ():
        logits = surrogate(image).logits
        direction = torch.randn(logits.shape, generator=generator).to(logits.device)
        gradients = torch.autograd.grad(logits, list(vectors.values()), direction)
        for total, gradient in zip(squares.values(), gradients, strict=True):
            total += gradient.square() / len(probe)
    surrogate.weights = weights
    return {name: total.sqrt() for name, total in squares.items()}
