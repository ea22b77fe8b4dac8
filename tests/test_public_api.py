import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import saecli
from tests.support import toy

RELEASED = """
Attack AttackSettings AuditSettings Distilling EvaluationSettings Gate ImageSet InputError
Message Method ModelIO PerImageAttack Perturbation Progress Recipe Result Term TrainSettings
Universal attack audit evaluate export find_models from_torch load_images load_perturbation
load_result register_attack register_method sweep train_cil write_html
"""


def test_the_released_names_are_all_there():
    assert set(RELEASED.split()) <= set(saecli.__all__) <= set(dir(saecli))
    assert not hasattr(saecli, "evalute")


def test_settings_and_errors_load_no_heavy_library():
    code = "import saecli, sys; saecli.InputError, saecli.TrainSettings(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "pydantic" in loaded and not {"torch", "numpy"} & set(loaded)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: saecli.evaluate("m/", toy.images(), toy.delta()),
            r"Sequence\[ModelSpec\] as models",
        ),
        (lambda: saecli.evaluate(["m.onnx"], toy.images(), toy.delta()), "not the list"),
        (lambda: saecli.evaluate([], "images/", toy.delta()), "ImageSet as images, not the str"),
        (lambda: saecli.train_cil("data", {"method": "wa"}), "TrainSettings . None as settings"),
        (lambda: saecli.load_images("data", "val"), "'train', 'test'"),
        (lambda: saecli.find_models(["a.onnx", "b.onnx"]), "str . Path as paths"),
        (lambda: saecli.find_models("a.onnx", class_names="cat"), "as class_names"),
        (lambda: saecli.export(listener=None), "as listener"),
    ],
)
def test_a_wrong_kind_of_argument_gets_a_message(call, message):
    with pytest.raises(saecli.InputError, match=message):
        call()


def test_what_does_the_same_job_is_taken():
    toy.delta().save("d.safetensors")
    delta = saecli.load_perturbation(Path("d.safetensors"), eps=np.int64(toy.delta().eps))
    (model,) = saecli.find_models(toy.model("m.onnx"), class_names=np.array(toy.NAMES))
    assert delta.eps == toy.delta().eps and model.path.name == "m.onnx"


def test_a_public_function_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(saecli.load_result)) is saecli.load_result
