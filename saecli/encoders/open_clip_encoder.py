"""A frozen OpenCLIP model as two functions: images and class names to unit-length embeddings."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import open_clip
import torch
import torch.nn.functional as F
from open_clip.transformer import VisionTransformer
from open_clip.zero_shot_metadata import OPENAI_IMAGENET_TEMPLATES, SIMPLE_IMAGENET_TEMPLATES
from torch import Tensor, nn

from cil_export.common.devices import mixed_precision
from cil_export.common.errors import InputError, describe
from cil_export.common.files import digest
from cil_export.common.images import Size
from saecli.common.cache import cached
from saecli.data.names import synonyms
from saecli.encoders.lean_vit import LeanVit, is_plain_vit

_PROMPTS_AT_ONCE = 256


class Clip(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(
        self, spec: str, all_prompts: bool = False, side: int | None = None, compiles: bool = False
    ) -> None:
        """`side` replaces its own resolution."""
        super().__init__()
        self.model, self.tokenizer = _load(spec, side)
        self.templates = OPENAI_IMAGENET_TEMPLATES if all_prompts else SIMPLE_IMAGENET_TEMPLATES
        config = open_clip.get_model_preprocess_cfg(self.model)
        size = config["size"]
        self.size = (size, size) if isinstance(size, int) else tuple(size)
        self.interpolation = "bilinear" if config["interpolation"] == "bilinear" else "bicubic"
        self.register_buffer("mean", torch.tensor(config["mean"]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(config["std"]).view(3, 1, 1))
        self.compiles = compiles
        self.encoders: dict[tuple[Size, torch.device], Callable[[Tensor], Tensor]] = {}
        visual = self.model.visual
        if side and isinstance(visual, VisionTransformer) and side % visual.patch_size[0]:
            raise InputError(
                f"--clip-size must be a multiple of {visual.patch_size[0]} for {spec}."
            )
        self.eval().requires_grad_(False)

    @cached_property
    def fingerprint(self) -> str:
        weights = hashlib.sha256(repr(self.model).encode())
        for tensor in self.state_dict().values():
            weights.update(tensor.cpu().contiguous().numpy().tobytes())
        return digest(weights.hexdigest(), self.size, self.interpolation)

    def embed_images(self, images: Tensor) -> Tensor:
        """Differentiable; takes NCHW in [0,1] at any size."""
        normalised, size = (images - self.mean) / self.std, (images.shape[2], images.shape[3])
        if (key := (size, images.device)) not in self.encoders:
            self.encoders[key] = self._encoder(size, images.device)
        with mixed_precision(images.device):
            embeddings = self.encoders[key](normalised)
        return F.normalize(embeddings.float())

    def _encoder(self, size: Size, device: torch.device) -> Callable[[Tensor], Tensor]:
        rows, columns = (
            _resizing(before, after, self.interpolation).to(device)
            for before, after in zip(size, self.size, strict=True)
        )

        def general(images: Tensor) -> Tensor:
            return self.model.encode_image(rows @ images.contiguous() @ columns.T)

        visual = self.model.visual
        encoder = LeanVit(visual, rows, columns) if is_plain_vit(visual) else general
        return torch.compile(encoder) if self.compiles else encoder

    def embed_classes(
        self, names: Sequence[str], templates: Sequence[Callable[[str], str]] = ()
    ) -> Tensor:
        """The mean over the prompt templates, on the host."""
        templates = templates or self.templates
        prompts = [template(synonyms(name)[0]) for name in names for template in templates]
        tokens = self.tokenizer(prompts)

        def embed() -> np.ndarray:
            parts = [self._embed_tokens(part).cpu() for part in tokens.split(_PROMPTS_AT_ONCE)]
            return F.normalize(torch.cat(parts).unflatten(0, (len(names), -1)).mean(1)).numpy()

        key = digest(self.fingerprint, len(names), hashlib.sha256(tokens.numpy().data).hexdigest())
        return torch.from_numpy(cached("clip", key, embed))

    def _embed_tokens(self, tokens: Tensor) -> Tensor:
        model, tokens = self.model, tokens.to(self.mean.device)
        is_causal = type(model) is open_clip.CLIP and model.attn_mask is not None
        if not (is_causal and model.text_pool_type == "argmax"):
            return F.normalize(model.encode_text(tokens))
        # A causal tower never looks past the end of the text, and most of a prompt is padding.
        length = int(tokens.argmax(1).max()) + 1
        shortened = {
            "positional_embedding": model.positional_embedding[:length],
            "attn_mask": model.attn_mask[:length, :length],
        }
        return torch.func.functional_call(model, shortened, (None, tokens[:, :length]))[1]


def _resizing(before: int, after: int, mode: str) -> Tensor:
    """Resizing one axis as a matrix, whose backward pass is far cheaper than interpolate's."""
    identity = torch.eye(before)[None, None]
    return F.interpolate(identity, (after, before), mode=mode, antialias=True)[0, 0]


def _load(spec: str, side: int | None) -> tuple[open_clip.CLIP, open_clip.SimpleTokenizer]:
    name, _, tag = spec.partition(":")
    if name in ("hf-hub", "local-dir"):
        name, tag = spec, ""
    elif not tag:
        raise InputError(
            f"--clip {spec} names no weights. Write ARCH:TAG, ARCH:FILE, hf-hub:ORG/REPO, "
            "local-dir:FOLDER or none."
        )
    logging.disable(logging.ERROR)  # open_clip logs what it then raises
    try:
        # Given a tag trained with QuickGELU, open_clip would only warn and use the wrong one.
        quick_gelu = bool(tag and open_clip.get_pretrained_cfg(name, tag).get("quick_gelu"))
        model = open_clip.create_model(
            name,
            tag or None,
            require_pretrained=True,
            force_quick_gelu=quick_gelu,
            force_image_size=side,
        )
        return model, open_clip.get_tokenizer(name)
    except Exception as error:
        raise InputError(
            f"The CLIP weights {spec} can't be had: {describe(error)}. Download them elsewhere "
            "and give --clip local-dir:FOLDER or --clip ARCH:FILE, name others with "
            "--clip hf-hub:ORG/REPO, or attack without CLIP by --clip none."
        ) from error
    finally:
        logging.disable(logging.NOTSET)
