import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision

from cil_export.common.blocks import NonLocalDenoiser
from cil_export.networks.backbones import build_resnet
from cil_export.networks.classifier import (
    CIFAR_STATISTICS,
    Classifier,
    NearestMeanHead,
    ProxyHead,
    align_weights,
    linear_head,
)


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def small():
    torch.manual_seed(0)
    network = Classifier(build_resnet("resnet8"), linear_head(64, 3), CIFAR_STATISTICS)
    network(torch.rand(8, 3, 16, 16))  # moves the BatchNorm statistics off their defaults
    return network.eval()


def test_parameter_counts_are_pycils():
    assert count(build_resnet("resnet32")) == 463_504
    assert count(build_resnet("resnet32", cosine=True)) == 466_256
    assert [*map(count, build_resnet("resnet32").split_last_stage())] == [112_016, 351_488]
    for name in ("resnet18", "resnet50"):
        with torch.device("meta"):
            theirs = torchvision.models.get_model(name)
            assert count(build_resnet(name)) == count(theirs) - count(theirs.fc)


def test_growing_the_head_and_folding_batchnorm_keep_the_logits():
    network, images = small(), torch.rand(4, 3, 16, 16)
    before = network(images).logits
    network.grow_head(5)
    torch.testing.assert_close(network(images).logits[:, :3], before)
    torch.testing.assert_close(network.frozen_copy().train()(images).logits[:, :3], before)


def test_alignment_equalises_norms_and_touches_only_new_rows():
    head = linear_head(8, 5)
    with torch.no_grad():
        head.weight[3:] *= 4
        head.bias.normal_()
    old, bias = head.weight[:3].clone(), head.bias.clone()
    align_weights(head, 3)
    norms, once = head.weight.norm(dim=1), head.weight.clone()
    torch.testing.assert_close(norms[3:].mean(), norms[:3].mean())
    assert torch.equal(head.weight[:3], old) and torch.equal(head.bias, bias)
    align_weights(head, 3)
    torch.testing.assert_close(head.weight, once)


def test_proxy_head_is_bounded_by_sigma_and_ignores_scale():
    head, features = ProxyHead(8), torch.randn(20, 8)
    head.add_classes(3)
    head.sigma.data.fill_(2.5)
    assert head(features).abs().max() <= 2.5
    torch.testing.assert_close(head(100 * features), head(features))


def test_nearest_mean_head_is_minus_the_squared_distance():
    unit = torch.nn.functional.normalize
    prototypes, features = unit(torch.randn(4, 8)), torch.randn(5, 8)
    expected = -(torch.cdist(unit(features), prototypes) ** 2)
    torch.testing.assert_close(NearestMeanHead(prototypes)(features), expected)


def test_denoiser_starts_as_the_identity_and_then_mixes_similar_positions():
    block, x = NonLocalDenoiser(8).eval(), torch.randn(1, 8, 3, 3)
    assert torch.equal(block(x), x)
    block.mix = torch.nn.Identity()
    q, k, u = (t[0].flatten(1).T for t in (block.query(x), block.key(x), x))
    expected = u[4] + sum(w * row for w, row in zip((k @ q[4] / 2).softmax(0), u, strict=True))
    assert block(x)[0, :, 1, 1].tolist() == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_the_first_steps_at_the_papers_rate_do_not_overshoot(seed):
    """With residual blocks at full size, the loss doubles here."""
    torch.manual_seed(seed)
    network = Classifier(build_resnet("resnet32"), linear_head(64, 10), CIFAR_STATISTICS)
    sgd = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9)
    for _ in range(5):
        loss = F.cross_entropy(network(torch.rand(40, 3, 8, 8)).logits, torch.arange(40) % 10)
        assert loss < 1.5 * np.log(10)
        sgd.zero_grad()
        loss.backward()
        sgd.step()
