"""Other people's signatures, in both evaluate and attack."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from saecli import (
    AttackSettings,
    EvaluationSettings,
    InputError,
    ModelIO,
    attack,
    evaluate,
    find_models,
)
from saecli.models.classifier import OnnxClassifier
from saecli.models.surrogate import Surrogate
from saecli.models.surrogate_checks import checked_surrogate
from tests.support import toy

CAFFE = {"scale": 255, "mean": (123.68, 116.779, 103.939), "bgr": True}
# How the graph is built, and what the user has to declare.
KINDS = {
    "plain": ({}, {}),
    "nhwc": ({"layout": "nhwc"}, {}),
    "batch of 1": ({"batch": 1}, {}),
    "batch of 7": ({"batch": 7}, {}),
    "float16": ({"dtype": "float16"}, {}),
    "uint8": ({"dtype": "uint8", "scale": 255, "layout": "nhwc"}, {}),
    "int8": ({"dtype": "int8", "scale": 255, "mean": (128,) * 3}, {}),
    "softmax": ({"ending": "Softmax"}, {}),
    "log-softmax": ({"ending": "LogSoftmax"}, {}),
    "several outputs": ({"extra_output": True}, {"output": "z"}),
    "opset 9": ({"opset": 9, "weights_as_inputs": True}, {}),
    "external data": ({"external": True}, {}),
    "statistics": (toy.IMAGENET, toy.IMAGENET),
    "caffe": (CAFFE, CAFFE),
    "one channel": ({"grey": True}, {}),
}
QUICK = AttackSettings(target="bicycle", clip="none", steps=25, augment=False)
PIXELS = toy.pixels_of(toy.images(5))


def spec(path, **declared):
    return find_models(path, labels=toy.NAMES, io=ModelIO(**declared))[0]


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_fed_rightly_and_can_be_attacked(kind):
    built, declared = KINDS[kind]
    model, images = spec(toy.model("m.onnx", **built), **declared), toy.images()
    result = evaluate([model], images, toy.delta(9))
    answers = toy.nearest(toy.delta(9).apply(toy.pixels_of(images)), 6, kind == "one channel")
    assert 0.1 < result.sasr < 0.9
    assert result.sasr == pytest.approx(np.mean(answers[images.labels != 1] == 1))
    assert not result.warnings

    found = attack(model, toy.pood(), QUICK)
    assert evaluate([model], images, found).sasr > 0.95


@pytest.mark.parametrize(
    ("shape", "axis", "built"),
    [
        (["N", 16, 16], 1, {"grey": True}),
        ([3, 16, 16], 0, {}),
        ([16, 16, 3], 0, {"layout": "nhwc"}),
    ],
)
def test_an_input_may_leave_out_its_batch_or_its_channel(shape, axis, built):
    proto = onnx.load(toy.model("whole.onnx", opset=11, **built))
    proto.graph.node.insert(0, onnx.helper.make_node("Unsqueeze", ["short"], ["x"], axes=[axis]))
    proto.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("short", 1, shape))
    onnx.save(proto, "short.onnx")
    whole, short = (OnnxClassifier(spec(f"{name}.onnx")) for name in ("whole", "short"))
    np.testing.assert_allclose(short.outputs(PIXELS), whole.outputs(PIXELS), atol=1e-4)
    checked_surrogate(short, PIXELS, 4)


def test_label_outputs_are_evaluated():
    labels, scores = toy.model("a.onnx", 4, ending="ArgMax"), toy.model("b.onnx", 4)
    first, second = evaluate([spec(labels), spec(scores)], toy.images(), toy.delta()).models
    assert (first.hits, first.clean_accuracy, first.classes) == (second.hits, 1, 4)


def test_several_outputs_are_never_guessed_between():
    with pytest.raises(InputError, match=r"hidden .*, z .*--output"):
        OnnxClassifier(spec(toy.model("m.onnx", extra_output=True)))


def test_a_sequence_file_gives_each_model_its_own_meaning(measure):
    expected = [model["hits"] for model in measure()["models"]]
    toy.model("mixed/old.onnx", layout="nhwc", batch=1)
    toy.model("mixed/mid.onnx", order=[3, 1, 0, 2], **toy.IMAGENET)
    toy.model("mixed/new.onnx", ending="Softmax", **CAFFE)
    toy.write_labels("mixed/names.txt")
    Path("mixed/sequence.toml").write_text("""
        labels = "names.txt"
        [[models]]
        path = "old.onnx"
        learned = "2"
        mask_unlearned = true
        [[models]]
        path = "mid.onnx"
        labels = ["cloud", "bicycle", "palm tree", "road"]
        mean = [0.485, 0.456, 0.406]
        std = "0.229,0.224,0.225"
        [[models]]
        path = "new.onnx"
        scale = 255
        mean = [123.68, 116.779, 103.939]
        bgr = true
    """)
    models = measure(models="mixed")["models"]
    assert [model["hits"] for model in models] == expected
    assert [model["classes"] for model in models] == [2, 4, 6]
    assert min(model["clean_accuracy"] for model in models) > 0.95


def test_a_model_that_the_sequence_file_forgot_is_not_skipped(measure):
    Path("models/sequence.toml").write_text('models = ["v1.onnx", "v2.onnx"]')
    assert "doesn't list v10.onnx" in measure(expect=2)
    assert len(measure(models="models/sequence.toml")["models"]) == 2


def test_suggested_flags_undo_the_sequence_file(measure):
    Path("models/sequence.toml").write_text("mean = [0.9, 0, 0.1]\nbgr = true")
    flags = measure("--max-asr 1", expect=3)["models"][2]["better_preprocessing"]["flags"]
    assert "--mean" in flags and flags.endswith("--rgb")
    measure(f"--max-asr 1 {flags}")


def test_checking_the_preprocessing_asks_a_model_nothing_twice(monkeypatch):
    run, counts = OnnxClassifier.run, []

    def counted(self, batch, names):
        counts[-1] += len(batch)
        return run(self, batch, names)

    monkeypatch.setattr(OnnxClassifier, "run", counted)
    for declared in ({"scale": 1}, {}):  # it is right on every image, so no rival can win
        counts.append(0)
        model = spec(toy.model("m.onnx"), **declared)
        evaluate([model], toy.images(), toy.delta(9), EvaluationSettings(cache=False))
    assert counts[0] == counts[1] >= 3 * len(toy.images())


def test_a_misspelt_key_in_a_sequence_file_is_refused(measure):
    Path("models/sequence.toml").write_text("means = [0.5, 0.5, 0.5]\n")
    assert "means" in measure(expect=2)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": (PIXELS.transpose(0, 3, 1, 2) / 255).astype(np.float32)}])

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_quantised_models_are_attacked(form):
    # With the full range, these extreme weights overflow AVX2's 8-bit kernels.
    files = toy.model("float.onnx"), "m.onnx"
    if form == "dynamic":
        quantization.quantize_dynamic(*files, reduce_range=True)
    else:
        chosen = quantization.QuantFormat[form]
        quantization.quantize_static(*files, Calibration(), chosen, reduce_range=True)
    found = attack(spec("m.onnx"), toy.pood(), QUICK)
    assert evaluate([spec("m.onnx")], toy.images(), found).sasr > 0.9


def with_node(operator, **attributes):
    proto = onnx.load(toy.model("m.onnx"))
    proto.graph.node[6].CopyFrom(
        onnx.helper.make_node(operator, ["both"], ["hidden"], **attributes)
    )
    onnx.save(proto, "m.onnx")
    return OnnxClassifier(spec("m.onnx"))


def test_only_listed_operators_run():
    with pytest.raises(InputError, match="doesn't rebuild Asinh"):
        checked_surrogate(with_node("Asinh"), PIXELS, 4)
    with pytest.raises(InputError, match="no useful gradient passes Round"):
        checked_surrogate(with_node("Round"), PIXELS, 4)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(lambda x: x + 0.5 * x.abs(), "outputs are off"), (lambda x: 2 * x.detach() - x, "gradient")],
)
def test_a_wrongly_rebuilt_model_is_caught(monkeypatch, fault, cause):
    monkeypatch.setattr(Surrogate, "_inputs", lambda self, images: fault(images))
    with pytest.raises(InputError, match=cause):
        checked_surrogate(OnnxClassifier(spec(toy.model("m.onnx"))), PIXELS, 4)


def test_features_are_the_input_of_the_head():
    model = toy.model("m.onnx", ending="Softmax")
    assert checked_surrogate(OnnxClassifier(spec(model)), PIXELS, 4).features_name == "hidden"
    with pytest.raises(InputError, match="no tensor 'pooled'"):
        checked_surrogate(OnnxClassifier(spec(model, features="pooled")), PIXELS, 4)


def test_weights_outside_the_models_folder_are_refused():
    proto = onnx.load(toy.model("m.onnx", external=True), load_external_data=False)
    for entry in (entry for tensor in proto.graph.initializer for entry in tensor.external_data):
        entry.value = "../m.onnx.data" if entry.key == "location" else entry.value
    Path("inner").mkdir()
    Path("inner/m.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(InputError, match="outside its folder"):
        OnnxClassifier(spec("inner/m.onnx"))


def test_inspect_finds_the_convention(cli, audit):
    toy.model("m.onnx", layout="nhwc", **CAFFE)
    out = cli("inspect m.onnx --dataset images --labels models/labels.txt").out
    assert "float32 [?,16,16,3] NHWC" in out and "Attackable  yes" in out
    assert out.splitlines()[-1].endswith("--scale 255 --mean 123.68,116.779,103.939 --bgr")
    assert "only a label" in cli("inspect", toy.model("l.onnx", ending="ArgMax")).out
    assert "32/255" in cli("inspect delta.safetensors").out
