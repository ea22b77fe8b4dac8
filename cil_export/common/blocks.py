"""The layers that backbones are made of."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights


class ConvNorm(nn.Module):
    """A convolution and its BatchNorm. Frozen, it runs as one folded convolution."""

    folded_weight: Tensor | None
    folded_bias: Tensor | None

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)
        nn.init.kaiming_normal_(self.conv.weight, mode="fan_out")
        self.register_buffer("folded_weight", None, persistent=False)
        self.register_buffer("folded_bias", None, persistent=False)
        self.register_load_state_dict_post_hook(_refold)

    def fold(self) -> None:
        norm = self.norm
        assert norm.running_mean is not None and norm.running_var is not None
        weight, bias = fuse_conv_bn_weights(
            self.conv.weight,
            None,
            norm.running_mean,
            norm.running_var,
            norm.eps,
            norm.weight,
            norm.bias,
        )
        self.folded_weight, self.folded_bias = weight.detach(), bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        if self.folded_weight is None:
            return self.norm(self.conv(x))
        return F.conv2d(
            x, self.folded_weight, self.folded_bias, self.conv.stride, self.conv.padding
        )


def _refold(layer: ConvNorm, _incompatible_keys: object) -> None:
    if layer.folded_weight is not None:
        layer.fold()


def freeze(module: nn.Module) -> None:
    """Fix weights and BatchNorm statistics for good, whatever `train()` is called later."""
    module.requires_grad_(False)
    for layer in module.modules():
        if isinstance(layer, ConvNorm):
            layer.fold()


class PaddedShortcut(nn.Module):
    """ResNet-32's shortcut: every other row and column, then as many zero channels again."""

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, x.shape[1]))


class Residual(nn.Module):
    def __init__(self, layers: list[ConvNorm], shortcut: nn.Module, final_relu: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.shortcut = shortcut
        self.final_relu = final_relu

    def forward(self, x: Tensor) -> Tensor:
        out = self.layers[0](x)
        for layer in list(self.layers)[1:]:
            out = layer(out.relu_())
        out += self.shortcut(x)
        return out.relu_() if self.final_relu else out


class NonLocalDenoiser(nn.Module):
    """Feature denoising (Xie et al., 2019): each position takes a mean of similar ones."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query = nn.Conv2d(channels, channels // 2, 1)
        self.key = nn.Conv2d(channels, channels // 2, 1)
        self.mix = ConvNorm(channels, channels, 1)
        nn.init.zeros_(self.mix.norm.weight)

    def forward(self, x: Tensor) -> Tensor:
        query, key = self.query(x).flatten(2), self.key(x).flatten(2)
        weights = torch.softmax((query.transpose(1, 2) * key.shape[1] ** -0.5) @ key, dim=2)
        means = weights @ x.flatten(2).transpose(1, 2)
        return x + self.mix(means.transpose(1, 2).reshape(x.shape))
