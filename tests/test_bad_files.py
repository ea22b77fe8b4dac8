"""Every input, truncated, empty, of the wrong type or missing."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from saecli.demo.demo import PACKAGED_CLIP
from tests import test_data_formats as formats
from tests.support import toy

EVALUATE = "evaluate models --dataset images --delta delta.safetensors"
ATTACK = "attack --model models --pood pood --target bicycle --clip none --steps 1"
FOREIGN = "--target bicycle --eps 32"


def write(name, text):
    return lambda: Path(name).write_text(text)


def result():
    import saecli

    models, images = saecli.find_models("models"), saecli.load_images("images")
    saecli.evaluate(models, images, toy.delta()).save("old.json")


def run_folder():
    shutil.copytree("models", "sae-run/models")
    Path("sae-run/run.json").write_text('{"format": 1, "dataset": "images"}')


def checkpoint():
    from tests.support.sequences import train

    train("sae-run/checkpoints", stop_after=1)


def nothing():
    pass


# The file, what makes a good one, and a command that reads it.
INPUTS = [
    ("models/v2.onnx", nothing, EVALUATE),
    ("models/v1.onnx", nothing, ATTACK),
    ("models/v1.onnx", nothing, "inspect models/v1.onnx"),
    ("l.json", write("l.json", json.dumps(toy.NAMES)), f"{EVALUATE} --labels l.json"),
    (
        "o.json",
        write("o.json", json.dumps(toy.NAMES)),
        "train-cil --dataset images --class-order o.json",
    ),
    (
        "models/s.toml",
        write("models/s.toml", 'models = ["v1.onnx"]'),
        f"{ATTACK} --model models/s.toml",
    ),
    ("delta.safetensors", nothing, EVALUATE),
    ("delta.safetensors", nothing, "apply images --delta delta.safetensors --out new"),
    ("d.npy", lambda: np.save("d.npy", toy.delta().delta), f"{EVALUATE} --delta d.npy {FOREIGN}"),
    ("d.pth", lambda: torch.save(torch.zeros(3, 16, 16), "d.pth"), "inspect d.pth"),
    (
        "c.pkl",
        lambda: torch.save({"fc.weight": torch.eye(9)}, "c.pkl"),
        "export --from-pycil c.pkl",
    ),
    ("images/road/0002.png", nothing, EVALUATE),
    ("pood/violin/0000.png", nothing, ATTACK),
    ("packed.zip", formats.zipped, f"{ATTACK} --pood packed.zip"),
    ("cifar.tar.gz", formats.packed_cifar, f"{EVALUATE} --dataset cifar.tar.gz"),
    ("t.parquet", lambda: formats.parquet("t.parquet"), "train-cil --dataset t.parquet"),
    ("old.json", result, f"{EVALUATE} --baseline old.json"),
    ("old.json", result, "report old.json"),
    ("sae-run/run.json", run_folder, "evaluate"),
    ("sae-run/checkpoints/plan.json", checkpoint, "export"),
    ("sae-run/checkpoints/task_1.safetensors", checkpoint, "export"),
    (
        "clip/open_clip_model.safetensors",
        lambda: shutil.copytree(PACKAGED_CLIP, "clip"),
        f"{ATTACK} --clip local-dir:clip",
    ),
]


@pytest.mark.parametrize(("name", "make", "command"), INPUTS, ids=[row[0] for row in INPUTS])
def test_damage_gives_exit_2_and_one_message_naming_the_file(cli, audit, name, make, command):
    make()
    path = Path(name)
    whole = path.read_bytes()
    other = Path("models/v10.onnx" if path.suffix == ".png" else "images/apple/0005.png")
    for content in (whole[: len(whole) // 2], b"", other.read_bytes(), b'{"some": "text"}\n'):
        path.write_bytes(content)
        outcome = cli(command, expect=2)
        message = outcome.err.splitlines()[-1]
        assert message.startswith("Error: ") and not outcome.out
        assert ("local-dir:clip" if name.startswith("clip") else path.name) in message
        assert path.read_bytes() == content


@pytest.mark.parametrize("flag", ["--labels", "--delta", "--dataset", "--baseline"])
def test_a_missing_file_or_an_empty_folder(measure, flag):
    assert "nowhere doesn't exist" in measure(f"{flag} nowhere", expect=2)
    Path("hollow").mkdir()
    assert "hollow" in measure(f"{flag} hollow", expect=2)


@pytest.mark.parametrize("flag", ["--labels", "--delta", "--baseline"])
def test_an_oversized_file_is_refused_unread(measure, flag):
    Path("huge").touch()
    os.truncate("huge", 2**30)
    assert "the limit for" in measure(f"{flag} huge", expect=2)


def test_an_edited_result_is_refused(cli, measure):
    edited = measure()
    edited["models"][0]["asr"] = 0
    Path("edited.json").write_text(json.dumps(edited))
    assert "doesn't match its per-image hits" in cli("report edited.json", expect=2).err
    Path("newer.json").write_text(json.dumps(edited | {"format": 2}))
    assert "Upgrade saecli" in cli("report newer.json", expect=2).err
