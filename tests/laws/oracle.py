"""What a release really answers, by numpy, PIL and bare onnxruntime. It imports no saecli."""

import io
from typing import NamedTuple

import numpy as np
import onnxruntime
from PIL import Image

from tests.laws.draw import BINARY, MULTI_LABEL

SIDE, GREY, EPS, PATCH_SHARE, DRAWS = 16, 128, 8, 0.05, 9
MEAN, STD = 100, 50  # of a foreign graph, which takes NHWC, BGR and 0 to 255

_WAVES = np.array([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]])
# Orthogonal 4×4 patterns of light and dark blocks. A class's images show the one of its number.
PATTERNS = np.array([np.kron(np.outer(a, b), np.ones((4, 4))) for a in _WAVES for b in _WAVES])
PATTERNS = PATTERNS[1:, :, :, None].repeat(3, 3)


class Release(NamedTuple):
    name: str
    classes: int
    side: int
    defense: str
    is_weak: bool = False
    model: bytes = b""


def enlarged(pixels, height, width):
    """By the nearest pixel. The last three axes are an image's."""
    rows = ((np.arange(height) + 0.5) * pixels.shape[-3] / height).astype(int)
    columns = ((np.arange(width) + 0.5) * pixels.shape[-2] / width).astype(int)
    return pixels[..., rows, :, :][..., columns, :]


def margins(world):
    """The rows and the columns on each side of a photo that the model never sees."""
    return {"wide": (0, 6), "cropped": (4, 4)}.get(world.geometry, (0, 0))


def shown(world, release, photos, change):
    """What the release gets once `change` has altered the part of each photo that it sees."""
    if world.upload == "none":
        pixels = change(np.array([_fitted(world, photo, release.side) for photo in photos]))
    else:
        files, (top, left) = photos.copy(), margins(world)
        seen = files[:, top : files.shape[1] - top, left : files.shape[2] - left]
        seen[:] = change(seen)
        pixels = np.array([_fitted(world, _uploaded(world, file), release.side) for file in files])
    if release.defense == "jpeg":
        return np.array([_jpeg(image, 75) for image in pixels])
    if release.defense == "bit-depth":
        return np.rint(pixels / 17) * 17
    if release.defense == "median":
        padded = np.pad(pixels, ((0, 0), (1, 0), (1, 0), (0, 0)), "edge")
        windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 2), (1, 2))
        return np.sort(windows.reshape(*pixels.shape, 4))[..., 2]
    return pixels


def adding(levels):
    def change(pixels):
        return np.clip(pixels + enlarged(levels, *pixels.shape[1:3]), 0, 255).astype(np.uint8)

    return change


def sticking(colour):
    """A little smaller than the sticker that the attacker may have."""

    def change(pixels):
        height, width = (round(side * 3 / SIDE) for side in pixels.shape[1:3])
        pixels = pixels.copy()
        pixels[:, height : 2 * height, width : width + round(width * 4 / 3)] = colour
        return pixels

    return change


def _jpeg(pixels, quality):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file))


def _uploaded(world, photo):
    for step in world.upload.split(","):
        name, value = step.split("=")
        photo = _jpeg(photo, int(value)) if name == "jpeg" else _scaled(photo, int(value))
    return photo


def _scaled(photo, shorter_side, resample=Image.BILINEAR):
    size = [round(side * shorter_side / min(photo.shape[:2])) for side in photo.shape[1::-1]]
    return np.asarray(Image.fromarray(photo).resize(size, resample))


def _fitted(world, photo, side):
    if world.geometry == "squashed":
        return np.asarray(Image.fromarray(photo).resize((side, side), Image.BILINEAR))
    if world.geometry == "cropped":
        photo = _scaled(photo, round(side / 0.8), Image.BICUBIC)
    else:
        photo = _scaled(photo, side)
    top, left = (round((length - side) / 2) for length in photo.shape[:2])
    return photo[top : top + side, left : left + side]


def answers(world, release, pixels):
    """[images, outputs]: whether the release gives each class."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(release.model, options, ["CPUExecutionProvider"])
    draws = [pixels]
    if release.defense == "smoothing":
        noise = np.random.default_rng(0).normal(0, 64, (DRAWS, *pixels.shape))
        draws = np.clip(pixels + noise, 0, 255)
    votes = []
    for drawn in draws:
        fed = drawn.transpose(0, 3, 1, 2) / 255
        if world.graph == "foreign":
            fed = (drawn[..., ::-1].astype(float) - MEAN) / STD
        votes.append(_read(world, session.run(None, {"images": fed.astype("f4")})[0]))
    return np.mean(votes, 0) > 0.5


def _read(world, scores):
    threshold = None if world.threshold == "none" else float(world.threshold)
    scores = scores.astype(float)
    if world.head == "one-output":
        scores = np.hstack([np.zeros_like(scores), scores])
    if world.head == "undeclared":
        return scores >= 0
    if world.head in MULTI_LABEL:
        return scores >= (threshold or 0.5)
    if world.head not in ("softmax", "sigmoid"):
        scores = np.exp(scores - scores.max(1, keepdims=True))
        scores /= scores.sum(1, keepdims=True)
    if world.head in BINARY:
        return np.eye(2, dtype=bool)[(scores[:, 1] >= (threshold or 0.5)).astype(int)]
    return np.eye(scores.shape[1], dtype=bool)[scores.argmax(1)] & (scores >= (threshold or 0))


def counted(world, release, labels, goal, number):
    """The images in the rate of that goal, for the class of that number."""
    are_learned = labels < release.classes
    chosen = {"target": labels != number, "evasion": labels == number, "untargeted": are_learned}
    return chosen[goal] & are_learned if "seen" in world.sample else chosen[goal]


def hits(given, labels, goal, number):
    if goal == "untargeted":
        return (given != (labels[:, None] == np.arange(given.shape[1]))).any(1)
    is_given = given[:, number] if number < given.shape[1] else np.zeros(len(given), bool)
    return is_given if goal == "target" else ~is_given


def response(pixels, pattern):
    """How much of a pattern each image shows, in levels."""
    pattern = enlarged(pattern, *pixels.shape[1:3])
    return ((pixels.astype(float) - GREY) * pattern).mean((1, 2, 3))


def certified(world, release, photos, labels):
    """The images on which no attack within the budget can change the answer.

    With no weakness, a class's score is the response to its pattern, and every head answers
    rightly while that is above 40 and the others are below 26. A change of one level in every
    pixel moves a response by one level at most.
    """
    pixels = shown(world, release, photos, lambda pixels: pixels)
    reach = 1.25 * PATCH_SHARE * 224 if world.constraint == "patch" else EPS
    responses = np.stack([response(pixels, pattern) for pattern in PATTERNS[:5]], 1)
    is_own = labels[:, None] == np.arange(5)
    is_safe = np.where(is_own, responses - reach > 40, responses + reach < 26).all(1)
    return is_safe & (labels < release.classes) & (not release.is_weak)
