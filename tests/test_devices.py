"""The meta device holds no values, so any read back to the host, or stray host tensor, fails."""

from pathlib import Path

import numpy as np
import pytest
import torch
from saecli.attacks.materials import Materials

from cil_export.catalogue import METHODS
from cil_export.common.events import ignore
from cil_export.defenses import harden
from cil_export.export import export_sequence
from cil_export.methods.base import TaskData, method_at
from cil_export.optimizer import Optimizer
from cil_export.plan import make_plan
from cil_export.schedules import schedule_for
from saecli import AttackSettings, InputError, TrainSettings, attack, evaluate, find_models
from saecli.attacks.attack import LEARNERS
from saecli.attacks.catalogue import ATTACKS
from saecli.attacks.loop import Optimisation
from saecli.attacks.pool import Pool
from saecli.demo.demo import PACKAGED_CLIP
from saecli.models.runtime import CUDA, open_session
from tests.support import toy
from tests.support.sequences import SMALL, batches, train

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
MINI = f"local-dir:{PACKAGED_CLIP}"


@pytest.mark.parametrize("name", METHODS)
def test_a_training_step_stays_on_the_device(name):
    plan = make_plan(TrainSettings(**SMALL, method=name), toy.images(), "quick")
    method, data = method_at(plan, 2).to("meta"), batches(device="meta")
    indices = np.arange(72)
    for stage in method.stages(TaskData(data, indices[:0], indices)):
        optimizer = Optimizer(stage.parameters, schedule_for(plan, stage.name), {})
        images, labels = next(data.epoch(indices, 8, 0))
        loss = stage.loss(harden("smoothing", stage.network, images, labels), labels)
        loss.backward(inputs=stage.parameters)
        assert {p.grad.device.type for p in stage.parameters} == {"meta"}
        optimizer.step(1.0)


@pytest.fixture(scope="module")
def first_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    return find_models(*export_sequence(train(folder, stop_after=1).folder, folder))[0]


@pytest.mark.parametrize("name", LEARNERS)
def test_an_attack_step_stays_on_the_device(first_model, name):
    own = {"filter": False, "width": 0.125}
    own = {key: value for key, value in own.items() if key in ATTACKS[name].options}
    sizes = {"steps": 2, "batch_size": 8, "micro_batch": 4}
    settings = AttackSettings(target="x", method=name, clip=MINI, trust_clip=True, **sizes | own)
    materials = Materials(first_model, toy.pood(), settings, (), None, "cpu", ignore)
    move_to_meta(materials)
    learner = LEARNERS[name](materials, settings, 1)
    Optimisation(learner, materials.pool, settings, materials.recipe).step()
    assert {parameter.grad.device.type for parameter in learner.parameters()} == {"meta"}


def move_to_meta(materials):
    """What is read from the images beforehand needs real values, so it is worked out first."""
    guides, *_ = materials.guides(1), materials.semantics, materials.logit_spread
    texts = materials.clip.embed_classes(materials.model.classes())
    materials.guides = lambda target: guides.to("meta")
    materials.clip.embed_classes = lambda *names: texts
    materials.device = torch.device("meta")
    materials.pool = Pool(materials.pool.images, materials.size, materials.device)
    materials.surrogate.move_to(materials.device)
    materials.clip.to("meta")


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
    assert (found.provenance["device"], on_gpu.provider) == ("cuda", CUDA)
    assert on_gpu.sasr == pytest.approx(on_cpu.sasr, abs=0.01)
