"""An ONNX file run as an image classifier."""

from functools import cached_property

import numpy as np
import onnx

from cil_export.common.errors import InputError, describe
from cil_export.common.images import Size
from saecli.data.names import find_class, match_classes
from saecli.models.onnx_file import OnnxFile
from saecli.models.preprocessing import Preprocessing
from saecli.models.runtime import CPU, open_session
from saecli.models.signature import dimensions, read_signature
from saecli.models.spec import ModelSpec

# Their scale comes from the whole batch, so an image's answer would depend on its neighbours.
_BATCH_DEPENDENT = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul"}
_CPU_BATCH_PIXELS = 2**16
_CUDA_BATCH_PIXELS = 2**22


class OnnxClassifier:
    def __init__(self, spec: ModelSpec, provider: str = CPU, size: Size = (224, 224)) -> None:
        """`size` is what it is tried on if its graph leaves the size open."""
        self.spec, self.path, self.provider = spec, spec.path, provider
        self.file = OnnxFile.read(spec.path)
        self.metadata = self.file.metadata
        self.signature = read_signature(self.file, spec.feeding)
        self.preprocessing = Preprocessing.declared(spec.feeding, self.signature)
        self.preprocessing.require_fit(self.signature, self.path)
        self.session = open_session(self.path, provider)
        self.one_by_one = bool(self.file.operators() & _BATCH_DEPENDENT)

        probe = self.outputs(np.full((1, *(self.signature.size or size), 3), 128, np.uint8))
        self.gives_labels = probe.dtype.kind in "iu" and probe.dtype.itemsize >= 4
        if probe.dtype.kind not in "iuf" or self.gives_labels != (probe.shape[1] == 1):
            raise InputError(
                f"{self.path}'s output {self.signature.output!r} is {probe.shape[1]} × "
                f"{probe.dtype} per image. It must be one score per class (two for two classes) "
                "or one class index. Choose another with --output, or export it that way."
            )
        self.width = self._argmax_width() if self.gives_labels else probe.shape[1]

    def names(self) -> tuple[str, ...]:
        """The classes of its outputs, followed by any that only later models have."""
        given = self.spec.labels
        own = self.metadata and self.metadata.class_names + self.metadata.future_names
        if given and self.metadata:
            for position, found in enumerate(match_classes(self.metadata.class_names, given)):
                if found not in (position, -1):
                    raise InputError(
                        f"{self.path} says that {given[found]!r} is output {position}, but the "
                        f"labels put it at {found}. Leave --labels out."
                    )
        if not (names := given or own):
            raise InputError(
                f"{self.path} doesn't name its classes. List them with --labels FILE, "
                "in the order of its outputs."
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
        budget = _CPU_BATCH_PIXELS if self.provider == CPU else _CUDA_BATCH_PIXELS
        height, width = self.signature.size or pixels.shape[1:3]
        step = batch_size or max(1, budget // (height * width))
        step = self.signature.batch or (1 if self.one_by_one else step)
        prepare = (preprocessing or self.preprocessing).apply
        rows = [
            self._run(prepare(pixels[start : start + step], self.signature))
            for start in range(0, len(pixels), step)
        ]
        return np.concatenate(rows)

    def decide(self, outputs: np.ndarray) -> np.ndarray:
        if self.gives_labels:
            if outputs.min() < 0 or outputs.max() >= self._class_count:
                raise InputError(
                    f"{self.path} answers with classes from {outputs.min()} to {outputs.max()}, "
                    f"but the labels name only {self._class_count}. Name every class."
                )
            return outputs[:, 0]
        if not np.isfinite(outputs.max(1)).all():
            raise InputError(
                f"{self.path} gives NaN or infinite scores, so it has no answer to count. "
                "Check its weights and its preprocessing."
            )
        if self.spec.mask_unlearned:
            return self._learned[outputs[:, self._learned].argmax(1)]
        return outputs.argmax(1)

    # Matching names is slow, and `decide` runs for every chunk.
    @cached_property
    def _class_count(self) -> int:
        return len(self.classes())

    @cached_property
    def _learned(self) -> np.ndarray:
        return self.learned()

    def _run(self, batch: np.ndarray) -> np.ndarray:
        count, full = len(batch), self.signature.batch or len(batch)
        if count < full:
            batch = np.resize(batch, (full, *batch.shape[1:]))
        try:
            (output,) = self.session.run([self.signature.output], {self.signature.input: batch})
        except Exception as error:  # onnxruntime's errors share no base class
            raise InputError(
                f"{self.path} fails on an input of shape {batch.shape}: {describe(error)}. "
                "Check --size and --layout, and that the graph declares any fixed batch."
            ) from error
        output = np.asarray(output)
        per_image = output.shape if full == 1 else output.shape[1:]
        if sum(n > 1 for n in per_image) > 1 or (full > 1 and output.shape[:1] != (full,)):
            raise InputError(
                f"{self.path} gives shape {output.shape} for {full} images, which is not one "
                "score per class. Choose another output with --output."
            )
        return output.reshape(full, -1)[:count]

    def _argmax_width(self) -> int | None:
        """How many classes a model that only gives labels chooses from, if the graph shows it."""
        graph = onnx.shape_inference.infer_shapes(self.file.proto).graph
        shapes = {value.name: dimensions(value) for value in (*graph.value_info, *graph.output)}
        for node in reversed(graph.node):
            if node.op_type == "ArgMax":
                axis = next((a.i for a in node.attribute if a.name == "axis"), 0)
                return shapes[node.input[0]][axis] if shapes.get(node.input[0]) else None
        return None
