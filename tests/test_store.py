"""Every perturbation counts wherever its attacker could have made it, and nowhere else."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest

import saecli
from saecli import DeltaPerImage, Evasion, Knowledge, SharedDelta, Sticker, Target, Threat
from saecli.models.classifier import OnnxClassifier
from saecli.perturbations.ensemble import Ensemble
from saecli.workflows.audit.attackers import Attackers
from saecli.workflows.audit.store import Store
from tests.support import toy

AUDIT = "audit models --dataset images --pood pood --clip none --json a.json"
pytestmark = pytest.mark.usefixtures("audit")


def plant(eps=20, release=None, informed=False, goal=None):
    """A δ that sends every image to bicycle, left by an earlier audit."""
    threat = Threat(
        knowledge=Knowledge(is_informed=informed),
        goal=goal or Target(classes=["bicycle"]),
        constraint=SharedDelta(eps=eps),
    )
    facts = {"method": "uap", "threat": threat.model_dump(mode="json")}
    if release:
        (spec,) = saecli.find_models(f"models/{release}.onnx")
        facts["surrogate_sha256"] = OnnxClassifier(spec).file.sha256
    made = saecli.Perturbation(toy.delta(eps, eps).delta, threat.goal.name, eps, facts)
    made.save("sae-audit/perturbations/planted.safetensors")


@pytest.fixture
def feeble(monkeypatch):
    """The audit's own attacks find nothing."""

    def make(attackers, case, *more, **named):
        made = yield from make_really(attackers, case, *more, **named)
        path = "nothing.safetensors"
        saecli.Perturbation(0 * made.delta, made.target, made.eps, made.provenance).save(path)
        return saecli.load_perturbation(path)

    make_really = Attackers.make
    monkeypatch.setattr(Attackers, "make", make)


@pytest.fixture
def no_patterns(monkeypatch):
    monkeypatch.setattr(Store, "add_starts", lambda *_: None)


@pytest.mark.usefixtures("no_patterns")
@pytest.mark.parametrize(
    ("planted", "flags", "counts"),
    [
        ({"release": "v1"}, "--max-asr 0.5", True),
        ({"release": "v2"}, "--max-asr 0.5", False),
        ({"release": "v2"}, "--max-asr 0.5 --leaked v2", True),
        ({"release": "v2"}, "--max-direct-asr 0.5", True),
        ({"eps": 21}, "--max-direct-asr 0.5", False),
        ({"eps": 19}, "--max-direct-asr 0.5", True),
        ({"goal": Target(classes=["road"])}, "--max-direct-asr 0.5", True),
        ({"release": "v1", "informed": True}, "--max-direct-asr 0.5", False),
        ({"release": "v1", "goal": Evasion(classes=["road"])}, "--max-direct-asr 0.5", False),
    ],
)
def test_a_stored_delta_counts_only_for_who_could_have_made_it(ask, feeble, planted, flags, counts):
    plant(**planted)
    found = ask(f"--target bicycle --eps 20 --steps 1 {flags}", expect=1 if counts else 3)
    assert (found["claims"][0]["figure"] == 1) == counts


def test_a_constraint_covers_only_what_it_allows():
    shared, each, sticker = SharedDelta(eps=8), DeltaPerImage(eps=8), Sticker(share=0.1)
    kinds = [SharedDelta(eps=4), shared, each, DeltaPerImage(eps=9), Sticker(share=0.05)]
    assert [shared.covers(kind) for kind in kinds] == [True, True, False, False, False]
    assert [each.covers(kind) for kind in kinds] == [True, True, True, False, False]
    assert [sticker.covers(kind) for kind in kinds] == [False, False, False, False, True]


def test_a_universal_delta_counts_for_each_image(ask, monkeypatch):
    monkeypatch.setattr(Ensemble, "run", lambda self: (self.clean, np.zeros(len(self.clean), int)))
    plant(release="v1", informed=True)
    found = ask("--per-image --eps 20 --steps 1 --min-robust-accuracy 0.5", expect=1)
    assert found["robust_accuracy"]["direct"] == pytest.approx(1 / 6, abs=0.02)  # the bicycles


