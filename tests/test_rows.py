"""Attacks that share their passes."""

import numpy as np
import pytest
import torch

import saecli
from saecli.attacks.attacker import Attacker
from saecli.attacks.loop import Optimisation
from saecli.attacks.run import AttackRun
from saecli.models.surrogate import Surrogate
from saecli.threats.goals import Target
from saecli.workflows.audit.clock import Clock
from saecli.workflows.audit.waves import in_waves
from tests.support import toy


def ignore(event):
    pass


@pytest.fixture
def attacker(audit):
    return Attacker(saecli.find_models("models")[0], toy.pood())


def loop_for(attacker, target, **given):
    given = {"method": "soft-uap", "eps": 8, "steps": 6, "clip": "none"} | given
    settings = saecli.AttackSettings(**given)
    return AttackRun(attacker, attacker.threat(Target(classes=(target,)), settings), settings).made


def delta_of(loop):
    return loop.learner.product().cpu().numpy()


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"defense": "smoothing"},
        {"patch": 0.1},
        {"method": "uap", "loss": "margin"},
        {"method": "sae-plus"},
    ],
    ids=str,
)
def test_a_row_ends_as_it_would_alone(attacker, given):
    def rows():
        first, second = attacker.labels[:2]
        return [
            loop_for(attacker, first, **given),
            loop_for(attacker, second, steps=4, seed=1, **given),
            loop_for(attacker, first, steps=5, seed=2, **given),
        ]

    together, apart = rows(), rows()
    assert len({row.kind for row in together}) == 1
    together[0].run(ignore, beside=together[1:])
    for shared, lone in zip(together, apart, strict=True):
        lone.run(ignore)
        np.testing.assert_allclose(delta_of(shared), delta_of(lone), atol=2e-5)
        torch.testing.assert_close(shared.history, lone.history, rtol=1e-3, atol=1e-5)
    assert np.abs(delta_of(together[0]) - delta_of(together[2])).max() > 0.01


@pytest.mark.parametrize("defense", ["none", "smoothing"])
def test_targets_share_the_passes_that_rank_their_starts(attacker, defense, monkeypatch):
    given = {"method": "uap", "start": "flat", "eps": 8, "steps": 1, "defense": defense}
    settings, passes, call = saecli.AttackSettings(clip="none", **given), [], Surrogate.__call__

    def start_for(attacker, target):
        threat = attacker.threat(Target(classes=(target,)), settings)
        run = AttackRun(attacker, threat, settings)
        passes.clear()
        return delta_of(next(run.work(None)))

    monkeypatch.setattr(Surrogate, "__call__", lambda *own: passes.append(1) or call(*own))
    first = start_for(attacker, attacker.labels[0])
    assert len(passes) >= 26
    second = start_for(attacker, attacker.labels[1])
    assert not passes and (first != second).any()
    fresh = Attacker(attacker.classifier.spec, toy.pood())
    np.testing.assert_array_equal(second, start_for(fresh, attacker.labels[1]))


def test_rows_that_are_stopped_each_resume_from_their_own_checkpoint(attacker, tmp_path):
    def rows():
        made = [loop_for(attacker, name) for name in attacker.labels[:2]]
        for place, row in enumerate(made):
            row.resume(tmp_path / f"{place}.resume", "key", ignore)
        return made

    def stop(event):
        if event.done == 3:
            raise TimeoutError

    whole, stopped = [loop_for(attacker, name) for name in attacker.labels[:2]], rows()
    whole[0].run(ignore, beside=whole[1:])
    with pytest.raises(TimeoutError):
        stopped[0].run(stop, beside=stopped[1:])
    resumed = rows()
    assert [row.done for row in resumed] == [3, 3]
    resumed[0].run(ignore, beside=resumed[1:])
    for row, expected in zip(resumed, whole, strict=True):
        np.testing.assert_array_equal(delta_of(row), delta_of(expected))


def test_a_wave_holds_the_most_urgent_attack_and_shorter_ones_of_its_kind(attacker, monkeypatch):
    name, waves = attacker.labels[0], []
    asked = [{"steps": 4}, {"steps": 8}, {"steps": 4, "method": "uap"}, {"steps": 2}, {"steps": 4}]
    loops = [loop_for(attacker, name, **given) for given in asked]

    def step(line):
        yield loops[line]
        return False

    def run(first, listener, beside):
        waves.append([loops.index(row) for row in (first, *beside)])

    monkeypatch.setattr(Optimisation, "run", run)
    monkeypatch.setattr(Optimisation, "most_rows", lambda loop: 2)
    in_waves(range(5), step, lambda line: line + 1, Clock(None, ignore))
    assert waves == [[0, 3], [1, 4], [2]]


@pytest.mark.slow
def test_an_audit_of_every_class_shares_its_passes(ask, monkeypatch):
    sizes, call = [], Surrogate.__call__

    def noting(surrogate, images):
        sizes.extend([len(images)] * images.requires_grad)
        return call(surrogate, images)

    monkeypatch.setattr(Surrogate, "__call__", noting)
    found = ask("--leaked v10 --eps 2 --max-direct-asr 0.9 --steps 20", expect=None)
    assert sizes.count(16 * len(found["direct"])) >= 3 * 20 and len(found["direct"]) == 6


def test_a_given_micro_batch_bounds_a_shared_pass(attacker):
    rows = [loop_for(attacker, attacker.labels[0], micro_batch=n).most_rows() for n in (2, 4, 12)]
    assert rows == [1, 1, 3]


def test_the_soft_attack_overshoots_only_where_no_image_sees_it(attacker):
    loop = loop_for(attacker, attacker.labels[0], steps=30)
    loop.run(ignore)
    assert loop.learner.delta.abs().max() > 1.4 * 8 / 255
    assert np.abs(delta_of(loop)).max() == pytest.approx(8 / 255)
