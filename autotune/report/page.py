"""Fills the template. Jinja escapes every value but the plots."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache
from typing import Any

import jinja2

from autotune.backends.backend import Backend
from autotune.backends.device import Environment
from autotune.ops.problem import Problem
from autotune.report import drawing, plots, summary
from autotune.results import now
from autotune.store.codec import moment
from autotune.store.database import Store

_MOST_PLOTTED_DEVICES = 8
_UNITS = ((3600e6, "h"), (60e6, "min"), (1e6, "s"), (1e3, "ms"))


def render(
    store: Store,
    backend: Backend,
    workload: Mapping[Problem, int] | None = None,
    jobs: Sequence[Mapping[str, Any]] | None = None,
) -> str:
    """The page as `backend`'s machine sees it. Only a service has `jobs`."""
    devices = summary.summarise(store.entries(), store.failures(), backend, workload)
    drawn = {each.device: plots.draw_all(each.current) for each in devices[:_MOST_PLOTTED_DEVICES]}
    # A page gets passed around, so it names no folder and no server.
    source = store.path.name if store.path else "a shared database"
    return _template().render(devices=devices, drawn=drawn, jobs=jobs, source=source, now=now())


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "best": summary.best_of,
        "commas": "{:,}".format,
        "duration": _duration,
        "factor": "{:.2f}\u00d7".format,
        "m_range": drawing.m_label,
        "micros": "{:,.1f}".format,
        "minute": lambda text: moment(text).strftime("%Y-%m-%d %H:%M %Z"),
        "region": lambda problem: problem.region,
        "share": lambda part, whole: f"{part / whole:.0%}" if part and whole else "\u2013",
        "software": _software,
    }
    return environment.get_template("report.html")


def _duration(micros: float) -> str:
    size, unit = next((pair for pair in _UNITS if abs(micros) >= pair[0]), (1, "\u00b5s"))
    return f"{micros / size:,.{2 if abs(micros) < 10 * size else 1}f} {unit}"


def _software(environment: Environment) -> str:
    named = {"mlx": "MLX ", "tf32": "TF32 ", "nax": "NAX "}
    return " \u00b7 ".join(named.get(k, "") + v for k, v in asdict(environment).items() if v)
