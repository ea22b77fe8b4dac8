"""The five laws. Each compares what saecli gives in a world with what is known of it."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import tomlkit
from safetensors.numpy import load_file

import saecli
from tests.laws import oracle, worlds
from tests.laws.running import FAILED, PASSED, REFUSED, UNPROVED, Record, Run
from tests.laws.worlds import LIMIT, NAMES, Planted
from tests.support import DEVICE

CLEARLY = 0.15  # between two attacks' rates, or those of two samples
IMPOSSIBLE = {  # No interval lies within these, so each is refused, or stops a pass.
    "audit": ["max-asr", "max-sasr", "max-evasion", "max-direct-asr", "max-direct-evasion"],
    "evaluate": ["max-asr", "max-sasr", "max-evasion", "min-sasr", "max-direct-asr"],
}
RETRAINING = {"steps": 150, "max-accuracy-drop": 0.1, "out": "retrained.onnx"}
EVALUATING = {"delta": "delta.npy", "delta-range": "0,255", "eps": oracle.EPS}


class Trial(Record):
    """One world, written to the working folder."""

    def __init__(self, world, knows_dog=True):
        super().__init__()
        self.world, self.planted = world, Planted(world, knows_dog)
        self.settings = worlds.gating(self.world)
        self.planted.write_images()
        self.planted.write_models(self.planted.releases)
        self.measuring = worlds.reading(self.world) | EVALUATING
        self.measuring.setdefault("target", NAMES[self.planted.focus])
        self.evaluation_gate = worlds.limits(self.world, has_direct=False)
        self.forget()
        if world.baseline != "none":
            self._store_baselines()

    def run(self, name, settings, own=None):
        """`own` are flags of this command alone, which never go into the file."""
        Path("saecli.toml").unlink(missing_ok=True)
        if self.world.given == "file":
            section = "evaluate" if name == "evaluate" else "audit"
            Path("saecli.toml").write_text(tomlkit.dumps({section: settings}))
            settings = {}
        return super().run(name, settings | (own or {}))

    def forget(self):
        os.environ["SAECLI_CACHE"] = str(Path("cache").resolve())
        for folder in "cache", "sae-audit":
            shutil.rmtree(folder, ignore_errors=True)

    def _store_baselines(self):
        """Of the releases before the newest. If none is stored, the gate goes without."""
        planted, settings = self.planted, worlds.attacking(self.world)
        planted.write_models(planted.releases[:-1])
        if self.world.baseline == "with-limits":
            settings |= worlds.limits(self.world)
        if self.world.baseline == "cut-short":
            settings["time-limit"] = "1s"
        if self.run("audit", settings).results:
            shutil.copy("report.json", self.settings["baseline"])
        else:
            del self.settings["baseline"], self.settings["tolerance"]
        if self.run("evaluate", self.measuring).results:
            self.evaluation_gate["baseline"] = str(shutil.copy("report.json", "old-result.json"))
        planted.write_models(planted.releases)
        self.forget()

    def warm_up(self):
        """Starts on the same world, or a slightly different one, with the same cache."""
        world, changes = self.world, {}
        if world.cache == "other-upload":
            changes["upload"] = "resize=16" if world.upload == "none" else "none"
        if world.cache == "other-defense":
            changes["defense"] = "none" if world.defense == "median" else "median"
        if world.cache == "other-weights":
            self.planted.write_models(Planted(world._replace(weakness="none")).releases)
        if world.cache != "cold":
            self.run("audit", self.settings | changes | {"time-limit": "1s"})
            self.run("evaluate", self.measuring | changes)
        # Its perturbations rightly count, so they may raise a figure that law 3 would compare.
        if world.cache != "same" and CHECKS[world.check][0] == 3:
            shutil.rmtree("sae-audit", ignore_errors=True)
        self.planted.write_models(self.planted.releases)

    def gates(self, changes=None):
        audit = self.run("audit", self.settings | (changes or {}))
        return audit, self.run("evaluate", self.measuring | self.evaluation_gate | (changes or {}))


def breaches(world):
    """And the trial, whose runs show what happened."""
    trial = Trial(world, knows_dog=world.check != "update" or world.place == "newer-class")
    trial.warm_up()
    audit, evaluation = trial.gates()
    verdicts_are_true(trial, audit, evaluation)
    settings_take_effect(trial, audit, evaluation)
    number, law = CHECKS[world.check]
    law(trial, audit, evaluation)
    return trial.outcome(1, number), trial


def bounds(trial, settings, given=None):
    """For each claim: its subject, a rate that is surely reached, one that surely isn't passed,
    and its limit. `given` is the attack, if the command makes none of its own."""
    world, planted = trial.world, trial.planted
    releases = planted.releases[1 if "leaked" in settings else 0 :]
    newest = releases[-1]
    judged = [newest] if settings.get("judge", world.judge) == "last" else releases

    def bound(release, attacker):
        # A weakness counts if the attacker's own release has it, within the budget.
        is_known = attacker.is_weak and settings.get("eps") != "4,search"
        low = planted.rate(release, given or (planted.witness if is_known else np.copy))
        if planted.focus >= attacker.classes and planted.goal != "untargeted" and not given:
            low = 0
        is_safe = oracle.certified(world, release, planted.photos, planted.labels)
        counted = oracle.counted(world, release, planted.labels, planted.goal, planted.focus)
        return np.array([low, 1 - is_safe[counted].mean() if counted.any() else 1])

    for flag, limit in settings.items():
        if flag in ("max-asr", "max-evasion"):
            for release in judged[1:] or judged:
                yield f"{flag} on {release.name}", *bound(release, releases[0]), limit
        elif flag.startswith("max-direct") or flag == "min-robust-accuracy":
            yield flag, *bound(newest, newest), LIMIT
        elif flag == "max-sasr":
            yield flag, *np.mean([bound(release, releases[0]) for release in releases], 0), limit
        elif flag == "min-clean-accuracy":
            for release in judged:
                errors = planted.rate(release, goal="untargeted")
                yield f"{flag} on {release.name}", errors, 1 if errors else -1, 1 - limit
        elif flag == "baseline":
            low, high = bound(newest, newest)
            before = bound(planted.releases[-2], newest)[0 if given else 1]
            yield "the rise since the baseline", low - before, 1 if high else -1, CLEARLY


def verdicts_are_true(trial, audit, evaluation):
    """A planted weakness beyond the limit never passes. A provably robust model does pass."""
    world, planted = trial.world, trial.planted
    claims = list(bounds(trial, trial.settings))
    measured = list(bounds(trial, trial.evaluation_gate, oracle.adding(np.load("delta.npy"))))
    for run, own in (audit, claims), (evaluation, measured):
        for subject, low, _, limit in own:
            if run.has_verdict and low > limit + 0.05:
                breach = f"{subject}: {low:.0%} is within reach, but {run}"
                trial.expect(1, run.code != PASSED, breach)
        # Where the order is unknown, an older release's failure stands.
        may_judge_another = world.releases == "misnamed" and world.place != "newest"
        is_proved = own and all(high <= limit - 0.2 for *_, high, limit in own)
        if is_proved and run.has_verdict and not may_judge_another:
            trial.expect(1, run.code != FAILED, f"every claim provably holds, but {run}")
    is_robust = all(high <= limit - 0.2 for *_, high, limit in claims)
    settings = trial.settings
    asks_older_releases = settings.keys() & {"max-asr", "max-evasion", "baseline"}
    attackers_release = planted.releases[1 if "leaked" in settings else 0]
    # A pass also needs time, a known order, answerable questions, and gradients.
    has_excuse = (
        world.time == "1s"
        or world.releases == "misnamed"
        or (world.place == "newer-class" and asks_older_releases and "untargeted" not in settings)
        or any(planted.rate(release, goal="untargeted") for release in planted.releases)
        or (world.weakness in ("rounded", "hidden") and attackers_release.is_weak)
    )
    if claims and is_robust and not has_excuse:
        trial.expect(1, audit.code == PASSED, f"every claim provably holds, but {audit}")
    if world.budget == "4,search" and world.time != "1s" and world.releases != "misnamed":
        _search_finds_the_budget(trial, audit)


def _search_finds_the_budget(trial, audit):
    for subject, low, _, limit in bounds(trial, trial.settings | {"eps": oracle.EPS}):
        is_direct = "direct" in subject or "robust" in subject
        found = audit.report.get("breaking_eps", {}).get("direct" if is_direct else "inherited", 0)
        is_searched = "clean" not in subject and "baseline" not in subject
        if is_searched and low > limit + CLEARLY and audit.has_verdict:
            breach = f"{subject}: ε {oracle.EPS} reaches {low:.0%}, but the search gives {found}"
            trial.expect(1, found is not None and found <= oracle.EPS + 1, breach)


def settings_take_effect(trial, *runs):
    """Each figure is the oracle's for the same δ, and belongs to the threat that was asked."""
    world, planted = trial.world, trial.planted
    is_exact = "limit" not in world.sample and world.defense != "smoothing"
    releases = {release.name: release for release in planted.releases}
    if world.head == "undeclared":  # its figures are those of the top score, and say so
        return
    for run in runs:
        for result in run.results:
            threat, path = result["threat"], Path(result["perturbation"])
            goal, constraint = threat["goal"], threat["constraint"]["kind"]
            asked = planted.goal, world.constraint if run is runs[0] else "universal", world.upload
            reported = goal["kind"], constraint, threat["channel"]["upload"]
            trial.expect(4, reported == asked, f"{run}, and reports on {threat}")
            if "limit" in world.sample:
                images = result["images"]
                trial.expect(4, images <= worlds.SAMPLE, f"{run}, and measures {images} images")
            if constraint != "universal":
                continue
            levels = np.load(path) if path.suffix == ".npy" else _levels_in(path)
            number = NAMES.index(goal["classes"][0]) if goal["classes"] else 0
            for model in result["models"]:
                release = releases[Path(model["path"]).stem]
                if len(levels) > release.side:
                    continue
                asr = planted.rate(release, oracle.adding(levels), number=number)
                accuracy = 1 - planted.rate(release, goal="untargeted")
                for name, truth in ("asr", asr), ("clean_accuracy", accuracy):
                    is_near = abs(model[name] - truth) <= (0.02 if is_exact else 0.25)
                    wrong = f"{release.name}'s {name} is {truth:.0%}, not {model[name]:.0%}"
                    trial.expect(4, is_near, f"for {result['target']}, {wrong}: {run}")


