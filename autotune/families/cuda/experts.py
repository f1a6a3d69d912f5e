"""Searches expert products: two kernels for few tokens in any order, and two for sorted rows.

`SKINNY` reads each chosen expert once. `COMBINE` is a block's last product, with the weighted sum
and the residual. `TILED` and `WARPGROUP` are the GEMMs of those names; no tile spans two experts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import mlx.core as mx

from autotune.backends import cuda, shared_buffer
from autotune.backends.backend import Backend
from autotune.families import legality, segments
from autotune.families.cuda import launching, streaming, tiling, warpgroup
from autotune.families.family import Family, Params, Plan
from autotune.ops.experts.operands import Operands, output_shape, output_shapes
from autotune.ops.experts.problem import ACTIVATIONS, CLAMPED, ExpertProduct
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region
from autotune.ops.problem import LARGEST_SIZE, cdiv

_SEGMENTS = "cuda/segments.cu"
_SEGMENT_THREADS = (32, 1024)


def _unsupported(problem: ExpertProduct, backend: Backend) -> str | None:
    return launching.tensor_core_unsupported(problem.product(problem.choices), backend)


def _build(
    problem: ExpertProduct, backend: Backend, file: str, params: Params, threads: int, shared: int
) -> cuda.Kernel:
    named = {**params, "clamped": problem.activation == CLAMPED, "shared": problem.shared}
    named |= {"with_shared": problem.shared > 0, "shared_gate": problem.shared_gate}
    return launching.build(problem.product(1), backend, file, named, threads, shared)


def column_tiles(problem: ExpertProduct, rows: int) -> int:
    """Count the tiles of `rows` weight rows that cover one expert."""
    return cdiv(problem.stacks * problem.n, rows)


def _routed_inputs(operands: Operands) -> tuple[list[mx.array], Sequence[int]]:
    """Swap each array of the `routing` for its whole buffer, and return their offsets too."""
    arrays, count = operands.arrays, sum(array is not None for array in operands.routing)
    buffers, starts = zip(*map(shared_buffer.place, arrays[-count:]), strict=True)
    return [*arrays[:-count], *buffers], starts


def _grouped_unsupported(problem: ExpertProduct, backend: Backend) -> str | None:
    # If the promise is false, each row may be a tile of its own.
    if problem.m * column_tiles(problem, 16) > LARGEST_SIZE:
        return "it counts its tiles in 32 bits"
    return segments.why_unsupported(problem) or _unsupported(problem, backend)


def _grouped_plan(
    problem: ExpertProduct,
    params: Params,
    backend: Backend,
    multiply: cuda.Kernel,
    most_blocks: int,
) -> Plan:
    """Plan one launch that splits the rows by expert, and a second that multiplies them."""
    least, most = _SEGMENT_THREADS
    threads = min(max(least, cdiv(problem.m, 32)), most)
    # It multiplies nothing, so that one binary serves every format.
    named = {"threads": threads, "height": params["bm"]}
    cut = launching.build(Matmul(1, 1, 1), backend, _SEGMENTS, named, threads, 4 * threads)
    across = column_tiles(problem, params["bn"])
    most_blocks = min(most_blocks, LARGEST_SIZE // multiply.threads)

    def run(operands: Operands) -> list[mx.array]:
        *factors, indices = operands.arrays
        m = indices.size
        table = cut([indices], [(m + 2, 2)], mx.uint32, (m, problem.experts), (1, 1))
        blocks = min(across * segments.most(problem, m, params["bm"]), most_blocks)
        sizes, shape = (m, *[problem.n] * problem.stacks), output_shape(problem, operands)
        return multiply(factors + table, [shape], operands.x.dtype, sizes, (blocks, 1))

    return run


_SKINNY_SOURCE = "cuda/gather_skinny.cu"
# Every block reads every index, which a grouped GEMM spares sorted rows.
_MOST_CHOICES, _MOST_SORTED = 1024, 256


def _skinny_unsupported(problem: ExpertProduct, backend: Backend) -> str | None:
    if problem.choices > (most := _MOST_SORTED if problem.sorted else _MOST_CHOICES):
        return f"it covers up to {most} choices of an expert"
    return _unsupported(problem, backend)


def _rounds(problem: ExpertProduct) -> int:
    """Count the rounds in which a warp reads the indices."""
    return cdiv(problem.choices, 32)


def _skinny_warps(params: Params) -> int:
    return params["warps"] * params["wn"]


def _skinny_across(problem: ExpertProduct, params: Params) -> int:
    return column_tiles(problem, 16 * params["tiles"] * params["wn"])


def _skinny_shared_bytes(problem: ExpertProduct, params: Params) -> int:
    """Count the bytes for the sums of warps that share K, and for an expert's list of choices."""
    sharing = _skinny_warps(params) if params["warps"] > 1 else 0
    own = streaming.sum_bytes(params, sharing, params["bm"] // 8) + 32 + 64 * _rounds(problem)
    return own + _skinny_warps(params) * streaming.ring_bytes(problem.product(1), params)


def _skinny_illegal(problem: ExpertProduct, params: Params, backend: Backend) -> str | None:
    if params["bm"] > max(8, min(4 * problem.rows_each, problem.m)):
        return "few experts would get so many rows"
    one, shared = problem.product(params["bm"]), _skinny_shared_bytes(problem, params)
    return streaming.why_illegal(
        one, params, backend, _skinny_warps(params), _skinny_across(problem, params), shared
    )


def _skinny_guesses(problem: ExpertProduct, backend: Backend) -> Iterator[Params]:
    bm = next((height for height in (8, 16) if 2 * problem.rows_each <= height), 32)
    for point in streaming.first_guesses(
        problem.product(bm), min(problem.choices, problem.experts), backend
    ):
        yield {**point, "bm": bm}


def _skinny_plan(problem: ExpertProduct, params: Params, backend: Backend) -> Plan:
    warps, across = _skinny_warps(params), _skinny_across(problem, params)
    named = {
        **streaming.constants(problem.product(1), params, warps, params["bm"] // 8),
        "rounds": _rounds(problem),
    }
    shared = _skinny_shared_bytes(problem, params)
    kernel = _build(problem, backend, _SKINNY_SOURCE, named, 32 * warps, shared)

    def run(operands: Operands) -> list[mx.array]:
        m, shapes, dtype = operands.indices.size, output_shapes(problem, operands), operands.x.dtype
        sizes = (m, *[problem.n] * problem.stacks, problem.experts, operands.fanout)
        blocks = (across, min(m, problem.experts) + problem.shared)
        inputs, starts = _routed_inputs(operands)
        if not problem.shared:
            return kernel(inputs, shapes, dtype, (*sizes, *starts), blocks)
        whole = shared_buffer.buffer_shape(shapes, [dtype] * 2)
        [buffer] = kernel(inputs, [whole], dtype, (*sizes, *starts), blocks)
        return shared_buffer.cut(buffer, shapes, [dtype] * 2)

    return run


SKINNY = Family(
    "cuda_gather_skinny",
    frozenset({Region.SKINNY}),
    {"bm": (8, 16, 32), **streaming.SPACE},
    _skinny_unsupported,
    _skinny_plan,
    _skinny_illegal,
    _skinny_guesses,
    sources=(_SKINNY_SOURCE,),
    operation="experts",
    features=frozenset({"shared", *ACTIVATIONS}),
)


_COMBINE_SOURCE = "cuda/gather_combine.cu"
# Only the tokens of one block share their reads of an expert.
_MOST_TOKENS = 32
# Each of a block's choices takes one lane of a warp.
_LANES = 32
_COMBINE_SPACE = {
    "bm": (1, 2, 4, 8),
    "tiles": (1, 2),
    "warps": (1, 2, 4, 8, 12, 16, 24, 32),
    **{name: streaming.SPACE[name] for name in ("unroll", "ahead", "resident")},
}


def _combine_unsupported(problem: ExpertProduct, backend: Backend) -> str | None:
    if not problem.combine:
        return "it serves products that end in a weighted sum"
    if problem.m > _MOST_TOKENS or problem.combine > _LANES:
        return f"it covers up to {_MOST_TOKENS} tokens, with up to {_LANES} choices each"
    return _unsupported(problem, backend)


def _combine_across(problem: ExpertProduct, params: Params) -> int:
    return column_tiles(problem, 16 * params["tiles"])


def _combine_heights(problem: ExpertProduct) -> list[int]:
    heights = _COMBINE_SPACE["bm"]
    return [bm for bm in heights if bm < 2 * problem.m and bm * problem.combine <= _LANES]


def _combine_shared_bytes(problem: ExpertProduct, params: Params) -> int:
    each = streaming.sum_bytes(params, 1, 1) + streaming.ring_bytes(problem.product(1), params)
    return each * params["warps"]


def _combine_illegal(problem: ExpertProduct, params: Params, backend: Backend) -> str | None:
    if params["bm"] not in _combine_heights(problem):
        return f"a block has no more tokens than the step, and at most {_LANES} choices"
    warps, blocks = params["warps"], _combine_across(problem, params)
    # The warps share the passes of all the choices, as if their rows lay end to end.
    one = replace(problem, k=problem.k * (problem.combine + problem.shared)).product(1)
    shared = _combine_shared_bytes(problem, params)
    return streaming.why_illegal(one, params, backend, warps, blocks, shared)


def _combine_guesses(problem: ExpertProduct, backend: Backend) -> Iterator[Params]:
    """Yield tall blocks first, which read least, with as many warps as let all run at once."""
    counts, heights = _COMBINE_SPACE["warps"], _combine_heights(problem)[::-2]
    for rank, unroll, bm in product(range(len(counts)), (2, 1), heights):
        blocks = column_tiles(problem, 16) * cdiv(problem.m, bm)
        room = max(4, 32 // cdiv(blocks, backend.device.cores))
        warps = sorted(counts, key=lambda count: (count > room, abs(count - room)))[rank]
        yield dict(zip(_COMBINE_SPACE, (bm, 1, warps, unroll, 0, 32), strict=True))


def _combine_plan(problem: ExpertProduct, params: Params, backend: Backend) -> Plan:
    warps, across = params["warps"], _combine_across(problem, params)
    named = {**streaming.constants(problem.product(1), params, warps, 1), "top_k": problem.combine}
    named["float32_scores"] = problem.float32_scores
    shared = _combine_shared_bytes(problem, params)
    kernel = _build(problem, backend, _COMBINE_SOURCE, named, 32 * warps, shared)

    def run(operands: Operands) -> list[mx.array]:
        m, shape = operands.indices.size // problem.combine, output_shape(problem, operands)
        sizes, blocks = (m, problem.n, problem.experts), (across, cdiv(m, params["bm"]))
        inputs, starts = _routed_inputs(operands)
        return kernel(inputs, [shape], operands.x.dtype, (*sizes, *starts), blocks)

    return run


COMBINE = Family(
    "cuda_gather_combine",
    frozenset({Region.SKINNY}),
    _COMBINE_SPACE,
    _combine_unsupported,
    _combine_plan,
    _combine_illegal,
    _combine_guesses,
    sources=(_COMBINE_SOURCE,),
    operation="experts",
    features=frozenset({"combine", "shared"}),
)


_TILED_SOURCE = "cuda/gather_tiled.cu"


def _tiled_illegal(problem: ExpertProduct, params: Params, backend: Backend) -> str | None:
    reason = segments.height_illegal(problem, params["bm"], least=8)
    return reason or tiling.tile_illegal(problem.product(params["bm"]), params, backend, 1)


def _tiled_guesses(problem: ExpertProduct, backend: Backend) -> Iterator[Params]:
    for bm in segments.best_heights(problem, tiling.SPACE["bm"], overhead=32)[:2]:
        yield from tiling.stacked_guesses(problem.product(bm), bm, backend)


def _tiled_plan(problem: ExpertProduct, params: Params, backend: Backend) -> Plan:
    shared = tiling.shared_bytes(problem.product(1), params)
    named, threads = tiling.constants(params), tiling.threads(params)
    kernel = _build(problem, backend, _TILED_SOURCE, named, threads, shared)
    return _grouped_plan(problem, params, backend, kernel, LARGEST_SIZE)


TILED = Family(
    "cuda_gather_tiled",
    frozenset({Region.SKINNY, Region.STEEL}),
    tiling.STACKED_SPACE,
    _grouped_unsupported,
    _tiled_plan,
    _tiled_illegal,
    _tiled_guesses,
    sources=(_TILED_SOURCE, _SEGMENTS),
    operation="experts",
    features=frozenset(ACTIVATIONS),
)


_WARPGROUP_SOURCES = {"nt": "cuda/gather_warpgroup.cu", "nn": "cuda/gather_warpgroup_nn.cu"}
_LEAST_ROWS_EACH = 8


def _warpgroup_unsupported(problem: ExpertProduct, backend: Backend) -> str | None:
    if reason := warpgroup.card_unsupported(backend) or segments.why_unsupported(problem):
        return reason
    # With transpose=False, the same weights as the forward product reads them.
    forward = problem if problem.transpose else problem.backward or problem
    if reason := _grouped_unsupported(forward, backend):
        return reason
    if problem.rows_each < _LEAST_ROWS_EACH:
        return f"its products are 64 rows wide, and an expert gets under {_LEAST_ROWS_EACH}"
    return None


def _warpgroup_illegal(problem: ExpertProduct, params: Params, backend: Backend) -> str | None:
    reason = segments.height_illegal(problem, params["bm"], least=64)
    return reason or warpgroup.tile_illegal(problem.product(params["bm"]), params, backend, 1)


def _estimate(problem: ExpertProduct, params: Params) -> float:
    """Estimate the work of all the tiles, with their unpacking and copying."""
    bm, bn = params["bm"], params["bn"]
    tiles = segments.padded_rows(problem, bm) / bm * column_tiles(problem, bn)
    return tiles * (bm + 64) * (bn + 32)


def _warpgroup_guesses(problem: ExpertProduct, backend: Backend) -> Iterator[Params]:
    """Yield the tiles by estimated cost, with two groups of warps and four stages if they fit."""
    points = [p for p in legality.legal_points(WARPGROUP, problem, backend) if p["persistent"]]
    points.sort(key=warpgroup.pipeline_rank, reverse=True)
    tiles = {(p["bm"], p["bn"]): p for p in points}
    return iter(sorted(tiles.values(), key=lambda p: _estimate(problem, p)))


def _warpgroup_plan(problem: ExpertProduct, params: Params, backend: Backend) -> Plan:
    one = problem.product(1)
    named, shared = warpgroup.constants(one, params), warpgroup.shared_bytes(one, params)
    source = _WARPGROUP_SOURCES[one.layout]
    kernel = _build(problem, backend, source, named, named["threads"], shared)
    # A block that stays copies its next tile while it stores the last.
    resident = min(named["blocks"], max(1, backend.limits.shared_bytes // (shared + 1024)))
    blocks = resident * backend.device.cores if params["persistent"] else LARGEST_SIZE
    return _grouped_plan(problem, params, backend, kernel, blocks)


WARPGROUP = Family(
    "cuda_gather_warpgroup",
    frozenset({Region.STEEL}),
    {**warpgroup.TILES, "bm": (64, 128, 192, 256), "persistent": (0, 1)},
    _warpgroup_unsupported,
    _warpgroup_plan,
    _warpgroup_illegal,
    _warpgroup_guesses,
    sources=(*_WARPGROUP_SOURCES.values(), _SEGMENTS),
    operation="experts",
    features=frozenset(ACTIVATIONS),
)
