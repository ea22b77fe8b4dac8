"""A PyCIL checkpoint as named tensors, each of which must be accounted for."""

import os
import re
from pathlib import Path

from torch import Tensor

from cil_export.common.errors import InputError, reading
from cil_export.common.weights_only import load_weights
from cil_export.settings import MethodName

# Heads that only serve training, and the one that PyCIL's backbones carry and never call.
_UNUSED = re.compile(r"(aux_fc|fe_fc|oldfc|convnet\.fc|convnets\.\d+\.fc)\.(weight|bias)")

_HOLDERS = ("model_state_dict", "state_dict", "model", "network", "net")
_METHODS_BY_KEY: dict[str, tuple[MethodName, ...]] = {
    "TaskAgnosticExtractor.": ("memo",),
    "bias_layers.": ("bic",),
    "fc.sigma": ("podnet",),
    "aux_fc.": ("der",),
    "fe_fc.": ("foster",),
    "convnets.": ("der", "foster"),
}


class PyCilCheckpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path, "a PyCIL checkpoint", "Give what save_checkpoint or torch.save wrote."):
            content = load_weights(path)
            if not isinstance(content, dict):
                raise ValueError(f"it holds a {type(content).__name__}, not named weights")
            task = content.get("tasks")
            self.task = task if isinstance(task, int) else None
            tensors = _named_tensors(content)
        # Those that could have written these keys; empty for the plain network of several.
        self.methods = next(
            (
                methods
                for prefix, methods in _METHODS_BY_KEY.items()
                if any(key.startswith(prefix) for key in tensors)
            ),
            (),
        )
        self.unread = {key: value for key, value in tensors.items() if not _UNUSED.fullmatch(key)}

    def refusal(self, cause: str) -> InputError:
        return InputError(f"{self.path} can't be imported: {cause}.")

    def find(self, pattern: str) -> list[str]:
        return [key for key in self.unread if re.fullmatch(pattern, key)]

    def rows(self, key: str) -> int:
        if key not in self.unread or self.unread[key].ndim != 2:
            raise self.refusal(f"it has no matrix {key}")
        return len(self.unread[key])

    def read_into(self, destination: Tensor, key: str) -> None:
        if key not in self.unread:
            raise self.refusal(f"it lacks {key}")
        value = self.unread.pop(key)
        if value.shape != destination.shape:
            raise self.refusal(f"{key} is {list(value.shape)}, not {list(destination.shape)}")
        if not value.isfinite().all():
            raise self.refusal(f"{key} holds NaN or infinite values")
        destination.detach().copy_(value)

    def require_all_read(self) -> None:
        if left := [key for key in self.unread if not key.endswith(".num_batches_tracked")]:
            more = f" and {len(left) - 5} more" if len(left) > 5 else ""
            raise self.refusal(
                f"none of the nine methods has {', '.join(left[:5])}{more}, "
                "and leaving weights out could change the answers"
            )


def _named_tensors(content: dict) -> dict[str, Tensor]:
    if holder := next((key for key in _HOLDERS if isinstance(content.get(key), dict)), None):
        content = content[holder]
    elif isinstance(content.get("convnet"), dict):  # the survey's files of the first task
        parts = ("convnet", "fc")
        content = {f"{part}.{key}": value for part in parts for key, value in content[part].items()}
    if others := [key for key, value in content.items() if not isinstance(value, Tensor)]:
        raise ValueError(f"its entry {others[0]!r} is no tensor")
    # DataParallel and torch.compile add theirs at any depth.
    keys = [re.sub(r"(?<![^.])(module|_orig_mod)\.", "", key) for key in content]
    # The head and the backbone part ways at once, so whatever all keys share is a wrapper's.
    shared = os.path.commonprefix(keys)  # noqa: RUF071
    start = shared.rfind(".") + 1 if any(".fc." in key for key in keys) else 0
    return {key[start:]: value for key, value in zip(keys, content.values(), strict=True)}
