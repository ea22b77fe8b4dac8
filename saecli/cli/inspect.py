from pathlib import Path
from typing import TYPE_CHECKING

from typer import Context

from cil_export.common.errors import InputError
from saecli.cli import groups, options
from saecli.cli.console import Display, show
from saecli.cli.inputs import Inputs
from saecli.cli.options import argument, option
from saecli.perturbations.kinds import PixelRange
from saecli.report.terminal import facts, line, table

if TYPE_CHECKING:
    from saecli.evaluation.inspection import Inspection

_PERTURBATION_SUFFIXES = (".safetensors", ".npy", ".pth", ".pt")


class Flags(groups.ModelFlags):
    path: Path = argument("An ONNX model, a folder of them, or a perturbation.", ...)
    dataset: str | None = options.DATASET
    labels: Path | None = options.LABELS
    limit: int = option("Images to try the conventions on, at most.", 500, min=1)
    delta_range: PixelRange = options.DELTA_RANGE


def inspect(context: Context, flags: Flags) -> None:
    """Describe a model or a perturbation. With --dataset, find the model's preprocessing."""
    from saecli.evaluation.inspection import inspect_model
    from saecli.models.sequence import CHECKPOINT_SUFFIXES, TO_EXPORT
    from saecli.perturbations.files import is_attack_graph, read_content
    from saecli.perturbations.universal import largest_change
    from saecli.report.wording import attack_facts

    path, delta_range = flags.path, flags.delta_range
    if path.suffix.lower() in _PERTURBATION_SUFFIXES or is_attack_graph(path):
        try:
            delta, stored = read_content(path, delta_range)
        except InputError as error:
            if path.suffix.lower() in CHECKPOINT_SUFFIXES and path.is_file():
                raise InputError(f"{path} is no ONNX model. {TO_EXPORT} {error}") from error
            raise
        rows = [("Perturbation", str(path))]
        if not isinstance(delta, bytes):
            change = f"{largest_change(delta):.4g}/255, for pixels in [{delta_range}]"
            rows += [("Shape", "×".join(map(str, delta.shape))), ("Largest change", change)]
        missing = [("Metadata", "none of ours; evaluate needs --target and --eps")]
        show(facts(rows + (attack_facts(stored) or missing)))
        return
    with Display() as display:
        inputs = Inputs(context, [path], display)
        images = inputs.test_images() if flags.dataset else None
        for spec in inputs.models(images):
            _show(inspect_model(spec, images, limit=flags.limit, listener=display))


def _show(inspection: "Inspection") -> None:
    from saecli.common.names import listing
    from saecli.models.graph_search import dimensions

    model, proto, ours = inspection.model, inspection.model.file.proto, inspection.model.metadata
    opset = next((o.version for o in proto.opset_import if o.domain in ("", "ai.onnx")), "unknown")
    answer = (
        "a class index"
        if model.gives_labels
        else f"{model.width} classes, {model.head.problem_type}"
    )
    others = [
        f"{o.name} {dimensions(o)}" for o in proto.graph.output if o.name != model.signature.output
    ]
    rows = [
        ("Model", str(model.path)),
        ("SHA-256", model.file.sha256),
        ("Made by", f"{proto.producer_name or 'unknown'}, opset {opset}"),
        ("Input", f"{model.signature.input}: {model.signature}"),
        ("Output", f"{model.signature.output}: {answer}"),
        ("Other outputs", ", ".join(others)),
        (
            "Metadata",
            f"task {ours.task} of {ours.method}, {ours.head} head" if ours else "none of ours",
        ),
        ("Defense", ours.defense if ours else None),
        ("Classes", listing(ours.class_names) if ours else None),
        ("Read", " ".join(model.sources())),
        ("Attackable", f"no. {inspection.refusal}" if inspection.refusal else "yes"),
        ("Features", inspection.features),
    ]
    show(facts((name, value) for name, value in rows if value), "")
    if not inspection.trials:
        return
    in_use = inspection.trials[-1].way
    trials = [(t.convention, f"{t.accuracy:.1%}", t.way.flags(in_use)) for t in inspection.trials]
    show(table(("Convention", "Accuracy", "Flags"), trials), "")
    if inspection.near_chance:
        advice = "No convention is clearly above chance. Check the order of the labels."
        show(line(advice, "yellow"))
    else:
        show(line(f"Best on {inspection.images} images: {trials[0][2]}", "bold"))
        if not trials[1:]:
            show(line("That is the way in use. No other convention is clearly better."))