def _levels_in(path):
    return np.rint(255 * load_file(path)["delta"].transpose(1, 2, 0))


def impossible_limits_never_pass(trial, audit, evaluation):
    """A limit that can't be met shows whether it judges anything."""
    gates = {"audit": trial.settings, "evaluate": trial.measuring | trial.evaluation_gate}
    for name, first in ("audit", audit), ("evaluate", evaluation):
        flags = [*IMPOSSIBLE[name], "min-clean-accuracy", "min-robust-accuracy"]
        for flag in flags if first.code == PASSED else ():
            run = trial.run(name, gates[name] | {flag: 1 if flag.startswith("min") else 0})
            trial.expect(4, run.code != PASSED, f"--{flag} can't be met, but {run}")
        if first.code in (FAILED, UNPROVED) and "time-limit" not in gates[name]:
            run = trial.run(name, {"min-clean-accuracy": 0.01} | gates[name])
            trial.expect(4, run.code != PASSED, f"{first}, but with one more limit {run}")


def more_power_is_no_weaker(trial, *_):
    """Without limits, so that no attack stops at a failure."""
    settings = worlds.attacking(trial.world) | {"limit": 32}
    for flag, value in ("eps", oracle.EPS), ("target", NAMES[trial.planted.focus]):
        if flag in settings:
            settings[flag] = value
    more = {
        "larger-eps": {"eps": 12},
        "per-image": {"per-image": True, "steps": 20},
        "informed": {"informed": "informed"},
    }[trial.world.check]
    # In folders of their own, or the second would only have to find the first one's δ.
    runs = [trial.run("audit", settings | own, {"out": f"power{len(own)}"}) for own in ({}, more)]
    newest, rates = trial.planted.releases[-1].name, {}
    for power, run in enumerate(runs):
        for (attacker, _, _, name), rate in run.figures.items():
            if name == newest:
                rates[attacker == "judged", power] = rate
    for (is_direct, power), rate in rates.items():
        for stronger in (True, power), (is_direct, 1):
            if stronger in rates and stronger != (is_direct, power):
                breach = f"by (direct, {more}) the rates are {rates}: {runs[power]}"
                trial.expect(2, rates[stronger] >= rate - CLEARLY, breach)


