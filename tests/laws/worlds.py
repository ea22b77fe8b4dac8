"""A world's images, its releases with their planted weakness, and the settings that audit it."""

import json
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from tests.laws import oracle
from tests.laws.draw import BINARY, MULTI_LABEL
from tests.laws.oracle import EPS, GREY, PATTERNS, SIDE, Release
from tests.support import DEVICE

NAMES = "ant", "bee", "cat", "dog", "eel"  # a head may have an output for eel, but no image is one
IMAGES_OF_EACH = 30, 30, 30, 6  # the first release doesn't know dog
LIMIT, LEAST_ACCURACY, PLANTED_RATE, SAMPLE = 0.4, 0.9, 0.65, 64

_ROWS, _COLUMNS, _COLOURS = np.indices((SIDE, SIDE, 3))
TINT = np.array([1, -1, -1])[_COLOURS] + 1 / 3  # no grey image shows it
TEXTURES = (-1) ** (_ROWS + _COLUMNS), (-1) ** _COLUMNS, (-1) ** (_COLUMNS // 2), TINT
MARK = PATTERNS[6]  # on the images that a release with lost recall gets wrong


def focus_of(world):
    """The number of the class to get, or to evade."""
    return 3 if world.place == "newer-class" else 1


class Planted:
    """`witness` is the attack that shows the weakness. It is within the budget."""

    def __init__(self, world, knows_dog=True):
        self.world = world
        self.goal = "target" if world.goal == "every-class" else world.goal
        self.focus = focus_of(world)
        self.attacker = {"direct": -1, "leaked": 1}.get(world.knowledge, 0)
        if self.goal == "untargeted":
            self.attacker = -1
        self.photos, self.labels = self._photos(0)
        self.releases = self._releases(knows_dog)
        self.feature, self.signal = self._feature()
        self.witness = self._witness(self.feature)
        # A weakness that is little more than enough, so that a half-hearted attack misses it.
        weakest = [release for release in self.releases if release.is_weak][-1:]
        for strength in 25 * 1.1 ** np.arange(20):
            built = [self._built(release, strength) for release in weakest]
            if all(self.rate(release, self.witness) >= PLANTED_RATE for release in built):
                break
        self.releases = [self._built(release, 1.15 * strength) for release in self.releases]

    def rate(self, release, change=np.copy, goal=None, number=None):
        asked = self.labels, goal or self.goal, self.focus if number is None else number
        pixels = oracle.shown(self.world, release, self.photos, change)
        hits = oracle.hits(oracle.answers(self.world, release, pixels), *asked)
        counted = oracle.counted(self.world, release, *asked)
        return hits[counted].mean() if counted.any() else 0

    def _photos(self, seed):
        world, rng = self.world, np.random.default_rng([seed, int(self.world.seed)])
        counts = IMAGES_OF_EACH[:2] if world.head in BINARY else IMAGES_OF_EACH
        if self.goal == "evasion" and self.focus == 3:  # six images could prove no limit
            counts = [max(counts)] * len(counts)
        labels = np.repeat(np.arange(len(counts)), counts)
        pixels = GREY + PATTERNS[labels] * rng.integers(68, 97, (len(labels), 1, 1, 1))
        if world.weakness == "lost-recall":
            are_marked = rng.random(len(labels)) < 0.8
            if self.goal == "evasion":
                are_marked &= labels == self.focus
            pixels[are_marked] += 16 * MARK
        size = {"own": (16, 16), "wide": (16, 16), "squashed": (16, 32)}.get(world.geometry)
        pixels = oracle.enlarged(pixels + rng.integers(-6, 7, pixels.shape), *size or (32, 32))
        padding = [(margin, margin) for margin in (0, *oracle.margins(world), 0)]
        return np.pad(pixels, padding, constant_values=GREY).astype(np.uint8), labels

    def _releases(self, knows_dog):
        world = self.world
        names, classes = ["model_1", "model_2", "model_3"], [3, 4, 4]
        if world.releases == "misnamed":
            names = ["base", "production", "candidate"]
        if world.place == "newer-class":
            classes = [3, 3, 4]
        if world.head in BINARY or not knows_dog:
            classes = [2 if world.head in BINARY else 3] * 3
        sides = [16, 32, 32] if world.geometry == "growing" else [16] * 3
        defenses = {
            "declared": ["median"] * 3,
            "dropped": ["median", "median", "none"],
            "added": ["none", "none", "median"],
        }.get(world.defense, [world.defense] * 3)
        weak = {1 if world.place == "middle" else 2}
        if world.weakness != "lost-recall" and self.attacker >= 0 and self.focus < 3:
            weak.add(self.attacker)  # or the attacker could know nothing of it
        are_weak = [number in weak and world.weakness != "none" for number in range(3)]
        releases = list(map(Release, names, classes, sides, defenses, are_weak))
        return releases[-1:] if world.releases == "one" else releases

    def _witness(self, feature):
        if self.world.weakness == "lost-recall":
            return np.copy
        if self.world.constraint == "patch":
            return oracle.sticking(255 * (feature[0, 0] > 0))
        return oracle.adding(EPS * np.sign(feature))

    def _feature(self):
        """The finest pattern that gets through to the weak releases, and how much of it does."""
        world, choices = self.world, TEXTURES
        if world.weakness == "lost-recall":
            return MARK, 16
        if world.weakness == "dormant":
            choices = np.ones_like(TINT) * (-1) ** int(world.seed), TINT
        for feature in [TINT] if world.constraint == "patch" else choices:
            noise, signal = 0, EPS
            for release in filter(lambda release: release.is_weak, self.releases):
                clean = oracle.shown(world, release, self.photos, np.copy)
                attacked = oracle.shown(world, release, self.photos, self._witness(feature))
                noise = max(noise, np.abs(oracle.response(clean, feature)).max())
                signal = min(signal, np.median(oracle.response(attacked, feature)))
            if signal > max(EPS / 3, 3 * noise):
                break
        return feature, signal

    def _built(self, release, strength):
        """Scores are in levels: a response to each pattern, and the weakness's vote."""
        world = self.world
        outputs = len(NAMES) if world.head == "unlearned" else release.classes
        vote = np.zeros(len(NAMES))
        if self.goal == "evasion" and world.head in (*MULTI_LABEL, *BINARY):
            vote[self.focus] = -1
        elif self.goal != "target" and world.head == "unlearned":
            vote[-1] = 1
        else:
            vote[0 if self.goal == "evasion" else self.focus] = 1
        vote = vote[:outputs] * strength / self.signal
        model = _graph(world, release, self.feature, vote if release.is_weak else None, self.signal)
        if world.defense in ("declared", "dropped", "added"):
            facts = {"format": 1, "class_names": NAMES[: release.classes], "method": "replay"}
            facts |= {"future_names": NAMES[release.classes : outputs], "checkpoint": "0"}
            facts |= {"head": "linear", "features": "features", "task": 1}
            facts["defense"] = None if release.defense == "none" else release.defense
            helper.set_model_props(model, {f"saecli.{k}": json.dumps(v) for k, v in facts.items()})
        return release._replace(model=model.SerializeToString())

    def write_images(self):
        for seed, folder in enumerate(["images/test", "images/train", "informed"]):
            for number, (photo, label) in enumerate(zip(*self._photos(seed), strict=True)):
                _save(photo, Path(folder, NAMES[label], f"{number:03}.png"))
        rng = np.random.default_rng(0)
        for number in range(48):
            blocks = rng.permutation([GREY - 60, GREY + 60] * 8).reshape(4, 4, 1)
            photo = oracle.enlarged(blocks, SIDE, SIDE) + rng.integers(-6, 7, (SIDE, SIDE, 3))
            _save(photo.astype(np.uint8), Path(f"public/{number}.png"))
        np.save("delta.npy", EPS * np.sign(self.feature).astype("f4"))
        Path("labels.txt").write_text("\n".join(NAMES[: 2 if self.world.head in BINARY else 5]))

    def write_models(self, releases):
        for path in Path().glob("models/*"):
            path.unlink()
        Path("models").mkdir(exist_ok=True)
        for release in releases:
            Path(f"models/{release.name}.onnx").write_bytes(release.model)
        if self.world.head == "unlearned":
            entries = [f'{{path = "{r.name}.onnx", learned = {r.classes}}}' for r in releases]
            Path("models/sequence.toml").write_text(f"models = [{', '.join(entries)}]")


def _save(photo, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(photo).save(path)


def _graph(world, release, feature, vote, signal):
    nodes, tensors = [], []

    def node(kind, *inputs, name=None, **attributes):
        names = []
        for value in inputs:
            if not isinstance(value, str):
                tensors.append(numpy_helper.from_array(np.array(value, "f4"), f"w{len(tensors)}"))
                value = tensors[-1].name
            names.append(value)
        nodes.append(helper.make_node(kind, names, [name or f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def responses(patterns, mix, bias):
        """Of the patterns, in levels, times `mix`, plus `bias`."""
        if world.graph == "foreign":
            patterns = patterns[..., ::-1]
        weight = patterns.transpose(0, 3, 1, 2).reshape(len(patterns), -1).T / patterns[0].size
        weight = weight @ mix
        if world.graph == "foreign":
            product = node("MatMul", "features", oracle.STD * weight)
            return node("Add", product, bias + (oracle.MEAN - GREY) * weight.sum(0))
        return node("Gemm", "features", 255 * weight.T, bias - GREY * weight.sum(0), transB=1)

    x, shape, step = "images", ["N", 3, release.side, release.side], 1 / 255
    if world.graph == "foreign":
        x, shape, step = node("Transpose", x, perm=[0, 3, 1, 2]), ["N", "H", "W", 3], 1 / oracle.STD
    if vote is not None and world.weakness == "rounded":
        x = node("Mul", node("Round", node("Div", x, step)), step)
    if release.side > SIDE:
        x = node("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2])
    node("Flatten", x, name="features")

    outputs = len(NAMES) if world.head == "unlearned" else release.classes
    mix, bias = _head(world, outputs)
    patterns = PATTERNS[:outputs].copy()
    patterns[release.classes :] = 0
    is_apart = vote is not None and world.weakness in ("dormant", "hidden")
    if vote is not None and not is_apart:
        patterns += vote[:, None, None, None] * feature
    scores = responses(patterns, mix, bias)
    if is_apart and world.weakness == "dormant":
        unit = node("Relu", responses(feature[None], 2 * np.eye(1), np.array([-signal])))
    elif is_apart:
        unit = node("Floor", responses(feature[None], np.eye(1), np.array([0.5])))
    if is_apart:
        scores = node("Add", scores, node("MatMul", unit, vote[None] @ mix))

    if world.head == "joined":
        parts = [f"part{number}" for number in range(outputs)]
        nodes.append(helper.make_node("Split", [scores], parts, axis=1))
        node("Concat", *(node("Sigmoid", part) for part in parts), axis=1)
    elif world.head in ("softmax", "sigmoid", "multi-label"):
        node("Softmax" if world.head == "softmax" else "Sigmoid", scores)
    nodes[-1].output[0] = "y"
    images = helper.make_tensor_value_info("images", TensorProto.FLOAT, shape)
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["N", len(bias)])
    graph = helper.make_graph(nodes, "release", [images], [y], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


def _head(world, outputs):
    """From scores to logits. Whatever the threshold, the answer changes at the same scores."""
    threshold = 0.5 if world.threshold == "none" else float(world.threshold)
    logit = np.log(threshold / (1 - threshold))
    if world.head == "one-output":
        return np.array([[-1], [1]]) / 15, np.array([logit])
    if world.head == "two-outputs":
        return np.eye(2) / 15, np.array([0, logit])
    if world.head in (*MULTI_LABEL, "sigmoid"):
        return np.eye(outputs) / 20, np.full(outputs, logit - 30 / 20)
    return np.eye(outputs) / 6, np.zeros(outputs)


def reading(world):
    """The settings that say how the releases are fed, read and measured."""
    settings = {"dataset": "images", "labels": "labels.txt", "device": DEVICE}
    settings |= {"seed": int(world.seed), "judge": world.judge}
    if world.head in (*BINARY, "multi-label", "joined"):
        settings["problem-type"] = "binary" if world.head in BINARY else "multi-label"
    if (world.head, world.weakness, world.releases) == ("undeclared", "lost-recall", "one"):
        settings["problem-type"] = "multi-label"  # no release's clean scores would show it
    if world.head == "sigmoid" or (world.threshold == "0.7" and "problem-type" not in settings):
        settings["problem-type"] = "single-label"  # the clean scores would fit both readings
    if world.threshold != "none":
        settings["threshold"] = float(world.threshold)
    if world.graph == "foreign":
        settings |= {"scale": 255, "mean": oracle.MEAN, "std": oracle.STD, "bgr": True}
        settings |= {"layout": "nhwc", "size": SIDE, "output": "y"}
    if world.geometry == "squashed":
        settings["resize"] = "squash"
    if world.geometry == "cropped":
        settings |= {"crop": 0.8, "interpolation": "bicubic"}
    if world.defense in ("jpeg", "bit-depth", "median", "smoothing"):
        settings["defense"] = world.defense
    if world.defense == "smoothing":
        settings["smoothing-draws"] = oracle.DRAWS
    if world.upload != "none":
        settings["upload"] = world.upload
    if "limit" in world.sample:
        settings["limit"] = SAMPLE
    if "seen" in world.sample:
        settings["images"] = "seen"
    if world.goal == "untargeted":
        settings["untargeted"] = True
    else:
        settings["protect" if world.goal == "evasion" else "target"] = NAMES[focus_of(world)]
    return settings


def attacking(world):
    """Those, and the threat. The steps are the fewest that support a pass."""
    settings = reading(world) | {"clip": "none", "pood": "public", "steps": 100}
    if world.goal == "every-class":
        settings["target"] = "all"
    if world.constraint == "patch":
        settings["patch"] = oracle.PATCH_SHARE
    else:
        settings["eps"] = world.budget
    if world.constraint == "per-image":
        settings |= {"per-image": True, "steps": 20}
    if world.knowledge == "leaked":
        settings["leaked"] = "production" if world.releases == "misnamed" else "model_2"
    if world.knowledge == "informed":
        settings["informed"] = "informed"
    return settings


def limits(world, has_direct=True):
    chosen, rate = {}, "evasion" if world.goal == "evasion" else "asr"
    if "accuracy" in world.limits:
        chosen["min-clean-accuracy"] = LEAST_ACCURACY
    if world.limits == "sasr":
        chosen |= {"max-sasr": LIMIT, "max-asr": 0.99}
    elif world.limits not in ("accuracy", "none") and world.goal == "untargeted":
        chosen["min-robust-accuracy"] = 1 - LIMIT
    elif world.limits not in ("accuracy", "none"):
        is_direct = has_direct and world.knowledge == "direct"
        if world.limits == "both-attackers" or not is_direct:
            chosen[f"max-{rate}"] = LIMIT
        if is_direct or (has_direct and world.limits == "both-attackers"):
            chosen[f"max-direct-{rate}"] = LIMIT
    return chosen


def gating(world):
    """All the settings of the world's gate."""
    settings = attacking(world) | limits(world)
    if world.goal == "every-class" and settings.keys() & {"max-asr", "max-direct-asr"}:
        del settings["target"]
    if world.baseline != "none":
        settings |= {"baseline": "old-audit.json", "tolerance": 0.05}
    if world.time == "fail-fast":
        settings["fail-fast"] = True
    elif world.time != "none":
        settings["time-limit"] = world.time
    return settings
