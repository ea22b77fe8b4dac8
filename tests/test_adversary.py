"""The public adversary, in loops as teams write them."""

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import distributed, nn

import saecli
from tests.support import DEVICE

EPS = 12


def threat(constraint=None, **more):
    constraint = constraint or saecli.SharedDelta(eps=EPS)
    return saecli.Threat(goal=saecli.WrongAnswer(), constraint=constraint, **more)


def batch(count=32):
    """A faint tint always tells the class. One strong pixel tells it nine times in ten."""
    labels = torch.randint(2, (count,))
    signs = 2.0 * labels - 1
    images = 0.5 + 0.02 * signs.view(-1, 1, 1, 1).repeat(1, 3, 8, 8)
    images[:, :, 0, 0] = 0.5 + 0.45 * (signs * (torch.rand(count) - 0.1).sign())[:, None]
    return images, labels


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
    nn.init.zeros_(model[1].weight)
    return model


def robust_accuracy(model):
    """Exact, since the model is linear."""
    (images, labels), weight = batch(1000), model[1].weight.detach()
    scores = model(images - 0.5).detach()
    margins = (scores[:, 1] - scores[:, 0]) * (2 * labels - 1)
    return float((margins > EPS / 255 * (weight[1] - weight[0]).abs().sum()).float().mean())


def train(model, adversary, steps=300, parts=1, scaler=None, device="cpu"):
    optimiser = torch.optim.SGD(model.to(device).parameters(), 0.3)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for _ in range(steps):
        optimiser.zero_grad()
        for _ in range(parts):
            images, labels = (own.to(device) for own in batch())

            def loss(images, labels=labels):
                return F.cross_entropy(model(images - 0.5), labels)

            with torch.autocast(device, torch.float16, enabled=scaler.is_enabled()):
                total = loss(adversary(images, loss)) / parts
            scaler.scale(total).backward()
        scaler.step(optimiser)
        scaler.update()
    return model.cpu()


def test_without_it_the_model_is_brittle():
    assert robust_accuracy(train(network(), lambda images, loss: images)) < 0.1


@pytest.mark.parametrize("constraint", [saecli.SharedDelta(eps=EPS), saecli.DeltaPerImage(eps=EPS)])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_it_makes_a_model_robust_also_with_autocast_a_scaler_and_accumulation(constraint, is_mixed):
    scaler = torch.amp.GradScaler(DEVICE, 2.0**30) if is_mixed else None  # it overflows at first
    adversary = saecli.Adversary(threat(constraint), 8, 100)
    assert robust_accuracy(train(network(), adversary, 300, 1 + is_mixed, scaler, DEVICE)) > 0.8
    assert adversary.state_dict()["_extra_state"].isfinite().all()


def test_it_keeps_to_its_budget_through_a_normalisation_and_rests_in_evaluation():
    adversary = saecli.Adversary(threat(), 8, 4, mean=(0.5, 0.4, 0.3), std=0.25)
    images = (batch()[0] - torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1)) / 0.25
    for _ in range(12):
        adversary(images).sum().backward()
    levels = 255 * 0.25 * (adversary(images) - images).detach()
    assert levels.max() == pytest.approx(EPS + 5, abs=0.01) and levels.min() > -0.01
    assert adversary.eval()(images) is images and not list(adversary.parameters())


def test_a_checkpoint_resumes_it_exactly():
    def owner():
        return nn.ModuleDict({"model": network(), "adversary": saecli.Adversary(threat(), 8, 100)})

    first, second = owner(), owner()
    train(*first.values(), 10)
    second.load_state_dict(safetensors.torch.load(safetensors.torch.save(first.state_dict())))
    for each in first, second:
        torch.manual_seed(1)
        train(*each.values(), 10)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_what_it_cant_do_is_refused():
    images = batch()[0]
    for call, cause in [
        (lambda: saecli.Adversary(threat(), 8)(4 * images - 2), "mean and std"),
        (lambda: saecli.Adversary(threat(), 16)(images), "images of"),
        (lambda: saecli.Adversary(threat(saecli.DeltaPerImage(eps=2)), 8)(images), "your loss"),
        (lambda: saecli.Adversary(threat(channel=saecli.Channel(defense="jpeg")), 8), "channel"),
    ]:
        with pytest.raises(saecli.InputError, match=cause):
            call()


def one_of_two(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    for constraint in saecli.SharedDelta(eps=EPS), saecli.DeltaPerImage(eps=EPS):
        model = network()
        torch.manual_seed(rank)
        adversary = saecli.Adversary(threat(constraint), 8, 100)
        train(nn.parallel.DistributedDataParallel(model), adversary)
        torch.save(model.state_dict(), f"{folder}/{constraint.kind}-{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.slow
def test_two_processes_train_one_robust_model(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(one_of_two, (tmp_path,), 2)
    for kind in "universal", "per-image":
        first, second = (torch.load(f"{kind}-{rank}.pt") for rank in (0, 1))
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        model = network()
        model.load_state_dict(first)
        assert robust_accuracy(model) > 0.8
