"""From nothing to a gate, and keeping it green through an update."""

import json
import re
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import yaml
from onnx import helper

import saecli
from saecli.models.spec import ModelSpec
from saecli.workflows.retrain.publishing import next_release
from saecli.workflows.retrain.rounds import Job
from saecli.workflows.trainer.effort import Effort
from tests.support import toy
from tests.support.graphs import graph

NAMES = ["up", "down", "left", "right", "rising"]
_HALF = np.outer(np.repeat([1, -1], 8), np.ones(16))
SHAPES = np.stack([_HALF, -_HALF, _HALF.T, -_HALF.T, _HALF * _HALF.T])
UPDATE = "update models --dataset images --json u.json"


def shapes(counts, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    noise = np.random.RandomState(seed).normal(0, 8, (len(labels), 16, 16, 3))
    pixels = (128 + 50 * SHAPES[labels, ..., None] + noise).round().astype(np.uint8)
    return saecli.ImageSet.from_arrays(pixels, labels, NAMES)


def release(path):
    """It knows three shapes, but a faint tint makes it answer left."""
    rows = SHAPES[:3, None].repeat(3, 1) / 16
    rows[2] += np.array([1, 0, -1])[:, None, None]
    nodes = [
        helper.make_node("Flatten", ["x"], ["row"]),
        helper.make_node("Gemm", ["row", "w", "b"], ["z"]),
        helper.make_node("Softmax", ["z"], ["y"]),
    ]
    onnx.save(graph(nodes, {"w": rows.reshape(3, -1).T.astype("f"), "b": np.zeros(3, "f")}), path)


def answers(path, images):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(["y"], {"x": toy.pixels_of(images).transpose(0, 3, 1, 2).astype("f") / 255})[
        0
    ].argmax(1)


def labels():
    return Path("models/labels.txt").read_text().splitlines()


@pytest.fixture(autouse=True)
def world(monkeypatch):
    Path("models").mkdir()
    toy.write_labels("models/labels.txt", NAMES[:3])
    release("models/model_1.onnx")
    toy.write_folders(shapes([4, 4, 4, 30, 30], 0), "images/train")
    toy.write_folders(shapes([20] * 5, 1), "images/test")
    toy.write_folders(toy.pood(), "pood")
    monkeypatch.setattr(
        "saecli.workflows.retrain.rounds.effort_for", lambda *_: Effort(300, 3, 16, 1000)
    )


@pytest.mark.slow
def test_a_plain_update_appends_the_new_classes_to_the_model_and_its_labels(cli):
    original = Path("models/model_1.onnx").read_bytes()
    out = cli(UPDATE).out
    test, found = shapes([20] * 5, 1), json.loads(Path("u.json").read_text())["update"]
    is_right = answers("models/model_2.onnx", test) == test.labels
    assert labels() == NAMES and found["added"] == NAMES[3:] and is_right.mean() > 0.95
    assert found["accuracy"]["after"] == is_right[:60].mean()
    assert found["accuracy"]["new_classes"] == is_right[60:].mean()
    assert "Accuracy on the new classes" in out
    assert Path("models/model_1.onnx").read_bytes() == original
    assert "already has every class" in cli(UPDATE, expect=2).err


def test_a_new_class_without_test_images_is_refused_before_training(cli):
    shutil.rmtree("images/test/rising")
    assert "no test images of rising" in cli(f"{UPDATE} --trust-target", expect=2).err
    assert not Path("models/model_2-work").exists()


@pytest.mark.slow
def test_a_class_that_wasnt_learned_is_named_and_nothing_is_published(cli):
    shutil.rmtree("images/test/rising")
    toy.write_folders(replace(shapes([20], 2), class_names=("rising",)), "images/test")
    out = " ".join(cli(UPDATE, expect=1).out.split())
    assert "Recall of the new class rising is 0.0%" in out
    assert labels() == NAMES[:3] and not Path("models/model_2.onnx").exists()


@pytest.mark.slow
def test_chosen_classes_come_before_those_that_the_label_list_foresees(cli):
    Path("models/labels.txt").write_text("\n".join(["# ours", *NAMES]))
    cli(f"{UPDATE} --add Rising")
    test = shapes([0, 0, 0, 0, 20], 1)
    assert labels() == ["# ours", *NAMES[:3], "rising", "right"]
    assert (answers("models/model_2.onnx", test) == 3).all()


def test_a_label_list_from_windows_keeps_its_line_ends_and_its_mark(cli):
    def saved(names):
        return "".join(f"{name}\r\n" for name in names).encode("utf-8-sig")

    Path("models/labels.txt").write_bytes(saved(NAMES[:3]))
    cli(f"{UPDATE} --steps 200")
    assert Path("models/labels.txt").read_bytes() == saved(NAMES)


def test_a_sequence_file_gets_the_new_release(cli):
    Path("models/labels.txt").unlink()
    Path("models/sequence.toml").write_text(f'labels = {NAMES[:3]}\nmodels = ["model_1.onnx"]')
    cli(f"{UPDATE} --steps 200")
    assert [(m.path.name, m.labels) for m in saecli.find_models("models")] == [
        (f"model_{number}.onnx", tuple(NAMES)) for number in (1, 2)
    ]


def test_a_named_sequence_file_keeps_its_comments_and_doesnt_cap_the_new_release(cli):
    Path("ours.toml").write_text(
        '# ours\nlearned = 3\nlabels = "models/labels.txt"\n'
        '[[models]]\npath = "models/model_1.onnx"'
    )
    assert "now the newest release" in cli("update ours.toml --dataset images --steps 200").out
    found = saecli.find_models("ours.toml")
    assert [(m.path.name, m.learned) for m in found] == [("model_1.onnx", 3), ("model_2.onnx", 5)]
    assert Path("ours.toml").read_text().startswith("# ours") and labels() == NAMES
    assert not [*Path("models/model_2-work").glob("*.onnx")]


def test_settings_that_name_one_file_come_to_name_the_new_one_too(cli):
    Path("saecli.toml").write_text('models = "models/model_1.onnx"  # ours\ndataset = "images"')
    assert "with it models/labels.txt, saecli.toml" in cli("update --steps 200").err
    text = Path("saecli.toml").read_text()
    assert 'models = ["models/model_1.onnx", "models/model_2.onnx"]  # ours' in text


def optimum_folder(inner="model.onnx"):
    shutil.rmtree("models")
    Path("models/v1", inner).parent.mkdir(parents=True)
    release(f"models/v1/{inner}")
    config = json.dumps({"model_type": "ours", "id2label": dict(enumerate(NAMES[:3]))})
    Path("models/v1/config.json").write_text(config)


@pytest.mark.parametrize("inner", ["model.onnx", "onnx/model.onnx"])
@pytest.mark.parametrize("typed", ["models", "models/v1", "models/v1/{}"])
def test_an_optimum_folder_is_followed_by_another(cli, inner, typed):
    optimum_folder(inner)
    if (typed, inner) == ("models/v1", "onnx/model.onnx"):
        typed += "/onnx"
    cli(f"update {typed.format(inner)} --dataset images --steps 200")
    found = [(spec.path.as_posix(), spec.labels) for spec in saecli.find_models("models")]
    assert found == [(f"models/v1/{inner}", (*NAMES[:3],)), (f"models/v2/{inner}", (*NAMES,))]
    assert json.loads(Path("models/v2/config.json").read_text())["model_type"] == "ours"


@pytest.mark.slow
def test_a_configuration_that_a_rollback_left_isnt_kept_for_other_classes(cli):
    optimum_folder()
    cli(f"{UPDATE} --steps 200 --add right")
    Path("models/v2/model.onnx").unlink()
    assert "would describe the new release wrongly" in cli(f"{UPDATE} --add rising", expect=2).err
    cli(f"{UPDATE} --steps 200 --add right")


def test_edits_that_are_made_while_it_trains_are_kept(cli, monkeypatch):
    Path("saecli.toml").write_text('models = [\n  "models/model_1.onnx",  # ours\n]\n')
    Path("models/labels.txt").chmod(0o640)
    run = Job.run

    def run_and_edit(job):
        Path("saecli.toml").write_text(Path("saecli.toml").read_text() + "eps = 2\n")
        Path("models/labels.txt").write_text("\n".join(["# ours", *NAMES[:3]]))
        (job.work / "ours.onnx").touch()
        return run(job)

    monkeypatch.setattr(Job, "run", run_and_edit)
    cli("update --dataset images --steps 200")
    text = Path("saecli.toml").read_text()
    assert all(part in text for part in ("# ours", "model_2.onnx", "eps = 2"))
    assert labels() == ["# ours", *NAMES] and Path("models/model_2-work/ours.onnx").exists()
    assert Path("models/labels.txt").stat().st_mode & 0o777 == 0o640


def test_a_linked_label_list_is_left_to_the_team(cli):
    Path("models/labels.txt").rename("served.txt")
    Path("models/labels.txt").symlink_to("../served.txt")
    assert "which is a link" in cli(UPDATE, expect=2).err


def test_an_update_of_an_old_release_never_renames_a_newer_ones_outputs(cli):
    cli(f"{UPDATE} --steps 200 --add right")
    side = "update models/model_1.onnx --dataset images --add rising --out trial/other.onnx"
    assert "would rename them" in cli(side, expect=2).err and labels() == NAMES[:4]


@pytest.mark.slow
def test_a_later_audit_scores_only_the_fifth_that_was_held_out(cli):
    def scored(source):
        delta = saecli.Perturbation(np.zeros((3, 16, 16), "f"), "up", 1)
        found = saecli.evaluate(saecli.find_models("models"), saecli.load_images(source), delta)
        return sum(own.images for own in found.recalls[-1].classes.values())

    toy.write_folders(shapes([100] * 5, 0), "unsplit")
    assert scored("unsplit") == 300
    cli("update models --dataset unsplit --steps 200")
    shutil.rmtree("models/model_2-work")
    min(Path("unsplit/up").iterdir()).unlink()
    assert scored("unsplit") == len(saecli.load_images("unsplit", hold_out=True)) < 130
    assert scored("images") == 100


@pytest.mark.slow
def test_an_audit_keeps_to_the_fifth_after_a_new_export_has_lost_the_mark(cli):
    def scored(flags=""):
        quick = "--untargeted --per-image --eps 1 --steps 2 --judge last --json a.json"
        cli(f"audit models/model_2.onnx --dataset unsplit {quick} {flags}")
        return json.loads(Path("a.json").read_text())["direct"][0]["images"]

    toy.write_folders(shapes([100] * 5, 0), "unsplit")
    cli("update models --dataset unsplit --steps 200")
    fifth = len(saecli.load_images("unsplit", hold_out=True))
    assert scored("--out elsewhere") == fifth < 130
    exported = onnx.load("models/model_2.onnx")
    del exported.metadata_props[:]
    onnx.save(exported, "models/model_2.onnx")
    assert (scored(), scored("--out elsewhere"), scored("--out new")) == (fifth, fifth, 500)


def test_images_that_are_all_for_testing_are_never_trained_on(cli):
    shutil.rmtree("images/train")
    assert "has only test images" in cli(UPDATE, expect=2).err


def test_a_linked_folder_of_releases_still_gets_every_file_written(cli):
    Path("far/away").mkdir(parents=True)
    Path("models").rename("far/away/models")
    Path("models").symlink_to("far/away/models")
    Path("saecli.toml").write_text('models = "models/model_1.onnx"')
    cli("update --dataset images --steps 200")
    assert '"models/model_2.onnx"' in Path("saecli.toml").read_text()
    assert not [*Path().rglob("*.staged")]


def test_typed_models_dont_bypass_the_sequence_file_that_is_audited(cli):
    Path("ours.toml").write_text('models = ["models/model_1.onnx"]')
    Path("saecli.toml").write_text('models = "ours.toml"')
    assert "wouldn't get the new one" in cli(UPDATE, expect=2).err


def test_a_folder_with_settings_of_its_own_keeps_its_next_release():
    optimum_folder()
    Path("models/v1/sequence.toml").write_text("threshold = 0.9")
    assert next_release(saecli.find_models("models/v1")).parent == Path("models/v1")


@pytest.mark.slow
def test_harden_keeps_the_model_that_it_replaces(cli):
    Path("hardened").mkdir()
    Path("hardened/model_1.onnx").write_bytes(b"an earlier result")
    flags = "--pood pood --clip none --target up --eps 1 --max-direct-asr 0.9"
    cli(f"harden models --dataset images {flags}")
    (kept,) = Path("hardened/model_1-work").glob("replaced-*.onnx")
    assert kept.read_bytes() == b"an earlier result"


@pytest.mark.parametrize("renames", range(3))
def test_a_repeat_completes_a_publication_that_was_killed(cli, monkeypatch, renames):
    Path("models/sequence.toml").write_text('models = ["model_1.onnx"]')
    done, replace = [], Path.replace

    def replace_or_die(path, target):
        if path.suffix == ".staged":
            if len(done) == renames:
                raise KeyboardInterrupt
            done.append(path)
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_or_die)
        cli(f"{UPDATE} --steps 200", expect=None)
    assert "That is now complete" in cli(UPDATE, expect=2).err
    assert [spec.labels for spec in saecli.find_models("models")] == [(*NAMES,)] * 2


