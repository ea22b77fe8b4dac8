"""The folder that the commands share, and what it remembers for them."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cil_export.common.errors import InputError, reading
from cil_export.common.events import Listener, Message
from cil_export.common.files import check_format, write_atomically
from cil_export.common.settings import Frozen, Preset
from saecli.common.inputs import read_text

if TYPE_CHECKING:
    from saecli.data.dataset import ImageSet
    from saecli.evaluation.result import Result

FORMAT = 1
DEFAULT_RUN = Path("sae-run")
DEMO_RUN = Path("sae-demo")
# Stands for the folder itself in stored paths, so that it can be moved.
_HERE = "{run}"


class Remembered(Frozen):
    dataset: str | None = None
    held_out: str | None = None  # the test images' fingerprint, if the data set has one split
    pood: str | None = None
    clip: str | None = None
    preset: Preset | None = None
    note: str | None = None  # said with every result


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.file = path, path / "run.json"
        self.checkpoints, self.models = path / "checkpoints", path / "models"
        self.perturbations, self.results = path / "perturbations", path / "results"

    @classmethod
    def find(cls, given: Path | None, listener: Listener) -> "RunFolder":
        if given is None and not DEFAULT_RUN.exists() and cls(DEMO_RUN).file.exists():
            listener(Message(f"There is no ./{DEFAULT_RUN}, so using ./{DEMO_RUN}."))
            return cls(DEMO_RUN)
        return cls(given or DEFAULT_RUN)

    @classmethod
    def holding(cls, model: Path) -> "RunFolder | None":
        folder = model if model.is_dir() else model.parent
        run = cls(folder.parent)
        return run if run.models == folder and run.file.exists() else None

    def perturbation_files(self) -> list[Path]:
        return [*self.perturbations.glob("*.safetensors"), *self.perturbations.glob("*.onnx")]

    def result_of(self, perturbation: Path) -> Path:
        return self.results / f"{perturbation.stem}.json"

    def keep(self, result: "Result") -> None:
        result.save(self.result_of(Path(result.perturbation)))

    def remembered(self) -> Remembered:
        if not self.file.exists():
            return Remembered()
        with reading(self.file, "a run folder's settings", "Mend it or delete it."):
            stored = json.loads(read_text(self.file, "a run folder's settings"))
            check_format(self.file, stored.pop("format"), FORMAT)
            here = str(self.path.resolve())
            return Remembered(**{k: v and v.replace(_HERE, here) for k, v in stored.items()})

    def remember(self, **values: str | None) -> None:
        merged = self.remembered().model_dump() | {k: v for k, v in values.items() if v}
        inside = str(self.path.resolve() / "_")[:-1]
        stored = {k: v.replace(inside, f"{_HERE}/") for k, v in merged.items() if v}
        write_atomically(self.file, json.dumps({"format": FORMAT, **stored}, indent=1) + "\n")


def images_to_test(
    source: str, known: Remembered, listener: Listener, classes: Callable[[], Sequence[str]] = tuple
) -> "ImageSet":
    """Wherever a run's one-split data set has moved, only its held-out fifth is for testing."""
    from saecli.data.loading import held_out, load_images, portable

    fifth = held_out(source, known.held_out) if known.held_out else None
    own = known.held_out if fifth and fifth.is_known_as(known.held_out) else None
    if known.held_out and not own and portable(source) == known.dataset:
        raise InputError(
            f"{source} has changed since training, so its test images can't be told from its "
            "training images. Restore it, or give other images with --dataset."
        )
    return load_images(
        source, "test", hold_out=own or False, listener=listener, model_classes=classes
    )
