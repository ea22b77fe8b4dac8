"""Which classes to aim one δ at, when any of several would do."""

import torch
from torch import Tensor

from saecli.attacks.first_model import FirstModel
from saecli.attacks.forms import Form, starts
from saecli.data.dataset import spread
from saecli.models.contest import MASKED
from saecli.models.slopes import gradients


def by_promise(model: FirstModel, form: Form) -> list[int]:
    """Its answerable outputs. Three rankings take turns, since each misses what another sees.

    They go by how far a δ could raise each output if the model were linear, by how far the best
    plain pattern raises it, and by where it stands on clean images.
    """
    pool, device = model.pool, model.pool.device
    clean = pool.take(spread(pool.some(), model.surrogate.batch))
    generator = torch.Generator().manual_seed(0)
    poses = torch.rand(len(clean), form.pose_values, generator=generator).to(device)
    torch.manual_seed(0)  # for a random defense

    def leads(values: Tensor) -> Tensor:
        """Each output's over the top one, on average."""
        answer = model.answer(form.apply(clean, values, poses), every_output=True)
        logits = answer.logits[:, model.answerable].clamp(min=MASKED)
        return (logits - logits.amax(1, keepdim=True)).mean(0, keepdim=True)

    values = torch.zeros(form.shape, device=device, requires_grad=True)
    as_they_are = leads(values)
    slopes = torch.stack([gradient.abs().sum() for gradient in gradients(as_they_are, values)])
    with torch.no_grad():
        plain = torch.cat([leads(start.to(device)) for start in starts(form, "flat", 0)])
        scores = torch.stack([as_they_are[0] + form.bound * slopes, plain.amax(0), as_they_are[0]])
    places = scores.argsort(dim=1, descending=True, stable=True).T.flatten().tolist()
    return [model.answerable[place] for place in dict.fromkeys(places)]
