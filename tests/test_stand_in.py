"""An attacker who has only the public backbone."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch
from onnx import helper, numpy_helper
from timm.models._hub import save_for_hf
from timm.models.vision_transformer import VisionTransformer
from torch import nn

import saecli
from saecli.models.onnx_file import OnnxFile
from saecli.workflows.audit import stand_in, transformer_copy
from tests.support import toy
from tests.support.exporting import export_quickly

BACKBONE = "--backbone timm:local-dir:public --steps 150"


class Templates(nn.Module):
    """A backbone whose features are those that the toy releases read."""

    def __init__(self, is_blind):
        super().__init__()
        self.pretrained_cfg = {"mean": (0.5,) * 3, "std": (1,) * 3}
        self.layer = nn.Conv2d(3, len(toy.NAMES), toy.SIDE, bias=False)
        weights = torch.tensor(toy.TEMPLATES - 128).permute(0, 3, 1, 2) / 255
        self.layer.weight.data = (0 if is_blind else 4) * weights.float().contiguous()

    def forward(self, images):
        return self.layer(images).flatten(1)


@pytest.fixture
def team(audit, monkeypatch):
    export_quickly(monkeypatch)
    monkeypatch.setattr(
        "cil_export.networks.backbones._create", lambda name, **_: Templates("blind" in name)
    )
    shutil.move("images", "test")
    Path("images").mkdir()
    shutil.move("test", "images/test")
    toy.write_folders(toy.images(14, seed=5), "images/train")


@pytest.mark.slow
def test_every_release_is_judged_on_its_own_classes_and_the_stand_in_on_none(ask, team):
    found = ask(f"{BACKBONE} --max-asr 0.3 --min-clean-accuracy 0.5", expect=1)
    judged = {
        (claim["threat"]["goal"]["classes"][0], claim["release"])
        for claim in found["claims"]
        if claim["threat"]
    }
    assert judged == {(c, name) for name, count in toy.SEQUENCE.items() for c in toy.NAMES[:count]}
    assert {claim["release"] for claim in found["claims"]} == set(toy.SEQUENCE)
    assert "no release, but the public backbone timm:local-dir:public and 60 images" in found["out"]

    (result,) = (own for own in found["results"] if own["target"] == "apple")
    delta, images = saecli.load_perturbation(result["perturbation"]), toy.images()
    assert delta.facts.surrogate_sha256 == result["models"][0]["sha256"]
    others = toy.pixels_of(images)[images.labels != 5].astype(float)
    answers = toy.nearest((others + 255 * delta.delta.transpose(1, 2, 0)).round().clip(0, 255), 6)
    assert result["models"][-1]["asr"] == pytest.approx((answers == 5).mean(), abs=0.011)
    assert result["models"][-1]["asr"] > 0.5


@pytest.mark.slow
def test_a_small_budget_passes_and_a_lone_release_is_enough(ask, team):
    for name in "v1.onnx", "v2.onnx":
        Path("models", name).unlink()
    found = ask(f"{BACKBONE} --eps 1 --target apple --max-asr 0.5")
    assert [claim["release"] for claim in found["claims"]] == ["v10.onnx"]
    assert [own["release"] for own in found["recalls"]] == ["v10.onnx"]
    assert "Making the attacker's stand-in" in found["err"]
    assert "Making" not in ask(f"{BACKBONE} --eps 1 --target apple --max-asr 0.5")["err"]
    assert "only one" in ask(f"{BACKBONE} --max-accuracy-drop 0.5", expect=2)["err"]


@pytest.mark.slow
def test_an_update_is_judged_by_a_stand_in_that_has_its_new_classes(cli, team):
    Path("models/v10.onnx").unlink()
    flags = "--dataset images --pood pood --clip none --json u.json --attack-steps 100 --steps 100"
    limit = "--backbone timm:public --eps 1 --target apple --max-asr 0.5"
    cli(f"update models {flags} {limit}", expect=None)
    (claim,) = (own for own in json.loads(Path("u.json").read_text())["claims"] if own["threat"])
    assert (claim["release"], claim["status"]) == ("v3.onnx", "passed")


def test_a_stand_in_that_guesses_proves_nothing(ask, team):
    found = ask("--backbone timm:blind --eps 1 --max-asr 0.5 --allow-weak-attack", expect=3)
    assert "would prove nothing" in found["blockers"][0]["detail"]


@pytest.mark.slow
def test_a_release_that_has_dropped_a_class_is_no_pass(ask, team):
    toy.model("models/v10.onnx", 2)
    flags = f"{BACKBONE} --eps 1 --target cloud --max-asr 0.5 --trust-order"
    assert "cloud is not among the learned classes of v10" in ask(flags, expect=3)["out"]


def test_it_never_learns_a_test_image(team, cli):
    shutil.rmtree("images/train/road")
    shutil.copytree("images/test/road", "images/train/road")
    said = cli(f"audit models --dataset images --pood pood {BACKBONE}", expect=2).err
    assert "no image of road beside the test images" in " ".join(said.split())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (BACKBONE, "--informed, or a --dataset with a training split"),
        (f"{BACKBONE} --max-sasr 0.3", "as a release"),
        (f"{BACKBONE} --baseline a.json", "as a release"),
        (f"{BACKBONE} --leaked v2.onnx", "not --leaked"),
        ("--backbone resnet18", "pretrained"),
    ],
)
def test_what_would_mean_something_else_is_refused(cli, audit, flags, words):
    said = cli(f"audit models --dataset images --pood pood {flags}", expect=2).err
    assert words in " ".join(said.split())


@pytest.mark.slow
def test_a_real_timm_network_becomes_a_stand_in_of_the_releases_size(audit):
    Path("public").mkdir()
    save_for_hf(timm.create_model("test_resnet"), "public", safe_serialization=True)
    models, train = saecli.find_models("models"), toy.images(3, seed=5)
    given = train, 2, toy.images(), Path("out"), "cpu", lambda event: None
    spec, photos = stand_in.stand_in("timm:local-dir:public", models, *given)
    assert OnnxFile.read(spec.path).metadata.class_names == toy.NAMES
    assert np.bincount(photos.labels).tolist() == [2] * 6
    assert [path.name for path in spec.path.parent.glob("[!.]*")] == [stand_in.FILE]


def add_attention(path):
    """Over a single token, so that no answer changes."""
    model = onnx.load(path)
    model.graph.node[-1].output[0] = "plain"
    model.graph.initializer.append(numpy_helper.from_array(np.array([1]), "axis"))
    model.graph.node.extend(
        [
            helper.make_node("Unsqueeze", ["plain", "axis"], ["token"]),
            helper.make_node("ReduceMean", ["token"], ["affinity"], axes=[2]),
            helper.make_node("Softmax", ["affinity"], ["weights"], axis=2),
            helper.make_node("MatMul", ["weights", "token"], ["mixed"]),
            helper.make_node("Squeeze", ["mixed", "axis"], ["z"]),
        ]
    )
    onnx.save(model, path)


@pytest.mark.slow
def test_an_inherited_limit_says_what_it_couldnt_test_across_a_change_to_a_transformer(ask):
    add_attention("models/v10.onnx")
    flags = "--eps 1 --target bicycle --steps 150"
    found = ask(f"{flags} --max-asr 0.5", expect=3)
    assert "v10.onnx is a transformer" in found["out"] and "couldn't test" in found["out"]
    assert "Passed only by" in ask(f"{flags} --max-asr 0.5 --allow-weak-attack")["out"]
    ask(f"{flags} --max-direct-asr 0.5")
    add_attention("models/v1.onnx")
    ask(f"{flags} --max-asr 0.5 --judge last")
    assert json.loads(Path("a.json").read_text())["results"][0]["models"][0]["has_attention"]


def test_a_fitted_row_that_matches_a_public_one_becomes_it():
    generator = torch.Generator().manual_seed(0)
    features, (*public, own) = torch.randn(500, 16, generator=generator), torch.eye(16)[:7] * 3
    taught = torch.stack([public[4], public[1], 0.3 * public[1] + own])
    others = -taught.sum(0) / 9  # so that the mean logit is nothing
    logits = features @ torch.cat([taught, others.expand(9, -1)]).T
    rows = transformer_copy.fitted_rows(features, logits + 7, torch.stack(public))
    assert torch.equal(rows[:2], taught[:2])
    assert torch.allclose(rows[2], 3 * taught[2] / taught[2].norm(), atol=0.15)


@pytest.mark.slow
def test_the_inherited_attacker_of_a_transformer_gets_a_public_one(ask, monkeypatch):
    def network(size):
        made = VisionTransformer(size, 24, num_classes=9, embed_dim=8, depth=1, num_heads=1)
        made.pretrained_cfg = {"mean": (0.5,) * 3, "std": (0.5,) * 3}
        return made

    add_attention("models/v10.onnx")
    for path in Path("models").glob("*.onnx"):  # so that they take photos
        model = onnx.load(path)
        model.graph.node[0].input[0] = "small"
        pool = helper.make_node(
            "AveragePool", ["x"], ["small"], kernel_shape=[6, 6], strides=[6, 6]
        )
        model.graph.node.insert(0, pool)
        for side in model.graph.input[0].type.tensor_type.shape.dim[2:]:
            side.dim_value = 96
        onnx.save(model, path)
    flags = "--eps 1 --target bicycle --steps 4 --resize squash --trust-preprocessing"
    monkeypatch.setattr(transformer_copy, "PUBLIC_TRANSFORMER", "unknown")
    assert "The attacker goes without" in " ".join(ask(flags)["err"].split())
    monkeypatch.setattr(transformer_copy, "_public_network", network)
    found = ask(flags)
    assert "SAE+, on a public transformer" in found["results"][0]["support"]["attacks"]
    (copy,) = Path("sae-audit").rglob("copy.onnx")
    made_on = {
        saecli.load_perturbation(path).facts.surrogate_sha256
        for path in Path("sae-audit/perturbations").glob("*.safetensors")
    }
    assert OnnxFile.read(copy).sha256 in made_on
