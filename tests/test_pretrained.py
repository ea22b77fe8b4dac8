import pytest
import timm
import torch
from pydantic import ValidationError
from timm.models._hub import save_for_hf

from cil_export.export import export_sequence
from saecli import InputError, Progress, TrainSettings
from tests.support.sequences import same, train

BACKBONE = {"backbone": "timm:local-dir:published", "image_size": 32, "stop_after": 2}


@pytest.fixture
def published(tmp_path):
    torch.manual_seed(0)
    network = timm.create_model("test_resnet")
    (tmp_path / "published").mkdir()
    save_for_hf(network, tmp_path / "published", safe_serialization=True)
    return network


def test_training_starts_from_the_published_weights_and_exports(published, tmp_path):
    run = train("run", **BACKBONE, lr=1e-9, batch_size=23)  # which leaves a batch of one
    network = run.load_task(0).method.network
    torch.testing.assert_close(network.backbones[0].stages[0].bn1.weight, published.bn1.weight)
    torch.testing.assert_close(
        network.backbones[0].stages[0].conv1[0].weight, published.conv1[0].weight
    )
    assert network.std.flatten().tolist() == pytest.approx(published.pretrained_cfg["std"])
    assert len(export_sequence(run.folder, tmp_path / "models")) == 2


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


@pytest.mark.parametrize(
    "settings", [{"method": "memo"}, {"method": "podnet"}, {"defense": "denoise"}]
)
def test_what_cant_take_it_says_so_before_it_starts(settings):
    with pytest.raises(ValidationError, match="can't take a timm backbone"):
        TrainSettings(backbone="timm:resnet18", **settings)


def test_an_unknown_name_is_bad_input():
    with pytest.raises(InputError, match="timm:resnet19 can't be had"):
        train("run", backbone="timm:resnet19")
