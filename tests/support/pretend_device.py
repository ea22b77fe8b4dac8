"""CUDA's rules for mixing devices, on the meta device, which is more lenient by itself."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

COPIES = {"copy_", "_to_copy", "index", "index_put", "index_put_"}
# These take a lone host number beside a device's tensor.
WITH_NUMBERS = {"add", "add_", "sub", "mul", "mul_", "div", "div_", "where", "masked_fill"}


class StrictDevice(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        name = function.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((arguments, named)) if torch.is_tensor(leaf)]
        strays = [t for t in tensors if t.is_cpu and (t.ndim or name not in WITH_NUMBERS)]
        if strays and any(tensor.is_meta for tensor in tensors) and name not in COPIES:
            raise RuntimeError(f"{function} mixes devices")
        has_padding = name == "avg_pool2d" and arguments[3:] and any(arguments[3])
        if has_padding and arguments[0].is_meta and arguments[0].stride(-3) == 1:
            raise RuntimeError("CUDA's gradient is wrong for a padded channels-last average")
        return function(*arguments, **named or {})
