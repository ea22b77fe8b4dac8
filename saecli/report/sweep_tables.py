"""A sweep as tables: means over targets and seeds, also in LaTeX, and every cell in CSV."""

import csv
import io
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean, stdev

from saecli.perturbations.kinds import PER_IMAGE
from saecli.report.blocks import Table
from saecli.report.text import printable, spreadsheet_text
from saecli.report.wording import PER_IMAGE_NOTE, kind_mark
from saecli.workflows.sweep.plan import Place
from saecli.workflows.sweep.sweep import SweepRow

AVERAGED = ("train_seed", "target", "seed")
SPREAD = "Rates are in %: the mean ± the standard deviation over targets and seeds."
_SPELLED = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "#$%&_{}"},
        **{sign: f"{{{sign}}}" for sign in "[*-`'"},  # or they would join what comes before
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "ε": r"$\varepsilon$",
        "σ": r"$\sigma$",
    }
)


def label(row: SweepRow, axis: str) -> str:
    text = str(getattr(row.cell.place, axis))
    if axis == "attack":
        attack = row.cell.attack
        if attack.traits.clip == "optional" and not attack.uses_clip:
            text += " (no CLIP)"
        return text + kind_mark(attack.traits.kind)
    return {"eps": "ε ", "memory_size": "memory "}.get(axis, "") + text


def varying(rows: Sequence[SweepRow], without: Iterable[str] = ()) -> list[str]:
    """The axes that tell the means apart."""
    axes = [axis for axis in Place._fields if axis not in (*AVERAGED, *without)]
    return [axis for axis in axes if len({label(row, axis) for row in rows}) > 1]


def grouped(rows: Sequence[SweepRow], axes: Sequence[str]) -> dict[tuple[str, ...], list[SweepRow]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(label(row, axis) for axis in axes)].append(row)
    return groups


def mean_and_spread(values: Sequence[float | None]) -> str:
    known = [100 * value for value in values if value is not None]
    if not known:
        return "–"
    return f"{fmean(known):.1f} ± {stdev(known):.1f}" if known[1:] else f"{known[0]:.1f}"


def _sasr(rows: Sequence[SweepRow]) -> str:
    """A mean that lacks some of its cells says so: it isn't comparable with a whole one."""
    values = [row.result.sasr for row in rows if row.result]
    partial = f" ({len(values)} of {len(rows)})" if 0 < len(values) < len(rows) else ""
    return mean_and_spread(values) + partial


def _over_seeds(rows: Sequence[SweepRow]) -> str:
    """The spread of the mean over targets, from one seed to another."""
    seeds = grouped(rows, ["train_seed", "seed"]).values()
    if len(seeds) < 2 or not all(row.result for row in rows):
        return "–"
    means = [fmean(row.result.sasr for row in group if row.result) for group in seeds]
    return f"{100 * stdev(means):.1f}"


def _forgetting(rows: Sequence[SweepRow]) -> str:
    """Over sequences, each counted once. A mean that lacked some wouldn't be comparable."""
    values = list({row.cell.victim.key: row.forgetting for row in rows if row.result}.values())
    return "–" if None in values else mean_and_spread(values)


def summary(rows: Sequence[SweepRow]) -> Table:
    axes, lines = [*varying(rows, ["attack"]), "attack"], []
    knows_forgetting = any(row.forgetting is not None for row in rows)
    for labels, group in grouped(rows, axes).items():
        results = [row.result for row in group if row.result]
        clean = [r.clean_accuracy for r in results if r.clean_accuracy is not None]
        line = dict(zip(map(_heading, axes), labels, strict=True)) | {
            "Cells": f"{len(results)} of {len(group)}",
            "SASR": mean_and_spread([result.sasr for result in results]),
            "± by seed": _over_seeds(group),
            "Without f_1": mean_and_spread([result.sasr_after_first for result in results]),
            "Last ASR": mean_and_spread([result.models[-1].asr for result in results]),
            "Noise": f"{100 * fmean(r.controls.noise for r in results):.1f}" if results else "–",
            "Clean acc.": f"{100 * fmean(clean):.1f}" if clean else "–",
        }
        if knows_forgetting:
            line["Forgetting"] = _forgetting(group)
        lines.append(line)
    legend = f"{SPREAD} “± by seed” is that of the mean over targets. “Noise” is noise's SASR."
    if knows_forgetting:
        legend += (
            " “Forgetting” is the mean fall of an earlier task's accuracy from its best, in points."
        )
    if any(row.result and row.result.per_image for row in rows):
        legend += f" {PER_IMAGE_NOTE}"
    return Table(list(lines[0]), [list(line.values()) for line in lines], legend)


