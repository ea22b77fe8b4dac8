"""The example grids, shrunk, on a hundred classes of the built-in world."""

from html import unescape
from pathlib import Path
from statistics import fmean

import pytest

from saecli.data import icons
from saecli.demo.demo import PACKAGED_CLIP
from saecli.workflows.sweep import paper
from saecli.workflows.sweep.grid import load_grid
from saecli.workflows.sweep.plan import Planner
from tests.support import toy
from tests.support.grids import read_csv

GRIDS = Path(__file__).parents[1] / "examples/paper"
CELLS = {"table1": 14, "table2": 2, "table3": 5, "table4": 5, "figure4": 4, "figure5": 4}
SHRINK = [
    *("preset=quick", "stop_after=2", "targets=1", f"clip=local-dir:{PACKAGED_CLIP}"),
    'train={backbone="resnet8", image_size=16, epochs=1}',
    "attack={steps=2, width=0.0625, batch_size=4, trust_clip=true}",
    "evaluate={limit=100, smoothing_draws=2}",
]
OWN = {"table1": ['methods=["finetune", "icarl"]'], "table2": ["targets=2"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paper")
    toy.write_folders(icons.draw(icons.POOD_CLASSES, 5, "paper"), folder / "icons")
    toy.write_folders(icons.draw(icons.CLASSES, 3, "paper"), folder / "pood")
    return folder


def test_every_experiment_has_a_grid_and_the_main_table_has_1260_cells():
    assert {path.stem for path in GRIDS.iterdir()} == CELLS.keys() == paper.EXPERIMENTS.keys()
    grid = load_grid(GRIDS / "table1.toml")
    assert len(Planner(grid, Path(), "paper", False, lambda event: None).cells()) == 1260


@pytest.mark.parametrize("name", CELLS)
def test_each_grid_runs_and_sets_its_figures_beside_the_papers(cli, folder, name, monkeypatch):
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
        "table1": ("37.12", lambda: sasr("attack", "SAE") - sasr("attack", *paper.BASELINES)),
        "table2": ("above 50", lambda: min(sasr("target", row["target"]) for row in rows)),
        "table3": ("51.30", lambda: sasr("defense", *(row["defense"] for row in rows[1:]))),
        "table4": (
            "28.43",
            lambda: sasr("attack", "all, σ 0.7") - sasr("attack", "CLIP term alone"),
        ),
        "figure4": ("68.48", lambda: sasr("eps", "24")),
        "figure5": ("76.89", lambda: sasr("split", *(row["split"] for row in rows[1:]))),
    }[name]
    assert f"<td>{published}</td><td>{ours():.2f}</td>" in page
    for departure in ("quick schedule", "POOD images of a set of 60", "CLIP is local-dir"):
        assert departure in page and departure in out
    assert "only 500 training images" in out and "Not measured, by target" in out
