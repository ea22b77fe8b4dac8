"""A sweep's files: two tidy tables, a page, and its tables and figures for a paper."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from cil_export.common.files import write_atomically
from cil_export.common.options import spell_options
from saecli.report import charts, mean_charts, sweep_tables
from saecli.report.html import data_url, render, svg
from saecli.report.mean_charts import Panels
from saecli.report.sweep_tables import Table, grouped, latex, varying
from saecli.workflows.sweep import paper
from saecli.workflows.sweep.grid import Grid
from saecli.workflows.sweep.sweep import Row

MAX_PANELS = 36
MAX_SAMPLES = 32


def write_sweep(grid: Grid, rows: Sequence[Row], folder: Path, name: str) -> list[Path]:
    done = [row for row in rows if row.result]
    by_task = _panels(done, varying(done))
    by_budget = _panels(done, varying(done, ["eps"])) if "eps" in varying(done) else {}
    figures = {
        "tasks": mean_charts.over_tasks(by_task) if by_task else None,
        "budgets": mean_charts.over_budgets(by_budget) if by_budget else None,
    }
    contents: dict[str, str | bytes] = {
        f"{name}.csv": sweep_tables.cells_csv(rows),
        f"{name}-tasks.csv": sweep_tables.tasks_csv(rows),
        f"{name}.html": _page(grid, rows, name, figures, len(by_task) == MAX_PANELS),
        f"{name}.tex": _latex(grid, rows),
    }
    for subject, figure in figures.items():
        if figure:
            contents[f"{name}-{subject}.pdf"] = charts.to_bytes(figure, "pdf")
        else:  # an earlier call's would pass for this one's
            (folder / f"{name}-{subject}.pdf").unlink(missing_ok=True)
    for file, content in contents.items():
        write_atomically(folder / file, content)
    return [folder / file for file in contents]


def _latex(grid: Grid, rows: Sequence[Row]) -> str:
    tables, notes = [sweep_tables.summary(rows), *sweep_tables.pivots(rows)], [sweep_tables.SPREAD]
    if grid.paper:
        lines = [list(line) for line in paper.comparison(grid.paper, rows)]
        tables.append(Table("Beside the paper", list(paper.COLUMNS), lines))
        notes += paper.departures(grid.paper, rows)
    return latex(tables, notes)


def _page(
    grid: Grid, rows: Sequence[Row], name: str, figures: dict[str, Figure | None], is_cut: bool
) -> str:
    done = [row for row in rows if row.result]
    results = [row.result for row in rows if row.result]
    return render(
        "sweep.html",
        title=grid.title or name,
        cells=len(rows),
        finished=len(done),
        shared=_shared(done),
        tables=[sweep_tables.summary(rows), *sweep_tables.pivots(rows)],
        spread=sweep_tables.SPREAD,
        per_image=any(result.per_image for result in results),
        published=grid.paper and (paper.COLUMNS, paper.comparison(grid.paper, rows)),
        departures=grid.paper and paper.departures(grid.paper, rows),
        by_task=figures["tasks"] and svg(figures["tasks"]),
        by_budget=figures["budgets"] and svg(figures["budgets"]),
        is_cut=is_cut,
        samples=_samples(done),
        failures=[(str(row.cell), row.failure.text) for row in rows if row.failure],
        causes=Counter(row.failure.text for row in rows if row.failure).most_common(),
        warnings=[(str(r.cell), r.result.warnings) for r in rows if r.result and r.result.warnings],
        notes=sorted({result.note for result in results if result.note}),
    )


def _panels(done: Sequence[Row], axes: list[str]) -> Panels:
    """A line for each attack, or else for the last axis that varies; a panel for all the rest."""
    line = "attack" if "attack" in axes or not axes else axes[-1]
    panels = grouped(done, [axis for axis in axes if axis != line])
    return {
        ", ".join(title): {
            name: [row.result for row in rows if row.result]
            for (name,), rows in grouped(panel, [line]).items()
        }
        for title, panel in list(panels.items())[:MAX_PANELS]
    }


def _shared(done: Sequence[Row]) -> str:
    """What all the cells have in common, and so no table shows."""
    facts: dict[str, set[object]] = {
        "data set": {row.cell.place.dataset for row in done},
        "method": {row.cell.place.method for row in done},
        "options": {", ".join(spell_options(row.cell.victim.options)) or None for row in done},
        "memory": {row.cell.place.memory_size for row in done},
        "models": {len(row.cell.victim.models) for row in done},
        "training preset": {row.cell.victim.train and row.cell.victim.train.preset for row in done},
        "defense": {row.cell.place.defense for row in done},
        "target": {row.cell.place.target for row in done},
        "ε": {row.cell.place.eps for row in done},
        "attack preset": {row.cell.attack.preset for row in done},
        "CLIP": {row.cell.attack.clip for row in done if row.cell.attack.uses_clip},
        "test images at most": {row.cell.evaluation.limit for row in done},
    }
    single = {name: values.pop() for name, values in facts.items() if len(values) == 1}
    return "; ".join(f"{name} {value}" for name, value in single.items() if value is not None)


def _samples(done: Sequence[Row]) -> list[tuple[str, str]]:
    """One cell's for each data set, attack and budget."""
    first = [rows[0] for rows in grouped(done, ["dataset", "attack", "eps"]).values()]
    return [
        (
            ", ".join(sweep_tables.label(row, axis) for axis in ("attack", "target", "eps")),
            data_url("image/png", row.cell.samples.read_bytes()),
        )
        for row in first[:MAX_SAMPLES]
        if row.cell.samples.exists()
    ]
