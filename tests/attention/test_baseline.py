"""What a kernel is raced against is what mlx-lm would have run, judged by its graph."""

import io
import re
from collections import Counter
from dataclasses import replace

import mlx.core as mx
import pytest

from autotune import backends, stock
from autotune.backends import chips
from autotune.measure.harness import Harness
from autotune.measure.measurer import Measurer
from autotune.ops import registry
from autotune.ops.append.problem import Append
from autotune.ops.attention.problem import Attention
from autotune.ops.formats import Quantization
from tests.cuda.cards import H100
from tests.metal.device import described

cache = pytest.importorskip("mlx_lm.models.cache")
base = pytest.importorskip("mlx_lm.models.base")

Q8 = Quantization(8, 64)
BOUNDED = Attention(4, 2, 64, 300, dtype="float32", causal=True, bounded=True)
STEP = Append(4, 2, 64, 300, dtype="float32", causal=True, dims=64, norm=1e-6)
VIEWS = {"Slice", "Reshape", "Flatten", "Unflatten", "Transpose", "ExpandDims", "Broadcast"}
both_gpus = pytest.mark.parametrize("backend", [described(), H100], ids=lambda b: b.name)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with mx.stream(mx.cpu):
        yield


@pytest.fixture
def attended(monkeypatch):
    """The shapes and the kind of mask of each call of MLX's attention."""
    calls, own = [], stock.attention

    def noting(*arrays, mask=None, window_size=-1, **others):
        calls.append(([a.shape for a in arrays], getattr(mask, "shape", mask), window_size))
        return own(*arrays, mask=mask, window_size=window_size, **others)

    monkeypatch.setattr(stock, "attention", noting)
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", noting)
    return calls


def launches(*outputs):
    mx.export_to_dot(graph := io.StringIO(), *outputs)
    return Counter(
        name for name in re.findall(r'label ="(\w+)', graph.getvalue()) if name not in VIEWS
    )


def drawn(problem):
    operands = registry.of(problem).inputs(problem, 0)
    mx.eval(operands.arrays)
    return operands


def baseline(problem, backend, operands):
    return registry.of(problem).baseline(problem, backend)(*operands.arrays)


def holding(keys, values, length):
    held = cache.KVCache()
    held.keys, held.values, held.offset = keys + 0, values + 0, length
    mx.eval(held.keys, held.values)
    return held


def mask_for(held, problem):
    return base.create_attention_mask(mx.zeros((1, problem.rows)), held)


@both_gpus
@pytest.mark.parametrize("change", [{}, {"rows": 4}, {"batch": 3}, {"sinks": True}], ids=str)
def test_append_is_raced_against_a_step_of_mlx_lms_cache(backend, change, attended):
    problem = replace(STEP, causal=True, **change)
    call = drawn(problem)
    held = holding(call.keys, call.values, problem.keys - problem.rows)
    mask, shape = mask_for(held, problem), (problem.batch, problem.rows, -1, 64)
    how = {"traditional": False, "base": None, "scale": 1.0, "freqs": call.freqs}
    queries, keys = (
        mx.fast.rope(
            mx.fast.rms_norm(rows.reshape(shape), weight, 1e-6).swapaxes(1, 2),
            64,
            offset=call.offsets,
            **how,
        )
        for rows, weight in ((call.queries, call.query_norm), (call.new_keys, call.key_norm))
    )
    fetched = held.update_and_fetch(keys, call.new_values.reshape(shape).swapaxes(1, 2))
    wanted = base.scaled_dot_product_attention(
        queries, *fetched, held, problem.scale, mask, call.sinks
    )
    ours, theirs = launches(*baseline(problem, backend, call)), launches(wanted)
    assert attended[0] == attended[1] and attended[0][1] == ("causal" if "rows" in change else None)
    assert (ours - theirs, theirs - ours) == ({"Concatenate": 1}, {"SliceUpdate": 2})

    output, rows = baseline(problem, backend, call._replace(keys=held.keys, values=held.values))
    assert mx.array_equal(output, wanted.swapaxes(1, 2).flatten(2))
    assert mx.array_equal(rows, mx.concatenate(fetched, -1)[:, :, -problem.rows :])


