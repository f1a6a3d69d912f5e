"""Checks the gated delta rule's results, and its gradients, against float64."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from autotune.ops import accuracy
from autotune.ops.accuracy import Matrix, WrongResult, to_float64
from autotune.ops.gated_delta import stock
from autotune.ops.gated_delta.operands import SIGNATURE, Operands
from autotune.ops.gated_delta.problem import GatedDelta

# The rule treats each element of a value alike, and is linear in them. So a few sums of those
# elements, with random signs, check every result for a small part of the arithmetic.
_SUMS = 8
# Below this, a kernel that takes a gate's logarithm cannot give the gate's own gradient.
_SHUT = 1e-3


def verify(problem: GatedDelta, call: Operands, found: Sequence[mx.array]) -> float:
    """Give the worst relative error in norm of a candidate's results, or raise `WrongResult`."""
    like = call.arrays[:-2] if problem.gradient else [call.values, call.state]
    accuracy.check_shapes(found, [a.shape for a in like], *(a.dtype for a in like))
    # NumPy reads copies: on CUDA it would move arrays that are still to be timed to unified memory.
    ours, given = ([to_float64(array + 0) for array in each] for each in (found, call.arrays))
    if not all(np.isfinite(each).all() for each in ours):
        raise WrongResult("an element is not finite")
    pairs = (_gradient_pairs if problem.gradient else _result_pairs)(problem, given, ours)
    return max(accuracy.check_values(*pair, accuracy.LIMITS[problem.dtype]) for pair in pairs)


def _result_pairs(
    problem: GatedDelta, given: list[Matrix], found: list[Matrix]
) -> Iterator[tuple[Matrix, Matrix]]:
    size, group = problem.value_size, problem.value_heads // problem.key_heads
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (size, _SUMS)) / size**0.5
    keys, queries = (np.repeat(each, group, axis=2) for each in given[:2])
    mask = given[6] > 0 if problem.masked else np.ones(keys.shape[:2], bool)
    sums = given[2] @ signs, given[3], given[4], signs.T @ given[5]
    outputs, state = in_float64(problem, keys, queries, *sums, mask)
    yield found[0] @ signs, outputs
    yield signs.T @ found[1], state


def in_float64(problem: GatedDelta, *arrays: Any) -> tuple[Matrix, Matrix]:
    """Run the rule on a masked call's arrays, with a key and a query for each value head."""
    keys, queries, values, gates, rates, state, mask = arrays
    gates, kept = gates.reshape(*rates.shape, -1), mask[..., None, None]
    outputs = np.empty_like(values)
    for t in range(keys.shape[1]):
        new, _ = _step(state, keys[:, t], values[:, t], gates[:, t], rates[:, t])
        outputs[:, t] = _read(new, queries[:, t])
        state = np.where(kept[:, t, None], new, state)
    return outputs * kept if stock.runs_kernel(problem) else outputs, state


def _read(state: Matrix, vector: Matrix) -> Matrix:
    return (state @ vector[..., None])[..., 0]


def _outer(left: Matrix, right: Matrix) -> Matrix:
    return left[..., None] * right[..., None, :]


def _step(
    state: Matrix, key: Matrix, value: Matrix, gate: Matrix, rate: Matrix
) -> tuple[Matrix, Matrix]:
    """Give the state after one token, and the error that the token corrected."""
    decayed = state * gate[..., None, :]
    error = value - _read(decayed, key)
    return decayed + _outer(rate[..., None] * error, key), error


def _gradient_pairs(
    problem: GatedDelta, given: list[Matrix], found: list[Matrix]
) -> Iterator[tuple[Matrix, Matrix]]:
    """Compare every key head in some sequence, and some key head in every sequence."""
    batch, heads = len(given[0]), problem.key_heads

    def one_head(array: Matrix, is_state: bool, turn: int) -> Matrix:
        return np.split(array[turn % batch], heads, axis=0 if is_state else 1)[turn % heads]

    ours, wanted = [], []
    for turn in range(max(batch, heads)):
        own = [one_head(a, i in (5, 7), turn) for i, a in enumerate(given)]
        ours.append([one_head(a, i == 5, turn) for i, a in enumerate(found)])
        wanted.append(_gradients(*own))
        # A model's gates are exponentials, so its weights get a gate's gradient times that gate.
        for gradients in (ours[-1], wanted[-1]):
            gradients[3] = gradients[3] * np.where(own[3] < _SHUT, own[3], 1)
    for index in range(len(found)):
        yield np.array([each[index] for each in ours]), np.array([each[index] for each in wanted])


def _gradients(*arrays: Matrix) -> list[Matrix]:
    """Differentiate one key head of one sequence. A `d_` array is the gradient of its namesake."""
    keys, queries, values, gates, rates, first, d_outputs, d_state = arrays
    shape, gates = gates.shape, gates.reshape(*rates.shape, -1)
    states, errors = [first], []
    for token in zip(keys, values, gates, rates, strict=True):
        state, error = _step(states[-1], *token)
        states.append(state)
        errors.append(error)
    d_keys, d_queries, d_values, d_gates, d_rates = map(
        np.empty_like, (keys, queries, values, gates, rates)
    )
    for t in reversed(range(len(keys))):
        gate, rate = gates[t][:, None], rates[t][:, None]
        d_queries[t] = _read(states[t + 1].swapaxes(1, 2), d_outputs[t]).sum(0)
        d_state = d_state + _outer(d_outputs[t], queries[t])
        d_correction = _read(d_state, keys[t])
        d_values[t], d_rates[t] = rate * d_correction, (d_correction * errors[t]).sum(-1)
        by_writing = _read(d_state.swapaxes(1, 2), rate * errors[t])
        d_keys[t] = (by_writing - _read((states[t] * gate).swapaxes(1, 2), d_values[t])).sum(0)
        d_decayed = d_state - _outer(d_values[t], keys[t])
        d_gates[t] = (d_decayed * states[t]).sum(1).reshape(*gates[t].shape, -1).sum(-1)
        d_state = d_decayed * gate
    return [d_keys, d_queries, d_values, d_gates.reshape(shape), d_rates, d_state]


def hard_cases(problem: GatedDelta, call: Operands) -> Iterator[tuple[str, Operands]]:
    """Yield calls that share the problem's entry, and that ordinary operands would not try."""
    # A kernel that works in chunks divides by the gates, or takes their logarithms.
    if problem.gradient:
        yield "some gates of 0", call._replace(gates=mx.where(call.gates < 0.9, 0.0, call.gates))
    else:
        gates = mx.where(call.gates < 0.9, 0.0, 1.0)
        yield (
            "gates of 0 and 1, and rates up to 2",
            call._replace(gates=gates, rates=2 * call.rates),
        )
    longer = problem.at(2 * problem.size_range[1] + 7)
    if longer.key == problem.key:
        yield f"{longer.tokens} tokens", SIGNATURE.random(longer, 1)
    if problem.compiled.batch > 1:
        batch = 1 if problem.masked else 3
        yield f"a batch of {batch}", SIGNATURE.random(replace(problem, batch=batch), 2)
