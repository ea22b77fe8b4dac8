"""A world small enough to work out by hand: noisy templates, and nearest-template classifiers."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image

from saecli import ImageSet, Perturbation

SIDE = 16
# Not in alphabetical order, so that matching by position would show.
NAMES = ("palm_tree", "bicycle", "road", "cloud", "snake", "apple")
TARGET = 1
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
LUMA = np.array([0.299, 0.587, 0.114])

_rng = np.random.RandomState(0)
_tints = np.array([[0, 0, 0], [9, 0, -9], [-9, 0, 9], [0, 12, 0], [9, -9, 0], [-9, -9, -9]])
_strengths = np.array([2, 7, 7, 8, 9, 10]).reshape(6, 1, 1, 1)
TEMPLATES = 128 + _tints[:, None, None] + _strengths * _rng.choice([-1, 1], (6, SIDE, SIDE, 3))


def images(per_class=20, seed=0, names=NAMES):
    labels = np.tile(np.arange(len(names)), per_class)
    noise = np.random.RandomState(seed).normal(0, 40, (len(labels), SIDE, SIDE, 3))
    pixels = (TEMPLATES[labels] + noise).round().clip(0, 255).astype(np.uint8)
    return ImageSet.from_arrays(pixels, labels, names)


def pood():
    pixels = np.random.RandomState(1).randint(60, 196, (48, SIDE, SIDE, 3)).astype(np.uint8)
    return ImageSet.from_arrays(pixels, np.arange(48) % 3, ("violin", "teapot", "school bus"))


def pixels_of(image_set):
    return image_set.read(np.arange(len(image_set)), image_set.open(0).size[::-1])


def delta(levels=6.0, eps=32):
    """Towards the target. Six levels fool some images and not others."""
    direction = np.sign(TEMPLATES[TARGET] - TEMPLATES.mean(0)).transpose(2, 0, 1)
    change = direction * levels
    change[0, 0, 0] = eps * bool(levels)  # so that it counts as spending its budget
    return Perturbation((change / 255).astype(np.float32), NAMES[TARGET], eps)


def nearest(pixels, classes, grey=False):
    """What every toy model should answer."""
    differences = pixels[:, None].astype(float) - TEMPLATES[:classes]
    if grey:
        differences = differences @ LUMA
    return (differences**2).reshape(len(pixels), classes, -1).sum(2).argmin(1)


def model(
    path,
    classes=6,
    *,
    order=None,
    layout="nchw",
    dtype="float32",
    batch=None,
    scale=1,
    mean=(0, 0, 0),
    std=(1, 1, 1),
    bgr=False,
    grey=False,
    ending=None,
    extra_output=False,
    opset=17,
    weights_as_inputs=False,
    external=False,
    bias=0,
):
    """Writes a classifier that wants (x·scale − mean)/std. `order` lists its outputs' classes."""
    templates = (TEMPLATES[list(order or range(classes))] - 128) / 255
    channels = 1 if grey else 3
    templates = (templates @ LUMA)[..., None] if grey else templates
    flip = slice(None, None, -1 if bgr else 1)
    rows = templates[..., flip].transpose(0, 3, 1, 2).reshape(len(templates), -1) * 4
    identity = np.eye(len(rows))
    constants = {
        "gain": (np.array(std[:channels])[flip] / scale).reshape(1, -1, 1, 1),
        "offset": (np.array(mean[:channels])[flip] / scale - 128 / 255).reshape(1, -1, 1, 1),
        "w1": np.concatenate([rows, -rows]).T,
        "w2": np.concatenate([identity, -identity]),
        "b2": -(rows**2).sum(1) / 8 + bias,
    }
    weights = [numpy_helper.from_array(v.astype(np.float32), k) for k, v in constants.items()]
    weights.append(numpy_helper.from_array(np.array([batch or -1, rows.shape[1]]), "flat"))
    axes = [0, 3, 1, 2] if layout == "nhwc" else [0, 1, 2, 3]
    nodes = [
        helper.make_node("Cast", ["x"], ["floats"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Transpose", ["floats"], ["planes"], perm=axes),
        helper.make_node("Mul", ["planes", "gain"], ["scaled"]),
        helper.make_node("Add", ["scaled", "offset"], ["centred"]),
        helper.make_node("Reshape", ["centred", "flat"], ["row"]),
        helper.make_node("MatMul", ["row", "w1"], ["both"]),
        helper.make_node("Relu", ["both"], ["hidden"]),
        helper.make_node("Gemm", ["hidden", "w2", "b2"], ["z"]),
    ]
    count = batch or "N"
    outputs = [helper.make_tensor_value_info("z", 1, [count, len(rows)])]
    if ending == "ArgMax":
        nodes.append(helper.make_node("ArgMax", ["z"], ["y"], axis=1, keepdims=0))
        outputs = [helper.make_tensor_value_info("y", onnx.TensorProto.INT64, [count])]
    elif ending:
        nodes.append(helper.make_node(ending, ["z"], ["y"]))
        outputs = [helper.make_tensor_value_info("y", 1, [count, len(rows)])]
    if extra_output:
        outputs.insert(0, helper.make_tensor_value_info("hidden", 1, [count, 2 * len(rows)]))
    shape = [count, SIDE, SIDE, channels] if layout == "nhwc" else [count, channels, SIDE, SIDE]
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    inputs = [helper.make_tensor_value_info("x", element, shape)]
    if weights_as_inputs:
        inputs += [helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in weights]
    proto = helper.make_model(
        helper.make_graph(nodes, "toy", inputs, outputs, weights),
        opset_imports=[helper.make_opsetid("", opset)],
        ir_version=3 if weights_as_inputs else 8,
    )
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(proto, path, save_as_external_data=external, location=f"{path.name}.data")
    return path


def generator(offset, batch="N"):
    """An ONNX graph that adds `offset`, in levels, to every image."""
    shape = [batch, 3, SIDE, SIDE]
    graph = helper.make_graph(
        [helper.make_node("Add", ["x", "offset"], ["y"])],
        "generator",
        *([helper.make_tensor_value_info(name, 1, shape)] for name in "xy"),
        [numpy_helper.from_array(np.float32(offset) / np.float32(255), "offset")],
    )
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def write_folders(image_set, folder):
    for index, pixels in enumerate(pixels_of(image_set)):
        path = Path(folder, image_set.class_names[image_set.labels[index]], f"{index:04d}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def write_labels(path, names=NAMES):
    Path(path).write_text("\n".join(names) + "\n")


# Numbered so that only natural order puts them right.
SEQUENCE = {"v1.onnx": 2, "v2.onnx": 4, "v10.onnx": 6}


def write_audit(folder):
    for name, classes in SEQUENCE.items():
        model(folder / "models" / name, classes)
    write_labels(folder / "models" / "labels.txt")
    (folder / "models" / "config.json").write_text('{"problem_type": "single-label"}')
    write_folders(images(), folder / "images")
    write_folders(pood(), folder / "pood")
    delta().save(folder / "delta.safetensors")
