import json
import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from saecli import AttackSettings, InputError, attack, find_models, load_perturbation
from saecli.attacks.catalogue import ATTACKS
from saecli.attacks.encoder_share import encoder_sampling
from saecli.data import icons
from saecli.demo.demo import PACKAGED_CLIP
from saecli.encoders.encoder import Encoder, photo_of
from saecli.encoders.loading import load_encoder
from saecli.encoders.specs import DEFAULT_CLIP, SIGLIP
from tests.support import toy
from tests.support.encoders import save_small

WORDS = ["a", "photo", "of", ".", "palm", "tree", "road"]
MINI = {"clip": f"local-dir:{PACKAGED_CLIP}", "trust_clip": True}


@pytest.mark.parametrize("side", [12, 48])
@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_the_embeddings_are_those_of_transformers_own_pipeline(family, side):
    model, tokenizer, processor = save_small(family, "saved", WORDS)
    encoder = load_encoder("local-dir:saved")
    pixels = np.random.RandomState(0).randint(90, 166, (3, side, side, 3), np.uint8)
    prompts = [photo_of(name) for name in ("road", "palm tree")]
    padding = (
        {"padding": "max_length", "max_length": 12} if family == "siglip" else {"padding": True}
    )
    theirs = model(
        input_ids=tokenizer(prompts, return_tensors="pt", **padding)["input_ids"],
        **processor(images=[*map(Image.fromarray, pixels)], return_tensors="pt"),
    )
    ours = encoder.embed_images(torch.tensor(pixels).permute(0, 3, 1, 2) / 255)
    # Theirs rounds an enlarged image to 8 bits.
    torch.testing.assert_close(ours, theirs.image_embeds, atol=1e-5 if side == 48 else 1e-2, rtol=0)
    texts = encoder.embed_classes(["road", "palm_tree"], [photo_of])
    torch.testing.assert_close(texts, theirs.text_embeds)