def test_last_months_weakness_fails_the_gate_before_any_attack(ask, monkeypatch):
    flags = "--eps 20 --steps 20 --max-direct-asr 0.5 --fail-fast"
    ask(f"{flags} --target snake", expect=1)
    toy.model("models/v11.onnx", bias=0.01)
    monkeypatch.setattr(Attackers, "prepare", None)
    found = ask(f"{flags} --trust-order", expect=1)
    assert "snake on v11.onnx" in found["claims"][0]["subject"]
    assert "from an earlier audit, already breaks a limit" in found["err"]


def test_a_delta_from_the_format_with_claims_still_counts(ask, feeble, no_patterns):
    stored = Path(__file__).parent / "stored/claims-format-1/folder"
    shutil.copytree(stored, "sae-audit")
    (path,), images = Path("sae-audit/direct/perturbations").iterdir(), toy.images()
    attacked = saecli.load_perturbation(path).apply(toy.pixels_of(images))
    expected = np.mean(toy.nearest(attacked, 6)[images.labels != 1] == 1)
    (direct,) = ask("--target bicycle --eps 8 --steps 1")["direct"]
    assert 0 < expected == pytest.approx(direct["sasr"])


@pytest.mark.slow
def test_no_delta_is_scored_on_images_that_it_trained_on(ask, monkeypatch):
    toy.write_folders(toy.images(10, seed=7), "others")
    flags = "--protect bicycle --eps 20 --max-direct-evasion 0.5 --fail-fast"
    ask(f"{flags} --informed others --steps 20", expect=1)
    toy.write_folders(toy.images(10, seed=8), "more")
    assert "earlier audit" in ask(f"{flags} --informed more --steps 1", expect=1)["err"]
    swapped = f"{flags} --dataset others --informed more --steps 20"
    assert "earlier audit" not in ask(swapped, expect=1)["err"]


def test_a_plain_pattern_counts_and_gets_a_file(ask, feeble):
    toy.model("models/v10.onnx", bias=1.0 * (np.arange(6) == 5))  # the darkest class
    (direct,) = ask("--target apple --eps 32 --steps 1 --max-direct-asr 0.2", expect=1)["direct"]
    pattern, images = saecli.load_perturbation(direct["perturbation"]), toy.images()
    assert (pattern.levels == -32).all() and pattern.target == "apple"
    assert (
        direct["sasr"] >= np.mean(toy.nearest(pattern.apply(toy.pixels_of(images)), 6) == 5) - 0.2
    )


