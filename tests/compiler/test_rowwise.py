"""The kernels that run a short program over rows, and the rule that finds such programs."""

import random
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import pytest

from autotune import backends
from autotune.compiler import capture
from autotune.compiler.passes import fusing
from autotune.errors import AutotuneError
from autotune.families import registry
from autotune.ops import accuracy
from autotune.ops.rowwise.operation import OPERATION, Operands
from autotune.ops.rowwise.problem import Operator, Read, Rowwise, Step
from tests.compiler import steps
from tests.cuda import cards
from tests.metal.conftest import backend  # noqa: F401

GATED, NORMED, *_ = OPERATION.examples
# Several groups share each row of the first, and each thread has several columns of the second.
LONG = replace(GATED, tokens=2, width=1100, reads=(0, 1, 1100, 0, 1, 0, 1, 2200, 1100, 1))
LONG_NORM = Rowwise.of(2, 2100, "bfloat16", [Read(1, 1, 2100, 0, 1)], NORMED.each_step[:1])
every_problem = pytest.mark.parametrize("problem", [*OPERATION.examples, LONG, LONG_NORM], ids=str)


def check(problem, device):
    [family] = registry.serving(device.name, "rowwise").values()
    plan, operands = family.plan(problem.compiled, {}, device), OPERATION.inputs(problem, 0, None)
    moved = OPERATION.unflatten(problem, accuracy.misaligned(operands.arrays))
    for case in (moved, *dict(OPERATION.hard_cases(problem, operands)).values()):
        assert OPERATION.verify(problem, case, plan(case)) < 1e-3


@every_problem
@pytest.mark.parametrize("where", cards.WHERE)
def test_cuda(problem, where):
    check(problem, cards.running(where))


@cards.needs_linux
def test_nvrtc_compiles_it(tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_AUTOTUNE_CACHE", str(tmp_path))
    for problem in OPERATION.examples:
        registry.for_backend("cuda")["cuda_rowwise"].plan(problem.compiled, {}, cards.A100)
    assert len(list(tmp_path.rglob("*.cubin"))) == len(OPERATION.examples)


@every_problem
@pytest.mark.metal
def test_metal(problem, backend):  # noqa: F811
    check(problem, backend)


@every_problem
def test_stock_passes_and_other_rows_fail(problem):
    operands, call = OPERATION.inputs(problem, 0, None), OPERATION.stock_call(problem)
    assert OPERATION.verify(problem, operands, call(*operands.arrays)) < 8e-3
    first, *others = operands.inputs
    with pytest.raises(accuracy.WrongResult):
        OPERATION.verify(problem, operands, call(mx.roll(first, 1), *others))
    with pytest.raises(accuracy.WrongResult):
        OPERATION.verify(problem, operands, [call(*operands.arrays)[0] * float("nan")])


def test_a_norm_with_another_epsilon_fails():
    other = Rowwise.of(2, 2100, "bfloat16", LONG_NORM.each_read, [Step(Operator.NORM, 0, bits=1)])
    cases = dict(OPERATION.hard_cases(LONG_NORM, OPERATION.inputs(LONG_NORM, 0, None)))
    small = cases["rows that the epsilon outweighs"]
    assert isinstance(small, Operands)
    with pytest.raises(accuracy.WrongResult):
        OPERATION.verify(LONG_NORM, small, OPERATION.stock_call(other)(*small.arrays))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"reads": []}, "1 to 8 reads"),
        ({"reads": [0, 1, 40]}, "five for each"),
        ({"reads": [0, 1, 40, -1, 1]}, "whole numbers"),
        ({"steps": [4, 0, 0, 0, "0); evil("]}, "whole numbers"),
        ({"reads": [0, 1, 40, 0, 1, 0, 1, 80, 41, 1]}, "past its length"),
        ({"steps": [4, 2, 0, 0, 0]}, "0 or 1"),
        ({"steps": [14, 0, 0, 0, 0]}, "unknown operator"),
        ({"steps": [8, 0, 0, 2, 0]}, "later value"),
        ({"steps": [7, 0, 0, 1, 0]}, "same for every row"),
    ],
)
def test_a_bad_program_is_named(change, cause):
    with pytest.raises(AutotuneError, match=cause):
        Rowwise.from_record(GATED.to_record() | change)


