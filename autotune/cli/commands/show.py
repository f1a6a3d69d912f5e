"""The `show` command."""

from autotune import backends
from autotune.backends.backend import Backend
from autotune.cli import options, output
from autotune.families import staleness
from autotune.results import Entry, State
from autotune.store.records import Record, winner_to_dict


def show(as_json: options.Json = False) -> None:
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
