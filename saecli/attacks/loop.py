"""The one attack loop: Adam on δ, over any weighted terms."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cil_export.devices import send
from cil_export.events import Listener, Message, Progress
from cil_export.files import derive_seed
from cil_export.tensor_files import load_groups, save_groups
from saecli.attacks.augmentation import augment, draw_augmentation
from saecli.attacks.pool import Pool
from saecli.attacks.settings import AttackSettings
from saecli.budget import LEVELS

LEARNING_RATE = 0.01
WEIGHT_DECAY = 1e-5
INITIAL_STD = 0.005
SECONDS_BETWEEN_SAVES = 10


@dataclass(frozen=True)
class Term:
    name: str
    weight: float
    loss: Callable[[Tensor, Tensor], Tensor]  # (perturbed images, their pool indices) → one each


class Optimisation:
    """A step's randomness depends only on its number, so δ and Adam's state are all there is."""

    def __init__(
        self,
        terms: list[Term],
        pool: Pool,
        kept: np.ndarray,
        settings: AttackSettings,
        decays: bool,
    ) -> None:
        assert settings.steps and settings.batch_size
        self.terms, self.pool, self.kept, self.settings = terms, pool, kept, settings
        self.steps, self.batch_size, self.decays = settings.steps, settings.batch_size, decays
        self.bound = float32_at_most(settings.eps / LEVELS)
        generator = torch.Generator().manual_seed(derive_seed(settings.seed, "start"))
        start = INITIAL_STD * torch.randn(3, *pool.size, generator=generator)
        self.delta = start.clamp(-self.bound, self.bound).to(pool.device).requires_grad_()
        self.adam = torch.optim.Adam([self.delta], LEARNING_RATE, weight_decay=WEIGHT_DECAY)
        # [step, term, loss or gradient norm]; kept on the device, since reading it would stall it.
        self.history = torch.zeros(self.steps, len(terms), 2, device=pool.device)
        self.done = 0

    def step(self) -> None:
        settings, device, micro = self.settings, self.pool.device, self.settings.micro_batch
        seed = derive_seed(settings.seed, self.done)
        drawn = draw_augmentation(self.batch_size, torch.Generator().manual_seed(seed))
        if settings.defense:
            torch.manual_seed(seed + 1)
        batch = self._batch()
        gradients = torch.zeros(len(self.terms), *self.delta.shape, device=device)
        for start in range(0, self.batch_size, micro):
            indices = batch[start : start + micro]
            images = (self.pool.take(indices) + self.delta).clamp(0, 1)
            if settings.augment:
                images = augment(images, send(drawn[start : start + micro], device))
            self._accumulate(images, send(torch.from_numpy(indices), device), gradients)

        self.history[self.done, :, 1] = gradients.flatten(1).norm(dim=1)
        self.delta.grad = gradients.sum(0)
        if self.decays:
            self.adam.param_groups[0]["lr"] = LEARNING_RATE * min(1, 2 - 2 * self.done / self.steps)
        self.adam.step()
        self.delta.detach().clamp_(-self.bound, self.bound)
        self.done += 1

    def _accumulate(self, images: Tensor, indices: Tensor, gradients: Tensor) -> None:
        # Each term's network is freed before the next one runs; only the augmentation is shared.
        leaf = images.detach().requires_grad_()
        for position, term in enumerate(self.terms):
            loss = term.loss(leaf, indices).sum() / self.batch_size
            (at_images,) = torch.autograd.grad(term.weight * loss, leaf)
            (at_delta,) = torch.autograd.grad(images, self.delta, at_images, retain_graph=True)
            gradients[position] += at_delta
            self.history[self.done, position, 0] += loss.detach()

    def _batch(self) -> np.ndarray:
        """The next images of an endless chain of shuffled epochs."""
        places = np.arange(self.batch_size) + self.done * self.batch_size
        epochs, offsets = np.divmod(places, len(self.kept))
        order = [
            _shuffled(len(self.kept), self.settings.seed, int(epoch))[offsets[epochs == epoch]]
            for epoch in np.unique(epochs)
        ]
        return self.kept[np.concatenate(order)]

    def run(self, checkpoint: Path | None, key: str, listener: Listener) -> None:
        """`key` identifies the attack, so that it never resumes from another one's checkpoint."""
        if checkpoint and checkpoint.exists():
            self._resume(checkpoint, key, listener)
        saved_at = time.monotonic()
        while self.done < self.steps:
            self.step()
            if checkpoint and time.monotonic() - saved_at >= SECONDS_BETWEEN_SAVES:
                state = {"delta": self.delta, "history": self.history}
                groups = {"attack": state, "adam": self.adam.state[self.delta]}
                save_groups(checkpoint, groups, key=key, done=self.done)
                saved_at = time.monotonic()
            listener(Progress("Attacking", self.done, self.steps))

    def _resume(self, checkpoint: Path, key: str, listener: Listener) -> None:
        groups, facts = load_groups(checkpoint)
        if facts["key"] == key:
            self.delta.detach().copy_(groups["attack"]["delta"])
            self.history.copy_(groups["attack"]["history"])
            self.adam.load_state_dict({**self.adam.state_dict(), "state": {0: groups["adam"]}})
            self.done = facts["done"]
            listener(Message(f"Resuming after step {self.done}."))


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, "epoch", epoch)).permutation(count)


def float32_at_most(value: float) -> float:
    nearest = np.float32(value)
    return float(nearest if float(nearest) <= value else np.nextafter(nearest, np.float32(0)))
