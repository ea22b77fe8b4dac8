"""Which attacks there are. Imports no torch."""

from dataclasses import replace
from typing import Any

from cil_export.common.errors import InputError
from cil_export.common.registry import Registry
from cil_export.common.settings import Frozen, added_later
from saecli.attacks.declaration import RESOURCES, Attack, Recipe

_QUICK = Recipe(16, 0.01, steps=300, pood_images=2000, decays=True)
_QUICK_NETWORK = replace(_QUICK, rate=2e-3, width=0.25)
_TWO_TERMS = ("clip_weight", "surrogate_weight", "augment", "clip_size", "defense")
_NETWORK = ("width", "defense")


class SoftOptions(Frozen):
    exact: bool = False  # gradients, for a network on which the soft ones mislead


class SaePlusOptions(Frozen):
    close_up: bool = added_later(False)  # a tile learns on tiny crops, by soft gradients


def _iterative(title: str, build: str = "by_gradients", steps: int = 100, **traits: Any) -> Attack:
    """It learns nothing from its images. They only try it out, and each takes a whole attack."""
    recipe = Recipe(16, 0, steps, pood_images=64)
    traits = {"options": ("defense",), "quick_on_photos": replace(recipe, pood_images=8), **traits}
    build = f"saecli.attacks.baselines.iterative:{build}"
    return Attack(title, build, recipe, kind="iterative", **traits)


_APGD: dict[str, Any] = {
    "options": ("defense", "loss"),
    "stronger": "more --steps",
    "stops_when_fooled": True,
}
_BUILT_IN = {
    "sae": Attack(
        "SAE",
        "saecli.attacks.sae:sae",
        _QUICK,
        Recipe(256, 0.01, epochs=50),
        clip="optional",
        options=(*_TWO_TERMS, "bce", "filter", "sigma"),
        revision=1,
    ),
    "sae-plus": Attack(
        "SAE+",
        "saecli.attacks.sae_plus:SaePlus",
        Recipe(16, 0.03, steps=600, pood_images=3000, decays=True),
        Recipe(64, 0.03, steps=1500, pood_images=20_000, decays=True),
        clip="optional",
        options=(*_TWO_TERMS, "look_alike_weight", "colour_weight"),
        own_options=SaePlusOptions,
        encoder_stride=4,
        encoder_work=64e9,
        revision=5,
        stronger="more --steps",
        quick_on_photos=Recipe(4, 0.03, steps=1400, pood_images=3000, decays=True),
    ),
    "soft-uap": Attack(
        "Soft UAP",
        "saecli.attacks.soft_uap:SoftUap",
        Recipe(4, 0.03, steps=800, pood_images=3000, decays=True),
        Recipe(32, 0.03, steps=800, pood_images=20_000, decays=True),
        own_options=SoftOptions,
        options=("defense",),
        stronger="more --steps",
        revision=4,
    ),
    "uap": Attack(
        "Plain UAP",
        "saecli.attacks.baselines.uap:Uap",
        Recipe(16, 0.03, steps=100, pood_images=3000, decays=True),
        Recipe(64, 0.03, steps=500, pood_images=20_000, decays=True),
        options=("defense", "loss"),
        stronger="more --steps",
        revision=1,
    ),
    "mifgsm": _iterative("MI-FGSM", steps=10, options=("defense", "loss")),
    "universal-mifgsm": Attack(
        "Universal MI-FGSM",
        "saecli.attacks.baselines.uap:UniversalMifgsm",
        Recipe(16, 2 / 255, steps=300, pood_images=3000),
        options=("defense",),
    ),
    "difgsm": _iterative("DI-FGSM", stronger="--method apgd or more --steps"),
    "apgd": _iterative("APGD", **_APGD),
    "ensemble": _iterative("APGD and Square", "pack", **_APGD),
    "univintruder": Attack(
        "UnivIntruder",
        "saecli.attacks.baselines.univintruder:univintruder",
        _QUICK,
        Recipe(256, 0.005, steps=5000),
        clip="needed",
        options=("augment", "clip_size"),
    ),
    "cleansheet": Attack(
        "CleanSheet",
        "saecli.attacks.baselines.cleansheet:CleanSheet",
        replace(_QUICK, rate=0.05, width=0.25),
        Recipe(128, 0.01, epochs=100),
        kind="blended",
        options=_NETWORK,
    ),
    "aim": Attack(
        "AIM",
        "saecli.attacks.baselines.aim:Aim",
        _QUICK_NETWORK,
        Recipe(16, 2e-4, epochs=10),
        kind="generator",
        options=_NETWORK,
    ),
    "gaker": Attack(
        "GAKer",
        "saecli.attacks.baselines.gaker:Gaker",
        _QUICK_NETWORK,
        Recipe(32, 1e-4, epochs=20),
        kind="generator",
        options=_NETWORK,
        revision=1,
    ),
    "cgnc": Attack(
        "CGNC",
        "saecli.attacks.baselines.cgnc:Cgnc",
        _QUICK_NETWORK,
        Recipe(20, 2e-4, epochs=10),
        kind="generator",
        clip="needed",
        options=_NETWORK,
    ),
}
OPTIONS = frozenset(option for attack in _BUILT_IN.values() for option in attack.options)


def _check(attack: object) -> None:
    if not isinstance(attack, Attack):
        raise InputError(f"{attack!r} is no saecli.Attack")
    if unknown := [name for name in attack.reads if name not in RESOURCES]:
        raise InputError(f"{attack.title} asks for {unknown[0]!r}, not {', '.join(RESOURCES)}")
    if attack.clip == "unused" and {"encoder", "semantics"}.intersection(attack.reads):
        raise InputError(f'{attack.title} reads the encoder, so declare clip="needed"')


ATTACKS: Registry[Attack] = Registry("attack", _BUILT_IN, _check)


def register_attack(name: str, attack: Attack) -> None:
    """Make `attack` available as `method=name` in this process, and in the sweeps it starts."""
    ATTACKS.register(name, attack)
