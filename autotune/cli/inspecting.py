"""The `explain` and `show` commands. Neither changes anything."""

import warnings
from dataclasses import asdict, replace
from typing import Annotated

import typer

from autotune import backends
from autotune.backends import chips
from autotune.backends.backend import Backend
from autotune.cli import options, output, selection
from autotune.dispatch import explanation, table
from autotune.families import staleness
from autotune.results import Entry, State
from autotune.store.records import Record, winner_to_dict
from autotune.workloads.shapes import parse_shape


def explain(
    shape: Annotated[str, typer.Argument(metavar="MxNxK")],
    dtype: options.Dtype = None,
    layout: options.Layout = None,
    bits: options.Bits = None,
    group_size: options.GroupSize = None,
    mode: options.Mode = None,
    batch: options.Batch = 1,
    bias: options.Bias = False,
    activation: options.Activation = None,
    residual: options.Residual = False,
    precision: options.Precision = "standard",
    group: options.Group = None,
    chip: Annotated[
        str | None, typer.Option(help='Give stock MLX\'s route on an Apple chip, such as "M2 Pro".')
    ] = None,
    db: options.Database = None,
    as_json: options.Json = False,
) -> None:
    """Say what would run a product on this machine, and why."""
    kind = selection.Kind(
        dtype, layout, bits, group_size, mode, batch, bias, activation, residual, precision, group
    )
    problem, backend = kind.problem(*parse_shape(shape)), backends.current()
    named = None if chip is None else chips.named(chip)
    choice = stored_table(backend).choose(problem)
    if named:
        choice = replace(choice, reason=f"on this machine's {backend.device.name}, {choice.reason}")
    found = explanation.describe(problem, choice, backend, named)
    if as_json:
        output.print_json(asdict(found))
    else:
        print(found)


def stored_table(backend: Backend) -> table.Table:
    """The table that dispatch would have. Its reasons say all that its warnings would."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return table.load(backend=backend)


def show(db: options.Database = None, as_json: options.Json = False) -> None:
    """List the stored results of every device."""
    from autotune.store.database import open_store

    backend = backends.current()
    with open_store(create=False) as store:
        winners = store.entries()
    if as_json:
        output.print_json([_entry(winner, backend) for winner in winners])
        return
    if not winners:
        output.tell(f"Nothing is stored in {store.location}; run `mlx-autotune tune`.")
    for device in dict.fromkeys(winner.device for winner in winners):
        print(f"{device}{', this machine' if device == backend.device else ''}")
        entries = [_entry(winner, backend) for winner in winners if winner.device == device]
        for entry in entries:
            ranged = entry["m_low"] != entry["m_high"]
            entry["for M"] = f"{entry['m_low']}-{entry['m_high']}" if ranged else ""
            entry["scratch"] = (
                entry["scratch_bytes"] and f"{entry['scratch_bytes'] / 1024:,.0f} KiB"
            )
        output.print_results(entries, ("for M", "scratch", "state", "note"))


def _entry(winner: Entry, backend: Backend) -> Record:
    state = staleness.state_of(winner, backend)
    stale_here = state is State.STALE and winner.device == backend.device
    note = staleness.why_stale(winner, backend) if stale_here else ""
    return {**winner_to_dict(winner), "state": state.value, "note": note}
