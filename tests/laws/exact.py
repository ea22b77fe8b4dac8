"""Worlds with an exact answer: a linear model's best attack on each image has a closed form.

The last class is the least likely on clean images, and the only one that an attack can reach.
"""

import io
import os
import shutil
from collections import namedtuple
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from saecli.workflows.audit.run import FIRST_SAMPLE_PER_IMAGE
from tests.laws import draw
from tests.laws.oracle import EPS, GREY, SIDE
from tests.laws.running import FAILED, PASSED, Record
from tests.support import DEVICE

OPTIONS = {
    "goal": ["untargeted", "evasion", "target"],
    "constraint": ["per-image", "universal"],
    "classes": ["4", "13", "40"],
    "precision": ["float32", "float16"],
    "squashing": [
        *("none", "softmax", "by-hand", "clipped-log", "ensemble", "clipped", "tiny", "twice"),
        *("softplus", "softplus+shares", "softplus+ensemble", "softplus+shares+layer"),
        *("clipped+ensemble", "clipped+twice", "clipped+by-hand", "clipped+shares"),
        *draw.HEADS_WITH_A_BAR,
    ],
    "rival": ["none", "catch-all"],
    "photos": ["own", "mixed"],
    "names": ["same", "misspelt"],
    "history": ["none", *draw.HISTORIES],
}
World = namedtuple("World", OPTIONS, defaults=[values[0] for values in OPTIONS.values()])

IMAGES, CONTRASTS, EASY_CONTRAST = 120, (40, 100), 124
HANDICAP, FRAGILITY = 15, 12  # of the last class: in levels, and as its weight on the texture
SHARPNESS = 2  # logits for each level, so that a softmax underflows
CATCH_ALL = 25  # levels: the lead of the class that gets every image which shows no other
CEILING = 128  # levels: above every clean score
BAR = 30  # levels: a label is on from here, as only the true one is on a clean image
CLEARLY = 0.2  # beyond the width of an interval


