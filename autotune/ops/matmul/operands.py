"""Declares the arrays of a product, and draws its weights."""

from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

import mlx.core as mx

from autotune.backends.backend import Shape
from autotune.errors import AutotuneError
from autotune.ops.arrays import Array, Axes, Free, Joint, Random, Signature, flatten, normal, reused
from autotune.ops.formats import DTYPES
from autotune.ops.matmul.problem import DRAWN_ELEMENTS, Matmul
from autotune.ops.norm import norm_weight
from autotune.ops.problem import cdiv


class Weight(NamedTuple):
    """A right-hand operand as stored: NxK for a layout that ends in "t", else KxN.

    `scales` and `biases` belong to the quantized format, `bias` to the epilogue, and `low` to
    extended precision.
    """

    values: mx.array
    scales: mx.array | None = None
    biases: mx.array | None = None
    bias: mx.array | None = None
    low: mx.array | None = None


class Operands(NamedTuple):
    """Every array of one call.

    `x` is (..., M, K), or KxM for a layout that starts with "t". With a batch, `x` and the
    weight have the same leading dimensions. Without one, those of `x` fold into M. `norm` is
    the weight of an RMSNorm, of length K.
    """

    x: mx.array
    weights: tuple[Weight, ...]
    residual: mx.array | None = None
    x_low: mx.array | None = None
    norm: mx.array | None = None

    @property
    def arrays(self) -> list[mx.array]:
        return flatten(self)


def row_shape(problem: Matmul, x: mx.array) -> Shape:
    """Give the dimensions of an output before its last."""
    shape = tuple(x.shape)
    return (*shape[:-2], shape[-1]) if problem.layout[0] == "t" else shape[:-1]


def row_count(problem: Matmul, x: mx.array) -> int:
    """Give M of this call, which may be any in the problem's range."""
    return prod(row_shape(problem, x)) // problem.batch


def output_shapes(problem: Matmul, x: mx.array) -> list[Shape]:
    return [(*row_shape(problem, x), width) for width in problem.output_widths]


def declare_weight(problem: Matmul, width: int, *stack: int | str) -> Weight:
    """Declare one weight. `stack` holds the axes that come before each matrix's two."""
    rows, columns = (width, problem.k) if problem.layout[1] == "t" else (problem.k, width)
    bias = Array((width,), problem.dtype) if problem.epilogue.bias else None
    if (packing := problem.quantization) is None:
        values = Array((*stack, rows, columns), problem.dtype)
        return Weight(values, bias=bias, low=values if problem.extended else None)
    packed = Array((*stack, rows, columns * packing.bits // 32), "uint32")
    groups = (*stack, rows, columns // packing.group_size)
    scales = Array(groups, problem.dtype if packing.affine else "uint8")
    return Weight(packed, scales, scales if packing.affine else None, bias)


def declare(problem: Matmul) -> Operands:
    """Declare the arrays, drawn so that the product has about unit variance."""
    dtype, transposed, batched = problem.dtype, problem.layout[0] == "t", problem.batch > 1
    stacks, batch = ([Free("stacks", (problem.batch,))], ["*batch"]) if batched else ([], [])
    rows = "m" if batched or transposed else "*m"
    shape: Axes = (*stacks, problem.k, rows) if transposed else (*stacks, rows, problem.k)
    weights = [
        Joint(declare_weight(problem, width, *batch), reused(partial(draw_weight, problem, width)))
        for width in problem.widths
    ]
    return Operands(
        Array(shape, dtype, _uneven_rows if problem.norm else normal()),
        tuple(weights),  # type: ignore[arg-type]
        Array((*stacks, rows, problem.n), dtype) if problem.epilogue.residual else None,
        Array(shape, dtype, _low_share) if problem.extended else None,
        norm_weight(problem, problem.k),
    )


def check_stacks(left: Shape, right: Shape) -> None:
    # Leading axes of length 1 on the left alone, as in (1, H, M, K) by (H, N, K), change nothing.
    if left != (1,) * (len(left) - len(right)) + right:
        raise AutotuneError("the operands are stacks of matrices that do not pair up one to one")


def _problem_of(problem: Matmul, m: int | Shape, stacks: Shape = (), batch: Shape = ()) -> Matmul:
    check_stacks(stacks, batch)
    return replace(problem, m=m if isinstance(m, int) else prod(m), batch=prod(batch))


def _finish(drawn: Operands) -> Operands:
    return drawn if drawn.x_low is None else drawn._replace(x_low=drawn.x * drawn.x_low)


SIGNATURE = Signature(declare, _problem_of, _finish)
unflatten, random_operands = SIGNATURE.unflatten, SIGNATURE.random


def _uneven_rows(random: Random) -> mx.array:
    """Draw rows of many sizes. Equal ones would hide a norm that was left out or misplaced."""
    sizes = mx.random.uniform(0.1, 4, (*random.shape[:-1], 1), key=mx.random.split(random.key)[0])
    return normal()(random) * sizes.astype(random.dtype)


def _low_share(random: Random) -> mx.array:
    """Draw what a high part is multiplied by to give its low part."""
    return mx.random.uniform(-(2.0**-25), 2.0**-25, random.shape, key=random.key)


def draw_weight(problem: Matmul, width: int, random: Random) -> Weight:
    """Draw a weight that has the leading dimensions of `random.shape`."""
    keys = mx.random.split(random.key, 3)
    dtype, packing = DTYPES[problem.dtype], problem.quantization
    rows, columns = random.shape[:-1], problem.k if problem.layout[1] == "t" else width
    # Drawn whole, in float32, a large one would take twenty times the memory of its 4-bit form.
    # Its rows are picked at random from a piece, so that reading the wrong row still shows.
    count = min(prod(rows), cdiv(DRAWN_ELEMENTS, columns))
    # On the CPU, mx.quantize fails on nvfp4 unless it has an even number of groups.
    piece = Random((count + count % 2, columns), dtype, keys[0], random.seed)
    values = normal(problem.k**-0.5)(piece)
    low = values * _low_share(piece._replace(key=keys[1])) if problem.extended else None
    weight = (
        Weight(*mx.quantize(values, **packing.keywords)) if packing else Weight(values, low=low)
    )
    picks = mx.random.randint(0, count, rows, key=keys[2])

    def whole(part: mx.array) -> mx.array:
        if count < prod(rows):
            return mx.take(part, picks, axis=0)
        return part[:count].reshape(*rows, -1)

    weight = Weight._make(None if part is None else whole(part) for part in weight)
    bias = mx.random.normal((width,), key=keys[1]).astype(dtype) if problem.epilogue.bias else None
    return weight._replace(bias=bias)
