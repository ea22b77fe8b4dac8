"""The grid file: which runs a sweep is made of."""

import difflib
import json
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from cil_export.catalogue import METHODS
from cil_export.common.errors import InputError, reading
from cil_export.common.files import check_format
from cil_export.common.options import NO_OPTIONS, OptionValues, spell_options
from cil_export.common.registry import Registry
from cil_export.common.settings import Defense, Frozen, Preset
from cil_export.settings import MethodName, SplitSettings, TrainSettings
from saecli.attacks.catalogue import ATTACKS, OPTIONS
from saecli.attacks.settings import AttackName, AttackSettings
from saecli.common.budget import parse_eps
from saecli.common.inputs import MIB, read_text
from saecli.common.names import name_key
from saecli.data.loading import anchored
from saecli.encoders.specs import DEFAULT_CLIP, NO_CLIP, portable_clip
from saecli.evaluation.settings import EvaluationSettings

FORMAT = 1
MAX_FILE_BYTES = MIB

Experiment = Literal["main-claim", "table1", "table2", "table3", "table4", "figure4", "figure5"]
Table = dict[str, Any]
Item = TypeVar("Item")
Axis = Annotated[
    tuple[Item, ...],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
    Field(min_length=1),
]


def _spelled(choices: Any) -> BeforeValidator:
    """iCaRL, MI-FGSM and SAE_plus are taken as people write them."""

    def respell(value: Any) -> Any:
        names = choices if isinstance(choices, Registry) else get_args(choices)
        known = {name_key(name): name for name in (*names, "none")}
        return known.get(name_key(value), value) if isinstance(value, str) else value

    return BeforeValidator(respell)


class _Named(Frozen):
    """An entry of an axis. A bare text stands for its first field."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {next(iter(cls.model_fields)): value} if isinstance(value, str) else value


class Dataset(_Named):
    source: str
    name: str | None = None
    pood: str | None = None

    @property
    def label(self) -> str:
        kind, colon, _ = self.source.partition(":")
        return self.name or (kind if colon and len(kind) > 1 else Path(self.source).stem)


class MethodEntry(_Named):
    """A CIL method to train, or a sequence that exists. Any other key is a setting of training."""

    model_config = Frozen.model_config | {"extra": "allow"}

    method: Annotated[MethodName, _spelled(METHODS)] | None = None
    name: str | None = None
    models: str | None = None
    labels: str | None = None
    options: OptionValues = NO_OPTIONS

    @property
    def label(self) -> str:
        settings = [*spell_options(self.model_extra or {}), *spell_options(self.options)]
        return self.name or ", ".join([self.method or Path(self.models or "").stem, *settings])

    @model_validator(mode="after")
    def _is_one_or_the_other(self) -> Self:
        if bool(self.method) == bool(self.models) or (self.labels and not self.models):
            raise ValueError("give either a method, or models and perhaps their labels")
        if self.models and (self.model_extra or self.options):
            raise ValueError(f"{self.models} is already trained, so it takes no settings")
        return self


class Split(SplitSettings):
    name: str | None = None

    @property
    def label(self) -> str:
        parts = [
            self.tasks and f"{self.tasks} tasks",
            self.initial_classes and f"{self.initial_classes} classes first",
            self.increment and f"{self.increment} a task",
            "order_seed" in self.model_fields_set and f"order {self.order_seed}",
        ]
        return self.name or ", ".join(part for part in parts if part) or "default"


class NamedAttack(_Named):
    """Any other key is one of the attack's settings."""

    model_config = Frozen.model_config | {"extra": "allow"}

    method: Annotated[AttackName, _spelled(ATTACKS)]
    name: str | None = None

    @property
    def label(self) -> str:
        settings = spell_options(self.model_extra or {})
        return self.name or ", ".join([ATTACKS[self.method].title, *settings])


