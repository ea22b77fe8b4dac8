"""How a model's scores become answers: the highest, or all above a threshold."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from cil_export.common.errors import InputError, reading
from saecli.common.inputs import read_text
from saecli.models.onnx_file import SINGLE_LABEL, OnnxFile
from saecli.models.owner_config import CONFIG, beside
from saecli.models.spec import ModelIO, ProblemType

NO_ANSWER = -1


@dataclass(frozen=True)
class Head:
    """`squashed_by` is the operator that the graph ends in, if it doesn't give logits."""

    problem_type: ProblemType = "single-label"
    threshold: float | None = None
    squashed_by: str | None = None
    is_assumed: bool = False  # nobody said which type it is, and its graph allows another
    # Its scores are shares of a softmax that may have further classes, such as a background.
    gives_some_shares: bool = field(default=False, compare=False)

    @classmethod
    def of(cls, file: OnnxFile, io: ModelIO, width: int, squashed_by: str | None) -> "Head":
        path = file.path
        declared = io.problem_type or _configured_type(path)
        if declared == "multi-label" and width > 1:
            if squashed_by in ("Softmax", "LogSoftmax"):
                raise InputError(f"{path} ends in a softmax. Give --problem-type single-label.")
            return cls(declared, io.threshold or 0.5, squashed_by)
        if declared == "binary" and width > 2:
            raise InputError(f"{path} has {width} outputs, so --problem-type binary doesn't fit.")
        if width == 1 or declared == "binary":
            return cls("binary", io.threshold or 0.5, squashed_by)
        is_known = declared is not None or file.has_note(SINGLE_LABEL)
        is_assumed = not is_known and squashed_by in ("Sigmoid", None)
        return cls("single-label", io.threshold, squashed_by, is_assumed)

    @property
    def threshold_logit(self) -> float:
        return math.log((self.threshold or 0.5) / (1 - (self.threshold or 0.5)))

    @property
    def reads_only_differences(self) -> bool:
        """Adding one number to all its logits would change no answer."""
        has_fixed_bar = self.threshold and (self.squashed_by == "Sigmoid" or self.gives_some_shares)
        return self.problem_type == "single-label" and not has_fixed_bar

    def top(self, scores: np.ndarray) -> np.ndarray:
        """The likeliest class, whatever the threshold."""
        if self.problem_type == "binary":
            return self._reach_threshold(scores)[:, -1].astype(int)
        return scores.argmax(1)

    def answers(self, scores: np.ndarray) -> np.ndarray:
        """A row for each image: its top answer, and then a place for each label that may be on."""
        top = self.top(scores)[:, None]
        if self.threshold is None or self.problem_type == "binary":
            return top
        is_on = self._reach_threshold(scores)
        top = np.where(np.take_along_axis(is_on, top, 1), top, NO_ANSWER)
        if self.problem_type == "single-label":
            return top
        return np.hstack([top, np.where(is_on, np.arange(scores.shape[1]), NO_ANSWER)])

    def _reach_threshold(self, scores: np.ndarray) -> np.ndarray:
        scores = scores.astype(np.float64)
        if self.squashed_by in ("Softmax", "Sigmoid"):
            return scores >= (self.threshold or 0.5)
        if self.problem_type == "multi-label" or scores.shape[1] == 1:
            return scores >= self.threshold_logit
        shares = np.exp(scores - scores.max(1, keepdims=True))
        return shares / shares.sum(1, keepdims=True) >= (self.threshold or 0)


def says(answers: np.ndarray, outputs: np.ndarray | list[int]) -> np.ndarray:
    """For each image, whether one of those outputs is among its answers."""
    return (np.isin(answers, outputs) & (answers != NO_ANSWER)).any(1)


def is_right(answers: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The true class is the only answer, so a multi-label head has no other label on."""
    is_true = answers == truth[:, None]
    return is_true[:, 0] & (is_true | (answers == NO_ANSWER)).all(1) & (truth >= 0)


def _configured_type(model: Path) -> ProblemType | None:
    if (path := beside(model, CONFIG)) is None or not path.stat().st_size:
        return None
    if '"problem_type"' not in (text := read_text(path, "a model's configuration")):
        return None
    with reading(path, "a model's configuration", "Mend it, or give --problem-type."):
        return ModelIO(problem_type=json.loads(text).get("problem_type")).problem_type
