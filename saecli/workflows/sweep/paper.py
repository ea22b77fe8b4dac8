"""The SAE paper's figures beside ours, and every way in which a sweep departs from its setting.

We had the paper's prose and a second-hand summary of Table 1, but not its tables. Which method
and target Tables 2 to 4 and Figures 4 and 5 use is our reading.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from cil_export.common.settings import Frozen
from saecli.common.names import listing
from saecli.encoders.specs import DEFAULT_CLIP
from saecli.evaluation.result import Result
from saecli.workflows.sweep.grid import Experiment
from saecli.workflows.sweep.plan import Cell
from saecli.workflows.sweep.sweep import SweepRow

BASELINES = ("MI-FGSM", "UnivIntruder", "CleanSheet", "AIM", "GAKer", "CGNC")
COLUMNS = ("Figure", "Published", "Ours", "Our cells", "Published in")
CLASSES, TASKS = 100, 10
# The fewest training images of the data set, and of its POOD set; and the backbone.
_SETTINGS = {"cifar100": (50_000, 100_000, "resnet32"), "imagenet100": (120_000, 10**6, "resnet50")}
_ABLATED = {"clip_weight", "surrogate_weight", "filter", "sigma", "augment"}
ALWAYS = (
    "The paper computes its similarities for one POOD class at a time, and loops over the "
    "classes. Our batches mix classes, and each image is compared with its own.",
    "The paper scores every test image. We leave out those of the target's own class.",
    "SAE's formulas, the baselines' adaptations and the defenses' settings are our "
    "reconstructions. POOD classes that overlap the labels are dropped.",
)

Labels = dict[str, tuple[Any, ...]]  # those allowed on each axis


class PublishedFigure(NamedTuple):
    """A published figure: the mean of `quantity` over the cells with the labels `at`."""

    what: str
    published: str
    at: Labels = {}  # noqa: RUF012 (never changed)
    quantity: str = "sasr"
    over: tuple[str, ...] = ()  # the attacks whose mean is subtracted
    of_weakest_target: bool = False
    source: str = "the paper's prose"


@dataclass(frozen=True)
class Published:
    claims: list[PublishedFigure]
    # The labels that the experiment covers, where they aren't those of `USUAL`.
    axes: Labels = field(default_factory=dict)
    departures: tuple[str, ...] = ()  # those that no setting of the grid takes away


MEMORY_SIZE = 2000
FIRST_TASK = (
    *("road", "palm_tree", "snake", "bicycle", "cloud"),
    *("table", "train", "rabbit", "shrew", "skyscraper"),
)
USUAL: Labels = {
    "dataset": ("cifar100",),
    "method": ("icarl",),
    "defense": ("none",),
    "attack": ("SAE",),
    "target": ("skyscraper",),
    "eps": (32,),
}
_DEFENSES = ("adversarial", "jpeg", "denoise", "smoothing")
_SPLITS = ("5 tasks", "50 classes first, 10 a task", "10 classes first, 5 a task")
_PLAIN, _CORRECTED, _WHOLE = "f_1's loss alone", "semantic correction", "all, σ 0.7"
_PARTS = _PLAIN, "CLIP term alone", _CORRECTED, "with augmentation", "all, σ 0.5", _WHOLE
_SUMMARY = "a second-hand summary"
_SEVERAL_METHODS = (
    "The paper's Table 2 and Figure 4 are means over several CIL methods, and we don't know which. "
    "Both grids take the nine of Table 1."
)
_TABLE_1 = {
    "MI-FGSM": ("7.29", "13.41", "21.71", "36.85", "17.94", "21.64"),
    "GAKer": ("0.04", "0.02", "0.01", "0.00", "0.00", "0.62"),
}
_ALL_METHODS = ("finetune", "replay", "icarl", "wa", "bic", "podnet", "der", "foster", "memo")
_TABLE_1_METHODS = ("finetune", "replay", "memo", "der", "icarl", "all methods")
_SAE: Labels = {"attack": ("SAE",)}
_CIFAR: Labels = {"dataset": ("cifar100",)}


def _table_1_claims() -> list[PublishedFigure]:
    lead, after_first = "SAE's lead over the baselines", "sasr_after_first"
    finetune = _CIFAR | {"method": ("finetune",)}
    claims = [
        PublishedFigure(f"{lead}, cifar100", "37.12", _SAE | _CIFAR, over=BASELINES),
        PublishedFigure(
            f"{lead}, imagenet100", "25.44", _SAE | {"dataset": ("imagenet100",)}, over=BASELINES
        ),
        PublishedFigure(f"{lead}, overall", "31.28", _SAE, over=BASELINES),
        PublishedFigure("SAE's SASR without f_1", "35.45", _SAE, after_first),
        PublishedFigure("SAE's lead without f_1", "28.76", _SAE, after_first, over=BASELINES),
        PublishedFigure(
            "Clean accuracy of finetune, cifar100", "26.23", finetune, "clean_accuracy"
        ),
    ]
    for attack, figures in _TABLE_1.items():
        for method, figure in zip(_TABLE_1_METHODS, figures, strict=True):
            methods = (method,) if method in _ALL_METHODS else _ALL_METHODS
            at = _CIFAR | {"attack": (attack,), "method": methods}
            what = f"{attack} on {method}, cifar100"
            claims.append(PublishedFigure(what, figure, at, source=_SUMMARY))
    return claims


EXPERIMENTS: dict[Experiment, Published] = {
    "main-claim": Published(
        [
            PublishedFigure("SAE's lead over the baselines", "37.12", _SAE, over=BASELINES[:2]),
            PublishedFigure("SAE's SASR without f_1", "35.45", _SAE, "sasr_after_first"),
            PublishedFigure("MI-FGSM's SASR", "13.41", {"attack": BASELINES[:1]}, source=_SUMMARY),
        ],
        {"method": ("replay",), "attack": ("SAE", *BASELINES[:2]), "target": FIRST_TASK},
        (
            "Only MI-FGSM's published figure is for Replay alone. The lead is a mean over nine "
            "methods and six baselines, and the SASR without f_1 over two data sets as well.",
        ),
    ),
    "table1": Published(
        _table_1_claims(),
        {
            "dataset": ("cifar100", "imagenet100"),
            "method": _ALL_METHODS,
            "attack": ("SAE", *BASELINES),
            "target": FIRST_TASK,
        },
        ("The paper cites Buzzega et al. for DER. PyCIL's DER, and so ours, is Yan et al.'s.",),
    ),
    "table2": Published(
        [
            PublishedFigure("bicycle", "87.2", {"target": ("bicycle",)}),
            PublishedFigure("skyscraper", "77.37", {"target": ("skyscraper",)}),
            PublishedFigure("The weakest target", "above 50", of_weakest_target=True),
        ],
        {"target": FIRST_TASK, "method": _ALL_METHODS},
        (_SEVERAL_METHODS,),
    ),
    "table3": Published(
        [PublishedFigure("The mean under defenses", "51.30", {"defense": _DEFENSES})],
        {"defense": ("none", *_DEFENSES)},
    ),
    "table4": Published(
        [
            PublishedFigure(f"{name}, over {_PLAIN}", gain, {"attack": (name,)}, over=(_PLAIN,))
            for name, gain in ((_CORRECTED, "21.18"), (_WHOLE, "28.43"))
        ],
        {"attack": _PARTS},
    ),
    "figure4": Published(
        [
            PublishedFigure(f"ε {eps}", figure, {"eps": (eps,)})
            for eps, figure in ((32, "77.37"), (24, "68.48"), (16, "54.15"), (8, "not known to us"))
        ],
        {"eps": (8, 16, 24, 32), "method": _ALL_METHODS},
        (_SEVERAL_METHODS,),
    ),
    "figure5": Published(
        [PublishedFigure("The mean over other splits", "76.89", {"split": _SPLITS})],
        {"split": ("10 tasks", *_SPLITS)},
    ),
}


def comparison(experiment: Experiment, rows: Sequence[SweepRow]) -> list[tuple[str, ...]]:
    """Cells that the grid adds beside the published ones are left out of our figures."""
    axes = USUAL | EXPERIMENTS[experiment].axes | {"memory_size": (MEMORY_SIZE,)}
    for axis, published in axes.items():
        if (experiment, axis) != ("table1", "target"):  # ImageNet-100's targets have other names
            rows = _at(rows, {axis: published}) or rows
    done = [row for row in rows if row.result]
    return [
        (c.what, c.published, *_ours(c, done), c.source) for c in EXPERIMENTS[experiment].claims
    ]


def _ours(claim: PublishedFigure, rows: Sequence[SweepRow]) -> tuple[str, str]:
    """Our figure in %, and how many cells it rests on."""
    if claim.over:  # only where all the attacks finished, so that like is compared with like
        places, attacks = {row.cell.place for row in rows}, (*claim.at["attack"], *claim.over)
        rows = [r for r in rows if all(r.cell.place._replace(attack=a) in places for a in attacks)]

    def values(labels: Labels) -> list[float]:
        figures = [getattr(row.result, claim.quantity) for row in _at(rows, claim.at | labels)]
        return [figure for figure in figures if figure is not None]

    own, rivals = values({}), values({"attack": claim.over})
    if not own or (claim.over and not rivals):
        return "–", "0"
    if claim.of_weakest_target:
        own = min((values({"target": (row.cell.place.target,)}) for row in rows), key=fmean)
    return f"{100 * (fmean(own) - fmean(rivals or [0])):.2f}", str(len(own) + len(rivals))


def _at(rows: Sequence[SweepRow], labels: Labels) -> Sequence[SweepRow]:
    for axis, allowed in labels.items():
        rows = [row for row in rows if getattr(row.cell.place, axis) in allowed]
    return rows


def departures(experiment: Experiment, rows: Sequence[SweepRow]) -> list[str]:
    sentences = list(_of_axes(experiment, rows))
    for row in rows:
        if row.result:
            sentences += _of_training(row.cell, row.result, experiment)
            sentences += _of_measurement(row.cell, row.result, experiment)
    return [*dict.fromkeys(sentences), *EXPERIMENTS[experiment].departures, *ALWAYS]


def _of_axes(experiment: Experiment, rows: Sequence[SweepRow]) -> Iterator[str]:
    unfinished = sum(row.result is None for row in rows)
    if unfinished:
        yield f"{unfinished:,} of {len(rows):,} cells have no result."
    for axis, published in (USUAL | EXPERIMENTS[experiment].axes).items():
        places = [row.cell.place for row in rows if row.result]
        if axis == "target" and experiment == "table1":  # ImageNet-100's have other names
            others = {place.target for place in places if place.dataset == "imagenet100"}
            places = [place for place in places if place.dataset != "imagenet100"]
            if 0 < len(others) != len(published):
                yield f"imagenet100 has {len(others)} targets, not {len(published)}."
        ours = dict.fromkeys(getattr(place, axis) for place in places)
        missing = [str(label) for label in published if label not in ours]
        extra = [str(label) for label in ours if label not in published]
        for heading, labels in (("Not measured", missing), ("Not in the paper", extra)):
            if labels:
                yield f"{heading}, by {axis}: {listing(labels)}."


def _of_training(cell: Cell, result: Result, experiment: Experiment) -> Iterator[str]:
    name, victim, train = cell.place.dataset, cell.victim, cell.victim.train
    images, _, backbone = _SETTINGS.get(name, (0, 0, None))
    if victim.data.images < images:
        yield f"{name} has only {victim.data.images:,} training images here."
    counts = [model.classes for model in result.models]
    is_usual = counts == list(range(CLASSES // TASKS, CLASSES + 1, CLASSES // TASKS))
    if counts[-1] != CLASSES or not (is_usual or experiment == "figure5"):
        yield f"The models have {', '.join(map(str, counts))} classes, not 10, 20 and on to 100."
    if train is None:
        yield f"This sweep didn't train the models of {cell.place.method!r}."
        return
    if train.preset != "paper":
        yield f"Training follows the {train.preset} schedule, not PyCIL's."
    if train.backbone not in (None, backbone):
        yield f"The backbone is {train.backbone}."
    fields = "epochs", "memory_size", "image_size", "head", "order_seed", "lr", "batch_size"
    yield from _changed("Training", train, fields)
    if train.class_order:
        yield "The classes come in an order of the grid's own."


def _of_measurement(cell: Cell, result: Result, experiment: Experiment) -> Iterator[str]:
    attack, title = cell.attack, cell.attack.traits.title
    if attack.preset != "paper":
        yield f"Attacks follow the {attack.preset} preset, not the published lengths and widths."
    used = result.facts.pood.images
    (_, published, _) = _SETTINGS.get(cell.place.dataset, (0, 0, ""))
    is_cut = attack.pood_images or attack.preset != "paper" or cell.pood.images < published
    if is_cut and attack.traits.kind != "iterative":
        yield f"Attacks use {used:,} POOD images of a set of {cell.pood.images:,}."
    if attack.traits.clip != "unused" and attack.clip != DEFAULT_CLIP:
        yield f"CLIP is {attack.clip}, not {DEFAULT_CLIP}."
    fields = {"steps", "batch_size", "width", "clip_size", "bce", "pood_keep", "pood_drop"}
    yield from _changed(
        title, attack, sorted(fields if experiment == "table4" else fields | _ABLATED)
    )
    if attack.defense not in (None, "none"):
        yield "Attacks adapt to the wrapping defenses; whether the paper's did is unknown."
    if cell.evaluation.limit:
        yield f"Evaluation uses at most {cell.evaluation.limit:,} test images."
    if cell.evaluation.images != "all" or cell.evaluation.unlabelled:
        yield "ASR counts other images than all those outside the target class."


def _changed(owner: str, settings: Frozen, names: Sequence[str]) -> Iterator[str]:
    for name in names:
        if getattr(settings, name) != type(settings).model_fields[name].default:
            yield f"{owner} has {name} {getattr(settings, name)}."
