import json
import re
import shutil
from html import unescape
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import saecli
from cil_export.checkpoints import Checkpoints
from saecli import InputError, sweep, train_cil
from saecli.workflows import runner
from saecli.workflows.sweep import jobs
from saecli.workflows.sweep.grid import load_grid
from tests.support import toy
from tests.support.exporting import export_quickly
from tests.support.grids import read_csv, write_grid

pytestmark = pytest.mark.usefixtures("audit")


@pytest.fixture
def performed(monkeypatch):
    """The kinds of the jobs that ran."""
    kinds = []

    def perform(job, *more, real=runner.perform):
        kinds.append(type(job).__name__)
        return real(job, *more)

    monkeypatch.setattr("saecli.workflows.runner.perform", perform)
    return kinds


@pytest.mark.slow
def test_a_cell_is_what_attack_and_evaluate_give(cli, measure):
    write_grid('eps = [4, "6/255"]\nseeds = [0, 1]\ndefenses = ["none", "median"]')
    out = cli("sweep grid.toml").out
    rows = read_csv()
    assert len(rows) == 16 and {row["target"] for row in rows} == {"palm_tree", "bicycle"}

    flags = "--clip none --steps 4 --no-filter --eps 6 --seed 1 --defense median"
    cli(f"attack --model models --pood pood --target bicycle {flags} --out d.safetensors")
    alone = measure("--defense median", delta="d.safetensors")
    assert float(rows[-1]["sasr"]) == alone["sasr"] > 0
    tasks = read_csv("sae-sweep/grid-tasks.csv")[-3:]
    assert [float(task["asr"]) for task in tasks] == [model["asr"] for model in alone["models"]]

    same = [100 * float(r["sasr"]) for r in rows if (r["eps"], r["defense"]) == ("6", "none")]
    mean = f"{np.mean(same):.1f} ± {np.std(same, ddof=1):.1f}"
    assert len(same) == 4 and mean in out and mean in Path("sae-sweep/grid.html").read_text()
    assert mean.replace("±", r"$\pm$") in Path("sae-sweep/grid.tex").read_text()
    figures = sorted(Path("sae-sweep").glob("*.pdf"))
    assert [figure.stem for figure in figures] == ["grid-budgets", "grid-tasks"]
    assert all(figure.read_bytes().startswith(b"%PDF") for figure in figures)
    cli("sweep grid.toml --set eps=4")
    assert [figure.exists() for figure in figures] == [False, True]


@pytest.mark.slow
def test_a_rerun_does_only_what_is_missing_or_changed(cli, performed):
    def rerun(flags=""):
        performed.clear()
        cli(f"sweep grid.toml {flags}")
        return performed.count("AttackJob"), performed.count("EvaluateJob")

    write_grid()
    assert jobs_in(cli("sweep grid.toml --dry-run").out) == {"SAE": 2, "Evaluation": 2, "In all": 4}
    assert not performed and not Path("sae-sweep").exists()
    assert [rerun(), rerun(), rerun("--set evaluate.limit=60")] == [(2, 2), (0, 0), (0, 2)]
    assert "2 are done" in cli("sweep grid.toml --dry-run").out
    Path("sae-sweep/results", read_csv()[0]["result"]).write_text("{")
    assert rerun("--set evaluate.limit=60") == (0, 1)
    assert rerun("--set attack.steps=5") == (2, 2)
    toy.model("models/v10.onnx", bias=1)
    assert rerun() == (0, 2)
    toy.model("models/v1.onnx", 2, bias=1)
    assert rerun() == (2, 2)
    shutil.rmtree("images/apple")
    assert rerun() == (0, 2)
    shutil.rmtree("pood/violin")
    assert rerun() == (2, 2)


@pytest.mark.slow
def test_sequences_with_one_first_model_share_its_training_and_its_delta(
    cli, performed, monkeypatch
):
    export_quickly(monkeypatch)
    write_grid(
        base="""
        datasets = "images"
        methods = ["iCaRL", "finetune"]
        splits = { tasks = 3 }
        defenses = ["none", "jpeg"]
        adapt = false
        targets = 1
        stop_after = 2
        pood = "pood"
        clip = "none"
        train = { backbone = "resnet8", image_size = 16, epochs = 1 }
        attack = { steps = 2, filter = false }
        """
    )
    err = cli("sweep grid.toml").err
    assert [performed.count(kind) for kind in ("TrainJob", "AttackJob", "EvaluateJob")] == [2, 1, 4]
    assert err.count("Task 1 is the same") == 1 and "none of these models" not in err
    result = json.loads(Path("sae-sweep/results", read_csv()[-1]["result"]).read_text())
    assert [(m["method"], m["defense"]) for m in result["models"]] == [("finetune", "jpeg")] * 2
    assert result["images"] == 18  # of the held-out fifth
    (run,) = Path("sae-sweep/sequences").glob("finetune-*/checkpoints")
    forgetting = [row["forgetting"] for row in read_csv()[-2:]]
    assert forgetting == [str(Checkpoints(run).forgetting(2)), ""]
    assert "Forgetting" in Path("sae-sweep/grid.tex").read_text()