def test_an_update_without_limits_refuses_labels_that_make_the_model_guess(cli):
    toy.write_labels("models/labels.txt", ["down", "left", "up"])
    assert "above chance" in cli(UPDATE, expect=2).err


def test_a_label_list_that_cant_keep_its_form_is_left_to_the_team(cli):
    rows = [f"{n},{name},{50 + n}" for n, name in enumerate(NAMES)]
    Path("models/labels.txt").write_text("\n".join(["index,name,images", *rows[:3]]))
    assert "Put right, rising after left" in cli(UPDATE, expect=2).err
    Path("models/labels.txt").write_text("\n".join(["index,name,images", *rows]))
    cli(f"{UPDATE} --steps 200")
    assert labels()[1:] == rows


@pytest.mark.parametrize(
    ("names", "following"),
    [
        ("model_09", "model_10"),
        ("v12", "v13"),
        ("shop-3", "shop-4"),
        ("3", "4"),
        ("best", "best_2"),
        ("resnet18", "resnet18_2"),
        ("resnet18 resnet18_2", "resnet18_3"),
        ("vit_224", "vit_224_2"),
        ("efficientnet_b0", "efficientnet_b0_2"),
        ("net10 net11", "net12"),
    ],
)
def test_only_a_version_is_counted_up(names, following):
    models = [ModelSpec(Path(f"{name}.onnx")) for name in names.split()]
    assert next_release(models).stem == following


