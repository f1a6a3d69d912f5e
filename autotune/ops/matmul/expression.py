"""Writes a product in stock MLX operations: the baseline, and the rule for every transform."""

from collections.abc import Callable, Sequence
from functools import partial
from math import pi, sqrt

import mlx.core as mx
import numpy as np

from autotune import stock
from autotune.ops.accuracy import to_numpy
from autotune.ops.matmul.operands import Operands, Weight, unflatten
from autotune.ops.matmul.problem import GLU_GATES, Matmul
from autotune.ops.norm import stock_norm
from autotune.ops.operation import Call

ACTIVATIONS: dict[str, Callable[[mx.array], mx.array]] = {
    "relu": lambda y: mx.maximum(y, 0),
    "gelu": lambda y: y * (1 + mx.erf(y / sqrt(2))) / 2,
    "gelu_tanh": lambda y: 0.5 * y * (1 + mx.tanh(sqrt(2 / pi) * (y + 0.044715 * y**3))),
    "silu": lambda y: y * mx.sigmoid(y),
    "relu2": lambda y: mx.square(mx.maximum(y, 0)),
}


def oriented(matrix: mx.array, letter: str) -> mx.array:
    """Give a stored matrix as it enters the product, given its letter of the layout."""
    return mx.swapaxes(matrix, -1, -2) if letter == "t" else matrix


def left(problem: Matmul, operands: Operands) -> mx.array:
    """Give x as it enters the product: oriented, and through its norm."""
    return stock_norm(problem, oriented(operands.x, problem.layout[0]), operands.norm)


def product(problem: Matmul, x: mx.array, weight: Weight) -> mx.array:
    """Multiply an already oriented `x` by one weight, with no epilogue."""
    if problem.quantization is None:
        return stock.matmul(x, oriented(weight.values, problem.layout[1]))
    return stock.quantized_matmul(
        x,
        weight.values,
        weight.scales,
        weight.biases,
        transpose=problem.layout == "nt",
        **problem.quantization.keywords,
    )


def finish(problem: Matmul, products: Sequence[mx.array], operands: Operands) -> list[mx.array]:
    """Apply the epilogue to the bare product of each weight."""
    biased = [
        y if weight.bias is None else y + weight.bias
        for y, weight in zip(products, operands.weights, strict=True)
    ]
    return _activate(problem, biased, operands.residual)


def evaluate(problem: Matmul, operands: Operands) -> list[mx.array]:
    """Compute the outputs in stock MLX, in the fewest launches."""
    if problem.extended:
        return in_float64(operands, problem.layout)
    x = left(problem, operands)
    if problem.quantization or not (problem.epilogue.bias or problem.op == "addmm"):
        return finish(problem, [product(problem, x, w) for w in operands.weights], operands)
    # MLX folds one addend into a dense product, which is how nn.Linear adds its bias.
    if problem.epilogue.bias:
        addends, residual = [weight.bias for weight in operands.weights], operands.residual
    else:
        addends, residual = [operands.residual], None
    sums = [
        stock.addmm(addend, x, oriented(weight.values, problem.layout[1]))
        for addend, weight in zip(addends, operands.weights, strict=True)
    ]
    return _activate(problem, sums, residual)


def _activate(problem: Matmul, sums: list[mx.array], residual: mx.array | None) -> list[mx.array]:
    if gate := GLU_GATES.get(problem.epilogue.activation or ""):
        return [ACTIVATIONS[gate](sums[0]) * sums[1]]
    if problem.epilogue.activation:
        sums = [ACTIVATIONS[problem.epilogue.activation](y) for y in sums]
    return sums if residual is None else [y + residual for y in sums]


def split_float64(values: np.ndarray) -> list[mx.array]:
    """Give the (high, low) pair of float32 arrays whose sum is nearest to `values`."""
    high = values.astype(np.float32)
    low = np.subtract(values, high, out=np.zeros_like(values), where=np.isfinite(high))
    return [mx.array(high), mx.array(low.astype(np.float32))]


def in_float64(operands: Operands, layout: str) -> list[mx.array]:
    """Compute an extended product at once in NumPy, since no GPU stream has float64."""
    weight = operands.weights[0]
    pairs = ((operands.x, operands.x_low), (weight.values, weight.low))
    a, b = (
        np.add(*(to_numpy(oriented(part, letter)) for part in pair), dtype=np.float64)
        for pair, letter in zip(pairs, layout, strict=True)
    )
    return split_float64(np.asarray(a @ b))


def stock_call(problem: Matmul) -> Call:
    """Give the call in stock MLX. One that a program makes costs the host no more than its own."""
    if problem.op in ("linear", "extended_matmul"):
        return lambda *arrays: evaluate(problem, unflatten(problem, arrays))
    if packing := problem.quantization:
        product = partial(
            stock.quantized_matmul, transpose=problem.layout == "nt", **packing.keywords
        )
        return lambda *arrays: [product(*arrays)]
    first, second = problem.layout[0], problem.layout[1]
    if problem.op == "addmm":
        return lambda x, w, addend: [stock.addmm(addend, oriented(x, first), oriented(w, second))]
    return lambda x, w: [stock.matmul(oriented(x, first), oriented(w, second))]


def assemble(problem: Matmul, calls: Sequence[Call]) -> Call:
    """Build a fused problem's call from one call for each of its `parts`."""
    folded = problem.parts[0].epilogue.bias

    def call(*arrays: mx.array) -> list[mx.array]:
        operands = unflatten(problem, arrays)
        bare = tuple(weight._replace(bias=None) for weight in operands.weights)
        inner, outer = (operands.weights, bare) if folded else (bare, operands.weights)
        x = stock_norm(problem, operands.x, operands.norm)
        products = [
            part(*Operands(x, (weight,)).arrays)[0]
            for part, weight in zip(calls, inner, strict=True)
        ]
        return finish(problem, products, operands._replace(weights=outer))

    return call
