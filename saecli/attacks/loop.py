"""The one attack loop. What it trains, a δ or a network, is a `Learner`."""

import copy
import math
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from cil_export.common.devices import free_memory, send
from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, Progress
from cil_export.common.files import derive_seed
from cil_export.common.tensor_files import load_groups, save_groups
from saecli.attacks.convergence import has_levelled
from saecli.attacks.declaration import Recipe
from saecli.attacks.learner import Batch, Learner
from saecli.attacks.passes import Loss, Pass, computed
from saecli.attacks.pool import Pool
from saecli.attacks.settings import AttackSettings
from saecli.models.costs import largest_batch, saved_bytes, seconds_of

SECONDS_BETWEEN_SAVES = 10
# Of a shared pass. On a CPU, more of them would only overflow its caches.
PASS_PIXELS = {"cpu": 64 * 64 * 64, "cuda": 256 * 224 * 224}
PASS_IMAGES = {"cpu": 128, "cuda": 4096}  # a network keeps a tiny image's maps large for longer


class Optimisation:
    """A step's randomness depends only on its number, so no random state is saved.

    Others may run `beside` it, as rows of one batch. Each keeps its own images, randomness and
    optimiser, so its result differs from a lone run's only by the rounding of a larger batch.
    """

    def __init__(
        self, learner: Learner, pool: Pool, settings: AttackSettings, recipe: Recipe
    ) -> None:
        self.learner, self.pool, self.settings = learner.to(pool.device), pool, settings
        self.kept = np.arange(len(pool))[slice(None) if learner.keep is None else learner.keep]
        self.batch_size, self.decays = settings.batch_size or recipe.batch_size, recipe.decays
        self.steps = settings.steps or recipe.steps_over(len(self.kept), self.batch_size)
        self.optimisers = learner.optimisers(recipe.rate)
        # [step, term, loss or gradient norm]; kept on the device, since reading it would stall it.
        self.history = torch.zeros(self.steps, len(learner.weights), 2, device=pool.device)
        self.done, self.micro_batch = 0, min(settings.micro_batch, self.batch_size)
        seen = learner.network.surrogate.size if learner.network else pool.size
        by_pixels = PASS_PIXELS.get(pool.device.type, 0) // math.prod(seen)
        self.most_images = min(by_pixels, PASS_IMAGES.get(pool.device.type, 0))
        self.checkpoint: Path | None = None
        self.key, among = "", learner.sampling.among
        self.sampled = None if among is None else np.intersect1d(among, self.kept)
        if self.sampled is not None and not len(self.sampled):
            raise InputError("The filter left none of the encoder's images. Raise --sigma.")

    def step(self, beside: Sequence["Optimisation"] = ()) -> None:
        rows = [self, *beside]
        for row, figures in zip(rows, self._backward(beside), strict=True):
            row.history[row.done] = figures
            row._descend()

    def _descend(self) -> None:
        share = min(1, 2 - 2 * self.done / self.steps) if self.decays else 1
        share = min(share, (self.done + 1) / max(1, self.learner.warm_up * self.steps))
        for optimiser in self.optimisers:
            optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * share
            optimiser.step()
        self.done += 1
        ends_epoch = self.done * self.batch_size % len(self.kept) < self.batch_size
        with torch.no_grad():
            self.learner.after_step(ends_epoch or self.done == self.steps)

    def _losses(self, steps: int) -> np.ndarray:
        weights = np.array(list(self.learner.weights.values()))
        return self.history[:steps, :, 0].cpu().numpy() @ weights

    @property
    def converged(self) -> bool:
        """Judged before the rate falls, which would flatten any curve."""
        return has_levelled(self._losses(self.steps // 2 if self.decays else self.steps))

    def _backward(self, beside: Sequence["Optimisation"] = ()) -> list[Tensor]:
        """Fills in each row's gradients. Gives its terms' losses and gradient norms."""
        rows, terms = [self, *beside], list(self.learner.weights)
        trained = [[row.learner.trained_by(term) for term in terms] for row in rows]
        totals = [[list(map(torch.zeros_like, own)) for own in by_term] for by_term in trained]
        figures = torch.zeros(len(rows), len(terms), 2, device=self.pool.device)
        streams = [row._next_losses() for row in rows]
        for _ in range(0, self.batch_size, self.micro_batch):
            for term, weight in enumerate(self.learner.weights.values()):
                each = computed([next(stream) for stream in streams])
                losses = torch.stack([own.sum() for own in each]) / self.batch_size
                parameters = [parameter for own in trained for parameter in own[term]]
                gradients = torch.autograd.grad(
                    weight * losses.sum(), parameters, retain_graph=True
                )
                torch._foreach_add_([total for own in totals for total in own[term]], gradients)
                figures[:, term, 0] += losses.detach()
                del each, losses  # and with them this term's activations, before the next one runs
        for row, by_term, own in zip(rows, totals, figures, strict=True):
            own[:, 1] = row._set_gradients(dict(zip(terms, by_term, strict=True)))
        return list(figures)

    def _set_gradients(self, by_term: dict[str, list[Tensor]]) -> Tensor:
        """Gives each term's norm."""
        self.learner.zero_grad()
        self.learner.adjust_gradients(by_term)
        for term, gradients in by_term.items():
            for parameter, gradient in zip(self.learner.trained_by(term), gradients, strict=True):
                parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
        norms = [nn.utils.get_total_norm(own).to(self.pool.device) for own in by_term.values()]
        return torch.stack(norms)

    def _next_losses(self) -> Iterator[Loss]:
        """Each term's, for each micro-batch of the next step."""
        for batch in self._micro_batches(self.done):
            yield from self.learner.losses(batch)

    def _micro_batches(self, step: int) -> Iterator[Batch]:
        seed, device = derive_seed(self.settings.seed, step), self.pool.device
        drawn = self.learner.draw(self.batch_size, torch.Generator().manual_seed(seed))
        # torch.manual_seed costs a millisecond for the accelerators that aren't there.
        (torch.default_generator if device.type == "cpu" else torch).manual_seed(seed + 1)
        indices, stride = (
            self._drawn(self.kept, self.batch_size, step),
            self.learner.sampling.stride,
        )
        if self.sampled is not None:
            indices[::stride] = self._drawn(self.sampled, len(indices[::stride]), step)
        for start in range(0, self.batch_size, self.micro_batch):
            part = slice(start, start + self.micro_batch)
            on_device = send(torch.from_numpy(indices[part]), device), send(drawn[part], device)
            yield Batch(self.pool.take(indices[part]), *on_device, start)

    def _drawn(self, among: np.ndarray, count: int, step: int) -> np.ndarray:
        """A step's images, from an endless chain of shuffled epochs."""
        epochs, offsets = np.divmod(np.arange(count) + step * count, len(among))
        order = [
            _shuffled(len(among), self.settings.seed, int(epoch))[offsets[epochs == epoch]]
            for epoch in np.unique(epochs)
        ]
        return among[np.concatenate(order)]

    @contextmanager
    def _trial(self) -> Iterator[None]:
        """For passes that must leave no trace."""
        state = copy.deepcopy(self.learner.state_dict())
        yield
        self.learner.load_state_dict(state)

    def estimate_seconds(self, rows: int = 1) -> float:
        """For the steps that are left, if so many like it share their passes."""
        beside = [self] * (min(rows, self.most_rows()) - 1)
        with self._trial():
            seconds = seconds_of(lambda: self._backward(beside)[0].sum().item())
        return (self.steps - self.done) * seconds / (1 + len(beside))

    @torch.no_grad()
    def first_loss(self, images: int, logits_of: Pass) -> float:
        """The first term's, on at least so many images."""
        steps = range(math.ceil(images / self.batch_size))
        batches = (batch for step in steps for batch in self._micro_batches(step))
        losses = computed([next(self.learner.losses(own)) for own in batches], logits_of)
        return sum(own.sum().item() for own in losses)

    def _saved_bytes(self, images: int) -> int:
        """What a micro-batch of that many needs."""
        before, self.micro_batch = self.micro_batch, images
        with self._trial():
            batch = next(self._micro_batches(self.done))
            needed = saved_bytes(lambda: computed(list(self.learner.losses(batch))))
        self.micro_batch = before
        return needed

    def fit_memory(self, free: int, most: int) -> None:
        """Take the largest micro-batch, a power of two up to `most`, that fits `free` bytes."""
        self.micro_batch = largest_batch(self._saved_bytes, free, min(most, self.batch_size))

    @property
    def kind(self) -> object:
        """Those of one kind can share a pass."""
        network, weights = self.learner.network, tuple(self.learner.weights.items())
        is_whole = self.micro_batch == self.batch_size
        return (network, weights, self.batch_size) if network and is_whole else self

    def most_rows(self) -> int:
        """That a pass has room for."""
        if self.kind is self:
            return 1
        images, free = self.most_images, free_memory(self.pool.device)
        if free:
            images = largest_batch(self._saved_bytes, free, images)
        return max(1, images // self.batch_size)

    def run(
        self, listener: Listener, label: str = "", beside: Sequence["Optimisation"] = ()
    ) -> None:
        """Takes the steps that are left, and saves as it goes if it was given a checkpoint."""
        due, learner = time.monotonic() + SECONDS_BETWEEN_SAVES, self.learner
        while rows := [row for row in (self, *beside) if row.done < row.steps]:
            rows[0].step(rows[1:])
            is_kept = self.done == self.steps and (
                learner.serves_all_targets or learner.keeps_checkpoint
            )
            if time.monotonic() >= due or is_kept:
                # A shared one is in the cache, and a read-only cache costs time, not the result.
                with suppress(InputError) if learner.serves_all_targets else nullcontext():
                    self.save(beside)
                due = time.monotonic() + SECONDS_BETWEEN_SAVES
            try:
                listener(Progress(learner.job, self.done, self.steps, label))
            except Exception:  # it stops us, as a time limit does
                self.save(beside)
                raise

    def _states(self) -> Iterator[tuple[str, Optimizer, int, Tensor]]:
        """Each parameter's name in a checkpoint, its optimiser, and its place there."""
        place = 0
        for optimiser in self.optimisers:
            for index, parameter in enumerate(optimiser.param_groups[0]["params"]):
                yield f"adam{place or ''}", optimiser, index, parameter
                place += 1

    def save(self, beside: Sequence["Optimisation"]) -> None:
        for row in self, *beside:
            if row.checkpoint:
                groups = {name: owner.state[tensor] for name, owner, _, tensor in row._states()}
                groups["attack"] = {**row.learner.state_dict(), "history": row.history}
                save_groups(row.checkpoint, groups, key=row.key, done=row.done)

    def resume(self, checkpoint: Path | None, key: str, listener: Listener) -> None:
        """`key` identifies the attack, so that it never resumes from another one's checkpoint."""
        self.checkpoint, self.key = checkpoint, key
        if not (checkpoint and checkpoint.exists()):
            return
        try:
            groups, facts = load_groups(checkpoint)
        except InputError:
            listener(Message(f"{checkpoint} is damaged, so the attack starts again.", warning=True))
            return
        if facts["key"] != key:
            return
        self.history.copy_(groups["attack"].pop("history"))
        self.learner.load_state_dict(groups["attack"])
        for optimiser in self.optimisers:
            state = {n: groups[name] for name, owner, n, _ in self._states() if owner is optimiser}
            optimiser.load_state_dict({**optimiser.state_dict(), "state": state})
        self.done = facts["done"]
        reused = "The generator is the same as an earlier attack's, so it is reused."
        is_reused = self.done == self.steps and self.learner.serves_all_targets
        listener(Message(reused if is_reused else f"Resuming after step {self.done}."))


@lru_cache(maxsize=4)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, "epoch", epoch)).permutation(count)


Outcome = TypeVar("Outcome")
# Work that yields each loop just before it runs it, so that the caller may run it beside others.
Work = Generator[Optimisation, None, Outcome]


def alone(work: Work[Outcome]) -> Outcome:
    try:
        while True:
            next(work)
    except StopIteration as end:
        return end.value
