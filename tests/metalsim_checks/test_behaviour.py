"""Valid kernels compute what Metal defines, wherever the product calls the launcher from."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

from tests.metalsim import SimulatorError, metal_kernel
from tests.metalsim_checks.harness import MARKS, run

pytestmark = MARKS

LANES = np.arange(64).reshape(2, 32)
LANE = np.arange(32)
EXPRESSIONS = {
    "simd_sum(x[i])": LANES.sum(1).repeat(32),
    "simd_sum(float2(1, x[i])).y": LANES.sum(1).repeat(32),
    "simd_sum(-int(i))": -LANES.sum(1).repeat(32),
    "simd_max(half(i))": LANES.max(1).repeat(32),
    "simd_prefix_exclusive_sum(i)": LANES.cumsum(1) - LANES,
    "quad_sum(x[i])": LANES.reshape(-1, 4).sum(1).repeat(4),
    "simd_shuffle(i, 31 - i % 32)": LANES[:, ::-1],
    "simd_shuffle_xor(bfloat(i), 5)": LANES ^ 5,
    "simd_shuffle_down(x[i], 3)": np.where(LANE < 29, LANES + 3, LANES),
    "simd_shuffle_up(ulong(i), 3)": np.where(LANE >= 3, LANES - 3, LANES),
    "simd_shuffle_rotate_up(i, 1)": np.roll(LANES, 1, axis=1),
    "i % 2 ? simd_sum(1) : simd_sum(2)": np.where(LANES % 2, 16, 32),
    "as_type<ushort2>(i << 16 | 7).y": LANES,
    "dot(float4(x[i]), float4(half4(1, 2, 3, 4)))": 10 * LANES,
    "((uint4(i) >> uint4(0, 1, 2, 3)) & 3)[2]": LANES >> 2 & 3,
    "precise::sqrt(x[i] * x[i]) + fast::exp2(3.0f)": LANES + 8,
    "bfloat(256) + bfloat(i < 64) + bfloat(i < 64)": np.full(64, 256),
    "half(2048) + half(i < 64) + half(i < 64)": np.full(64, 2048),
    "bfloat(256 + x[i])": 256 + 2 * np.round(LANES / 2),
}


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_expression(expression):
    assert run(f"y[i] = {expression};").tolist() == EXPRESSIONS[expression].ravel().tolist()


def test_lanes_rejoin_after_a_branch_whatever_the_order_of_the_helpers():
    header = "int later() { return simd_sum(1); }\nint earlier() { return simd_sum(100); }"
    y = run("int v = 0; if (i % 2) v = earlier(); y[i] = v + later();", header)
    assert y.tolist() == [32, 1632] * 32


def test_fma_is_fused_and_nothing_else_is():
    x = np.random.default_rng(0).uniform(1, 2, 64).astype(np.float32)
    body = "float a = x[i], p = a * a; y[i] = fma(a, a, -p); y[64 + i] = a * a - p;"
    body += "y[128 + i] = (a + 4096) - 4096;"
    fused, plain, absorbed = np.array(run(body, x=mx.array(x), size=192)).reshape(3, 64)
    assert np.array_equal(fused, x.astype(np.float64) ** 2 - x * x) and fused.any()
    assert not plain.any()
    assert np.array_equal(absorbed, (x + np.float32(4096)) - np.float32(4096))


def test_half_fma_rounds_once():
    # 3 * 683 lies halfway between two halves, and the addend is too small to show in a float.
    assert run("y[i] = fma(half(3), half(683), half(0x1p-20f));")[0].item() == 2050


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
def test_simdgroup_matrices(dtype):
    x = np.random.default_rng(1).integers(-4, 5, (16, 16))
    body = """
        simdgroup_matrix<T, 8, 8> a, b;
        simdgroup_float8x8 c = make_filled_simdgroup_matrix<float, 8>(1.0f);
        simdgroup_load(a, x, 16, ulong2(8, 0));
        simdgroup_load(b, x, 16, ulong2(0, 8), true);
        simdgroup_multiply_accumulate(c, a, b, c);
        simdgroup_store(c, y);
    """
    y = run(body, x=mx.array(x, dtype), threads=32, size=64, template=[("T", dtype)])
    assert np.array_equal(np.array(y).reshape(8, 8), x[:8, 8:] @ x[8:, :8].T + 1)


def test_the_grid_counts_threads_and_edge_groups_are_partial():
    source = """
        uint3 at = thread_position_in_grid, size = threads_per_threadgroup;
        device uint* out = y + ((at.z * threads_per_grid.y + at.y) * threads_per_grid.x + at.x) * 3;
        out[0] = threadgroup_position_in_grid.x + 10 * threadgroup_position_in_grid.y;
        out[1] = size.x * size.y * size.z;
        out[2] = thread_index_in_threadgroup;
    """
    (y,) = metal_kernel("places", [], ["y"], source)(
        inputs=[],
        output_shapes=[(2, 3, 5, 3)],
        output_dtypes=[mx.uint32],
        grid=(5, 3, 2),
        threadgroup=(4, 2, 8),
    )
    assert y[1, 1, 3].tolist() == [0, 16, 15]
    assert y[1, 2, 4].tolist() == [11, 2, 1]


def flatten(x, launcher=metal_kernel, **options):
    source = """
        uint i = thread_position_in_grid.x;
        y[i] = x[elem_to_loc<int64_t>(i, x_shape, x_strides, x_ndim)] * scale;
        strides[i] = x_strides[i % x_ndim];
    """
    y, strides = launcher("flatten", ["x", "scale"], ["y", "strides"], source, **options)(
        inputs=[x, 2],
        output_shapes=[(x.size,)] * 2,
        output_dtypes=[x.dtype, mx.int32],
        grid=(x.size, 1, 1),
        threadgroup=(32, 1, 1),
    )
    return y, strides[: x.ndim].tolist()


@pytest.mark.parametrize("contiguous", [True, False])
@pytest.mark.parametrize(
    ("view", "strides"),
    [
        (lambda x: x.T, [1, 6]),
        (lambda x: x[::-1, 1:5], [-6, 1]),
        (lambda x: mx.broadcast_to(x[0], (4, 6)), [0, 1]),
    ],
)
def test_ensure_row_contiguous(view, strides, contiguous):
    x = view(mx.arange(24, dtype=mx.bfloat16).reshape(4, 6))
    y, seen = flatten(x, ensure_row_contiguous=contiguous)
    assert mx.array_equal(y, 2 * x.reshape(-1))
    assert seen == ([x.shape[1], 1] if contiguous else strides)


def doubled(launcher=metal_kernel):
    return flatten(mx.arange(8.0), launcher)[0].tolist()


def test_in_a_child_process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(doubled, metal_kernel).result() == list(range(0, 16, 2))


def test_in_several_threads():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(doubled, [metal_kernel] * 8)) == [list(range(0, 16, 2))] * 8


def test_an_error_survives_pickling():
    error = pickle.loads(pickle.dumps(SimulatorError("race", "two writers")))
    assert (error.kind, str(error)) == ("race", "race: two writers")


def twice(x, source="y[thread_position_in_grid.x] = 2 * x[thread_position_in_grid.x];"):
    return metal_kernel("twice", ["x"], ["y"], source)(
        inputs=[x],
        output_shapes=[x.shape],
        output_dtypes=[x.dtype],
        grid=(x.size, 1, 1),
        threadgroup=(32, 1, 1),
    )[0]


def test_a_kernel_is_compiled_and_run_only_when_it_is_evaluated():
    y = twice(mx.arange(8.0), "no such statement;") + 1
    with pytest.raises(RuntimeError, match=r"^compile: "):
        mx.eval(y)
    assert twice(mx.arange(8.0)).tolist() == list(range(0, 16, 2))


def test_a_compiled_function_replays_its_kernels():
    traces = []
    compiled = mx.compile(lambda x: traces.append(x) or twice(twice(x)[::-1]))
    for x in (mx.arange(8.0), mx.ones(8)):
        assert mx.array_equal(compiled(x), 4 * x[::-1])
    assert len(traces) == 1


def test_an_export_holds_the_kernel_as_on_a_mac(tmp_path):
    events, x, path = [], mx.arange(8.0), str(tmp_path / "twice.mlxfn")
    mx.export_function(events.append, twice, x)
    (node,) = (event for event in events if event["type"] == "primitive")
    assert node["name"] == "CustomKernel" and "2 * x[" in node["arguments"][1]
    mx.export_function(path, twice, x)
    assert mx.array_equal(mx.import_function(path)(x + 1)[0], 2 * x + 2)


def test_a_kernel_waits_for_an_input_from_another_stream():
    x = mx.ones((512, 512))
    assert twice(mx.matmul(x, x, stream=mx.new_stream(mx.cpu))[0, :8]).tolist() == [1024] * 8


def test_in_a_compiled_custom_function():
    double = mx.custom_function(twice)
    double.vjp(lambda primal, cotangent, output: 2 * cotangent)
    value, gradient = mx.value_and_grad(lambda x: mx.compile(double)(x + 1).sum())(mx.arange(8.0))
    assert (value.item(), gradient.tolist()) == (72, [2] * 8)
