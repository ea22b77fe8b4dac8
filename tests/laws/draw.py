"""Every option that bears on a verdict, and worlds that between them have every pair of values."""

import math
import random
from collections import namedtuple
from itertools import combinations, islice

# The first value of each is the plainest.
OPTIONS = {
    "goal": ["target", "every-class", "evasion", "untargeted"],
    "constraint": ["universal", "patch", "per-image"],
    "knowledge": ["inherited", "direct", "leaked", "informed"],
    "defense": ["none", "jpeg", "bit-depth", "median", "smoothing", "declared", "dropped", "added"],
    "upload": ["none", "jpeg=95", "resize=16", "resize=24,jpeg=75"],
    "head": [
        *("logits", "softmax", "sigmoid", "unlearned", "one-output", "two-outputs"),
        *("multi-label", "joined", "undeclared"),
    ],
    "threshold": ["none", "0.05", "0.7"],
    "graph": ["plain", "foreign"],
    "geometry": ["own", "larger", "wide", "squashed", "cropped", "growing"],
    "weakness": ["texture", "none", "dormant", "rounded", "hidden", "lost-recall"],
    "place": ["newest", "middle", "newer-class"],
    "releases": ["three", "one", "misnamed"],
    "limits": ["rate", "both-attackers", "sasr", "accuracy", "rate+accuracy", "none"],
    "judge": ["updates", "last"],
    "budget": ["8", "4,8", "4,search"],
    "baseline": ["none", "plain", "with-limits", "cut-short"],
    "time": ["none", "1s", "1h", "fail-fast"],
    "sample": ["all", "limit", "seen", "limit+seen"],
    "given": ["flags", "file"],
    "cache": ["cold", "same", "other-upload", "other-defense", "other-weights"],
    "seed": ["0", "1"],
    # Laws 1 and 4 are tested on every world. This is what else is.
    "check": [
        *("impossible-limit", "larger-eps", "per-image", "informed"),
        *("cold-cache", "idle-upload", "other-graph", "api", "harden", "update"),
    ],
}
World = namedtuple("World", OPTIONS, defaults=[values[0] for values in OPTIONS.values()])

BINARY = "one-output", "two-outputs"
MULTI_LABEL = "multi-label", "joined", "undeclared"
HEADS_WITH_A_BAR = "multi-label-ensemble", "multi-label-elu", "threshold"  # in the exact worlds
HISTORIES = "baseline", "changed-test-set", "known-weakness", "capped"

