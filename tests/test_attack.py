from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import helper

from saecli import (
    AttackSettings,
    Message,
    ModelIO,
    Progress,
    attack,
    find_models,
    load_perturbation,
)
from saecli.attacks.augmentation import augment, draw_augmentation
from saecli.attacks.catalogue import ATTACKS
from saecli.attacks.guides import choose_guides
from saecli.attacks.pool import Pool
from saecli.attacks.sae import binary_cross_entropy, direction_loss
from saecli.attacks.targets import expand_targets
from tests.support import toy
from tests.support.graphs import graph, normal

ATTACK = "attack --model models --pood pood --target bicycle --clip none --steps 5"


def run(listener=lambda event: None, out=None, **settings):
    model = find_models(toy.model("m.onnx"), labels=toy.NAMES)[0]
    settings = AttackSettings(**{"target": "bicycle", "clip": "none", "steps": 12} | settings)
    return attack(model, toy.pood(), settings, device="cpu", out=out, listener=listener)


def test_the_direction_loss_is_a_two_way_softmax():
    moved, pull, push = torch.randn(3, 5, 8)
    positive, negative = (F.cosine_similarity(moved, d).exp() for d in (pull, push))
    expected = -(positive / (positive + negative)).log()
    torch.testing.assert_close(direction_loss(moved, pull, push), expected)


@pytest.mark.parametrize("kind", ["sigmoid", "softmax"])
def test_the_bce_is_torchs_and_stays_finite(kind):
    logits = torch.randn(6, 4, dtype=torch.float64)
    p = logits.sigmoid() if kind == "sigmoid" else logits.softmax(1)
    expected = F.binary_cross_entropy(p, torch.eye(4).double()[[2] * 6], reduction="none").sum(1)
    torch.testing.assert_close(binary_cross_entropy(logits, 2, kind), expected)
    sure = torch.tensor([[200.0, -200, -200, -torch.inf]], requires_grad=True)
    binary_cross_entropy(sure, 2, kind).backward()
    assert sure.grad.isfinite().all() and sure.grad[0, 2] < 0 < sure.grad[0, 0]


def test_augmentation_is_torchs_affine_warp_with_grey_patches():
    images, drawn = (
        torch.rand(40, 3, 12, 20),
        draw_augmentation(40, torch.Generator().manual_seed(0)),
    )
    grid = F.affine_grid(drawn[:, :6].view(-1, 2, 3), images.shape, align_corners=False)
    warped = F.grid_sample(images - 0.5, grid, align_corners=False) + 0.5
    result = augment(images, drawn)
    patched = (result - warped).abs() > 1e-4
    assert (result[patched] == 0.5).all() and 0.03 < patched.float().mean() < 0.3
    assert 10 < (drawn[:, 0] < 0).sum() < 30  # flips


def test_guides_have_the_best_summed_rank():
    model = torch.tensor([9.0, 8, 7, 0, 1, 2, 3, 4])
    clip = torch.tensor([0.0, 8, 9, 1, 2, 3, 4, 5])
    assert choose_guides(model, None).tolist() == [0, 1]
    assert choose_guides(model, clip).tolist() == [1, 2]


def test_the_filter_keeps_what_its_definition_says():
    scores = (toy.pixels_of(toy.pood()).reshape(48, -1) - 128.0) @ (toy.TEMPLATES - 128).reshape(
        6, -1
    ).T
    logits = torch.tensor(scores - ((toy.TEMPLATES - 128) ** 2).sum((1, 2, 3)) / 2) * 4 / 255**2
    features = torch.tensor(np.concatenate([scores, -scores], 1)).relu()
    centre = features[logits.log_softmax(1)[:, 1].topk(12).indices].mean(0, keepdim=True)
    for sigma in (0.5, 0.7):
        expected = int((F.cosine_similarity(features, centre) <= sigma).sum())
        assert 0 < run(sigma=sigma, steps=1).provenance["pood"]["kept"] == expected < 48
    assert run(filter=False, steps=1).provenance["pood"]["kept"] == 48


