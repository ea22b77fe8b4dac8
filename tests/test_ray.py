"""A real Ray cluster of two nodes, on loopback."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import saecli
from saecli import load_result
from saecli.attacks.baselines.uap import Uap
from saecli.attacks.catalogue import ATTACKS, register_attack
from saecli.attacks.loop import Optimisation
from saecli.workflows.sweep.jobs import AttackJob
from tests.support.grids import read_csv, write_grid

# Read when Ray is imported: bind to loopback, and report nothing.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
cluster_utils = pytest.importorskip("ray.cluster_utils", reason="the ray extra isn't installed")
psutil = pytest.importorskip("psutil", reason="Ray brings it")


@pytest.fixture
def address(monkeypatch, tmp_path):
    # Without this file, Ray asks the clouds' metadata services which one it runs on.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_worker_niceness", "0")  # or the other tests starve the workers
    node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 2**27}
    node["node_ip_address"] = "127.0.0.1"
    cluster = cluster_utils.Cluster(True, head_node_args=node | {"include_dashboard": False})
    cluster.add_node(**node)
    yield cluster.address
    cluster.shutdown()


def kill_a_worker_in_mid_attack(kind="attack", seconds=0.5):
    """The first of this test's own workers that has spent so long on a job of that kind."""
    deadline, seen = time.monotonic() + 240, {}
    while time.monotonic() < deadline:
        for process in psutil.Process().children(recursive=True):
            try:
                if process.cmdline()[:1] != [f"ray::saecli-{kind}"]:
                    seen.pop(process.pid, None)
                    continue
            except psutil.Error:
                continue
            if time.monotonic() - seen.setdefault(process.pid, time.monotonic()) > seconds:
                process.send_signal(signal.SIGKILL)
                return True
        time.sleep(0.05)
    return False


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_gives_a_local_runs_results(cli, audit, address, monkeypatch):
    def build(settings, objective, pool, model):
        return Uap(settings, objective, pool, model)

    monkeypatch.setattr(ATTACKS, "registered", {})  # the workers must get it from this process
    register_attack("own", saecli.Attack("Own", build, saecli.Recipe(16, 0.01)))
    write_grid('attacks = ["sae", "own"]\neps = 6\ntargets = 1')
    command = "sweep grid.toml --set attack.steps=400"
    with ThreadPoolExecutor() as pool:
        killed = pool.submit(kill_a_worker_in_mid_attack)
        assert "Ray's 2 nodes" in cli(f"{command} --out shared --ray {address}").err
    assert killed.result()
    cli(command)

    def measured(folder):
        files = [Path(folder, "results", row["result"]) for row in read_csv(f"{folder}/grid.csv")]
        return [(r.perturbation_sha256, r.models) for r in map(load_result, files)]

    assert len(measured("shared")) == 2 and measured("shared") == measured("sae-sweep")


@pytest.mark.slow
def test_an_audit_on_a_cluster_that_loses_a_worker_has_a_local_runs_verdicts(
    ask, address, monkeypatch
):
    flags = "--eps 7 --max-direct-asr 0.14 --steps 200"
    local = ask(flags, expect=None)
    monkeypatch.delenv("SAECLI_CACHE")
    monkeypatch.setattr(Optimisation, "step", None)  # so only the workers can attack
    with ThreadPoolExecutor() as pool:
        killed = pool.submit(kill_a_worker_in_mid_attack, "audit", 3)
        shared = ask(f"{flags} --out shared --ray {address}", expect=None)

    def verdicts(found):
        return {claim["subject"]: claim["status"] for claim in found["claims"]}

    assert killed.result() and "Ray's 2 nodes" in shared["err"]
    assert verdicts(shared) == verdicts(local)
    assert len(set(verdicts(local).values())) > 1
    assert "SAECLI_CACHE" not in os.environ and any(Path("shared/cache").rglob("*.npz"))


@pytest.mark.slow
def test_hardening_has_each_of_its_audits_attack_on_the_cluster(cli, audit, address, monkeypatch):
    monkeypatch.setattr("saecli.attacks.run.AttackRun._train", None)
    flags = "--target bicycle --eps 8 --max-direct-asr 0.01 --steps 2 --attack-steps 4"
    command = f"harden models/v10.onnx --dataset images --pood pood --clip none {flags}"
    monkeypatch.setattr("saecli.workflows.retrain.budgets.breaking_eps", lambda *_: None)
    said = cli(f"{command} --time-limit 10m --ray {address}", expect=1).err
    assert "Auditing the new model" in said and "Ray's 2 nodes" in said


def test_a_worker_that_cant_see_the_folder_says_so():
    from saecli.workflows.ray_runner import _on_worker

    failure, _ = _on_worker(
        AttackJob(None, Path()), "cpu", Path("elsewhere/.marker"), Path(), ({}, {})
    )
    assert "shared folder" in failure.text


@pytest.mark.parametrize(("gpus", "max_calls"), [(0, 0), (0.5, 1)])
def test_a_gpu_worker_ends_after_its_job(monkeypatch, gpus, max_calls):
    from saecli.workflows import ray_runner
    from saecli.workflows.runner import Cluster

    monkeypatch.setattr("ray.nodes", lambda: [{"Alive": True, "Resources": {"CPU": 4, "GPU": 1}}])
    monkeypatch.setattr("ray.put", lambda value: value)
    runner = ray_runner.RayRunner(Cluster(ray="auto", gpus=gpus), "auto", Path("marker"), print)
    assert (runner.task._max_calls, runner.task._num_gpus) == (max_calls, gpus)
