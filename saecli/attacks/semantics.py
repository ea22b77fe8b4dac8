"""What the encoder makes of the POOD images and the class names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message
from cil_export.common.files import in_turn
from cil_export.common.keys import key_of
from saecli.attacks.learner import Sampling
from saecli.attacks.overlap import overlapping
from saecli.attacks.pool import Pool
from saecli.attacks.universal import Term
from saecli.common.cache import cache_folder, cached
from saecli.common.names import is_placeholder, listing
from saecli.data import icons
from saecli.encoders.encoder import Encoder


@dataclass(frozen=True)
class Semantics:
    """Unit-length embeddings, on the device. Those of images outside the sampling are zero."""

    encoder: Encoder
    sampling: Sampling  # which images the encoder sees
    labels: Tensor  # T(y) for every CIL label
    images: Tensor  # I(x_p) for every POOD image
    texts: Tensor  # T(y_p) for every name that a POOD image may have
    text_of: Tensor  # each POOD image's row in `texts`
    in_distribution: np.ndarray  # unlabelled images that the encoder took for a CIL class
    key: str = ""  # of all that it was read from

    def term(self, weight: float, loss: Callable[[Tensor, Tensor], Tensor]) -> Term:
        return Term("clip", weight, loss, self.sampling)

    def moved(self, images: Tensor, indices: Tensor) -> Tensor:
        """Where δ has moved these POOD images in the encoder's space."""
        return self.encoder.embed_images(images) - self.images[indices]

    def own_text(self, indices: Tensor) -> Tensor:
        return self.texts[self.text_of[indices]]

    def towards_labels(self, images: Tensor, indices: Tensor) -> Tensor:
        """[image, label]: the cosine between the image's move and the way to the label."""
        ways = self.labels - self.own_text(indices)[:, None]
        return F.cosine_similarity(self.moved(images, indices)[:, None], ways, dim=2)


def read_semantics(
    encoder: Encoder,
    pool: Pool,
    labels: Sequence[str],
    sampling: Sampling,
    batch: int,
    listener: Listener,
) -> Semantics:
    known = pool.images.class_names
    for kind, names in (("labels", labels), ("POOD classes", known)):
        if vague := [name for name in names if is_placeholder(name)]:
            text = f"The encoder needs real words, and these {kind} are none: {listing(vague)}."
            listener(Message(text, warning=True))

    seen = np.arange(len(pool)) if sampling.among is None else sampling.among
    label_texts = encoder.embed_classes(labels)
    images = torch.zeros(len(pool), label_texts.shape[1])
    images[seen] = embed_pool(encoder, pool, seen, batch, listener)
    texts = encoder.embed_classes(known) if known else label_texts[:0]
    text_of, is_named = torch.tensor(pool.images.labels), has_name(pool)
    in_distribution = np.zeros(len(pool), bool)
    if len(unnamed := seen[~is_named[seen]]):
        from open_clip.zero_shot_metadata import IMAGENET_CLASSNAMES  # slow to import

        others = sorted({*IMAGENET_CLASSNAMES, *icons.POOD_CLASSES})
        ours = [*range(len(labels)), *(len(labels) + n for n in overlapping(others, labels))]
        vocabulary = torch.cat([label_texts, encoder.embed_classes(others)])
        guesses = (images[unnamed] @ vocabulary.T).argmax(1)
        text_of[unnamed] = len(texts) + guesses
        texts = torch.cat([texts, vocabulary])
        in_distribution[unnamed] = np.isin(guesses.numpy(), ours)
        text = (
            f"The encoder named {len(unnamed):,} of {(~is_named).sum():,} unlabelled POOD images; "
            f"{in_distribution.sum():,} look like one of the labels and are dropped."
        )
        listener(Message(text, warning=bool(len(unnamed) < (~is_named).sum())))
    if in_distribution[seen].all():
        raise InputError(
            "The encoder takes every POOD image for one of the labels. Use another --pood."
        )
    label_texts, images, texts, text_of = (
        tensor.to(pool.device) for tensor in (label_texts, images, texts, text_of)
    )
    key = key_of(encoder, pool, labels, sampling)
    return Semantics(encoder, sampling, label_texts, images, texts, text_of, in_distribution, key)


def embed_pool(
    encoder: Encoder, pool: Pool, among: np.ndarray, batch: int, listener: Listener
) -> Tensor:
    def embed() -> np.ndarray:
        job = "Embedding POOD images"
        return pool.map(encoder.embed_images, batch, job, listener, among).numpy()

    key = key_of(encoder, pool.digest, among, pool.device.type)
    with in_turn(cache_folder("clip") / key):
        return torch.from_numpy(cached("clip", key, embed))


def out_of_distribution(pool: Pool, semantics: Semantics | None) -> np.ndarray:
    """A mask of the pool, without the images that the encoder takes for one of the labels."""
    return ~semantics.in_distribution if semantics else np.ones(len(pool), bool)


def has_name(pool: Pool) -> np.ndarray:
    real = [not is_placeholder(name) for name in pool.images.class_names]
    return np.array([*real, False])[pool.images.labels]
