import json
import shutil
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from cil_export.common.events import ignore
from saecli import AttackSettings, ImageSet, InputError, Message, attack, find_models
from saecli.attacks.learner import Sampling
from saecli.attacks.pool import Pool
from saecli.attacks.sae import clip_term
from saecli.attacks.semantics import read_semantics
from saecli.attacks.zero_shot import require_sight
from saecli.attacks.zero_shot import zero_shot as score
from saecli.data import icons
from saecli.demo.demo import PACKAGED_CLIP
from saecli.encoders.loading import load_encoder
from saecli.encoders.specs import DEFAULT_CLIP
from tests.support import toy

MINI = f"local-dir:{PACKAGED_CLIP}"
POOD = icons.draw(icons.POOD_CLASSES[:16], 3, "tests")


def pool(images=POOD):
    return Pool(images, (32, 32), torch.device("cpu"))


def zero_shot(spec, images=POOD, trusted=False):
    found = score(load_encoder(spec), pool(images), 32, ignore)
    require_sight(found, None, trusted, ignore)
    return found.accuracy


def test_the_fast_path_gives_open_clips_embeddings():
    clip, images = load_encoder(MINI), torch.rand(3, 3, 32, 32)
    resized = F.interpolate(images, 48, mode="bicubic", antialias=True)
    expected = clip.model.encode_image((resized - 0.5) / 0.25, normalize=True)
    torch.testing.assert_close(clip.embed_images(images), expected)
    prompts = clip.tokenizer([template("palm tree") for template in clip.templates])
    mean = clip.model.encode_text(prompts, normalize=True).mean(0)
    torch.testing.assert_close(clip.embed_classes(["road", "palm_tree"])[1], mean / mean.norm())


def test_the_clip_term_uses_each_images_own_class():
    clip, labels, images = load_encoder(MINI), ["car", "bicycle", "key"], pool()
    term = clip_term(read_semantics(clip, images, labels, Sampling(), 16, ignore), 1, 1)
    clean = images.take(np.array([5]))
    perturbed = (clean + 0.1 * torch.randn_like(clean)).clamp(0, 1)
    car, bicycle, key, own = clip.embed_classes([*labels, icons.POOD_CLASSES[5]])
    moved = (clip.embed_images(perturbed) - clip.embed_images(clean))[0]
    similarities = [
        F.cosine_similarity(moved, text - own, 0) for text in (bicycle, (car + key) / 2)
    ]
    expected = -torch.stack(similarities).log_softmax(0)[0]
    assert term.loss(perturbed, torch.tensor([5])).item() == pytest.approx(
        expected.item(), abs=1e-4
    )


def scramble(prefix):
    weights = load_file("clip/open_clip_model.safetensors")
    torch.manual_seed(0)
    for name in (name for name in weights if name.startswith(prefix) and weights[name].ndim > 1):
        weights[name] = 0.05 * torch.randn_like(weights[name])
    save_file(weights, "clip/open_clip_model.safetensors")


def misnormalise():
    path = Path("clip/open_clip_config.json")
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"preprocess_cfg": {"mean": [128] * 3, "std": [64] * 3}}))


@pytest.mark.parametrize(
    "fault",
    [lambda: scramble("visual"), lambda: scramble("token_embedding"), misnormalise],
    ids=["random weights", "wrong tokens", "wrong normalisation"],
)
def test_the_self_check_refuses_a_broken_clip(fault):
    shutil.copytree(PACKAGED_CLIP, "clip")
    assert zero_shot("local-dir:clip") > 0.9
    fault()
    with pytest.raises(InputError, match=r"near chance.*--trust-clip"):
        zero_shot("local-dir:clip")
    assert zero_shot("local-dir:clip", trusted=True) < 0.25


