"""The key by which a sweep's files know a data set."""

import hashlib
import json
from pathlib import Path

import numpy as np

from cil_export.common.errors import reading
from cil_export.common.files import check_format, digest, write_atomically
from saecli.data.dataset import ImageSet, spread

FORMAT = 1
_SAMPLE_IMAGES = 64


class DataKeys:
    """The first release named files by a key that a change of content could leave as it was.

    So that those files are still found, that key stays with the first content seen under it.
    """

    def __init__(self, folder: Path) -> None:
        self.file = folder / "data.json"
        self.contents: dict[str, str] = {}
        if self.file.exists():
            with reading(
                self.file, "a sweep's list of data sets", "Restore it, or use a new --out."
            ):
                stored = json.loads(self.file.read_bytes())
                check_format(self.file, stored["format"], FORMAT)
                self.contents = dict(stored["contents"])

    def of(self, *splits: ImageSet) -> str:
        outline = digest([*map(_outline, splits)])
        content = digest([images.fingerprint for images in splits])
        return outline if self.contents.setdefault(outline, content) == content else content

    def save(self) -> None:
        write_atomically(self.file, json.dumps({"format": FORMAT, "contents": self.contents}))


def _outline(images: ImageSet) -> str:
    pixels = images.read(spread(np.arange(len(images)), _SAMPLE_IMAGES), (16, 16))
    return digest(images.size_fingerprint, hashlib.sha256(pixels.data).hexdigest())
