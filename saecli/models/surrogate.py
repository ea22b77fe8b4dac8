"""f_1 rebuilt from its ONNX file as a torch module, so that it has gradients."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import onnx
import torch
from onnx2pytorch import ConvertModel
from onnx2pytorch.convert.operations import get_buffer_name
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

from cil_export.common.errors import InputError, describe
from cil_export.common.images import Size
from saecli.models import graph_cleanup, operators
from saecli.models.classifier import OnnxClassifier
from saecli.models.preprocessing import LUMA


class Unattackable(InputError):
    def __init__(self, model: OnnxClassifier, cause: str) -> None:
        super().__init__(
            f"{model.path} can't be attacked: {cause}. Supply the same model in float32, with "
            "standard operators and its logits as an output. This file can still be evaluated."
        )


class Answer(NamedTuple):
    logits: Tensor
    features: Tensor | None
    middle: Tensor | None = None  # only from a surrogate that was asked for it


class Surrogate(nn.Module):
    """Takes RGB NCHW images in [0,1], any number of them, and runs them `batch` at a time."""

    mean: Tensor
    std: Tensor
    luma: Tensor
    run_network: Callable[[Tensor], Any]

    def __init__(self, model: OnnxClassifier, size: Size, batch: int, middle: bool = False) -> None:
        super().__init__()
        self.signature, self.preprocessing = model.signature, model.preprocessing
        self.batch = model.signature.batch or batch
        self.size, self.takes_logarithm = size, False
        channels = model.signature.channels
        for name, values in (
            ("mean", self.preprocessing.mean[:channels]),
            ("std", self.preprocessing.std[:channels]),
            ("luma", LUMA),
        ):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32).view(1, -1, 1, 1))
        try:
            graph = self._clean_graph(model, size)
            if middle:
                self._give_middle(graph)
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                self.network = ConvertModel(graph).eval().requires_grad_(False)
            self._keep_shapes_on_host(graph.graph)
            self._record()
            self(torch.zeros(1, 3, *size))
        except InputError:
            raise
        except Exception as error:
            raise Unattackable(model, f"torch can't rebuild it ({describe(error)})") from error

    def _clean_graph(self, model: OnnxClassifier, size: Size) -> onnx.ModelProto:
        if model.gives_labels:
            raise Unattackable(model, "it gives only a label, which has no gradient")
        proto, image = (
            graph_cleanup.flatten_functions(model.file.with_weights()),
            model.signature.input,
        )
        logits, self.removed = graph_cleanup.find_logits(proto.graph, model.signature.output)
        nodes = graph_cleanup.needed_for(proto.graph, [logits])
        if breakers := operators.gradient_breakers(proto.graph, nodes, image):
            raise Unattackable(model, f"no useful gradient passes {', '.join(sorted(breakers))}")

        features = model.spec.feeding.features or (model.metadata and model.metadata.features)
        if features and features not in graph_cleanup.from_image(proto.graph, image):
            raise InputError(f"{model.path} has no tensor {features!r}. Correct --features.")
        self.features_name = features or graph_cleanup.find_features(proto.graph, image, logits)
        self.outputs = {"logits": logits, "features": self.features_name}
        shape = model.signature.shape(self.batch, size)
        clean = graph_cleanup.simplify(proto, image, shape, self._output_names())
        if unknown := operators.unsupported(clean.graph):
            raise Unattackable(model, f"saecli doesn't rebuild {', '.join(sorted(unknown))}")
        return clean

    def _give_middle(self, model: onnx.ModelProto) -> None:
        """A model without convolutions has only its features to give."""
        name = graph_cleanup.find_middle(model) or self.features_name
        if name and name not in self._output_names():
            model.graph.output.append(onnx.helper.make_empty_tensor_value_info(name))
        self.outputs["middle"] = name

    def _output_names(self) -> list[str]:
        return list(dict.fromkeys(filter(None, self.outputs.values())))

    def _keep_shapes_on_host(self, graph: onnx.GraphProto) -> None:
        """Operators read sizes and bounds as Python numbers, which on a GPU would stall it."""
        constants = {tensor.name: tensor for tensor in graph.initializer}
        read_as_numbers = set()
        for node in graph.node:
            if node.op_type in ("Pad", "Resize", "Upsample"):
                read_as_numbers |= {get_buffer_name(name) for name in node.input[1:]}
            if node.op_type == "Slice" and len(node.input) > 1:
                bounds = [constants.get(name) for name in node.input[1:]]
                lists: list[Any] = [b and onnx.numpy_helper.to_array(b).tolist() for b in bounds]
                if lists[0] and lists[1] and min((*lists, None, None)[3] or [1]) > 0:
                    setattr(self.network, self.network.mapping[node.output[0]], _Slice(*lists))
        for name, value in list(self.network.named_buffers(recurse=False)):
            if name in read_as_numbers or value.dtype in (torch.int64, torch.int32):
                delattr(self.network, name)
                setattr(self.network, name, value)  # no longer a buffer, so `to` leaves it

    def move_to(self, device: torch.device, compiles: bool = False) -> None:
        """In place of `to`, which would leave the record behind."""
        if device != self.mean.device:
            self.to(device)._record()
        if compiles:
            self.run_network = torch.compile(self.run_network)

    def _record(self) -> None:
        """Trace the operators once, which spares the converter's bookkeeping at every step."""
        sample = self._inputs(torch.zeros(self.batch, 3, *self.size, device=self.mean.device))
        # The only values that operators read are sizes and bounds, which are constant.
        recorded = make_fx(self.network, _error_on_data_dependent_ops=False)(sample)
        _work_in_place(recorded)
        self.run_network = recorded.forward

    def _inputs(self, images: Tensor) -> Tensor:
        if self.signature.channels == 1:
            images = (images * self.luma).sum(1, keepdim=True)
        inputs = (images * self.preprocessing.scale - self.mean) / self.std
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        if self.preprocessing.bgr:
            inputs = inputs.flip(1)
        if self.signature.layout == "nhwc":
            inputs = inputs.permute(0, 2, 3, 1)
        return inputs

    def forward(self, images: Tensor) -> Answer:
        padded = images
        if spare := -len(images) % self.batch:
            padded = torch.cat([images, images[:1].detach().expand(spare, -1, -1, -1)])
        inputs = self._inputs(padded)  # last, since the record holds for one memory layout
        parts = [self._run(part) for part in inputs.split(self.batch)]
        joined = (torch.cat(rows)[: len(images)] for rows in zip(*parts, strict=True))
        by_name = dict(zip(self._output_names(), joined, strict=True))
        answer = Answer(*(by_name[name] if name else None for name in self.outputs.values()))  # type: ignore[arg-type]
        if self.takes_logarithm:
            return answer._replace(logits=answer.logits.clamp(min=1e-30).log())
        return answer

    def _run(self, inputs: Tensor) -> list[Tensor]:
        outputs = self.run_network(inputs)
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        return [output.float().reshape(self.batch, -1) for output in outputs]


def _work_in_place(recorded: fx.GraphModule) -> None:
    """Nothing needs a convolution's or a sum's output again, so a lone ReLU may overwrite it."""
    aten = torch.ops.aten
    for node in recorded.graph.find_nodes(op="call_function", target=aten.relu.default):
        (source,) = node.all_input_nodes
        if source.target in (aten.convolution.default, aten.add.Tensor) and len(source.users) == 1:
            node.target = aten.relu_.default
    recorded.recompile()


class _Slice(nn.Module):
    """onnx2pytorch's own copies its bounds to the device and back."""

    def __init__(
        self,
        starts: list[int],
        ends: list[int],
        axes: list[int] | None = None,
        steps: list[int] | None = None,
    ) -> None:
        super().__init__()
        self.cuts = list(
            zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True)
        )

    def forward(self, data: Tensor, *_bounds: Tensor) -> Tensor:
        selection = [slice(None)] * data.ndim
        for axis, *bounds in self.cuts:
            selection[axis] = slice(*bounds)
        return data[tuple(selection)]
