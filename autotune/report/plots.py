"""Draws the report's plots, each narrow enough for a phone."""

import io
import threading
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from math import ceil, floor, log2

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axis import Axis
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region, classify
from autotune.ops.problem import LARGEST_SIZE, cdiv
from autotune.report import wording
from autotune.report.summary import Series
from autotune.results import STOCK, Entry

INK, MUTED, RULE, ACCENT = "#1c2430", "#667085", "#e4e7ec", "#0b7a75"
_STYLE = {
    "font.size": 8.5,
    "text.color": INK,
    # A label is text, even with dollar signs in it.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "mlx-autotune",
    "axes.edgecolor": RULE,
    "axes.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 8.5,
    "grid.color": RULE,
    "grid.linewidth": 0.6,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
}
# Matplotlib's settings are global.
_DRAWING = threading.Lock()
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_REGION_COLOURS = dict(zip(Region, ("#0072b2", "#009e73", "#e69f00", "#cc79a7"), strict=True))
# An imported figure may be any finite number, and an axis needs room beyond its data.
_LEAST, _GREATEST = 1e-3, 1e12


@lru_cache(128)
def times(series: Series) -> Markup:
    """Plot stock's time, the tuned time and the roofline, against the size that varies."""
    return svg(lambda: _times(series))


@lru_cache(16)
def regions(entries: tuple[Entry, ...]) -> Markup | None:
    """Plot the entries over the regions, which only plain matrix products have."""
    dots = [(e.problem, e.config != STOCK) for e in entries if isinstance(e.problem, Matmul)]
    return svg(lambda: _regions(dots)) if dots else None


def _times(series: Series) -> Figure:
    figure = Figure((3.3, 1.9))
    axes = figure.add_axes((0.19, 0.2, 0.76, 0.77))
    sizes = [entry.problem.size for entry in series]
    figures = [(e.stock_us, e.tuned_us, e.floor_us or np.nan) for e in series]
    xs, (stock, tuned, least) = np.log2(sizes), np.clip(figures, _LEAST, _GREATEST).T
    axes.fill_between(xs, tuned, stock, color=ACCENT, alpha=0.12, linewidth=0)
    axes.plot(xs, stock, ".-", color=MUTED, linewidth=1.2, markersize=3.5)
    axes.plot(xs, tuned, ".-", color=ACCENT, linewidth=1.6, markersize=4)
    axes.plot(xs, least, "--", color="#d55e00", linewidth=1)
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
        octaves(axes.xaxis, xs[0], xs[-1], 5)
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
    octaves(axes.xaxis, 0, last_m)
    octaves(axes.yaxis, 0, last_n, 8)
    axes.set(xlabel=f"M   (regions at K = {k:,})", ylabel="N")
    keys = [Line2D([], [], color=c, marker="s", linestyle="") for c in _REGION_COLOURS.values()]
    figure.legend(keys, list(Region), loc="outside upper right", ncols=4, handletextpad=0)
    return figure


def svg(draw: Callable[[], Figure]) -> Markup:
    """Draw a figure as an SVG element. Matplotlib escapes every label."""
    text = io.StringIO()
    with _DRAWING, matplotlib.rc_context():
        # The user's matplotlibrc could ask for LaTeX, or for images in files of their own.
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)  # type: ignore[arg-type]
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        draw().savefig(text, format="svg", metadata=blank, transparent=True)
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])


def octaves(axis: Axis, low: float, high: float, most: int = 6) -> None:
    """Label an axis whose coordinates are logarithms to base 2."""
    first, last = ceil(low), floor(high)
    axis.set_ticks(range(first, last + 1, max(1, ceil((last - first + 1) / most))))
    axis.set_major_formatter(FuncFormatter(lambda power, _: f"{2 ** round(power):,}"))
    axis.set_minor_locator(NullLocator())