# Values of two options that describe no world together.
CLASHES = [
    ("constraint", ["patch"], "budget", ["4,8", "4,search"]),
    ("constraint", ["patch"], "check", ["larger-eps", "per-image"]),
    ("constraint", ["per-image"], "check", ["per-image", "informed"]),
    ("knowledge", ["informed"], "check", ["informed"]),
    ("place", ["newer-class"], "knowledge", ["inherited", "leaked", "informed"]),
    ("head", BINARY, "place", ["newer-class"]),
    ("head", [*BINARY, "unlearned", "joined"], "check", ["update"]),  # update refuses these heads
    ("place", ["newer-class"], "check", ["update"]),  # no class is left to add
    ("head", ["undeclared"], "threshold", ["0.05", "0.7"]),
    ("geometry", ["growing"], "graph", ["foreign"]),
    ("geometry", ["growing"], "check", ["other-graph"]),
    ("releases", ["one"], "place", ["middle", "newer-class"]),
    ("releases", ["one"], "knowledge", ["leaked"]),
    ("releases", ["one"], "defense", ["dropped", "added"]),
    ("releases", ["one"], "geometry", ["growing"]),
    ("releases", ["one"], "baseline", OPTIONS["baseline"][1:]),
    ("limits", ["sasr"], "goal", ["evasion", "untargeted"]),
    ("limits", ["sasr"], "knowledge", ["direct"]),
    ("limits", ["sasr"], "place", ["newer-class"]),
    ("limits", ["sasr"], "judge", ["last"]),
    ("limits", ["none"], "baseline", ["none"]),
    ("limits", ["none"], "releases", ["one"]),
    ("limits", ["none", "accuracy"], "budget", ["4,search"]),
    ("upload", OPTIONS["upload"][1:], "check", ["idle-upload"]),
    ("baseline", OPTIONS["baseline"][1:], "check", ["idle-upload"]),  # it is for one upload path
    ("limits", ["none"], "check", ["idle-upload"]),
    ("cache", ["cold"], "check", ["cold-cache"]),
    ("time", ["1s"], "check", ["cold-cache", "idle-upload", "other-graph", "api"]),
    ("rival", ["catch-all"], "goal", ["untargeted", "evasion"]),  # in the exact worlds
    ("history", ["capped"], "goal", ["evasion"]),  # the protected class is first, and wins a tie
    ("squashing", HEADS_WITH_A_BAR, "history", HISTORIES),
]
_CLASHING = {
    frozenset([(one, first), (other, second)])
    for one, firsts, other, seconds in CLASHES
    for first in firsts
    for second in seconds
}
# These settle the verdict by themselves, so such a world tests only the pairs that they are in.
MASKING = {("releases", "misnamed"), ("time", "1s"), ("limits", "accuracy"), ("names", "misspelt")}
# Each of these multiplies the work, so a world has two of them at most.
COSTLY = {
    *((name, value) for name in ("budget", "baseline") for value in OPTIONS[name][1:]),
    *(("check", value) for value in ("larger-eps", "per-image", "informed", "harden", "update")),
    *(("upload", "jpeg=95"), ("upload", "resize=24,jpeg=75"), ("defense", "jpeg")),
    *(("goal", "every-class"), ("weakness", "none"), ("place", "middle")),
    ("defense", "smoothing"),
}
CHEAP = {name: [v for v in OPTIONS[name] if (name, v) not in COSTLY] for name in OPTIONS}
CHEAP["limits"].remove("none")  # it needs a baseline


def pairs_in(chosen):
    return set(map(frozenset, combinations(chosen, 2)))


def tested_by(chosen):
    masking = MASKING.intersection(chosen)
    return {pair for pair in pairs_in(chosen) if masking <= pair}


def all_pairs(options=OPTIONS):
    values = [(name, value) for name in options for value in options[name]]
    return {pair for pair in pairs_in(values) if len(dict(pair)) == 2} - _CLASHING


def covering(seed=0, options=OPTIONS, kind=World, pairs=None, most=math.inf):
    """Greedy: each world is the one of a few tries that has the most of the pairs not yet seen.

    Once it has `most` values that aren't the plainest, the others are.
    """
    rng, worlds = random.Random(seed), []
    unseen = set(all_pairs(options) if pairs is None else pairs)
    while unseen:
        start = rng.choice(sorted(map(sorted, unseen)))
        tries = filter(None, (_completed(start, unseen, options, rng, most) for _ in range(200)))
        best = max(islice(tries, 8), key=lambda chosen: len(tested_by(chosen) & unseen))
        unseen -= tested_by(best)
        worlds.append(kind(**dict(best)))
    return worlds


def _completed(start, unseen, options, rng, most):
    chosen = list(start)
    for name in rng.sample(list(options), len(options)):
        if name in dict(start):
            continue
        gains, masking = {}, MASKING.intersection(start)
        for value in options[name]:  # of equals, the plainest wins
            pairs = {frozenset([(name, value), other]) for other in chosen}
            is_too_costly = len(COSTLY.intersection([*chosen, (name, value)])) > 2
            if not (pairs & _CLASHING or (name, value) in MASKING or is_too_costly):
                gains[value] = sum(masking <= pair for pair in pairs & unseen)
        if not gains:
            return None
        is_full = sum(value != options[own][0] for own, value in chosen) >= most
        chosen.append((name, next(iter(gains)) if is_full else max(gains, key=gains.get)))
    return chosen


def spelled(world):
    """As `python -m tests.laws` takes it."""
    plain = type(world)()._asdict()
    changed = {name: value for name, value in world._asdict().items() if value != plain[name]}
    return " ".join(f"{name}={value}" for name, value in changed.items())


def parsed(text, kind=World):
    return kind(**dict(word.split("=", 1) for word in text.split()))
