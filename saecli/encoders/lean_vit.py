"""Two exact savings in a frozen vision transformer."""

import torch
from torch import Tensor, nn

from cil_export.common.errors import InputError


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


def attend_once(asker: Tensor, tokens: Tensor, weight: Tensor, bias: Tensor, heads: int) -> Tensor:
    """With one query an image, the key and value weights are applied once, not to every token.

    `weight` and `bias` stack those of the query, the key and the value.
    """
    query, key, value = weight.unflatten(0, (3, heads, -1))
    query_bias, _, value_bias = bias.view(3, heads, -1)  # softmax cancels the key's
    asked = (torch.einsum("nc,hdc->nhd", asker, query) + query_bias) * query.shape[1] ** -0.5
    shares = (torch.einsum("nhd,hdc->nhc", asked, key) @ tokens.transpose(1, 2)).softmax(2)
    return (torch.einsum("nhc,hdc->nhd", shares @ tokens, value) + value_bias).flatten(1)


def require_whole_patches(side: int, patch: int) -> None:
    if side % patch:
        raise InputError(f"--clip-size must be a multiple of {patch} for this encoder.")


def _windows(resizing: Tensor, patch: int) -> tuple[Tensor, Tensor]:
    """Along one axis: the pixels that each patch reads, and the resizing matrix for those alone."""
    by_patch = resizing[: len(resizing) // patch * patch].unflatten(0, (-1, patch))
    is_read = by_patch.ne(0).any(1)
    pixels = is_read.argsort(dim=1, descending=True, stable=True)[:, : int(is_read.sum(1).max())]
    return pixels, by_patch.gather(2, pixels[:, None].expand(-1, patch, -1))
