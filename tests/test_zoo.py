"""Small, randomly initialised architectures, through both of torch's exporters.

ZOO=all adds more families, which take several minutes.
"""

import os

import pytest
import timm
import torch
import transformers

from cil_export.common.devices import without_tf32
from saecli import find_models
from saecli.models.classifier import OnnxClassifier
from saecli.models.surrogate import Surrogate
from tests.support import DEVICE

SIDE = 64
TINY = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
PATCHED = TINY | {"image_size": SIDE, "patch_size": 16}
VIT = {"img_size": SIDE, "depth": 1}
USUAL = {
    "timm:test_convnext": {},
    "timm:test_efficientnet_gn": {},
    "timm:eva02_tiny_patch14_224": VIT | {"img_size": 56},
    "bit": {"embedding_size": 32, "hidden_sizes": [128], "depths": [1]},
    "vit": PATCHED,
    "dinov2": PATCHED | {"image_size": 96},
    "timm:swin_tiny_patch4_window7_224": {
        "img_size": SIDE,
        "embed_dim": 8,
        "depths": [2],
        "num_heads": [2],
    },
}
MORE = {
    **{
        f"timm:test_{name}": {}
        for name in ("resnet", "byobnet", "nfnet", "efficientnet_evos", "mambaout")
    },
    **{
        f"timm:{name}": {}
        for name in ("tf_mobilenetv3_small_minimal_100", "regnety_002", "ghostnet_050")
    },
    "timm:deit_tiny_distilled_patch16_224": VIT,
    "timm:xcit_nano_12_p16_224": VIT,
    "timm:cait_xxs24_224": VIT,
    "timm:mixer_s32_224": {"img_size": SIDE},
    "timm:mobilevit_xxs": {},
    "timm:poolformer_s12": {},
    "timm:maxvit_pico_rw_256": {"img_size": SIDE},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "convnextv2": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
    "mobilenet_v2": {"depth_multiplier": 0.25, "initializer_range": 0.2},
    "beit": PATCHED | {"use_relative_position_bias": True},
    "swinv2": {
        "image_size": SIDE,
        "embed_dim": 8,
        "depths": [2],
        "num_heads": [2],
        "window_size": 4,
    },
    "segformer": {"depths": [1, 1, 1, 1]},
}
ZOO = USUAL | (MORE if os.environ.get("ZOO") == "all" else {})


class Logits(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        if name.startswith("timm:"):
            self.inner = timm.create_model(name[5:], num_classes=5, **ZOO[name])
        else:
            config = transformers.AutoConfig.for_model(name, num_labels=5, **ZOO[name])
            self.inner = transformers.AutoModelForImageClassification.from_config(config)

    def forward(self, images):
        found = self.inner(images)
        return getattr(found, "logits", found)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exporter", ["legacy", "dynamo"])
@pytest.mark.parametrize("name", ZOO)
def test_the_rebuilt_model_has_the_modules_logits_and_gradients(name, exporter):
    if exporter == "dynamo" and name in ("beit", "timm:maxvit_pico_rw_256"):
        pytest.skip("torch's own exporter fails on it")
    torch.manual_seed(0)
    module, side = Logits(name).eval(), ZOO[name].get("img_size", SIDE)
    for weight in module.parameters():
        if not weight.any():  # a head or a branch that starts at zero would hide a fault
            torch.nn.init.normal_(weight, std=0.05)
    images = torch.rand(3, 3, side, side, requires_grad=True)
    # Opset 23 has Attention, and the default one spells it out with IsNaN.
    how = {"opset_version": 23 if name.startswith("timm") else None}
    if exporter == "legacy":
        how = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(module, (images[:1].detach(),), "m.onnx", verbose=False, **how)
    surrogate = Surrogate(OnnxClassifier(find_models("m.onnx")[0]), (side, side), 3)
    surrogate.move_to(torch.device(DEVICE))
    with without_tf32():
        ours = surrogate(images.to(DEVICE)).logits.cpu()
    theirs, direction = module(images), torch.randn(3, 5)
    assert (ours - theirs).abs().max() < 1e-3 * theirs.abs().max()
    ours, theirs = (torch.autograd.grad(own, images, direction)[0] for own in (ours, theirs))
    assert (ours - theirs).norm() < 0.02 * theirs.norm()
