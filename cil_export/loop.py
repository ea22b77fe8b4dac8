"""The one training loop, and its optimiser."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from cil_export.batches import Batches
from cil_export.common.devices import mixed_precision
from cil_export.common.errors import InputError
from cil_export.common.files import derive_seed
from cil_export.defenses import harden
from cil_export.methods.base import Method, Stage
from cil_export.schedules import StageSchedule, schedule_for

MOMENTUM = 0.9
MUON_DECAY = 0.05
HEAD_FACTOR = 30  # under AdamW: a new head has much further to go than a pretrained backbone
# Muon's quintic, which drives every singular value towards 1.
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315


@dataclass
class StageState:
    """With the method's weights, all it takes to go on from the end of an epoch."""

    indices: np.ndarray
    epoch: int = 0
    optimizer: dict[str, Tensor] = field(default_factory=dict)


def train_stage(
    method: Method,
    stage: Stage,
    data: Batches,
    state: StageState,
    on_step: Callable[[float], None] = lambda epochs_done: None,
) -> Iterator[StageState]:
    """Train from `state` to the end of the stage, pausing after every epoch."""
    plan = method.plan
    schedule = schedule_for(plan, stage.name)
    optimizer = Optimizer(
        stage.parameters, schedule, state.optimizer, stage.network.backbones.parameters()
    )
    method.eval()
    stage.network.train()

    steps = math.ceil(len(state.indices) / schedule.batch_size)
    for epoch in range(state.epoch, schedule.epochs if steps else 0):
        seed = derive_seed(plan.seed, method.task, stage.name, epoch)
        torch.manual_seed(seed + 1)  # the defenses draw from the global generator
        batches = data.epoch(state.indices, schedule.batch_size, seed)
        for step, (images, labels, indices) in enumerate(batches):
            method.batch_indices = indices
            with mixed_precision(data.device, is_long=plan.preset == "paper"):
                loss = stage.loss(harden(plan.defense, stage.network, images, labels), labels)
            loss.backward(inputs=stage.parameters)
            optimizer.step(schedule.share_of_peak(epoch, (step + 0.5) / steps))
            on_step(epoch + (step + 1) / steps)
        if not loss.isfinite():
            raise InputError(
                f"Training diverged in task {method.task + 1}, epoch {epoch + 1}. "
                "Start a new run with a lower --lr, or another --seed or --preset."
            )
        yield StageState(state.indices, epoch + 1, optimizer.momenta)


class Optimizer:
    """SGD with momentum, or AdamW for a pretrained backbone.

    On short schedules, the convolutions take Muon (Jordan et al., 2024).
    """

    def __init__(
        self,
        parameters: list[nn.Parameter],
        schedule: StageSchedule,
        momenta: dict[str, Tensor],
        pretrained: Iterable[Tensor] = (),
    ) -> None:
        self.schedule, self.pretrained = schedule, set(pretrained)
        self.momenta = {str(i): torch.zeros_like(p) for i, p in enumerate(parameters)}
        pairs = list(zip(parameters, self.momenta.values(), strict=True))
        self.orthogonalised = [(p, m) for p, m in pairs if self._takes_muon(p)]
        plain = [(p, m) for p, m in pairs if not self._takes_muon(p)]
        self.plain = (self._adam if schedule.adam else self._sgd)(plain)
        for name, saved in momenta.items():
            self.momenta[name].copy_(saved)

    def _sgd(self, pairs: list[tuple[nn.Parameter, Tensor]]) -> torch.optim.Optimizer:
        sgd = torch.optim.SGD(
            [parameter for parameter, _ in pairs],
            momentum=MOMENTUM,
            weight_decay=self.schedule.weight_decay,
            nesterov=self.schedule.nesterov,
            foreach=True,
        )
        for parameter, momentum in pairs:
            sgd.state[parameter]["momentum_buffer"] = momentum
        return sgd

    def _adam(self, pairs: list[tuple[nn.Parameter, Tensor]]) -> torch.optim.Optimizer:
        groups = [
            {"params": [p for p, _ in pairs if (p in self.pretrained) == is_old], "factor": factor}
            for is_old, factor in ((True, 1), (False, HEAD_FACTOR))
        ]
        adam = torch.optim.AdamW(groups, weight_decay=self.schedule.weight_decay, foreach=True)
        for place, (parameter, momentum) in enumerate(pairs):
            more = {"exp_avg_sq": torch.zeros_like(parameter), "step": torch.tensor(0.0)}
            adam.state[parameter] = {"exp_avg": momentum, **more}
            self.momenta |= {f"{place}.{name}": tensor for name, tensor in more.items()}
        return adam

    def _takes_muon(self, parameter: Tensor) -> bool:
        is_hidden_convolution = parameter.ndim == 4 and parameter.shape[1] > 3
        return self.schedule.muon_rate > 0 and is_hidden_convolution

    @torch.no_grad()
    def step(self, share_of_peak: float) -> None:
        """Apply the gradients and clear them."""
        for group in self.plain.param_groups:
            group["lr"] = self.schedule.peak_rate * share_of_peak * group.get("factor", 1)
        self.plain.step()
        self.plain.zero_grad()
        rate = self.schedule.muon_rate * share_of_peak
        for parameter, momentum in self.orthogonalised:
            assert parameter.grad is not None
            momentum.mul_(MOMENTUM).add_(parameter.grad)
            update = orthogonalise(parameter.grad.add(momentum, alpha=MOMENTUM).flatten(1))
            parameter.mul_(1 - rate * MUON_DECAY).sub_(update.reshape(parameter.shape), alpha=rate)
            parameter.grad = None


def orthogonalise(matrix: Tensor) -> Tensor:
    # torch.optim.Muon takes no convolutions, and works in bfloat16, which is slow on most CPUs.
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    a, b, c = _NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(4):
        gram = matrix @ matrix.T
        matrix = a * matrix + (b * gram + c * gram @ gram) @ matrix
    return matrix
