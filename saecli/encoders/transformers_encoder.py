"""The CLIP and SigLIP families of transformers. A repository's own code is never run."""

from abc import abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from open_clip.zero_shot_metadata import SIMPLE_IMAGENET_TEMPLATES
from PIL import Image
from torch import Tensor

from saecli.encoders.encoder import (
    Encoder,
    ImageFormat,
    Patches,
    Tower,
    attend_once,
    photo_of,
    require_whole_patches,
)


class TransformersEncoder(Encoder):
    model: Any

    def __init__(self, place: str, side: int | None) -> None:
        model, report = transformers.AutoModel.from_pretrained(
            place, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
        )
        missing = sorted(report["missing_keys"])
        if missing:  # transformers would draw them at random
            raise ValueError(f"it lacks {len(missing)} of its weights, such as {missing[0]}")
        images = transformers.AutoImageProcessor.from_pretrained(place, trust_remote_code=False)
        vision = model.config.vision_config
        require_whole_patches(side or vision.patch_size, vision.patch_size)
        white = 255 * (images.rescale_factor if images.do_rescale else 1)
        mean, std = (images.image_mean, images.image_std) if images.do_normalize else (0, 1)
        wanted = ImageFormat(
            (side or vision.image_size,) * 2,
            (torch.tensor(mean).expand(3) / white).tolist(),
            (torch.tensor(std).expand(3) / white).tolist(),
            "bilinear" if images.resample == Image.Resampling.BILINEAR else "bicubic",
        )
        super().__init__(model, model.vision_model, wanted)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(place, trust_remote_code=False)
        self.context = model.config.text_config.max_position_embeddings

    @abstractmethod
    def embed_patches(self, patches: Tensor, positions: Tensor) -> Tensor: ...

    def image_tower(self, rows: Tensor, columns: Tensor) -> Tower:
        if self.in_bfloat16 and self.mean.device.type == "cpu":  # the fused kernel is slower there
            self.model.vision_model.set_attn_implementation("eager")
        embeddings = self.model.vision_model.embeddings
        patches = Patches(embeddings.patch_embedding, rows, columns)
        count = len(patches.ys) * len(patches.xs)
        count += embeddings.num_positions - embeddings.num_patches  # any class token
        like_tokens = torch.empty(1, count, embeddings.embed_dim)
        positions = embeddings.interpolate_pos_encoding(like_tokens, *self.size).contiguous()
        return lambda images: self.embed_patches(patches(images), positions)

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        return F.normalize(self.model.get_text_features(input_ids=tokens).pooler_output)

    def _tokens(self, prompts: list[str], padding: str) -> Tensor:
        return self.tokenizer(
            prompts, padding=padding, truncation=True, max_length=self.context, return_tensors="pt"
        )["input_ids"]


class TransformersClip(TransformersEncoder):
    templates = SIMPLE_IMAGENET_TEMPLATES

    def tokenize(self, prompts: list[str]) -> Tensor:
        return self._tokens(prompts, "longest")  # its text tower is causal

    def embed_patches(self, patches: Tensor, positions: Tensor) -> Tensor:
        vision = self.model.vision_model
        first = vision.embeddings.class_embedding.to(patches.dtype).expand(len(patches), 1, -1)
        x = vision.pre_layrnorm(torch.cat([first, patches], 1) + positions)
        for layer in vision.encoder.layers:
            x = layer(x, None)
        return self.model.visual_projection(vision.post_layernorm(x[:, 0]))


class TransformersSiglip(TransformersEncoder):
    templates = (photo_of,)  # one, since each prompt costs a third of an image

    def tokenize(self, prompts: list[str]) -> Tensor:
        # It reads the last position, padding or not, and was trained on lower case.
        return self._tokens([prompt.lower() for prompt in prompts], "max_length")

    def embed_patches(self, patches: Tensor, positions: Tensor) -> Tensor:
        vision, x = self.model.vision_model, patches + positions
        for layer in vision.encoder.layers:
            x = layer(x, None)
        head = vision.head
        probes = head.probe[0].expand(len(x), -1)
        pooled = attend_once(probes, vision.post_layernorm(x), head.attention).float()
        return pooled + head.mlp(head.layernorm(pooled))


def load_transformers(place: str, side: int | None) -> Encoder:
    transformers.logging.disable_progress_bar()
    config, _ = transformers.PretrainedConfig.get_config_dict(place)
    family = config.get("model_type")
    if family not in ("clip", "siglip"):
        raise ValueError(f"its model type is {family!r}, not clip or siglip")
    return TransformersClip(place, side) if family == "clip" else TransformersSiglip(place, side)
