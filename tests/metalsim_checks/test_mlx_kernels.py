"""MLX's own kernels are right on real Macs, so the simulator must find no fault in them."""

import re

import mlx.core as mx
import numpy as np
import pytest

from autotune.ops.accuracy import to_float64
from autotune.ops.problem import cdiv
from tests.accuracy import LIMITS, offset_view
from tests.metalsim import SimulatorError, SimulatorWarning, evaluated, metal_kernel
from tests.metalsim.preamble import header
from tests.metalsim_checks.harness import MARKS, OTHER_LANE_LAYOUT

pytestmark = MARKS
DTYPES = pytest.mark.parametrize("dtype", LIMITS)
ENTRY_POINT = re.compile(r"^template <[^{};]*?\[\[kernel\b.*?^}$", re.MULTILINE | re.DOTALL)


def templates(*names):
    """The headers' device-level templates: metal_kernel can use none of its entry points."""
    text = ENTRY_POINT.sub("", header(*names))
    return re.sub(r"\[\[function_constant\(\d+\)\]\]", "= false", text)


def normal(shape, dtype, seed):
    return mx.random.normal(shape, key=mx.random.key(seed)).astype(getattr(mx, dtype))


def run(text, source, inputs, shape, groups, threadgroup, **template):
    kernel = metal_kernel("stock", list(inputs), ["y"], source, header=text)
    (y,) = kernel(
        inputs=list(inputs.values()),
        output_shapes=[shape],
        output_dtypes=[inputs["x"].dtype],
        grid=tuple(count * size for count, size in zip(groups, threadgroup, strict=True)),
        threadgroup=threadgroup,
        template=[("T", inputs["x"].dtype), *template.items()],
    )
    return evaluated(y)


def assert_close(y, want, dtype):
    assert np.abs(to_float64(y) - want).max() <= LIMITS[dtype] * np.abs(want).max()


GEMV = """
using Gemv = GEMVKernel<T, BM, BN, 1, 32, 4, 4, false>;
threadgroup float partial[BN > 1 ? Gemv::tgp_mem_size : 1];
Gemv::run(w, x, x, y, k, n, k, one, one, k, partial, threadgroup_position_in_grid,
    thread_position_in_threadgroup, simdgroup_index_in_threadgroup, thread_index_in_simdgroup);
"""


def check_gemv(dtype, n, k, bm, bn):
    w, x = normal((n, k), dtype, 1), normal((k,), dtype, 2)
    inputs = {"w": offset_view(w), "x": x, "n": n, "k": k, "one": 1.0}
    groups = (cdiv(n, 4 * bm), 1, 1)
    y = run(templates("gemv.h"), GEMV, inputs, (n,), groups, (32, bn, bm), BM=bm, BN=bn)
    assert_close(y, to_float64(w) @ to_float64(x), dtype)


@DTYPES
@pytest.mark.parametrize(("n", "k"), [(64, 512), (37, 515)])
def test_gemv(dtype, n, k):
    check_gemv(dtype, n, k, bm=4, bn=1)


def test_gemv_that_splits_k_only_warns_of_its_skipped_barrier():
    with pytest.warns(SimulatorWarning, match="threadgroup_barrier"):
        check_gemv("float32", 10, 1100, bm=1, bn=8)


STEEL = """
using Gemm = mlx::steel::GEMMKernel<T, T, 32, 32, 16, 2, 2, TA, TB, WHOLE, WHOLE>;
threadgroup T a_tile[Gemm::tgp_mem_size_a];
threadgroup T b_tile[Gemm::tgp_mem_size_b];
Gemm::run(x, w, y, (const constant mlx::steel::GEMMParams*)&params, a_tile, b_tile,
    thread_index_in_simdgroup, simdgroup_index_in_threadgroup, threadgroup_position_in_grid,
    thread_position_in_threadgroup);
"""


def check_steel(dtype, layout, m, n, k, text=None):
    a, b = normal((m, k), dtype, 3), normal((k, n), dtype, 4)
    ta, tb = (letter == "t" for letter in layout)
    tiles = (cdiv(n, 32), cdiv(m, 32), 1)
    # MLX passes its parameters in constant memory, which metal_kernel uses only for tiny inputs.
    fields = f"{m}, {n}, {k}, {m if ta else k}, {k if tb else n}, {n}, {tiles[0]}, {tiles[1]}"
    params = f"constant mlx::steel::GEMMParams params = {{{fields}, 0, 0, 0, 0, {k // 16}, 0}};\n"
    text = (text or templates("steel/gemm/gemm.h")) + params
    inputs = {"x": a.T if ta else a, "w": b.T if tb else b}
    whole = m % 32 == n % 32 == k % 16 == 0
    y = run(text, STEEL, inputs, (m, n), tiles, (32, 2, 2), TA=ta, TB=tb, WHOLE=whole)
    assert_close(y, to_float64(a) @ to_float64(b), dtype)


