"""GAKer (Sun et al., 2024): a generator that gives any image the features of any other."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torchvision.transforms import v2

from cil_export.common.devices import send
from saecli.attacks.filtering import require_features
from saecli.attacks.first_model import FirstModel
from saecli.attacks.generators import Aimed
from saecli.attacks.loop import Batch, Learner
from saecli.attacks.networks.unet import UNetGenerator
from saecli.attacks.pool import Pool
from saecli.attacks.settings import AttackSettings
from saecli.data.dataset import UNLABELLED

WEIGHT_DECAY = 5e-5
PERTURBATION_WEIGHT = 0.5


class Gaker(Learner):
    serves_all_targets = True

    def __init__(
        self, settings: AttackSettings, pool: Pool, model: FirstModel, guides: Tensor
    ) -> None:
        super().__init__()
        require_features(model.surrogate)
        self.pool, self.model, self.weights = pool, model, {"features": 1}
        self.guide = model.surrogate.features(guides[:1])[0]
        self.generator = UNetGenerator(settings.width or 1, settings.eps, len(self.guide))
        self.labels = torch.tensor(pool.images.labels, device=pool.device)
        self.vary = v2.Compose(
            [
                v2.RandomResizedCrop(pool.size, (0.5, 1)),
                v2.RandomHorizontalFlip(),
                v2.RandomGrayscale(),
                v2.RandomErasing(),
            ]
        ).forward

    def optimisers(self, rate: float) -> list[Optimizer]:
        return [torch.optim.AdamW(self.parameters(), rate, weight_decay=WEIGHT_DECAY)]

    def losses(self, batch: Batch) -> Iterator[Tensor]:
        pool, surrogate = self.pool, self.model.surrogate
        partners = torch.randint(len(pool), (len(batch.clean),))
        wanted = surrogate.features(pool.take(partners.numpy()))
        clean = self.vary(batch.clean)
        perturbed = self.generator(clean, wanted)
        whole = self.model.answer(perturbed).features
        assert whole is not None
        loss = feature_loss(whole, surrogate.features(perturbed - clean), wanted)
        own, theirs = self.labels[batch.indices], self.labels[send(partners, pool.device)]
        yield loss * ((own != theirs) | (own == UNLABELLED))

    def product(self) -> nn.Module:
        return Aimed(self.generator, self.guide)


def feature_loss(of_image: Tensor, of_perturbation: Tensor, wanted: Tensor) -> Tensor:
    image, alone = (1 - F.cosine_similarity(found, wanted) for found in (of_image, of_perturbation))
    return image + PERTURBATION_WEIGHT * alone
