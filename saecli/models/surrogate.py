"""f_1 rebuilt from its ONNX file as a torch module, so that it has gradients."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Literal, NamedTuple

import onnx
import torch
from torch import Tensor

from cil_export.common.devices import has_bfloat16
from cil_export.common.errors import InputError, describe
from cil_export.common.images import Size
from saecli.models import graph_search
from saecli.models.classifier import OnnxClassifier
from saecli.models.contest import MASK_BELOW, MASKED
from saecli.models.graph_cleanup import normalise, simplify
from saecli.models.interpreter import Interpreter, to_torch
from saecli.models.operators.refusal import Unsupported
from saecli.models.preprocessing import LUMA
from saecli.models.squashing import (
    Mixture,
    bounded_then_normalised,
    may_fade,
    unsaturate_inner,
    unsaturate_members,
)


class Unattackable(InputError):
    def __init__(self, model: OnnxClassifier, cause: str) -> None:
        super().__init__(
            f"{model.path} can't be attacked: {cause}. Supply the same model in float32, with "
            "standard operators and its logits as an output. This file can still be evaluated."
        )


@contextmanager
def _refusing(model: OnnxClassifier) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Unsupported as error:
        raise Unattackable(model, f"saecli doesn't rebuild {error}") from error
    except Exception as error:
        raise Unattackable(model, f"torch can't rebuild it ({describe(error)})") from error


# Of its scores. A normalising lends a gradient to a score that is flat, and so may hide that.
Slopes = Literal["plain", "fading", "hidden"]


class Answer(NamedTuple):
    logits: Tensor
    features: Tensor | None
    layers: tuple[Tensor, ...] = ()  # those given to `read_layers`, in their own shapes
    hides_slopes: bool = False


class Surrogate:
    """Takes any number of RGB NCHW images in [0,1]. `batch` is how many its users give it at once.

    The graph is rebuilt for its own batch size, usually one image, and mapped over the rest.
    `size` may differ from the graph's own, if its operators allow that.
    `weights` replace the graph's own of those names, for training them.
    """

    def __init__(
        self,
        model: OnnxClassifier,
        size: Size,
        batch: int,
        weights: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.model, self.size, self.batch, self.weights = model, size, batch, weights or {}
        self.group, self.unsquashes = model.signature.batch or 1, False
        self.device, self.compiles = torch.device("cpu"), False
        self.bears_bfloat16 = False  # so soft gradients may be taken in it
        self._build_and_try()

    def at(self, size: Size) -> "Surrogate":
        """For images of another size. What the checks found holds there too."""
        resized = copy(self)
        resized.size = size
        resized._build_and_try()
        return resized

    def _build_and_try(self) -> None:
        model, size = self.model, self.size
        with _refusing(model):
            self._build()
            answer = self(torch.zeros(1, 3, *size, device=self.device))
        self.hides_slopes = answer.hides_slopes
        # At another size, a Reshape may take the spare positions for more images.
        if answer.logits.shape[1] not in (1, model.width):
            raise Unattackable(model, f"at {size[0]}×{size[1]} it doesn't give one score per class")

    @property
    def slopes(self) -> Slopes:
        return "hidden" if self.hides_slopes else "fading" if self.may_fade else "plain"

    @property
    def gives_logits(self) -> bool:
        """Whatever squashing the graph ends in was taken off."""
        return bool(self.removed or self.unsquashes)

    @property
    def is_faster_in_bfloat16(self) -> bool:
        """A CPU takes twice as long over depthwise convolutions in it."""
        is_slowed = self.device.type == "cpu" and self.network.has_groups
        return has_bfloat16(self.device) and not is_slowed

    @contextmanager
    def in_bfloat16(self, is_wanted: bool = True) -> Iterator[None]:
        """For its convolutions. `torch.autocast` doesn't reach into `vmap`."""
        self.network.in_bfloat16 = is_wanted
        try:
            yield
        finally:
            self.network.in_bfloat16 = False

    def features(self, images: Tensor) -> Tensor:
        features = self(images).features
        assert features is not None
        return features

    def stages(self) -> list[str]:
        """The name of a feature map at each resolution. Without convolutions there are none."""
        with _refusing(self.model):
            return graph_search.find_stages(self._clean_graph(()))

    def read_layers(self, *names: str) -> None:
        """From now on, answers hold the ONNX tensors of those names too."""
        with _refusing(self.model):
            self._build(names)

    def _build(self, layers: Sequence[str] = ()) -> None:
        graph, self.layers = self._clean_graph(layers), layers
        image = self.model.signature.input
        if not (self.removed or self.mixture or self.weights):
            unsaturate_members(graph.graph, image, self.logits_name)
        if (self.removed or not self.model.head.squashed_by) and not (self.mixture or self.weights):
            unsaturate_inner(graph.graph, image, self.logits_name)
        logits = [*self.mixture] or [self.logits_name]
        self.bounded = [] if self.weights else bounded_then_normalised(graph.graph, logits)
        self.may_fade = may_fade(graph.graph, logits)
        graph.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, self.bounded))
        self.network, file = Interpreter(graph), self.model.file
        for tensor in file.left_outside():
            self.network.constants[tensor.name] = to_torch(file.loaded(tensor))
        self.move_to(self.device, self.compiles)

    def _clean_graph(self, layers: Sequence[str]) -> onnx.ModelProto:
        model, image = self.model, self.model.signature.input
        if model.gives_labels:
            raise Unattackable(model, "it gives only a label, which has no gradient")
        proto = normalise(model.file.with_weights())
        logits, self.removed = graph_search.find_logits(proto.graph, model.signature.output)
        # Training needs the logits' scale too.
        inner = model.inner_logits(by_rank=False) if self.weights else model.behind_squashing
        is_deeper = inner.keys() <= graph_search.from_image(proto.graph, image) - {logits}
        self.mixture = inner if is_deeper else {}
        breakers = graph_search.gradient_breakers(proto.graph, image, logits)
        if breakers:
            raise Unattackable(model, f"no useful gradient passes {', '.join(sorted(breakers))}")
        features = model.io.features or (model.metadata and model.metadata.features) or None
        unknown = {features, *layers} - {None, *graph_search.from_image(proto.graph, image)}
        if unknown:
            remedy = " Correct --features." if features in unknown else ""
            raise InputError(f"{model.path} has no tensor {unknown.pop()!r}.{remedy}")
        self.features_name = features or graph_search.find_features(proto.graph, image, logits)
        self.logits_name = logits
        names = list(
            dict.fromkeys(filter(None, [logits, *self.mixture, self.features_name, *layers]))
        )
        shape = model.signature.shape(self.group, self.size)
        outside = [tensor.name for tensor in model.file.left_outside()]
        return simplify(proto, image, shape, names, [*self.weights, *outside])

    def move_to(self, device: torch.device, compiles: bool = False) -> None:
        self.device, self.compiles = device, compiles
        self.network.move_to(device)
        self.weights = {name: own.to(device) for name, own in self.weights.items()}
        preprocessing, channels = self.model.preprocessing, self.model.signature.channels
        self.mean, self.std, self.luma = (
            torch.tensor(values, dtype=torch.float32, device=device).view(1, -1, 1, 1)
            for values in (preprocessing.mean[:channels], preprocessing.std[:channels], LUMA)
        )
        self.run: Callable[[Tensor], Sequence[Tensor]] = torch.vmap(self._run_group)
        if compiles:
            self.run = torch.compile(self.run)

    def _run_group(self, inputs: Tensor) -> Sequence[Tensor]:
        return self.network({self.model.signature.input: inputs, **self.weights})

    def _inputs(self, images: Tensor) -> Tensor:
        signature, preprocessing = self.model.signature, self.model.preprocessing
        if signature.channels == 1:
            images = (images * self.luma).sum(1, keepdim=True)
        inputs = (images * preprocessing.scale - self.mean) / self.std
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        if preprocessing.bgr:
            inputs = inputs.flip(1)
        return inputs.permute(0, 2, 3, 1) if signature.layout == "nhwc" else inputs

    def __call__(self, images: Tensor) -> Answer:
        padded, spare = images, -len(images) % self.group
        if spare:
            padded = torch.cat([images, images[:1].detach().expand(spare, -1, -1, -1)])
        inputs = self._inputs(padded)
        if inputs.requires_grad:  # one pixel's NaN, as from a root of 0, mustn't spoil a whole δ
            inputs.register_hook(_finite)
        outputs = self.run(inputs.unflatten(0, (-1, self.group)))
        by_name = dict(zip(self.network.outputs, outputs, strict=True))

        def each(name: str) -> Tensor:
            output = by_name[name].float()
            shape = output.shape[2:] if output.ndim > 2 and output.shape[1] == self.group else (-1,)
            return output.reshape(len(padded), *shape)[: len(images)]

        features = each(self.features_name).flatten(1) if self.features_name else None
        logits = each(self.logits_name).flatten(1)
        logits = logits if self.removed else self.model.dequantised(logits)
        if self.unsquashes and self.mixture:
            logits = mixed([*map(each, self.mixture)], self.mixture)
        elif self.unsquashes:
            logits = logits.clamp(min=1e-30).log()
        bounded = [each(name).flatten(1) for name in self.bounded]
        bounded = [scores for scores in bounded if scores.shape[1] > 1]  # unlike a norm
        is_ranked = self.model.head.reads_only_differences
        can_anchor = is_ranked and all(scores.shape == logits.shape for scores in bounded)
        if bounded and can_anchor:
            logits = _anchored(logits, torch.stack(bounded).mean(0))
        hides_slopes = bool(bounded) and not can_anchor
        return Answer(logits, features, (*map(each, self.layers),), hides_slopes)


def mixed(members: Sequence[Tensor], mixture: Mixture) -> Tensor:
    """The logits of a weighted sum of softmaxes. Neither they nor their gradients saturate."""
    if len(members) == 1:
        return members[0].flatten(1)
    logarithms = [
        member.flatten(1).clamp(min=MASKED).log_softmax(1) + math.log(weight)
        for member, weight in zip(members, mixture.values(), strict=True)
    ]
    logits = torch.stack(logarithms).logsumexp(0)
    # A class that is certain has a logarithm of 0, with no gradient, but its lead has one.
    return logits - logits.topk(2).values[:, 1:] / 2


def _anchored(logits: Tensor, raw: Tensor) -> Tensor:
    """All shifted alike, so that the lowest has the gradient of its `raw` score.

    Normalising hides a rise of all scores, which may end in a tie. It also lends a gradient to a
    class that a clip holds flat, which would then seem to have resisted.
    """
    lowest = raw.where(raw > MASK_BELOW, torch.inf).argmin(1, keepdim=True)
    shift = raw.gather(1, lowest) - logits.gather(1, lowest)
    return logits + (shift - shift.detach())


def _finite(gradient: Tensor) -> Tensor:
    return gradient.nan_to_num(0, 0, 0)
