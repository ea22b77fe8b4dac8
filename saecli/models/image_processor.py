"""What a transformers image processor does, found by showing it test cards.

Each processor class reads the same keys in its own way, so its file alone doesn't say.
"""

import json
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any, get_args

import numpy as np
import transformers
from PIL import Image

from cil_export.common.images import MAX_SIDE
from cil_export.common.settings import Interpolation, Resize
from saecli.models.spec import ModelIO

# torchvision's resizing and Pillow's round differently. In levels, on average.
_TOLERANCE = 0.5
_Processor = Callable[[np.ndarray], np.ndarray]  # uint8 HWC to float HWC


def measure_processor(path: Path) -> ModelIO:
    """A repository's own code is never run."""
    config = json.loads(path.read_text(encoding="utf-8-sig"))
    config = config.get("image_processor", config)
    if max(_numbers([config.get(key) for key in ("size", "crop_size")]), default=0) > MAX_SIDE:
        raise ValueError(f"its size is beyond the limit of {MAX_SIDE}")
    transformers.logging.set_verbosity_error()
    is_typed = {"image_processor_type", "feature_extractor_type", "auto_map"} & config.keys()
    if is_typed or path.with_name("config.json").exists():
        processor = transformers.AutoImageProcessor.from_pretrained(
            path.parent, trust_remote_code=False
        )
    elif "crop_pct" in config:
        processor = transformers.ConvNextImageProcessor(**config)
    else:
        crops = "crop_size" in config or "shortest_edge" in str(config.get("size"))
        processor = (transformers.BitImageProcessor if crops else transformers.ViTImageProcessor)(
            **config
        )

    def process(pixels: np.ndarray) -> np.ndarray:
        planes = processor(images=Image.fromarray(pixels), return_tensors="pt")["pixel_values"][0]
        return planes.double().numpy().transpose(1, 2, 0)

    black, white, red = (
        process(np.full((64, 64, 3), colour, np.uint8)).mean((0, 1))
        for colour in (0, 255, (255, 0, 0))
    )
    bgr = bool(red[0] == black[0])
    order = [2, 1, 0] if bgr else [0, 1, 2]
    black, span = black[order], (white - black)[order]
    colours = ModelIO(
        mean=tuple((-black / span).round(6) + 0), std=tuple((1 / span).round(6)), bgr=bgr
    )
    geometry = _geometry(lambda pixels: 255 * (process(pixels)[..., order] - black) / span)
    return colours.over(geometry)


def _geometry(process: _Processor) -> ModelIO:
    """`process` gives levels. A ramp shows roughly how much is kept, and noise the exact way."""
    ramp = process(
        np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None, None], (256, 256, 3)).copy()
    )
    side, size = len(ramp), ramp.shape[:2]
    about = round(1 / np.polyfit(np.arange(side), ramp[:, 0, 0], 1)[0] * 256)
    rng = np.random.RandomState(0)
    cards = [
        Image.fromarray(rng.randint(64, 192, (*shape, 3), np.uint8))
        for shape in ((301, 417), (353, 290))
    ]
    wanted = [process(np.array(card)) for card in cards]
    sides = range(max(side, about - 2), max(side, about + 2) + 1)
    ways = product(
        get_args(Resize), sides, get_args(Interpolation), ("transformers", "torchvision")
    )

    def error(io: ModelIO) -> float:
        fitted = [np.asarray(io.geometry.fit(card, size)) for card in cards]
        return max(
            np.abs(ours - theirs).mean() for ours, theirs in zip(fitted, wanted, strict=True)
        )

    options = [
        ModelIO(size=size, resize=resize, crop=side / whole, interpolation=how, rounding=rounding)
        for resize, whole, how, rounding in ways
    ]
    best = min(options, key=error) if all(ours.shape == ramp.shape for ours in wanted) else None
    if best is None or error(best) > _TOLERANCE:
        raise ValueError("it neither squashes nor centre-crops its images in a way that saecli has")
    return best


def _numbers(value: Any) -> list[float]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [number for part in value for number in _numbers(part)]
    return [value] if isinstance(value, int | float) else []
