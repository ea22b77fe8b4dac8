import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from saecli import load_result
from tests.support import toy

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(*command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "GITHUB_STEP_SUMMARY": "page.md"}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_api_example(audit):
    done = run(sys.executable, EXAMPLES / "api.py", "models", "images", "pood", "bicycle")
    assert (done.returncode, done.stdout.split()[-1:]) == (1, ["failed"]), done.stderr
    assert "Failed: " in Path("report.html").read_text()


@pytest.mark.slow
def test_the_third_party_audit(audit):
    toy.model("theirs/spring.onnx", batch=1, **toy.IMAGENET)
    toy.model("theirs/summer.onnx", order=[1, 3, 0, 2], ending="Softmax", **toy.IMAGENET)
    toy.model("theirs/autumn.onnx", layout="nhwc", scale=255, bgr=True)
    toy.write_labels("theirs/labels.txt")
    shutil.copy(EXAMPLES / "third-party/sequence.toml", "theirs")
    flags = "theirs images pood bicycle --clip none --steps 30 --no-augment"
    done = run("bash", EXAMPLES / "third-party/audit.sh", *flags.split())
    assert done.returncode == 1, done.stderr
    result = load_result("audit.json")
    assert result.verdict.status == "failed" and not result.warnings
    assert min(model.clean_accuracy for model in result.models) > 0.95


@pytest.mark.slow
def test_the_ci_workflow_gates_on_the_settings_that_init_wrote(audit, cli):
    cli("init models --dataset images --pood pood --ci github")
    workflow = yaml.safe_load(Path(".github/workflows/robustness.yml").read_text())
    job = workflow["jobs"]["gate"]
    steps = {step.get("name"): step.get("run") for step in job["steps"]}
    assert workflow["permissions"] == {"contents": "read"} and job["steps"][0]["with"]["lfs"]
    Path("saecli.toml").write_text(Path("saecli.toml").read_text().replace("eps = 8", "eps = 32"))
    assert run("bash", "-c", steps["Audit"]).returncode == 1
    run("bash", "-e", "-c", steps["Summary"])
    assert Path("page.md").read_text().startswith("## Failed")


@pytest.mark.slow
def test_the_plain_training_loop(cli, audit):
    script = EXAMPLES / "pytorch/plain_loop.py"
    done = run(sys.executable, script, "images", "test_resnet", "new/v1.onnx", "2", "16")
    assert done.returncode == 0 and "Epoch 2" in done.stdout, done.stderr
    assert "6 classes" in cli("inspect new").out


@pytest.mark.slow
def test_the_lightning_example_resumes(audit):
    pytest.importorskip("lightning", reason="Lightning is no dependency of ours")
    script = EXAMPLES / "pytorch/with_lightning.py"
    for epochs in "1", "2":
        done = run(sys.executable, script, "images", "test_resnet", "last.ckpt", epochs, "16")
        assert done.returncode == 0, done.stderr
    assert "Restored all states" in done.stderr + done.stdout
