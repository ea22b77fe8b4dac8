"""The figures, for the HTML page and for papers."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator, PercentFormatter

from saecli.common.intervals import Interval
from saecli.evaluation.result import Check, Result
from saecli.perturbations.provenance import History
from saecli.report.text import printable
from saecli.report.wording import release_names

FORMATS = ("pdf", "svg", "png")
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "osD^vP"
GREY = "#6b7280"
STATUS_COLOURS = {"passed": "#15803d", "inconclusive": "#b45309", "failed": "#b91c1c"}
MOST_NAMES = 12


def over_releases(result: Result, limit: float | None = None) -> Figure:
    figure, (attack, clean) = _panels(len(result.models))
    models = result.models
    _series(attack, [m.asr for m in models], [m.asr_interval for m in models], "δ", COLOURS[0], "o")
    for label, rates, style, marker in (
        ("random noise", [m.controls.noise for m in models], "--", "x"),
        ("no perturbation", [m.controls.clean for m in models], ":", "."),
    ):
        _series(attack, rates, None, label, GREY, marker, linestyle=style)
    accuracies = [m.clean_accuracy for m in models]
    _series(clean, accuracies, [m.clean_interval for m in models], "clean", COLOURS[1], "s")
    attacked = [m.attacked_accuracy for m in models]
    _series(clean, attacked, None, "under attack", COLOURS[3], "v")
    _draw_limit(attack, limit)
    recalls = [m.target_recall for m in models]
    if any(recall is not None for recall in recalls):
        _series(clean, recalls, None, "clean target class", COLOURS[2], "^", linestyle="--")
    for axes in (attack, clean):
        name_releases(axes, release_names(result))
    figure.legend(frameon=False, loc="outside lower center", ncols=7, fontsize=9)
    return figure


def over_budgets(points: Sequence[tuple[int, float]], limit: float | None) -> Figure:
    figure = Figure(figsize=(9.5, 2.8), layout="constrained")
    axes = figure.subplots()
    rate_axes(axes, "The highest rate found", "ε, in levels of 255")
    axes.plot(*zip(*points, strict=True), color=COLOURS[0], marker="o")
    _draw_limit(axes, limit)
    axes.set_xticks([eps for eps, _ in points])
    return figure


def goals_by_release(
    rates: Mapping[str, Sequence[float]], names: Sequence[str], limit: float | None
) -> Figure:
    figure = Figure(figsize=(9.5, 3.6), layout="constrained")
    axes = figure.subplots()
    rate_axes(axes, "The highest rate of an attack made on the first release", "")
    for (goal, values), colour, marker in zip(rates.items(), cycle(COLOURS), cycle(MARKERS)):
        _series(axes, values, None, printable(goal), colour, marker)
    _draw_limit(axes, limit)
    name_releases(axes, names)
    for text in figure.legend(frameon=False, loc="outside lower center", ncols=6).get_texts():
        text.set_parse_math(False)
    return figure


def against_limits(bars: Sequence[tuple[str, Check]]) -> Figure:
    """A bar for each figure, with its interval, and a mark at its limit."""
    figure = Figure(figsize=(9.5, 1.0 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for place, (_, check) in enumerate(bars):
        axes.barh(place, check.figure or 0, 0.65, color=STATUS_COLOURS[check.status], alpha=0.55)
        if check.interval:
            axes.plot(check.interval, (place, place), color=GREY)
        if check.limit is not None:
            label = "" if axes.get_legend_handles_labels()[0] else "limit"
            axes.vlines(check.limit, place - 0.5, place + 0.5, "black", lw=2, label=label)
    # The words that end every label are said once, under the chart.
    words, ending = [printable(label).split() for label, _ in bars], list[str]()
    while bars[1:] and all(len(own) > 1 and own[-1] == words[0][-1] for own in words):
        ending.insert(0, words[0][-1])
        words = [own[:-1] for own in words]
    labels = [" ".join(own)[:70] for own in words]
    axes.set_xlabel(" ".join(ending)[:90], parse_math=False)
    axes.set_yticks(range(len(bars)), labels, parse_math=False, fontsize=9)
    axes.set(xlim=(0, 1), ylim=(len(bars) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center")
    return figure


def _draw_limit(axes: Axes, limit: float | None) -> None:
    if limit is not None:
        axes.axhline(limit, color="black", linewidth=1.5, label=f"limit, {100 * limit:g}%")


def name_releases(axes: Axes, names: Sequence[str]) -> None:
    step = math.ceil(len(names) / MOST_NAMES)
    places = range(len(names), 0, -step)  # the newest is always named
    labels = [printable(names[place - 1])[-24:] for place in places]
    is_crowded = sum(map(len, labels)) > 40
    slanted = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    axes.set_xticks(places, labels, minor=False, parse_math=False, fontsize=9, **slanted)
    axes.set_xlabel("")


def comparison(results: dict[str, Result]) -> Figure:
    figure, (attack, clean) = _panels(max(len(result.models) for result in results.values()))
    for result, colour, marker in zip(results.values(), cycle(COLOURS), cycle(MARKERS)):
        models = result.models
        _series(
            attack, [m.asr for m in models], [m.asr_interval for m in models], "", colour, marker
        )
        accuracies = [m.clean_accuracy for m in models]
        _series(clean, accuracies, [m.clean_interval for m in models], "", colour, marker)
    legend = figure.legend(
        [container[0] for container in attack.containers],
        map(printable, results),
        frameon=False,
        loc="outside lower center",
        ncols=min(4, len(results)),
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def defenses(points: dict[str, tuple[float, float, float]]) -> Figure:
    """Each is a clean accuracy, an inherited ASR and a direct one. Low and to the right is best."""
    figure = Figure(figsize=(9.5, 4.2), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True)
    for column, (axes, attacker) in enumerate(zip(panels, ("inherited", "direct"), strict=True), 1):
        for (name, figures), colour, marker in zip(points.items(), cycle(COLOURS), cycle(MARKERS)):
            axes.plot(
                figures[0],
                figures[column],
                marker,
                color=colour,
                markersize=9,
                alpha=0.85,
                label=name,
            )
        axes.set(xlabel="Clean accuracy", ylim=(-0.03, 1.03), xmargin=0.15)
        axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        _style(axes, f"Worst ASR, {attacker} attacker")
    handles, names = panels[0].get_legend_handles_labels()
    figure.legend(handles, names, frameon=False, loc="outside lower center", ncols=len(points))
    return figure


def optimisation(history: History) -> Figure:
    figure = Figure(figsize=(9.5, 2.8), layout="constrained")
    panels = figure.subplots(1, 2)
    for axes, quantity in zip(panels, ("loss", "gradient_norm"), strict=True):
        for (name, curves), colour in zip(history.terms.items(), cycle(COLOURS)):
            axes.plot(
                history.steps,
                getattr(curves, quantity),
                color=colour,
                linewidth=1,
                label=printable(name),
            )
        axes.set(xlabel="Step", yscale="log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(LogFormatter(labelOnlyBase=False))
        _style(axes, quantity.replace("_", " ").capitalize())
    for text in panels[0].legend(frameon=False).get_texts():
        text.set_parse_math(False)
    return figure


def to_bytes(figure: Figure, file_format: str) -> bytes:
    # Publishers refuse the Type 3 fonts that matplotlib embeds by default.
    settings = rc_context({"pdf.fonttype": 42, "svg.hashsalt": "saecli"})
    with settings, warnings.catch_warnings(action="ignore", category=UserWarning):
        figure.savefig(file := io.BytesIO(), format=file_format, dpi=300)
    return file.getvalue()


def _panels(tasks: int) -> tuple[Figure, Sequence[Axes]]:
    figure = Figure(figsize=(9.5, 3.8), layout="constrained")
    panels = figure.subplots(1, 2)
    for axes, title in zip(panels, ("Attack success rate", "Accuracy"), strict=True):
        rate_axes(axes, title, "Release")
        axes.set_xlim(0.5, tasks + 0.5)
    return figure, panels


def rate_axes(axes: Axes, title: str, across: str) -> None:
    axes.set(xlabel=across, ylim=(-0.03, 1.03))
    axes.xaxis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _style(axes, title)


def _style(axes: Axes, title: str) -> None:
    axes.set_title(printable(title), loc="left", fontweight="bold", fontsize=11, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e5e7eb")


def _series(
    axes: Axes,
    rates: Sequence[float | None],
    intervals: Sequence[Interval | None] | None,
    label: str,
    colour: str,
    marker: str,
    **style: Any,
) -> None:
    values, errors = np.array(rates, float), None
    if intervals is not None:
        errors = np.abs(np.array([ends or (np.nan, np.nan) for ends in intervals]).T - values)
    tasks = np.arange(1, len(values) + 1)
    axes.errorbar(
        tasks,
        values,
        errors,
        color=colour,
        marker=marker,
        markersize=4,
        capsize=2,
        label=label,
        **style,
    )
