"""Gives the plots one look, and turns them into SVG for the page."""

import io
import math
import threading
from collections.abc import Callable

import matplotlib
from markupsafe import Markup
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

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
    first, last = math.ceil(low), math.floor(high)
    axis.set_ticks(range(first, last + 1, max(1, math.ceil((last - first + 1) / most))))
    axis.set_major_formatter(FuncFormatter(lambda power, _: f"{2 ** round(power):,}"))
    axis.set_minor_locator(NullLocator())
