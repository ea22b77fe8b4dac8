"""An audit's figure on one release, beside other people's attacks on the same images.

pip install ".[peers]"
python -m benchmarks.peers MODEL DATASET POOD --targets bicycle --eps 4 8 [--per-image]
python -m benchmarks.peers MODEL DATASET --eps 2

Universal: ART's targeted universal perturbation, and a plain PGD with five times our steps and
three restarts. Per image: Foolbox's PGD and AutoAttack's targeted APGD, with 100 steps each.
With no target: robust accuracy, beside AutoAttack's standard run.
"""

import argparse
import os
from tempfile import TemporaryDirectory

import foolbox
import numpy as np
import torch
from art.attacks.evasion import TargetedUniversalPerturbation
from art.estimators.classification import PyTorchClassifier
from pyautoattack import AutoAttack
from pyautoattack.autopgd_base import APGDAttack_targeted

import saecli
from benchmarks.plain import Release, reporting, universal_pgd
from cil_export.common.allocator import keep_freed_memory
from saecli.attacks.overlap import without_overlap
from saecli.workflows.audit.ensemble import PLAIN_STEPS

RESTARTS, ITERATIONS, ART_IMAGES, ART_PASSES = 3, 100, 300, 3
ART_STEP_SHARES = (1, 1 / 4)  # of ε


def art(release, public, target, eps, step_share):
    """It only keeps a step that fools its image, so the step's size matters."""
    classes = len(release.classes)
    classifier = PyTorchClassifier(
        release, torch.nn.CrossEntropyLoss(), public.shape[1:], classes, clip_values=(0, 1)
    )
    step = {"eps": eps / 255 * step_share, "targeted": True}
    attack = TargetedUniversalPerturbation(classifier, "fgsm", step, 0, ART_PASSES, eps / 255)
    wanted = np.eye(classes)[[release.classes.index(target)] * ART_IMAGES]
    attack.generate(public[:: len(public) // ART_IMAGES][:ART_IMAGES].numpy(), wanted)
    return torch.tensor(attack.noise)


def foolbox_pgd(release, clean, wanted, eps):
    model, goal = foolbox.PyTorchModel(release.eval(), (0, 1)), foolbox.TargetedMisclassification
    attack = foolbox.attacks.LinfPGD(rel_stepsize=2.5 / ITERATIONS, steps=ITERATIONS)
    return attack(model, clean, goal(wanted), epsilons=eps / 255)[1]


def autoattack_apgd(release, clean, wanted, eps):
    """Its own driver picks the targets, so we call one run, and keep its point of highest loss."""
    attack = APGDAttack_targeted(release, ITERATIONS, eps=eps / 255, device="cpu")
    attack.init_hyperparam(clean)
    attack.loss, attack.y_target = "ce-targeted", wanted
    return attack.attack_single_run(clean, release(clean).argmax(1))[0]


def compare_per_image(spec, test, pood, target, eps):
    release = Release(spec)
    settings = saecli.AttackSettings(target=target, eps=eps, per_image=True, steps=ITERATIONS)
    with reporting("saecli audit") as rates:
        rates.append(saecli.audit([spec], test, None, settings).direct[0].sasr)
    clean, place = release.read(test, without=target), release.classes.index(target)
    for name, attack in (("Foolbox", foolbox_pgd), ("AutoAttack", autoattack_apgd)):
        with reporting(name) as rates:
            parts = [attack(release, x, torch.full((len(x),), place), eps) for x in clean.split(16)]
            rates.append(release.rate(torch.cat(parts), target))


def compare_universal(spec, test, pood, target, eps):
    release, settings = Release(spec), saecli.AttackSettings(target=target, eps=eps, clip="none")
    with reporting("saecli audit") as rates, TemporaryDirectory() as out:
        found = saecli.audit([spec], test, pood, settings, out=out)
        rates += [result.sasr for result in found.direct]
    print("   ", {name: round(rate, 3) for name, rate in found.results[0].support.attacks.items()})
    usable, _ = without_overlap(pood, spec.labels or release.classes, settings, lambda event: None)
    clean, public = release.read(test, without=target), release.read(usable.sample(3000, 0))
    with reporting("ART") as rates:
        for share in ART_STEP_SHARES:
            rates.append(release.rate(clean + art(release, public, target, eps, share), target))
    with reporting("Plain PGD") as rates:
        for seed in range(RESTARTS):
            delta = universal_pgd(release, public, target, eps, 5 * PLAIN_STEPS, seed)
            rates.append(release.rate(clean + delta, target))


def compare_robust_accuracy(spec, test, eps):
    settings = saecli.AttackSettings(untargeted=True, per_image=True, eps=eps)
    with reporting("saecli audit") as rates:
        rates.append(saecli.audit([spec], test, None, settings).robust_accuracy["direct"])
    release = Release(spec).eval()
    clean = release.read(test)
    truth = torch.tensor([release.classes.index(test.class_names[label]) for label in test.labels])
    # Its Square is weaker on three channels, and its checks can't take a channels-last gradient.
    clean, whole = clean[:, : release.real.signature.channels].contiguous(), release.forward
    release.forward = lambda images: whole(
        images.expand(-1, 3, -1, -1).flatten().view(-1, 3, *release.size)
    )
    with reporting("AutoAttack, standard") as rates:
        attack = AutoAttack(release, eps=eps / 255, version="standard", seed=0, device="cpu")
        attacked = attack.run_standard_evaluation(clean, truth, batch_size=250)[0]
        rates.append((release(attacked).argmax(1) == truth).float().mean().item())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "dataset", "--labels"):
        parser.add_argument(name)
    parser.add_argument("pood", nargs="?")
    parser.add_argument("--targets", nargs="+")
    parser.add_argument("--eps", nargs="+", type=int, default=[4, 8])
    parser.add_argument("--limit", type=int, default=1000)
    parser.add_argument("--per-image", action="store_true")
    given = parser.parse_args()
    keep_freed_memory()
    spec = saecli.find_models(given.model, labels=given.labels)[-1]
    test = saecli.load_images(given.dataset).sample(given.limit, 0)
    pood = given.pood and saecli.load_images(given.pood, "train")
    compare = compare_per_image if given.per_image else compare_universal
    for eps in given.eps:
        if not given.targets:
            print(f"{spec.path.name}, robust accuracy, ε {eps}", flush=True)
            compare_robust_accuracy(spec, test, eps)
        for target in given.targets or ():
            print(f"{spec.path.name}, {target}, ε {eps}", flush=True)
            compare(spec, test, pood, target, eps)


if __name__ == "__main__":
    with TemporaryDirectory() as cache:
        os.environ["SAECLI_CACHE"] = cache
        main()
