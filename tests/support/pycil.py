"""Networks with PyCIL's layer names, written without any of saecli's, to compare against."""

import torch
import torch.nn.functional as F
import torchvision
from torch import nn


class Block(nn.Module):
    def __init__(self, inputs, outputs, cosine, last):
        super().__init__()
        self.stride, self.last = outputs // inputs, last
        self.conv_a = nn.Conv2d(inputs, outputs, 3, self.stride, 1, bias=False)
        self.bn_a = nn.BatchNorm2d(outputs)
        self.conv_b = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn_b = nn.BatchNorm2d(outputs)
        self.downsample = None
        if cosine and self.stride == 2:
            self.downsample = nn.Sequential()
            self.downsample.add_module("conv", nn.Conv2d(inputs, outputs, 1, 2, bias=False))
            self.downsample.add_module("bn", nn.BatchNorm2d(outputs))

    def forward(self, x):
        out = self.bn_b(self.conv_b(F.relu(self.bn_a(self.conv_a(x)), inplace=True)))
        if self.downsample:
            x = self.downsample(x)
        elif self.stride == 2:
            x = F.avg_pool2d(x, 1, 2)
            x = torch.cat([x, x * 0], 1)
        return x + out if self.last else F.relu(x + out, inplace=True)


def stage(inputs, outputs, cosine=False):
    widths = [inputs, *[outputs] * 4]
    ends = [False] * 4 + [cosine and outputs == 64]
    return nn.Sequential(*(Block(w, outputs, cosine, e) for w, e in zip(widths, ends, strict=True)))


class Trunk(nn.Module):
    def __init__(self, cosine=False):
        super().__init__()
        self.conv_1_3x3 = nn.Conv2d(3, 16, 3, 1, 1, bias=False)
        self.bn_1 = nn.BatchNorm2d(16)
        self.stage_1, self.stage_2 = stage(16, 16, cosine), stage(16, 32, cosine)

    def forward(self, x):
        return self.stage_2(self.stage_1(F.relu(self.bn_1(self.conv_1_3x3(x)), inplace=True)))


class ResNet32(Trunk):
    def __init__(self, cosine=False):
        super().__init__(cosine)
        self.stage_3 = stage(32, 64, cosine)
        if not cosine:
            self.fc = nn.Linear(64, 10)

    def forward(self, x):
        return F.avg_pool2d(self.stage_3(super().forward(x)), 8).flatten(1)


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.final_stage = stage(32, 64)

    def forward(self, x):
        return F.avg_pool2d(self.final_stage(x), 8).flatten(1)


def large_resnet(name, stem):
    """`stem` is "old", or the kernel size of the newer, sequential one."""
    net = torchvision.models.get_model(name)
    net.fc = nn.Identity()
    if stem != "old":
        conv = nn.Conv2d(3, 64, stem, 2 if stem == 7 else 1, stem // 2, bias=False)
        net.conv1, net.bn1 = nn.Sequential(conv, net.bn1), nn.Identity()
    return net


def _holder(**tensors):
    return nn.ParameterDict({name: nn.Parameter(value) for name, value in tensors.items()})


class Net(nn.Module):
    """`method`'s network after tasks of these `sizes`. It takes normalised images."""

    def __init__(self, method, sizes, backbone=None, width=64):
        super().__init__()
        self.method, self.sizes, classes = method, sizes, sum(sizes)
        count = {"der": len(sizes), "memo": len(sizes), "foster": min(2, len(sizes))}.get(method, 1)
        if method == "memo":
            self.TaskAgnosticExtractor = Trunk()
            self.AdaptiveExtractors = nn.ModuleList(Branch() for _ in sizes)
        elif method in ("der", "foster"):
            self.convnets = nn.ModuleList(ResNet32() for _ in range(count))
        else:
            self.convnet = backbone or ResNet32(cosine=method == "podnet")
        self.fc = nn.Linear(width * count, classes)
        if method in ("der", "memo"):
            self.aux_fc = nn.Linear(width, sizes[-1] + 1)
        if method == "foster":
            self.fe_fc, self.oldfc = nn.Linear(width, classes), nn.Linear(width, sizes[0])
        if method == "bic":
            pairs = (_holder(alpha=torch.rand(1) + 0.5, beta=torch.randn(1)) for _ in sizes)
            self.bias_layers = nn.ModuleList(pairs)
        if method == "podnet":
            self.fc = _holder(sigma=torch.tensor([7.0]))
            if len(sizes) == 1:
                self.fc["weight"] = torch.randn(10 * classes, width)
            else:
                self.fc.add_module("fc1", _holder(weight=torch.randn(10 * sum(sizes[:-1]), width)))
                self.fc.add_module("fc2", _holder(weight=torch.randn(10 * sizes[-1], width)))

    def forward(self, x):
        if self.method == "memo":
            shared = self.TaskAgnosticExtractor(x)
            return self.fc(torch.cat([branch(shared) for branch in self.AdaptiveExtractors], 1))
        if self.method in ("der", "foster"):
            return self.fc(torch.cat([convnet(x) for convnet in self.convnets], 1))
        if self.method == "podnet":
            rows = torch.cat([p for name, p in self.fc.named_parameters() if name != "sigma"])
            cosines = F.cosine_similarity(self.convnet(x)[:, None], rows, dim=2).view(
                len(x), -1, 10
            )
            return self.fc["sigma"] * (cosines.softmax(2) * cosines).sum(2)
        logits = self.fc(self.convnet(x))
        if self.method == "bic":
            parts = zip(self.bias_layers, logits.split(self.sizes, 1), strict=True)
            return torch.cat([pair["alpha"] * z + pair["beta"] for pair, z in parts], 1)
        return logits


def as_if_trained(net):
    """Gives every BatchNorm values of its own, so that a swapped layer changes the answers."""
    for norm in (layer for layer in net.modules() if isinstance(layer, nn.BatchNorm2d)):
        for tensor in (norm.weight, norm.running_var):
            nn.init.uniform_(tensor, 0.7, 1.3)
        for tensor in (norm.bias, norm.running_mean):
            nn.init.normal_(tensor, 0, 0.1)
    return net.eval().requires_grad_(False)
