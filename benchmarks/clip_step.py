"""SAE's step through a full-size ViT-B/32, against a plain one as UnivIntruder has it.

python -m benchmarks.clip_step [--compile]
The weights are random, which costs the same as real ones and says nothing about success.
Both steps hold the CLIP term alone. On CUDA, ours runs in mixed precision.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import open_clip
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.timing import DEVICE, median_seconds
from cil_export.common.allocator import keep_freed_memory
from saecli import AttackSettings, ImageSet
from saecli.attacks.augmentation import augment, draw_augmentation
from saecli.attacks.loop import Optimisation
from saecli.attacks.pool import Pool
from saecli.attacks.sae import clip_term
from saecli.attacks.semantics import Directions, Semantics
from saecli.attacks.universal import Universal
from saecli.encoders.open_clip_encoder import Clip

BATCH = 256 if DEVICE.type == "cuda" else 16
SIZE = (32, 32)
LABELS = F.normalize(torch.randn(100, 512))


def plain_step(pool):
    """Clean images encoded again with gradients, CLIP unfrozen, and augmentation image by image."""
    model, labels = open_clip.create_model("ViT-B-32").to(DEVICE).eval(), LABELS.to(DEVICE)
    delta = torch.zeros(3, *SIZE, device=DEVICE, requires_grad=True)
    adam = torch.optim.Adam([delta], 0.01)

    def encode(images):
        return model.encode_image(F.interpolate(images, 224, mode="bilinear"), normalize=True)

    def step():
        clean = pool.take(np.arange(BATCH))
        varied = [
            augment(image[None], draw_augmentation(1, torch.default_generator).to(DEVICE))
            for image in (clean + delta).clamp(0, 1)
        ]
        moved = encode(torch.cat(varied)) - encode(clean)
        adam.zero_grad()
        (-(F.normalize(moved) @ labels.T).log_softmax(1)[:, 0]).mean().backward()
        adam.step()

    return step


def our_step(pool, clip):
    embeddings, everything = F.normalize(torch.randn(BATCH, 512)), np.ones(BATCH, bool)
    semantics = Semantics(LABELS, embeddings, embeddings, torch.arange(BATCH), ~everything)
    settings = AttackSettings(target="any", steps=1000, batch_size=BATCH, micro_batch=BATCH)
    term = clip_term(Directions(clip.to(DEVICE), semantics), 0, 1)
    learner = Universal([term], SIZE, settings, everything)
    return Optimisation(learner, pool, settings, settings.traits.recipes["paper"]).step


def operations(step):
    """Those of its matrix products, which leaves out attention's 1%."""
    with FlopCounterMode(display=False) as counter:
        step()
    return counter.get_total_flops()


def main():
    keep_freed_memory()
    compiles = "--compile" in sys.argv
    pixels = np.random.RandomState(0).randint(0, 256, (BATCH, *SIZE, 3), np.uint8)
    pool = Pool(ImageSet.from_arrays(pixels, [0] * BATCH, ["any"]), SIZE, DEVICE)
    with TemporaryDirectory() as folder:
        save_file(
            open_clip.create_model("ViT-B-32").state_dict(), path := Path(folder, "v.safetensors")
        )
        full, small = (Clip(f"ViT-B-32:{path}", side=s, compiles=compiles) for s in (None, 128))
        work = operations(our_step(pool, Clip(f"ViT-B-32:{path}")))
    square = torch.randn(2048, 2048, device=DEVICE)
    steps = plain_step(pool), our_step(pool, full), our_step(pool, small), lambda: square @ square
    plain, ours, lower, product = median_seconds(steps)

    print(f"Batch {BATCH} on {DEVICE}, {torch.get_num_threads()} threads")
    print(f"plain: {BATCH / plain:.2f} images/s")
    for name, seconds in (("224 px", ours), ("--clip-size 128", lower)):
        print(f"{name}: {BATCH / seconds:.2f} images/s, {plain / seconds:.2f}× the plain step")
    rate, peak = work / ours, 2 * len(square) ** 3 / product
    print(
        f"224 px: {work / BATCH / 1e9:.1f} GFLOP an image, {rate / 1e9:.0f} GFLOP/s, "
        f"{rate / peak:.0%} of the {peak / 1e9:.0f} of a float32 matrix product"
    )


if __name__ == "__main__":
    main()