@pytest.mark.parametrize(("lowest", "sigma"), [(0.65, 0.7), (0.67, 0.77), (0.75, 0.85)])
def test_sigma_is_the_papers_unless_that_keeps_under_a_fifth(monkeypatch, lowest, sigma):
    cosines = np.linspace(lowest, lowest + 0.2, 48)
    monkeypatch.setattr("saecli.attacks.sae.target_similarity", lambda *given: cosines)
    events = []
    run(events.append, "d.safetensors", steps=1)
    facts = load_perturbation("d.safetensors").provenance
    assert facts["sigma"] == pytest.approx(sigma, abs=0.0011)
    assert facts["pood"]["kept"] == (12 if sigma == 0.7 else 24)
    texts = [event.text for event in events if isinstance(event, Message)]
    assert any("σ is raised" in text for text in texts) == (sigma != 0.7)


def test_a_given_sigma_is_obeyed_even_if_it_keeps_few_images():
    events = []
    facts = run(events.append, sigma=0.15, steps=1).provenance
    assert facts["sigma"] == 0.15 and facts["pood"]["kept"] < 48 / 5
    assert any(isinstance(e, Message) and e.warning and "So few" in e.text for e in events)


def model_of(classes, problem_type, offset):
    nodes = [
        helper.make_node("Flatten", ["x"], ["row"]),
        helper.make_node("MatMul", ["row", "w"], ["raw"]),
        helper.make_node("Add", ["raw", "b"], ["z"]),
    ]
    weights = {"w": normal(3 * 16 * 16, classes) / 30, "b": np.full(classes, offset, "f")}
    onnx.save(graph(nodes, weights, 16), "wide.onnx")
    labels = ["bicycle", *(f"kind{n}" for n in range(1, classes))]
    return find_models("wide.onnx", labels=labels, io=ModelIO(problem_type=problem_type))[0]


@pytest.mark.parametrize(
    ("classes", "problem_type", "offset", "expected"),
    [
        (10, None, 0, "softmax"),
        (100, None, 0, "softmax"),
        (100, None, -6, "sigmoid"),
        (100, "multi-label", 0, "sigmoid"),
    ],
)
def test_the_bce_suits_the_model_unless_it_is_given(classes, problem_type, offset, expected):
    model, events = model_of(classes, problem_type, offset), []

    def made(bce):
        settings = AttackSettings(target="bicycle", clip="none", steps=3, filter=False, bce=bce)
        return attack(model, toy.pood(), settings, device="cpu", listener=events.append)

    default = made(None)
    assert default.provenance["bce"] == expected
    assert any(isinstance(e, Message) and f"on the {expected}" in e.text for e in events)
    for bce in ("sigmoid", "softmax"):
        assert (made(bce).sha256 == default.sha256) == (bce == expected)


@pytest.mark.parametrize(
    ("free", "is_resident"), [(None, False), (140_000, False), (150_000, True)]
)
def test_a_large_pool_stays_on_a_gpu_that_has_room(monkeypatch, free, is_resident):
    images, cpu = toy.pood(), torch.device("cpu")  # 48 images of 768 bytes
    monkeypatch.setattr("saecli.attacks.pool.RESIDENT_BYTES", 1000)
    monkeypatch.setattr("saecli.data.dataset.PART_IMAGES", 20)
    streamed = Pool(images, (16, 16), cpu)
    monkeypatch.setattr("saecli.attacks.pool.free_memory", lambda device: free)
    pool = Pool(images, (16, 16), cpu)
    assert (pool.resident is not None) == is_resident
    expected = torch.tensor(toy.pixels_of(images)).permute(0, 3, 1, 2) / 255
    torch.testing.assert_close(pool.take(np.arange(48)), expected)
    assert pool.digest == streamed.digest and pool.hashes() == streamed.hashes()


@pytest.mark.parametrize("eps", [1, 8, 32])
def test_the_saved_delta_fills_its_budget_and_never_exceeds_it(eps):
    run(eps=eps, steps=40, out="d.safetensors")
    largest = float(np.abs(load_perturbation("d.safetensors").delta).max())
    assert eps / 255 - 1e-7 < largest <= eps / 255


def test_micro_batches_only_change_the_memory():
    np.testing.assert_allclose(run(micro_batch=5).delta, run(micro_batch=16).delta, atol=1e-4)


def test_each_switch_changes_delta_and_nothing_else_does():
    switches = [{}, {"augment": False}, {"filter": False}, {"bce": "sigmoid"}, {"seed": 1}]
    assert len({run(**switch).sha256 for switch in switches}) == len(switches)
    assert run().sha256 == run().sha256


