"""The last row of `selfcheck`: a small model's replayed step, on this device's kernels."""

import tempfile
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.dispatch import dispatcher
from autotune.families import digest, registry
from autotune.lm import model_hook
from autotune.lm.problems import problems
from autotune.measure.child_process import Failure
from autotune.measure.measurer import Measurer
from autotune.measure.session import Session
from autotune.ops import accuracy
from autotune.ops.problem import Problem
from autotune.patching import hooks
from autotune.results import Entry, State
from autotune.search.selfcheck import Check, first_config
from autotune.store.database import open_store

_NAME, _SUBJECT = "replay", "a decode step of a small 4-bit Llama"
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


def run(session: Session) -> Check:
    if find_spec("mlx_lm") is None:
        return Check(_NAME, "", {}, "skipped", "it needs mlx-lm, which the extra `lm` installs")
    if session.backend.simulated:
        return Check(_NAME, "", {}, "skipped", "a simulated kernel cannot be traced")
    session.say(f"{_NAME}: {_SUBJECT}")
    try:
        with session.device():
            detail = session.call(_SECONDS, _compare, session.backend)
    except Failure as failure:
        return Check(_NAME, _SUBJECT, {}, failure.status.value, failure.detail)
    return Check(_NAME, _SUBJECT, {}, "ok", detail)


def _compare(measurer: Measurer, backend: Backend) -> str:
    """Runs in the child, since it patches MLX and may crash."""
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
            refusal, tuned = model_hook.refusal(model), dispatcher.stats()["tuned"] - before
        finally:
            hooks.unpatch()
    if refusal or not tuned:
        raise RuntimeError(f"it was not replayed: {refusal}" if refusal else "it ran no candidate")
    return f"error {accuracy.check_values(found, wanted, _LIMIT):.1e}"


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
    """The last step's logits."""
    return [accuracy.to_float64(model(mx.array([[token]]), cache=cache)) for token in _STEPS][-1]


def _entries(wanted: Iterable[Problem], backend: Backend) -> Iterator[Entry]:
    """For each problem, the candidate that a search would try first."""
    for problem in wanted:
        families = registry.serving(backend.name, problem.operation).values()
        for family in sorted(families, key=lambda family: problem.region not in family.regions):
            if config := first_config(family, problem, backend):
                source = digest.of(family, problem, config, backend)
                machine = (backend.device, backend.environment)
                yield Entry(*machine, problem, config, source, State.CONFIRMED, **_UNTIMED)
                break
