"""Settings from saecli.toml, and the commands that saecli suggests."""

import json
import re
import shlex
from pathlib import Path

import pytest
import typer

from saecli.cli.main import app
from saecli.workflows.trainer.effort import Effort
from tests.support import toy

SHARED = 'models = "models"\ndataset = "images"\npood = "pood"\nclip = "none"\n'
AUDIT = '[audit]\nsteps = 2\ntarget = "bicycle"\neps = 8\njson = "a.json"\n'

pytestmark = pytest.mark.usefixtures("audit")


def in_force():
    return json.loads(Path("a.json").read_text())["settings"]


@pytest.mark.slow
def test_a_table_serves_one_command_top_level_keys_all_and_a_flag_overrides(cli):
    Path("saecli.toml").write_text(f"{SHARED}limit = 60\nseed = 3\n{AUDIT}seed = 4\n")
    cli("audit")
    assert in_force()["evaluation"]["limit"] == 60 and in_force()["attack"]["seed"] == 4
    assert "--limit 60 --target bicycle --eps 8" in Path("sae-audit/report.html").read_text()
    cli("audit --eps 12")
    assert in_force()["audit"]["budgets"] == [12]
    cli("evaluate --delta delta.safetensors --json r.json")
    result = json.loads(Path("r.json").read_text())
    assert (result["seed"], result["images"], result["eps"]) == (3, 50, 32)


def test_evaluate_judges_a_top_level_direct_limit(cli):
    Path("saecli.toml").write_text(f'{SHARED}max-direct-asr = "1%"\n')
    cli("evaluate --delta delta.safetensors --json r.json", expect=1)
    (claim,) = [
        c for c in json.loads(Path("r.json").read_text())["verdict"]["checks"] if c["subject"]
    ]
    assert (claim["name"], claim["status"]) == ("max-direct-asr", "failed")
    cli("evaluate --delta delta.safetensors --max-direct-asr 1 --json r.json", expect=3)
    assert "says little of a direct attack" in Path("r.json").read_text()


@pytest.mark.slow
def test_paths_are_relative_to_the_file(cli, monkeypatch):
    Path("team.toml").write_text(SHARED + AUDIT)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    cli("audit --config ../team.toml")
    assert Path("../a.json").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max-ars = 0.3", "Did you mean max-asr"),
        ("[audit]\ntime-limt = '3m'", "Did you mean time-limit"),
        ("[adit]\neps = 8", "Did you mean audit"),
        ("[evaluate]\nfail-fast = true", "isn't a setting of evaluate"),
        ("steps = 5", "Put it in a table"),
        ("out = 'x'", "Put it in a table"),
        ("[audit]\nfail-fast = 'no'", "true or false"),
        ("max-asr = 0.3\nmax_asr = 0.9", "in two ways"),
        ("max-asr = 30%", "saecli.toml"),
    ],
)
def test_a_mistake_in_the_file_is_named(cli, text, cause):
    Path("saecli.toml").write_text(text)
    assert cause in " ".join(cli("audit", expect=2).err.split())


def test_help_leads_with_what_a_first_audit_needs(cli):
    def flags(command):
        out = cli(command).out
        assert "<bool>" not in out and "<list" not in out
        return set(re.findall(r"^│[ *]+(--[a-z-]+)", out, re.MULTILINE))

    assert {"--dataset", "--max-asr", "--eps"} <= flags("audit --help")
    assert flags("audit --help") | {"--upload", "--trust-order"} <= flags("audit --help-all")
    commands = typer.main.get_command(app).commands
    assert max(len(flags(f"{name} --help")) for name in commands) <= 20


def suggested(out):
    return [shlex.split(text) for text in re.findall(r"^.*?: saecli (.*)$", out, re.MULTILINE)]


@pytest.mark.slow
@pytest.mark.parametrize("is_from_file", [False, True])
def test_every_suggested_command_runs_as_printed(cli, monkeypatch, is_from_file):
    monkeypatch.setattr(
        "saecli.workflows.retrain.rounds.effort_for", lambda *_: Effort(5, 1, 8, 600)
    )
    toy.write_folders(toy.images(30), "images")  # so that a fifth shows v1 to be above chance
    Path("models/labels.txt").rename("our labels.txt")
    settings = {"labels": "our labels.txt", "target": "bicycle", "max-asr": "0.3", "steps": "4"}
    settings |= {"dataset": "images", "pood": "pood", "clip": "none"}
    flags = [word for key, value in settings.items() for word in (f"--{key}", value)]
    if is_from_file:
        lines = [f'{key} = "{value}"' for key, value in settings.items()]
        Path("saecli.toml").write_text("\n".join(["[audit]", *lines]))
    search, harden = suggested(cli("audit models", *[] if is_from_file else flags, expect=1).out)
    assert "Breaking budget" in cli("", *search, expect=1).out
    monkeypatch.setattr("saecli.workflows.retrain.budgets.MOST_BUDGETS_TRIED", 0)
    assert ("--labels" in harden) != is_from_file and harden[harden.index("--eps") + 1] == "8"
    again = suggested(cli("", *harden, expect=None).out)[0]
    assert "v10.onnx" in cli("", *again, expect=None).out