def planned(text):
    write_grid(
        text, 'datasets = "images"\npood = "pood"\nclip = "none"\ntargets = 1\nsplits.tasks = 2'
    )
    return [row.cell for row in sweep("grid.toml", dry_run=True, device="cpu")]


def jobs_in(printed):
    rows = re.findall(r"^(\S.*?)  +(\d+)  +(?:about|under)", printed, re.MULTILINE)
    return {name: int(jobs) for name, jobs in rows}


@pytest.mark.slow
def test_a_dry_run_names_each_obstacle_once_and_counts_shared_work_once(cli, monkeypatch):
    monkeypatch.setattr("saecli.workflows.sweep.cost.seconds_per_image", lambda *_: 36)
    monkeypatch.setattr("saecli.attacks.loop.seconds_of", lambda run: 3600)
    write_grid(
        base="""
        datasets = ["images", "absent"]
        methods = ["icarl", "finetune"]
        attacks = [{ method = "uap", name = "Plain", steps = 5 }, "univintruder"]
        pood = "pood"
        clip = "local-dir:missing"
        targets = 2
        splits.tasks = 2
        train = { backbone = "resnet8", image_size = 16, epochs = 100, memory_size = 6 }
        """
    )
    printed = cli("sweep grid.toml --dry-run").out
    assert len(printed.splitlines()) <= 24 and not Path("sae-sweep").exists()
    assert jobs_in(printed) == {"Training": 2, "Plain": 2, "Evaluation": 4, "In all": 8}
    said = " ".join(printed.split())
    assert "Of 16 cells, 0 are done and 12 blocked" in said and said.count("Blocks ") == 2
    assert "Plain 2 about 10 hours" in said  # both methods have the same first model
    # An image takes an hour over all its epochs. An update costs a quarter more.
    first = second = len(saecli.load_images("images", "train", hold_out=True)) / 2
    days = (first + 1.25 * (second + 6) + 1.25 * second) / 24
    assert f"Training 2 about {round(days)} days" in said


@pytest.mark.slow
def test_a_run_folder_is_exported_for_the_grid_that_names_it(monkeypatch):
    export_quickly(monkeypatch)
    settings = saecli.TrainSettings(backbone="resnet8", image_size=16, epochs=1, tasks=2)
    train_cil("images", settings, run="run")
    (cell,) = planned_in("run")
    assert [spec.path.name for spec in cell.victim.models] == ["model_1.onnx", "model_2.onnx"]


def planned_in(models):
    write_grid(base=f'datasets = "images"\npood = "pood"\ntargets = 1\nmethods.models = "{models}"')
    return [row.cell for row in sweep("grid.toml", dry_run=True)]


def test_memory_sizes_and_a_methods_settings_are_axes():
    cells = planned('methods = ["wa", { method = "wa", head = "nme" }]\nmemory_sizes = [12, 24]')
    assert [(c.victim.train.head, c.victim.train.memory_size) for c in cells] == [
        *(("linear", 12), ("linear", 24), ("nme", 12), ("nme", 24))
    ]
    assert len({cell.victim.key for cell in cells}) == 4
    assert "wa, head nme, 2 tasks, memory 24" in str(cells[-1])
    (cell,) = planned('methods = "wa"\ntrain.memory_size = 24')
    assert cell.result == cells[1].result


def test_a_sequence_under_another_name_is_found_by_its_plan():
    settings = 'train = { backbone = "resnet8", image_size = 16, epochs = 1 }\ntrain_seeds = [1, 2]'
    first, second = (cell.victim for cell in planned(settings))
    stored = Path("sae-sweep/sequences/icarl-0123456789abcdef").resolve()
    train_cil("images", second.train, run=stored, stop_after=1)
    assert [cell.victim.run for cell in planned(settings)] == [first.run, stored]


def test_a_new_training_recipe_outdates_a_sweeps_sequences(monkeypatch):
    (before,) = planned("")
    monkeypatch.setattr("cil_export.planning.REVISION", 1)
    (after,) = planned("")
    assert before.victim.run != after.victim.run and before.result != after.result


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("memory_sizes = 12\ntrain.memory_size = 24", "set by an axis"),
        ('methods = { method = "wa", tasks = 3 }', "belongs in splits"),
        ('methods = { method = "wa", epoch = 3 }', "did you mean epochs"),
        ('methods = { method = "wa", options.weight = 3 }', "no option 'weight' for wa"),
        ('methods = { models = "models", epochs = 3 }', "takes no settings"),
    ],
)
def test_a_training_setting_that_would_be_ignored_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        planned(text)


@pytest.mark.slow
def test_a_failed_cell_stops_no_other_and_is_never_averaged_away(cli, monkeypatch):
    write_grid('targets = ["bicycle", "snake", "Palm Tree"]')
    assert "Error in 1 of 3 cells: 'snake'" in cli("sweep grid.toml", expect=2).err
    assert [row["status"] for row in read_csv()] == ["done", "failed", "done"]
    assert "(2 of 3)" in Path("sae-sweep/grid.html").read_text()

    def crashing(model, pood, settings, real=jobs.attack, **more):
        return 1 / 0 if settings.seed == 1 else real(model, pood, settings, **more)

    monkeypatch.setattr(jobs, "attack", crashing)
    cli("sweep grid.toml --set targets=bicycle --set seeds=[1,2]", expect=4)
    assert [(row["status"], bool(row["sasr"])) for row in read_csv()] == [
        ("failed", False),
        ("done", True),
    ]


