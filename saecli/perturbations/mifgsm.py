"""Running a stored MI-FGSM attack on images."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from cil_export.common.devices import without_tf32
from cil_export.common.files import derive_seed
from saecli.common.budget import LEVELS
from saecli.models.adaptation import Defended
from saecli.models.classifier import OnnxClassifier
from saecli.models.runtime import CPU
from saecli.models.spec import ModelSpec
from saecli.models.surrogate_checks import checked_surrogate
from saecli.perturbations.per_image import PerImageAttack, Perturber

CHECK_IMAGES = 16


def open_iteration(attack: PerImageAttack, provider: str, pixels: np.ndarray) -> Perturber:
    """`pixels` are images to check the rebuilt surrogate on."""
    plan, device = attack.iteration, torch.device("cpu" if provider == CPU else "cuda")
    with TemporaryDirectory() as folder:
        (path := Path(folder, "surrogate.onnx")).write_bytes(attack.graph)
        model = OnnxClassifier(ModelSpec(path, feeding=plan.feeding))
        surrogate = checked_surrogate(model, pixels[:CHECK_IMAGES], plan.micro_batch)
    surrogate.move_to(device)
    defended, target = (
        Defended(surrogate, plan.learned, plan.defense),
        plan.learned.index(plan.output),
    )

    def loss(images: Tensor) -> Tensor:
        logits = defended.answer(images).logits
        # In float64, or the gradient vanishes once f_1 is sure.
        return -logits.double().log_softmax(1)[:, target]

    def perturb(images: np.ndarray) -> np.ndarray:
        torch.manual_seed(derive_seed(plan.seed, "smoothing"))
        parts = torch.from_numpy(images).to(device).split(plan.micro_batch)
        with without_tf32():
            found = [descend(loss, part, attack.eps / LEVELS, plan.steps) for part in parts]
        return torch.cat(found).cpu().numpy()

    return perturb


def descend(loss: Callable[[Tensor], Tensor], clean: Tensor, bound: float, steps: int) -> Tensor:
    """Signed steps with momentum 1. They add up to `bound` at most."""
    images, momentum = clean, torch.zeros_like(clean)
    for _ in range(steps):
        images = images.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(loss(images).sum(), images)
        size = gradient.abs().mean((1, 2, 3), keepdim=True)
        momentum += gradient / size.clamp(min=torch.finfo(size.dtype).tiny)
        images = (images.detach() - bound / steps * momentum.sign()).clamp(0, 1)
    return images
