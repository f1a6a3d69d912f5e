"""The `forget` command."""

from collections.abc import Callable
from typing import Annotated

from typer import Option

from autotune import backends
from autotune.backends.device import Device
from autotune.cli import options, output, stored
from autotune.cli.commands.show import print_entries
from autotune.cli.selection import Kind, Selection
from autotune.errors import AutotuneError
from autotune.families import staleness
from autotune.lm.verdicts import with_cache
from autotune.ops.problem import Problem, weights_of
from autotune.results import Entry, State, Verdict


def forget(
    selection: Selection,
    state: Annotated[State | None, Option(help="Only entries in this state.")] = None,
    device: Annotated[
        str | None,
        Option(metavar="NAME", help="Part of a device's name, or all. Default: this machine."),
    ] = None,
    all_environments: Annotated[
        bool, Option("--all-environments", help="Other MLX versions' results too.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list what would go.")] = False,
    as_json: options.Json = False,
) -> None:
    """Remove the entries that match every option given, with their trials and verdicts."""
    from autotune.store import codec
    from autotune.store.database import open_store

    by_problem = any((selection.shapes, selection.files, selection.preset, selection.models))
    if not by_problem and (selection.m is not None or selection.kind != Kind()):
        raise AutotuneError("--m, --bits and the like describe a shape or a model; name one")
    if not (by_problem or state or device):
        raise AutotuneError("say what to forget: a shape, --model, --workload, --state or --device")
    backend = backends.current()
    is_named, fingerprints = _named(selection)
    with open_store(create=False) as store:
        entries, verdicts = store.all_entries(), store.all_verdicts()
        devices = _devices(device, {e.device for e in entries} | {v.device for v in verdicts})
        # What `show` does not list belongs to another environment, which may be using it.
        listed = {*store.entries(), *store.verdicts()}
        entries = [
            entry
            for entry in entries
            if entry.device in devices
            and (not by_problem or is_named(entry.problem))
            and state in (None, staleness.state_of(entry, backend))
        ]
        verdicts = [
            verdict
            for verdict in verdicts
            if verdict.device in devices
            and (not by_problem or verdict.model in fingerprints)
            and state in (None, _state(verdict))
        ]
    matched: list[Entry | Verdict] = [*entries, *verdicts]
    hidden = {each for each in matched if each.device == backend.device and each not in listed}
    spared = set() if all_environments else hidden
    entries = [entry for entry in entries if entry not in spared]
    verdicts = [verdict for verdict in verdicts if verdict not in spared]
    records = [stored.record(entry) for entry in entries]
    if (entries or verdicts) and not dry_run:
        with open_store() as store:
            store.delete(entries, verdicts, trials=True)
    if as_json:
        gone = [codec.verdict_to_record(verdict) for verdict in verdicts]
        output.print_json({"entries": records, "verdicts": gone})
    elif entries or verdicts:
        print_entries(entries)
        names = ", ".join(dict.fromkeys(verdict.name for verdict in verdicts))
        also = f" and {output.counted(len(verdicts), 'verdict')} ({names})" if verdicts else ""
        count = output.counted(len(entries), "entry", "entries")
        print(f"{'Would remove' if dry_run else 'Removed'} {count}{also}")
    elif not spared:
        output.tell(f"Nothing in {store.location} matches; `show` lists what it holds.")
    if spared:
        kept = output.counted(len(spared), "result")
        output.tell(f"Kept {kept} of other environments; --all-environments removes those too.")


def _named(selection: Selection) -> tuple[Callable[[Problem], bool], set[str]]:
    """Make a test for the problems that were named, and list the named models' fingerprints."""
    keys, fingerprints = {problem.key for problem in selection.named()}, set()
    # Without --m, a model's entries include the sizes between those that it lists.
    any_size: set[object] = set()
    for model in selection.plans():
        for name in model.fingerprints:
            fingerprints |= {name, with_cache(name, selection.usage.kv_bits)}
        keys.update(problem.key for problem in model.trace.calls)
        any_size.update(map(weights_of, model.trace.calls if selection.m is None else ()))
    return lambda p: p.key in keys or weights_of(p) in any_size, fingerprints


def _devices(name: str | None, known: set[Device]) -> set[Device]:
    if name is None:
        return {backends.current().device}
    if name == "all":
        return known
    # "M2" must not take the entries of an M2 Pro with it.
    exact = {
        device for device in known if name.lower() in (device.name.lower(), str(device).lower())
    }
    found = exact or {device for device in known if name.lower() in str(device).lower()}
    if len(found) != 1:
        listed = "; ".join(sorted(map(str, found or known)))
        choices = f" of these: {listed}" if listed else ", and the database has none"
        raise AutotuneError(f"--device {name!r} must name one stored device{choices}")
    return found


def _state(verdict: Verdict) -> State:
    backend = backends.current()
    stale = verdict.device == backend.device and verdict.environment != backend.environment
    return State.STALE if stale else State.CONFIRMED
