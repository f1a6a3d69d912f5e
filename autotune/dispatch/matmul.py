"""Drop-in forms of MLX's products.

These bodies are the hot path: a model makes hundreds of calls a step. Each builds its key in
line and writes `Route.call` out, since one more Python call would cost a tenth of the whole. A key
holds as few shapes and dtypes as name the problem, since MLX makes a new object for each.
"""

from typing import Any

import mlx.core as mx

from autotune import stock
from autotune.dispatch import matmul_reading as reading
from autotune.dispatch.matmul_routes import NOT_ARRAYS, UNKNOWN_ARGUMENT, learn, routes
from autotune.ops.matmul.operands import Weight


def tuned_matmul(
    a: mx.array,
    b: mx.array,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    stream: Any = None,
) -> mx.array:
    """`mx.matmul`, through the winner for this shape if there is one.

    Args:
        transpose_a, transpose_b: Swap that operand's last two axes first. Prefer
            `tuned_matmul(x, w, transpose_b=True)` to passing `w.T`, whose layout must be assumed.
    """
    try:
        key = (a.shape, b.shape, a.dtype, type(b), transpose_a, transpose_b)
        route = routes.get(key)
    except (AttributeError, TypeError):
        route = NOT_ARRAYS
    route = route or learn(
        key, a, (b,), None, transpose_a, reading.matmul, a, b, transpose_a, transpose_b
    )
    if (run := route.run) is None:
        route.tally.fallback += 1
    elif stream is None and (hit := run(a, b)):
        route.tally.tuned += 1
        return hit[0]
    elif outputs := route.call(stream, a, b):
        return outputs[0]
    left = _transposed(a, stream) if transpose_a else a
    return stock.matmul(left, _transposed(b, stream) if transpose_b else b, stream=stream)


def tuned_addmm(
    c: mx.array,
    a: mx.array,
    b: mx.array,
    alpha: float = 1.0,
    beta: float = 1.0,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    stream: Any = None,
) -> mx.array:
    """`mx.addmm`, `alpha * (a @ b) + beta * c`, through the winner for this shape if any."""
    unit = type(alpha) in (int, float) and type(beta) in (int, float) and alpha == beta == 1
    try:
        key = (a.shape, c.ndim, b.shape, a.dtype, type(b), type(c), unit, transpose_a, transpose_b)
        route = routes.get(key)
    except (AttributeError, TypeError):
        route = NOT_ARRAYS
    route = route or learn(
        key, a, (b,), c, transpose_a, reading.addmm, c, a, b, unit, transpose_a, transpose_b
    )
    if (run := route.run) is None:
        route.tally.fallback += 1
    elif stream is None and (hit := run(a, b, c)):
        route.tally.tuned += 1
        return hit[0]
    elif outputs := route.call(stream, a, b, c):
        return outputs[0]
    left = _transposed(a, stream) if transpose_a else a
    right = _transposed(b, stream) if transpose_b else b
    return stock.addmm(c, left, right, alpha, beta, stream=stream)


def tuned_quantized_matmul(
    x: mx.array,
    w: mx.array,
    /,
    scales: mx.array,
    biases: mx.array | None = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    *more: Any,
    stream: Any = None,
    **others: Any,
) -> mx.array:
    """`mx.quantized_matmul`, through the winner for this shape and format if there is one.

    A call with an argument that a later MLX has added is left to MLX.
    """
    if more or others:
        UNKNOWN_ARGUMENT.fallback += 1
        known = (x, w, scales, biases, transpose, group_size, bits, mode)
        return stock.quantized_matmul(*known, *more, stream=stream, **others)
    try:
        types = (type(w), type(scales), type(biases))
        key = (x.shape, w.shape, x.dtype, types, transpose, group_size, bits, mode)
        route = routes.get(key)
    except (AttributeError, TypeError):
        route = NOT_ARRAYS
    if route is None:
        weight, settings = Weight(w, scales, biases), (transpose, group_size, bits, mode)
        route = learn(key, x, weight, None, False, reading.quantized, x, weight, *settings)
    arrays = (x, w, scales) if biases is None else (x, w, scales, biases)
    if (run := route.run) is None:
        route.tally.fallback += 1
    elif stream is None and (hit := run(*arrays)):
        route.tally.tuned += 1
        return hit[0]
    elif outputs := route.call(stream, *arrays):
        return outputs[0]
    return stock.quantized_matmul(
        x, w, scales, biases, transpose, group_size, bits, mode, stream=stream
    )


def _transposed(matrix: mx.array, stream: Any) -> mx.array:
    """As with `.T`, a vector is its own transpose."""
    if isinstance(matrix, mx.array) and matrix.ndim < 2:
        return matrix
    return mx.swapaxes(matrix, -1, -2, stream=stream)