def pivots(rows: Sequence[SweepRow]) -> dict[str, Table]:
    """SASR by CIL method and by target, for those that vary."""
    tables = {}
    for across in ("method", "target"):
        for dataset, part in grouped(rows, ["dataset"]).items():
            columns, axes = grouped(part, [across]), [*varying(part, [across, "attack"]), "attack"]
            if len(columns) < 2:
                continue
            lines = []
            for labels, group in grouped(part, axes).items():
                by_column = grouped(group, [across])
                lines.append([*labels, *(_sasr(by_column[c]) for c in columns), _sasr(group)])
            headings = [*map(_heading, axes), *(name for (name,) in columns), "All"]
            tables[f"SASR by {across}, {dataset[0]}"] = Table(headings, lines)
    return tables


def _heading(axis: str) -> str:
    headings = {"eps": "Budget", "dataset": "Data set", "memory_size": "Memory"}
    return headings.get(axis, axis.capitalize())


def cells_csv(rows: Sequence[SweepRow]) -> str:
    """A line for each cell, failed ones included. Rates are fractions."""
    figures: dict[str, Callable[..., object]] = {
        "sasr": lambda result: result.sasr,
        "sasr_low": lambda result: result.sasr_interval[0],
        "sasr_high": lambda result: result.sasr_interval[1],
        "sasr_after_first": lambda result: result.sasr_after_first,
        "last_asr": lambda result: result.models[-1].asr,
        "survival": lambda result: result.survival,
        "clean_sasr": lambda result: result.controls.clean,
        "noise_sasr": lambda result: result.controls.noise,
        "clean_accuracy": lambda result: result.clean_accuracy,
        "images": lambda result: result.images,
        "clip": lambda result: result.attack.get("clip"),
        "attack_seconds": lambda result: result.attack.get("seconds"),
        "warnings": lambda result: " ".join(result.warnings),
    }
    lines = [
        [
            *row.cell.place,
            row.cell.attack.traits.kind in PER_IMAGE,
            "done" if row.result else "failed",
            *(row.result and figure(row.result) for figure in figures.values()),
            row.failure and row.failure.text,
            row.result and row.cell.result.name,
            row.forgetting,
            json.dumps(row.cell.victim.options) if row.cell.victim.options else None,
        ]
        for row in rows
    ]
    columns = [*Place._fields, "per_image", "status", *figures, "error", "result"]
    return _csv([*columns, "forgetting", "method_options"], lines)


def tasks_csv(rows: Sequence[SweepRow]) -> str:
    """A line for each model of each finished cell."""
    figures = ["task", "classes", "asr", "asr_low", "asr_high", "clean_asr", "noise_asr"]
    lines = [
        [
            *(*row.cell.place, task, model.classes, model.asr, *model.asr_interval),
            *(model.controls.clean, model.controls.noise),
            *(model.clean_accuracy, model.target_recall),
        ]
        for row in rows
        for task, model in enumerate(row.result.models if row.result else (), 1)
    ]
    return _csv([*Place._fields, *figures, "clean_accuracy", "target_recall"], lines)


def _csv(columns: list[str], lines: Iterable[Sequence[object]]) -> str:
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    for line in (columns, *lines):
        writer.writerow(spreadsheet_text(v) if isinstance(v, str) else v for v in line)
    return file.getvalue()


def latex(tables: dict[str, Table], notes: Sequence[str]) -> str:
    """`tables` are by title. The notes become comments at the top."""
    notes = [r"Needs \usepackage{booktabs}.", *notes]
    comments = "".join(f"% {printable(note)}\n" for note in notes)
    return "\n".join([comments, *map(_table, tables, tables.values())])


def _table(title: str, table: Table) -> str:
    heading, *rows = (" & ".join(map(_text, row)) + r" \\" for row in (table.columns, *table.rows))
    lines = [
        r"\begin{table}",
        rf"\caption{{{_text(title)}}}",
        rf"\begin{{tabular}}{{{'l' * len(table.columns)}}}",
        *(r"\toprule", heading, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _text(text: str) -> str:
    return printable(text).translate(_SPELLED)
