"""Installations that don't fit the machine, by stand-ins for the GPU and its driver."""

import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
import torch
import yaml

from cil_export.common.devices import choose_device
from saecli import InputError
from saecli.models.runtime import CPU, choose_provider


@pytest.fixture
def driver(monkeypatch, tmp_path):
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 590.10")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def fit_card(monkeypatch, capability, kernels):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", kernels.split)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "card")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)


@pytest.mark.parametrize("kernels", ["sm_80 sm_90", "sm_90 sm_121 compute_121"])
def test_a_card_without_kernels_is_refused(monkeypatch, kernels):
    fit_card(monkeypatch, (12, 0), kernels)
    with pytest.raises(InputError, match=r"card has 12\.0.*newer CUDA"):
        choose_device("auto")


@pytest.mark.parametrize("kernels", ["sm_90 sm_120", "sm_90 compute_90", "gfx1200"])
def test_a_new_card_may_run_older_kernels(monkeypatch, kernels):
    fit_card(monkeypatch, (12, 1), kernels)
    assert choose_device("auto").type == "cuda"


def test_a_torch_without_cuda_says_why_the_gpu_goes_unused(monkeypatch, driver):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert choose_device("cpu", (told := []).append).type == "cpu" and not told
    assert choose_device("auto", told.append).type == "cpu"
    assert told[0].warning and "built without CUDA" in told[0].text
    with pytest.raises(InputError, match="built without CUDA"):
        choose_device("cuda")


def test_an_onnxruntime_without_cuda_evaluates_on_the_cpu_and_says_so(monkeypatch, driver):
    fit_card(monkeypatch, (9, 0), "sm_90")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU])
    assert choose_provider("auto", (told := []).append) == CPU
    assert told[0].warning and "install onnxruntime-gpu" in told[0].text
    assert choose_provider("cuda") == CPU


def test_the_workflow_keeps_its_caches_when_the_gate_fails():
    text = (Path(__file__).parents[1] / "saecli/cli/templates/robustness.yml").read_text()
    workflow = yaml.load(text, yaml.BaseLoader)
    steps = workflow["jobs"]["gate"]["steps"]
    restored, saved = (
        [step for step in steps if f"cache/{kind}@" in step.get("uses", "")]
        for kind in ("restore", "save")
    )
    assert [own["with"]["path"] for own in restored] == [own["with"]["path"] for own in saved]
    assert saved[-1]["if"].startswith("always()") and "push" in workflow["on"]


@pytest.mark.slow
def test_folders_and_arrays_need_no_optional_library(audit):
    absent = "pyarrow pillow_heif pooch transformers open_clip timm fontawesomefree yaml onnxscript"
    program = f"""
import sys
sys.modules.update(dict.fromkeys("{absent} huggingface_hub".split()))
import saecli
settings = saecli.TrainSettings(backbone="resnet8", image_size=16, tasks=1, epochs=1)
saecli.train_cil("images", settings)
models = saecli.find_models("models")
settings = saecli.AttackSettings(target="bicycle", clip="none", steps=1)
delta = saecli.attack(models[0], saecli.load_images("pood", "train"), settings)
saecli.evaluate(models, saecli.load_images("images"), delta)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
