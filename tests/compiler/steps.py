"""Small steps to fuse, and winners for whatever they ask for."""

from collections import Counter

import mlx.core as mx

from autotune import backends
from autotune.compiler import capture, check, executor
from autotune.compiler.passes import fusing, layouts
from autotune.compiler.passes.simplify import simplify
from autotune.dispatch import dispatcher
from autotune.families import legality, registry
from autotune.families.family import Family
from autotune.ops import registry as operations
from autotune.ops.matmul.problem import FEATURES
from tests import winners


def _covers_all(problem, backend):
    return None


def _as_stock(problem, params, backend):
    call = operations.of(problem).stock_call(problem)
    return lambda operands: call(*operands.arrays)


STOCK_LIKE = [
    Family(
        f"as_stock_{name}",
        frozenset(),
        {},
        _covers_all,
        _as_stock,
        operation=name,
        features=FEATURES | {"relu2"},
    )
    for name in ("matmul", "rope", "post_norm", "attention")
]


def add_stock_like_families(monkeypatch):
    for family in STOCK_LIKE:
        monkeypatch.setitem(registry.for_backend(backends.current().name), family.name, family)


def graph_of(step, inputs):
    return layouts.mark(simplify(capture.capture(step, inputs)), inputs)


def run(step, inputs):
    """The fused step's outputs, its tuned problems and those that it asked for in vain."""
    record = check.Record()
    fused = check.fuse(graph_of(step, inputs), fusing.general_rules(), lambda: inputs, record)
    assert not record.failed
    return executor.build(fused.graph, inputs), fused.tuned, fused.missed


def force(db, problems, backend=None):
    """A kernel of ours for each problem on a given back end, and otherwise stock's own result."""
    entries = []
    for problem in problems:
        if backend is None:
            entries.append(winners.made_up(problem, f"as_stock_{problem.operation}"))
            continue
        family, point = next(
            (family, point)
            for family in registry.for_backend(backend.name).values()
            if family.sources
            for point in legality.legal_points(family, problem, backend)
        )
        entries.append(winners.made_up(problem, family.name, backend, **point))
    winners.store(db, *entries, backend=backend)


def fused(db, step, inputs, backend=None, tolerance=1e-5):
    """The problems that ran, once all that the step asks for have winners. It checks the result."""
    wanted = step(*inputs)
    force(db, [], backend)
    force(db, run(step, inputs)[2], backend)
    outputs, tuned, missed = run(step, inputs)
    assert not missed, [dispatcher.current_table().choose(p).reason for p in missed]
    for got, want in zip(outputs, wanted, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        gap, size = (mx.linalg.norm(a.astype(mx.float32)).item() for a in (got - want, want))
        assert gap <= tolerance * size
    return tuned


class Cache:
    """The least that mlx-lm's attention needs: it keeps nothing, and has an array for an offset."""

    def __init__(self, offset):
        self.offset = offset

    def update_and_fetch(self, keys, values):
        return keys, values

    def make_mask(self, length, **_):
        return "causal"


def of_model(model, batch=1, length=3):
    def step(tokens, offset):
        return [model(tokens, cache=[Cache(offset) for _ in model.layers])]

    offset = mx.array(5) if batch == 1 else mx.arange(batch) + 2
    return step, [mx.arange(batch * length).reshape(batch, length), offset]


def summary(problems):
    """The count of each kind of launch, without sizes or dtypes."""
    told = Counter()
    for problem, count in problems.items():
        if problem.operation == "attention":
            continue
        if problem.operation == "rope":
            words = ["norm" * bool(problem.norm), "rope"]
        elif problem.operation == "post_norm":
            words = ["post-norm"]
        else:
            words = [
                "norm" * bool(problem.norm),
                f"{len(problem.widths)}w",
                *problem.epilogue.steps,
            ]
        told[" ".join(filter(None, words))] += count
    return dict(told)
