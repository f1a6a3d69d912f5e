"""Offsets past 2^31, checked by address alone: no array of that size is made."""

import random
from dataclasses import replace

import mlx.core as mx
import pytest

from autotune.backends import sources
from autotune.backends.launch import collecting, dry_run
from autotune.families.metal import constraints, launch
from autotune.ops.formats import Quantization
from autotune.ops.matmul.operands import Operands, Weight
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
def test_the_last_tile_of_the_largest_problem(layout, packing, backend):
    problem = Matmul(2**14, SIDE, SIDE, "float32", layout, packing, BATCH)
    name = "quantized_gemm" if packing else "gemm"
    params = draw_point(name, problem, random.Random(0))
    small = mx.zeros(8)
    weight = [small.astype(mx.uint32), small, small] if packing else [small]
    dry = replace(backend, launcher=dry_run)
    plan = FAMILIES[name].plan(problem, params | {"bm": 64, "bn": 64}, dry)
    with collecting() as launches:
        plan(Operands(mx.zeros((BATCH, problem.m, SIDE)), (Weight(*weight),)))
    kernel = launches[0][0].kernel

    row, column, last = problem.m - 64, SIDE - 64, BATCH - 1
    index = problem.m // 64 * (SIDE // 64) - 1
    stored = "words" if packing else "values"
    probe = PROBE.format(m=problem.m, index=index, layer=last, stored=stored)
    body = kernel.body.replace(sources.read(launch.BODY), probe).replace("= out0", "= nullptr")
    kernel = replace(kernel, outputs=("found",), body=body, backend=backend, threads=1)
    (found,) = kernel([small, *weight], [(4,)], mx.int64, (problem.m,), (1, 1))

    x = last * problem.m * SIDE + (row * SIDE if layout == "nt" else row)
    w = last * SIDE * SIDE + (column * SIDE if layout == "nt" else column)
    out = (last * problem.m + row) * SIDE + column
    assert found.tolist() == [x, w * packing.bits // 32 if packing else w, out, out]
