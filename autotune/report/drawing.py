"""The look that the plots share, and their way into the page as SVG."""

import io
import math
import threading
from collections.abc import Callable

import matplotlib
from markupsafe import Markup
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from autotune.ops.matmul.regions import Region
from autotune.ops.problem import Problem

INK, MUTED, RULE, ACCENT = "#1c2430", "#667085", "#e4e7ec", "#0b7a75"
# Okabe and Ito's colours, which colour-blind readers can tell apart.
REGION_COLOURS = {
    Region.GEMV: "#0072b2",
    Region.SKINNY: "#009e73",
    Region.SPLIT_K: "#e69f00",
    Region.STEEL: "#cc79a7",
}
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


def svg(draw: Callable[[], Figure]) -> Markup:
    """The figure as an element. Matplotlib escapes every label."""
    text = io.StringIO()
    with _DRAWING, matplotlib.rc_context():
        # The user's matplotlibrc could ask for LaTeX, or for images in files of their own.
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)  # type: ignore[arg-type]
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        draw().savefig(text, format="svg", metadata=blank, transparent=True)
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])


def weights_label(problem: Problem) -> str:
    return f"{'+'.join(map(str, problem.widths))}\u00d7{problem.k}"


def kind_label(problem: Problem) -> str:
    """`Problem.kind`, shortened, and without the usual layout or the widths of a group."""
    short = problem.kind.replace("bfloat", "bf").replace("float", "f")
    return " ".join(word for word in short.split() if word != "nt" and "+" not in word)


def m_label(problem: Problem) -> str:
    low, high = problem.size_range
    return str(low) if low == high else f"{low}\u2013{high}"


def octaves(axis: Axis, low: float, high: float, most: int = 6) -> None:
    """Label an axis whose coordinates are logarithms to base 2."""
    first, last = math.ceil(low), math.floor(high)
    axis.set_ticks(range(first, last + 1, max(1, math.ceil((last - first + 1) / most))))
    axis.set_major_formatter(FuncFormatter(lambda power, _: f"{2 ** round(power):,}"))
    axis.set_minor_locator(NullLocator())
