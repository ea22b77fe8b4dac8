"""An audit's folder remembers that four fifths of a data set were trained on.

A retrained model says so itself, but a new export of it from PyTorch doesn't.
"""

from pathlib import Path

from cil_export.common.events import Listener, Message
from cil_export.common.files import write_atomically
from saecli.data.dataset import ImageSet
from saecli.data.loading import fifth_of
from saecli.evaluation.releases import ONLY_A_FIFTH

RECORD = "held-out-fifth.json"


def remember_fifth(folder: Path) -> None:
    write_atomically(folder / RECORD, '{"format": 1}\n')


def never_trained_on(images: ImageSet, folder: Path, listener: Listener) -> ImageSet:
    if images.part != "unsplit" or not (folder / RECORD).exists():
        return images
    listener(Message(ONLY_A_FIFTH.format(f"A release that {folder} remembers", images.origin)))
    return fifth_of(images)
