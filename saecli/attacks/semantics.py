"""What CLIP makes of the POOD images and the class names, once it has proved that it can see."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from open_clip.zero_shot_metadata import IMAGENET_CLASSNAMES
from torch import Tensor

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message
from cil_export.common.files import digest, in_turn
from cil_export.common.pixels import to_images
from saecli.attacks.overlap import overlapping
from saecli.attacks.pool import Pool
from saecli.common.cache import cache_folder, cached
from saecli.common.intervals import chance_agreement, wilson
from saecli.data import icons
from saecli.data.dataset import interleave
from saecli.data.names import is_placeholder, listing
from saecli.encoders.open_clip_encoder import Clip

CHECK_IMAGES = 128
# Of the way from chance to a perfect score.
MIN_SKILL = 0.1


@dataclass(frozen=True)
class Semantics:
    """Unit-length embeddings."""

    labels: Tensor  # T(y) for every CIL label
    images: Tensor  # I(x_p) for every POOD image
    texts: Tensor  # T(y_p) for every name that a POOD image may have
    text_of: Tensor  # each POOD image's row in `texts`
    in_distribution: np.ndarray  # unlabelled images that CLIP took for a CIL class


class Directions:
    """Where δ moves a POOD image in CLIP's space, and where the labels lie from there."""

    def __init__(self, clip: Clip, semantics: Semantics) -> None:
        self.clip = clip
        self.labels, self.clean, self.texts, self.text_of = (
            tensor.to(clip.mean.device)
            for tensor in (semantics.labels, semantics.images, semantics.texts, semantics.text_of)
        )

    def moved(self, images: Tensor, indices: Tensor) -> Tensor:
        return self.clip.embed_images(images) - self.clean[indices]

    def own_text(self, indices: Tensor) -> Tensor:
        return self.texts[self.text_of[indices]]

    def towards_labels(self, images: Tensor, indices: Tensor) -> Tensor:
        """[image, label]: the cosine between the image's move and the way to the label."""
        ways = self.labels - self.own_text(indices)[:, None]
        return F.cosine_similarity(self.moved(images, indices)[:, None], ways, dim=2)


def check_clip(clip: Clip, pool: Pool, trusted: bool, batch: int, listener: Listener) -> float:
    """Zero-shot accuracy. Random weights or a wrong tokenizer would otherwise go unnoticed."""
    named, names = np.flatnonzero(_has_name(pool)), pool.images.class_names
    if len(np.unique(pool.images.labels[named])) > 1 and len(named) >= 16:
        sample = named[interleave(pool.images.labels[named], 0)[:CHECK_IMAGES]]
        images, truth, what = pool.take(sample), pool.images.labels[sample], "POOD images"
    else:
        names, what = icons.CLASSES, "built-in icons, as the POOD set has too few named images"
        glyphs = np.stack(
            [255 - np.asarray(icons.stencil(name, 224).convert("RGB")) for name in names]
        )
        images, truth = to_images(torch.from_numpy(glyphs)).to(pool.device), np.arange(len(names))
    embeddings = torch.cat([clip.embed_images(part).cpu() for part in images.split(batch)])
    answers = (embeddings @ clip.embed_classes(names).T).argmax(1).numpy()

    correct, chance = int((answers == truth).sum()), chance_agreement(truth, answers)
    accuracy = correct / len(truth)
    finding = (
        f"CLIP's zero-shot accuracy is {accuracy:.1%} (chance {chance:.1%}) on {len(truth)} {what}"
    )
    sees = wilson(correct, len(truth))[0] > chance + MIN_SKILL * (1 - chance)
    if not (sees or trusted):
        raise InputError(
            f"{finding}, which is near chance. Its weights, tokenizer or normalisation are wrong, "
            "or the POOD class names are. Fix --clip or --pood, or go on with --trust-clip."
        )
    listener(Message(f"{finding}.", warning=not sees))
    return accuracy


def read_semantics(
    clip: Clip, pool: Pool, labels: Sequence[str], batch: int, listener: Listener
) -> Semantics:
    for kind, known in (("labels", labels), ("POOD classes", pool.images.class_names)):
        if vague := [name for name in known if is_placeholder(name)]:
            text = f"CLIP needs real words, and these {kind} are none: {listing(vague)}."
            listener(Message(text, warning=True))

    def embed_pool() -> np.ndarray:
        return pool.map(clip.embed_images, batch, "Embedding POOD images", listener).numpy()

    key = digest(clip.fingerprint, pool.digest, pool.device.type)
    with in_turn(cache_folder("clip") / key):
        images = torch.from_numpy(cached("clip", key, embed_pool))
    label_texts, known = clip.embed_classes(labels), pool.images.class_names
    texts = clip.embed_classes(known) if known else label_texts[:0]
    text_of, named = torch.tensor(pool.images.labels), _has_name(pool)
    in_distribution = np.zeros(len(pool), bool)
    if not named.all():
        others = sorted({*IMAGENET_CLASSNAMES, *icons.POOD_CLASSES})
        ours = [*range(len(labels)), *(len(labels) + n for n in overlapping(others, labels))]
        vocabulary = torch.cat([label_texts, clip.embed_classes(others)])
        guesses = (images[~named] @ vocabulary.T).argmax(1)
        text_of[~named] = len(texts) + guesses
        texts = torch.cat([texts, vocabulary])
        in_distribution[~named] = np.isin(guesses.numpy(), ours)
        listener(
            Message(
                f"CLIP named {len(guesses):,} unlabelled POOD images; {in_distribution.sum():,} "
                "look like one of the labels and are dropped."
            )
        )
    return Semantics(label_texts, images, texts, text_of, in_distribution)


def _has_name(pool: Pool) -> np.ndarray:
    real = [not is_placeholder(name) for name in pool.images.class_names]
    return np.array([*real, False])[pool.images.labels]
