"""Offsets past 2^31, checked by address alone: no array of that size is made."""

import random
from dataclasses import replace

import mlx.core as mx
import pytest

from autotune.backends import metal, sources
from autotune.families.metal import constraints, launch
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Matmul
from tests.metal.sampling import FAMILIES, draw_point

pytestmark = pytest.mark.metal

SIDE, BATCH = constraints.LONGEST_SIDE, 3
# In place of the kernel's own work: where the last tile of the last product begins.
PROBE = """
operands.m = {m};
const autotune::Tile tile = autotune::tile_at(operands, {index}u, {layer}u);
const autotune::TileViews views = autotune::tile_views(operands, tile);
found[0] = long(views.x.values - x);
found[1] = long(views.weights[0].{stored} - values0);
found[2] = autotune::output_origin(operands, tile);
found[3] = autotune::partial_origin(operands, tile);
"""


@pytest.mark.parametrize(
    ("layout", "packing"), [("nt", None), ("tn", None), ("nt", Quantization(3, 32))]
)
def test_the_last_tile_of_the_largest_problem(layout, packing, backend, monkeypatch):
    problem = Matmul(2**14, SIDE, SIDE, "float32", layout, packing, BATCH)
    name = "quantized_gemm" if packing else "gemm"
    params = draw_point(name, problem, random.Random(0))
    kernels = []
    with monkeypatch.context() as patch:
        patch.setattr(metal, "launcher", lambda _, kernel, *rest: kernels.append(kernel))
        FAMILIES[name].plan(problem, params | {"bm": 64, "bn": 64}, backend)
    (kernel,) = kernels

    row, column, last = problem.m - 64, SIDE - 64, BATCH - 1
    index = problem.m // 64 * (SIDE // 64) - 1
    stored = "words" if packing else "values"
    probe = PROBE.format(m=problem.m, index=index, layer=last, stored=stored)
    body = kernel.body.replace(sources.read(launch.BODY), probe).replace("= out0", "= nullptr")
    run = metal.launcher(backend, replace(kernel, outputs=("found",), body=body), 1, mx.int64)
    small = mx.zeros(8)
    weight = [small.astype(mx.uint32), small, small] if packing else [small]
    (found,) = run([small, *weight, problem.m], [(4,)], 1, 1)

    x = last * problem.m * SIDE + (row * SIDE if layout == "nt" else row)
    w = last * SIDE * SIDE + (column * SIDE if layout == "nt" else column)
    out = (last * problem.m + row) * SIDE + column
    assert found.tolist() == [x, w * packing.bits // 32 if packing else w, out, out]
