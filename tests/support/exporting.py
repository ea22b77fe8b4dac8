"""For tests that need exported models, and show nothing about the exporter."""

import copy
import io
import warnings

import onnx
import torch

from tests.support import toy


def export_quickly(monkeypatch):
    """Through torch's older exporter, which takes a twentieth of the time."""
    monkeypatch.setattr("cil_export.export.trace", _trace)


def fake_generators(monkeypatch):
    """In place of a generator's export: a graph that adds what the module does to one image."""

    def export(module, pixels):
        image = torch.full((1, 3, toy.SIDE, toy.SIDE), 0.5)
        return toy.generator(
            255 * (copy.deepcopy(module).cpu().eval()(image) - image).detach().numpy()
        )

    monkeypatch.setattr("saecli.attacks.run.export_generator", export)


def _trace(module, sample, outputs):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            (sample[:2].contiguous(),),
            file,
            input_names=["images"],
            output_names=outputs,
            dynamic_axes={name: {0: "batch"} for name in ("images", *outputs)},
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())
