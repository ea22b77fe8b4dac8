"""An ONNX file run as an image classifier."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from PIL import Image

from cil_export.common.errors import InputError, describe
from cil_export.common.images import Geometry, Size
from saecli.common.names import find_class, match_classes
from saecli.models.graph_search import (
    UNBOUNDED,
    dimensions,
    find_logits,
    inline_functions,
    operators_after_last_layer,
    training_operators,
)
from saecli.models.heads import Head
from saecli.models.onnx_file import OnnxFile
from saecli.models.owner_config import names_in_graph, published_io
from saecli.models.preprocessing import Preprocessing
from saecli.models.runtime import CPU, open_session
from saecli.models.signature import read_signature
from saecli.models.spec import AsFed, ModelIO, ModelSpec
from saecli.models.squashing import Mixture, find_mixture, find_quantisation

_CPU_BATCH_PIXELS = 2**16
_CUDA_BATCH_PIXELS = 2**22


_EXPORT_AGAIN = "Its figures wouldn't be those of any deployment. Export it after model.eval()."
# An audit opens each model many times.
_probed: dict[object, "_Probe"] = {}


class _Probe(NamedTuple):
    gives_labels: bool
    width: int | None
    one_by_one: bool
    ending: str | None  # the softmax or sigmoid that the graph ends in
    squashed_by: str | None  # as its outputs show, where the graph ends in no such operator
    is_rescaled: bool  # its scores are neither logits nor probabilities
    is_bounded: bool  # they may have a ceiling or a floor, as after int8, a sigmoid or a clip


class OnnxClassifier:
    def __init__(self, spec: ModelSpec, provider: str = CPU, size: Size = (224, 224)) -> None:
        """`size` is what it is tried on if its graph leaves the size open."""
        self.spec, self.path, self.provider = spec, spec.path, provider
        self.file = OnnxFile.read(spec.path)
        self.metadata = self.file.metadata
        # Our own models carry their preprocessing inside.
        self.published = None if self.metadata else published_io(self.file, spec.io)
        owners = self.published.io if self.published else ModelIO()
        self.signature = read_signature(self.file, spec.io, owners.sides)
        self.io = spec.io.over(owners)
        if owners.size:  # the graph's own wins
            self.io = ModelIO(size=self.signature.size).over(self.io)
        self.preprocessing = Preprocessing.declared(self.io, self.signature)
        self.preprocessing.require_fit(self.signature, self.path)

        self.size, self.one_by_one = self.signature.size or size, False
        self._sessions: dict[tuple[str, ...], onnxruntime.InferenceSession] = {}
        self.quantisation = find_quantisation(self.file.outline, self.signature.output)
        key = self.file.sha256, self.signature, self.preprocessing, provider, size
        if key not in _probed:
            _probed[key] = self._probe()
        probe = _probed[key]
        self.gives_labels, self.one_by_one = probe.gives_labels, probe.one_by_one
        if self.gives_labels and (self.io.threshold or self.io.problem_type == "multi-label"):
            raise InputError(f"{self.path} gives a label and no scores, so it takes no threshold.")
        self.head = Head.of(self.file, self.io, probe.width or 2, probe.ending or probe.squashed_by)
        if (probe.ending, probe.squashed_by) == (None, "Softmax") and not self.behind_squashing:
            self.head = replace(self.head, gives_some_shares=True)
        if probe.is_rescaled and self.head.threshold:
            raise InputError(
                f"{self.path}'s scores are neither logits nor probabilities, so no threshold can "
                "be applied to them. Choose another with --output, or export it that way."
            )
        self.width = 2 if self.head.problem_type == "binary" else probe.width
        # An attack could win by making scores equal, since the first of them is the answer.
        self.may_tie = probe.is_bounded and self.head.problem_type == "single-label"

    def _session(self, names: Sequence[str]) -> onnxruntime.InferenceSession:
        """One that gives these tensors, even if they aren't the graph's outputs."""
        inner = tuple(sorted(set(names) - {value.name for value in self.file.outline.graph.output}))
        if inner not in self._sessions:
            graph = None
            if inner or self.file.wrapping:
                proto = inline_functions(self.file.with_weights())
                proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inner))
                graph = proto.SerializeToString()
            self._sessions[inner] = open_session(self.path, self.provider, graph)
        return self._sessions[inner]

    def test_cards(self) -> np.ndarray:
        """Three images of noise, of which the last is dark."""
        cards = np.random.RandomState(0).randint(0, 256, (3, *self.size, 3), np.uint8)
        cards[2] //= 4
        return cards

    def _probe(self) -> _Probe:
        training = training_operators(
            self.file.outline, self.signature.input, self.signature.output
        )
        if training:
            raise InputError(
                f"{self.path} has {min(training)} in training mode, so it can answer one image "
                f"differently each time. {_EXPORT_AGAIN}"
            )
        cards = self.test_cards()
        alone = self.outputs(cards[:1])
        gives_labels = alone.dtype.kind in "iu" and alone.dtype.itemsize >= 4
        if alone.dtype.kind not in "iuf" or (gives_labels and alone.shape[1] > 1):
            raise InputError(
                f"{self.path}'s output {self.signature.output!r} is {alone.shape[1]} × "
                f"{alone.dtype} per image. It must be one score per class, or one for two classes, "
                "or one class index. Choose another with --output, or export it that way."
            )
        if not agree(alone, self.outputs(cards[:1])):
            raise InputError(
                f"{self.path} answers one image differently each time. {_EXPORT_AGAIN}"
            )
        # Dynamic quantisation scales by the whole batch, which a probe of labels wouldn't show.
        depends = any(name.startswith("DynamicQuantize") for name in self.file.operators())
        if self.signature.batch != 1 and not depends:
            try:
                first, second = (self.outputs(cards[[0, n]], None, 2)[:1] for n in (1, 2))
                depends = not agree(first, second)
            except InputError:  # the graph fixes its batch without declaring that
                depends = True
        if depends and (self.signature.batch or 1) > 1:
            raise InputError(
                f"{self.path}'s answers depend on the rest of the batch. {_EXPORT_AGAIN}"
            )
        width = self._argmax_width() if gives_labels else alone.shape[1]
        gives_shares = alone.size > 1 and alone.min() >= 0 and abs(alone.sum() - 1) < 1e-3
        squashed_by = "Softmax" if gives_shares else None
        is_rescaled = alone.dtype.kind in "iu"
        # Sigmoids may be joined by a Concat or written out by hand, and a softmax may be sliced.
        graph = inline_functions(copy(self.file.outline)).graph
        tail = operators_after_last_layer(graph, self.signature.output)
        squashing = tail & {"Sigmoid", "Softmax"}
        if not gives_labels and (squashing or tail & {"HardSigmoid", "Exp", "Tanh"}):
            scores = self.outputs(np.concatenate([cards, 0 * cards[:1], 255 | cards[:1]]))
            is_softmax = gives_shares and np.allclose(scores.sum(1), 1, atol=1e-3)
            if not is_softmax and 0 <= scores.min() <= scores.max() <= 1:
                is_sliced = squashing == {"Softmax"} and alone.size > 1
                squashed_by = "Softmax" if is_sliced else "Sigmoid"
            is_rescaled |= bool(squashing and scores.min() >= 0 and scores.max() > 1.01)
        ending = find_logits(graph, self.signature.output)[1]
        is_bounded = not gives_labels and not tail <= UNBOUNDED
        return _Probe(gives_labels, width, depends, ending, squashed_by, is_rescaled, is_bounded)

    def sources(self) -> list[str]:
        """What was read without being asked for, and from where."""
        lines = []
        if self.spec.labels_from:
            lines.append(f"its class names from {self.spec.labels_from}")
        elif not (self.spec.labels or self.metadata) and self._own_names:
            lines.append("its class names from its ONNX graph")
        if self.published:
            flags = f"{self.preprocessing.flags()} {self.io.geometry.flags()}".strip()
            changed = " and the flags given" if self.spec.io != ModelIO() else ""
            lines.append(f"its preprocessing from {self.published.source}{changed}: {flags}")
        return [f"{self.path.name} takes {text}." for text in lines]

    @cached_property
    def _own_names(self) -> tuple[str, ...] | None:
        if self.metadata:
            return self.metadata.class_names + self.metadata.future_names
        return names_in_graph(self.file)

    @property
    def as_fed(self) -> AsFed:
        flags = self.preprocessing.flags(), self.io.geometry.flags()
        return AsFed(self.file.sha256, *flags, self.signature.size, self.signature.output)

    def names(self) -> tuple[str, ...]:
        """The classes of its outputs, followed by any that only later models have."""
        return self._names

    @cached_property
    def _names(self) -> tuple[str, ...]:
        given = self.spec.labels
        if given and self.metadata:
            for position, match in enumerate(match_classes(self.metadata.class_names, given)):
                if match not in (position, -1):
                    raise InputError(
                        f"{self.path} says that {given[match]!r} is output {position}, but the "
                        f"labels put it at {match}. Leave --labels out."
                    )
        names = given or self._own_names
        if not names:
            raise InputError(
                f"{self.path} doesn't name its classes. List them with --labels FILE, "
                "in the order of its outputs."
            )
        if self.head.problem_type == "binary" and len(names) != 2:
            raise InputError(
                f"{self.path} gives one score per image, so it needs two class names, not "
                f"{len(names)}: first the class of low scores, then that of high ones."
            )
        if len(names) < (self.width or 0):
            raise InputError(
                f"{self.path} has {self.width} outputs, but the labels name only {len(names)} "
                f"classes, ending with {names[-1]!r}. Name every output."
            )
        return names

    def classes(self) -> tuple[str, ...]:
        return self.names()[: self.width]

    def learned(self) -> np.ndarray:
        """The outputs that it has been trained on."""
        classes, declared = self.classes(), self.spec.learned
        if isinstance(declared, tuple):
            where = f"{self.path}'s outputs"
            return np.unique([find_class(name, classes, where) for name in declared])
        if (declared or 0) > len(classes):
            raise InputError(f"{self.path} has {len(classes)} outputs, not {declared} to learn.")
        return np.arange(declared or len(classes))

    def outputs(
        self,
        pixels: np.ndarray,
        preprocessing: Preprocessing | None = None,
        batch_size: int | None = None,
    ) -> np.ndarray:
        """The chosen output for uint8 NHWC images, one row each."""
        rows, name = [], self.signature.output
        for part in self._batches(pixels, batch_size):
            batch = self.prepare(part, preprocessing)
            output, full = np.asarray(self.run(batch, [name])[0]), len(batch)
            per_image = output.shape if full == 1 else output.shape[1:]
            if sum(n > 1 for n in per_image) > 1 or (full > 1 and output.shape[:1] != (full,)):
                raise InputError(
                    f"{self.path} gives shape {output.shape} for {full} images, which is not one "
                    "score per class. Choose another output with --output."
                )
            rows.append(output.reshape(full, -1)[: len(part)])
        return self.dequantised(np.concatenate(rows))

    def dequantised(self, scores: Any) -> Any:
        """What its output's whole numbers stand for, as an array or a tensor."""
        if self.quantisation is None:
            return scores
        step, zero = self.quantisation
        return (scores - zero) * step

    def other_outputs(self, pixels: np.ndarray, names: Sequence[str]) -> list[np.ndarray]:
        """The tensors of those names, shaped as the surrogate's `Answer.layers` are."""
        parts: list[list[np.ndarray]] = [[] for _ in names]
        for part in self._batches(pixels):
            batch = self.prepare(part)
            for rows, output in zip(parts, map(np.asarray, self.run(batch, names)), strict=True):
                has_batch = output.ndim > 1 and len(output) == len(batch)
                rows.append((output if has_batch else output.reshape(len(batch), -1))[: len(part)])
        return [np.concatenate(rows) for rows in parts]

    @cached_property
    def behind_squashing(self) -> Mixture:
        """The inner tensors that hold its logits. Empty if it gives them, or they can't be read."""
        return self.inner_logits(by_rank=self.head.threshold is None)

    def inner_logits(self, by_rank: bool) -> Mixture:
        """Unless `by_rank`, they give its shares too, and not only its order of the classes."""
        outline, output = self.file.outline, self.signature.output
        if self.gives_labels:
            return {}
        logits = find_logits(outline.graph, output)[0]
        last = {logits: 1.0} if logits != output else {}
        found = find_mixture(outline, self.signature.input, output, by_rank)
        if not found or found.keys() == last.keys():
            return last
        return found if self._ranks_as_its_output(found) else last

    def _ranks_as_its_output(self, mixture: Mixture) -> bool:
        """The graph only suggests that. A division by a negative sum reverses the order."""
        cards = self.test_cards()
        members, outputs = self.other_outputs(cards, list(mixture)), self.outputs(cards)
        if any(member.size != outputs.size for member in members):
            return False
        if len(members) > 1:  # their sum's gradients are checked against the output's
            return True
        order = members[0].reshape(outputs.shape).argsort(1)
        ranked = np.take_along_axis(outputs, order, 1).astype(np.float64)
        return agree(ranked, np.sort(ranked))

    def _batches(self, pixels: np.ndarray, batch_size: int | None = None) -> Iterator[np.ndarray]:
        budget = _CPU_BATCH_PIXELS if self.provider == CPU else _CUDA_BATCH_PIXELS
        height, width = self.signature.size or pixels.shape[1:3]
        step = batch_size or max(1, budget // (height * width))
        step = self.signature.batch or (1 if self.one_by_one else step)
        return (pixels[start : start + step] for start in range(0, len(pixels), step))

    def shrunk(self, pixels: np.ndarray) -> np.ndarray:
        """Images that were perturbed at a larger release's size, at this one's."""
        size, shrink = self.signature.size, Geometry("squash", 1, self.io.geometry.interpolation)
        if size is None or pixels.shape[1:3] == size:
            return pixels
        return np.array([shrink.fit(Image.fromarray(image), size) for image in pixels])

    def prepare(self, pixels: np.ndarray, preprocessing: Preprocessing | None = None) -> np.ndarray:
        """The graph's input. Images are repeated to fill a fixed batch."""
        batch = (preprocessing or self.preprocessing).apply(self.shrunk(pixels), self.signature)
        full = self.signature.batch or len(batch)
        return batch if len(batch) == full else np.resize(batch, (full, *batch.shape[1:]))

    def run(self, batch: np.ndarray, names: Sequence[str]) -> list[np.ndarray]:
        if not names:  # onnxruntime would give every output
            return []
        session = self._session(names)
        try:
            return session.run(list(names), {self.signature.input: batch})
        except Exception as error:  # onnxruntime's errors share no base class
            raise InputError(
                f"{self.path} fails on an input of shape {batch.shape}: {describe(error)}. "
                "Check --size and --layout, and that the graph declares any fixed batch."
            ) from error

    def answers(self, pixels: np.ndarray, batch_size: int | None = None) -> np.ndarray:
        """As `Head.answers` gives them."""
        outputs = self.outputs(pixels, batch_size=batch_size)
        if self.gives_labels:
            return self.decide(outputs)[:, None]
        return self.head.answers(self._scores(outputs))

    def decide(self, outputs: np.ndarray) -> np.ndarray:
        """The likeliest class."""
        if self.gives_labels:
            if outputs.min() < 0 or outputs.max() >= self._class_count:
                raise InputError(
                    f"{self.path} answers with classes from {outputs.min()} to {outputs.max()}, "
                    f"but the labels name only {self._class_count}. Name every class."
                )
            return outputs[:, 0]
        return self.head.top(self._scores(outputs))

    def _scores(self, outputs: np.ndarray) -> np.ndarray:
        if not np.isfinite(outputs.max(1)).all():
            raise InputError(
                f"{self.path} gives NaN or infinite scores, so it has no answer to count. "
                "Check its weights and its preprocessing."
            )
        if self.spec.mask_unlearned:
            return np.where(np.isin(np.arange(outputs.shape[1]), self._learned), outputs, -np.inf)
        return outputs

    # Matching names is slow, and `decide` runs for every chunk.
    @cached_property
    def _class_count(self) -> int:
        return len(self.classes())

    @cached_property
    def _learned(self) -> np.ndarray:
        return self.learned()

    def _argmax_width(self) -> int | None:
        """How many classes a model that only gives labels chooses from, if the graph shows it."""
        graph = onnx.shape_inference.infer_shapes(self.file.proto).graph
        shapes = {value.name: dimensions(value) for value in (*graph.value_info, *graph.output)}
        for node in reversed(graph.node):
            if node.op_type == "ArgMax":
                axis = next((a.i for a in node.attribute if a.name == "axis"), 0)
                return shapes[node.input[0]][axis] if shapes.get(node.input[0]) else None
        return None


def agree(first: np.ndarray, second: np.ndarray, tolerance: float = 1e-3) -> bool:
    largest = np.abs(first[np.isfinite(first)]).max(initial=0)
    return np.allclose(first, second, rtol=0, atol=tolerance * largest, equal_nan=True)