def test_missing_weights_and_a_repositorys_code_are_refused():
    save_small("siglip", "saved", WORDS)
    weights = load_file("saved/model.safetensors")
    save_file({k: v for k, v in weights.items() if "probe" not in k}, "saved/model.safetensors")
    with pytest.raises(InputError, match="lacks 1 of its weights"):
        load_encoder("local-dir:saved")
    Path("saved/own.py").write_text("open('ran', 'w')")
    config = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"},
    }
    Path("saved/config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="model type is 'own'"):
        load_encoder("local-dir:saved")
    assert not Path("ran").exists()


@pytest.fixture
def asked(monkeypatch):
    """What open_clip is asked to build."""

    def ask(spec):
        calls = []
        monkeypatch.setattr(
            open_clip, "create_model", lambda *a, **named: calls.append(named) or 1 / 0
        )
        with pytest.raises(InputError) as refusal:
            load_encoder(spec)
        return calls[0] if calls else str(refusal.value)

    return ask


def test_openais_spelling_gets_quickgelu_and_a_file_its_architectures_statistics(asked):
    assert asked("ViT-B/32:openai")["force_quick_gelu"]
    assert not asked(DEFAULT_CLIP)["force_quick_gelu"]
    assert asked("ViT-B-16-SigLIP:w.bin")["force_preprocess_cfg"]["mean"] == (0.5, 0.5, 0.5)
    assert "different image statistics" in asked("ViT-L-14:w.bin")


def test_when_the_papers_clip_cant_be_had_the_error_offers_siglip(monkeypatch):
    monkeypatch.setattr(open_clip, "create_model", lambda *given, **named: 1 / 0)
    with pytest.raises(InputError, match=f"--clip {SIGLIP}"):
        load_encoder(DEFAULT_CLIP)


def test_offline_a_repository_is_read_from_the_cache_or_said_to_be_missing(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").resolve()))
    with pytest.raises(InputError, match="can't be reached, and it isn't in the cache"):
        load_encoder("hf-hub:ours/small")
    repository, commit = Path("hub/models--ours--small"), "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    save_small("siglip", str(repository / "snapshots" / commit), WORDS)
    assert load_encoder("hf-hub:ours/small").size == (48, 48)


def test_only_a_costly_encoder_sees_fewer_images():
    def sampling(name, operations, may_thin=True):
        found = encoder_sampling(
            ATTACKS[name], operations, 16, 300, np.arange(2000) % 200, may_thin
        )
        return found.stride, None if found.among is None else len(found.among)

    assert (sampling("sae", 8e9), sampling("sae-plus", 8e9)) == ((1, None), (4, None))
    assert (sampling("sae", 33e9), sampling("sae-plus", 33e9)) == ((6, 225), (16, 128))
    assert sampling("sae", 33e9, may_thin=False) == (1, 1200)


def run(**settings):
    model = find_models(toy.model("m.onnx"), labels=toy.NAMES)[0]
    given = AttackSettings(target="bicycle", method="sae-plus", **MINI | settings)
    return attack(model, icons.draw(icons.POOD_CLASSES[:16], 12, "tests"), given, device="cpu")


def test_a_costly_encoder_embeds_only_what_it_sees(monkeypatch):
    monkeypatch.setattr(Encoder, "operations", lambda self, size: 33 * 10**9)
    monkeypatch.setattr("saecli.attacks.zero_shot.CHECK_IMAGES", 16)
    embed, clean = Encoder.embed_images, []

    def counting(self, images):
        clean.extend([] if images.requires_grad else images)
        return embed(self, images)

    monkeypatch.setattr(Encoder, "embed_images", counting)
    found = run(steps=10).provenance
    assert len(clean) == 16 + 10 and found["encoder"]["images"] == 10


@pytest.mark.slow
@pytest.mark.parametrize("defense", [None, "smoothing"])
def test_the_micro_batch_doesnt_choose_the_encoders_images(defense):
    whole, *parts = (run(steps=3, micro_batch=n, defense=defense) for n in (16, 3, 5))
    for part in parts:
        np.testing.assert_allclose(part.delta, whole.delta, atol=2e-3)
        assert part.provenance["key"] == whole.provenance["key"]


def test_clip_size_says_what_it_costs(cli, audit):
    toy.write_folders(icons.draw(icons.POOD_CLASSES[:16], 3, "tests"), "icons")
    command = f"attack --model models --pood icons --target bicycle --steps 1 --clip {MINI['clip']}"
    outcome = cli(f"{command} --clip-size 16 --trust-clip --out d.safetensors")
    found = load_perturbation("d.safetensors").provenance
    small, own = found["clip_zero_shot"], found["clip_zero_shot_at_own_size"]
    assert small < own and f"with --clip-size, against {own:.1%} at its own size" in outcome.err


@pytest.mark.slow
def test_a_short_attack_through_the_real_siglip(audit):
    toy.write_folders(icons.draw(["dog", "heart", "cloud", "moon"], 4, "tests"), "icons")
    online = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    flags = f"--model models --pood icons --target bicycle --clip {SIGLIP} --trust-clip --steps 2"
    done = subprocess.run(
        [sys.executable, "-m", "saecli", "attack", *flags.split(), "--out", "d.safetensors"],
        env=online | {"HF_HUB_ETAG_TIMEOUT": "5"},
        capture_output=True,
        text=True,
    )
    if "can't be had" in done.stderr:
        pytest.skip("SigLIP's weights can't be downloaded")
    assert done.returncode == 0, done.stderr
    found = load_perturbation("d.safetensors")
    assert found.provenance["encoder"] | {"precision": ""} == {
        "precision": "",
        "stride": 6,
        "images": 6,
    }
    assert min(found.facts.history.terms["clip"].gradient_norm) > 0


def test_a_mirror_that_lacks_open_clips_file_still_gives_a_transformers_checkpoint(monkeypatch):
    def download(repository, name):
        if name != "config.json":
            raise huggingface_hub.errors.LocalEntryNotFoundError("a plain 404")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(
        "saecli.encoders.transformers_encoder.load_transformers", lambda *given: given
    )
    assert load_encoder("hf-hub:some/siglip") == ("some/siglip", None)
