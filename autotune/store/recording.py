"""The file of a recorded workload: shapes and call counts, never data."""

from collections.abc import Mapping
from pathlib import Path

from autotune.ops.problem import Problem
from autotune.store import atomic, documents

FORMAT = "mlx-autotune-workload"
VERSION = 2


def write_recording(path: str | Path, calls: Mapping[Problem, int]) -> None:
    """Write the problems, most called first."""
    ordered = sorted(calls.items(), key=lambda item: (-item[1], str(item[0])))
    entries = (problem.to_workload_row(count) for problem, count in ordered)
    head = {"format": FORMAT, "version": VERSION}
    atomic.write_text(path, documents.pieces(head, problems=entries))
