"""Whether a retrained ResNet-18 stays robust as int8, as float16, and exported again from torch.

python -m benchmarks.production MODEL CHECKPOINT DATASET POOD --labels FILE --targets a,b [--eps 8]

CHECKPOINT is the state dictionary of the timm network that MODEL was retrained from. Each form gets
an informed audit of its own. `--plain` adds an ordinary release, for comparison.
"""

import argparse
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
import timm
import torch
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from safetensors.torch import load_file

import saecli
from benchmarks.own_loop import NORMALISE
from benchmarks.plain import Release
from cil_export.common.allocator import keep_freed_memory

IO = saecli.ModelIO(resize="squash", problem_type="single-label")


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, images):
        self.batches = iter(images.split(16))

    def get_next(self):
        batch = next(self.batches, None)
        return None if batch is None else {"images": batch.contiguous().numpy()}


def forms(given, images, folder):
    paths = [folder / f"{name}.onnx" for name in ("retrained", "int8", "float16", "exported")]
    shutil.copy(given.model, paths[0])
    quantization.quantize_static(paths[0], paths[1], Calibration(images), per_channel=True)
    onnx.save(convert_float_to_float16(onnx.load(paths[0]), keep_io_types=True), paths[2])
    weights = load_file(given.checkpoint)
    module = timm.create_model("resnet18", num_classes=len(weights["fc.bias"]))
    module.load_state_dict(weights)
    whole = torch.nn.Sequential(NORMALISE, saecli.to_torch(paths[0], module)).eval()
    axes = {"input_names": ["images"], "dynamic_axes": {"images": {0: "batch"}}}
    torch.onnx.export(whole, (images[:1],), paths[3], dynamo=False, **axes)
    return paths


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "checkpoint", "dataset", "pood", "--labels", "--targets", "--plain"):
        parser.add_argument(name)
    parser.add_argument("--eps", type=int, default=8)
    parser.add_argument("--max-direct-asr", type=float, default=0.2)
    given = parser.parse_args()
    keep_freed_memory()
    train, test = (saecli.load_images(given.dataset, split) for split in ("train", "test"))
    (spec,) = saecli.find_models(given.model, labels=given.labels, io=IO)
    paths = forms(given, Release(spec).read(train.sample(256, 0)), folder)
    for path in [*map(Path, filter(None, [given.plain])), *paths]:
        found = saecli.audit(
            saecli.find_models(path, labels=given.labels, io=IO),
            *(test, saecli.load_images(given.pood, "train")),
            saecli.AttackSettings(eps=given.eps, clip="none"),
            saecli.AuditSettings(targets=given.targets.split(",")),
            gate=saecli.Gate(max_direct_asr=given.max_direct_asr),
            informed=train,
            out=folder / "audit",  # one store, so a δ for one form is tried on the next
        )
        rates = ", ".join(f"{result.target} {result.sasr:.1%}" for result in found.direct)
        accuracy = found.direct[0].models[0].clean_accuracy
        print(f"{path.stem}: {found.status}; accuracy {accuracy:.1%}; {rates}", flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(Path(temporary))
