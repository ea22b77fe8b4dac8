"""What shows that releases are in the order in which they were made."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from saecli.evaluation.matching import Outputs
from saecli.evaluation.result import ModelResult
from saecli.models.spec import ModelSpec

_YEAR = re.compile(r"(19|20)\d\d")
_YEAR_LAST = {4: ("%m%d", "%d%m"), 6: ("%m%d%y", "%d%m%y", "%m%Y"), 8: ("%m%d%Y", "%d%m%Y")}


class Placement(NamedTuple):
    path: str
    classes: int
    task: int | None
    follows: bool  # something shows that it is newer than the release before it
    stands_in: str | None


def placements(models: Sequence[ModelSpec], outputs: Sequence[Outputs]) -> list[Placement]:
    placed: list[Placement] = []
    for spec, own in zip(models, outputs, strict=True):
        release = Placement(str(spec.path), len(own.learned), own.task, True, spec.stands_in)
        if placed and spec.is_sorted_by_name and not _is_older(placed[-1], release):
            release = release._replace(follows=names_show_order(placed[-1].path, release.path))
        placed.append(release)
    return placed


def unplaced(releases: Sequence[Placement | ModelResult], number: int) -> list[int]:
    """The releases before that one which nothing shows to be older than it."""
    number %= len(releases)
    found, is_chained = [], True
    for earlier in reversed(range(number)):
        is_chained = is_chained and releases[earlier + 1].follows
        is_shown = is_chained or _is_older(releases[earlier], releases[number])
        has_more = releases[earlier].classes > releases[number].classes
        if not (releases[earlier].stands_in or (is_shown and not has_more)):
            found.append(earlier)
    return found


def _is_older(one: Placement | ModelResult, other: Placement | ModelResult) -> bool:
    is_earlier_task = 0 < (one.task or 0) < (other.task or 0)
    return bool(one.stands_in) or one.classes < other.classes or is_earlier_task


def names_show_order(older: str, newer: str) -> bool:
    """They differ only in their numbers, and the second is the higher however those are read."""
    parts = [re.split(r"(\d+)", name) for name in (older, newer)]
    if parts[0][::2] != parts[1][::2]:
        return False
    changes = [(n, a, b) for n, (a, b) in enumerate(zip(*parts, strict=True)) if a != b]
    if not changes or int(changes[0][1]) >= int(changes[0][2]):
        return False
    place, old, new = changes[0]
    is_version = re.search(r"(?i)(?<![a-z])v(er(sion)?)?[-_ ]?(\d+\.)*$", "".join(parts[0][:place]))
    if _YEAR.fullmatch(old) or (is_version and len(old) <= 2 and old[0] != "0"):
        return True
    if _may_end_in_year(old) and _may_end_in_year(new):
        return False
    years = [n for n, part in enumerate(parts[0]) if _YEAR.fullmatch(part)]
    if years and years[0] < place:  # an ISO date
        return True
    # Without a year, December sorts after the January that follows it.
    is_dated = re.search(r"(?<!\d)[0-3]\d[-_.][0-3]\d(?!\d)", older)
    return all(int(a) < int(b) for _, a, b in changes) and bool(years or not is_dated)


def _may_end_in_year(digits: str) -> bool:
    """Or lack one, as a day and a month do."""
    for pattern in _YEAR_LAST.get(len(digits), ()):
        with suppress(ValueError):
            if 1990 < datetime.strptime(digits, pattern).year < 2100 or len(digits) == 4:
                return True
    return False
