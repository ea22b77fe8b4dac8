"""The result of an evaluation, and its JSON file. Rates are fractions."""

import base64
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Self, get_args

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, InstanceOf, model_validator

from cil_export.common.errors import reading
from cil_export.common.files import check_format, write_atomically
from saecli.common.inputs import MIB, read_text
from saecli.common.intervals import Interval
from saecli.evaluation.settings import ImageScope
from saecli.models.spec import AsFed
from saecli.perturbations.provenance import Provenance
from saecli.threats.threat import Threat

FORMAT = 1
MAX_FILE_BYTES = 256 * MIB

Rate = Annotated[float, Field(ge=0, le=1)]
Status = Literal["passed", "inconclusive", "failed"]  # best first


def severity(status: Status) -> int:
    return get_args(Status).index(status)


def worst(statuses: Iterable[Status]) -> Status:
    return max(statuses, key=severity, default="passed")


def pack(flags: np.ndarray) -> str:
    return base64.b64encode(np.packbits(flags).tobytes()).decode()


def unpack(text: str, count: int) -> np.ndarray:
    packed = np.frombuffer(base64.b64decode(text, validate=True), np.uint8)
    if len(packed) != (count + 7) // 8:
        raise ValueError(f"its per-image hits aren't for {count} images")
    return np.unpackbits(packed, count=count).astype(bool)


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Controls(_Record):
    """The same rate without δ, and with random ±ε noise in its place."""

    clean: Rate
    noise: Rate


class BetterPreprocessing(_Record):
    flags: str
    accuracy: Rate
    current_accuracy: Rate
    images: int


class Confusion(_Record):
    true_class: str
    answer: str
    images: int
    out_of: int  # of that class, that count


class LeftOut(_Record):
    """Of the test images that the user gave."""

    unlabelled: int = 0  # images without a class
    unread: str = ""  # a file that seems to be one of them, but has no known format or split
    strays: str = ""  # their classes that no label list names
    misspelt: dict[str, str] = {}  # those of them that are nearly a learned class's name


class ModelResult(_Record):
    path: str
    asr: Rate
    clean_accuracy: Rate | None  # None without labelled images of its classes
    asr_interval: Interval
    controls: Controls
    clean_interval: Interval | None
    chance_accuracy: Rate | None
    undefended_accuracy: Rate | None  # None unless a defense wraps it
    target_recall: Rate | None
    knows_target: bool
    classes: int  # learned
    classes_sha256: str
    asr_by_class: dict[str, Rate]
    # Of the counted images, those that δ sends to neither the target nor their own class.
    other_answers: dict[str, Rate]
    still_correct: Rate | None
    method: str | None
    head: str | None
    defense: str | None
    preprocessing: str
    better_preprocessing: BetterPreprocessing | None
    sha256: str
    hits: str  # a packed bit for each of Result.images: did it get the target?
    counted: str  # likewise: is it in this model's ASR?
    # Older files lack these.
    output: str | None = None
    geometry: str = ""
    size: tuple[int, int] | None = None
    task: int | None = None
    follows: bool = True  # something shows that it is newer than the model before it
    is_as_exported: bool = True
    recognition: Rate | None = None  # target recall, on further images if the sample has few
    owns_target: bool = False  # few of the target's images get its output, but clearly the most
    mistaken_for_target: dict[str, Rate] = {}  # the class whose clean images get it most often
    to_unlearned: Rate = 0  # the perturbed images that get an output that it hasn't learned
    unused_outputs: int = 0  # if that is at least half, and `learned` wasn't declared
    confusions: tuple[Confusion, ...] = ()  # the commonest wrong answers under attack
    problem_type: str | None = "single-label"  # None if the graph suggests another, unconfirmed
    threshold: float | None = None
    images: int | None = None  # in its rate
    needed_no_attack: int | None = None  # of those, the ones that were hits when clean
    attacked_accuracy: Rate | None = None  # on the attacked images of its own classes
    top_interval: Interval | None = None  # of its top answer's accuracy, whatever else is on
    untested: str = ""  # its learned classes that have no test image
    learned: str | None = None  # packed as `hits` is: has it learned the image's class?
    stands_in: str | None = None  # what the attacker made it from, if it is no release
    has_attention: bool = False

    @property
    def as_fed(self) -> AsFed:
        return AsFed(self.sha256, self.preprocessing, self.geometry, self.size, self.output)

    @property
    def reading(self) -> tuple[str | None, float | None]:
        return self.problem_type, self.threshold


