"""AIM (Li et al., 2025): a generator that makes f_1 see each image as it sees a guide."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from saecli.attacks.filtering import require_features
from saecli.attacks.first_model import FirstModel
from saecli.attacks.generators import Aimed
from saecli.attacks.learner import Batch, Learner
from saecli.attacks.networks.trunk import GuidedGenerator
from saecli.attacks.settings import AttackSettings
from saecli.models.surrogate import Answer

MARGIN = 0.2
BETAS = (0.5, 0.999)


class Aim(Learner):
    def __init__(self, settings: AttackSettings, model: FirstModel, guides: Tensor) -> None:
        super().__init__()
        require_features(model.surrogate)
        stages = model.stages() or [str(model.surrogate.features_name)]
        model.read_layers(stages[(len(stages) - 1) // 2])  # a ResNet's second stage
        self.model, self.weights = model, {"contrast": 1}
        self.generator = GuidedGenerator(settings.width or 1, settings.eps)
        self.guides = guides
        self.of_guides = model.answer(self.guides)

    def optimisers(self, rate: float) -> list[Optimizer]:
        return [torch.optim.Adam(self.parameters(), rate, BETAS)]

    def losses(self, batch: Batch) -> Iterator[Tensor]:
        chosen = torch.randint(len(self.guides), (len(batch.clean),), device=batch.clean.device)
        perturbed = self.generator(batch.clean, self.guides[chosen])
        guides = Answer(self.of_guides.logits[chosen], None, (self.of_guides.layers[0][chosen],))
        yield contrast(self.model.answer(perturbed), self.model.answer(batch.clean), guides)

    def product(self) -> nn.Module:
        return Aimed(self.generator, self.guides[0])


def contrast(perturbed: Answer, clean: Answer, guide: Answer) -> Tensor:
    """Towards the guide and away from the clean image, in logits and in a middle layer."""
    pull = (perturbed.logits - guide.logits).square().sum(1)
    push = (MARGIN - (perturbed.logits - clean.logits).norm(dim=1)).relu().square()
    like_clean, like_guide = (
        F.cosine_similarity(perturbed.layers[0].flatten(1), other.layers[0].flatten(1))
        for other in (clean, guide)
    )
    return (pull + push) / 2 + like_clean - like_guide
