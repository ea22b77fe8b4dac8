"""What a model's owner published with it: Hugging Face's and timm's files, and ONNX metadata."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cil_export.common.errors import InputError, reading
from cil_export.common.files import file_digest
from cil_export.common.keys import key_of
from saecli.common import VERSION
from saecli.common.cache import cached
from saecli.common.inputs import read_text
from saecli.common.names import imagenet_table, name_key, tell_apart
from saecli.data.label_files import names_in, parse_labels
from saecli.models.onnx_file import OnnxFile
from saecli.models.signature import read_signature
from saecli.models.spec import ModelIO

CONFIG = "config.json"
PREPROCESSOR = "preprocessor_config.json"
PROCESSOR = "processor_config.json"  # where transformers 5 keeps that of CLIP and its kin
NAME_KEYS = ("names", "classnames", "id2label", "labels", "labelnames", "classlabels", "classes")
# ONNX's own image metadata.
_PIXEL_RANGES: dict[str, dict[str, Any]] = {
    "nominalrange0255": {"scale": 255},
    "normalized01": {"scale": 1},
    "normalized11": {"mean": 0.5, "std": 0.5},
}
# Raise this whenever a change to the code could alter what a processor is measured to do.
_RECIPE = 3
_OVERRIDE = "Mend or remove it, or declare the preprocessing by flags."


class OwnerSettings(NamedTuple):
    source: str
    io: ModelIO


def beside(model: Path, name: str) -> Path | None:
    """Hugging Face's repositories keep the graph one folder down, in onnx/."""
    folders = model.parents[:2] if model.parent.name == "onnx" else [model.parent]
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def config_digests(model: Path) -> list[str]:
    return [file_digest(file) for file in (beside(model, CONFIG), _processor(model)) if file]


def _processor(model: Path) -> Path | None:
    """The file that transformers would take the image processor from."""
    whole = beside(model, PROCESSOR)
    if whole and b'"image_processor"' in whole.read_bytes():
        return whole
    return beside(model, PREPROCESSOR)


def _config(model: Path) -> tuple[Path, dict[str, Any]] | None:
    """None too for some other program's config.json."""
    path = beside(model, CONFIG)
    if path is None or not path.stat().st_size:
        return None
    text = read_text(path, "a model's configuration")
    if not any(key in text for key in ('"id2label"', '"pretrained_cfg"', '"crop_pct"')):
        return None
    with reading(path, "a model's configuration", "Mend or remove it."):
        return path, dict(json.loads(text))


def names_in_config(model: Path) -> tuple[str, tuple[str, ...]] | None:
    """With the file that they came from."""
    config_file = _config(model)
    if config_file is None:
        return None
    path, config = config_file
    listed = config.get("id2label") or config.get("label_names") or config.get("labels")
    if not listed and config.get("num_classes") == 1000:  # as timm itself assumes
        listed = imagenet_table("imagenet_synsets.txt")
    with reading(path, "a model's configuration", "Mend it, or give --labels."):
        return (str(path), tell_apart(names_in(listed))) if listed else None


def names_in_graph(file: OnnxFile) -> tuple[str, ...] | None:
    properties = {name_key(entry.key): entry.value for entry in file.outline.metadata_props}
    for key in NAME_KEYS:
        if key in properties and not properties[key].strip().isdecimal():  # or it is a count
            return parse_labels(properties[key], f"The {key!r} in {file.path}'s metadata")
    return file.wrapping.labels if file.wrapping else None


def published_io(file: OnnxFile, declared: ModelIO) -> OwnerSettings | None:
    """An unreadable file is passed over if the user has `declared` what it would say."""
    try:
        return _of_transformers(file.path) or _of_timm(file, declared) or _of_graph(file)
    except InputError:
        if declared.declares_preprocessing:
            return None
        raise


def _of_transformers(model: Path) -> OwnerSettings | None:
    path = _processor(model)
    if path is None:
        return None

    def measure() -> np.ndarray:
        from saecli.models.image_processor import measure_processor  # imports torch

        with reading(path, "an image processor", _OVERRIDE):
            return np.array([measure_processor(path).model_dump_json()])

    key = key_of(_RECIPE, config_digests(model), version("transformers"), VERSION)
    (io,) = cached("processors", key, measure)
    return OwnerSettings(str(path), ModelIO.model_validate_json(str(io)))


def _of_timm(file: OnnxFile, declared: ModelIO) -> OwnerSettings | None:
    path, config = _config(file.path) or (file.path, {})
    pretrained = config.get("pretrained_cfg") or config
    if not isinstance(pretrained, dict) or not (
        "crop_pct" in pretrained or (pretrained is not config and "mean" in pretrained)
    ):
        return None
    with reading(path, "timm's configuration", _OVERRIDE):
        size, crop = tuple(pretrained["input_size"][-2:]), pretrained.get("crop_pct")
        # Many of timm's models are tested on larger images than they learned from, cropped less.
        tested = tuple((pretrained.get("test_input_size") or size)[-2:])
        if size != tested == read_signature(file, declared, size).size:
            size, crop = tested, pretrained.get("test_crop_pct") or crop
        mode = pretrained.get("crop_mode", "center")
        io = ModelIO(
            mean=pretrained["mean"],
            std=pretrained["std"],
            size=size,
            resize="crop" if mode == "center" else mode,
            crop=min(1, crop or 0.875),  # timm's defaults
            interpolation=pretrained.get("interpolation") or "bicubic",
            rounding="torchvision",
        )
    return OwnerSettings(str(path), io)


def _of_graph(file: OnnxFile) -> OwnerSettings | None:
    properties = {name_key(entry.key): entry.value for entry in file.outline.metadata_props}
    fields = dict(_PIXEL_RANGES.get(name_key(properties.get("image.nominalpixelrange", "")), {}))
    order = properties.get("image.bitmappixelformat")
    if order:
        fields["bgr"] = order.lower().startswith("bgr")
    for name in ("mean", "std"):
        value = properties.get(name) or properties.get(f"image{name}")
        if value:
            fields[name] = value
    with reading(f"{file.path}'s metadata", "preprocessing", _OVERRIDE):
        io = ModelIO(**fields, size=json.loads(properties.get("imgsz", "null")))
    if io.size and properties.get("task") == "classify":  # Ultralytics
        resize = None if isinstance(io.size, int) else "squash"
        io = ModelIO(scale=1, crop=1, rounding="torchvision", resize=resize).over(io)
    if io.scale is None and (max(io.mean or [0]) > 1 or max(io.std or [0]) > 10):
        io = io.model_copy(update={"scale": 255})
    return OwnerSettings("its ONNX metadata", io) if fields or io.size else None
