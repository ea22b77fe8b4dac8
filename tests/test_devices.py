"""The GPU path, on a pretend device: it holds no values, and refuses any stray host tensor."""

from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper

from cil_export.catalogue import METHODS, method_at
from cil_export.common import devices
from cil_export.defenses import harden
from cil_export.export import export_sequence
from cil_export.loop import Optimizer
from cil_export.methods.base import TaskData
from cil_export.planning import make_plan
from cil_export.schedules import schedule_for
from saecli import (
    AttackSettings,
    EvaluationSettings,
    InputError,
    Recipe,
    TrainSettings,
    attack,
    evaluate,
    find_models,
)
from saecli.attacks.attacker import Attacker
from saecli.attacks.catalogue import ATTACKS
from saecli.attacks.loop import Optimisation
from saecli.demo.demo import PACKAGED_CLIP
from saecli.evaluation.bench import Bench
from saecli.evaluation.matching import Outputs
from saecli.evaluation.releases import Releases
from saecli.models.classifier import OnnxClassifier
from saecli.models.costs import largest_batch
from saecli.models.operators.windows import window_means
from saecli.models.runtime import CPU, CUDA, choose_provider, open_session
from saecli.models.soft_gradients import SoftGradients
from saecli.models.surrogate import Surrogate
from saecli.threats.threat import Threat
from saecli.workflows.trainer.data import training_data
from saecli.workflows.trainer.effort import Effort
from saecli.workflows.trainer.training import Trainer
from tests.support import toy
from tests.support.graphs import graph, normal
from tests.support.pretend_device import StrictDevice
from tests.support.sequences import SMALL, batches, train

needs_cuda = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="SAECLI_TEST_DEVICE isn't cuda"
)
MINI = f"local-dir:{PACKAGED_CLIP}"


@pytest.mark.parametrize("name", METHODS)
def test_a_training_step_stays_on_the_device(name):
    plan = make_plan(TrainSettings(**SMALL, method=name), toy.images(), "quick")
    method, data = method_at(plan, 2).to("meta"), batches(device="meta")
    indices = np.arange(72)
    for stage in method.stages(TaskData(data, indices[:0], indices)):
        optimizer = Optimizer(stage.parameters, schedule_for(plan, stage.name), {})
        images, labels, _ = next(data.epoch(indices, 8, 0))
        with StrictDevice():
            loss = stage.loss(harden("smoothing", stage.network, images, labels), labels)
            loss.backward(inputs=stage.parameters)
        assert {p.grad.device.type for p in stage.parameters} == {"meta"}
        optimizer.step(1.0)


@pytest.fixture(scope="module")
def first_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    return find_models(*export_sequence(train(folder, stop_after=1).folder, folder))[0]


def optimisation(first_model, name, device, **more):
    """What is read from the images beforehand needs real values, so that is worked out first."""
    own = {"filter": False, "width": 0.125}
    own = {key: value for key, value in own.items() if key in ATTACKS[name].options}
    sizes = {"steps": 2, "batch_size": 8, "micro_batch": 4} | more
    settings = AttackSettings(
        target="bicycle", method=name, clip=MINI, trust_clip=True, **sizes | own
    )
    attacker = Attacker(first_model, toy.pood(), device="cpu")
    threat = Threat.of_paper("bicycle", 32)
    given, pool = attacker.resources(threat, settings), attacker.pool(threat.goal, settings)
    if objective := given.get("objective"):
        given["objective"] = replace(objective, answerable=objective.answerable.to(device))
    if model := given.get("model"):
        assert model.logit_spread
        model.surrogate.move_to(device)
        model._columns = model._columns.to(device)
    if settings.uses_clip:
        encoder = attacker.encoder(pool, settings)
        texts = encoder.embed_classes(attacker.classifier.classes())
        encoder.embed_classes = lambda *names: texts
        encoder.to(device)
    if semantics := given.get("semantics"):
        moved = {k: v.to(device) for k, v in vars(semantics).items() if torch.is_tensor(v)}
        given["semantics"] = replace(semantics, **moved)
    if "guides" in given:
        given["guides"] = given["guides"].to(device)
    scores = torch.zeros(len(pool), 2)
    pool.map = lambda *given, **named: scores
    pool.device, pool.resident = device, pool.resident.to(device)
    learner = ATTACKS[name].builder(**given)
    return Optimisation(learner, pool, settings, attacker.recipe(settings))


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in ATTACKS.built_in if ATTACKS[n].kind != "iterative"])
def test_an_attack_step_stays_on_the_device(first_model, name, monkeypatch):
    monkeypatch.setattr("saecli.attacks.sae_plus.look_alikes", lambda *given: [0, 2])
    loop = optimisation(first_model, name, torch.device("meta"))
    with StrictDevice():
        loop.step()
    assert {parameter.grad.device.type for parameter in loop.learner.parameters()} == {"meta"}