@DTYPES
def test_steel_gemm(dtype):
    check_steel(dtype, "nt", 64, 64, 64)


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
def test_ragged_steel_gemm(layout):
    check_steel("float16", layout, 37, 45, 53)


def test_steel_gemm_without_its_barriers_is_a_race():
    text = templates("steel/gemm/gemm.h").replace("threadgroup_barrier", "simdgroup_barrier")
    with pytest.raises(SimulatorError) as caught:
        check_steel("float32", "nt", 32, 32, 32, text)
    assert caught.value.kind in ("race", "uninitialised")


QMV = """
qmv_fast_impl<T, 64, BITS>(w, scales, biases, x, y, k, n, threadgroup_position_in_grid,
    simdgroup_index_in_threadgroup, thread_index_in_simdgroup);
"""


@pytest.mark.parametrize(("dtype", "bits"), [("float32", 4), ("float16", 8), ("bfloat16", 4)])
def test_quantized_gemv(dtype, bits):
    m, n, k = 2, 32, 1024
    x = normal((m, k), dtype, 5)
    w, scales, biases = mx.quantize(normal((n, k), dtype, 6), bits=bits)
    inputs = {"w": w, "scales": scales, "biases": biases, "x": x, "n": n, "k": k}
    text = templates("steel/gemm/gemm.h") + templates("quantized.h")
    y = run(text, QMV, inputs, (m, n), (m, n // 8, 1), (32, 2, 1), BITS=bits)
    weights = mx.dequantize(w, scales.astype(mx.float32), biases.astype(mx.float32), bits=bits)
    assert_close(y, to_float64(x) @ to_float64(weights).T, dtype)


NAX_GEMM = """
const int row = 32 * threadgroup_position_in_grid.y, column = 32 * threadgroup_position_in_grid.x;
const short rows = min(32, m - row), columns = min(32, n - column);
auto sums = mlx::steel::gemm_loop<T, 32, 32, 32, 64, TA, TB, WHOLE, WHOLE, WHOLE>(
    x + (TA ? row : row * k), w + (TB ? column * k : column), TA ? m : k, TB ? k : n, k, k / 64,
    rows, columns);
sums.store_safe(y + row * n + column, n, short2(columns, rows));
"""


def nax_error(dtype, layout, m, n, k, prefix=""):
    a, b = normal((m, k), dtype, 7), normal((k, n), dtype, 8)
    ta, tb = (letter == "t" for letter in layout)
    inputs = {"x": a.T if ta else a, "w": b.T if tb else b, "m": m, "n": n, "k": k}
    text, tiles = prefix + templates("steel/gemm/gemm_nax.h"), (cdiv(n, 32), cdiv(m, 32), 1)
    whole = m % 32 == n % 32 == k % 64 == 0
    y = run(text, NAX_GEMM, inputs, (m, n), tiles, (32, 1, 1), TA=ta, TB=tb, WHOLE=whole)
    want = to_float64(a) @ to_float64(b)
    return np.abs(to_float64(y) - want).max() / np.abs(want).max()


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
def test_ragged_nax_gemm(layout):
    assert nax_error("float16", layout, 37, 45, 85) <= LIMITS["float16"]


def test_nax_gemm_rounds_float32_as_tf32_does():
    assert LIMITS["float32"] < nax_error("float32", "nt", 32, 64, 128) <= LIMITS["float16"]


def test_nax_gemm_is_wrong_where_lanes_hold_other_elements():
    assert nax_error("bfloat16", "nt", 32, 32, 64) <= LIMITS["bfloat16"]
    assert nax_error("bfloat16", "nt", 32, 32, 64, OTHER_LANE_LAYOUT) > 0.1


NAX_QMM = """
threadgroup T staged[64 * 72];
qmm_t_nax_tgp_impl<T, 64, BITS, false>(w, scales, biases, x, y, staged, k, n, m, k,
    threadgroup_position_in_grid, thread_index_in_threadgroup, simdgroup_index_in_threadgroup,
    thread_index_in_simdgroup);
"""


@pytest.mark.parametrize(("dtype", "bits"), [("float16", 8), ("bfloat16", 4)])
def test_quantized_nax_gemm(dtype, bits):
    m, n, k = 70, 128, 128
    x = normal((m, k), dtype, 5)
    w, scales, biases = mx.quantize(normal((n, k), dtype, 6), bits=bits)
    inputs = {"w": w, "scales": scales, "biases": biases, "x": x, "m": m, "n": n, "k": k}
    text = templates("steel/gemm/gemm.h", "steel/gemm/nax.h", "quantized_nax.h")
    y = run(text, NAX_QMM, inputs, (m, n), (2, 2, 1), (32, 2, 2), BITS=bits)
    weights = mx.dequantize(w, scales.astype(mx.float32), biases.astype(mx.float32), bits=bits)
    assert_close(y, to_float64(x) @ to_float64(weights).T, dtype)
