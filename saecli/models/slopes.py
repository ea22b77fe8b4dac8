"""What each score's gradient shows: how far an attack can move it, or that it shows nothing."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from saecli.models.contest import MASK_BELOW, Contest
from saecli.models.differentiable import Differentiable
from saecli.models.surrogate import Slopes

# Behind a slope that fades, a gradient shows nothing if it is under this share of its opponent's,
# or if it would close less of the margin than this, with every pixel moved over its whole range.
FAINT = 0.01


class Survey(NamedTuple):
    reach: Tensor  # each of `Contest.margins`, at the best δ for it, if the model were linear
    is_flat: Tensor  # a score in that margin has no gradient here, though it isn't a constant


def gradients(scores: Tensor, inputs: Tensor) -> Iterator[Tensor]:
    """One for each column, summed over the rows."""
    for column in scores.unbind(1):
        found = None
        if column.requires_grad:
            (found,) = torch.autograd.grad(
                column.sum(), inputs, retain_graph=True, allow_unused=True
            )
        yield torch.zeros_like(inputs) if found is None else found


@torch.no_grad()
def varying(model: Differentiable, probe: Tensor, columns: list[int], named: list[int]) -> Tensor:
    """1 for each of those outputs that isn't a constant. `named` are places among them."""
    if model.head.problem_type == "binary":  # its first logit is the threshold
        return probe.new_tensor([0, 1])[columns]
    images = torch.cat([probe, torch.zeros_like(probe[:1]), torch.ones_like(probe[:1])])
    parts = images.split(model.surrogate.batch)
    logits = torch.cat([model.answer(part, every_output=True).logits for part in parts])[:, columns]
    varies = (logits != logits[:1]).any(0)
    if model.pipeline.model.may_tie:  # a score may rest on its floor on all of these
        varies |= logits[0] > MASK_BELOW
    varies[named] = True  # even if it is squashed flat on all of these
    return varies.float()


def survey(
    images: Tensor,
    logits: Tensor,
    contest_of: Callable[[Tensor], Contest],
    varies: Tensor,
    bound: float,
    slopes: Slopes,
) -> Survey:
    """`logits` were computed from `images`, and `varies` has an entry for each."""
    contest = contest_of(logits)
    (wanted, unwanted), fixed = contest.sides(), logits.detach().requires_grad_()
    moved_wanted, _ = contest_of(fixed + varies).sides()
    # The best of them may be a threshold, which is flat by right.
    (read,) = gradients(contest_of(fixed).sides()[1], fixed)
    unwanted_varies = (read * varies != 0).any(1)
    (of_unwanted,) = gradients(unwanted, images)
    up, down = (1 - images.detach()).clamp(max=bound), images.detach().clamp(max=bound)
    gains, sizes = [], []
    for gradient in gradients(wanted, images):
        slope = gradient - of_unwanted
        gains.append((slope * up).maximum(-slope * down).sum((1, 2, 3)))
        sizes.append(_size(gradient))
    margins, opponent = contest.margins().detach(), _size(of_unwanted)[:, None]
    gaps, faint = margins.nan_to_num().clamp(min=0), FAINT if slopes == "fading" else 0
    is_flat = (torch.stack(sizes, 1) <= faint * gaps.maximum(opponent)) & (moved_wanted != wanted)
    is_flat |= (opponent <= faint * gaps.amin(1, keepdim=True)) & unwanted_varies[:, None]
    return Survey(margins - torch.stack(gains, 1), is_flat | (slopes == "hidden"))


def _size(gradient: Tensor) -> Tensor:
    return gradient.abs().sum((1, 2, 3))
