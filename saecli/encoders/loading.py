"""From --clip to an encoder, of whichever library its checkpoint was saved by."""

import logging
from contextlib import suppress
from pathlib import Path

from cil_export.common.errors import InputError, describe
from saecli.encoders.encoder import Encoder
from saecli.encoders.specs import SIGLIP

_OPEN_CLIP_CONFIG = "open_clip_config.json"


def load_encoder(spec: str, side: int | None = None, all_prompts: bool = False) -> Encoder:
    """`side` replaces its own resolution."""
    kind, _, place = spec.partition(":")
    if not place:
        raise InputError(
            f"--clip {spec} names no weights. Write ARCH:TAG, ARCH:FILE, hf-hub:ORG/REPO, "
            "local-dir:FOLDER or none."
        )
    logging.disable(logging.ERROR)  # both libraries log what they then raise
    try:
        encoder = _load(kind, place, side)
    except (InputError, MemoryError):
        raise
    except Exception as error:
        other = f"use SigLIP by --clip {SIGLIP}, " if spec != SIGLIP else ""
        raise InputError(
            f"The encoder {spec} can't be had: {describe(error)}. Download it elsewhere and give "
            f"--clip local-dir:FOLDER or --clip ARCH:FILE, {other}or attack without an encoder "
            "by --clip none."
        ) from error
    finally:
        logging.disable(logging.NOTSET)
    if all_prompts:
        from open_clip.zero_shot_metadata import OPENAI_IMAGENET_TEMPLATES

        encoder.templates = OPENAI_IMAGENET_TEMPLATES
    return encoder


def _load(kind: str, place: str, side: int | None) -> Encoder:
    # Both libraries are slow to import, and most attacks use neither.
    from saecli.encoders.open_clip_encoder import OpenClipEncoder

    if kind not in ("hf-hub", "local-dir"):
        return OpenClipEncoder(kind, place, side)
    if kind == "local-dir":
        place = str(Path(place).expanduser())
        if not Path(place).is_dir():
            raise ValueError("there is no such folder")  # transformers would ask the hub for it
    if Path(place, _OPEN_CLIP_CONFIG).exists() if kind == "local-dir" else _is_open_clip(place):
        return OpenClipEncoder(f"{kind}:{place}", "", side)
    from saecli.encoders.transformers_encoder import load_transformers

    return load_transformers(place, side)


def _is_open_clip(repository: str) -> bool:
    """A mirror's answer for a missing file can't be told from an outage, so both are asked for."""
    from huggingface_hub import errors, hf_hub_download

    for name in _OPEN_CLIP_CONFIG, "config.json":
        with suppress(errors.EntryNotFoundError):
            hf_hub_download(repository, name)
            return name == _OPEN_CLIP_CONFIG
    raise ValueError("the hub lacks it or can't be reached, and it isn't in the cache")
