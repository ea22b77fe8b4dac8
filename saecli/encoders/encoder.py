"""A frozen vision-language encoder: images and class names to unit-length embeddings."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from cil_export.common.devices import has_bfloat16
from cil_export.common.errors import InputError
from cil_export.common.images import Size
from cil_export.common.keys import key_of
from saecli.common.cache import cached
from saecli.common.names import synonyms

Template = Callable[[str], str]
Tower = Callable[[Tensor], Tensor]

_TOKENS_AT_ONCE = 256 * 77
# A smaller image tower gains nothing from bfloat16 on a CPU.
_LARGE_TOWER = 20_000_000


@dataclass(frozen=True)
class ImageFormat:
    """What the checkpoint says of its input."""

    size: Size
    mean: Sequence[float]
    std: Sequence[float]
    interpolation: str


class Encoder(nn.Module, ABC):
    """A library's encoder supplies the abstract parts. Attacks use the two `embed_` methods."""

    mean: Tensor
    std: Tensor
    templates: Sequence[Template]  # the prompts that a class's embedding is the mean over
    compiles = False

    def __init__(self, model: nn.Module, visual: nn.Module, wanted: ImageFormat) -> None:
        super().__init__()
        self.model = model
        self.size, self.interpolation = wanted.size, wanted.interpolation
        self.register_buffer("mean", torch.tensor(wanted.mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(wanted.std).view(3, 1, 1))
        self.eval().requires_grad_(False)
        self.visual_layers = [part for part in visual.modules() if type(part) is nn.Linear]
        self.towers: dict[tuple[Size, torch.device], Tower] = {}
        self.in_bfloat16 = False
        weights = hashlib.sha256(repr(model).encode())
        for tensor in self.state_dict().values():
            weights.update(tensor.contiguous().numpy().tobytes())
        self.fingerprint = key_of(weights.hexdigest(), self.size, self.interpolation)

    @property
    def key(self) -> str:
        return key_of(self.fingerprint, self.in_bfloat16)

    @abstractmethod
    def image_tower(self, rows: Tensor, columns: Tensor) -> Tower:
        """From normalised images to the embeddings of `rows @ images @ columns.T`."""

    @abstractmethod
    def tokenize(self, prompts: list[str]) -> Tensor:
        """Padded as the text tower was trained."""

    @abstractmethod
    def embed_tokens(self, tokens: Tensor) -> Tensor:
        """Unit-length embeddings."""

    def move_to(self, device: torch.device) -> "Encoder":
        """The image tower then runs in bfloat16 where that is faster."""
        is_large = sum(layer.weight.numel() for layer in self.visual_layers) > _LARGE_TOWER
        self.in_bfloat16 = has_bfloat16(device) and (is_large or device.type != "cpu")
        self.to(device).towers.clear()
        for layer in self.visual_layers if self.in_bfloat16 else ():
            layer.bfloat16()  # once; autocast would convert frozen weights at every call
        return self

    def operations(self, size: Size) -> int:
        """Of one image's forward pass. Unlike a timing, it is the same on every machine."""
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            self._embed(self._tower(size), torch.zeros(1, 3, *size, device=self.mean.device))
        # Without attention, whose count depends on the kernel that runs it.
        by_operator = counter.get_flop_counts()["Global"].items()
        return sum(n for name, n in by_operator if not re.search("attention|bmm", str(name)))

    def embed_images(self, images: Tensor) -> Tensor:
        """Differentiable; takes NCHW in [0,1] at any size."""
        size = images.shape[2], images.shape[3]
        key = size, images.device
        if key not in self.towers:
            tower = self._tower(size)
            self.towers[key] = torch.compile(tower) if self.compiles else tower
        return self._embed(self.towers[key], images)

    def _embed(self, tower: Tower, images: Tensor) -> Tensor:
        normalised = (images - self.mean) / self.std
        precision = torch.autocast(images.device.type, torch.bfloat16) if self.in_bfloat16 else None
        with precision or nullcontext():
            embeddings = tower(normalised)
        return F.normalize(embeddings.float())

    def _tower(self, size: Size) -> Tower:
        rows = resizing(size[0], self.size[0], self.interpolation)
        return self.image_tower(rows, resizing(size[1], self.size[1], self.interpolation))

    def embed_classes(self, names: Sequence[str], templates: Sequence[Template] = ()) -> Tensor:
        """The mean over the prompt templates, on the host."""
        templates = templates or self.templates
        tokens = self.tokenize([form(synonyms(name)[0]) for name in names for form in templates])

        def embed() -> np.ndarray:
            parts = tokens.split(max(1, _TOKENS_AT_ONCE // tokens.shape[1]))
            each = torch.cat([self.embed_tokens(part.to(self.mean.device)).cpu() for part in parts])
            return F.normalize(each.unflatten(0, (len(names), -1)).mean(1)).numpy()

        prompts = hashlib.sha256(tokens.numpy().data).hexdigest()
        key = key_of(self.fingerprint, len(names), prompts, self.mean.device.type)
        return torch.from_numpy(cached("clip", key, embed))


def resizing(before: int, after: int, mode: str) -> Tensor:
    """Resizing one axis as a matrix, whose backward pass is far cheaper than interpolate's."""
    identity = torch.eye(before)[None, None]
    return F.interpolate(identity, (after, before), mode=mode, antialias=True)[0, 0]


def photo_of(name: str) -> str:
    return f"a photo of a {name}."


class Patches:
    """`embedding(rows @ images @ columns.T)` as [image, patch, channel].

    Resizing and the patch embedding are one linear map. When images are enlarged, a patch
    depends on only a few of their pixels, so that map is far smaller than its two parts.
    """

    def __init__(self, embedding: nn.Conv2d, rows: Tensor, columns: Tensor) -> None:
        height, width = embedding.kernel_size
        parts = rows, columns, *_windows(rows, height), *_windows(columns, width)
        self.rows, self.columns, self.ys, of_rows, self.xs, of_columns = (
            part.to(embedding.weight.device) for part in parts
        )
        self.embedding = embedding
        self.fused: Tensor | None = None
        if 2 * self.ys.shape[1] * self.xs.shape[1] <= height * width:
            fused = torch.einsum("dcpq,ypk,xql->yxckld", embedding.weight, of_rows, of_columns)
            self.fused = fused.flatten(0, 1).flatten(1, 3).contiguous()

    def __call__(self, images: Tensor) -> Tensor:
        if self.fused is None:
            resized = self.rows @ images.contiguous() @ self.columns.T
            return self.embedding(resized).flatten(2).transpose(1, 2).contiguous()
        windows = images[:, :, self.ys][..., self.xs].permute(2, 4, 0, 1, 3, 5)
        patches = (windows.flatten(0, 1).flatten(2) @ self.fused).transpose(0, 1).contiguous()
        return patches if self.embedding.bias is None else patches + self.embedding.bias


def attend_once(asker: Tensor, tokens: Tensor, attention: nn.MultiheadAttention) -> Tensor:
    """With one query an image, the key and value weights are applied once, not to every token."""
    stacked = 3, attention.num_heads, -1
    query, key, value = attention.in_proj_weight.unflatten(0, stacked)
    query_bias, _, value_bias = attention.in_proj_bias.view(stacked)  # softmax cancels the key's
    asked = (torch.einsum("nc,hdc->nhd", asker, query) + query_bias) * query.shape[1] ** -0.5
    shares = (torch.einsum("nhd,hdc->nhc", asked, key) @ tokens.transpose(1, 2)).softmax(2)
    attended = torch.einsum("nhc,hdc->nhd", shares @ tokens, value) + value_bias
    return attention.out_proj(attended.flatten(1))


def require_whole_patches(side: int, patch: int) -> None:
    if side % patch:
        raise InputError(f"--clip-size must be a multiple of {patch} for this encoder.")


def _windows(resizing: Tensor, patch: int) -> tuple[Tensor, Tensor]:
    """Along one axis: the pixels that each patch reads, and the resizing matrix for those alone."""
    by_patch = resizing[: len(resizing) // patch * patch].unflatten(0, (-1, patch))
    is_read = by_patch.ne(0).any(1)
    pixels = is_read.argsort(dim=1, descending=True, stable=True)[:, : int(is_read.sum(1).max())]
    return pixels, by_patch.gather(2, pixels[:, None].expand(-1, patch, -1))
