"""Writing perturbed images as PNG files."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Progress, ignore
from cil_export.common.files import write_atomically
from saecli.common.outputs import file_name, folder_names
from saecli.data.dataset import ImageSet
from saecli.models.pipeline import View
from saecli.perturbations.base import AnyPerturbation

_CHUNK = 32


def write_perturbed(
    images: ImageSet, perturbation: AnyPerturbation, folder: Path, listener: Listener = ignore
) -> None:
    """The very pixels that `evaluate` shows a model, in one folder per class."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} isn't an empty folder. Choose another --out.")
    class_folders = [*(folder / name for name in folder_names(images.class_names)), folder]
    images = images.fitted_by(perturbation.facts.geometry)
    taken: set[str] = set()
    for start in range(0, len(images), _CHUNK):
        indices = np.arange(start, min(start + _CHUNK, len(images)))
        for index, pixels in enumerate(_perturbed(images, indices, perturbation), start):
            stem = file_name(images.name(index).rpartition("/")[2])
            path = class_folders[images.labels[index]] / f"{stem}.png"
            while str(path).casefold() in taken:
                path = path.with_stem(f"{path.stem}-{index}")
            taken.add(str(path).casefold())
            write_atomically(path, to_png(pixels))
        listener(Progress("Writing images", indices[-1] + 1, len(images)))


def _perturbed(images: ImageSet, indices: np.ndarray, attack: AnyPerturbation) -> list[np.ndarray]:
    """One that was made for an upload path goes into the whole photo, as it would be sent."""
    if attack.threat.channel.steps:
        view = View(images.geometry, attack.size, attack.threat.channel.upload)
        photos = [np.asarray(images.open(int(index))) for index in indices]
        return view.sent(photos, attack.apply_to_photos)
    return list(attack.apply(images.read(indices, attack.size)))


def to_png(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
