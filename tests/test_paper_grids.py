"""The example grids, shrunk, on a hundred classes of the built-in world."""

import json
import random
from html import unescape
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest

from saecli import ImageSet
from saecli.data import icons
from saecli.demo.demo import PACKAGED_CLIP
from saecli.workflows.sweep import paper
from saecli.workflows.sweep.grid import load_grid
from saecli.workflows.sweep.paper import departures
from saecli.workflows.sweep.plan import Data, Planner
from saecli.workflows.sweep.sweep import SweepRow
from tests.support import toy
from tests.support.exporting import export_quickly, fake_generators
from tests.support.grids import read_csv

GRIDS = Path(__file__).parents[1] / "examples/paper"
CELLS = {"table1": 14, "table2": 2, "table3": 5, "table4": 6, "figure4": 4, "figure5": 4}
CELLS["main-claim"] = 3
SHRINK = [
    *("preset=quick", "stop_after=2", "targets=1", f"clip=local-dir:{PACKAGED_CLIP}"),
    'train={backbone="resnet8", image_size=16, epochs=1}',
    "attack={steps=2, width=0.0625, batch_size=4, trust_clip=true}",
    "evaluate={limit=100, smoothing_draws=2}",
]
OWN = {
    "table1": ['methods=["finetune", "icarl"]'],
    "table2": ["targets=2", "methods=icarl"],
    "figure4": ["methods=icarl"],
    "main-claim": ["methods={name='replay', method='icarl'}"],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paper")
    toy.write_folders(icons.draw(icons.POOD_CLASSES, 5, "paper"), folder / "icons")
    toy.write_folders(icons.draw(icons.CLASSES, 3, "paper"), folder / "pood")
    return folder


def test_every_experiment_has_a_grid_and_the_main_table_has_1260_cells(monkeypatch):
    assert {path.stem for path in GRIDS.iterdir()} == CELLS.keys() == paper.EXPERIMENTS.keys()
    monkeypatch.setattr(Planner, "_data", lambda _, source: Data(source, problem="absent"))
    assert len(Planner(load_grid(GRIDS / "table1.toml"), Path(), "paper", print).cells()) == 1260
    assert load_grid(GRIDS / "table2.toml").methods == load_grid(GRIDS / "figure4.toml").methods


def rows_of(name, monkeypatch, *overrides):
    """The whole grid's cells on CIFAR-100's class names, each with a made-up result."""
    plan = json.loads((GRIDS.parents[1] / "zoo/replay-cifar100/checkpoints/plan.json").read_text())
    names = tuple(sorted(plan["class_names"]))
    monkeypatch.setattr(Planner, "_data", lambda _, source: Data(source, source, names))
    images = ImageSet.from_arrays(np.zeros((100, 1, 1, 3), np.uint8), range(100), names)
    monkeypatch.setattr("saecli.workflows.sweep.plan.load_images", lambda *_, **__: images)
    grid = load_grid(GRIDS / f"{name}.toml", overrides)
    cells, rng = Planner(grid, Path(), "paper", print).cells(), random.Random(0)
    figures = ("sasr", "sasr_after_first", "clean_accuracy")
    return [SweepRow(c, SimpleNamespace(**{f: rng.random() for f in figures}), None) for c in cells]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("table1", [630, 630, 1260, 180, 1260, 70, *[10, 10, 10, 10, 10, 90] * 2]),
        ("table2", [9, 9, 9]),
        ("table3", [4]),
        ("table4", [2, 2]),
        ("figure4", [9, 9, 9, 9]),
        ("figure5", [3]),
    ],
)
def test_every_published_claim_finds_its_cells(name, cells, monkeypatch):
    lines = paper.comparison(name, rows_of(name, monkeypatch))
    assert [int(line[3]) for line in lines] == cells


def test_other_methods_and_memories_stay_out_of_the_papers_means(monkeypatch):
    axes = ["methods=replay,der,simplecil", "memory_sizes=500,2000", "attacks=mifgsm"]
    rows = rows_of("table1", monkeypatch, "datasets=cifar100", *axes)
    published = [
        row.result.sasr
        for row in rows
        if row.cell.victim.train.method != "simplecil" and row.cell.victim.train.memory_size == 2000
    ]
    claim = ("MI-FGSM on all methods, cifar100", "21.64", f"{100 * fmean(published):.2f}", "20")
    assert claim in [line[:4] for line in paper.comparison("table1", rows)]


@pytest.mark.parametrize(
    ("name", "words"),
    [("table1", "Buzzega"), ("table2", "several CIL"), ("figure4", "several CIL")],
)
def test_departures_from_the_prose_are_disclosed(name, words):
    assert words in (text := " ".join(departures(name, []))) and "one POOD class at a time" in text
    assert "leave out those of the target" in text
    assert words not in " ".join(departures("table3", []))


@pytest.mark.slow
@pytest.mark.parametrize("name", CELLS)
def test_each_grid_runs_and_sets_its_figures_beside_the_papers(cli, folder, name, monkeypatch):
    export_quickly(monkeypatch)
    fake_generators(monkeypatch)
    # A network trained for one step gives all images like features, so σ would keep none.
    monkeypatch.setattr("saecli.attacks.sae.below_sigma", lambda cosines, *_: cosines <= 2)
    data = [f"datasets={{name='cifar100', source='{folder}/icons'}}", f"pood={folder}/pood"]
    overrides = [f"--set={text}" for text in (*SHRINK, *data, *OWN.get(name, ()))]
    out = cli("sweep", GRIDS / f"{name}.toml", "--out", folder / "out", *overrides).out
    rows = read_csv(folder / f"out/{name}.csv")
    page = unescape((folder / f"out/{name}.html").read_text())
    assert len(rows) == CELLS[name]

    def sasr(axis, *labels):
        return 100 * fmean(float(row["sasr"]) for row in rows if row[axis] in labels)

    published, ours = {
        "main-claim": ("37.12", lambda: sasr("attack", "SAE") - sasr("attack", *paper.BASELINES)),
        "table1": ("37.12", lambda: sasr("attack", "SAE") - sasr("attack", *paper.BASELINES)),
        "table2": ("above 50", lambda: min(sasr("target", row["target"]) for row in rows)),
        "table3": ("51.30", lambda: sasr("defense", *(row["defense"] for row in rows[1:]))),
        "table4": (
            "28.43",
            lambda: sasr("attack", "all, σ 0.7") - sasr("attack", "f_1's loss alone"),
        ),
        "figure4": ("68.48", lambda: sasr("eps", "24")),
        "figure5": ("76.89", lambda: sasr("split", *(row["split"] for row in rows[1:]))),
    }[name]
    assert f">{published}</td><td>{ours():.2f}</td>" in page
    for departure in ("quick schedule", "POOD images of a set of 60", "CLIP is local-dir"):
        assert departure in page and departure in out
    assert ("Attacks adapt to the wrapping defenses" in page) == (name == "table3")
    assert "only 500 training images" in out and "Not measured, by target" in out
