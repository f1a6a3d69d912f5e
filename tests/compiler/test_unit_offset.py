"""A norm that scales by `1 + weight`: its problems, its kernels, and the rules that find it."""

from dataclasses import replace

import mlx.core as mx
import pytest

from autotune.backends import sources
from autotune.errors import AutotuneError
from autotune.families import registry
from autotune.ops import accuracy
from autotune.ops import registry as operations
from autotune.ops.append.problem import Append
from autotune.ops.matmul.problem import Matmul
from autotune.ops.norm import without_offset
from autotune.ops.post_norm.problem import PostNorm
from autotune.ops.rope.problem import Rope
from autotune.ops.router.problem import Router
from autotune.results import Config
from autotune.search import hints, selfcheck
from autotune.store.database import open_store
from autotune.store.exchange import read_export
from autotune.workloads.rows import problem_of
from tests import winners
from tests.command import here
from tests.compiler import steps
from tests.cuda import cards
from tests.metal.conftest import backend  # noqa: F401

EXAMPLES = {
    problem.operation: problem
    for operation in operations.every().values()
    for problem in operation.examples
    if without_offset(problem) != problem
}
every_example = pytest.mark.parametrize("problem", EXAMPLES.values(), ids=str)
# K ends within a load. The weights past it read as 0, and so become 1.
RAGGED = Matmul(9, 33, 515, "float16", norm=0.25, unit_offset=True)
WIDE = PostNorm(2, 70, 1e-6, "float32", unit_offset=True)
ROWWISE = [("rope", EXAMPLES["rope"]), ("post_norm", EXAMPLES["post_norm"]), ("post_norm", WIDE)]
SHARED = [*ROWWISE, ("append", EXAMPLES["append"]), ("router_product", EXAMPLES["router"])]
CUDA = [("skinny", EXAMPLES["matmul"]), ("skinny", RAGGED), *SHARED]
METAL = [("quantized_gemv", EXAMPLES["matmul"]), ("skinny_mma", RAGGED), *SHARED]


def plan_of(name, problem, device):
    family = registry.for_backend(device.name)[f"{device.name}_{name}"]
    config = selfcheck.first_config(family, problem, device)
    return family.plan(problem.compiled, config.params, device)


def with_norm_weights(operands, change):
    names = ("norm", "query_norm", "key_norm", "weight")
    return operands._replace(
        **{name: change(getattr(operands, name)) for name in names if name in operands._fields}
    )


def check(name, problem, device):
    operation, plan = operations.of(problem), plan_of(name, problem, device)
    operands = with_norm_weights(
        operation.signature.random(problem, 0), lambda w: mx.clip(w, -0.5, 1)
    )
    moved = operation.unflatten(problem, accuracy.misaligned(operands.arrays))
    for case in (operands, moved):
        operation.verify(problem, case, plan(case))
    # In this range the subtraction is exact. These are other weights with the same rounded sums.
    rounded = with_norm_weights(operands, lambda w: (1 + w) - 1)
    assert not all(map(mx.array_equal, operands.arrays, rounded.arrays))
    assert mx.array_equal(plan(operands)[0], plan(rounded)[0])
    if problem.operation == "router":
        assert mx.array_equal(plan(operands)[2], plan(rounded)[2])


@pytest.mark.parametrize(("name", "problem"), CUDA, ids=str)
@pytest.mark.parametrize("where", cards.WHERE)
def test_cuda_adds_one_and_rounds_the_sum(where, name, problem):
    check(name, problem, cards.running(where))


@pytest.mark.parametrize(("name", "problem"), METAL, ids=str)
@pytest.mark.metal
def test_metal_adds_one_and_rounds_the_sum(backend, name, problem):  # noqa: F811
    check(name, problem, backend)


