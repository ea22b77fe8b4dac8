import hashlib

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import save_file

from saecli import InputError, load_perturbation
from saecli.common.budget import parse_eps
from tests.support import toy

DELTA = toy.delta(8, eps=8).delta


def load(path, **more):
    return load_perturbation(path, **{"target": "bicycle", "eps": 8} | more)


def test_both_spellings_of_eps():
    assert [*map(parse_eps, ["32", "32/255", " 32 / 255", "32.0", 32])] == [32] * 5
    with pytest.raises(InputError, match="--eps 32 or --eps 32/255"):
        parse_eps("0.125")


@pytest.mark.parametrize("text", ["0", "-8", "256", "8/256", "2.5", "nan", ""])
def test_other_budgets_are_refused(text):
    with pytest.raises(InputError, match="whole number of levels"):
        parse_eps(text)


def test_our_file_is_as_designed():
    toy.delta(8, eps=8).save("d.safetensors")
    with safe_open("d.safetensors", "np") as file:
        checksum = {"content_sha256": f'"{hashlib.sha256(DELTA.tobytes()).hexdigest()}"'}
        assert file.metadata() == {"format": "1", "target": "bicycle", "eps": "8", **checksum}
        assert file.get_tensor("delta").dtype == np.float32
    assert np.array_equal(load_perturbation("d.safetensors").delta, DELTA)


def test_files_from_elsewhere():
    np.save("hwc.npy", DELTA.transpose(1, 2, 0).astype(np.float64))
    np.save("levels.npy", np.rint(DELTA * 255).astype(np.int8))
    save_file({"trigger": np.ascontiguousarray(DELTA[None], np.float16)}, "half.safetensors")
    torch.save(torch.nn.Parameter(torch.from_numpy(2 * DELTA)), "signed.pth")
    loaded = [
        load("hwc.npy"),
        load("levels.npy", pixel_range="0,255"),
        load("half.safetensors"),
        load("signed.pth", pixel_range="-1,1"),
    ]
    assert {found.sha256 for found in loaded} == {toy.delta(8, eps=8).sha256}
    with pytest.raises(InputError, match=r"16 levels, beyond ε = 8.*--delta-range"):
        load("signed.pth")
    with pytest.raises(InputError, match="--target and --eps"):
        load_perturbation("hwc.npy")


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (DELTA * np.nan, "NaN"),
        (DELTA[0], "shape"),
        (np.stack([DELTA] * 2), "shape"),
        (np.zeros((3, 4, 4), np.uint8), "not signed changes"),
        (np.array([print], object), "Object arrays"),
    ],
)
def test_wrong_contents_are_refused(array, cause):
    np.save("d.npy", array)
    with pytest.raises(InputError, match=cause):
        load("d.npy")


def test_applying_is_clip_then_round():
    pixels = np.random.RandomState(0).randint(0, 256, (4, 16, 16, 3)).astype(np.uint8)
    perturbation = toy.delta(20.3)
    expected = np.rint((pixels / 255 + perturbation.delta.transpose(1, 2, 0)).clip(0, 1) * 255)
    assert np.array_equal(perturbation.apply(pixels), expected)
