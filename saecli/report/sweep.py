"""A sweep's files: two tidy tables, a page, and its tables and figures for a paper."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image

from cil_export.common.files import write_atomically
from cil_export.common.options import spell_options
from saecli.report import charts, html, mean_charts, sweep_tables
from saecli.report.blocks import (
    Banner,
    Block,
    Chart,
    Heading,
    Paragraph,
    Photo,
    Photos,
    Report,
    Table,
)
from saecli.report.mean_charts import Panels
from saecli.report.sweep_tables import grouped, latex, varying
from saecli.workflows.sweep import paper
from saecli.workflows.sweep.grid import Experiment, Grid
from saecli.workflows.sweep.sweep import SweepRow

MAX_PANELS = 36
MAX_SAMPLES = 32

Figures = dict[str, Chart | None]  # by the ending of each one's file


def _report(grid: Grid, rows: Sequence[SweepRow], name: str, figures: Figures) -> Report:
    done = [row for row in rows if row.result]
    count, shared = f"{len(done)} of {len(rows)} cells measured", _shared(done)
    failures = Counter(row.failure.text for row in rows if row.failure)
    text = f"{count}: {shared}." if shared else f"{count}."
    for cause, cells in failures.most_common():
        text += f" {cells} failed. {cause}"
    summary: list[Block] = [Banner(grid.title or name, text, "failed" if failures else None)]
    for note in sorted({row.result.note for row in rows if row.result and row.result.note}):
        summary.append(Paragraph(note, "warning"))
    warnings = [
        (str(r.cell), " ".join(r.result.warnings)) for r in rows if r.result and r.result.warnings
    ]
    if warnings:
        text = f"{len(warnings)} of the cells have warnings, which the page lists."
        summary.append(Paragraph(f"{text} Read them before you trust a low SASR.", "warning"))
    summary.append(sweep_tables.summary(rows))
    if grid.paper:
        summary += [Heading("Beside the paper"), _beside_the_paper(grid.paper, rows)]
        summary.append(Paragraph("Figures are SASR in %, unless they say otherwise."))
        summary.append(Heading("Departures from the paper's setting"))
        summary += map(Paragraph, paper.departures(grid.paper, rows))

    details: list[Block] = []
    for title, table in sweep_tables.pivots(rows).items():
        details += [Heading(title), table]
    for chart in figures.values():
        details += [Heading(chart.description), chart] if chart else []
    legend = f"Bands are one standard deviation. At most {MAX_PANELS} panels are drawn."
    if failures:
        legend += " Failed cells are missing, so the lines may average different targets."
    if done:
        details += [Paragraph(legend, "quiet"), Heading("Samples, clean above and attacked below")]
        details.append(Photos(_samples(done), are_strips=True))
    errors = [(str(row.cell), row.failure.text) for row in rows if row.failure]
    details.append(Table(("Cell", "Warnings"), warnings, folded_as="Each cell's warnings"))
    details.append(Table(("Cell", "Error"), errors, folded_as="Each failed cell"))
    return Report(grid.title or name, summary, details)


def write_sweep(
    grid: Grid, rows: Sequence[SweepRow], folder: Path, name: str
) -> tuple[Report, list[Path]]:
    figures = _charts([row for row in rows if row.result])
    report = _report(grid, rows, name, figures)
    contents: dict[str, str | bytes] = {
        f"{name}.csv": sweep_tables.cells_csv(rows),
        f"{name}-tasks.csv": sweep_tables.tasks_csv(rows),
        f"{name}.html": html.written(report),
        f"{name}.tex": _latex(grid, rows),
    }
    for subject, chart in figures.items():
        if chart:
            contents[f"{name}-{subject}.pdf"] = charts.to_bytes(chart.draw(), "pdf")
        else:  # an earlier call's would pass for this one's
            (folder / f"{name}-{subject}.pdf").unlink(missing_ok=True)
    for file, content in contents.items():
        write_atomically(folder / file, content)
    return report, [folder / file for file in contents]


def _latex(grid: Grid, rows: Sequence[SweepRow]) -> str:
    tables = {"Summary": sweep_tables.summary(rows), **sweep_tables.pivots(rows)}
    notes = [sweep_tables.SPREAD]
    if grid.paper:
        tables["Beside the paper"] = _beside_the_paper(grid.paper, rows)
        notes += paper.departures(grid.paper, rows)
    return latex(tables, notes)


def _beside_the_paper(experiment: Experiment, rows: Sequence[SweepRow]) -> Table:
    return Table(paper.COLUMNS, paper.comparison(experiment, rows))


def _charts(done: Sequence[SweepRow]) -> Figures:
    """Each is drawn once, for the page and for its own file."""
    by_task = cache(partial(mean_charts.over_tasks, _panels(done, varying(done))))
    by_budget = cache(partial(mean_charts.over_budgets, _panels(done, varying(done, ["eps"]))))
    return {
        "tasks": Chart(by_task, "Mean ASR over the updates") if done else None,
        "budgets": Chart(by_budget, "Mean SASR by budget") if "eps" in varying(done) else None,
    }


def _panels(done: Sequence[SweepRow], axes: list[str]) -> Panels:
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


def _shared(done: Sequence[SweepRow]) -> str:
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


def _samples(done: Sequence[SweepRow]) -> list[list[Photo]]:
    """One cell's for each data set, attack and budget."""
    strips = []
    for row, *_ in list(grouped(done, ["dataset", "attack", "eps"]).values())[:MAX_SAMPLES]:
        caption = ", ".join(sweep_tables.label(row, axis) for axis in ("attack", "target", "eps"))
        with suppress(OSError):
            strips.append([Photo(np.asarray(Image.open(row.cell.samples)), caption)])
    return strips
