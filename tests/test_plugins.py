import hashlib
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch

import saecli
from cil_export.catalogue import METHODS
from cil_export.checkpoints import Checkpoints
from cil_export.common.registry import source_digest
from cil_export.export import describe, export_sequence
from saecli.attacks.catalogue import ATTACKS
from saecli.workflows.sweep.grid import load_grid
from tests.support import toy
from tests.support.exporting import export_quickly
from tests.support.grids import read_csv
from tests.support.sequences import batches, same, train

EXAMPLE = Path(__file__).parents[1] / "examples/plugin"
GRID = """
datasets = "images"
methods = { method = "LwF", options.weight = 1 }
splits = { tasks = 2 }
attacks = "PGD"
targets = 1
pood = "pood"
preset = "quick"
train = { backbone = "resnet8", image_size = 16, epochs = 2 }
attack = { steps = 5 }
"""


def help_of(command):
    path = f"site{os.pathsep}{EXAMPLE.parents[1]}"  # this checkout, whichever is installed
    environment = os.environ | {"PYTHONPATH": path, "COLUMNS": "200"}
    words = [sys.executable, "-m", "saecli", command, "--help"]
    return subprocess.check_output(words, env=environment, text=True)


@contextmanager
def installed():
    """What is in ./site, as a new process would find it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path("site").resolve())
        for registry in (ATTACKS, METHODS):
            patch.setattr(registry, "registered", {})
            patch.setattr(registry, "installed", type(registry).installed.func(registry))
        yield
    for name in [name for name in sys.modules if name.startswith("saecli_example")]:
        del sys.modules[name]


@pytest.mark.slow
def test_the_example_installs_and_works_like_a_built_in(cli, audit, monkeypatch):
    export_quickly(monkeypatch)
    offline = ["--no-index", "--no-build-isolation", "--no-deps", "--target", "site"]
    source = shutil.copytree(EXAMPLE, "source")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", *offline, f"./{source}"], check=True
    )
    assert "pgd" in help_of("attack") and "lwf" in help_of("train-cil")
    Path("grid.toml").write_text(GRID)
    attack = "attack --model models --pood pood --target bicycle --method pgd"
    with installed():
        cli("sweep grid.toml")
        cli(f"{attack} --steps 40 --out d.safetensors")
    (row,) = read_csv()
    assert (row["attack"], row["method"]) == ("Universal PGD", "lwf, weight 1")
    assert json.loads(row["method_options"]) == {"temperature": 2, "weight": 1}

    # Now it is uninstalled.
    outcome = cli("evaluate models --dataset images --delta d.safetensors --json r.json")
    assert (
        "Attack: Universal PGD" in outcome.out
        and json.loads(Path("r.json").read_text())["sasr"] > 0.8
    )
    assert "install the plug-in" in cli(attack, expect=2).err

    Path("site/saecli_example/pgd.py").write_text("import missing_library")
    assert "pgd" in help_of("attack")
    with installed():
        assert "plug-in 'pgd' (saecli_example.pgd:PGD) is broken" in cli(attack, expect=2).err
        cli("evaluate models --dataset images --delta d.safetensors")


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


def test_an_attack_has_typed_options_and_reads_a_layer_by_name(cli, audit):
    seen = []

    class Options(saecli.Frozen):
        layer: str = "hidden"
        weight: float = 1

    def build(settings, pool, model, options):
        model.read_layers(options.layer)

        def loss(images, indices):
            (layer,) = model.answer(images).layers
            seen.append((options.weight, images, layer))
            return layer.flatten(1).mean(1)

        return saecli.Universal([saecli.Term("layer", options.weight, loss)], pool.size, settings)

    recipe = saecli.Recipe(4, 0.01, steps=1)
    saecli.register_attack("layered", saecli.Attack("Layered", build, recipe, own_options=Options))
    command = "attack --model models --pood pood --target bicycle --method layered --out made"
    Path("made").mkdir()
    Path("saecli.toml").write_text('[attack]\noption = ["layer=centred", "weight=2"]')
    cli(command)
    weight, images, layer = seen[-1]
    assert weight == 2 and torch.allclose(layer, images - 128 / 255)
    assert "no tensor 'deep'" in cli(f"{command} --option layer=deep", expect=2).err
    assert "weight" in cli(f"{command} --option weight=heavy", expect=2).err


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


class Scaled(saecli.Method):
    class Options(saecli.Frozen):
        scale: float = 1
        clip: str = "a"

    def first_loss(self, images, labels):
        return super().first_loss(images, labels) * self.options.scale


@pytest.mark.slow
def test_options_reach_the_method_and_its_files(cli):
    saecli.register_method("scaled", Scaled)
    toy.write_folders(toy.images(5), "data")
    command = "train-cil --dataset data --method scaled --backbone resnet8 --tasks 1 --epochs 1"
    assert "scaled has scale 0.0, clip b" in cli(f"{command} --option scale=0 --option clip=b").err
    cli(f"{command} --run plain")
    zero, plain = (Checkpoints(Path(run, "checkpoints")) for run in ("sae-run", "plain"))
    assert not zero.load_task(0).method.network.head.bias.any()
    assert plain.load_task(0).method.network.head.bias.any()
    assert describe(plain.plan(), 0, plain.path(0)).to_properties()["saecli.options"] == json.dumps(
        {"scale": 1.0, "clip": "a"}
    )
    cli(f"{command} --run plain --option scale=1.0")
    for flags, cause in [
        ("--option scale=2", "holds a run with options"),
        ("--option scale=big", "scale: Input should be a valid number"),
        ("--option scal=2", "no option 'scal' for scaled. It has scale, clip"),
        ("--option scale", "must be NAME=VALUE"),
    ]:
        assert cause in " ".join(cli(f"{command} {flags}", expect=2).err.split())
    assert (
        len({saecli.TrainSettings(method="scaled", options={"scale": n}) for n in (1, 1, 2)}) == 2
    )


def sequence_keys(methods):
    Path("grid.toml").write_text(GRID.replace('"PGD"', '"uap"'))
    grid = load_grid("grid.toml", [f"methods={methods}"])
    return [row.cell.victim.key for row in saecli.sweep(grid, dry_run=True)]


def test_a_sweep_tells_options_apart_by_their_values(audit):
    saecli.register_method("scaled", Scaled)
    entries = [
        f'{{method="scaled", options.{text}}}' for text in ("scale=1", 'clip="a"', "scale=2")
    ]
    default, spelled_out, other = sequence_keys(f"[{', '.join(entries)}]")
    assert default == spelled_out != other


NOTEBOOK = """
import saecli
def make(weight):
    class Mine(saecli.Method):
        def first_loss(self, images, labels):
            return weight * super().first_loss(images, labels)
    return Mine