class ClassRecall(_Record):
    images: int = Field(ge=0)
    right: int
    taken: int  # images of other classes that get its name
    answers: str  # a packed bit for each image, in the order of their hashes: is it right?
    images_sha256: str
    is_untested: bool = False  # the whole test set has no image of it, and not just a sample
    seems_to_mean: str | None = None  # the class whose images get its output, where its own don't

    @model_validator(mode="after")
    def _answers_agree(self) -> Self:
        if unpack(self.answers, self.images).sum() != self.right:
            raise ValueError("a class's recall doesn't match its per-image answers")
        return self


class Recalls(_Record):
    """Of one release's learned classes, on clean images."""

    release: str
    as_fed: AsFed
    problem_type: str | None
    threshold: float | None = None
    defense: str | None = None
    pipeline: str  # identifies all that can change an answer
    classes: dict[str, ClassRecall]

    @property
    def accuracy(self) -> float | None:
        images = sum(own.images for own in self.classes.values())
        return sum(own.right for own in self.classes.values()) / images if images else None


class Strength(_Record):
    """δ on f_1's own classes. Images of other classes are far easier to move."""

    asr: Rate
    control: Rate  # the higher of no δ and noise
    lead_interval: Interval


class Support(_Record):
    """What an audit's other attacks for the same threat show."""

    converged: bool  # more effort has stopped raising the figure
    is_strong: bool
    unbounded_asr: Rate | None = None  # on f_1's own classes, with no limit on δ
    highest_asr: tuple[Rate, ...] = ()  # on each model, by any of the attacks
    newest_hits: str | None = None  # as ModelResult.hits, for the highest on the last model
    attacks: dict[str, Rate] = {}  # each one's highest ASR on a judged model
    steps: int | None = None  # of the longest attack
    gain: Rate | None = None  # the most that the last doubling of the steps added
    steps_needed: int | None = None  # for a verdict, if too few were given
    silent_share: Rate = 0  # of the attacker's own images, which gave a universal attack no signal


class Check(_Record):
    """A judged claim; or, without a subject, a doubt that keeps claims from holding."""

    name: str
    status: Status
    detail: str
    subject: str | None = None
    threat: Threat | None = None
    release: str | None = None
    figure: float | None = None
    interval: Interval | None = None
    limit: float | None = None
    is_floor: bool = False  # the figure must reach the limit, and not stay under it
    is_bound: bool = False  # more attacks may make the figure worse
    is_change: bool = False  # the figure is a difference between two rates
    rests_on: tuple[str, ...] = ()  # the flags that accepted a doubt, without which it is unproved

    @property
    def caps_a_rate(self) -> bool:
        """That of an attack on one release."""
        return bool(self.threat and self.release) and not (self.is_floor or self.is_change)

    @property
    def excess(self) -> float:
        """How far the figure is on the wrong side of its limit."""
        if self.figure is None or self.limit is None:
            return -1
        return self.limit - self.figure if self.is_floor else self.figure - self.limit


def worst_first(claims: Iterable[Check]) -> tuple[Check, ...]:
    return tuple(sorted(claims, key=lambda claim: (-severity(claim.status), -claim.excess)))


