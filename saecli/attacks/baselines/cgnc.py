"""CGNC (Fang et al., 2024): one generator for all of f_1's classes, steered by CLIP's text."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torchvision.transforms import v2

from saecli.attacks.first_model import FirstModel
from saecli.attacks.generators import Aimed
from saecli.attacks.learner import Batch, Learner
from saecli.attacks.networks.trunk import TextGenerator
from saecli.attacks.pool import Pool
from saecli.attacks.settings import AttackSettings
from saecli.encoders.encoder import Encoder

BETAS = (0.5, 0.999)
VIEWS = ("plain", "rotated", "augmented")


class Cgnc(Learner):
    serves_all_targets = True

    def __init__(
        self, settings: AttackSettings, target: int, pool: Pool, model: FirstModel, encoder: Encoder
    ) -> None:
        super().__init__()
        self.model, self.target, self.weights = model, target, dict.fromkeys(VIEWS, 1)
        self.learned = torch.tensor(model.learned, device=pool.device)
        texts = encoder.embed_classes(model.classifier.classes(), [_prompt])
        # At unit length, the text would be a whisper beside the image's channels.
        self.texts = texts.to(pool.device) * texts.shape[1] ** 0.5
        self.generator = TextGenerator(settings.width or 1, settings.eps, texts.shape[1])
        self.vary = v2.Compose(
            [
                v2.RandomResizedCrop(pool.size),
                v2.RandomHorizontalFlip(),
                v2.RandomApply([v2.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8),
                v2.RandomGrayscale(0.2),
            ]
        ).forward

    def optimisers(self, rate: float) -> list[Optimizer]:
        return [torch.optim.Adam(self.parameters(), rate, BETAS)]

    def losses(self, batch: Batch) -> Iterator[Tensor]:
        clean = batch.clean
        drawn = torch.randint(len(self.learned), (len(clean),), device=clean.device)
        is_square = clean.shape[2] == clean.shape[3]
        turns = int(torch.randint(4, ())) * (1 if is_square else 2)
        for view in (clean, clean.rot90(turns, (2, 3)), self.vary(clean)):
            yield self._loss(view, drawn)

    def _loss(self, images: Tensor, drawn: Tensor) -> Tensor:
        perturbed = self.generator(images, self.texts[self.learned[drawn]])
        return F.cross_entropy(self.model.answer(perturbed).logits, drawn, reduction="none")

    def product(self) -> nn.Module:
        return Aimed(self.generator, self.texts[self.target])


def _prompt(name: str) -> str:
    return f"a photo of a {name}"
