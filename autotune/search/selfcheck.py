"""Verifies every family, and a small model's replayed step, on this device. Nothing is timed."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.dispatch import dispatcher
from autotune.families import digest, legality, registry
from autotune.families.family import Family
from autotune.lm import model_hook
from autotune.lm.problems import problems
from autotune.measure.child_process import Failure
from autotune.measure.measurer import Measurer
from autotune.measure.session import Session
from autotune.ops import accuracy
from autotune.ops import registry as operations
from autotune.ops.problem import Problem
from autotune.patching import hooks
from autotune.results import Config, Entry, State
from autotune.store.database import open_store

# Each family takes this many of its operation's examples, and then those that bring a new feature.
_PROBLEMS_A_FAMILY = 5
_STEP = "a decode step of a small 4-bit Llama"
_LLAMA = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "vocab_size": 320,
    "tie_word_embeddings": False,
}
_PROMPT, _STEPS = (5, 301, 77), (12, 250, 3)
# Stock rounds to bfloat16 after every operation, and a fused launch only once.
_LIMIT = 0.05
_SECONDS = 300
# An entry must have timings. These are never shown, and its database is gone after the check.
_UNTIMED: dict[str, Any] = dict.fromkeys(("stock_us", "tuned_us", "speedup", "low", "high"), 1.0)


@dataclass(frozen=True, slots=True)
class Check:
    """One family's check. `result` is "ok", "skipped" or a trial's status."""

    family: str
    problem: str
    params: dict[str, int]
    result: str
    detail: str

    @property
    def failed(self) -> bool:
        return self.result not in ("ok", "skipped")


def run(session: Session) -> Iterator[Check]:
    cases = {family: list(_cases(session, family)) for family in session.harness.families}
    session.compilers.compile([case for found in cases.values() for case in found])
    seconds = 2 * session.harness.trial_seconds
    for index, (family, found) in enumerate(cases.items()):
        session.done = index / len(cases)
        if not found:
            yield Check(family.name, "", {}, "skipped", _why_skipped(session, family))
        for problem, config in found:
            session.say(f"{family.name}: {problem}")
            result = _check(session, seconds, Measurer.verify, problem, config)
            yield Check(family.name, str(problem), config.params, *result)


def replayed_step(session: Session) -> Check:
    if find_spec("mlx_lm") is None:
        return Check("replay", "", {}, "skipped", "it needs mlx-lm, which the extra `lm` installs")
    session.say(f"replay: {_STEP}")
    return Check("replay", _STEP, {}, *_check(session, _SECONDS, _compare, session.backend))


def _check(
    session: Session, seconds: float, method: Callable[..., float], *arguments: object
) -> tuple[str, str]:
    """Have the child measure an error, and return a check's result and detail."""
    try:
        with session.device():
            return "ok", f"error {session.call(seconds, method, *arguments):.1e}"
    except Failure as failure:
        return failure.status.value, failure.detail


def _cases(session: Session, family: Family) -> Iterator[tuple[Problem, Config]]:
    """Yield the example problems to check for a family, each with a config."""
    taken: list[frozenset[str]] = []
    for problem in _examples(family):
        if len(taken) >= _PROBLEMS_A_FAMILY and problem.features <= frozenset().union(*taken):
            continue
        # Where stock itself would take minutes to compile, a smaller size covers the same kernels.
        if session.warmup.shrunk(problem):
            continue
        if config := first_config(family, problem, session.backend):
            taken.append(problem.features)
            yield problem, config


def first_config(family: Family, problem: Problem, backend: Backend) -> Config | None:
    """Find the family's first legal guess for the problem, or else its first legal point."""
    if legality.why_unsupported(family, problem, backend):
        return None
    guesses = family.first_guesses(problem.compiled, backend)
    legal = (
        guess for guess in guesses if not legality.why_illegal(family, problem, guess, backend)
    )
    params = next(chain(legal, legality.legal_points(family, problem, backend)), None)
    return None if params is None else Config.of(family.name, params)


def _why_skipped(session: Session, family: Family) -> str:
    """Give the commonest reason for which a family has no example to check."""
    reasons = [
        legality.why_unsupported(family, problem, session.backend) for problem in _examples(family)
    ]
    if None not in reasons:
        return str(Counter(reasons).most_common(1)[0][0])
    examples = zip(_examples(family), reasons, strict=True)
    if any(session.warmup.shrunk(problem) for problem, reason in examples if reason is None):
        return "stock MLX would take minutes to compile its own kernel for the comparison"
    return "it has no legal point here"


def _examples(family: Family) -> tuple[Problem, ...]:
    return operations.every()[family.operation].examples


def _compare(measurer: Measurer, backend: Backend) -> float:
    """Compare a replayed step with stock's. It patches MLX and may crash, so a child runs it."""
    model = _model()
    wanted = _decode(model, _prompted(model))
    cache = _prompted(model)
    with tempfile.TemporaryDirectory() as folder:
        with open_store(path := Path(folder, "selfcheck.db")) as store:
            for entry in _entries(problems(model, mx.array([_STEPS[:1]]), cache), backend):
                store.put_entry(entry)
        dispatcher.use(path, backend)
        before = dispatcher.stats()["tuned"]
        try:
            found = _decode(model_hook.fuse(model), cache)
            reason, tuned = model_hook.why_not_replayed(model), dispatcher.stats()["tuned"] - before
        finally:
            hooks.unpatch()
    if reason or not tuned:
        raise RuntimeError(f"it was not replayed: {reason}" if reason else "it ran no candidate")
    return accuracy.check_values(found, wanted, _LIMIT)


def _model() -> Any:
    import mlx.nn as nn
    from mlx_lm.models import llama

    mx.random.seed(0)
    model = llama.Model(llama.ModelArgs.from_dict(_LLAMA))
    model.set_dtype(mx.bfloat16)
    nn.quantize(model)
    mx.eval(model.parameters())
    return model


def _prompted(model: Any) -> list[Any]:
    cache: list[Any] = model.make_cache()
    mx.eval(model(mx.array([_PROMPT]), cache=cache))
    return cache


def _decode(model: Any, cache: list[Any]) -> accuracy.Matrix:
    """Decode a few tokens, and return the last step's logits."""
    return [accuracy.to_float64(model(mx.array([[token]]), cache=cache)) for token in _STEPS][-1]


def _entries(listed: Iterable[Problem], backend: Backend) -> Iterator[Entry]:
    """Make an entry for each problem from the candidate that a search would try first."""
    for problem in listed:
        families = registry.serving(backend.name, problem.operation).values()
        for family in sorted(families, key=lambda family: problem.region not in family.regions):
            if config := first_config(family, problem, backend):
                source = digest.of(family, problem, config, backend)
                machine = (backend.device, backend.environment)
                yield Entry(*machine, problem, config, source, State.CONFIRMED, **_UNTIMED)
                break
