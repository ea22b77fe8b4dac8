"""Versioned safetensors files: named groups of tensors, and facts as JSON."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from cil_export.common.errors import reading
from cil_export.common.files import check_format, write_atomically

FORMAT = 1

Groups = dict[str, dict[str, Tensor]]


def save_groups(path: Path, groups: Mapping[str, Mapping[str, Tensor]], **facts: Any) -> None:
    tensors = {
        f"{group}/{name}": tensor.detach().cpu().contiguous()
        for group, members in groups.items()
        for name, tensor in members.items()
    }
    # One metadata entry, because safetensors writes several in no fixed order.
    write_atomically(path, save(tensors, {"saecli": json.dumps({"format": FORMAT, **facts})}))


def load_groups(path: Path) -> tuple[Groups, dict[str, Any]]:
    groups: Groups = defaultdict(dict)
    with (
        reading(path, "a saecli checkpoint", "Delete it, and that work will be done again."),
        safe_open(path, "pt") as file,
    ):
        facts = json.loads(file.metadata()["saecli"])
        check_format(path, facts["format"], FORMAT)
        for key in file.keys():  # noqa: SIM118 (not a dict)
            group, name = key.split("/", 1)
            groups[group][name] = file.get_tensor(key)
    return groups, facts
