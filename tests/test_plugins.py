import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import saecli
from cil_export.catalogue import METHODS
from saecli.attacks.catalogue import ATTACKS
from tests.support import toy
from tests.support.sequences import same, train

EXAMPLE = Path(__file__).parents[1] / "examples/plugin"
GRID = """
datasets = "images"
methods = "LwF"
splits = { tasks = 2 }
attacks = "PGD"
targets = 1
pood = "pood"
preset = "quick"
train = { backbone = "resnet8", image_size = 16, epochs = 2 }
attack = { steps = 5 }
"""


def run(words, expect=0):
    environment = os.environ | {"PYTHONPATH": "site", "COLUMNS": "200"}
    command = [sys.executable, "-m", "saecli", *words.split()]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == expect, done.stderr
    return done.stdout + done.stderr


def test_the_example_installs_and_works_like_a_built_in(cli, audit):
    offline = ["--no-index", "--no-build-isolation", "--no-deps", "--target", "site"]
    source = shutil.copytree(EXAMPLE, "source")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", *offline, f"./{source}"], check=True
    )
    assert "pgd" in run("attack --help") and "lwf" in run("train-cil --help")
    Path("grid.toml").write_text(GRID)
    run("sweep grid.toml")
    assert "Universal PGD" in Path("sae-sweep/grid.csv").read_text()
    run(
        "attack --model models --pood pood --target bicycle --method pgd --steps 40 --out "
        "d.safetensors"
    )

    # This process has no such plug-in.
    outcome = cli("evaluate models --dataset images --delta d.safetensors --json r.json")
    assert (
        "Attack: Universal PGD" in outcome.out
        and json.loads(Path("r.json").read_text())["sasr"] > 0.8
    )
    assert (
        "install the plug-in"
        in cli("attack --model models --target bicycle --method pgd", expect=2).err
    )

    Path("site/saecli_example/pgd.py").write_text("import missing_library")
    assert "plug-in 'pgd' (saecli_example.pgd:PGD) is broken" in run(
        "attack --model models --target bicycle --method pgd", expect=2
    )
    assert "pgd" in run("attack --help")
    run("evaluate models --dataset images --delta d.safetensors")


@pytest.fixture(autouse=True)
def forgetful(monkeypatch):
    for registry in (ATTACKS, METHODS):
        monkeypatch.setattr(registry, "registered", {})


def test_a_registered_attack_gets_only_what_it_names():
    def build(settings, pool):
        brightness = saecli.Term("light", 1, lambda images, _: -images.mean((1, 2, 3)))
        return saecli.Universal([brightness], pool.size, settings)

    saecli.register_attack("brighten", saecli.Attack("Brighten", build, saecli.Recipe(8, 0.1, 9)))
    model = saecli.find_models(toy.model("m.onnx", ending="ArgMax"), labels=toy.NAMES)[0]
    settings = saecli.AttackSettings(target="road", method="brighten", augment=False)
    assert (saecli.attack(model, toy.pood(), settings).levels == 32).all()
    with pytest.raises(saecli.InputError, match="asks for 'later_models'"):
        saecli.register_attack(
            "cheat", saecli.Attack("Cheat", lambda later_models: 0, saecli.Recipe(8, 1))
        )
    with pytest.raises(saecli.InputError, match="a name that saecli doesn't use"):
        saecli.register_attack("sae", ATTACKS["brighten"])


def test_a_method_with_its_own_first_loss_never_gets_anothers_first_task():
    class Smoothed(saecli.Method):
        def first_loss(self, images, labels):
            return torch.nn.functional.cross_entropy(
                self.network(images).logits, labels, label_smoothing=0.3
            )

    saecli.register_method("smoothed", Smoothed)

    def first(name, folder, shared):
        return train(folder, method=name, stop_after=1, first_tasks=shared).load_task(0).method

    plain, own = (first(name, name, Path("shared")) for name in ("replay", "smoothed"))
    assert not same(plain, own) and same(own, first("smoothed", "alone", None))


def test_released_names_still_work():
    io = saecli.Feeding(mean=0.5)
    (spec,) = saecli.find_models(toy.model("m.onnx"), feeding=io)
    assert spec.feeding == spec.io == saecli.ModelIO(mean=0.5)
