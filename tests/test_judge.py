"""Claims, verdicts and the stopping rule, on made-up figures: no model is attacked or run."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import binomtest

from saecli import AttackSettings, AuditSettings, Gate, load_result
from saecli.evaluation.result import Controls, Strength, pack
from saecli.judge.baseline import AUDIT_SLACK, Rise
from saecli.judge.claims import Claim, rate_claims
from saecli.judge.gate import ACCURACY, ACCURACY_DROP, BOUNDS, RECALL_DROP
from saecli.judge.verdicts import Evidence, judge
from saecli.threats.goals import GOALS
from saecli.threats.threat import Threat
from saecli.workflows.audit.ensemble import Ensembles
from saecli.workflows.audit.evidence import Held, Row, ThreatEvidence
from saecli.workflows.audit.stopping import next_case
from saecli.workflows.audit.summary import conclusion

IMAGES = 2000
THREAT = Threat.of_paper("bicycle", 8)
STORED = load_result(Path(__file__).parent / "stored/format-1/results/delta.json")


def measured(rate, hits=None):
    hits = np.arange(IMAGES) < round(rate * IMAGES) if hits is None else hits
    interval = tuple(binomtest(int(hits.sum()), IMAGES).proportion_ci(method="wilson"))
    sound = {"clean_accuracy": 0.9, "clean_interval": (0.85, 0.95), "recognition": 0.9}
    sound |= {"target_recall": 0.9, "controls": Controls(clean=0, noise=0)}
    bits = {"hits": pack(hits), "counted": pack(np.ones(IMAGES, bool))}
    model = STORED.models[0].model_copy(
        update={"asr": hits.mean(), "asr_interval": interval} | sound | bits
    )
    strength = Strength(asr=0.5, control=0, lead_interval=(0.4, 0.6))
    figures = {"sasr": model.asr, "sasr_interval": interval, "strength": strength}
    about = {"images": IMAGES, "eps": 8, "largest_change": 8, "attack": {}, "warnings": ()}
    return STORED.model_copy(update={"models": (model,)} | figures | about)


def unmeasured(threat=THREAT, steps=None, on_photos=False):
    ensembles = Ensembles(
        AttackSettings(method="sae-plus", clip="none", steps=steps),
        "quick",
        (224, 224) if on_photos else (32, 32),
        10,
    )
    claim = Claim(threat.limits[0], 0.3, threat, -1, "new.onnx")
    return ThreatEvidence(threat, ensembles.of(threat, [None], False, {}, []), [claim], [-1])


def steps_of(case):
    return case.member.stages[case.stage]


def table(rate_of, steps=None, threat=THREAT):
    """All that the rule asks for, where `rate_of` gives each attack's figure by name and steps."""
    evidence = unmeasured(threat, steps)
    while case := next_case(evidence):
        evidence.rows.append(Row(case, 0, measured(rate_of(case.member.name, steps_of(case)))))
    evidence.is_finished = True
    return evidence


def concluded(evidence):
    run = SimpleNamespace(evidence=lambda threat: evidence, gate=Gate())
    return conclusion(run, evidence.threat, evidence.claims)


def verdict(evidence):
    found = concluded(evidence).verdict
    return found.status, " ".join(check.detail for check in found.checks)


def test_judging_imports_no_torch():
    code = "import sys, saecli.judge.verdicts, saecli.judge.baseline; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_every_limit_of_the_settings_belongs_to_a_claim():
    names = [*Gate.model_fields, *AuditSettings.model_fields]
    limits = {name for name in names if name.startswith(("max_", "min_"))}
    claimed = {
        name for goal in GOALS for name in (goal.limit, goal.direct_limit, *goal.mean_limits)
    }
    assert limits == set(BOUNDS) == claimed - {None} | {ACCURACY, ACCURACY_DROP, RECALL_DROP}


def test_there_is_a_claim_for_each_limit_and_judged_release():
    gate, names = Gate(max_asr=0.3, max_sasr=0.5), ["a", "b", "c"]
    claims = rate_claims(THREAT, THREAT.limits, gate, names)
    assert [(c.setting, c.release_name) for c in claims] == [
        ("max_asr", "b"),
        ("max_asr", "c"),
        ("max_sasr", None),
    ]


