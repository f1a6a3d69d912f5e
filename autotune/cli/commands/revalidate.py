"""The `revalidate` command: confirms stored entries again, and races their models again."""

import math
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from autotune import backends
from autotune.cli import options, outcomes, output
from autotune.errors import AutotuneError
from autotune.lm.verdicts import SHORT_CONTEXT
from autotune.results import STOCK, Entry, State, Verdict, now
from autotune.search.effort import Effort

if TYPE_CHECKING:
    from autotune.bench.plan import ModelPlan
    from autotune.store.database import Store


def revalidate(
    everything: Annotated[bool, Option("--all", help="Confirmed entries too.")] = False,
    budget: Annotated[
        float | None, Option(metavar="SECONDS", help="Time for the whole run.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Measure this device's stale and unconfirmed results again, without a new search."""
    from autotune.bench.race import Races
    from autotune.measure import harness
    from autotune.measure.session import Session
    from autotune.search import revalidation
    from autotune.search.outcome import Outcome
    from autotune.store.database import open_store

    effort, began = Effort(budget), now()
    with open_store() as store, Session(harness.for_backend()) as session:
        end = session.clock() + (effort.budget or math.inf)
        planned_by = session.clock() + (effort.budget or math.inf) / 2
        due = revalidation.due(store, session.backend, everything)
        plans: list[ModelPlan] = []
        advice: list[str] = []

        def check() -> Iterator[Outcome]:
            with output.progress_bar() as session.progress:
                for raced in _by_model(store):
                    if session.clock() > planned_by:
                        advice.append(f"The budget left no time for {raced[0].name}.")
                    elif plan := _plan(store, raced):
                        plans.append(plan)
                    elif _any_stale(raced):
                        advice.append(_not_found(raced))
                with closing(Races(session, store, {}, plans, output.note)) as races:
                    pauses = races.interludes(end - session.clock())
                    yield from revalidation.revalidate(session, store, due, end, pauses)

        status = outcomes.report(check(), as_json)
        for line in (*_summary(store, due, plans, began), *advice) or ["There is nothing to do."]:
            output.tell(line)
    raise Exit(status)


def _by_model(store: "Store") -> list[list[Verdict]]:
    """Group this device's verdicts by model. The newest come first, and stale models before all."""
    groups = defaultdict(list)
    # Programs read their verdicts from a file, so a server's are never raced.
    verdicts = store.verdicts(backends.current().device) if store.path else []
    for verdict in sorted(verdicts, key=lambda verdict: verdict.created, reverse=True):
        groups[verdict.model.partition("/")[0]].append(verdict)
    return sorted(groups.values(), key=_any_stale, reverse=True)


def _any_stale(raced: Sequence[Verdict]) -> bool:
    """Tell whether some size of step has a verdict only from another environment."""
    here = backends.current().environment
    own = {(v.model, v.batch, v.tokens) for v in raced if v.environment == here}
    return any((v.model, v.batch, v.tokens) not in own for v in raced)


def _plan(store: "Store", raced: Sequence[Verdict]) -> "ModelPlan | None":
    """Find the verdicts' model on this machine, and plan the races that would replace them."""
    from autotune.bench.loading import ModelSpec
    from autotune.bench.plan import ModelPlan
    from autotune.bench.scaling import GENERATED
    from autotune.lm.verdicts import fingerprints
    from autotune.workloads import models

    # A verdict does not say which --dtype and --bits it was tuned with, but the entries do.
    tuned = (entry.problem for entry in store.entries(raced[0].device))
    formats = dict.fromkeys((p.dtype, getattr(p, "quantization", None)) for p in tuned)
    ms = sorted({verdict.batch * verdict.tokens for verdict in raced})
    longest = max(verdict.context for verdict in raced)
    context = longest + GENERATED if longest > SHORT_CONTEXT else None
    for name in dict.fromkeys(verdict.given_name for verdict in raced):
        with suppress(AutotuneError):
            # Nothing is downloaded on the word of a verdict, which may have been imported.
            for dtype, packing in ((None, None), *formats) if models.locate(name) else ():
                with suppress(AutotuneError):
                    spec = ModelSpec(name, dtype, packing)
                    if raced[0].model.partition("/")[0] in fingerprints(spec.build()[0]):
                        return ModelPlan.of(spec, ms, context, _kv_bits(raced))
    return None


def _kv_bits(raced: Sequence[Verdict]) -> int | None:
    found = (re.search(r"/kv(\d)$", verdict.model) for verdict in raced)
    return next((int(match[1]) for match in found if match), None)


def _not_found(raced: Sequence[Verdict]) -> str:
    words = ["mlx-autotune", "tune", "--model", raced[0].given_name]
    words += ["--kv-bits", str(bits)] if (bits := _kv_bits(raced)) else []
    return (
        f"{raced[0].name} was not raced: no such model is here now, in the format that was tuned. "
        f"From where it is, and with the options that it had, run:\n  {shlex.join(words)}"
    )


def _summary(
    store: "Store", due: Sequence[Entry], plans: Sequence["ModelPlan"], began: str
) -> Iterator[str]:
    backend = backends.current()
    entries = {entry.problem.key: entry for entry in store.entries(backend.device)}
    verdicts, left = store.verdicts(backend.device), 0
    if due:
        changed = {entries.get(old.problem.key, old) for old in due} - set(due)
        renewed = [entry for entry in changed if entry.state is State.CONFIRMED]
        winners, left = sum(entry.config != STOCK for entry in renewed), len(due) - len(renewed)
        counts = f"{winners} beat stock, {len(renewed) - winners} do not, {left} left as they were"
        yield f"Of {output.counted(len(due), 'entry', 'entries')}: {counts}."
    for plan in plans:
        renewed_now = sum(v.created >= began for v in plan.verdicts(verdicts).values())
        if (unraced := len(plan.unraced(verdicts, entries))) or renewed_now:
            yield f"{plan.name}: {output.counted(renewed_now, 'verdict')} restored, {unraced} left."
        left += unraced
    if left:
        yield "Run this again for what is left, or `mlx-autotune tune` for what failed."
