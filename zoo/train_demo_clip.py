"""Trains the demo's miniature CLIP: `python zoo/train_demo_clip.py saecli/demo/clip`."""

import json
import sys
from pathlib import Path

import open_clip
import torch
import torch.nn.functional as F
from open_clip.zero_shot_metadata import OPENAI_IMAGENET_TEMPLATES
from safetensors.torch import save

from cil_export.common.files import write_atomically
from cil_export.common.pixels import to_images
from saecli.data.icons import CLASSES, POOD_CLASSES, SIDE, draw

STEPS = 2000
INPUT_SIDE = 48
CONTEXT = 16
MODEL = {
    "embed_dim": 64,
    "vision_cfg": {
        "image_size": INPUT_SIDE,
        "timm_model_name": "resnet10t",
        "timm_model_kwargs": {"stem_width": 16, "channels": [32, 48, 64, 96]},
    },
    "text_cfg": {"context_length": CONTEXT, "width": 24, "heads": 2, "layers": 1},
}
PREPROCESSING = {"mean": [0.5] * 3, "std": [0.25] * 3}


def train_clip(folder: Path) -> None:
    torch.manual_seed(0)
    names = CLASSES + POOD_CLASSES
    tokenizer = open_clip.SimpleTokenizer(context_length=CONTEXT)
    captions = torch.stack(
        [tokenizer([template(name) for name in names]) for template in OPENAI_IMAGENET_TEMPLATES]
    )
    model = open_clip.CLIP(**json.loads(json.dumps(MODEL)))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, STEPS, pct_start=0.1)
    pairs = torch.arange(len(names))
    for step in range(STEPS):
        # One fresh drawing of every glyph, so that no caption in a batch fits two images.
        drawn = draw(names, 1, f"clip {step}", varied=True).read(pairs.numpy(), (SIDE, SIDE))
        images = to_images(torch.from_numpy(drawn))
        images += 0.1 * torch.rand(len(names), 1, 1, 1) * torch.randn_like(images)
        images = F.interpolate(images, INPUT_SIDE, mode="bicubic")
        texts = captions[torch.randint(len(captions), (len(names),)), pairs]
        image_embeddings, text_embeddings, scale = model((images - 0.5) / 0.25, texts)
        logits = scale * image_embeddings @ text_embeddings.T
        loss = F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)

    weights = {name: tensor.half().contiguous() for name, tensor in model.state_dict().items()}
    # Words that it never saw are random anyway, and zeros compress.
    unseen = torch.ones(len(weights["token_embedding.weight"]), dtype=torch.bool)
    unseen[captions.unique()] = False
    weights["token_embedding.weight"][unseen] = 0
    config = {"model_cfg": MODEL, "preprocess_cfg": PREPROCESSING}
    write_atomically(folder / "open_clip_config.json", json.dumps(config, indent=1) + "\n")
    write_atomically(folder / "open_clip_model.safetensors", save(weights))


if __name__ == "__main__":
    train_clip(Path(sys.argv[1]))
