"""What our ONNX files say about themselves, in `metadata_props`."""

import hashlib
import json
from collections.abc import Mapping

import onnx

from cil_export.common.errors import reading
from cil_export.common.files import check_format
from cil_export.common.options import NO_OPTIONS, OptionValues
from cil_export.common.settings import Defense, Frozen

FORMAT = 1
_PREFIX = "saecli."
CHECKSUM = f"{_PREFIX}weights_sha256"


class ModelMetadata(Frozen):
    class_names: tuple[str, ...]  # of the outputs, in order
    future_names: tuple[str, ...]  # of the classes that later tasks add
    task: int  # counted from 1
    method: str
    head: str
    features: str
    defense: Defense | None
    checkpoint: str  # SHA-256 of the file that it was exported from
    options: OptionValues = NO_OPTIONS  # the method's

    def to_properties(self) -> dict[str, str]:
        """Every value is JSON."""
        fields = {"format": FORMAT, **self.model_dump(exclude_defaults=True)}
        return {_PREFIX + name: json.dumps(value) for name, value in fields.items()}

    @classmethod
    def from_properties(cls, properties: Mapping[str, str], path: object) -> "ModelMetadata | None":
        if f"{_PREFIX}format" not in properties:
            return None
        check_format(path, properties[f"{_PREFIX}format"], FORMAT)
        with reading(path, "a saecli model", "Export it again."):
            stored = [name for name in cls.model_fields if _PREFIX + name in properties]
            return cls(**{name: json.loads(properties[_PREFIX + name]) for name in stored})


def properties_of(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def weights_checksum(model: onnx.ModelProto) -> str:
    total = hashlib.sha256()
    for tensor in model.graph.initializer:
        total.update(tensor.SerializeToString())
    return total.hexdigest()


def is_as_exported(model: onnx.ModelProto) -> bool:
    """True too for a file without our checksum."""
    stored = properties_of(model).get(CHECKSUM)
    return stored is None or stored == json.dumps(weights_checksum(model))


def stamp(model: onnx.ModelProto, properties: Mapping[str, str]) -> None:
    checksum = json.dumps(weights_checksum(model))
    onnx.helper.set_model_props(model, {**properties, CHECKSUM: checksum})