Mine = make(5)
"""


def from_notebook(text=NOTEBOOK):
    exec(text, namespace := {"__name__": "notebook"})
    return namespace["Mine"]


def test_code_that_no_file_settles_counts_as_new_except_in_a_worker(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("factory.py").write_text(NOTEBOOK)
    make = import_module("factory").make
    methods = [from_notebook(), from_notebook(), make(1), make(2)]
    digests = [source_digest(method) for method in methods]
    assert len(set(digests)) == 4 and digests == [source_digest(method) for method in methods]
    pickling = pytest.importorskip("ray.cloudpickle")
    build = eval("lambda: 1")
    assert source_digest(build) == source_digest(pickling.loads(pickling.dumps(build)))


def test_an_edited_method_neither_resumes_nor_reuses_its_old_work(audit, monkeypatch):
    saecli.register_method("mine", from_notebook())
    settings = {"method": "mine", "stop_after": 1, "first_tasks": Path("shared")}
    old, keys = train("old", **settings), sequence_keys("mine")
    train("old", **settings)

    saecli.register_method("mine", from_notebook(NOTEBOOK.replace("make(5)", "make(0)")))
    with pytest.raises(saecli.InputError, match="code of mine has changed"):
        train("old", **settings)
    assert not same(old.load_task(0).method, train("new", **settings).load_task(0).method)
    assert sequence_keys("mine") != keys
    monkeypatch.setattr("cil_export.export.to_onnx", lambda *arguments: b"")  # takes seconds
    export_sequence(old.folder, Path("models-old"), (events := []).append)
    assert "code of mine has changed" in events[0].text

    plan = json.loads(old.plan_path.read_text())
    del plan["source"]  # as in a plan of the first release
    old.plan_path.write_text(json.dumps(plan))
    assert train("old", **settings).plan().source == source_digest(METHODS["mine"])


def test_a_file_counts_with_the_users_files_that_it_imports(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    body = "import torch, saecli\nclass M(saecli.Method):\n  def grow(self): super().grow()\n"
    Path("lone_method.py").write_text(body)
    Path("split_method.py").write_text(f"from method_weights import WEIGHT\n{body}")
    Path("method_weights.py").write_text("WEIGHT = 1")
    lone, split = (import_module(name).M for name in ("lone_method", "split_method"))
    assert source_digest(lone) == hashlib.sha256(Path("lone_method.py").read_bytes()).hexdigest()

    before = source_digest(split)
    Path("method_weights.py").write_text("WEIGHT = 2")
    without_reloading = source_digest(split)
    monkeypatch.setattr("cil_export.common.registry._first_digests", {})  # as in a new process
    assert source_digest(split) not in (before, without_reloading)


def test_hooks_give_the_tasks_data_and_each_samples_index():
    labels_of, seen, ended = batches().labels, [], []

    class Watching(saecli.Method):
        @classmethod
        def trains(cls, plan, task):
            return task != 1

        def first_loss(self, images, labels):
            assert labels.tolist() == labels_of[self.batch_indices].tolist()
            seen.extend((self.task, index) for index in self.batch_indices.tolist())
            return super().first_loss(images, labels)

        def finish_task(self, data):
            ended.append(data)

    saecli.register_method("watching", Watching)
    run = train("run", method="watching", epochs=1)
    assert sorted(seen) == [(task, i) for task in (0, 2) for i in sorted(ended[task].indices)]
    assert sorted(ended[1].indices) == sorted(
        [*np.flatnonzero(labels_of // 2 == 1), *ended[0].memory]
    )
    assert ended[2].memory.tolist() == run.load_task(2).memory.tolist()
    assert same(*(run.load_task(task).method.network.backbones for task in (0, 1)))
