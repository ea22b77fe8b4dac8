"""A public transformer that imitates f_1. What beats it carries to a release that is one."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cil_export.common.errors import describe
from cil_export.common.events import Message
from cil_export.common.files import in_turn
from cil_export.common.images import Size, is_photo
from cil_export.common.keys import key_of
from saecli.attacks.attacker import Attacker
from saecli.attacks.settings import AttackSettings
from saecli.evaluation.releases import Releases
from saecli.models.differentiable import real_logits
from saecli.models.spec import GEOMETRY_FIELDS, ModelIO, ModelSpec
from saecli.threats.channel import Channel
from saecli.threats.goals import WrongAnswer
from saecli.workflows.pytorch.from_torch import from_torch

PUBLIC_TRANSFORMER = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
RIDGE = 0.3  # of the features' mean variance
LOWEST_LOGIT = -100  # a graph may mask with −∞
BATCH = 16


def _public_network(size: Size) -> Any:
    import timm  # takes seconds

    return timm.create_model(PUBLIC_TRANSFORMER, pretrained=True, img_size=size)


class _Imitation(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.network = _public_network(size)
        self.head = self.network.get_classifier()
        self.network.reset_classifier(0)
        statistics = (self.network.pretrained_cfg[name] for name in ("mean", "std"))
        self.mean, self.std = (nn.Buffer(torch.tensor(own).view(3, 1, 1)) for own in statistics)

    def features(self, images: Tensor) -> Tensor:
        return self.network((images - self.mean) / self.std)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))

    def fit(self, features: Tensor, logits: Tensor) -> None:
        rows = fitted_rows(features, logits, self.head.weight.detach().cpu())
        self.head = nn.Linear(*rows.shape[::-1])
        self.head.weight.data, self.head.bias.data = rows, -rows @ features.mean(0)


def fitted_rows(features: Tensor, logits: Tensor, public: Tensor) -> Tensor:
    """A row for each logit, by ridge regression. No image need show its class.

    That finds a class's direction only roughly, too roughly to attack it well. So a row and one of
    the `public` head's that are each other's nearest are taken for the same class.
    """
    centred = features - features.mean(0)
    spread = centred.T @ centred
    ridge = RIDGE * spread.diag().mean() * torch.eye(len(spread))
    leads = logits - logits.mean(1, keepdim=True)
    rows = F.normalize(torch.linalg.solve(spread + ridge, centred.T @ leads).T)
    cosines = rows @ F.normalize(public - public.mean(0)).T
    nearest = cosines.argmax(1)
    is_same = cosines.argmax(0)[nearest] == torch.arange(len(rows))
    return public[nearest].where(is_same[:, None], rows * public.norm(dim=1).mean())


def needs_transformer(releases: Releases) -> bool:
    """Whether f_1 has no attention and a later release has, and the attacker can have one too."""
    first, *later = (releases.open(number).file.has_attention for number in range(len(releases)))
    if first or not any(later) or not is_photo(releases.size):
        return False
    try:
        _public_network(releases.size)
    except Exception as error:  # the hub's errors share no base class
        text = f"The attacker goes without timm's {PUBLIC_TRANSFORMER}: {describe(error)}."
        releases.listener(Message(text, warning=True))
        return False
    return True


def transformer_copy(attacker: Attacker, settings: AttackSettings, folder: Path) -> ModelSpec:
    """Its head is fitted to f_1's logits on the attacker's own images."""
    model, pool = attacker.classifier, attacker.pool(WrongAnswer(), settings)
    pipeline = attacker.pipeline(Channel())
    path = folder / key_of(PUBLIC_TRANSFORMER, RIDGE, pipeline, pool.digest)[:16] / "copy.onnx"
    with in_turn(path):
        if not path.exists():
            attacker.listener(Message(f"Fitting {PUBLIC_TRANSFORMER} to {model.path.name}."))
            each = [real_logits(pipeline, part) for part in pool.images.in_parts(pool.size)]
            copy = _Imitation(pool.size).eval().to(pool.device)
            features = pool.map(copy.features, BATCH, "Fitting", attacker.listener)
            copy.fit(features, torch.cat(each).clamp(min=LOWEST_LOGIT))
            from_torch(copy, model.classes(), pool.size, path=path)
    io = ModelIO(**model.io.model_dump(include=GEOMETRY_FIELDS), problem_type="single-label")
    return replace(model.spec, path=path, labels=model.names(), io=io)
