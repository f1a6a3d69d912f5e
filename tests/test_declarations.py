"""What is derived from an operation's declared fields and arrays, for every operation."""

from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import pytest

from autotune import AutotuneError
from autotune.ops import registry
from autotune.ops.arrays import Array, Signature
from autotune.ops.attention.problem import Attention
from autotune.ops.fields import Declared
from autotune.ops.matmul.problem import Epilogue, Matmul
from tests.cuda.cards import H100

STACKED = Matmul(3, 16, 32, batch=6, epilogue=Epilogue(residual=True))
EXAMPLES = [STACKED, *(p for operation in registry.every().values() for p in operation.examples)]
every_example = pytest.mark.parametrize("problem", EXAMPLES, ids=str)


class Node(NamedTuple):
    """All that a compiler's graph knows of an array."""

    shape: tuple
    dtype: mx.Dtype


def nodes(problem):
    return [Node(a.shape, a.dtype) for a in registry.of(problem).inputs(problem, 0).arrays]


def matches(problem, arrays):
    operation = registry.of(problem)
    return operation.matches(problem, operation.unflatten(problem, arrays))


@every_example
def test_a_problem_is_read_back_from_its_record_and_its_text(problem):
    record = problem.to_record()
    assert registry.from_record(record) == problem
    cells = {n: "+".join(map(str, v)) if type(v) is list else v for n, v in record.items()}
    text = ",".join(f"{n}={v}".lower() for n, v in cells.items() if n != "op" and record[n] != [])
    assert registry.from_text(f"{problem.operation}:{text}", {}) == problem


@every_example
def test_every_field_refuses_a_value_of_another_type(problem):
    for name in problem.record_keys():
        with pytest.raises(AutotuneError, match=f"(?i){name[:3]}"):
            registry.from_record(problem.to_record() | {name: {}})


def test_a_field_with_no_check_cannot_be_declared():
    @dataclass(frozen=True)
    class Careless(Declared):
        width: int

    with pytest.raises(TypeError, match="width declares no check"):
        Careless(1)


@pytest.mark.parametrize(
    ("operation", "key"),
    [
        ("rope", "rope/256/5/2/128/128/bfloat16/False/1e-06"),
        ("post_norm", "post_norm/256/2560/1e-06/bfloat16"),
        ("router", "router/64/128/8/bfloat16/normalized/False/gating:softmax"),
    ],
)
def test_a_derived_key_keeps_its_released_spelling(operation, key):
    assert registry.every()[operation].examples[0].key == key


def test_an_exports_columns_keep_their_released_order():
    assert " ".join(Matmul(1, 2, 3, norm=0.5).to_record()) == (
        "m n k dtype layout bits group_size mode batch op "
        "bias activation residual group precision norm"
    )


@every_example
def test_shapes_and_dtypes_alone_show_which_sizes_share_an_entry(problem):
    assert registry.of(problem).unflatten(problem, given := nodes(problem)).arrays == given
    assert all(matches(problem, nodes(problem.at(size))) for size in problem.size_range)
    assert not matches(problem, nodes(problem.at(2 * problem.size_range[1])))


@every_example
def test_one_wrong_array_does_not_match(problem):
    given = nodes(problem)
    for i, (shape, dtype) in enumerate(given):
        for wrong in (Node(shape, mx.int8), Node((*shape[:-1], 2 * shape[-1] + 1), dtype), 1.0):
            assert not matches(problem, [*given[:i], wrong, *given[i + 1 :]])
    with pytest.raises(ValueError, match="arrays"):
        matches(problem, [*given, given[0]])


@pytest.mark.parametrize(
    ("left", "right", "paired"),
    [((2, 3), (2, 3), True), ((1, 6), (6,), True), ((6,), (1, 6), False), ((2, 3), (3, 2), False)],
)
def test_stacks_match_only_where_they_pair_one_to_one(left, right, paired):
    shapes = (*left, 3, 32), (*right, 16, 32), (*left, 3, 16)
    assert matches(STACKED, [Node(shape, mx.bfloat16) for shape in shapes]) == paired


@every_example
def test_new_operands_take_over_the_weights_and_nothing_else(problem):
    operation = registry.of(problem)
    first = operation.inputs(problem, 0)
    pairs = zip(first.arrays, operation.inputs(problem, 1, first).arrays, strict=True)
    shared = [old for old, new in pairs if old is new]
    weights = [part for weight in getattr(first, "weights", ()) for part in weight]
    if isinstance(problem, Attention):
        weights = [
            a for c in (first.keys, first.values) for a in (c if isinstance(c, tuple) else [c])
        ]
    assert [id(a) for a in shared] == [id(a) for a in weights if a is not None]


def test_a_dense_copy_of_a_sliced_cache_is_not_taken_over():
    """Stock picks a slower kernel for keys that are no slice of a longer buffer."""
    problem = Attention(2, 1, 8, 40)
    operation = registry.of(problem)
    copy = operation.unflatten(problem, [a + 0 for a in operation.inputs(problem, 0).arrays])
    [keys] = operation.inputs(problem, 1, copy).keys
    assert keys is not copy.keys[0]


@every_example
def test_stock_runs_as_it_is_timed_and_as_it_is_warmed_up(problem):
    operation = registry.of(problem)
    for each in filter(None, (problem, operation.cuda_warmup(problem, H100))):
        operands = operation.inputs(each, 0)
        assert operation.matches(each, operands)
        if each.traceable:
            found = operation.baseline(each, H100)(*operands.arrays)
            assert found[0].shape == operation.stock_call(each)(*operands.arrays)[0].shape


def test_axes_of_one_name_are_equal_within_an_array_too():
    square = Signature(lambda problem: (Array(("m", "m"), problem.dtype),))
    shapes = (20, 20), (21, 20), (20, 21)
    found = [square.matches(Matmul(30, 8, 8), (Node(shape, mx.bfloat16),)) for shape in shapes]
    assert found == [True, False, False]
