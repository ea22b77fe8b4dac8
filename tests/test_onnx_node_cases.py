"""ONNX's own tests of its operators, against ours. Each is right, or refused by name."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from saecli.models.interpreter import unsupported
from saecli.models.operators.refusal import Unsupported
from tests.support.graphs import interpreted


def data_of(case):
    """Older releases keep these in files."""
    if case.model is not None:
        return case.model, *case.data_sets[0]
    folder = Path(case.model_dir)
    model = onnx.load(folder / "model.onnx")
    if not all(
        own.type.HasField("tensor_type") for own in (*model.graph.input, *model.graph.output)
    ):
        return model, [None], [None]
    files = (sorted(folder.glob(f"test_data_set_0/{kind}_*.pb")) for kind in ("input", "output"))
    return model, *([*map(onnx.load_tensor, own)] for own in files)


def as_tensor(value):
    """None for a sequence or an optional, which no classifier takes or gives."""
    if isinstance(value, onnx.TensorProto):
        value = numpy_helper.to_array(value)
    if not isinstance(value, np.ndarray | np.generic):
        return None
    # As when a graph is simplified. The answers for half precision would be too coarse.
    return numpy_helper.from_array(np.asarray(value, "f" if value.dtype == np.float64 else None))


def outcome(case):
    model, *data = data_of(case)
    inputs, outputs = ([*map(as_tensor, own)] for own in data)
    if unsupported(model.graph) or None in inputs + outputs:
        return "doesn't apply"
    for value, tensor in zip(model.graph.input, inputs, strict=True):
        model.graph.initializer.append(tensor)
        model.graph.initializer[-1].name = value.name
    found = compared(model, outputs, case.rtol)
    if found == "refused" and len(outputs) > 1:  # a classifier seldom reads the others
        del model.graph.output[1:]
        found = compared(model, outputs[:1], case.rtol).replace("right", "first output right")
    return found


def compared(model, outputs, tolerance):
    try:
        found = interpreted(model)
    except Unsupported:
        return "refused"
    except Exception as error:
        return f"crashes: {error!r}"
    for ours, theirs in zip(found, map(numpy_helper.to_array, outputs), strict=True):
        slack = 1e-5
        if theirs.dtype.name == "bfloat16":  # we compute these in float32
            theirs, tolerance, slack = theirs.astype("f"), 2**-6, 2**-7
        if ours.shape != theirs.shape or not np.allclose(
            ours.numpy(), theirs, tolerance, slack, True
        ):
            return "wrong"
    return "right"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_none_is_wrong_and_none_crashes():
    outcomes = {case.name: outcome(case) for case in load_model_tests(kind="node")}
    print(counts := Counter(outcomes.values()))
    fine = ("right", "first output right", "refused", "doesn't apply")
    assert {name: found for name, found in outcomes.items() if found not in fine} == {}
    assert counts["right"] > 2 * counts["refused"]
