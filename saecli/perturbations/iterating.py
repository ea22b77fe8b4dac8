"""Running a stored iterative attack on images."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from cil_export.common.devices import without_tf32
from cil_export.common.files import derive_seed
from saecli.common.budget import LEVELS
from saecli.models.adaptation import Passage
from saecli.models.classifier import OnnxClassifier
from saecli.models.objective import Contest, Defended, Objective
from saecli.models.runtime import CPU
from saecli.models.spec import ModelSpec
from saecli.models.surrogate_checks import checked_surrogate
from saecli.perturbations.apgd import apgd
from saecli.perturbations.iteration import Iteration
from saecli.threats.channel import Channel

CHECK_IMAGES = 16


def open_iteration(
    graph: bytes, plan: Iteration, eps: int, provider: str, pixels: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """`pixels` are images to check the rebuilt surrogate on."""
    device = torch.device("cpu" if provider == CPU else "cuda")
    with TemporaryDirectory() as folder:
        (path := Path(folder, "surrogate.onnx")).write_bytes(graph)
        model = OnnxClassifier(ModelSpec(path, io=plan.feeding))
        surrogate = checked_surrogate(model, pixels[:CHECK_IMAGES], plan.micro_batch)
    surrogate.move_to(device)
    channel = Channel(upload=plan.upload, defense=plan.defense)
    passage = Passage(channel, plan.feeding.geometry, plan.photo_size or surrogate.size)
    objective = Objective(Defended(surrogate, plan.learned, passage), plan.outputs, plan.pull)
    loss = Contest.margin if plan.loss == "margin" else Contest.log_odds

    def attack(clean: Tensor) -> Tensor:
        if plan.optimiser == "apgd":
            return apgd(objective, loss, clean, eps / LEVELS, plan.steps, plan.stops_when_fooled)
        return descend(lambda images: loss(objective(images)), clean, eps / LEVELS, plan.steps)

    def perturb(images: np.ndarray) -> np.ndarray:
        torch.manual_seed(derive_seed(plan.seed, "smoothing"))
        parts = torch.from_numpy(images).to(device).split(plan.micro_batch)
        with without_tf32():
            return torch.cat([*map(attack, parts)]).cpu().numpy()

    return perturb


def descend(loss: Callable[[Tensor], Tensor], clean: Tensor, bound: float, steps: int) -> Tensor:
    """MI-FGSM: signed steps with momentum 1. They add up to `bound` at most."""
    images, momentum = clean, torch.zeros_like(clean)
    for _ in range(steps):
        images = images.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(loss(images).sum(), images)
        size = gradient.abs().mean((1, 2, 3), keepdim=True)
        momentum += gradient / size.clamp(min=torch.finfo(size.dtype).tiny)
        images = (images.detach() - bound / steps * momentum.sign()).clamp(0, 1)
    return images