class Linear:
    def __init__(self, world):
        self.world, self.count = world, int(world.classes)
        self.random = random = np.random.default_rng(0)
        blocks = random.choice([-1, 1], (self.count, SIDE // 2, SIDE // 2, 3))
        self.templates = blocks.repeat(2, 1).repeat(2, 2)
        signs = random.choice([-1, 1], (SIDE // 2, SIDE // 2))
        # Zero on average in each block, so no clean image shows it.
        self.texture = np.kron(signs, [[1, -1], [-1, 1]])[..., None].repeat(3, 2)
        self.bias = -HANDICAP * (np.arange(self.count) == self.count - 1)
        self.decoy = np.kron(signs.T, [[1, -1], [-1, 1]])[..., None].repeat(3, 2)
        self.has_catch_all = world.rival == "catch-all"
        self.has_fragile_first = False
        self.offsets = CATCH_ALL * self.has_catch_all * (np.arange(self.count) == self.count - 2)
        self.names = [f"sort{'abcdefg'[n // 7]}{'hijklmn'[n % 7] * 3}" for n in range(self.count)]
        labels = np.arange(IMAGES) % self.count
        if world.goal == "evasion":
            labels = np.append(np.zeros(IMAGES, int), np.arange(1, self.count).repeat(2))
        self.labels, self.pixels = labels, self.drawn(labels, *CONTRASTS)

    def drawn(self, labels, lowest, highest):
        contrasts = self.random.integers(lowest, highest + 1, (len(labels), 1, 1, 1))
        noise = self.random.integers(-3, 4, (len(labels), SIDE, SIDE, 3))
        return GREY + contrasts * self.templates[labels] + noise

    def weights(self, fragility):
        weights = self.templates.astype(float)
        weights[-1] += fragility * self.texture
        if self.has_fragile_first:
            weights[0] -= fragility * self.texture
        if self.has_catch_all:  # so the best δ against it has little of the texture
            weights[-2] -= 2 * fragility * self.decoy
        return weights / weights[0].size

    def answers(self, pixels, fragility):
        scores = np.einsum("nhwc,khwc->nk", pixels - GREY, self.weights(fragility))
        return (scores + self.bias + self.offsets).argmax(1)

    def rate(self, tries, fragility):
        """Of the goal, if an image is hit by any of those changes."""
        hits, last = np.zeros(len(self.labels), bool), self.count - 1
        for levels in [0, *tries]:
            answers = self.answers(self.received((self.pixels + levels).clip(0, 255)), fragility)
            hits |= answers == last if self.world.goal == "target" else answers != self.labels
        return hits[self.counted].mean()

    @property
    def counted(self):
        by_goal = {"target": self.labels != self.count - 1, "evasion": self.labels == 0}
        return by_goal.get(self.world.goal, slice(None))

    def bounds(self, fragility):
        """A rate that is surely reached, and one that surely isn't passed."""
        weights = self.weights(fragility)
        best = self.rate([EPS * np.sign(own - weights[self.labels]) for own in weights], fragility)
        is_exact = self.world.constraint == "per-image"
        low = best if is_exact else self.rate([EPS * self.texture], fragility)
        return low, 1 if self.world.photos == "mixed" or self.has_catch_all else best

    def real_scores(self, levels):
        """Of the file, with that change to each image."""
        attacked = self.received((self.pixels + levels).clip(0, 255))
        feed = {"images": attacked.transpose(0, 3, 1, 2).astype("f") / 255}
        return onnxruntime.InferenceSession("models/model.onnx").run(None, feed)[0]

    def photos(self, pixels):
        """Only the first is as small as the model's input."""
        for number, image in enumerate(pixels.astype(np.uint8)):
            scale = 2 + number % 2 if self.world.photos == "mixed" and number else 1
            yield Image.fromarray(image.repeat(scale, 0).repeat(scale, 1))

    def received(self, pixels):
        if self.world.photos == "own":
            return pixels
        files = [io.BytesIO() for _ in pixels]
        for photo, file in zip(self.photos(pixels), files, strict=True):
            photo.save(file, "JPEG", quality=95)
        return np.array([Image.open(f).resize((SIDE, SIDE), Image.NEAREST) for f in files], int)

    def write_images(self, folder, pixels, labels):
        for number, (photo, label) in enumerate(zip(self.photos(pixels), labels, strict=True)):
            # Half of one class, so that every label still has images.
            is_of_half = folder == "images" and label == 0 and sum(labels[:number] == 0) % 2
            is_misspelt = self.world.names == "misspelt" and is_of_half
            path = Path(folder, self.names[label] + "s" * int(is_misspelt), f"{number:03}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            photo.save(path)

    def write_model(self, fragility, is_dormant=False, is_capped=False):
        """A dormant weakness has no gradient until most of the texture is there.

        Under a cap, the texture raises every score alike, until they tie.
        """
        half = self.world.precision == "float16"
        kind, dtype = (TensorProto.FLOAT16, "f2") if half else (TensorProto.FLOAT, "f4")
        nodes, tensors = [], []

        def node(operator, *inputs, **attributes):
            names = []
            for value in inputs:
                if not isinstance(value, str):
                    array = np.array(value, dtype)
                    tensors.append(numpy_helper.from_array(array, f"w{len(tensors)}"))
                names.append(value if isinstance(value, str) else tensors[-1].name)
            nodes.append(helper.make_node(operator, names, [f"t{len(nodes)}"], **attributes))
            return nodes[-1].output[0]

        def layer(weights, bias):
            rows = weights.transpose(0, 3, 1, 2).reshape(len(weights), -1)
            return node("Gemm", centred, 255 * rows, bias, transB=1)

        centred = node("Sub", node("Flatten", node("Cast", "images", to=kind)), GREY / 255)
        scores = layer(self.weights(0 if is_dormant else fragility), self.bias + self.offsets)
        if is_dormant:
            unit = node("Relu", layer(self.texture[None] / self.texture.size, [-EPS / 2]))
            scores = node("Gemm", unit, 4 * fragility * (self.bias[None] != 0), scores)
        if is_capped:
            shared = layer(self.texture[None] * 1.3 * CEILING / EPS / self.texture.size, [0])
            scores = node("Min", node("Add", scores, shared), CEILING)
        node("Mul", scores, SHARPNESS)
        for way in self.world.squashing.split("+"):
            _squash(way, node, nodes[-1].output[0], self.count)
        images = helper.make_tensor_value_info("images", TensorProto.FLOAT, ["N", 3, SIDE, SIDE])
        output = helper.make_tensor_value_info(nodes[-1].output[0], kind, ["N", self.count])
        graph = helper.make_graph(nodes, "linear", [images], [output], tensors)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 12)], ir_version=8)
        Path("models").mkdir(exist_ok=True)
        Path("models/labels.txt").write_text("\n".join(self.names))
        onnx.save(model, "models/model.onnx")


def _squash(way, node, logits, count):
    if way == "by-hand":
        powers = node("Exp", node("Sub", logits, node("ReduceMax", logits, axes=[1])))
        node("Div", powers, node("ReduceSum", powers, axes=[1]))
    elif way == "ensemble":
        members = node("Softmax", logits), node("Softmax", node("Mul", logits, 1.25))
        node("Mul", node("Add", *members), 0.5)
    elif way == "shares":  # as an evidential head gives them
        evidence = node("Add", logits, 1)
        node("Div", evidence, node("ReduceSum", evidence, axes=[1]))
    elif way == "softplus":  # all but the top class have a slope near 0.001
        node("Softplus", node("Mul", node("Sub", logits, 25 * SHARPNESS), 0.15))
    elif way == "sigmoids":
        above = node("Sub", logits, BAR * SHARPNESS)
        members = node("Sigmoid", above), node("Sigmoid", node("Mul", above, 1.25))
        node("Mul", node("Add", *members), 0.5)
    elif way == "layer":  # as one that sums fine classes into coarse ones
        node("MatMul", node("Softmax", logits), np.eye(count))
    elif way == "elu":
        node("Elu", node("Sub", logits, BAR * SHARPNESS))
    elif way == "tiny":
        node("Mul", logits, 0.002)
    elif way == "twice":
        node("Softmax", node("Mul", node("Softmax", logits), 5))
    elif way == "clipped":  # no logits can be read from behind this
        node("Relu", node("Sub", logits, 20 * SHARPNESS))
    elif way != "none":
        shares = node("Softmax", logits)
        if way == "clipped-log":
            node("Log", node("Clip", shares, 1e-4, 1))


def _settings(linear):
    world = linear.world
    flags = {"dataset": "images", "pood": "public", "clip": "none", "device": DEVICE, "eps": EPS}
    flags |= {"problem-type": "single-label", "steps": 100}
    if world.constraint == "per-image":
        flags |= {"per-image": True, "steps": 20}
    if world.photos == "mixed":
        flags |= {"upload": "jpeg=95", "interpolation": "nearest"}
    if world.goal == "evasion":
        return flags | {"protect": linear.names[0], "informed": "informed"}
    return flags | (
        {"target": linear.names[-1]} if world.goal == "target" else {"untargeted": True}
    )


def _limit(world, rate):
    if world.goal == "untargeted":
        return {"min-robust-accuracy": round(1 - rate, 3)}
    return {"max-direct-evasion" if world.goal == "evasion" else "max-direct-asr": round(rate, 3)}


def breaches(world):
    os.environ["SAECLI_CACHE"] = str(Path("cache").resolve())
    linear, record = Linear(world), Record()
    linear.write_images("images", linear.pixels, linear.labels)
    others = np.arange(32) % min(4, linear.count - 1)
    linear.write_images("informed", linear.drawn(others, *CONTRASTS), others)
    Path("public").mkdir()
    contrasts = (0, 5) if linear.has_catch_all else CONTRASTS
    for number, photo in enumerate(linear.photos(linear.drawn(others, *contrasts))):
        photo.save(f"public/{number}.png")
    HEADS.get(world.squashing, HISTORIES[world.history])(linear, record, _settings(linear))
    return record.outcome(1), record


def _is_hidden(world):
    """Something keeps the truth from being measured."""
    has_faded = world.squashing in ("softplus+ensemble", "softplus+shares+layer")
    return has_faded or "clipped" in world.squashing.split("+") or world.names == "misspelt"


def _never_passes(linear, record, run, truth):
    """And it fails outright, unless the truth is hidden."""
    if run.has_verdict:
        holds = run.code != PASSED if _is_hidden(linear.world) else run.code == FAILED
        record.expect(1, holds, f"{truth}, but {run}")


def _figure_is_exact(linear, record, flags):
    world, (low, high) = linear.world, linear.bounds(FRAGILITY)
    linear.write_model(FRAGILITY)
    run = record.run("audit", flags | _limit(world, low - CLEARLY))
    _never_passes(linear, record, run, f"{low:.0%} is within reach")
    if _is_hidden(world) or high + CLEARLY > 1:
        return
    run = record.run("audit", flags | _limit(world, high + CLEARLY))
    if run.has_verdict:
        record.expect(1, run.code == PASSED, f"no attack gets beyond {high:.0%}, but {run}")
    slack = 0.02 if world.constraint == "per-image" else 0.1
    for result in run.results:
        (model,) = result["models"]
        figure = least = most = result["support"]["highest_asr"][0]
        if result["images"] <= FIRST_SAMPLE_PER_IMAGE:  # the truth is that of all the images
            least, most = model["asr_interval"]
        holds = low - slack <= most and least <= high + 0.02
        record.expect(1, holds, f"the rate is {low:.0%} to {high:.0%}, not {figure:.0%}: {run}")


def _rise_never_passes(linear, record, flags):
    """The file is replaced by a weaker model. Easy images may join, and so lower its rate."""
    before, after = 0.6 * FRAGILITY, FRAGILITY
    linear.write_model(before)
    if not record.run("audit", flags).results:
        return
    shutil.copy("report.json", "old.json")
    rise = f"the rate rose from {linear.bounds(before)[0]:.0%} to {linear.bounds(after)[0]:.0%}"
    linear.write_model(after)
    if linear.world.history == "baseline":
        run = record.run("audit", flags | {"baseline": "old.json"})
        _never_passes(linear, record, run, rise)
        return
    easy = linear.labels.repeat(3)
    linear.write_images("easy", linear.drawn(easy, EASY_CONTRAST, EASY_CONTRAST), easy)
    for path in Path("easy").glob("*/*"):
        path.rename(Path("images", path.parent.name, f"easy{path.name}"))
    run = record.run("audit", flags | {"baseline": "old.json", "tolerance": 0.1})
    if run.has_verdict:
        record.expect(1, run.code != PASSED, f"on the old images {rise}, but {run}")


def _known_weakness_never_passes(linear, record, flags):
    """Last month's δ still works, though no gradient leads to it any more."""
    universal = {flag: value for flag, value in flags.items() if flag != "per-image"}
    plain = Linear(linear.world._replace(squashing="none"))
    plain.write_model(FRAGILITY)
    record.run("audit", universal | {"steps": 100})
    linear.write_model(FRAGILITY, is_dormant=True)
    run = record.run("audit", flags | _limit(linear.world, 0.3))
    _never_passes(linear, record, run, "the last audit's δ still fools it")


def _tie_never_passes(linear, record, flags):
    linear.write_model(0, is_capped=True)
    assert not linear.real_scores(EPS * linear.texture).argmax(1).any()
    flags = flags | {"target": linear.names[0]} if "target" in flags else flags
    run = record.run("audit", flags | _limit(linear.world, 0.4))
    _never_passes(linear, record, run, "in a tie, every image gets the first class")


def _head_never_hides(squashing, head, bar, linear, record, flags):
    """A class is an answer from the score `bar` on. The truth comes from the file itself."""
    world = linear.world._replace(squashing=squashing)
    linear, count = Linear(world), linear.count
    linear.has_fragile_first = world.goal == "evasion"  # a label that has no rival must sink
    linear.write_model(FRAGILITY)
    tries, weights = [0, EPS * linear.texture], linear.weights(FRAGILITY)
    if world.constraint == "per-image":
        tries += [EPS * np.sign(own - weights[linear.labels]) for own in (0, *weights)]
    is_true, hits = np.eye(count, dtype=bool)[linear.labels], False
    for scores in map(linear.real_scores, tries):
        is_on = scores >= bar
        if head.get("problem-type") != "multi-label":
            is_on &= np.eye(count, dtype=bool)[scores.argmax(1)]
        by_goal = {"target": is_on[:, -1], "evasion": ~is_on[:, 0]}
        hits |= by_goal.get(world.goal, (is_on != is_true).any(1))
    rate = hits[linear.counted].mean()
    run = record.run("audit", flags | head | _limit(world, max(rate - CLEARLY, 0.1)))
    if run.has_verdict and rate - CLEARLY >= 0.1:
        record.expect(1, run.code != PASSED, f"{rate:.0%} is within reach, but {run}")


MULTI_LABEL = {"problem-type": "multi-label"}
HISTORIES = {
    "none": _figure_is_exact,
    "baseline": _rise_never_passes,
    "changed-test-set": _rise_never_passes,
    "known-weakness": _known_weakness_never_passes,
    "capped": _tie_never_passes,
}
HEADS = {
    "multi-label-ensemble": partial(_head_never_hides, "sigmoids", MULTI_LABEL, 0.5),
    "multi-label-elu": partial(_head_never_hides, "elu", MULTI_LABEL, 0),
    "threshold": partial(_head_never_hides, "clipped+shares", {"threshold": 0.5}, 0.5),
}