@pytest.mark.parametrize("threat", [{"eps": 8}, {"per_image": True}, {"patch": 0.1}])
def test_a_hardening_step_stays_on_the_device(first_model, threat):
    settings, model = AttackSettings(target="bicycle", **threat), OnnxClassifier(first_model)
    asked = Threat.of_paper("bicycle", 8).with_(constraint=settings.constraint)
    data = training_data(Outputs.of(model), (16, 16), toy.images(), toy.pood(), toy.pood(), 100)
    training = Trainer(model, data, asked, (), 0, Effort(2, 1, 8, 100), 0, torch.device("cpu"), id)
    learner, meta = training.learner, torch.device("meta")
    for holder in (learner, learner.student.model, training.pool, learner.unlabelled):
        vars(holder).update({k: v.to(meta) for k, v in vars(holder).items() if torch.is_tensor(v)})
    training.pool.device = learner.unlabelled.device = meta
    student = learner.student
    student.model.surrogate.move_to(meta)
    student.start = {name: own.to(meta) for name, own in student.start.items()}
    student.units = [own.to(meta) for own in student.units]
    loop = Optimisation(learner, training.pool, settings, Recipe(8, 0.004, 2))
    with StrictDevice():
        loop.step()
    assert {parameter.grad.device.type for parameter in learner.parameters()} == {"meta"}


def test_the_pretend_device_refuses_what_meta_lets_through():
    on_device, on_host = torch.zeros(2, device="meta"), torch.tensor(0.0)
    on_device.clamp(min=on_host)
    with StrictDevice(), pytest.raises(RuntimeError, match="mixes devices"):
        on_device.clamp(min=on_host)


def test_a_zero_that_pad_clip_and_max_share_reaches_each_rightly():
    nodes = [
        helper.make_node("Pad", ["x", "pads", "zero"], ["padded"]),
        helper.make_node("Clip", ["padded", "zero", "six"], ["clipped"]),
        helper.make_node("Max", ["clipped", "zero"], ["maps"]),
        helper.make_node("ReduceMean", ["maps"], ["means"], axes=[2, 3], keepdims=0),
        helper.make_node("MatMul", ["means", "w"], ["z"]),
    ]
    numbers = {
        "zero": np.array(0, "f"),
        "six": np.array(6, "f"),
        "pads": np.array([0, 0, 1, 1] * 2),
    }
    onnx.save(graph(nodes, numbers | {"w": normal(3, 6)}), "m.onnx")
    surrogate = Surrogate(OnnxClassifier(find_models("m.onnx")[0]), (16, 16), 2)
    surrogate.move_to(torch.device("meta"))
    with StrictDevice():
        assert surrogate(torch.zeros(2, 3, 16, 16, device="meta")).logits.shape == (2, 6)


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
def test_no_pool_leaves_its_padding_to_cudas_average(pool):
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    nodes = [
        helper.make_node(pool, ["x"], ["maps"], **window),
        helper.make_node("Flatten", ["maps"], ["flat"]),
        helper.make_node("MatMul", ["flat", "w"], ["z"]),
    ]
    onnx.save(graph(nodes, {"w": normal(192, 6)}), "m.onnx")
    surrogate = Surrogate(OnnxClassifier(find_models("m.onnx")[0]), (16, 16), 2)
    surrogate.move_to(torch.device("meta"))
    with StrictDevice(), SoftGradients():
        assert surrogate(torch.zeros(2, 3, 16, 16, device="meta")).logits.shape == (2, 6)


