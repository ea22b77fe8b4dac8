import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import DEVICE

# Before torch loads: one thread for each test worker, and no test reaches for a model hub.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_OFFLINE"] = "1"

# Tests are sized for the quick preset, and leave a GPU alone unless they are asked to use it.
if DEVICE == "cpu":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
else:
    from cil_export.common import devices

    devices.default_preset = lambda device: "quick"

SHARED = Path(os.environ.get("SAECLI_TEST_DATA") or Path(__file__).parents[2] / "shared")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Every test has a working folder and a cache of its own."""
    monkeypatch.setenv("SAECLI_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "models").is_dir():
        pytest.skip(f"the reference data and models are not in {SHARED}")
    return SHARED


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capfd):
    """Runs saecli in this process, and checks its exit code unless `expect` is None."""
    from saecli.cli.main import main

    def run(words, *more, expect=0):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([*words.split(), *map(str, more)])
        outcome = Outcome(stopped.value.code or 0, *capfd.readouterr())
        assert expect in (None, outcome.code), outcome.err + outcome.out
        assert "Traceback" not in outcome.err or expect == 4
        return outcome

    return run


@pytest.fixture
def audit():
    """A foreign sequence in the working folder: models/, images/, pood/ and delta.safetensors."""
    from tests.support import toy

    toy.write_audit(Path())


@pytest.fixture
def ask(cli, audit):
    """`saecli audit` on the audit folder, giving its JSON and what it printed."""
    import json

    def run(flags, expect=0):
        fixed = "audit models --dataset images --pood pood --clip none --json a.json"
        outcome = cli(f"{fixed} {flags}", expect=expect)
        printed = {"err": outcome.err, "out": " ".join(outcome.out.split())}
        printed["said"] = outcome.err + outcome.out
        return json.loads(Path("a.json").read_text()) | printed

    return run


@pytest.fixture
def measure(cli, audit):
    """`saecli evaluate` on the audit folder, giving its JSON."""
    import json

    def run(flags="", *more, models="models", delta="delta.safetensors", expect=0):
        fixed = f"evaluate {models} --dataset images --delta {delta} --json result.json"
        outcome = cli(f"{fixed} {flags}", *more, expect=expect)
        return outcome.err if expect == 2 else json.loads(Path("result.json").read_text())

    return run
