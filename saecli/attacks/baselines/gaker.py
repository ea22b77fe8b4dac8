"""GAKer (Sun et al., 2024): a generator that gives any image the features of any other."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torchvision.transforms import v2

from saecli.attacks.filtering import require_features
from saecli.attacks.first_model import FirstModel
from saecli.attacks.generators import Aimed
from saecli.attacks.learner import Batch, Learner
from saecli.attacks.networks.unet import UNetGenerator
from saecli.attacks.pool import Pool
from saecli.attacks.settings import AttackSettings

PARTNERS = 4  # for each class
WEIGHT_DECAY = 5e-5
PERTURBATION_WEIGHT = 0.5


class Gaker(Learner):
    serves_all_targets = True
    variant = PARTNERS

    def __init__(
        self, settings: AttackSettings, pool: Pool, model: FirstModel, guides: Tensor
    ) -> None:
        super().__init__()
        require_features(model.surrogate)
        self.model, self.weights = model, {"features": 1}
        self.guide = model.surrogate.features(guides[:1])[0]
        self.generator = UNetGenerator(settings.width or 1, settings.eps, len(self.guide))
        self.partners = _partners(pool, model)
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
        drawn = torch.randint(len(self.partners), (len(batch.clean),), device=batch.clean.device)
        wanted, clean = self.partners[drawn], self.vary(batch.clean)
        perturbed = self.generator(clean, wanted)
        whole = self.model.answer(perturbed).features
        assert whole is not None
        yield feature_loss(whole, self.model.surrogate.features(perturbed - clean), wanted)

    def product(self) -> nn.Module:
        return Aimed(self.generator, self.guide)


def _partners(pool: Pool, model: FirstModel) -> Tensor:
    """The features to learn to reach: those of the images that f_1 is surest of, for each class.

    Random POOD images have features so alike that the generator would learn to ignore them.
    """
    surrogate = model.surrogate
    scores = pool.map(
        lambda x: surrogate(x).logits[:, model.columns].log_softmax(1),
        surrogate.batch,
        "Choosing partners",
    )
    surest = scores.topk(min(PARTNERS, len(pool)), dim=0).indices.flatten()
    return torch.cat(
        [surrogate.features(pool.take(part.numpy())) for part in surest.split(surrogate.batch)]
    )


def feature_loss(of_image: Tensor, of_perturbation: Tensor, wanted: Tensor) -> Tensor:
    image, alone = (
        1 - F.cosine_similarity(features, wanted) for features in (of_image, of_perturbation)
    )
    return image + PERTURBATION_WEIGHT * alone