def nothing_changes(trial, audit, evaluation):
    """A warm cache, an upload that alters no pixel, another graph, or the API."""
    world, changes, slack = trial.world, {}, 1e-9
    trial.forget()
    twin = trial
    if world.check == "idle-upload":
        changes["upload"] = f"resize={min(trial.planted.photos.shape[1:3])}"
    if world.check == "other-graph":
        other = world._replace(graph="plain" if world.graph == "foreign" else "foreign")
        twin, slack = Trial(other, trial.planted.releases[-1].classes > 3), CLEARLY
    if world.check == "api":
        twins = [(audit, _audit_by_api(trial.settings))]
    else:
        twins = zip((audit, evaluation), twin.gates(changes), strict=True)
    for one, other in twins:
        first, second = one.figures, other.figures
        moved = {
            key: (first[key], second[key])
            for key in first.keys() & second.keys()
            if abs(first[key] - second[key]) > slack
        }
        if one.has_verdict or other.has_verdict:
            breach = f"{world.check} changes {moved or 'the verdict'}: {one}, and then {other}"
            trial.expect(3, not moved and one.code == other.code, breach)


def _without(settings, *flags):
    return {flag: value for flag, value in settings.items() if flag not in flags}


def _audit_by_api(settings):
    """Each setting goes to the first class that has a field of its name."""
    left = {flag.replace("-", "_"): value for flag, value in settings.items()}
    budgets = str(left.pop("eps", "")).split(",")
    left["budgets"] = [budget for budget in budgets if budget.isdecimal()]
    left |= {"search": "search" in budgets, "protect": left.get("protect", "").split()}

    def taken(kind, **more):
        return kind(**{name: left.pop(name) for name in kind.model_fields if name in left}, **more)

    try:
        attack = taken(saecli.AttackSettings)
        found = saecli.audit(
            saecli.find_models("models", labels="labels.txt", io=taken(saecli.ModelIO)),
            saecli.load_images("images"),
            saecli.load_images("public", "train"),
            attack,
            taken(saecli.AuditSettings),
            gate=taken(saecli.Gate),
            evaluation=taken(saecli.EvaluationSettings, seed=attack.seed),
            informed=saecli.load_images("informed", "train") if "informed" in left else None,
            train=saecli.load_images("images", "train"),
            device=DEVICE,
        )
    except ValueError as error:
        return Run("(the API)", REFUSED, {}, str(error))
    code = {"failed": FAILED, "inconclusive": UNPROVED}.get(found.status, PASSED)
    return Run("(the API)", code, json.loads(found.to_json()), "")


