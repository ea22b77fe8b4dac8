import numpy as np
import pytest
import timm
import torch
from pydantic import ValidationError
from timm.models._hub import save_for_hf

from cil_export.export import export_sequence
from saecli import InputError, Progress, TrainSettings
from tests.support import toy
from tests.support.sequences import same, train

BACKBONE = {"backbone": "timm:local-dir:published", "image_size": 32, "stop_after": 2}


@pytest.fixture
def published(tmp_path):
    torch.manual_seed(0)
    network = timm.create_model("test_resnet")
    (tmp_path / "published").mkdir()
    save_for_hf(network, tmp_path / "published", safe_serialization=True)
    return network


@pytest.mark.slow
def test_training_starts_from_the_published_weights_and_exports(published, tmp_path):
    run = train("run", **BACKBONE | {"stop_after": 1}, lr=1e-9, batch_size=23)  # a batch of one
    network = run.load_task(0).method.network
    torch.testing.assert_close(network.backbones[0].stages[0].bn1.weight, published.bn1.weight)
    torch.testing.assert_close(
        network.backbones[0].stages[0].conv1[0].weight, published.conv1[0].weight
    )
    assert network.std.flatten().tolist() == pytest.approx(published.pretrained_cfg["std"])
    assert len(export_sequence(run.folder, tmp_path / "models")) == 1


@pytest.mark.slow
def test_a_frozen_backbone_stays_frozen_and_adamw_resumes(published):
    def interrupt(event):
        if isinstance(event, Progress) and event.detail.startswith("task 2, epoch 2.0"):
            raise KeyboardInterrupt

    whole = train("whole", method="der", **BACKBONE)
    first, second = (whole.load_task(task).method for task in (0, 1))
    assert same(first.network.backbones[0], second.network.backbones[0])
    with pytest.raises(KeyboardInterrupt):
        train("broken", method="der", listener=interrupt, **BACKBONE)
    assert same(train("broken", method="der", **BACKBONE).load_task(1).method, second)


def test_simplecil_is_the_cosine_to_the_published_networks_class_means(published):
    def features(images):
        pixels = torch.from_numpy(images.read(np.arange(len(images)), (32, 32))) / 255
        mean, std = (torch.tensor(published.pretrained_cfg[name]) for name in ("mean", "std"))
        maps = published.eval().forward_features(((pixels - mean) / std).permute(0, 3, 1, 2))
        return pixels.permute(0, 3, 1, 2), maps.mean((2, 3)).detach()

    learned = toy.images(12)
    _, known = features(learned)
    means = torch.stack([known[learned.labels == label].mean(0) for label in range(4)])
    images, unknown = features(toy.images(2, seed=1))
    expected = torch.cosine_similarity(unknown[:, None], means, dim=2)

    trained = train("run", method="simplecil", **BACKBONE).load_task(1)
    torch.testing.assert_close(trained.predictor()(images).logits, expected, atol=2e-6, rtol=0)
    assert not len(trained.memory)


@pytest.mark.parametrize(
    "settings", [{"method": "memo"}, {"method": "podnet"}, {"defense": "denoise"}]
)
def test_what_cant_take_it_says_so_before_it_starts(settings):
    with pytest.raises(ValidationError, match="can't take a timm backbone"):
        TrainSettings(backbone="timm:resnet18", **settings)


def test_an_unknown_name_is_bad_input():
    with pytest.raises(InputError, match="timm:resnet19 can't be had"):
        train("run", backbone="timm:resnet19")
