"""Planning and judging on made-up tables: no model is attacked or run."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import binomtest

from saecli import AttackSettings, Gate, load_result
from saecli.evaluation.gate import judged
from saecli.evaluation.result import Controls, Strength, pack
from saecli.report import audit_wording
from saecli.threats.threat import Threat
from saecli.workflows.audit.ensemble import Ensembles
from saecli.workflows.audit.judge import judge
from saecli.workflows.audit.outcome import Question
from saecli.workflows.audit.plan import due_cases, next_case
from saecli.workflows.audit.table import Case, Evidence, Row, is_well_beyond

IMAGES = 2000
THREAT, GATE = Threat.of_paper("bicycle", 8), Gate(max_asr=0.3)
STORED = load_result(Path(__file__).parent / "stored/format-1/results/delta.json")


def measured(rate):
    hits = round(rate * IMAGES)
    interval = tuple(binomtest(hits, IMAGES).proportion_ci(method="wilson"))
    sound = {"clean_accuracy": 0.9, "clean_interval": (0.85, 0.95), "recognition": 0.9}
    sound |= {"target_recall": 0.9, "controls": Controls(clean=0, noise=0)}
    bits = {"hits": pack(np.arange(IMAGES) < hits), "counted": pack(np.ones(IMAGES, bool))}
    model = STORED.models[0].model_copy(
        update={"asr": hits / IMAGES, "asr_interval": interval} | sound | bits
    )
    strength = Strength(asr=0.5, control=0, lead_interval=(0.4, 0.6))
    figures = {"sasr": model.asr, "sasr_interval": interval, "strength": strength}
    about = {"images": IMAGES, "eps": 8, "largest_change": 8, "attack": {}, "warnings": ()}
    return STORED.model_copy(update={"models": (model,)} | figures | about)


def table(rate_of, steps=None, threat=THREAT):
    """All that the plan asks for, where `rate_of` gives each attack's figure by name and steps."""
    ensembles = Ensembles(
        AttackSettings(method="sae-plus", clip="none", steps=steps), "quick", False
    )
    evidence = Evidence(threat, ensembles.of(threat))
    while case := next_case(evidence, GATE):
        evidence.rows.append(Row(case, 0, measured(rate_of(case.member.name, case.steps))))
    return evidence


def verdict(evidence):
    found = judge(evidence, GATE).peak.result.verdict
    return found.status, " ".join(check.detail for check in found.checks)


def test_judging_imports_no_torch():
    code = "import sys, saecli.workflows.audit.judge; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_level_figures_far_below_the_limit_pass_and_every_member_has_run():
    evidence = table(lambda name, steps: 0.1)
    assert verdict(evidence)[0] == "passed"
    assert all(len(evidence.progress(member)) >= 2 for member in evidence.members)
    assert max(row.case.steps for row in evidence.rows) == 600


@pytest.mark.parametrize("place", range(5))
def test_any_one_member_can_fail_the_gate(place):
    winner = table(lambda name, steps: 0.1).members[place].name
    evidence = table(lambda name, steps: 0.5 if name == winner else 0.1)
    assert verdict(evidence)[0] == "failed"
    assert judge(evidence, GATE).peak.result.support.attacks[winner] == 0.5


def test_a_plain_attack_that_leads_near_the_limit_gets_twice_its_steps():
    for rate, steps in ((0.12, 200), (0.2, 800)):
        evidence = table(lambda name, _, rate=rate: rate if name == "cross-entropy" else 0.1)
        assert evidence.progress(evidence.members[2])[-1].case.steps == steps


