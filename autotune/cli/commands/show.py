"""The `show` command."""

from collections.abc import Sequence

from autotune import backends
from autotune.cli import options, output, stored
from autotune.cli.selection import Format, Kind, Selection, Usage
from autotune.errors import AutotuneError
from autotune.results import Entry


def show(
    format: Format, usage: Usage, models: options.Models = None, as_json: options.Json = False
) -> None:
    """List the stored results of every device, or say what a model will get on this one."""
    from autotune.store.database import open_store

    if models:
        kind = Kind(format.dtype, format.bits, format.group_size, format.mode)
        _show_models(Selection(kind=kind, models=models, usage=usage), as_json)
        return
    if (format, usage) != (Format(), Usage()):
        raise AutotuneError("--bits, --dtype and the like describe a --model, and none is named")
    with open_store(create=False) as store:
        entries = store.entries()
    if as_json:
        output.print_json([stored.record(entry) for entry in entries])
    elif entries:
        print_entries(entries)
    else:
        output.tell(f"Nothing is stored in {store.location}; run `mlx-autotune tune`.")


def print_entries(entries: Sequence[Entry]) -> None:
    """Print a table for each device."""
    for device in dict.fromkeys(entry.device for entry in entries):
        print(f"{device}{', this machine' if device == backends.current().device else ''}")
        records = [stored.record(entry) for entry in entries if entry.device == device]
        for record in records:
            low, high, scratch = (record[key] for key in ("m_low", "m_high", "scratch_bytes"))
            record["for sizes"] = f"{low}-{high}" if low != high else ""
            record["scratch"] = scratch and f"{scratch / 1024:,.0f} KiB"
        output.print_results(records, ("for sizes", "scratch", "state", "note"))


def _show_models(selection: Selection, as_json: bool) -> None:
    from autotune.cli import coverage

    found = [coverage.describe(plan) for plan in selection.plans()]
    if as_json:
        output.print_json(found)
        return
    for description in found:
        coverage.print_description(description)
