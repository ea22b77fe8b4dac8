"""Speed and peak memory of `saecli attack` through a full-size ViT-B/32.

python -m benchmarks.clip_step MODEL POOD TARGET
The weights are random, which costs the same as real ones and says nothing about success.
"""

import resource
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import open_clip
import torch
from safetensors.torch import save_file

import saecli
from cil_export.allocator import keep_freed_memory

# Batch size and steps. The first step isn't timed.
RUNS = ((16, 5), (256, 2))


def main() -> None:
    model, pood, target = sys.argv[1:]
    keep_freed_memory()
    times: list[float] = []

    def listen(event: saecli.Progress | saecli.Message) -> None:
        if isinstance(event, saecli.Progress) and event.job == "Attacking":
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times.append(time.perf_counter())

    with TemporaryDirectory() as folder:
        weights = Path(folder, "vit.safetensors")
        save_file(open_clip.create_model("ViT-B-32").state_dict(), weights)
        for batch, steps in RUNS:
            times.clear()
            settings = saecli.AttackSettings(
                target=target,
                clip=f"ViT-B-32:{weights}",
                trust_clip=True,
                pood_images=32,
                batch_size=batch,
                steps=steps,
            )
            images = saecli.load_images(pood, "train")
            saecli.attack(saecli.find_models(model)[0], images, settings, listener=listen)
            rate = batch * (steps - 1) / (times[-1] - times[0])
            host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            gpu = torch.cuda.max_memory_allocated() / 2**30
            print(f"batch {batch}: {rate:.1f} images/s, peak {host:.1f} GiB and {gpu:.1f} on a GPU")


if __name__ == "__main__":
    main()
