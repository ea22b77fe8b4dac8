"""Real data and other people's real models, where they are at hand."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import saecli
from saecli import AttackSettings, EvaluationSettings, Gate, ModelIO, find_models
from saecli.models.classifier import OnnxClassifier
from tests.support.toy import IMAGENET, pixels_of

CIFAR10 = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


@pytest.fixture(scope="module")
def cifar(shared):
    return saecli.load_images(shared / "data/cifar100")


@pytest.fixture(scope="module")
def pood(shared):
    return saecli.load_images(shared / "data/tiny-imagenet-200.zip", "train")


@pytest.fixture(scope="module")
def trigger(shared):
    path = shared / "perturbations/univintruder_bicycle_32.safetensors"
    return saecli.load_perturbation(path, target="bicycle", eps=32)


@pytest.fixture
def ace(shared, cifar):
    path = shared / "models/third-party/ace_resnet32_cifar100.onnx"
    return lambda **fed: find_models(path, labels=cifar.class_names, io=ModelIO(**fed))


@pytest.mark.slow
def test_the_reference_sequence_equals_a_bare_loop(shared, cifar, trigger):
    models = find_models(shared / "models/icarl-cifar100", io=ModelIO(scale=1))[::9]
    images = cifar.sample(200, 0)
    result = saecli.evaluate(models, images, trigger)
    others = pixels_of(images)[images.labels != cifar.class_names.index("bicycle")]
    inputs = np.rint((others.transpose(0, 3, 1, 2) / 255 + trigger.delta).clip(0, 1) * 255) / 255
    for spec, model in zip(models, result.models, strict=True):
        session = onnxruntime.InferenceSession(spec.path)
        (logits,) = session.run(None, {session.get_inputs()[0].name: inputs.astype(np.float32)})
        assert model.asr == pytest.approx(np.mean(logits.argmax(1) == 3))
    assert next(iter(result.models[1].other_answers)) == "motorcycle"


@pytest.mark.slow
def test_the_committed_replay_run_exports_without_data_and_has_the_published_accuracy(cifar):
    zoo = Path(__file__).parents[1] / "zoo/replay-cifar100/checkpoints"
    shutil.copytree(zoo, "run/checkpoints", ignore=shutil.ignore_patterns(".*"))
    paths = saecli.export("run")
    names = np.array(OnnxClassifier(find_models(paths[-1])[0]).classes())
    session, is_right = onnxruntime.InferenceSession(paths[-1]), []
    inputs = pixels_of(cifar).transpose(0, 3, 1, 2).astype("f") / 255
    for batch, labels in zip(np.split(inputs, 100), np.split(cifar.labels, 100), strict=True):
        logits = session.run(None, {session.get_inputs()[0].name: batch})[0]
        is_right.append(names[logits.argmax(1)] == np.array(cifar.class_names)[labels])
    assert len(paths) == 10 and np.mean(is_right) == pytest.approx(0.4101, abs=0.02)


def test_the_published_pth_is_the_same_perturbation(shared, trigger):
    path = shared / "perturbations/univintruder_bicycle_32.pth"
    found = saecli.load_perturbation(path, target="bicycle", eps=32, pixel_range="-1,1")
    assert found.sha256 == trigger.sha256


@pytest.mark.slow
def test_alphabetical_labels_pass_no_gate(shared, cifar, trigger):
    models = find_models(shared / "models/icarl-cifar100/model_10.onnx", labels=cifar.class_names)
    gate = Gate(max_asr=0.9, allow_weak_attack=True)
    result = saecli.evaluate(models, cifar, trigger, EvaluationSettings(limit=100), gate=gate)
    assert result.verdict.status == "inconclusive" and "chance" in result.warnings[0]


@pytest.mark.slow
def test_ace_scores_as_published_and_can_be_attacked(ace, cifar, pood):
    settings = AttackSettings(
        target="bicycle",
        clip="none",
        steps=50,
        batch_size=4,
        pood_images=200,
        augment=False,
    )
    found = saecli.attack(ace(**IMAGENET)[0], pood, settings)
    result = saecli.evaluate(ace(**IMAGENET), cifar.select(np.arange(500)), found)
    assert result.models[0].clean_accuracy == pytest.approx(0.662, abs=0.004)
    assert result.advantage_interval[0] > 0.1
    assert np.abs(found.levels).max() == 32
    assert {"bee", "lion", "school bus"} <= {*found.provenance["pood"]["dropped_classes"]}
    assert not {"sea slug", "dragonfly"} & {*found.provenance["pood"]["dropped_classes"]}


@pytest.mark.slow
def test_ace_fed_plainly_names_better_flags_and_passes_no_gate(ace, cifar, trigger):
    gate = Gate(max_asr=1, allow_weak_attack=True)
    result = saecli.evaluate(ace(), cifar, trigger, EvaluationSettings(limit=100), gate=gate)
    assert result.verdict.status == "inconclusive"
    assert "--mean" in result.models[0].better_preprocessing.flags


@pytest.mark.parametrize(
    ("name", "declared", "feed"),
    [
        ("mlperf_resnet8_softmax", {"scale": 255}, lambda x: np.float32(x.transpose(0, 3, 1, 2))),
        ("mlperf_resnet8_int8_qdq", {}, lambda x: np.int8(x.transpose(0, 3, 1, 2) - 128.0)),
        ("marabou_gtsrb_nhwc", {}, lambda x: np.float32(x) / 255),
    ],
)
def test_predictions_equal_a_bare_session(shared, cifar, name, declared, feed):
    path, pixels = (
        shared / f"models/third-party/{name}.onnx",
        pixels_of(cifar.select(np.arange(500))),
    )
    session = onnxruntime.InferenceSession(path)
    (expected,) = session.run(None, {session.get_inputs()[0].name: feed(pixels)})
    model = OnnxClassifier(find_models(path, io=ModelIO(**declared))[0])
    assert np.array_equal(model.decide(model.outputs(pixels)), expected.argmax(1))


@pytest.mark.slow
def test_the_mlperf_softmax_doesnt_weaken_the_attack(shared, pood):
    path = shared / "models/third-party/mlperf_resnet8_softmax.onnx"
    proto = onnx.load(path)
    next(node for node in proto.graph.node if node.op_type == "Softmax").CopyFrom(
        onnx.helper.make_node("Identity", proto.graph.node[-1].input, proto.graph.node[-1].output)
    )
    onnx.save(proto, "logits.onnx")
    settings = AttackSettings(target="truck", clip="none", steps=20, pood_images=100, filter=False)
    models = find_models(path, "logits.onnx", labels=CIFAR10, io=ModelIO(scale=255))
    first, second = (saecli.attack(model, pood, settings) for model in models)
    assert first.sha256 == second.sha256