@pytest.mark.parametrize("defense", [None, "smoothing"])
def test_an_interrupted_attack_resumes_to_the_same_delta(monkeypatch, defense):
    def interrupt(event):
        if isinstance(event, Progress) and (event.job, event.done) == ("Attacking", 7):
            raise KeyboardInterrupt

    monkeypatch.setattr("saecli.attacks.loop.SECONDS_BETWEEN_SAVES", 0)
    with pytest.raises(KeyboardInterrupt):
        run(interrupt, "out/d.safetensors", defense=defense)
    events, whole = [], run(defense=defense)
    resumed = run(events.append, "out/d.safetensors", defense=defense)
    assert Message("Resuming after step 7.") in events
    assert np.array_equal(resumed.delta, whole.delta)
    assert resumed.provenance["history"] == whole.provenance["history"]
    assert [path.name for path in Path("out").iterdir()] == ["d.safetensors"]


def test_a_weak_attack_says_so_and_so_does_the_verdict(cli, measure):
    outcome = cli(f"{ATTACK} --model models/v10.onnx --steps 30 --eps 6 --out d.safetensors")
    found = load_perturbation("d.safetensors")
    expected = np.mean(toy.nearest(found.apply(toy.pixels_of(toy.pood())), 6) == toy.TARGET)
    assert found.provenance["pood_success"] == pytest.approx(expected, abs=0.03)
    assert "Before reading that as robustness" in outcome.err
    result = measure("--max-asr 0.9", models="models/v10.onnx", delta="d.safetensors", expect=None)
    assert "stronger attack" in result["verdict"]["notes"][0]


def test_the_paper_preset_is_fifty_epochs_of_256():
    recipe = ATTACKS["sae"].recipe("paper")
    assert recipe.steps_over(25_600, recipe.batch_size) == 5000


@pytest.mark.parametrize("flags", ["--target all", "--target bicycle,Palm-Tree"])
def test_several_targets_get_what_each_gets_alone_and_are_made_once(cli, audit, flags):
    cli(ATTACK, "--out", "alone.safetensors")
    cli(f"{ATTACK} {flags} --out many")
    found = {p.target: p.sha256 for p in map(load_perturbation, Path("many").iterdir())}
    assert (
        found.keys() == {"bicycle", "palm_tree"}
        and load_perturbation("alone.safetensors").sha256 in found.values()
    )
    assert cli(f"{ATTACK} {flags} --out many").err.count("so it is kept") == 2
    assert "can't hold 2" in cli(f"{ATTACK} {flags} --out d.safetensors", expect=2).err


def test_a_target_is_taken_whole_before_it_is_split():
    learned = ["n01440764 tench, Tinca tinca", "road", "all"]
    assert expand_targets(["tench, tinca tinca", "all"], learned) == ["tench, tinca tinca", "all"]
    assert expand_targets(["road,tabel"], learned) == ["road", "tabel"]


def test_the_attack_never_opens_a_later_model(cli, audit):
    for later in ("v2.onnx", "v10.onnx"):
        Path("models", later).write_text("not a model")
    assert "SAE without CLIP" in cli(ATTACK, "--out", "d.safetensors").out


def test_overlapping_pood_classes_are_dropped_and_listed(cli, audit):
    toy.write_labels("models/labels.txt", [*toy.NAMES, "bus"])
    assert "school bus (bus)" in cli(f"{ATTACK} --out d.safetensors").err
    assert load_perturbation("d.safetensors").provenance["pood"]["images"] == 32
    assert "Dropped" not in cli(f"{ATTACK} --out d.safetensors --pood-keep school_bus").err


def test_pood_that_cant_be_checked_for_overlap_is_flagged(cli, audit):
    assert "nothing checks" in cli(f"{ATTACK} --pood images/road --no-filter").err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--target bycicle", "Did you mean bicycle"),
        ("--target snake", "hasn't learned"),
        ("--eps 0.125", "--eps 32 or --eps 32/255"),
        ("--sigma -1", "No POOD image is left"),
        ("--pood images", "overlaps the labels"),
        ("--surrogate-weight 0", "nothing is optimised"),
        ("--clip x:y --surrogate-weight 0 --defense jpeg", "switched off"),
        ("--out d.npy", ".safetensors"),
        ("--clip local-dir:missing", "--clip none"),
        ("--clip ViT-B-32", "names no weights"),
    ],
)
def test_mistakes_are_named(cli, audit, flags, cause):
    assert cause in cli(f"{ATTACK} {flags}", expect=2).err
    assert not list(Path().glob("sae-*"))
