"""SAE's step through a full-size encoder, against a plain one and the machine's matrix products.

python -m benchmarks.clip_step [--compile]

The weights are random, which costs the same as real ones and says nothing about success.
Each step holds the encoder's term alone. Ours runs in bfloat16 where the hardware has it.
"""

import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import open_clip
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.timing import DEVICE, median_seconds
from cil_export.common.allocator import keep_freed_memory
from saecli import AttackSettings, ImageSet
from saecli.attacks.augmentation import augment, draw_augmentation
from saecli.attacks.learner import Sampling
from saecli.attacks.loop import Optimisation
from saecli.attacks.pool import Pool
from saecli.attacks.sae import clip_term
from saecli.attacks.semantics import Semantics
from saecli.attacks.universal import Universal
from saecli.encoders.loading import load_encoder
from tests.support.encoders import word_tokenizer

SIZE = (32, 32)


def open_clip_vit(folder):
    model = open_clip.create_model("ViT-B-32").eval()
    save_file(model.state_dict(), path := folder / "vit.safetensors")
    return f"ViT-B-32:{path}", model.to(DEVICE).encode_image, 16


def siglip(folder):
    """The library's default configuration is google/siglip-base-patch16-224's."""
    model = transformers.SiglipModel(transformers.SiglipConfig()).eval()
    for part in (model, transformers.SiglipImageProcessor(), word_tokenizer(["any"])):
        part.save_pretrained(folder)
    tower = model.vision_model.to(DEVICE)
    return f"local-dir:{folder}", lambda images: tower(images).pooler_output, 4


def plain_step(pool, tower):
    """As UnivIntruder has it: clean images encoded again, weights unfrozen, float32."""
    delta = torch.zeros(3, *SIZE, device=DEVICE, requires_grad=True)
    adam = torch.optim.Adam([delta], 0.01)

    def encode(images):
        return F.normalize(tower(F.interpolate(images, 224, mode="bilinear")))

    def step():
        clean = pool.take(np.arange(len(pool)))
        varied = [
            augment(image[None], draw_augmentation(1, torch.default_generator).to(DEVICE))
            for image in (clean + delta).clamp(0, 1)
        ]
        adam.zero_grad()
        F.normalize(encode(torch.cat(varied)) - encode(clean))[:, 0].mean().backward()
        adam.step()

    return step


def our_step(pool, encoder):
    batch, width = len(pool), encoder.embed_images(pool.take(np.arange(1))).shape[1]
    labels, images = (F.normalize(torch.randn(n, width, device=DEVICE)) for n in (100, batch))
    order, nothing = torch.arange(batch, device=DEVICE), np.zeros(batch, bool)
    semantics = Semantics(encoder, Sampling(), labels, images, images, order, nothing)
    settings = AttackSettings(target="any", steps=1000, batch_size=batch, micro_batch=batch)
    learner = Universal([clip_term(semantics, 0, 1)], SIZE, settings)
    return Optimisation(learner, pool, settings, settings.traits.recipe("paper")).step


def operations(step):
    """Those of its matrix products."""
    with FlopCounterMode(display=False) as counter:
        step()
    return counter.get_total_flops()


def compare(build):
    with TemporaryDirectory() as folder:
        spec, tower, batch = build(Path(folder))
        encoder = load_encoder(spec).move_to(DEVICE)
    batch *= 16 if DEVICE.type == "cuda" else 1
    pixels = np.random.RandomState(0).randint(0, 256, (batch, *SIZE, 3), np.uint8)
    pool = Pool(ImageSet.from_arrays(pixels, [0] * batch, ["any"]), SIZE, DEVICE)
    work = operations(our_step(pool, encoder))
    encoder.compiles = "--compile" in sys.argv
    encoder.towers.clear()
    kinds = [torch.float32, *[torch.bfloat16] * encoder.in_bfloat16]
    squares = [torch.randn(2048, 2048, device=DEVICE, dtype=kind) for kind in kinds]
    steps = (
        plain_step(pool, tower),
        our_step(pool, encoder),
        *(partial(torch.mm, s, s) for s in squares),
    )
    plain, ours, *products = median_seconds(steps, 3)
    print(
        f"{build.__name__}, batch {batch}, {kinds[-1]}: {batch / ours:.2f} against "
        f"{batch / plain:.2f} images/s, {plain / ours:.2f}× the plain step; "
        f"{work / batch / 1e9:.1f} GFLOP an image, {work / ours / 1e9:.0f} GFLOP/s"
    )
    for kind, seconds in zip(kinds, products, strict=True):
        peak = 2 * 2048**3 / seconds
        print(f"  {work / ours / peak:.0%} of a {kind} matrix product's {peak / 1e9:.0f} GFLOP/s")


def main():
    keep_freed_memory()
    print(f"On {DEVICE}, {torch.get_num_threads()} threads")
    for build in (open_clip_vit, siglip):
        compare(build)


if __name__ == "__main__":
    main()