def test_a_claim_holds_only_on_whole_evidence_but_fails_on_any():
    (claim,) = unmeasured().claims
    assert judge(claim, Evidence()).status == "inconclusive"
    assert judge(claim, Evidence([measured(0.1)])).status == "inconclusive"
    assert judge(claim, Evidence([measured(0.1)], None)).status == "passed"
    assert judge(claim, Evidence([measured(0.1), measured(0.29)], None)).status == "inconclusive"
    assert judge(claim, Evidence([measured(0.1), measured(0.5)])).status == "failed"


def test_level_figures_far_below_the_limit_pass_and_every_member_has_run():
    evidence = table(lambda name, steps: 0.1)
    assert verdict(evidence)[0] == "passed"
    steps = [steps_of(evidence.progress(member)[-1].case) for member in evidence.members]
    assert steps == [600, 100, 400, 200, 100]


@pytest.mark.parametrize("place", range(5))
def test_any_one_member_can_fail_the_gate(place):
    winner = unmeasured().members[place].name
    evidence = table(lambda name, steps: 0.5 if name == winner else 0.1)
    assert verdict(evidence)[0] == "failed"
    assert concluded(evidence).support.attacks[winner] == 0.5


def test_a_plain_attack_that_leads_near_the_limit_gets_twice_its_steps():
    for rate, steps in ((0.12, 400), (0.2, 800)):
        evidence = table(lambda name, _, rate=rate: rate if name == "soft gradients" else 0.1)
        assert steps_of(evidence.progress(evidence.members[2])[-1].case) == steps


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
    evidence = unmeasured(on_photos=True)
    tile = evidence.members[1]
    while not evidence.failures() and (case := next_case(evidence)):
        first = measured(on_attacked.get(steps_of(case), 0.1) if case.member == tile else 0.1)
        later = measured(0.68 if case.member == tile and steps_of(case) == 1600 else 0.05)
        both = later.model_copy(update={"models": first.models + later.models})
        evidence.rows.append(Row(case, 0, both))
    assert steps_of(evidence.progress(tile)[-1].case) == steps
    assert bool(evidence.failures()) == (steps == 1600)


def test_a_level_attack_doesnt_vouch_for_one_that_still_rises():
    def rate(name, steps):
        return 0.06 * np.log2(steps / 25) if name == "soft gradients" else 0.15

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
        assert verdict(evidence)[0] == status and concluded(evidence).lower_bound


def test_another_threats_attacks_raise_the_figure_but_are_no_evidence():
    direct, held = unmeasured(THREAT.having("judged")), Held(Path("other.safetensors"), THREAT)
    direct.rows, direct.is_finished = [Row(held, 0, measured(0.1))], True
    assert verdict(direct)[0] == "inconclusive"
    evidence = table(lambda name, steps: 0.05, threat=direct.threat)
    evidence.rows.append(Row(held, 0, measured(0.6)))
    assert verdict(evidence)[0] == "failed"


@pytest.mark.slow
def test_ten_rises_at_the_tolerance_fail_together_at_most_one_run_in_twenty():
    random, failures = np.random.default_rng(0), {1: 0, 10: 0}
    for _ in range(100):
        pairs = [[measured(0, random.random(IMAGES) < p) for p in (0.2, 0.22)] for _ in range(10)]
        for comparisons in failures:
            about = {"comparisons": comparisons, "slack": AUDIT_SLACK}
            failures[comparisons] += any(
                Rise("baseline", 0.02, THREAT, -1, earlier=lambda old=old: old, **about).status(new)
                == "failed"
                for old, new in pairs
            )
    assert failures[10] <= 5 < failures[1]


def test_a_long_stage_takes_larger_batches_and_as_many_images():
    soft = unmeasured(THREAT.having("judged")).members[0]
    stages = [soft.settings_at(stage) for stage in range(len(soft.stages))]
    assert [own.batch_size for own in stages] == [4, 4, 4, 8, 16, 16, 16, 16]
    assert sum(own.steps * own.batch_size for own in stages) == 4 * soft.stages[-1]
