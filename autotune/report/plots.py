"""The report's plots. Each shows a bounded number of entries, however many there are."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from math import log2

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from autotune.ops.matmul.regions import Region, classify
from autotune.ops.problem import LARGEST_SIZE, cdiv
from autotune.report import drawing
from autotune.report.drawing import ACCENT, INK, MUTED, REGION_COLOURS
from autotune.report.summary import Series, best_of, series_of
from autotune.results import STOCK, Entry

_MOST_ROWS, _MOST_INTERVALS, _MOST_PANELS, _PANELS_ACROSS = 32, 24, 10, 5
_WIDTH, _ROW = 11.6, 0.235
_HEAT = LinearSegmentedColormap.from_list("heat", ["#e3f4f0", "#6cc5b3", ACCENT, "#08404a"])
_STOCK_GREY = "#f0f2f5"
# An imported figure may be any finite number, and an axis needs room beyond its data.
_LEAST, _GREATEST = 1e-3, 1e12


@dataclass(frozen=True, slots=True)
class Plot:
    """`shown` of the `total` weight shapes that could have been."""

    svg: Markup
    shown: int
    total: int


@lru_cache(16)
def draw_all(winners: tuple[Entry, ...]) -> dict[str, Plot]:
    """One device's plots, by name. Those over M need a weight shape with two values of it."""
    everything = series_of(winners)
    swept = [series for series in everything if len(series) > 1]
    plots = {}
    for name, draw, found, chosen in (
        ("grid", _grid, swept, _longest(swept, _MOST_ROWS)),
        ("times", _times, swept, _longest(swept, _MOST_PANELS)),
        ("intervals", _intervals, everything, _fastest(everything, _MOST_INTERVALS)),
        ("regions", _regions, everything, everything),
    ):
        if chosen:
            plots[name] = Plot(drawing.svg(partial(draw, chosen)), len(chosen), len(found))
    return plots


def _longest(found: Sequence[Series], most: int) -> list[Series]:
    """Those with the most values of M, in their own order."""
    ranked = sorted(range(len(found)), key=lambda i: (-len(found[i]), -best_of(found[i]).speedup))
    return [found[index] for index in sorted(ranked[:most])]


def _fastest(found: Sequence[Series], most: int) -> list[Series]:
    return sorted(found, key=lambda series: -best_of(series).speedup)[:most]


def _bounded(values: Sequence[float]) -> np.ndarray:
    return np.clip(values, _LEAST, _GREATEST)


def _label(winner: Entry) -> str:
    return f"{drawing.kind_label(winner.problem)}   {drawing.weights_label(winner.problem)}"


def _grid(rows: Sequence[Series]) -> Figure:
    """Speed-up, with a row for each weight shape and a column for each range of M."""
    labels = {w.problem.size_range: drawing.m_label(w.problem) for row in rows for w in row}
    columns = {span: index for index, span in enumerate(sorted(labels))}
    top = max(1.5, *_bounded([best_of(row).speedup for row in rows]))
    figure = Figure((_WIDTH, 0.55 + 1.08 * _ROW * len(rows)), layout="constrained")
    axes, colours = figure.subplots(), np.zeros((len(rows), len(columns), 4))
    for y, row in enumerate(rows):
        for winner in row:
            x, tuned = columns[winner.problem.size_range], winner.config != STOCK
            heat = log2(max(1, winner.speedup)) / log2(top)
            colours[y, x] = _HEAT(heat) if tuned else to_rgba(_STOCK_GREY)
            ink = ("white" if heat > 0.5 else INK) if tuned else MUTED
            text = f"{winner.speedup:#.3g}" if tuned else "stock"
            axes.text(
                x + 0.5,
                y + 0.53,
                text,
                color=ink,
                size=7.5,
                ha="center",
                va="center",
                in_layout=False,
            )
    axes.pcolormesh(colours, edgecolors="white", linewidth=1.2)
    ticks = [labels[span] if span[0] == span[1] else f"\u2264{span[1]}" for span in columns]
    axes.set_xticks(np.arange(len(columns)) + 0.5, ticks)
    axes.set_yticks(np.arange(len(rows)) + 0.5, [_label(row[0]) for row in rows], color=INK)
    # A few columns keep a cell's width, and do not stretch across the page.
    axes.set(xlim=(0, max(len(columns), 8)), ylim=(len(rows), 0))
    axes.set_xlabel("M", x=len(columns) / max(len(columns), 8) / 2)
    axes.spines[:].set_visible(False)
    return figure


def _intervals(rows: Sequence[Series]) -> Figure:
    best = [best_of(row) for row in rows]
    figure = Figure((0.56 * _WIDTH, _side_height(len(rows))), layout="constrained")
    axes = figure.subplots()
    for y, winner in enumerate(best):
        low, middle, high = _bounded([winner.low, winner.speedup, winner.high])
        colour = REGION_COLOURS[_region(winner)] if winner.config != STOCK else MUTED
        axes.barh(y, middle - 1, 0.62, 1, color=colour, alpha=0.22, linewidth=0)
        axes.plot([low, high], [y, y], color=colour, marker="|", markersize=6, linewidth=1.2)
        axes.plot(middle, y, "o", color=colour, markersize=3.5)
        text = f"{winner.speedup:#.3g}\u00d7 at M={winner.problem.m}"
        end = max(middle, high), y
        axes.annotate(text, end, (5, 0), textcoords="offset points", size=7.5, va="center")
    reach = max(1.2, *_bounded([max(w.speedup, w.high) for w in best])) - 1
    axes.set_yticks(range(len(best)), [_label(winner) for winner in best], color=INK)
    axes.set(xlim=(1 - 0.03 * reach, 1 + 1.3 * reach), ylim=(max(len(best), 6) - 0.4, -0.6))
    axes.axvline(1, color=MUTED, linewidth=0.8)
    axes.set_xlabel("speed-up over stock MLX")
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:g}\u00d7")
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    return figure