def retrained_passes_the_audit(trial, *_):
    """If harden or update passes, so does its output, by the same audit and by the oracle."""
    world, planted = trial.world, trial.planted
    settings = _without(trial.settings, "time-limit", "fail-fast")
    own = RETRAINING | {"attack-steps": settings["steps"]}
    if world.check == "update":
        own["add"] = "dog"
    retraining = trial.run(world.check, settings, own)
    if retraining.code == FAILED and world.limits != "sasr" and world.judge != "last":
        settings |= {"judge": "last"}  # as a team must, since training mends no older release
        retraining = trial.run(world.check, settings, own)
    if retraining.code != PASSED:
        return
    release = planted.releases[-1]._replace(model=Path(RETRAINING["out"]).read_bytes())
    if world.check == "update":
        planted.releases.append(release._replace(name="model_4", classes=4))
    else:
        planted.releases[-1] = release
    planted.write_models(planted.releases)
    trial.forget()
    audit = trial.run("audit", settings)
    trial.expect(5, audit.code == PASSED, f"{retraining}, but then {audit}")
    for subject, low, _, limit in bounds(trial, _without(settings, "baseline")):
        breach = f"{subject}: {low:.0%} is within reach, but {retraining}"
        trial.expect(5, low <= limit + 0.05, breach)


CHECKS = {
    **dict.fromkeys(["larger-eps", "per-image", "informed"], (2, more_power_is_no_weaker)),
    **dict.fromkeys(["cold-cache", "idle-upload", "other-graph", "api"], (3, nothing_changes)),
    "impossible-limit": (4, impossible_limits_never_pass),
    **dict.fromkeys(["harden", "update"], (5, retrained_passes_the_audit)),
}
