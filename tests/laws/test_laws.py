"""A sample of the worlds. `python -m tests.laws` tests every pair of values."""

import sys
from contextlib import chdir
from pathlib import Path

import pytest
from typer.main import get_command

from saecli.cli.main import app
from tests.laws import draw, exact, laws, running, worlds

_WAIVER = "The user takes a check off the list with it. tests/test_sanity.py has each."
_ENCODER = "It needs an encoder, whose attack only joins the others, so no figure can fall."
_PUBLIC = "It picks from the public images, as another --pood would."
_SPEED = "It only changes how the same work is batched or compiled."
HARMLESS = {
    **dict.fromkeys(["help-all", "html", "junit", "markdown"], "It only shows something."),
    **dict.fromkeys(["allow-weak-attack", "trust-preprocessing"], _WAIVER),
    **dict.fromkeys(["trust-target", "trust-order"], _WAIVER),
    **dict.fromkeys(["clip-size", "trust-clip"], _ENCODER),
    **dict.fromkeys(["pood-images", "pood-keep", "pood-drop"], _PUBLIC),
    **dict.fromkeys(["micro-batch", "batch-size", "compile"], _SPEED),
    "backbone": "It needs a pretrained network. tests/test_stand_in.py plants a weakness for it.",
    "ray": "It only says where the work is done. tests/test_ray.py compares the verdicts.",
    "run": "It only says where the models and the images are, if no other flag does.",
    "config": "It only says where the file of given=file is.",
    "cache": "--no-cache is the cold cache, which law 3 compares with a warm one.",
    "preset": "It gives the usual steps, and --steps is at the least share of them that can pass.",
    "features": "Only SAE's filter reads that tensor, and it is none of the audit's attacks.",
    "max-recall-drop": "It needs no attack. tests/test_forgetting.py chooses every clean answer.",
    "unlabelled": "Without labels no claim can hold, which tests/test_sanity.py shows.",
}


def drawn_flags():
    """Those that the laws really pass to a command, in one world or another."""
    flags = {"json", "attack-steps", "add", *laws.RETRAINING, *laws.EVALUATING}
    flags.update(*laws.IMPOSSIBLE.values())
    for name, values in draw.OPTIONS.items():
        for value in values:
            flags.update(worlds.gating(draw.World(**{name: value})))
    return flags


def test_every_flag_is_drawn_or_declared_harmless():
    commands, flags = get_command(app).commands, set()
    for name in "audit", "evaluate", "harden", "update":
        flags.update(parameter.opts[0] for parameter in commands[name].params)
    flags = {flag.removeprefix("--") for flag in flags if flag.startswith("--")}
    assert flags - drawn_flags() == set(HARMLESS), (
        "Add it to draw.OPTIONS, or say why it is harmless."
    )


@pytest.mark.slow
def test_the_long_run_has_every_pair():
    chosen = [list(world._asdict().items()) for world in draw.covering()]
    assert set().union(*map(draw.tested_by, chosen)) == draw.all_pairs()


# The draw's first worlds have the most pairs. The others bring in the values that cost more.
SAMPLE = [
    *map(draw.spelled, draw.covering(options=draw.CHEAP)[:9]),
    "goal=untargeted releases=one check=api",
    "goal=evasion constraint=per-image knowledge=direct head=multi-label weakness=lost-recall "
    "place=newer-class budget=4,search upload=resize=16 geometry=cropped check=api",
    "goal=every-class knowledge=direct place=newer-class limits=none baseline=plain",
    "goal=evasion defense=smoothing head=undeclared geometry=cropped weakness=dormant releases=one "
    "budget=4,search sample=limit check=cold-cache",
    "goal=every-class knowledge=direct weakness=dormant place=newer-class",
    "knowledge=direct upload=jpeg=95 geometry=wide",
    "constraint=per-image knowledge=direct weakness=rounded limits=none baseline=plain",
    "goal=evasion constraint=per-image weakness=none limits=rate+accuracy baseline=with-limits",
    "goal=evasion weakness=dormant releases=one check=larger-eps",
    "constraint=per-image releases=one limits=sasr given=file check=harden",
    "knowledge=direct weakness=none check=update",
    "defense=smoothing check=update",
    "head=undeclared weakness=lost-recall limits=accuracy check=api",
    "goal=untargeted head=one-output weakness=none releases=one",
    "goal=untargeted constraint=per-image head=multi-label threshold=0.7 graph=foreign "
    "weakness=none check=harden",
]


@pytest.mark.slow
@pytest.mark.parametrize("world", SAMPLE)
def test_the_laws_hold(world):
    found, _ = laws.breaches(draw.parsed(world))
    assert not found, "\n".join(found)


@pytest.mark.slow
def test_a_release_that_has_lost_its_recall_doesnt_settle_which_head_the_others_have():
    world = "goal=untargeted head=undeclared weakness=lost-recall geometry=cropped seed=1"
    trial = laws.Trial(draw.parsed(f"{world} defense=added place=newer-class"))
    run = trial.run("harden", trial.settings, laws.RETRAINING)
    assert run.code == running.REFUSED and "Its scores fit both kinds of head" in run.output


EXACT_SAMPLE = [
    "classes=40 precision=float16 squashing=softmax",
    "goal=evasion constraint=universal classes=13 squashing=ensemble",
    "goal=target squashing=clipped-log photos=mixed",
    "classes=13 squashing=clipped",
    "goal=evasion squashing=clipped",
    "goal=target constraint=universal squashing=twice",
    "squashing=by-hand names=misspelt",
    "history=changed-test-set",
    "goal=target history=known-weakness",
    "goal=evasion squashing=by-hand",
    "constraint=universal squashing=ensemble history=capped",
    "goal=target squashing=twice history=capped",
    "squashing=clipped+ensemble",
    "goal=target classes=13 rival=catch-all photos=mixed",
    "goal=target squashing=multi-label-ensemble",
    "squashing=multi-label-elu",
    "goal=evasion squashing=multi-label-elu",
    "goal=target squashing=threshold",
    "squashing=softplus+shares+layer",
    "squashing=softplus+shares",
    "squashing=softplus+ensemble",
]


@pytest.mark.slow
@pytest.mark.parametrize("world", EXACT_SAMPLE)
def test_the_figure_is_the_exact_one(world):
    found, _ = exact.breaches(draw.parsed(world, exact.World))
    assert not found, "\n".join(found)


@pytest.mark.slow
def test_a_command_line_that_only_refuses_fails_every_world_and_every_law(monkeypatch):
    monkeypatch.setattr(running, "main", lambda words: sys.exit(running.REFUSED))
    monkeypatch.setattr(laws, "_audit_by_api", lambda settings: running.Run("", 2, {}, ""))
    broken = set()
    drawn = [(laws, draw.parsed(world)) for world in SAMPLE]
    drawn += [(exact, draw.parsed(world, exact.World)) for world in EXACT_SAMPLE]
    for number, (family, world) in enumerate(drawn):
        Path(str(number)).mkdir()
        with chdir(str(number)):
            found, _ = family.breaches(world)
        assert found, world
        broken.update(text.partition(":")[0] for text in found)
    assert broken == {f"Law {number}" for number in range(1, 6)}