def test_a_folder_without_weights_never_gives_random_ones():
    shutil.copytree(PACKAGED_CLIP, "clip", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(InputError, match="can't be had"):
        load_encoder("local-dir:clip")


def test_unlabelled_images_are_named_and_those_of_our_classes_dropped():
    drawn = icons.draw(["dog", "bicycle", "heart"], 4, "tests")
    unlabelled = ImageSet.from_arrays(toy.pixels_of(drawn), [-1] * 12, ())
    clip, events = load_encoder(MINI), []
    found = read_semantics(
        clip, pool(unlabelled), ["bicycle", "class_1"], Sampling(), 8, events.append
    )
    assert found.in_distribution.tolist() == (drawn.labels == 1).tolist()
    assert (found.texts[found.text_of[2]] @ clip.embed_classes(["heart"])[0]) > 0.9
    assert any(isinstance(e, Message) and e.warning and "class_1" in e.text for e in events)


@pytest.mark.slow
def test_both_terms_are_recorded_and_weighted():
    model = find_models(toy.model("m.onnx"), labels=toy.NAMES)[0]

    def norms(**weights):
        settings = AttackSettings(target="bicycle", clip=MINI, trust_clip=True, steps=1, **weights)
        terms = attack(model, POOD, settings, device="cpu").provenance["history"]["terms"]
        return {name: curves["gradient_norm"][0] for name, curves in terms.items()}

    plain = norms()
    assert norms(clip_weight=3) == pytest.approx(plain | {"clip": 3 * plain["clip"]}, rel=1e-3)
    assert norms(surrogate_weight=0) == {"clip": plain["clip"]}


@pytest.fixture
def small_vit():
    config = {
        "embed_dim": 16,
        "vision_cfg": {"image_size": 96, "patch_size": 32, "width": 64, "layers": 2},
        "text_cfg": {"width": 16, "heads": 1, "layers": 1},
    }
    Path("small-vit.json").write_text(json.dumps(config))
    open_clip.add_model_config(Path("small-vit.json"))
    original = open_clip.create_model("small-vit").eval()
    for name, parameter in original.named_parameters():
        if name.endswith("bias"):  # they start at zero, which would hide their misuse
            torch.nn.init.normal_(parameter, std=0.1)
    save_file(original.state_dict(), "vit.safetensors")
    return original


@pytest.mark.parametrize("size", [(16, 16), (13, 20), (96, 96), (130, 100)])
def test_the_lean_vit_has_the_plain_ones_embeddings_and_gradients(small_vit, size):
    clip, images = (
        load_encoder("small-vit:vit.safetensors"),
        torch.rand(3, 3, *size, requires_grad=True),
    )
    resized = F.interpolate(images, 96, mode="bicubic", antialias=True)
    plain = small_vit.encode_image((resized - clip.mean) / clip.std, normalize=True)
    lean, direction = clip.embed_images(images), torch.randn(3, 16)
    torch.testing.assert_close(lean, plain)
    torch.testing.assert_close(*(torch.autograd.grad(e, images, direction) for e in (lean, plain)))


def test_clip_size_resizes_the_position_embedding_and_keeps_the_weights(small_vit):
    clip = load_encoder("small-vit:vit.safetensors", side=64)
    visual = clip.model.visual
    assert clip.size == (64, 64) and len(visual.positional_embedding) == 1 + 2 * 2
    assert torch.equal(visual.proj, small_vit.visual.proj)
    assert clip.embed_images(torch.rand(2, 3, 16, 16)).shape == (2, 16)
    assert clip.fingerprint != load_encoder("small-vit:vit.safetensors").fingerprint
    with pytest.raises(InputError, match="multiple of 32"):
        load_encoder("small-vit:vit.safetensors", side=70)


def test_the_real_clip_passes_its_self_check():
    try:
        clip = load_encoder(DEFAULT_CLIP)
    except InputError:
        pytest.skip("the default CLIP weights are not in the Hugging Face cache")
    unnamed = ImageSet.from_arrays(toy.pixels_of(POOD), [-1] * len(POOD), ())
    assert score(clip, pool(unnamed), 8, ignore).accuracy > 0.5