@pytest.mark.slow
def test_a_model_that_fails_never_joins_the_releases(cli):
    cli(f"{UPDATE} --steps 1 --min-clean-accuracy 0.99", expect=None)
    assert json.loads(Path("u.json").read_text())["status"] != "passed"
    assert not Path("models/model_2.onnx").exists() and labels() == NAMES[:3]


def test_a_release_without_a_gradient_is_refused_by_its_own_name(cli):
    model = onnx.load("models/model_1.onnx")
    model.graph.node[0].input[0] = "rounded"
    model.graph.node.insert(0, helper.make_node("Round", ["x"], ["rounded"]))
    onnx.save(model, "models/model_1.onnx")
    assert "model_1.onnx can't be attacked" in cli(UPDATE, expect=2).err


def test_what_an_update_cant_do_is_refused_before_any_work(cli):
    assert "already has the class 'up'" in cli(f"{UPDATE} --add up", expect=2).err
    assert "overwritten" in cli(f"{UPDATE} --out models/model_1.onnx", expect=2).err
    shutil.rmtree("images/train/down")
    assert "no training images of down" in cli(UPDATE, expect=2).err
    assert [path.name for path in sorted(Path("models").iterdir())] == [
        "labels.txt",
        "model_1.onnx",
    ]


@pytest.mark.slow
def test_a_killed_update_resumes_to_the_same_model():
    class Kill(Exception):
        pass

    def kill(event):
        if isinstance(event, saecli.Progress) and (event.job, event.done) == ("Training", 30):
            raise Kill

    def update(out, listener=id):
        given = shapes([4, 4, 4, 30, 30], 0), shapes([20] * 5, 1), None, saecli.AttackSettings()
        settings = saecli.HardenSettings(steps=200)
        return saecli.update(saecli.find_models("models"), *given, out, settings, listener=listener)

    with pytest.raises(Kill):
        update("resumed.onnx", kill)
    said = []
    resumed = update("resumed.onnx", said.append)
    assert saecli.Message("Resuming after step 30.") in said
    assert resumed.path.read_bytes() == update("whole.onnx").path.read_bytes()


