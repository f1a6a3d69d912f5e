"""How the page writes a value. The templates use each function here as a filter."""

import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from autotune.backends.device import Environment
from autotune.errors import AutotuneError
from autotune.ops.problem import Problem
from autotune.results import Entry, Verdict
from autotune.store.codec import moment

_UNITS = ((3600e6, "h"), (60e6, "min"), (1e6, "s"), (1e3, "ms"))
_TITLES = {"matmul": "matrix products", "experts": "expert products"}
# A home folder's name may hold spaces.
_HOME = re.compile(r"/(?:Users|home)/[^/\n:'\"]+")
_FOLDERS = re.compile(r"(?<![\w<])~?/(?:[^\s/:'\"<>]+/)+")
# A prime that no other size in a shape is likely to spell.
_MARK = 100_003


def factor(speedup: float) -> str:
    return f"{speedup:.2f}\u00d7" if speedup < 1e4 else f"{speedup:.1e}\u00d7"


def figure(value: float) -> str:
    """At least three digits, so that two figures give their ratio."""
    places = 3 if value < 1 else 2 if value < 100 else 1 if value < 1000 else 0
    return f"{value:,.{places}f}" if value < 1e12 else f"{value:.2e}"


def commas(count: int) -> str:
    return f"{count:,}"


def brief(size: int) -> str:
    """Short enough to head a narrow column: 16k for 16,384."""
    unit, suffix = (2**20, "M") if size >= 2**20 else (2**10, "k")
    return str(size) if size % unit else f"{size // unit}{suffix}"


def duration(micros: float) -> str:
    size, unit = next((pair for pair in _UNITS if abs(micros) >= pair[0]), (1, "\u00b5s"))
    return f"{micros / size:,.{2 if abs(micros) < 10 * size else 1}f} {unit}"


def share(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if part and whole else "\u2013"


def minute(time: str) -> str:
    return moment(time).strftime("%Y-%m-%d %H:%M %Z")


def software(environment: Environment) -> str:
    named = {"mlx": "MLX ", "tf32": "TF32 ", "nax": "NAX "}
    return " \u00b7 ".join(named.get(k, "") + v for k, v in asdict(environment).items() if v)


def without_folders(text: str) -> str:
    """A page gets passed around, so a path keeps only its last part."""
    with suppress(RuntimeError):
        if len(home := str(Path.home())) > 1:
            text = re.sub(rf"(?<!\w){re.escape(home)}(?!\w)", "~", text)
    return _FOLDERS.sub("\u2026/", _HOME.sub("~", text))


def operation_title(name: str) -> str:
    return _TITLES.get(name, name)


def size_name(problem: Problem) -> str:
    return problem.size_text.partition("=")[0]


def sizes(entry: Entry) -> str:
    low, high = entry.problem.size_range
    return f"{low:,}" if low == high else f"{low:,}\u2013{high:,}"


def any_size(problem: Problem) -> str:
    """Its shape, with a letter in place of the size that varies."""
    for mark in (_MARK, _MARK * problem.size):
        try:
            shape = problem.at(mark).shape
        except AutotuneError:
            continue
        name = size_name(problem)
        return shape.replace(str(mark), name if len(name) == 1 else "N")
    return problem.shape


def step(verdict: Verdict) -> str:
    tokens = "decode" if verdict.tokens == 1 else f"{verdict.tokens:,} tokens a step"
    return tokens if verdict.batch == 1 else f"{tokens}, batch of {verdict.batch:,}"