@cards.needs_linux
@pytest.mark.slow
@pytest.mark.parametrize(("name", "problem"), CUDA, ids=str)
def test_nvrtc_compiles_it(name, problem, tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_AUTOTUNE_CACHE", str(tmp_path))
    plan_of(name, problem, cards.H100)
    assert {path.read_bytes()[:4] for path in tmp_path.rglob("*.cubin")} == {b"\x7fELF"}


def test_no_other_kernel_holds_a_trace_of_it():
    """Their digests would change with the offset's code, and stored winners would go stale."""
    families = (f for name in ("cuda", "metal") for f in registry.for_backend(name).values())
    for file in {file for family in families for file in family.sources}:
        assert "PLUS_OFFSET" not in sources.read(file), file


@every_example
def test_stock_is_the_plain_problem_given_the_sum(problem):
    operation, plain = operations.of(problem), without_offset(problem)
    operands = operation.signature.random(problem, 0)
    found = operation.stock_call(problem)(*operands.arrays)
    operation.verify(problem, operands, found)
    summed = with_norm_weights(operands, lambda w: 1 + w)
    assert all(map(mx.array_equal, found, operation.stock_call(plain)(*summed.arrays)))
    with pytest.raises(accuracy.WrongResult):
        operation.verify(problem, operands, operation.stock_call(plain)(*operands.arrays))


@every_example
def test_it_is_spelled_only_where_it_is_set(problem):
    plain = without_offset(problem)
    assert problem.key == f"{plain.key}/unit_offset:True"
    assert problem.to_record() == plain.to_record() | {"unit_offset": True}
    assert str(problem).replace(" unit-offset", "") == str(plain) != str(problem)
    assert "unit_offset" not in plain.to_record()
    assert problem.parts == plain.parts


def test_it_is_read_from_a_workload_and_survives_an_export(db, tmp_path):
    row, notes = {"m": "9", "n": "33", "k": "515", "dtype": "float16", "norm": "0.25"}, []
    assert problem_of(row | {"unit_offset": "TRUE"}, {}, notes.append) == RAGGED
    assert problem_of(row | {"unit_offset": "false"}, {}, notes.append) == without_offset(RAGGED)
    assert not notes
    problems = {*EXAMPLES.values(), *map(without_offset, EXAMPLES.values())}
    winners.store(db, *map(winners.made_up, problems))
    here("export", file := tmp_path / "results.json")
    assert {entry.problem for entry in read_export(file).winners} == problems


@pytest.mark.parametrize(
    "problem", [Matmul(1, 8, 8), Rope(1, 1, 1, 8, 8), Append(1, 1, 8, 8), Router(1, 4, 2)], ids=str
)
def test_it_is_refused_without_a_norm(problem):
    with pytest.raises(AutotuneError, match="unit_offset belongs to a norm"):
        replace(problem, unit_offset=True)


def normed_block(scale, dtype):
    """A norm before a product, and one after it."""
    mx.random.seed(0)
    x, w, matrix = (mx.random.normal(shape).astype(dtype) for shape in ((2, 16), (16,), (16, 16)))

    def step(x, w, matrix):
        y = mx.fast.rms_norm(x, scale(w), 1e-6) @ matrix.T
        return [x + mx.fast.rms_norm(y, scale(w), 1e-6)]

    return step, [x, w, matrix]


@pytest.mark.parametrize(
    ("scale", "offsets"),
    [
        (lambda w: 1.0 + w, [True, True]),
        (lambda w: w + 1, [True, True]),
        (lambda w: 2 + w, [False, False]),
        (lambda w: 1 - w, [False, False]),
        (lambda w: w + w, [False, False]),
        (lambda w: (1 + w.astype(mx.float32)).astype(w.dtype), [False, False]),
        # The first norm's dtypes are mixed. It gives float32, so the second's are not.
        (lambda w: 1 + w.astype(mx.float32), [True]),
    ],
    ids=["1 + w", "w + 1", "2 + w", "1 - w", "w + w", "a cast after the sum", "a wider weight"],
)
def test_only_a_sum_with_one_in_the_norms_dtype_is_folded(db, monkeypatch, scale, offsets):
    steps.add_stock_like_families(monkeypatch)
    tuned = steps.fused(db, *normed_block(scale, mx.bfloat16), tolerance=0)
    assert [p.unit_offset for p in tuned if p.norm] == offsets


@every_example
def test_a_search_starts_from_the_winners_without_it(db, monkeypatch, problem):
    config = Config.of("any", {"tile": 3})
    winner = replace(winners.made_up(without_offset(problem), backend=cards.H100), config=config)
    winners.ship(monkeypatch, winner)
    with open_store(db) as store:
        own, other = (hints.History(store, card.device) for card in (cards.H100, cards.A100))
        assert hints.gather(problem, own).shipped == config
        assert hints.gather(problem, other).others == (config,)
        other.add(winner)
        assert hints.gather(problem, other).lent == (config,)