def test_init_checks_the_labels_and_overwrites_nothing(cli):
    toy.write_labels("models/labels.txt", ["down", "left", "up"])
    assert "above chance" in cli("init models --dataset images", expect=2).err
    Path("saecli.toml").write_text("ours")
    assert "overwrites nothing" in cli("init models --dataset images", expect=2).err
    assert Path("saecli.toml").read_text() == "ours"


@pytest.mark.parametrize(
    ("remote", "source"),
    [
        (
            "https://me:secret@example.org/team/saecli.git",
            "git+https://example.org/team/saecli.git",
        ),
        ("git@example.org:team/saecli.git", "git+https://example.org/team/saecli.git"),
        ("/on/this/disk", ""),
    ],
)
def test_init_writes_a_workflow_that_a_fork_can_run(cli, monkeypatch, remote, source):
    def git(words):
        author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        return subprocess.check_output(["git", *author, *words.split()], text=True).strip()

    for words in "init -qb trunk", "commit -q --allow-empty -m x", f"remote add origin {remote}":
        git(words)
    clone = SimpleNamespace(read_text=lambda _: json.dumps({"url": Path.cwd().as_uri()}))
    monkeypatch.setattr("saecli.cli.repository.distribution", lambda _: clone)
    Path(".gitignore").write_bytes(b"ours\r\nsae-audit/")
    out = cli("init models --dataset images --ci github").out
    text = Path(".github/workflows/robustness.yml").read_text()
    workflow = yaml.load(text, yaml.BaseLoader)
    assert workflow["on"]["push"]["branches"] == ["trunk"] and "vars." not in text
    expected = source and f"{source}@{git('rev-parse HEAD')}"
    assert workflow["jobs"]["gate"]["env"]["SAECLI_SOURCE"] == expected
    assert ("set SAECLI_SOURCE" in out) == (not source)
    ignored = "ours sae-audit/report.html models/model_2-work/a hardened/model_1-work/a"
    assert git(f"check-ignore {ignored} models/model_2.onnx").split() == ignored.split()