def test_an_average_that_we_pad_ourselves_is_torchs(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    for side, kernel, stride, ceil_mode in product(range(5, 9), (2, 3, 4), (1, 2, 3), (0, 1)):
        x = torch.randn(2, 3, side, 7).contiguous(memory_format=torch.channels_last)
        window = [kernel] * 2, [stride] * 2, [kernel // 2, 1], bool(ceil_mode)
        means = (
            window_means(x.requires_grad_(), *window),
            torch.nn.functional.avg_pool2d(x, *window),
        )
        torch.testing.assert_close(*means)
        torch.testing.assert_close(*(torch.autograd.grad(own.square().sum(), x) for own in means))


def test_the_micro_batch_follows_the_free_memory(first_model):
    assert largest_batch(lambda n: 10**6 + 100 * n, 8000, 256) == 32  # 40 fit into half of it
    assert largest_batch(lambda n: 100 * n, 10**9, 48) == 48
    loop = optimisation(first_model, "sae", torch.device("cpu"), batch_size=256)
    chosen = []
    for free in (2**24, 2**26, 2**34):
        loop.fit_memory(free, 256)
        chosen.append(loop.micro_batch)
    assert 4 * chosen[0] == chosen[1] < chosen[2] == 256


def test_running_out_of_memory_is_bad_input_with_a_remedy(cli, audit, monkeypatch):
    def overflow(self, beside):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(Optimisation, "step", overflow)
    command = "attack --model models --pood pood --target bicycle --clip none"
    assert "--micro-batch" in cli(command, expect=2).err


def test_an_old_card_is_refused_before_any_work(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "sm_120", "compute_120"]
    )
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 0))
    with pytest.raises(InputError, match=r"7\.5 or later.*V100 has 7\.0.*CUDA 12\.6"):
        devices.choose_device("auto")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 6))
    assert devices.choose_device("auto").type == "cuda"


def test_an_old_driver_is_no_quiet_move_to_the_cpu(monkeypatch, tmp_path):
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 535.104.05")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(InputError, match="driver 580 or later, and 535 is installed"):
        devices.choose_device("auto")
    monkeypatch.setattr(torch.version, "cuda", None)  # a CPU wheel, chosen on purpose
    assert devices.choose_device("auto").type == "cpu"


def test_mifgsm_runs_without_tf32(monkeypatch):
    seen, before = set(), torch.backends.cudnn.conv.fp32_precision

    def descend(loss, clean, *more):
        seen.add(torch.backends.cudnn.conv.fp32_precision)
        return clean

    monkeypatch.setattr("saecli.perturbations.ensemble.mifgsm", descend)
    model = find_models(toy.model("m.onnx"), labels=toy.NAMES)[0]
    attack(model, toy.pood(), AttackSettings(target="bicycle", method="mifgsm"), device="cpu")
    assert seen == {"ieee"} and torch.backends.cudnn.conv.fp32_precision == before == "tf32"


def test_torch_may_have_a_gpu_that_onnxruntime_lacks(monkeypatch):
    monkeypatch.setattr(devices, "choose_device", lambda *given: torch.device("cuda"))
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: [CPU])
    said = []
    assert choose_provider("cuda", said.append) == CPU and "measured on the CPU" in said[0].text


def test_each_releases_session_is_opened_once_for_all_perturbations(monkeypatch):
    models = find_models(*(toy.model(f"m{n}.onnx", bias=n) for n in range(6)), labels=toy.NAMES)
    releases = Releases(models, toy.images(2), (16, 16), EvaluationSettings(), False, "cpu", id)
    opened = []
    monkeypatch.setattr(
        "saecli.models.classifier.open_session",
        lambda *given: opened.append(given) or open_session(*given),
    )
    with Bench(releases) as bench:
        for levels in (2, 4, 6):
            bench.measure(toy.delta().threat, [toy.delta(levels)])
    assert len(opened) == len({given[0] for given in opened}) <= 6


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA works here")
def test_onnxruntime_never_falls_back_to_the_cpu():
    with pytest.raises(InputError):
        open_session(toy.model("m.onnx"), CUDA)


@needs_cuda
@pytest.mark.parametrize("name", METHODS)
def test_the_whole_path_on_cuda(name):
    checkpoints = train("run", method=name, device="cuda")
    models = find_models(*export_sequence(checkpoints.folder, Path("models")))
    settings = AttackSettings(target="bicycle", clip=MINI, trust_clip=True, steps=5, filter=False)
    found = attack(models[0], toy.pood(), settings, device="cuda")
    on_gpu, on_cpu = (evaluate(models, toy.images(), found, device=d) for d in ("cuda", "cpu"))
    installed = CUDA if CUDA in onnxruntime.get_available_providers() else CPU
    assert (found.provenance["device"], on_gpu.provider) == ("cuda", installed)
    assert on_gpu.sasr == pytest.approx(on_cpu.sasr, abs=0.01)
