"""What every gated report leads with: what was asked, the figure, the limit and the verdict."""

from collections.abc import Sequence

from saecli.evaluation.result import Check, worst_first
from saecli.report.blocks import Block, Reason, Table

MOST_ROWS = 10
MOST_REASONS = 3
COLUMNS = "Claim", "Figure", "Limit", "Verdict"


def figure_of(claim: Check) -> str:
    if claim.figure is None:
        return "–"
    if claim.is_change:
        return f"{100 * claim.figure:+.1f} points"
    can_worsen = claim.is_bound and claim.figure != (0 if claim.is_floor else 1)
    mark = "≤" if claim.is_floor else "≥"
    return f"{mark if can_worsen else ''}{claim.figure:.1%}"


def limit_of(claim: Check) -> str:
    if claim.limit is None:
        return "–"
    unit = " points" if claim.is_change else "%"
    return f"{'at least' if claim.is_floor else 'at most'} {100 * claim.limit:g}{unit}"


def rows_of(claims: Sequence[Check]) -> list[tuple[str, ...]]:
    return [(c.subject or c.name, figure_of(c), limit_of(c), c.status) for c in claims]


def worst_of_each(claims: Sequence[Check]) -> list[Check]:
    """For each limit and goal, the release that does worst. Worst first."""
    worst: dict[object, Check] = {}
    for claim in worst_first(claims):
        worst.setdefault((claim.name, claim.threat) if claim.release else claim.subject, claim)
    return list(worst.values())


def tally(claims: Sequence[Check]) -> str:
    total = f"{len(claims):,} claims" if claims[1:] else "1 claim"
    failed, unproved = (
        sum(c.status == status for c in claims) for status in ("failed", "inconclusive")
    )
    if failed:
        return f"Failed: {failed:,} of {total} {'fails' if failed == 1 else 'fail'}"
    if unproved:
        return f"Inconclusive: {unproved:,} of {total} {'is' if unproved == 1 else 'are'} unproved"
    waivers = " and ".join(sorted({flag for claim in claims for flag in claim.rests_on}))
    passed = f"Passed only by {waivers}" if waivers else "Passed"
    return f"{passed}: all {total} hold" if claims[1:] else f"{passed}: the claim holds"


def claim_blocks(claims: Sequence[Check], doubts: Sequence[Check]) -> list[Block]:
    leading = worst_of_each(claims)
    # Each limit gets a row before any gets a second.
    firsts = list({claim.name: claim for claim in reversed(leading)}.values())
    others = [claim for claim in leading if claim not in firsts][: max(0, MOST_ROWS - len(firsts))]
    shown = [claim for claim in leading if claim in firsts or claim in others]
    legend = []
    if len(shown) < len(claims):
        legend.append(f"These are the worst {len(shown)} of the {len(claims):,} claims.")
    if any(figure_of(claim)[0] in "≥≤" for claim in shown):
        legend.append("≥ and ≤ mark a figure that more attacks might make worse.")
    blocks: list[Block] = [Table(COLUMNS, rows_of(shown), " ".join(legend))]
    if len(shown) < len(claims):
        blocks.append(Table(COLUMNS, rows_of(claims), folded_as=f"All {len(claims):,} claims"))
    # A failed limit's row says it all.
    unclear = [
        claim
        for claim in shown
        if claim.status == "inconclusive" or (claim.status == "failed" and claim.is_change)
    ]
    return [*blocks, *map(Reason, doubts), *map(Reason, unclear[:MOST_REASONS])]
