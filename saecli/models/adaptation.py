"""Letting the attack see f_1 through the defense that will stand in front of it."""

import torch
from torch import Tensor

from cil_export.common.pixels import to_images, with_smoothing_noise
from saecli.models.defenses import TRANSFORMS


def through_defense(images: Tensor, defense: str | None) -> Tensor:
    if defense == "smoothing":  # a fresh draw each step averages over the noise
        return with_smoothing_noise(images)
    if defense in TRANSFORMS:
        # The real transformation forwards and the identity backwards (Athalye et al., 2018).
        pixels = (images.detach() * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()
        transformed = to_images(torch.from_numpy(TRANSFORMS[defense](pixels))).to(images.device)
        return images + (transformed - images).detach()
    return images
