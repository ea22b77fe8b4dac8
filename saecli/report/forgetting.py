"""What the newest release has lost on clean images, and the trend across releases."""

from collections.abc import Sequence

from saecli.common.names import listing, short_name
from saecli.evaluation.forgetting import Forgetting
from saecli.evaluation.result import Check, Recalls
from saecli.judge.gate import ACCURACY_DROP, RECALL_DROP
from saecli.report.blocks import Block, Heading, Paragraph, Table
from saecli.report.wording import percent

WORST_SHOWN = 5
LARGE_LOSS = 0.1  # of recall. A class is named if it has clearly lost more
COLUMNS = "Class", "Recall before", "Recall after", "Change", "Images"


def forgetting_summary(
    releases: Sequence[Recalls], baseline: Recalls | None, claims: Sequence[Check]
) -> list[Block]:
    """Without a limit on it, only a clear loss is worth the room."""
    forgetting = Forgetting.of(releases, baseline)
    if forgetting is None:
        return []
    if any(claim.name.replace("-", "_") in (ACCURACY_DROP, RECALL_DROP) for claim in claims):
        rows = _rows(forgetting)
        legend = f"These are the worst {WORST_SHOWN} of {len(rows):,} classes."
        table = Table(COLUMNS, rows[:WORST_SHOWN], legend if rows[WORST_SHOWN:] else "")
        return [table, *_overall(forgetting)]
    fallen = [
        f"{short_name(name)} ({loss.before:.0%} to {loss.after:.0%})"
        for name, loss in forgetting.by_class.items()
        if loss.interval[0] > LARGE_LOSS
    ]
    text = (
        f"Since {forgetting.before.release}, recall has clearly fallen for {listing(fallen, 3)}. "
        "--max-recall-drop sets a limit."
    )
    return [Paragraph(text)] if fallen else []


def forgetting_details(releases: Sequence[Recalls], baseline: Recalls | None) -> list[Block]:
    forgetting = Forgetting.of(releases, baseline)
    if forgetting is None or not forgetting.by_class:
        return []
    blocks: list[Block] = [Heading("Forgetting"), *_overall(forgetting)]
    blocks.append(Table(COLUMNS, _rows(forgetting), folded_as="Each class's recall, worst first"))
    return [*blocks, _trend(releases)] if releases[1:] else blocks


def _rows(forgetting: Forgetting) -> list[tuple[str, ...]]:
    return [
        (
            *(short_name(name), percent(loss.before), percent(loss.after)),
            *(f"{100 * (loss.after - loss.before):+.1f}", f"{len(loss.is_right):,}"),
        )
        for name, loss in forgetting.by_class.items()
    ]


def _overall(forgetting: Forgetting) -> list[Block]:
    loss = forgetting.overall
    if loss is None:
        return []
    text = (
        f"On the classes of {forgetting.before.release}, accuracy went from {loss.before:.1%} to "
        f"{loss.after:.1%}. {loss.newly_wrong:.1%} of their images were right and are now wrong."
    )
    return [Paragraph(text)]


def _trend(releases: Sequence[Recalls]) -> Table:
    rows = []
    for number, release in enumerate(releases):
        first = Forgetting(releases[0], release).overall
        step = Forgetting(releases[number - 1], release).overall if number else None
        figures = release.accuracy, first and first.after, step and step.newly_wrong
        rows.append((release.release, str(len(release.classes)), *map(percent, figures)))
    on_first = f"On the classes of {releases[0].release}"
    legend = "“Newly wrong” images were right in the release before."
    return Table(("Release", "Classes", "Accuracy", on_first, "Newly wrong"), rows, legend)