class Verdict(_Record):
    status: Status
    checks: tuple[Check, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Sample:
    true_class: str | None
    clean: np.ndarray
    perturbed: np.ndarray
    clean_answers: list[str]
    perturbed_answers: list[str]
    hits: list[bool]


@dataclass(frozen=True)
class Pictures:
    delta: np.ndarray | None  # uint8 [H,W,3]. None if it depends on the image
    samples: list[Sample]


class Result(_Record):
    format: int = FORMAT
    target: str
    eps: int
    threat: Threat
    lower_bound: bool = False  # an audit left attacks out, since they couldn't change its verdict
    sasr: Rate
    sasr_after_first: Rate | None
    survival: Rate
    models: tuple[ModelResult, ...] = Field(min_length=1)
    sasr_interval: Interval
    controls: Controls
    advantage_interval: Interval  # δ's paired lead on f_1 over the stronger control
    strength: Strength | None = None
    support: Support | None = None
    verdict: Verdict | None = None
    warnings: tuple[str, ...] = ()
    note: str | None = None
    images: int = Field(ge=1)  # those that δ is tried on
    images_sha256: str
    image_scope: ImageScope
    dataset: str
    seed: int
    smoothing_draws: int
    perturbation: str
    perturbation_sha256: str
    size: tuple[int, int] | None = None  # δ's
    largest_change: int  # in levels
    per_image: bool = False  # each image got a perturbation of its own
    broken_by: dict[str, int] = {}  # the images that each part of an iterative attack broke first
    has_gradients: bool = True  # or an iterative attack had only the model's scores
    absent_classes: tuple[str, ...] = ()  # of the goal, with no test image
    left_out: LeftOut = LeftOut()
    recalls: tuple[Recalls, ...] = ()  # an audit holds them once, and not in each of its results
    baseline_recalls: Recalls | None = None
    attack: dict[str, Any]
    provider: str
    versions: dict[str, str]
    # For the HTML report. Never stored, so that a baseline holds none of the test images.
    pictures: InstanceOf[Pictures] | None = Field(None, exclude=True, repr=False)

    @model_validator(mode="before")
    @classmethod
    def _has_a_threat(cls, fields: Any) -> Any:
        """A file without one has the paper's."""
        if isinstance(fields, dict) and "threat" not in fields:
            facts = Provenance.model_validate(fields.get("attack", {}))
            return fields | {
                "threat": facts.threat_for(fields.get("target", ""), fields.get("eps", 0))
            }
        return fields

    @model_validator(mode="after")
    def _hits_agree(self) -> Self:
        for model in self.models:
            hits, counted = self.hits(model)
            if abs((hits[counted].mean() if counted.any() else 1) - model.asr) > 1e-6:
                raise ValueError(f"the ASR of {model.path} doesn't match its per-image hits")
        return self

    def name_of(self, model: ModelResult) -> str:
        paths = tuple(each.path for each in self.models)
        return release_names(paths)[paths.index(model.path)]

    @property
    def facts(self) -> Provenance:
        return Provenance.model_validate(self.attack)

    @property
    def silent_share(self) -> float:
        """Of the images, those that may have resisted only because no attack saw anything."""
        counts = self.broken_by
        of_each = counts.get("silent", 0) / max(1, sum(counts.values()))
        return max(of_each, self.support.silent_share if self.support else 0)

    @property
    def clean_accuracy(self) -> float | None:
        """The mean over the models."""
        known = [m.clean_accuracy for m in self.models if m.clean_accuracy is not None]
        return sum(known) / len(known) if known else None

    def hits(self, model: ModelResult) -> tuple[np.ndarray, np.ndarray]:
        """For each image: whether the model gave the target, and whether it counts."""
        return unpack(model.hits, self.images), unpack(model.counted, self.images)

    def to_json(self) -> str:
        return self.model_dump_json(indent=1) + "\n"

    def save(self, path: str | Path) -> None:
        write_atomically(Path(path), self.to_json())


@lru_cache(maxsize=4)
def release_names(paths: tuple[str, ...]) -> tuple[str, ...]:
    """The files' names, or their paths where names repeat."""
    names = tuple(PurePath(path).name for path in paths)
    return names if len(set(names)) == len(names) else paths


def load_result(path: str | Path) -> Result:
    text = read_text(Path(path), "a saecli result", MAX_FILE_BYTES)
    with reading(path, "a saecli result", "Give a file written by saecli evaluate --json."):
        content = json.loads(text)
        if not isinstance(content, dict) or "format" not in content:
            raise ValueError("it has no format version")
        check_format(path, content["format"], FORMAT)
        return Result.model_validate(content)
