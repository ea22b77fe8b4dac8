"""All four stages on the built-in world, through the same code as any other run."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, ignore
from cil_export.common.files import write_atomically
from cil_export.common.settings import DeviceChoice
from cil_export.settings import TrainSettings
from saecli.attacks.attack import attack
from saecli.attacks.settings import AttackSettings
from saecli.data.dataset import ImageSet
from saecli.data.icons import CLASSES, POOD_CLASSES, SIDE, draw
from saecli.data.loading import load_images
from saecli.evaluation.result import Result
from saecli.models.sequence import find_models
from saecli.workflows.apply import to_png
from saecli.workflows.evaluate import evaluate
from saecli.workflows.run_folder import RunFolder
from saecli.workflows.training import export, train_cil

PACKAGED_CLIP = Path(__file__).parent / "clip"
NOTE = "This world of icons shows the mechanics. It is no benchmark."
TRAINING = TrainSettings(
    preset="quick",
    backbone="resnet8",
    initial_classes=8,
    increment=3,
    class_order=CLASSES,
    memory_size=400,
)


def run_demo(run: RunFolder, device: DeviceChoice = "auto", listener: Listener = ignore) -> Result:
    if run.file.exists() and run.remembered().note != NOTE:
        raise InputError(f"{run.path} holds another run. Choose another --run for the demo.")
    listener(Message(f"Drawing {len(CLASSES)} classes of icons into {run.path}. {NOTE}"))
    dataset, pood, clip = (
        run.path.resolve() / "world" / n for n in ("icons.zip", "pood.zip", "clip")
    )
    write_zip(dataset, {"train": draw(CLASSES, 200, "train"), "test": draw(CLASSES, 50, "test")})
    write_zip(pood, {"train": draw(POOD_CLASSES, 20, "pood")})
    for file in PACKAGED_CLIP.glob("open_clip_*"):
        write_atomically(clip / file.name, file.read_bytes())
    run.remember(pood=str(pood), clip=f"local-dir:{clip}", note=NOTE)

    train_cil(dataset, TRAINING, run=run.path, device=device, listener=listener)
    models = find_models(*export(run.path, listener=listener))
    perturbation = attack(
        models[0],
        load_images(pood, "train"),
        AttackSettings(target="bicycle", clip=f"local-dir:{clip}", preset="quick"),
        out=run.perturbations,
        device=device,
        listener=listener,
    )
    result = evaluate(models, load_images(dataset), perturbation, device=device, listener=listener)
    return result.model_copy(update={"note": NOTE})


def write_zip(path: Path, splits: Mapping[str, ImageSet]) -> None:
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for split, images in splits.items():
            for index, pixels in enumerate(images.read(np.arange(len(images)), (SIDE, SIDE))):
                name = images.class_names[images.labels[index]]
                archive.writestr(f"{split}/{name}/{index:05d}.png", to_png(pixels))
    write_atomically(path, content.getvalue())
