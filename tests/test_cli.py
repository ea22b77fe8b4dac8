import errno
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import saecli
from saecli.cli.main import app

ROOT = Path(__file__).parents[1]


def imported_by(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "saecli", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))


def test_help_loads_no_heavy_library():
    loaded = imported_by("--help")
    assert "typer" in loaded and not loaded & {"torch", "numpy", "onnxruntime", "matplotlib"}


@pytest.mark.slow
def test_evaluate_on_a_cpu_needs_no_torch(audit):
    flags = "--dataset images --delta delta.safetensors --device cpu --html r.html"
    loaded = imported_by(f"evaluate models {flags}")
    assert "onnxruntime" in loaded and "torch" not in loaded


def test_a_crash_never_reads_as_a_verdict(cli, audit, monkeypatch):
    monkeypatch.setattr("saecli.evaluation.bench.summarise", lambda *arguments: 1 / 0)
    command = "evaluate models --dataset images --delta delta.safetensors --max-asr 0.5"
    assert "not a verdict" in cli(command, expect=4).err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "code"),
    [("--max-asr 1", 0), ("--max-asr 0.01", 1), ("--help", 0), ("--eps x", 2)],
)
def test_a_closed_pipe_doesnt_change_the_verdict(audit, arguments, code):
    reader, writer = os.pipe()
    os.close(reader)
    words = f"evaluate models --dataset images --delta delta.safetensors {arguments}".split()
    done = subprocess.run([sys.executable, "-m", "saecli", *words], stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == code


@pytest.mark.parametrize(
    ("number", "remedy"), [(errno.ENOSPC, "TMPDIR"), (errno.EACCES, "permission for it")]
)
def test_a_full_disk_and_a_denied_permission_are_bad_input(measure, monkeypatch, number, remedy):
    def refuse():
        raise OSError(number, os.strerror(number), "/scratch/x")

    monkeypatch.setattr("tempfile.TemporaryFile", refuse)
    assert re.search(f"/scratch/x.*{remedy}", measure(expect=2))


@pytest.mark.parametrize("command", ["evaluate", "export", "attack --target x", "train-cil"])
def test_in_an_empty_folder_each_command_says_what_to_do(cli, command):
    assert re.search("train-cil|--dataset", cli(command, expect=2).err)


def test_every_public_name_loads():
    renamed = {name: getattr(saecli, name).__name__ for name in saecli.__all__}
    assert {old: new for old, new in renamed.items() if old != new} == {}


def test_the_owners_side_imports_nothing_from_saecli_and_prints_nothing():
    source = "".join(path.read_text() for path in (ROOT / "cil_export").rglob("*.py"))
    assert "def train_sequence" in source
    assert not re.search(r"(from|import) saecli|\bprint\(", source)


def test_every_flag_has_help_and_the_manual_names_no_other():
    commands = typer.main.get_command(app).commands.values()
    options = [p for command in commands for p in command.params if p.opts[0].startswith("--")]
    assert len(options) > 50 and all(option.help for option in options)
    flags = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    manual = " ".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    named = set(re.findall(r"`(--[a-z-]+)", manual))
    assert named - flags == {"--help", "--shm-size"}  # that one is Docker's


@pytest.mark.parametrize("command", typer.main.get_command(app).commands)
def test_every_command_shows_all_its_options(cli, command):
    options = typer.main.get_command(app).commands[command].params
    printed = cli(f"{command} --help-all").out
    assert all(own.opts[0][:14] in printed for own in options if own.opts[0].startswith("--"))


def test_the_first_help_mentions_the_gate_and_no_python_type(cli):
    assert "gate your releases" in (printed := cli("--help").out) and "bool" not in printed
