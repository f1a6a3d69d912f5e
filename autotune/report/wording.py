"""Formats values for the page. The templates use each function here as a filter."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from autotune.backends.device import Environment
from autotune.errors import AutotuneError
from autotune.ops.problem import Problem
from autotune.results import Entry, Verdict
from autotune.store.codec import moment

_UNITS = ((3600e6, "h"), (60e6, "min"), (1e6, "s"), (1e3, "ms"))
_TITLES = {
    "matmul": "matrix products",
    "experts": "expert products",
    "gated_delta": "gated delta rule",
    "ssm": "Mamba-2",
}
# A home folder's name may hold spaces.
_HOME = re.compile(r"/(?:Users|home)/[^/\n:'\"]+")
_FOLDERS = re.compile(r"(?<![\w<])~?/(?:[^\s/:'\"<>]+/)+")
# A prime that no other size in a shape is likely to spell.
_MARK = 100_003


def factor(speedup: float) -> str:
    return f"{speedup:.2f}\u00d7" if speedup < 1e4 else f"{speedup:.1e}\u00d7"


def figure(value: float) -> str:
    """Write a number with at least three digits."""
    places = 3 if value < 1 else 2 if value < 100 else 1 if value < 1000 else 0
    return f"{value:,.{places}f}" if value < 1e12 else f"{value:.2e}"


def commas(count: int) -> str:
    return f"{count:,}"


def brief(size: int) -> str:
    """Write a size briefly, for a narrow column: 16k for 16,384."""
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


def without_folders(text: str, but: int = 0) -> str:
    """Cut each path to its last part and `but` folders, since a page gets passed around."""
    with suppress(RuntimeError):
        if len(home := str(Path.home())) > 1:
            text = re.sub(rf"(?<!\w){re.escape(home)}(?!\w)", "~", text)
    return _FOLDERS.sub(
        lambda path: "/".join(["\u2026", *path[0].split("/")[1:][-1 - but :]]), _HOME.sub("~", text)
    )


def labels(verdicts: Sequence[Verdict]) -> dict[str, str]:
    """Give each model's digest a name that no other has, with as little of its path as will do."""
    choices = {}
    for verdict in verdicts:
        short, longer = without_folders(verdict.name), without_folders(verdict.name, but=1)
        # A verdict on a quantized cache has that after the digest, as in `/kv8`.
        cache = "".join(f", {bits}-bit cache" for bits in verdict.model.split("/kv")[1:])
        names = short, longer, f"{short} #{verdict.model[:8]}"
        choices[verdict.model] = [name + cache for name in names]
    uses = Counter(name for names in choices.values() for name in set(names))
    return {model: min(names, key=uses.__getitem__) for model, names in choices.items()}


def operation_title(name: str) -> str:
    return _TITLES.get(name, name)


def size_name(problem: Problem) -> str:
    return problem.size_text.partition("=")[0]


def sizes(entry: Entry) -> str:
    low, high = entry.problem.size_range
    return f"{low:,}" if low == high else f"{low:,}\u2013{high:,}"


def any_size(problem: Problem) -> str:
    """Write a problem's shape with a letter in place of the size that varies."""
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
    batch = f", batch of {verdict.batch:,}" * (verdict.batch > 1)
    return tokens + batch + f" after {verdict.context:,} tokens" * (verdict.context > 0)
