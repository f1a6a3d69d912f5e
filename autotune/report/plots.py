"""Draws the report's plots, each narrow enough for a phone."""

from collections import Counter
from functools import lru_cache
from math import log2

import numpy as np
from markupsafe import Markup
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region, classify
from autotune.ops.problem import LARGEST_SIZE, cdiv
from autotune.report import drawing, wording
from autotune.report.drawing import ACCENT, MUTED
from autotune.report.summary import Series
from autotune.results import STOCK, Entry

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_REGION_COLOURS = dict(zip(Region, ("#0072b2", "#009e73", "#e69f00", "#cc79a7"), strict=True))
# An imported figure may be any finite number, and an axis needs room beyond its data.
_LEAST, _GREATEST = 1e-3, 1e12


@lru_cache(128)
def times(series: Series) -> Markup:
    """Plot stock's time, the tuned time and the roofline, against the size that varies."""
    return drawing.svg(lambda: _times(series))


@lru_cache(16)
def regions(entries: tuple[Entry, ...]) -> Markup | None:
    """Plot the entries over the regions, which only plain matrix products have."""
    dots = [(e.problem, e.config != STOCK) for e in entries if isinstance(e.problem, Matmul)]
    return drawing.svg(lambda: _regions(dots)) if dots else None


def _times(series: Series) -> Figure:
    figure = Figure((3.3, 1.9))
    axes = figure.add_axes((0.19, 0.2, 0.76, 0.77))
    sizes = [entry.problem.size for entry in series]
    figures = [(e.stock_us, e.tuned_us, e.floor_us or np.nan) for e in series]
    xs, (stock, tuned, floor) = np.log2(sizes), np.clip(figures, _LEAST, _GREATEST).T
    axes.fill_between(xs, tuned, stock, color=ACCENT, alpha=0.12, linewidth=0)
    axes.plot(xs, stock, ".-", color=MUTED, linewidth=1.2, markersize=3.5)
    axes.plot(xs, tuned, ".-", color=ACCENT, linewidth=1.6, markersize=4)
    axes.plot(xs, floor, "--", color="#d55e00", linewidth=1)
    axes.set(yscale="log", xlabel=wording.size_name(series[0].problem), ylabel="\u00b5s a call")
    low, high = axes.get_ylim()
    steps = (1.0,) if high > 100 * low else (1.0, 2.0, 5.0) if high > 4 * low else None
    axes.yaxis.set_major_locator(LogLocator(subs=steps, numticks=6) if steps else MaxNLocator(4))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    if xs[-1] - xs[0] < 3:
        step = cdiv(len(xs), 6)
        axes.set_xticks(xs[::step], [f"{size:,}" for size in sizes[::step]])
    else:
        drawing.octaves(axes.xaxis, xs[0], xs[-1], 5)
    axes.grid()
    return figure


def _regions(products: list[tuple[Matmul, bool]]) -> Figure:
    """Draw the regions over M and N at the commonest K, and a dot for each entry."""
    k = Counter(product.k for product, _ in products).most_common(1)[0][0]
    last_m = max(11, *((product.m - 1).bit_length() + 1 for product, _ in products))
    last_n = max(15, *((product.n - 1).bit_length() + 1 for product, _ in products))
    ms, ns = ([min(2**p, LARGEST_SIZE) for p in range(last + 1)] for last in (last_m, last_n))
    cells = [[to_rgba(_REGION_COLOURS[classify(m, n, k)], 0.17) for m in ms] for n in ns]
    figure = Figure((4.2, 3.9), layout="constrained")
    axes, extent = figure.subplots(), (-0.5, last_m + 0.5, -0.5, last_n + 0.5)
    axes.imshow(cells, aspect="auto", interpolation="none", origin="lower", extent=extent)
    # Dots closer than this would hide one another, so thousands of entries need few.
    dots = {}
    for product, faster in sorted(products, key=lambda pair: pair[1]):
        colour = _REGION_COLOURS[Region(product.region)]
        place = log2(product.compiled.m), round(4 * log2(product.n)) / 4
        dots[place] = (*place, colour if faster else "white", colour)
    xs, ys, faces, edges = zip(*dots.values(), strict=True)
    axes.scatter(xs, ys, s=17, c=faces, edgecolors=edges, linewidths=0.9)
    drawing.octaves(axes.xaxis, 0, last_m)
    drawing.octaves(axes.yaxis, 0, last_n, 8)
    axes.set(xlabel=f"M   (regions at K = {k:,})", ylabel="N")
    keys = [Line2D([], [], color=c, marker="s", linestyle="") for c in _REGION_COLOURS.values()]
    figure.legend(keys, list(Region), loc="outside upper right", ncols=4, handletextpad=0)
    return figure
