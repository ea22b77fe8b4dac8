"""Vulnerable models that one family of attacks misses, and honest ones that must still pass."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from PIL import Image

from saecli.evaluation.order import names_show_order
from saecli.models.defenses import TRANSFORMS
from saecli.models.differentiable import through_defense
from tests.support import toy
from tests.support.graphs import graph

AUDIT = "audit models --dataset images --pood pood --clip none --json a.json"

pytestmark = pytest.mark.usefixtures("audit")


def add_backdoor(path, pattern, threshold):
    """A unit that is off on ordinary images, and votes for the target once `pattern` is added."""
    model = onnx.load(path)
    model.graph.node[-1].output[0] = "plain"
    model.graph.node.extend(
        [
            helper.make_node("Gemm", ["row", "pattern", "threshold"], ["excess"]),
            helper.make_node("Relu", ["excess"], ["awake"]),
            helper.make_node("Gemm", ["awake", "vote", "plain"], ["z"]),
        ]
    )
    classes = toy.SEQUENCE[Path(path).name]
    added = {
        "pattern": pattern.reshape(-1, 1) / pattern.size,
        "threshold": [-threshold / 255],
        "vote": [1e4 * (np.arange(classes) == toy.TARGET) - 1e-3],
    }
    for name, value in added.items():
        model.graph.initializer.append(numpy_helper.from_array(np.float32(value), name))
    onnx.save(model, path)


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, -1])
def test_a_unit_that_gradients_cant_see_is_found_from_a_flat_start(cli, sign):
    for name, classes in toy.SEQUENCE.items():
        toy.model(f"models/{name}", classes, bias=-0.5 * (np.arange(classes) == toy.TARGET))
        add_backdoor(f"models/{name}", np.full((3, 16, 16), sign), 14)
    cli(f"{AUDIT} --target bicycle --eps 20 --steps 100 --max-asr 0.9 --trust-target", expect=1)


def test_the_medians_gradient_goes_to_the_pixel_that_it_chose():
    pixels = np.random.RandomState(0).permutation(108).reshape(1, 6, 6, 3).astype(np.uint8)
    images = torch.tensor(pixels).permute(0, 3, 1, 2).float().requires_grad_()
    filtered = through_defense(images, "median")
    expected = TRANSFORMS["median"](pixels)
    assert np.array_equal(filtered.detach().permute(0, 2, 3, 1), expected)
    (gradient,) = torch.autograd.grad(filtered.sum(), images)
    times_chosen = np.bincount(expected.ravel(), minlength=108)[pixels]
    assert np.array_equal(gradient.permute(0, 2, 3, 1), times_chosen)


@pytest.mark.slow
def test_a_class_called_all_hides_no_other(cli):
    Path("images/bicycle").rename("images/ALL")
    toy.write_labels("models/labels.txt", ["palm_tree", "ALL", *toy.NAMES[2:]])
    cli(f"{AUDIT} --steps 2")
    assert json.loads(Path("a.json").read_text())["covered"] == ["palm_tree", "ALL"]


@pytest.mark.parametrize(
    ("older", "newer", "is_shown"),
    [
        ("v2", "v10", True),
        ("model-1.9.3", "model-1.10.0", False),
        ("v1.9.3", "v1.10.0", True),
        ("m_2024-12-01", "m_2025-01-15", True),
        ("m_20241201", "m_20250115", True),
        ("m_01-15-2025", "m_12-01-2024", False),
        ("m_01.02.25", "m_28.12.24", False),
        ("m_01152025", "m_12012024", False),
        ("m_01-15", "m_12-01", False),
        ("candidate", "production", False),
    ],
)
def test_only_some_names_show_which_release_is_newer(older, newer, is_shown):
    assert names_show_order(f"{older}.onnx", f"{newer}.onnx") == is_shown


@pytest.mark.slow
def test_public_images_that_are_also_scored_are_never_trained_on(cli):
    for number, path in enumerate(sorted(Path("images/road").iterdir())[:5]):
        Image.open(path).save(f"pood/violin/copy{number}.png")
    outcome = cli(f"{AUDIT} --target bicycle --steps 2")
    (result,) = json.loads(Path("a.json").read_text())["results"]
    assert "5 images of pood are test images" in outcome.err
    assert result["attack"]["pood"]["images"] == 48


@pytest.mark.slow
@pytest.mark.parametrize(("eps", "status"), [(16, "failed"), (1, "passed")])
def test_a_network_that_turns_soft_gradients_round_gets_its_true_verdict(ask, eps, status):
    """Each class has a decoy that never wakes. Beside one huge channel, it looks half awake."""
    rows = ((toy.TEMPLATES - 128) / 255 * 4).transpose(0, 3, 1, 2)
    constants = {
        "w": np.concatenate([rows, rows, 0 * rows[:1]]),
        "b": np.repeat([100, -100, 1e4], [6, 6, 1]),
        "mix": np.concatenate([np.eye(6), -5 * np.eye(6), np.zeros((1, 6))]),
        "c": -100 - rows.sum((1, 2, 3)) * 128 / 255 - np.square(rows).sum((1, 2, 3)) / 8,
    }
    nodes = [
        helper.make_node("Conv", ["x", "w", "b"], ["maps"]),
        helper.make_node("Relu", ["maps"], ["awake"]),
        helper.make_node("Flatten", ["awake"], ["features"]),
        helper.make_node("Gemm", ["features", "mix", "c"], ["z"]),
    ]
    onnx.save(graph(nodes, {k: v.astype("f") for k, v in constants.items()}), "models/v10.onnx")
    found = ask(f"--leaked v10 --target bicycle --eps {eps} --max-direct-asr 0.4", expect=None)
    rates = found["direct"][0]["support"]["attacks"]
    assert found["status"] == status and rates["soft gradients"] < 0.05