def _side_height(rows: int) -> float:
    """The intervals and the map stand side by side."""
    return max(3.0, 0.55 + 0.8 * _ROW * min(rows, _MOST_INTERVALS))


def _times(panels: Sequence[Series]) -> Figure:
    across = min(_PANELS_ACROSS, max(3, len(panels)))
    down = cdiv(len(panels), across)
    figure = Figure((_WIDTH, 0.3 + 1.9 * down), layout="constrained")
    for index, series in enumerate(panels):
        axes = figure.add_subplot(down, across, index + 1)
        _draw_times(axes, series)
        axes.set_ylabel("" if index % across else "\u00b5s a product")
        axes.set_xlabel("M" if index + across >= len(panels) else "")
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries, loc="outside upper right", ncols=3)
    return figure


def _draw_times(axes: Axes, series: Series) -> None:
    ms = np.log2([winner.problem.m for winner in series])
    stock, tuned = _bounded([w.stock_us for w in series]), _bounded([w.tuned_us for w in series])
    axes.fill_between(ms, tuned, stock, color=ACCENT, alpha=0.12, linewidth=0)
    axes.plot(ms, stock, ".-", color=MUTED, linewidth=1.2, markersize=3.5, label="stock")
    axes.plot(ms, tuned, ".-", color=ACCENT, linewidth=1.6, markersize=4, label="tuned")
    floors = _bounded([winner.floor_us or np.nan for winner in series])
    if not np.isnan(floors).all():
        axes.plot(ms, floors, "--", color="#d55e00", linewidth=1, label="floor")
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    steps = (1.0,) if high > 100 * low else (1.0, 2.0, 5.0) if high > 4 * low else None
    axes.yaxis.set_major_locator(LogLocator(subs=steps, numticks=6) if steps else MaxNLocator(4))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    if ms[-1] - ms[0] < 3:
        axes.set_xticks(
            ms[:: cdiv(len(ms), 6)], [str(w.problem.m) for w in series[:: cdiv(len(ms), 6)]]
        )
    else:
        drawing.octaves(axes.xaxis, ms[0], ms[-1], 5)
    problem = series[0].problem
    axes.set_title(f"{drawing.weights_label(problem)}\n{drawing.kind_label(problem)}", loc="left")
    axes.grid()


def _region(winner: Entry) -> Region:
    return classify(winner.problem.m, winner.problem.n, winner.problem.k)


def _regions(everything: Sequence[Series]) -> Figure:
    """The regions over M and N at the commonest K, a cell for each octave, under the entries."""
    winners = [winner for series in everything for winner in series]
    k = Counter(winner.problem.k for winner in winners).most_common(1)[0][0]
    last_m = max(11, *((w.problem.m - 1).bit_length() + 1 for w in winners))
    last_n = max(15, *((w.problem.n - 1).bit_length() + 1 for w in winners))
    ms, ns = ([min(2**p, LARGEST_SIZE) for p in range(last + 1)] for last in (last_m, last_n))
    cells = [[to_rgba(REGION_COLOURS[classify(m, n, k)], 0.17) for m in ms] for n in ns]
    figure = Figure((0.44 * _WIDTH, _side_height(len(everything))), layout="constrained")
    axes, extent = figure.subplots(), (-0.5, last_m + 0.5, -0.5, last_n + 0.5)
    axes.imshow(cells, aspect="auto", interpolation="none", origin="lower", extent=extent)
    # Dots closer than this would hide one another, so thousands of entries need few.
    dots: dict[tuple[float, float], Entry] = {}
    for winner in sorted(winners, key=lambda w: w.config != STOCK):
        dots[log2(winner.problem.compiled.m), round(4 * log2(winner.problem.n)) / 4] = winner
    edges = [REGION_COLOURS[_region(winner)] for winner in dots.values()]
    faces = ["white" if w.config == STOCK else c for w, c in zip(dots.values(), edges, strict=True)]
    xs, ys = zip(*dots, strict=True)
    axes.scatter(xs, ys, s=17, c=faces, edgecolors=edges, linewidths=0.9)
    drawing.octaves(axes.xaxis, 0, last_m)
    drawing.octaves(axes.yaxis, 0, last_n, 8)
    axes.set(xlabel=f"M   (regions at K = {k:,})", ylabel="N")
    keys = [Line2D([], [], color=c, marker="s", linestyle="") for c in REGION_COLOURS.values()]
    figure.legend(keys, list(REGION_COLOURS), loc="outside upper right", ncols=4, handletextpad=0)
    return figure
