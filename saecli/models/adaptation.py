"""Letting the attack see f_1 through the defense that will stand in front of it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cil_export.common.pixels import to_images, with_smoothing_noise
from saecli.models.defenses import TRANSFORMS
from saecli.models.surrogate import Answer, Surrogate


def through_defense(images: Tensor, defense: str | None) -> Tensor:
    if defense == "smoothing":  # a fresh draw each step averages over the noise
        return with_smoothing_noise(images)
    if defense in TRANSFORMS:
        # The real transformation forwards and the identity backwards (Athalye et al., 2018).
        pixels = (images.detach() * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()
        transformed = to_images(torch.from_numpy(TRANSFORMS[defense](pixels))).to(images.device)
        return images + (transformed - images).detach()
    return images


class Defended:
    """The one forward pass that attacks take: through the defense, then the surrogate."""

    def __init__(self, surrogate: Surrogate, learned: Sequence[int], defense: str | None) -> None:
        self.surrogate, self.learned, self.defense = surrogate, list(learned), defense
        self.columns = torch.tensor(self.learned, device=surrogate.device)

    def answer(self, images: Tensor, every_output: bool = False) -> Answer:
        """The logits are those of the learned classes alone, unless `every_output`."""
        answer = self.surrogate(through_defense(images, self.defense))
        return answer if every_output else answer._replace(logits=answer.logits[:, self.columns])