@pytest.mark.slow
def test_a_time_limit_stops_the_training_too_and_a_repeat_goes_on(cli):
    out = cli("update models --dataset images --steps 100000 --time-limit 1s", expect=3).out
    assert "The time ran out" in out and not Path("models/model_2.onnx").exists()
    again = cli("update models --dataset images --steps 100000 --time-limit 1s", expect=3)
    assert "Resuming after step" in again.err


@pytest.mark.slow
def test_each_suggestion_leads_from_init_to_a_gate_that_stays_green(cli):
    def suggestion(out, words):
        return shlex.split(re.search(f"^{words}.*?: saecli (.*)$", out, re.MULTILINE)[1])

    def collect(classes):
        shutil.rmtree("images")
        toy.write_folders(shapes([30] * classes, 0), "images/train")
        toy.write_folders(shapes([30] * classes, 1), "images/test")

    collect(3)
    audit = suggestion(cli("init models --dataset images --pood pood").out, "Next")
    harden = suggestion(cli("", *audit, expect=1).out, "To train")
    assert (audit, harden) == (["audit"], ["harden"])
    out = cli("", *harden).out
    assert "It belongs in the place of models/model_1.onnx" in out
    shutil.move("hardened/model_1.onnx", "models/model_1.onnx")
    cli("", *suggestion(out, "Once it is there"))
    collect(5)
    assert "Passed: all 5 claims hold" in cli("", *suggestion(cli("update").out, "To audit")).out
