"""From checkpoints to ONNX files, each checked against torch before it is kept."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError
from torch import Tensor, nn

from cil_export.catalogue import METHODS, plug_in_source
from cil_export.checkpoints import Checkpoints
from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, Progress, ignore
from cil_export.common.files import file_digest, write_atomically
from cil_export.common.metadata import ModelMetadata, is_as_exported, properties_of, stamp
from cil_export.common.tracing import trace
from cil_export.networks.classifier import Classifier
from cil_export.plan import Head, Plan

FEATURES = "features"
# Of the largest logit, or of 1 if that is smaller.
TOLERANCE = 1e-4


def model_path(folder: Path, task: int) -> Path:
    return folder / f"model_{task + 1}.onnx"


def export_sequence(source: Path, folder: Path, listener: Listener = ignore) -> list[Path]:
    """Export every finished task in the checkpoint folder `source` that isn't exported yet."""
    checkpoints = Checkpoints(source)
    finished = checkpoints.finished()
    if not finished:
        raise InputError(f"{source} holds no finished task. Run saecli train-cil first.")
    plan = checkpoints.plan()
    if plan.method in METHODS and plan.source not in (None, plug_in_source(plan.method)):
        edited = f"The code of {plan.method} has changed since it trained these weights."
        listener(Message(f"{edited} Train into another --run to measure the change.", warning=True))
    for task in range(finished):
        listener(Progress("Exporting", task, finished))
        path, metadata = model_path(folder, task), describe(plan, task, checkpoints.path(task))
        if stored_metadata(path) != metadata:
            trained = checkpoints.load_task(task)
            write_atomically(path, to_onnx(trained.predictor(), trained.sample, metadata))
    listener(Progress("Exporting", finished, finished))
    if finished < len(plan.task_sizes):
        unfinished = f"Only {finished} of the run's {len(plan.task_sizes)} tasks are trained."
        listener(Message(unfinished, warning=True))
    return [model_path(folder, task) for task in range(finished)]


def describe(plan: Plan, task: int, checkpoint: Path) -> ModelMetadata:
    classes = plan.classes_after(task)
    return ModelMetadata(
        class_names=plan.class_names[:classes],
        future_names=plan.class_names[classes:],
        task=task + 1,
        method=plan.method,
        head=head_name(plan.method, plan.head),
        features=FEATURES,
        defense=plan.defense,
        checkpoint=file_digest(checkpoint),
        options=plan.options,
    )


def head_name(method: str, head: Head = "linear") -> str:
    return METHODS[method].head_name if head == "linear" and method in METHODS else head


def stored_metadata(path: Path) -> ModelMetadata | None:
    """None if there is no whole model at `path`. Another person's model is never replaced."""
    try:
        model = onnx.load(path)
    except (FileNotFoundError, DecodeError):
        return None
    if not is_as_exported(model):
        return None
    metadata = ModelMetadata.from_properties(properties_of(model), path)
    if metadata or not path.stat().st_size:
        return metadata
    raise InputError(f"{path} wasn't written by saecli, so it won't be replaced. Move it away.")


class LogitsAndFeatures(nn.Module):
    def __init__(self, network: Classifier) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        output = self.network(images)
        return output.logits, output.features


def to_onnx(network: Classifier, sample: Tensor, metadata: ModelMetadata) -> bytes:
    model = trace(LogitsAndFeatures(network), sample, ["logits", FEATURES])
    model.graph.value_info.append(model.graph.output.pop())  # an output only to get its name
    model.graph.value_info[-1].ClearField("metadata_props")
    stamp(model, metadata.to_properties())
    content = model.SerializeToString()
    _verify(content, network, sample, metadata.task)
    return content


def _verify(content: bytes, network: Classifier, sample: Tensor, task: int) -> None:
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    for images in (sample, sample[:1]):
        expected = network(images).logits.numpy()
        (logits,) = session.run(None, {"images": images.contiguous().numpy()})
        error = np.abs(logits - expected).max()
        if not error <= TOLERANCE * max(1, np.abs(expected).max()):
            raise RuntimeError(f"Task {task}'s ONNX logits differ from torch's by {error:.2g}.")
