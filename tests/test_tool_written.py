"""Files that onnxruntime's optimisers, converter and quantisers write, against their source."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import transformers
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers import float16, optimizer
from PIL import Image
from torch import nn

from cil_export.common.pixels import to_images
from saecli import find_models
from saecli.models.classifier import OnnxClassifier
from saecli.models.graph_search import find_logits
from saecli.models.surrogate_checks import checked_surrogate
from tests.support import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore")
SIDE = 16
COARSE = np.random.RandomState(0).randint(0, 256, (8, 4, 4, 3), np.uint8)
PIXELS = np.array([Image.fromarray(image).resize((SIDE, SIDE)) for image in COARSE])


class Convolutional(nn.Module):
    """It has most of what gets fused, and widths that don't fill a block of channels."""

    def __init__(self):
        super().__init__()
        self.stem, self.branch = nn.Conv2d(3, 16, 3, 1, 1), nn.Conv2d(16, 16, 3, 1, 1)
        self.gate, self.depthwise = nn.Conv2d(16, 16, 1), nn.Conv2d(32, 32, 3, 1, 1, groups=32)
        self.grouped, self.last = nn.Conv2d(32, 32, 1, groups=2), nn.Conv2d(32, 20, 1)
        self.head = nn.Sequential(nn.Linear(20, 32), nn.LeakyReLU(0.2), nn.Linear(32, 6, False))
        for weight in (own for own in self.parameters() if own.ndim > 1):
            nn.init.kaiming_normal_(weight)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x).relu(), 2)
        y = (self.branch(x) + x).relu()
        y = y * self.gate(F.adaptive_avg_pool2d(y, 1)).sigmoid()
        x = F.avg_pool2d(torch.cat([F.leaky_relu(x - 0.3, 0.1), y], 1), 2)
        x = F.relu6(self.grouped(F.silu(self.depthwise(x))))
        x = F.hardswish(self.last(F.interpolate(x, scale_factor=2)))
        return self.head(F.adaptive_avg_pool2d(x, 1).flatten(1))


class Transformer(nn.Module):
    def __init__(self, kind):
        super().__init__()
        own = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        own |= {"num_hidden_layers": 2, "image_size": SIDE, "patch_size": 8}
        own = {"vision_config": own} if kind == "clip" else own | {"initializer_range": 0.2}
        config = transformers.AutoConfig.for_model(kind, num_labels=6, **own)
        self.inner = transformers.AutoModelForImageClassification.from_config(
            config, attn_implementation="eager"
        )

    def forward(self, x):
        return self.inner(x).logits


@pytest.fixture(scope="module", params=["convolutional", "vit", "clip"])
def source(request, tmp_path_factory):
    torch.manual_seed(0)
    kind, path = request.param, tmp_path_factory.mktemp("source") / "m.onnx"
    module = (Convolutional() if kind == "convolutional" else Transformer(kind)).eval()
    how = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "opset_version": 17}
    whole = nn.Sequential(module, nn.Softmax(1)).eval()
    torch.onnx.export(whole, (torch.rand(1, 3, SIDE, SIDE),), path, dynamo=False, **how)
    return module, path


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": (PIXELS.transpose(0, 3, 1, 2) / 255).astype(np.float32)}])

    def get_next(self):
        return next(self.batches, None)


def optimised(level):
    def write(old, new):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        options.optimized_model_filepath = new
        onnxruntime.InferenceSession(old, options, providers=["CPUExecutionProvider"])

    return write


def as_transformer(old, new):
    optimizer.optimize_model(old, "clip", 2, 32).save_model_to_file(new)


def halved(**how):
    return lambda old, new: onnx.save(float16.convert_float_to_float16(onnx.load(old), **how), new)


def static(form, **how):
    how = {"reduce_range": True} | how  # the full range overflows AVX2's 8-bit kernels
    return lambda old, new: quantization.quantize_static(old, new, Calibration(), form, **how)


def dynamic(old, new):
    how = {"weight_type": QuantType.QUInt8, "extra_options": {"DefaultTensorType": 1}}
    quantization.quantize_dynamic(old, new, **how)


def packed(old, new):
    (quantiser := MatMulNBitsQuantizer(onnx.load(old), block_size=16)).process()
    quantiser.model.save_model_to_file(new)


EXTENDED, ALL = optimised("ORT_ENABLE_EXTENDED"), optimised("ORT_ENABLE_ALL")
UNSIGNED = {"activation_type": QuantType.QUInt8}
# The tools in turn, and the least cosine between the gradient and the source's.
TOOLS = {
    "extended": ([EXTENDED], 0.9999),
    "all": ([ALL], 0.9999),
    "transformer": ([as_transformer], 0.9999),
    "float16": ([halved()], 0.98),
    "float16 inside": ([halved(keep_io_types=True)], 0.98),
    "QDQ": ([static(QuantFormat.QDQ, per_channel=True)], 0.8),
    "QDQ of 4 bits": (
        [static(QuantFormat.QDQ, weight_type=QuantType.QInt4, reduce_range=False)],
        0.6,
    ),
    "QDQ of 16 bits": ([static(QuantFormat.QDQ, activation_type=QuantType.QUInt16)], 0.8),
    "QDQ, all": ([static(QuantFormat.QDQ, **UNSIGNED), ALL], 0.8),
    "QOperator": ([static(QuantFormat.QOperator, per_channel=True, **UNSIGNED)], 0.8),
    "dynamic": ([dynamic], 0.8),
    "dynamic, extended": ([dynamic, EXTENDED], 0.8),
    "transformer, dynamic": ([as_transformer, dynamic], 0.8),
    "packed weights": ([packed], 0.8),
}


@pytest.mark.parametrize("name", TOOLS)
def test_it_has_the_gradient_of_its_source(source, name):
    (module, path), (tools, least) = source, TOOLS[name]
    for number, tool in enumerate(tools):
        tool(str(path), path := f"{number}.onnx")
    model = OnnxClassifier(find_models(path)[0])
    surrogate = checked_surrogate(model, PIXELS, len(PIXELS), device=torch.device(DEVICE))
    images = to_images(torch.from_numpy(PIXELS)).requires_grad_()
    answer = surrogate(images.to(DEVICE))
    ours, theirs = (
        torch.autograd.grad(logits[:, 0].sum(), images)[0].flatten()
        for logits in (answer.logits, module(images))
    )
    assert torch.cosine_similarity(ours, theirs, 0) > least
    assert ours.norm() == pytest.approx(theirs.norm().item(), rel=0.3)
    assert answer.features.shape == (len(PIXELS), 32)
    assert find_logits(model.file.outline.graph, model.signature.output)[1] == "Softmax"
