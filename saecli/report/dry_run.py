"""What a sweep would take, and what stands in its way, on one screen."""

from collections.abc import Sequence

from cil_export.common.events import about
from saecli.report.blocks import Block, Paragraph, Report, Table
from saecli.workflows.sweep.cost import Cost, Estimate
from saecli.workflows.sweep.sweep import SweepRow

MOST_OBSTACLES = 4


def dry_run_report(rows: Sequence[SweepRow], estimate: Estimate) -> Report:
    done, blocked = sum(bool(row.result) for row in rows), estimate.obstacles.total()
    text = f"Of {len(rows):,} cells, {done:,} are done and {blocked:,} blocked."
    blocks: list[Block] = [Paragraph(text)]
    if estimate.costs:
        stage = {"Training": 0, "Evaluation": 2}
        costs = sorted(estimate.costs.items(), key=lambda item: stage.get(item[0], 1))
        total = Cost(
            jobs=sum(cost.jobs for _, cost in costs),
            seconds=sum(cost.seconds for _, cost in costs),
            disk=sum(cost.disk for _, cost in costs),
        )
        lines = [
            (name, f"{cost.jobs:,}", about(cost.seconds), f"{cost.disk / 1e6:,.1f} MB")
            for name, cost in (*costs, ("In all", total))
        ]
        columns = "The rest", "Jobs", f"Time on {estimate.device}", "Disk"
        legend = "From a few timed steps. An attack that filters its images may take less."
        blocks.append(Table(columns, lines, legend))
    for obstacle, cells in estimate.obstacles.most_common(MOST_OBSTACLES):
        blocks.append(Paragraph(f"Blocks {cells:,} of the cells: {obstacle}", "warning"))
    if len(estimate.obstacles) > MOST_OBSTACLES:
        more = len(estimate.obstacles) - MOST_OBSTACLES
        blocks.append(Paragraph(f"There are {more:,} smaller obstacles too.", "warning"))
    return Report("sweep", blocks, [])
