"""OpenCLIP's vision transformer, without the arithmetic that its embedding doesn't need."""

import torch
from open_clip.transformer import Attention, ResidualAttentionBlock, VisionTransformer
from torch import Tensor, nn


def is_plain_vit(visual: nn.Module) -> bool:
    return (
        type(visual) is VisionTransformer
        and visual.attn_pool is None
        and visual.pool_type == "tok"
        and visual.conv1.bias is None
        and all(type(block) is ResidualAttentionBlock for block in visual.transformer.resblocks)
    )


class LeanVit:
    """`visual(rows @ images @ columns.T)`, exactly, for a frozen `visual`.

    Resizing and the patch embedding are one linear map. When images are enlarged, a patch
    depends on only a few of their pixels, so that map is far smaller than its two parts.
    """

    def __init__(self, visual: VisionTransformer, rows: Tensor, columns: Tensor) -> None:
        self.visual, self.rows, self.columns = visual, rows, columns
        height, width = visual.patch_size
        (self.ys, of_rows), (self.xs, of_columns) = _windows(rows, height), _windows(columns, width)
        self.fused: Tensor | None = None
        if 2 * self.ys.shape[1] * self.xs.shape[1] <= height * width:
            fused = torch.einsum("dcpq,ypk,xql->yxckld", visual.conv1.weight, of_rows, of_columns)
            self.fused = fused.flatten(0, 1).flatten(1, 3).contiguous()

    def __call__(self, images: Tensor) -> Tensor:
        visual, patches = self.visual, self._patches(images)
        first = visual.class_embedding.to(patches.dtype).expand(len(patches), 1, -1)
        x = visual.ln_pre(torch.cat([first, patches], 1) + visual.positional_embedding)
        *blocks, last = visual.transformer.resblocks
        for block in blocks:
            x = block(x)
        # Only the class token's output is read.
        token, everything = x[:, :1], last.ln_1(x)
        token = token + last.ls_1(_attend_from_first(last.attn, everything))
        token = token + last.ls_2(last.mlp(last.ln_2(token)))
        return visual.ln_post(token[:, 0]) @ visual.proj

    def _patches(self, images: Tensor) -> Tensor:
        """[image, patch, channel]."""
        if self.fused is None:
            resized = self.rows @ images.contiguous() @ self.columns.T
            return self.visual.conv1(resized).flatten(2).transpose(1, 2)
        windows = images[:, :, self.ys][..., self.xs].permute(2, 4, 0, 1, 3, 5)
        return (windows.flatten(0, 1).flatten(2) @ self.fused).transpose(0, 1)


def _attend_from_first(attention: Attention, tokens: Tensor) -> Tensor:
    """With one query, the key and value weights are applied once, not to every token."""
    heads = attention.num_heads
    query, key, value = attention.in_proj_weight.unflatten(0, (3, heads, -1))
    query_bias, _, value_bias = attention.in_proj_bias.view(3, heads, -1)  # softmax cancels one
    asked = (torch.einsum("nc,hdc->nhd", tokens[:, 0], query) + query_bias) * attention.scale
    weights = (torch.einsum("nhd,hdc->nhc", asked, key) @ tokens.transpose(1, 2)).softmax(2)
    found = torch.einsum("nhc,hdc->nhd", weights @ tokens, value) + value_bias
    return attention.out_proj(found.flatten(1))[:, None]


def _windows(resizing: Tensor, patch: int) -> tuple[Tensor, Tensor]:
    """Along one axis: the pixels that each patch reads, and the resizing matrix for those alone."""
    by_patch = resizing[: len(resizing) // patch * patch].unflatten(0, (-1, patch))
    is_read = by_patch.ne(0).any(1)
    pixels = is_read.argsort(dim=1, descending=True, stable=True)[:, : int(is_read.sum(1).max())]
    return pixels, by_patch.gather(2, pixels[:, None].expand(-1, patch, -1))