class Grid(Frozen):
    title: str | None = None
    paper: Annotated[Experiment, _spelled(Experiment)] | None = None

    datasets: Axis[Dataset]
    methods: Axis[MethodEntry] = (MethodEntry(method="icarl"),)
    splits: Axis[Split] = (Split(),)
    memory_sizes: Axis[PositiveInt | None] = (None,)  # None leaves it to the settings
    train_seeds: Axis[int] = (1,)
    defenses: Axis[Annotated[Defense | Literal["none"], _spelled(Defense)]] = ("none",)
    attacks: Axis[NamedAttack] = (NamedAttack(method="sae"),)
    # A number stands for that many of the first task's classes.
    targets: Annotated[PositiveInt, Field(strict=True)] | Axis[str] = ("all",)
    eps: Axis[Annotated[int, BeforeValidator(parse_eps)]] = (32,)
    seeds: Axis[int] = (0,)

    preset: Annotated[Preset, _spelled(Preset)] | None = None
    pood: str | None = None
    clip: str = DEFAULT_CLIP
    stop_after: PositiveInt | None = None
    adapt: bool = True  # attacks see f_1 through a wrapping defense
    train: Table = Field(default_factory=dict)
    attack: Table = Field(default_factory=dict)
    evaluate: Table = Field(default_factory=dict)

    def train_settings(self, method: MethodEntry, split: Split, **axes: Any) -> TrainSettings:
        shape = split.model_dump(exclude={"name"}, exclude_unset=True)
        given = {name: value for name, value in axes.items() if value is not None}
        values = given | self.train | (method.model_extra or {}) | shape
        return TrainSettings(**values, method=method.method or "icarl", options=method.options)

    def attack_settings(self, attack: NamedAttack, **axes: Any) -> AttackSettings:
        """A common setting only goes to the attacks that have it."""
        lacking = OPTIONS.difference(ATTACKS[attack.method].options)
        common = {"clip": self.clip, **axes, **self.attack}
        values = {k: v for k, v in common.items() if k not in lacking} | (attack.model_extra or {})
        if str(values["clip"]).lower() == NO_CLIP and "clip_size" in self.attack:
            values.pop("clip_size", None)
        if values.get("surrogate_weight") == 0:  # it never looks at f_1, so has nothing to adapt
            values.pop("defense", None)
        return AttackSettings(**values, method=attack.method)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for axis in _LISTS - {"targets"}:
            labels = Counter(getattr(entry, "label", entry) for entry in getattr(self, axis))
            ((commonest, count),) = labels.most_common(1)
            if count > 1:
                raise ValueError(f"{axis} has {commonest!r} twice; drop one, or name each")
        tables = [("train", self.train), ("attack", self.attack), ("evaluate", self.evaluate)]
        tables += [("train", method.model_extra or {}) for method in self.methods]
        tables += [("attack", attack.model_extra or {}) for attack in self.attacks]
        for name, table in tables:
            _require_known(table, _SETTINGS[name].model_fields, name)
            varied = {"memory_size"} if any(self.memory_sizes) else set()
            for key in table.keys() & (_AXES[name] | varied):
                raise ValueError(f"{key} is set by an axis, not among {name}'s settings")
        for method in self.methods:
            self._require_trainable(method)
        for attack in self.attacks:
            for seed in {min(self.seeds), max(self.seeds)}:
                self.attack_settings(attack, target="", seed=seed)
        EvaluationSettings(**self.evaluate)
        return self

    def _require_trainable(self, method: MethodEntry) -> None:
        for key in Split.model_fields.keys() & (method.model_extra or {}):
            raise ValueError(f"{key} belongs in splits, not among a method's settings")
        if method.models is None:
            for seed in self.train_seeds:
                self.train_settings(method, Split(), seed=seed)
            return
        retrained = {"adversarial", "denoise"}.intersection(self.defenses)
        is_varied = self.splits != (Split(),) or any(self.memory_sizes)
        if retrained or is_varied or len(self.datasets) * len(self.train_seeds) > 1:
            raise ValueError(
                f"{method.label} is already trained, so its grid takes one data set and no splits, "
                "memory sizes, training seeds or defenses that change training"
            )


_SETTINGS: dict[str, type[Frozen]] = {
    "train": TrainSettings,
    "attack": AttackSettings,
    "evaluate": EvaluationSettings,
}
_LISTS = {
    *("datasets", "methods", "splits", "memory_sizes", "train_seeds", "defenses"),
    *("attacks", "targets", "eps", "seeds"),
}
_AXES = {
    "train": {"method", "defense", "seed", "options"},
    "attack": {"method", "defense", "seed", "target", "eps"},
    "evaluate": {"defense"},
}


def _require_known(table: Table, known: Table, where: str) -> None:
    for key in table.keys() - known.keys():
        close = difflib.get_close_matches(key.lower(), known, 1)
        hint = f"did you mean {close[0]}" if close else "keys after a [table] belong to that table"
        raise ValueError(f"{where} has no setting {key!r}; {hint}")


def load_grid(path: str | Path, overrides: Sequence[str] = ()) -> Grid:
    """Each override is KEY=VALUE. Its paths start at the working folder, not at the file's."""
    path = Path(path)
    text = read_text(path, "a grid", MAX_FILE_BYTES)
    with reading(path, "a grid", "docs/sweeps.md shows its format."):
        content = _anchor(tomllib.loads(text), path.parent)
        check_format(path, content.pop("format", FORMAT), FORMAT)
        for override in overrides:
            for key, value in _anchor(_parse_override(override), Path()).items():
                content[key] = content.get(key, {}) | value if key in _SETTINGS else value
        _require_known(content, Grid.model_fields, "a grid")
        return Grid.model_validate(content)


def _parse_override(text: str) -> Table:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals and value):
        raise InputError(f"--set {text} must be KEY=VALUE, such as --set preset=quick.")
    is_list = key in _LISTS and "," in value and value[0] not in "[{\"'"
    items = [_as_toml(item.strip()) for item in value.split(",")]
    spelled = f"[{', '.join(items)}]" if is_list else _as_toml(value)
    with reading(f"--set {text}", "a setting", 'Write lists as TOML does: ["a", "b"].'):
        return tomllib.loads(f"{key} = {spelled}")


def _as_toml(text: str) -> str:
    """Bare words are quoted."""
    is_toml = re.fullmatch(r"""[\[{"'].*|true|false|-?\d+(\.\d+)?""", text)
    return text if is_toml else json.dumps(text, ensure_ascii=False)


def _anchor(content: Table, folder: Path) -> Table:
    """With every path made absolute, so that it holds on other machines too."""

    def place(text: str) -> str:
        return str((folder / Path(text).expanduser()).resolve())

    fixes: dict[str, Callable[[str], str]] = {
        **dict.fromkeys(("datasets", "source", "pood"), lambda text: anchored(text, folder)),
        **dict.fromkeys(("models", "labels"), place),
        "clip": lambda text: portable_clip(text, folder),
    }

    def walk(key: str, value: Any) -> Any:
        if isinstance(value, dict) and key != "options":  # a plug-in's names aren't ours
            return {inner: walk(inner, part) for inner, part in value.items()}
        if isinstance(value, list):
            return [walk(key, part) for part in value]
        return fixes[key](value) if key in fixes and isinstance(value, str) else value

    return walk("", content)
