"""The encoder's self-check. Random weights or a wrong tokenizer would otherwise go unnoticed."""

from typing import NamedTuple

import numpy as np

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message
from saecli.attacks.pool import Pool
from saecli.attacks.semantics import embed_pool, has_name
from saecli.common.intervals import chance_agreement, rate_interval
from saecli.data import icons
from saecli.data.dataset import ImageSet, interleave
from saecli.encoders.encoder import Encoder

CHECK_IMAGES = 128
# Of the way from chance to a perfect score.
MIN_SKILL = 0.1


class ZeroShot(NamedTuple):
    accuracy: float
    chance: float
    sees: bool
    images: str


def zero_shot(encoder: Encoder, pool: Pool, batch: int, listener: Listener) -> ZeroShot:
    named = np.flatnonzero(has_name(pool))
    if len(np.unique(pool.images.labels[named])) > 1 and len(named) >= 16:
        sample, what = named[interleave(pool.images.labels[named], 0)[:CHECK_IMAGES]], "POOD images"
    else:
        glyphs = [255 - np.asarray(icons.stencil(n, 224).convert("RGB")) for n in icons.CLASSES]
        sample = np.arange(len(glyphs))
        drawn = ImageSet.from_arrays(np.stack(glyphs), sample, icons.CLASSES)
        pool = Pool(drawn, (224, 224), pool.device)
        what = "built-in icons, as the POOD set has too few named images"
    embeddings = embed_pool(encoder, pool, sample, batch, listener)
    truth = pool.images.labels[sample]
    answers = (embeddings @ encoder.embed_classes(pool.images.class_names).T).argmax(1).numpy()
    correct, chance = int((answers == truth).sum()), chance_agreement(truth, answers)
    sees = rate_interval(correct, len(truth))[0] > chance + MIN_SKILL * (1 - chance)
    return ZeroShot(correct / len(truth), chance, sees, f"{len(truth)} {what}")


def require_sight(
    sight: ZeroShot, at_own_size: ZeroShot | None, trusted: bool, listener: Listener
) -> None:
    """`at_own_size` is the same encoder's score without --clip-size, if that was given."""
    finding = (
        f"The encoder's zero-shot accuracy is {sight.accuracy:.1%} (chance {sight.chance:.1%}) "
        f"on {sight.images}"
    )
    cause = "Its weights, tokenizer or normalisation are wrong, or the POOD class names are."
    remedy, is_worse = "Fix --clip or --pood", False
    if at_own_size:
        finding += f" with --clip-size, against {at_own_size.accuracy:.1%} at its own size"
        is_worse = sight.accuracy < at_own_size.accuracy
        if at_own_size.sees:
            cause, remedy = "It doesn't work at that size.", "Leave --clip-size out"
    if not (sight.sees or trusted):
        raise InputError(
            f"{finding}. That is near chance. {cause} {remedy}, or go on with --trust-clip."
        )
    listener(Message(f"{finding}.", warning=is_worse or not sight.sees))