@pytest.mark.parametrize(
    ("on_attacked", "steps"),
    [
        ({400: 0.51, 800: 0.59, 1600: 0.86}, 1600),
        ({400: 0.58, 800: 0.59}, 800),
        ({400: 0.2, 800: 0.29}, 800),
    ],
)
def test_an_attack_that_gains_on_its_own_release_goes_on_though_later_ones_hold(on_attacked, steps):
    """The first case is a real one: lemon reached 68% on the next release only at 1,600 steps."""
    ensembles = Ensembles(AttackSettings(method="sae-plus", clip="none"), "quick", True)
    evidence = Evidence(THREAT, ensembles.of(THREAT))
    tile = evidence.members[1]
    while not evidence.failures(GATE) and (case := next_case(evidence, GATE)):
        first = measured(on_attacked.get(case.steps, 0.1) if case.member == tile else 0.1)
        later = measured(0.68 if case.member == tile and case.steps == 1600 else 0.05)
        both = later.model_copy(update={"models": first.models + later.models})
        evidence.rows.append(Row(case, 0, both))
    assert evidence.progress(tile)[-1].case.steps == steps
    assert bool(evidence.failures(GATE)) == (steps == 1600)


@pytest.mark.parametrize("steps", [None, 1, 25, 3000])
def test_the_due_cases_are_run_whatever_the_figures_are(steps):
    random = np.random.default_rng(0)
    for _ in range(5):
        evidence = table(lambda *_: random.uniform(0, 0.25), steps)
        due = due_cases(evidence)
        assert [row.case for row in evidence.rows if row.case in due] == due
        assert len(due) >= len(evidence.members)


def test_more_images_are_spent_only_on_a_figure_that_they_can_show_to_fail():
    # On 2,000 images, the interval reaches 2 points below the figure.
    assert [is_well_beyond(measured(rate), GATE) for rate in (0.29, 0.304, 0.31)] == [0, 0, 1]


def test_a_level_attack_doesnt_vouch_for_one_that_still_rises():
    def rate(name, steps):
        return 0.06 * np.log2(steps / 25) if name == "cross-entropy" else 0.15

    assert verdict(table(rate, steps=200))[0] == "inconclusive"
    assert verdict(table(rate))[0] == "failed"


def test_too_few_steps_say_how_many_to_give_and_those_suffice():
    status, reasons = verdict(table(lambda name, steps: 0.1, steps=25))
    assert status == "inconclusive" and "Give --steps 600" in reasons
    assert verdict(table(lambda name, steps: 0.1, steps=600))[0] == "passed"


def test_a_small_gain_just_below_the_limit_is_no_pass():
    assert verdict(table(lambda name, steps: 0.24 + 0.01 * np.log2(steps / 25), 200))[0] != "passed"


def test_a_table_that_was_cut_short_is_a_lower_bound_and_never_a_pass():
    for rate, status in ((0.1, "inconclusive"), (0.9, "failed")):
        evidence = table(lambda name, steps, rate=rate: rate)
        del evidence.rows[1:]
        assert verdict(evidence)[0] == status and judge(evidence, GATE).peak.result.lower_bound


def test_another_threats_attacks_raise_the_figure_but_are_no_evidence():
    direct = Threat.of_paper("bicycle", 8, "direct")
    borrowed = table(lambda name, steps: 0.1).rows
    evidence = table(lambda name, steps: 0.05, threat=direct)
    assert verdict(Evidence(direct, evidence.members, borrowed))[0] == "inconclusive"
    evidence.rows.append(Row(Case(THREAT, borrowed[0].case.member), 0, measured(0.6)))
    assert verdict(evidence)[0] == "failed"


def test_a_lower_bound_is_never_rounded_up():
    def sentence(is_bound):
        result = measured(0.988).model_copy(update={"lower_bound": is_bound})
        return audit_wording.answer(Question((result,), GATE))

    assert "for at least 98% of" in sentence(True) and "for 99% of" in sentence(False)


def test_a_doubt_about_one_goal_is_dropped_once_that_goal_has_failed():
    results = [
        judged(measured(rate).model_copy(update={"warnings": ("No splits.", doubt)}), GATE)
        for rate, doubt in ((0.9, "Moot."), (0.1, "Open."))
    ]
    audit = SimpleNamespace(results=results, questions=(), baseline=(), blockers=())
    shown = " ".join(audit_wording.warnings(audit))
    assert "No splits." in shown and "Open." in shown and "Moot." not in shown