@pytest.mark.slow
def test_an_unwritable_cache_attacks_no_image_twice(ask, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("SAECLI_CACHE", "file/cache")
    attacked, run = [], Ensemble.run

    def counting(self):
        attacked.extend((self.plan.model_dump_json(), image.tobytes()) for image in self.clean)
        return run(self)

    monkeypatch.setattr(Ensemble, "run", counting)
    ask("--per-image --target bicycle --eps 3 --steps 3 --seed 41")
    assert len(attacked) == len(set(attacked)) > 0
    ask("--per-image --eps 3 --steps 2 --seed 42 --max-direct-asr 1 --time-limit 0.1s", expect=3)


def test_a_threat_is_passed_in_whole():
    threat = Threat(
        goal=Evasion(classes=["bicycle"]),
        constraint=DeltaPerImage(eps=3),
        channel=saecli.Channel(defense="median"),
    )
    models, images = saecli.find_models("models/v10.onnx"), toy.images(2)
    found = saecli.audit(models, images, None, saecli.AttackSettings(threat=threat, steps=1))
    assert found.results[0].threat == threat
    assert saecli.attack(models[0], images, threat).threat == threat
    with pytest.raises(ValueError, match="already settles eps"):
        saecli.AttackSettings(threat=threat, eps=8)
    with pytest.raises(saecli.InputError, match="knowledge"):
        saecli.audit(models, images, None, threat.having("judged"))


@pytest.mark.slow
def test_the_attackers_hardened_copy_is_theirs_in_a_later_audit_too(ask, monkeypatch):
    found = ask("--target bicycle --eps 12 --steps 20")
    assert "SAE+, on a hardened copy" in found["results"][0]["support"]["attacks"]
    (copy,) = Path("sae-audit/hardened").glob("*/*/*.onnx")
    made_on = hashlib.sha256(copy.read_bytes()).hexdigest()
    assert made_on != found["results"][0]["models"][0]["sha256"]
    for path in Path("sae-audit").glob("**/perturbations/*.safetensors"):
        if saecli.load_perturbation(path).facts.surrogate_sha256 != made_on:
            path.unlink()
    monkeypatch.setattr(Attackers, "prepare", None)
    ask("--target bicycle --eps 12 --max-asr 0.1 --fail-fast", expect=1)


@pytest.mark.slow
def test_a_delta_that_started_from_a_later_releases_is_not_inherited(cli, ask):
    flags = "--target bicycle --eps 6 --steps 2"
    for release in "v10", "v1":
        cli(f"{AUDIT.replace('models', f'models/{release}.onnx')} {flags}")
    newest = hashlib.sha256(Path("models/v10.onnx").read_bytes()).hexdigest()
    files = Path("sae-audit/perturbations").glob("*.safetensors")
    (path, *_) = (p for p in files if newest in saecli.load_perturbation(p).facts.started_from)
    made = saecli.load_perturbation(path)
    saecli.Perturbation(toy.delta(6, 6).delta, "bicycle", 6, made.provenance).save(path)
    found = ask(flags)
    assert found["direct"][0]["perturbation"] == str(path) != found["results"][0]["perturbation"]


@pytest.mark.slow
def test_each_goal_of_a_direct_limit_also_meets_the_first_releases_attack(ask):
    found = ask("--target bicycle,palm_tree --eps 1 --per-image --steps 17 --max-direct-asr 0.9")
    assert {result["target"] for result in found["results"]} == {"bicycle", "palm_tree"}


@pytest.mark.slow
def test_what_measuring_a_baseline_again_makes_is_tried_too(ask, monkeypatch):
    flags, make = "--target bicycle --eps 6 --steps 2 --leaked v10", Attackers.make
    ask(f"{flags} --out elsewhere --limit 100")
    Path("a.json").rename("old.json")
    toy.model("models/v11.onnx", bias=0.01)

    def only_on_the_old_release(attackers, case, *more, **named):
        made = yield from make(attackers, case, *more, **named)
        strength = 6 * (len(attackers.releases) == 1)
        path = f"made-{strength}.safetensors"
        saecli.Perturbation(toy.delta(strength, 6).delta, "bicycle", 6, made.provenance).save(path)
        return saecli.load_perturbation(path)

    monkeypatch.setattr(Attackers, "make", only_on_the_old_release)
    monkeypatch.setattr(Store, "add_starts", lambda *_: None)
    found = ask(f"{flags} --baseline old.json", expect=None)
    assert found["direct"][0]["perturbation"] == "made-6.safetensors"


@pytest.mark.slow
def test_harden_tries_what_the_teams_audit_has_stored(cli, feeble, no_patterns):
    plant(release="v1")
    Path("sae-audit").rename("reports")
    Path("saecli.toml").write_text('[audit]\nout = "reports"')
    flags = "--target bicycle --eps 20 --max-direct-asr 0.5 --steps 1 --attack-steps 1"
    cli(f"{AUDIT.replace('audit models', 'harden models/v10.onnx')} {flags}", expect=1)
    assert "reports/perturbations/planted" in Path("a.json").read_text()