@both_gpus
@pytest.mark.parametrize("rows", [1, 4])
def test_bounds_are_raced_as_a_slice_of_a_buffer_grown_as_mlx_lms(backend, rows, attended):
    problem = replace(BOUNDED, rows=rows, causal=True)
    call = drawn(problem)
    held = holding(*call.keys, *call.values, problem.keys)
    assert held.keys.shape[2] == 2 * held.step and call.bounds.tolist() == [[0, problem.keys, 0]]
    wanted = base.scaled_dot_product_attention(
        call.queries, *held.keys_and_values(), held, problem.scale, mask_for(held, problem)
    )
    found = baseline(problem, backend, call)
    assert attended[0] == attended[1] and launches(*found) == launches(wanted)
    registry.of(problem).verify(problem, call, found)


@pytest.mark.parametrize(("rows", "window"), [(1, 128), (4, 128), (1, 400), (4, 400)])
def test_a_window_is_raced_as_a_rotating_cache_holds_it(rows, window, attended):
    problem = replace(BOUNDED, rows=rows, causal=True, window=window)
    call, held = drawn(problem), cache.RotatingKVCache(window)
    held.update_and_fetch(*[mx.zeros((1, 2, problem.keys - rows, 64))] * 2)
    mask = held.make_mask(rows, window_size=window)
    fetched = held.update_and_fetch(*[mx.zeros((1, 2, rows, 64))] * 2)
    mx.eval(fetched, mask)
    wanted = base.scaled_dot_product_attention(call.queries, *fetched, held, problem.scale, mask)
    found = baseline(problem, described(), call)
    assert attended[0] == attended[1] and launches(*found) == launches(wanted)


@pytest.mark.parametrize("bounded", [False, True])
def test_on_metal_a_quantized_cache_is_raced_against_mlx_lms_products(bounded):
    problem = replace(BOUNDED, quantization=Q8, bounded=bounded)
    call = drawn(problem)
    caches = ([part[:, :, : problem.keys] for part in each] for each in (call.keys, call.values))
    # mlx-lm scales the queries in place.
    mx.eval(queries := call.queries + 0)
    wanted = base.quantized_scaled_dot_product_attention(queries, *caches, problem.scale, None)
    [found] = baseline(problem, described(), call)
    assert launches(found) == launches(wanted) and mx.array_equal(found, wanted)


@pytest.mark.parametrize("bounded", [False, True])
def test_on_cuda_dequantizing_waits_for_the_queries_so_that_the_clock_sees_it(bounded, monkeypatch):
    problem, made, own = replace(BOUNDED, quantization=Q8, bounded=bounded), [], mx.dequantize
    call = drawn(problem)
    monkeypatch.setattr(mx, "dequantize", lambda *a, **k: made.append(own(*a, **k)) or made[-1])
    found = mx.compile(lambda *arrays: registry.of(problem).baseline(problem, H100)(*arrays))
    baseline(problem, H100, call._replace(queries=mx.tanh(call.queries)))
    assert len(made) == 2 and all("Tanh" in launches(array) for array in made)
    registry.of(problem).verify(problem, call, found(*call.arrays))


@pytest.mark.parametrize("problem", [STEP, BOUNDED], ids=str)
def test_the_measurer_times_that_call(problem, attended):
    graphs = []

    def timer(inputs, contender):
        graphs.append(launches(*contender.call(*inputs.operands.arrays)))
        return lambda: 1.0

    backend = backends.current()
    backend = replace(backend, limits=replace(backend.limits, cache_bytes=1))
    Measurer(Harness(backend, (), timer)).baseline(problem)
    assert attended == [([(1, 4, 1, 64), *[(1, 2, 300, 64)] * 2], None, -1)]
    assert len(graphs) == 1 and not any("Scatter" in name for name in graphs[0])


def test_explain_names_the_kernel_that_a_slice_gets():
    problem = Append(32, 4, 128, 32000, 5, causal=True).attention
    found = registry.of(problem).stock_kernel(problem, H100, chips.named("M4"))
    assert found.name == "sdpa_split_kv"
