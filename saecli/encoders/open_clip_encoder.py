"""OpenCLIP's models."""

from typing import Any

import open_clip
import torch
import torch.nn.functional as F
from open_clip.transformer import ResidualAttentionBlock, VisionTransformer
from open_clip.zero_shot_metadata import SIMPLE_IMAGENET_TEMPLATES
from torch import Tensor, nn

from cil_export.common.errors import InputError
from saecli.encoders.encoder import (
    Encoder,
    ImageFormat,
    Patches,
    Tower,
    attend_once,
    require_whole_patches,
)

_STATISTICS = ("mean", "std", "interpolation")


class OpenClipEncoder(Encoder):
    model: Any
    templates = SIMPLE_IMAGENET_TEMPLATES

    def __init__(self, name: str, weights: str, side: int | None) -> None:
        """`weights` is a tag or a file, or empty if `name` is a repository or a folder."""
        name = name.replace("/", "-") if weights else name  # OpenAI writes ViT-B/32
        trained = _training_config(name, weights) if weights else {}
        model = open_clip.create_model(
            name,
            weights or None,
            require_pretrained=True,
            # Left alone, open_clip would only warn, and use the wrong activation.
            force_quick_gelu=bool(trained.get("quick_gelu")),
            force_preprocess_cfg={key: trained[key] for key in _STATISTICS if key in trained},
            force_image_size=side,
        )
        if side and isinstance(model.visual, VisionTransformer):
            require_whole_patches(side, model.visual.patch_size[0])
        config = open_clip.get_model_preprocess_cfg(model)
        size = config["size"]
        wanted = ImageFormat(
            (size, size) if isinstance(size, int) else tuple(size),
            config["mean"],
            config["std"],
            "bilinear" if config["interpolation"] == "bilinear" else "bicubic",
        )
        super().__init__(model, model.visual, wanted)
        self.tokenizer = open_clip.get_tokenizer(name)

    def image_tower(self, rows: Tensor, columns: Tensor) -> Tower:
        visual = self.model.visual
        if _is_plain_vit(visual):
            patches = Patches(visual.conv1, rows, columns)
            return lambda images: _lean_vit(visual, patches(images))
        rows, columns = rows.to(self.mean.device), columns.to(self.mean.device)
        return lambda images: self.model.encode_image(rows @ images.contiguous() @ columns.T)

    def tokenize(self, prompts: list[str]) -> Tensor:
        return self.tokenizer(prompts)

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        model = self.model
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


def _training_config(name: str, weights: str) -> dict[str, Any]:
    """A file doesn't say how it was trained, so its architecture's published weights must agree."""
    tagged = open_clip.get_pretrained_cfg(name, weights)
    if tagged:
        return tagged
    tags = open_clip.list_pretrained_tags_by_model(name)
    configs = [open_clip.get_pretrained_cfg(name, tag) for tag in tags]
    if len({(*config["mean"], *config["std"]) for config in configs}) > 1:
        raise InputError(
            f"{name} is published with different image statistics, and {weights} doesn't say "
            "which it needs. Put it in a folder with its open_clip_config.json, and give "
            "--clip local-dir:FOLDER."
        )
    return {key: configs[0][key] for key in _STATISTICS} if configs else {}


def _is_plain_vit(visual: nn.Module) -> bool:
    return (
        type(visual) is VisionTransformer
        and visual.attn_pool is None
        and visual.pool_type == "tok"
        and all(type(block) is ResidualAttentionBlock for block in visual.transformer.resblocks)
    )


def _lean_vit(visual: VisionTransformer, patches: Tensor) -> Tensor:
    first = visual.class_embedding.to(patches.dtype).expand(len(patches), 1, -1)
    x = visual.ln_pre(torch.cat([first, patches], 1) + visual.positional_embedding)
    *blocks, last = visual.transformer.resblocks
    for block in blocks:
        x = block(x)
    # Only the class token's output is read.
    everything = last.ln_1(x)
    token = x[:, :1] + last.ls_1(attend_once(everything[:, 0], everything, last.attn)[:, None])
    token = token + last.ls_2(last.mlp(last.ln_2(token)))
    return visual.ln_post(token[:, 0]) @ visual.proj
