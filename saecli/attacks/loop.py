"""The one attack loop. What it trains, a δ or a network, is a `Learner`."""

import copy
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from cil_export.common.devices import send
from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, Progress
from cil_export.common.files import derive_seed
from cil_export.common.tensor_files import load_groups, save_groups
from saecli.attacks.convergence import has_levelled
from saecli.attacks.declaration import Recipe
from saecli.attacks.pool import Pool
from saecli.attacks.settings import AttackSettings
from saecli.models.costs import largest_batch, saved_bytes, seconds_of

SECONDS_BETWEEN_SAVES = 10


class Batch(NamedTuple):
    clean: Tensor
    indices: Tensor  # in the pool
    drawn: Tensor  # each image's row of `Learner.draw`
    start: int = 0  # its first image's place in the whole batch


class Sampling(NamedTuple):
    """The images that a costly term sees."""

    stride: int = 1  # every so-manyth of a batch
    among: np.ndarray | None = None  # those places hold only these images of the pool


class Learner(nn.Module):
    """All that training changes is in the state dictionary, so resuming needs no code."""

    weights: dict[str, float]  # by term, in the order of `losses`
    keep: np.ndarray | None = None  # the pool's images to train on, as a mask or indices
    job = "Attacking"
    sampling = Sampling()
    penalties: tuple[str, ...] = ()  # terms that have a gradient whatever the networks do
    serves_all_targets = False  # then it is trained once, and only `product` differs
    keeps_checkpoint = False  # of its last step, since more work follows it
    variant: object = None  # plain values that it derived, and that its result depends on
    facts: Mapping[str, object] = {}  # the settings that it chose, which the file records

    def optimisers(self, rate: float) -> list[Optimizer]:
        """Each with one group of parameters."""
        raise NotImplementedError

    def losses(self, batch: Batch) -> Iterator[Tensor]:
        """Each term's loss for each image. One at a time, so that they share the memory."""
        raise NotImplementedError

    def product(self) -> Tensor | nn.Module:
        """δ, or a module from clean to perturbed images."""
        raise NotImplementedError

    def trained_by(self, term: str) -> list[nn.Parameter]:
        return list(self.parameters())

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """Randomness that must not depend on the micro-batch."""
        return torch.empty(count, 0)

    def adjust_gradients(self, gradients: dict[str, list[Tensor]]) -> None:
        """Change each term's in place, before they are summed."""

    def after_step(self, ends_epoch: bool) -> None:
        pass


class Optimisation:
    """A step's randomness depends only on its number, so no random state is saved."""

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
        among = learner.sampling.among
        self.sampled = None if among is None else np.intersect1d(among, self.kept)
        if self.sampled is not None and not len(self.sampled):
            raise InputError("The filter left none of the encoder's images. Raise --sigma.")

    def step(self) -> None:
        self.learner.zero_grad()
        self.history[self.done] = self._backward()
        share = min(1, 2 - 2 * self.done / self.steps) if self.decays else 1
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

    def _backward(self) -> Tensor:
        """Fills in the gradients. Gives each term's loss and gradient norm."""
        learner, device = self.learner, self.pool.device
        trained = [learner.trained_by(term) for term in learner.weights]
        totals = [
            [torch.zeros_like(parameter) for parameter in parameters] for parameters in trained
        ]
        figures = torch.zeros(len(trained), 2, device=device)
        for batch in self._micro_batches():
            losses = learner.losses(batch)
            for term, weight in enumerate(learner.weights.values()):
                loss = next(losses).sum() / self.batch_size
                term_gradients = torch.autograd.grad(
                    weight * loss, trained[term], retain_graph=True
                )
                torch._foreach_add_(totals[term], term_gradients)
                figures[term, 0] += loss.detach()
                del loss  # and with it this term's activations, before the next one runs
        learner.adjust_gradients(dict(zip(learner.weights, totals, strict=True)))
        for term, gradients in enumerate(totals):
            figures[term, 1] = nn.utils.get_total_norm(gradients)
            for parameter, gradient in zip(trained[term], gradients, strict=True):
                parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
        return figures

    def _micro_batches(self) -> Iterator[Batch]:
        seed, device = derive_seed(self.settings.seed, self.done), self.pool.device
        drawn = self.learner.draw(self.batch_size, torch.Generator().manual_seed(seed))
        # torch.manual_seed costs a millisecond for the accelerators that aren't there.
        (torch.default_generator if device.type == "cpu" else torch).manual_seed(seed + 1)
        indices, stride = self._next(self.kept, self.batch_size), self.learner.sampling.stride
        if self.sampled is not None:
            indices[::stride] = self._next(self.sampled, len(indices[::stride]))
        for start in range(0, self.batch_size, self.micro_batch):
            part = slice(start, start + self.micro_batch)
            on_device = send(torch.from_numpy(indices[part]), device), send(drawn[part], device)
            yield Batch(self.pool.take(indices[part]), *on_device, start)

    def _next(self, among: np.ndarray, count: int) -> np.ndarray:
        """This step's images, from an endless chain of shuffled epochs."""
        epochs, offsets = np.divmod(np.arange(count) + self.done * count, len(among))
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

    def estimate_seconds(self) -> float:
        """For the steps that are left."""
        with self._trial():
            return (self.steps - self.done) * seconds_of(lambda: self._backward().sum().item())

    @torch.no_grad()
    def next_loss(self) -> float:
        """The first term's, on the images of the next step."""
        return sum(next(self.learner.losses(batch)).sum().item() for batch in self._micro_batches())

    def fit_memory(self, free: int, most: int) -> None:
        """Take the largest micro-batch, a power of two up to `most`, that fits `free` bytes."""

        def needed(count: int) -> int:
            self.micro_batch = count
            with self._trial():
                return saved_bytes(lambda: list(self.learner.losses(next(self._micro_batches()))))

        self.micro_batch = largest_batch(needed, free, min(most, self.batch_size))

    def run(self, checkpoint: Path | None, key: str, listener: Listener, label: str = "") -> None:
        """Takes the steps that are left, and saves as it goes for `resume`."""
        due = time.monotonic() + SECONDS_BETWEEN_SAVES
        while self.done < self.steps:
            self.step()
            is_shared = self.learner.serves_all_targets
            is_kept = self.done == self.steps and (is_shared or self.learner.keeps_checkpoint)
            if checkpoint and (time.monotonic() >= due or is_kept):
                # A shared one is in the cache, and a read-only cache costs time, not the result.
                with suppress(InputError) if is_shared else nullcontext():
                    self._save(checkpoint, key)
                due = time.monotonic() + SECONDS_BETWEEN_SAVES
            try:
                listener(Progress(self.learner.job, self.done, self.steps, label))
            except Exception:  # it stops us, as a time limit does
                if checkpoint:
                    self._save(checkpoint, key)
                raise

    def _states(self) -> Iterator[tuple[str, Optimizer, int, Tensor]]:
        """Each parameter's name in a checkpoint, its optimiser, and its place there."""
        place = 0
        for optimiser in self.optimisers:
            for index, parameter in enumerate(optimiser.param_groups[0]["params"]):
                yield f"adam{place or ''}", optimiser, index, parameter
                place += 1

    def _save(self, checkpoint: Path, key: str) -> None:
        groups = {name: optimiser.state[tensor] for name, optimiser, _, tensor in self._states()}
        groups["attack"] = {**self.learner.state_dict(), "history": self.history}
        save_groups(checkpoint, groups, key=key, done=self.done)

    def resume(self, checkpoint: Path | None, key: str, listener: Listener) -> None:
        """`key` identifies the attack, so that it never resumes from another one's checkpoint."""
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
