"""Versioned safetensors files: named groups of tensors, and facts as JSON."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from cil_export.common.errors import reading
from cil_export.common.files import check_format, require_checksum, write_atomically
from cil_export.common.keys import key_of

FORMAT = 1
_REMEDY = "Delete it, and that work will be done again."

Groups = dict[str, dict[str, Tensor]]


def save_groups(path: Path, groups: Mapping[str, Mapping[str, Tensor]], **facts: Any) -> None:
    tensors = {
        f"{group}/{name}": tensor.detach().cpu().contiguous()
        for group, members in groups.items()
        for name, tensor in members.items()
    }
    facts = {"format": FORMAT, **facts}
    facts["checksum"] = _checksum(tensors, facts)
    # One metadata entry, because safetensors writes several in no fixed order.
    write_atomically(path, save(tensors, {"saecli": json.dumps(facts)}))


def load_groups(path: Path) -> tuple[Groups, dict[str, Any]]:
    with reading(path, "a saecli checkpoint", _REMEDY), safe_open(path, "pt") as file:
        facts = json.loads(file.metadata()["saecli"])
        check_format(path, facts["format"], FORMAT)
        # Copies, since Windows can't replace or delete a file while it is mapped.
        tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        require_checksum(path, facts.pop("checksum", None), _checksum(tensors, facts), _REMEDY)
        groups: Groups = defaultdict(dict)
        for key, tensor in tensors.items():
            group, name = key.split("/", 1)
            groups[group][name] = tensor
    return groups, facts


def _checksum(tensors: Mapping[str, Tensor], facts: Mapping[str, Any]) -> str:
    total = hashlib.sha256(key_of(facts).encode())
    for name, tensor in sorted(tensors.items()):
        total.update(f"{name}{tensor.dtype}{list(tensor.shape)}".encode())
        total.update(tensor.flatten().view(torch.uint8).numpy().data if tensor.numel() else b"")
    return total.hexdigest()