@pytest.fixture
def found(db, monkeypatch):
    """Fuse a function of a product's result, which another product reads. Give its programs."""
    steps.add_stock_like_families(monkeypatch)
    family = replace(steps.STOCK_LIKE[0], name="as_stock_rowwise", operation="rowwise")
    monkeypatch.setitem(registry.for_backend(backends.current().name), family.name, family)
    mx.random.seed(0)
    weight = mx.random.normal((48, 16))

    def run(between, rows=(2, 3)):
        x = mx.random.normal((*rows, 16))
        last = mx.random.normal((8, between(x @ weight.T).shape[-1]))
        mx.eval(weight, x, last)
        tuned = steps.fused(db, lambda x: [between(x @ weight.T) @ last.T], [x], tolerance=5e-3)
        return sorted((p for p in tuned.elements() if p.operation != "matmul"), key=str)

    return run


def norm(x):
    return mx.fast.rms_norm(x, None, 1e-6)


def gated(y):
    first, second = mx.split(y.reshape(*y.shape[:2], 3, 16), 2, -1)
    return first.flatten(2) * mx.sigmoid(second.flatten(2))


SCALE = mx.array([0.5 + i / 48 for i in range(48)])


@pytest.mark.parametrize(
    ("between", "wanted"),
    [
        (gated, ["18x8 rowwise float32 sigmoid(1) multiply(0,2)"]),
        (lambda y: y[..., 8:40:2], ["6x16 rowwise float32 copy"]),
        (lambda y: y[1:], []),
        (lambda y: y * y[..., :1], ["6x48 rowwise float32 multiply(0,1)"]),
        (
            lambda y: (mx.fast.rms_norm(y, SCALE, 1e-6) + y) * SCALE[:1],
            ["6x48 rowwise float32 weighted_norm(0,1) add(3,0) multiply(4,2)"],
        ),
        (
            lambda y: mx.fast.rms_norm(y, SCALE, 1e-6) + y,
            ["6x48 post-norm float32 norm=1e-06 residual"],
        ),
        (
            lambda y: norm(norm(y).reshape(2, 3, 4, 12)).flatten(2),
            ["24x12 rowwise float32 norm(0)", "6x48 rowwise float32 norm(0)"],
        ),
        (lambda y: mx.erf(y * 2) * 3, []),
    ],
    ids=[
        "gate",
        "gaps",
        "no gaps",
        "broadcast",
        "sandwich",
        "post-norm",
        "two widths",
        "MLX's kernel",
    ],
)
def test_what_lies_between_two_products(found, between, wanted):
    assert list(map(str, found(between))) == wanted


def test_one_entry_serves_every_small_step_and_no_prompt(found):
    def between(y):
        return norm(y) * SCALE * mx.sigmoid(y[..., :1])

    assert len({p.key for rows in ((1, 1), (1, 4), (5, 1)) for p in found(between, rows)}) == 1
    assert not found(between, (1, 1025))


def test_a_long_program_is_cut(found):
    def between(y):
        for _ in range(20):
            y = mx.tanh(y)
        return y

    assert sorted(len(p.each_step) for p in found(between)) == [4, 16]


def test_only_what_will_be_left_is_asked_for(db, found):
    """The norm and the activation belong to products that have no winner yet."""
    layer = nn.Linear(48, 48, bias=False)
    mx.eval(layer.weight)
    steps.force(db, [])
    graph = steps.graph_of(
        lambda x: [mx.tanh(nn.silu(layer(mx.fast.rms_norm(x, SCALE, 1e-6))))], [mx.ones((2, 48))]
    )
    assert graph.of_kind(capture.RMS_NORM)
    missed = fusing.fuse(graph, fusing.general_rules()).missed
    assert [p.kind for p in missed if p.operation == "rowwise"] == ["rowwise float32 tanh(0)"]


def random_view(draw, y):
    kind = draw.choice(["slice", "split", "reshape", "broadcast"])
    axis = draw.randrange(y.ndim)
    size = y.shape[axis]
    if kind == "slice":
        window = slice(draw.randrange(size), None, draw.choice([1, 1, 2, -1]))
        return y[(slice(None),) * axis + (window,)]
    if kind == "split" and size > 1:
        return draw.choice(mx.split(y, [draw.randrange(1, size)], axis))
    if kind == "broadcast":
        return mx.broadcast_to(y[..., None, :], (*y.shape[:-1], 2, y.shape[-1]))
    return y.reshape(-1, draw.choice([n for n in range(1, 13) if y.size % n == 0]))


def test_random_views_and_steps_keep_their_result(found):
    def between(seed, y):
        draw = random.Random(seed)
        for _ in range(3):
            y = random_view(draw, y)
            y = draw.choice([mx.tanh, norm, lambda y: y - 2 * y[..., :1], lambda y: y])(y)
        return y.reshape(-1, y.shape[-1])

    programs = [found(lambda y, seed=seed: between(seed, y)) for seed in range(25)]
    assert sum(map(bool, programs)) > 15
