"""Opening a model is cheap the second time, and never stale."""

import os
import time
from pathlib import Path

import onnx
import pytest

from saecli import InputError
from saecli.models.onnx_file import OnnxFile
from tests.support import toy


@pytest.fixture
def parses(monkeypatch):
    """How often a model was parsed, once every file counts as old."""
    calls, parse = [], onnx.load_model_from_string
    monkeypatch.setattr("cil_export.common.files._SETTLED_SECONDS", -1)
    monkeypatch.setattr(onnx, "load_model_from_string", lambda data: calls.append(1) or parse(data))
    return calls


def test_a_file_is_parsed_once_and_its_weights_arent_kept(parses):
    path = toy.model("m.onnx")
    first, second = OnnxFile.read(path), OnnxFile.read(path)
    assert (second.sha256, second.is_lossy, len(parses)) == (first.sha256, False, 1)
    assert second.outline.ByteSize() < path.stat().st_size / 10
    assert second.with_weights() == second.proto == onnx.load_model(path)


@pytest.mark.parametrize("name", ["m.onnx", "m.onnx.data"])
def test_a_change_that_keeps_the_size_and_the_date_is_noticed(parses, name):
    path, changed = toy.model("m.onnx", external=True), Path(name)
    before, times = OnnxFile.read(path).sha256, changed.stat()
    time.sleep(0.02)
    content = changed.read_bytes()
    changed.write_bytes(content.replace(b"toy", b"tot") if changed == path else content[::-1])
    os.utime(changed, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert OnnxFile.read(path).sha256 != before


def test_a_file_that_was_just_written_is_read_again():
    assert len({OnnxFile.read(toy.model("m.onnx", bias=n)).sha256 for n in range(5)}) == 5


@pytest.mark.parametrize("name", ["m.onnx", "m.onnx.data"])
def test_a_git_lfs_pointer_is_named_as_one(name):
    path = toy.model("m.onnx", external=True)
    Path(name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n")
    with pytest.raises(InputError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        OnnxFile.read(path)