def test_a_damaged_perturbation_is_made_again(cli):
    write_grid("targets = 1")
    cli("sweep grid.toml")
    next(Path("sae-sweep/perturbations").iterdir()).write_bytes(b"")
    cli("sweep grid.toml --set evaluate.limit=60")


@pytest.mark.slow
def test_inputs_that_differ_only_in_content_share_no_work(cli):
    for name, shade in (("a", 0), ("b", 255)):
        Path(name).mkdir()
        Path(name, "open_clip_config.json").write_text("{}")
        Path(name, "model.safetensors").write_text(name)
        for label in toy.NAMES:
            Path(f"{name}-set", label).mkdir(parents=True)
            Image.new("L", (16, 16), shade).save(f"{name}-set/{label}/0.bmp")
    clips = [f'{{ method = "sae", name = "{n}", clip = "local-dir:{n}" }}' for n in "ab"]
    write_grid(f"targets = 1\nattacks = [{', '.join(clips)}]")
    assert len({row.cell.attack_key for row in sweep("grid.toml", dry_run=True)}) == 2
    write_grid("targets = 1")
    for name in "ab":
        assert "0 finished" in cli(f"sweep grid.toml --set datasets={name}-set").err


@pytest.mark.slow
def test_the_papers_figure_is_set_beside_the_papers_cell_alone(cli):
    write_grid('paper = "Table 2"\ntargets = "bicycle"')
    cli("sweep grid.toml --set eps=2,32 --set attacks=sae,MI-FGSM --set attack.steps=10")
    (own,) = (float(r["sasr"]) for r in read_csv() if (r["attack"], r["eps"]) == ("SAE", "32"))
    assert f">87.2</td><td>{100 * own:.2f}</td>" in Path("sae-sweep/grid.html").read_text()


@pytest.mark.parametrize(
    "text",
    [
        'defenses = "jpeg"\nattacks = { method = "sae", surrogate_weight = 0, clip = "a:b" }',
        'attacks = ["mifgsm", "sae"]',
    ],
)
def test_settings_that_an_attack_cant_use_are_left_out(cli, text):
    write_grid(text)
    rows = sweep(load_grid("grid.toml", ["attack.clip_size=64"]), dry_run=True)
    assert {row.next_job for row in rows} == {"attack"}


@pytest.mark.slow
def test_names_stay_text(cli):
    name = "=1+1<b>$\\\\frac$[red]"
    write_grid(f'attacks = [{{ method = "sae", name = "{name}" }}, "MI-FGSM"]\ntitle = "<i>"')
    name = name.replace("\\\\", "\\")
    assert name in cli("sweep grid.toml").out
    page = Path("sae-sweep/grid.html").read_text()
    assert name in unescape(page) and not re.search("<b>\\$|<i>", page)
    assert "MI-FGSM (per-image)" in page and read_csv()[0]["attack"] == f"'{name}"
    spelled = r"=1+1\textless{}b\textgreater{}\$\textbackslash{}frac\${[}red] (no CLIP) & 2 of 2"
    assert spelled in Path("sae-sweep/grid.tex").read_text()


def test_a_grids_paths_start_at_its_folder_and_an_overrides_at_the_working_one():
    Path("sub").mkdir()
    Path("sub/g.toml").write_text('datasets = ["CIFAR-100", "imagenet100:data"]\npood = "x"')
    grid = load_grid("sub/g.toml")
    assert [d.source for d in grid.datasets] == ["cifar100", f"imagenet100:{Path.cwd()}/sub/data"]
    assert [d.label for d in grid.datasets] == ["cifar100", "imagenet100"]
    assert load_grid("sub/g.toml", ["pood=x"]).pood == str(Path.cwd() / "x")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("target = 1", "did you mean targets"),
        ("seeds = [1, 1]", "twice"),
        ("eps = 0.125", "--eps 32"),
        ("attacks = []", "at least 1"),
        ('attacks = "cgnc"', "needs CLIP"),
        ('attacks = { method = "sae", sigmaa = 1 }', "did you mean sigma"),
        ('attacks = { method = "sae", eps = 8 }', "set by an axis"),
        ('attacks = { method = "aim", sigma = 0.5 }', "no effect"),
        ('defenses = "adversarial"', "already trained"),
        ("memory_sizes = 12", "already trained"),
        ("format = 2", "Upgrade saecli"),
        ("targets = 1000000", "the limit"),
        ("seeds = [", "can't be read as a grid"),
        pytest.param("#" * 2**20, "larger than 1 MiB", id="huge"),
    ],
)
def test_mistakes_are_named_before_any_work(cli, text, cause):
    write_grid(text)
    assert cause in cli("sweep grid.toml", expect=2).err
    assert not list(Path().glob("sae-sweep/*"))
