"""Searches expert products: a GEMV for few tokens in any order, and tiled GEMMs for sorted rows.

Their parameters are those of `gemv`, `tiled_gemm` and `nax_gemm`.
"""

from collections.abc import Iterator
from dataclasses import replace

import mlx.core as mx

from autotune.backends import metal
from autotune.backends.backend import Backend
from autotune.families import segments
from autotune.families.family import Family, Params, Plan
from autotune.families.metal import constraints, gemv, launch, nax, nax_gemm, tiled_gemm
from autotune.ops.experts.operands import Operands, output_shape, output_shapes
from autotune.ops.experts.problem import CLAMPED, FEATURES, GLU_GATES, ExpertProduct
from autotune.ops.matmul.problem import RELU2
from autotune.ops.matmul.regions import Region
from autotune.ops.problem import cdiv

_SEGMENTS = "metal/segments.metal"
# Every pipeline can have this many, whatever registers it needs.
_SEGMENT_SIMDGROUPS = 8
# The table's count and end, and room to be a `device` pointer.
_SPARE_ENTRIES = 4
_ANY_SPACE = ("indices", "scores")
_BODY = """
threadgroup float4 staging[autotune::STAGING_BYTES / 16];
autotune::compute_tiles(
    operands,
    {},
    (threadgroup float*)staging,
    threadgroup_position_in_grid,
    int(simdgroup_index_in_threadgroup % uint(autotune::SIMDGROUPS)),
    int(thread_index_in_simdgroup % 32u));
"""
_SEGMENT_BODY = """
threadgroup int values[autotune::THREADS];
autotune::cut_segments(indices, table, m, values, int(thread_index_in_threadgroup));
"""


def _unsupported(problem: ExpertProduct) -> str | None:
    return constraints.standard_unsupported(problem.product(problem.choices))


def _build(
    problem: ExpertProduct, tiling: launch.Tiling, backend: Backend, extras: tuple[str, ...]
) -> tuple[metal.Kernel, int]:
    """Build the kernel, and count its threadgroups in a layer. `extras` name its last inputs."""
    one = problem.product(1)
    constants = {
        "EXPERTS": problem.experts,
        "TOP_K": problem.combine,
        "CLAMPED": problem.activation == CLAMPED,
        "EXPERT_BIAS": problem.bias,
        "BIAS": problem.bias and not problem.combine,
        "RAGGED_ROWS": tiling.rows > 1,
    }
    if problem.shared:
        constants |= {"SHARED": problem.shared, "SHARED_GATE": problem.shared_gate}
        constants["RELU"] = problem.activation == RELU2
    tiling = replace(tiling, constants={**tiling.constants, **constants})
    inputs = list(launch.input_bindings(one))
    widths = [(str(problem.n), f"weights[{i}].width") for i in range(problem.stacks)]
    body = launch.operand_lines([*inputs, *widths, ("out", "weights[0].out")])
    names, outputs, arguments = [*dict(inputs), *extras], ["out"], list(extras)
    if problem.shared:
        # They differ from the stacks in their weights, and in either their rows or their output.
        weights = {f"shared_{name}": slot for name, slot in inputs if slot.startswith("weights")}
        own = {"shared_x": "x"} if problem.combine else {"shared_out": "weights[0].out"}
        lines = (f"shared.{slot} = {name};\n" for name, slot in (weights | own).items())
        body += "".join(["autotune::Operands shared = operands;\n", *lines])
        names[1 + len(weights) : 1 + len(weights)] = weights
        (names if problem.combine else outputs).extend(own)
        names += ["gates"] * problem.shared_gate
        gates = ["gates" if problem.shared_gate else "scores"] * bool(problem.combine)
        arguments = ["shared", *extras, *gates]
    body += _BODY.format(", ".join(arguments))
    known, threads = launch.declarations(one, tiling), tiling.threads
    any_space = _ANY_SPACE + ("gates",) * problem.shared_gate
    kernel = metal.build(
        backend, tiling.source, known, body, names, outputs, threads, any_space=any_space
    )
    return kernel, cdiv(launch.column_tiles(one, tiling), tiling.tiles_per_group)


def _grouped_plan(problem: ExpertProduct, tiling: launch.Tiling, backend: Backend) -> Plan:
    """Plan one launch that splits the rows by expert, and a second that multiplies them."""
    simdgroups = min(cdiv(problem.m, 32 * 32), _SEGMENT_SIMDGROUPS)
    constants = {"SIMDGROUPS": simdgroups, "HEIGHT": tiling.rows, "EXPERTS": problem.experts}
    constants["SPARE_ENTRIES"] = _SPARE_ENTRIES
    known, threads = metal.declarations({}, constants), 32 * simdgroups
    cut = metal.build(
        backend, _SEGMENTS, known, _SEGMENT_BODY, ("indices", "m"), ["table"], threads
    )
    multiply, groups = _build(problem, tiling, backend, ("table", "layers"))

    def run(operands: Operands) -> list[mx.array]:
        *factors, indices = operands.arrays
        m = indices.size
        table = cut([indices], [(m + _SPARE_ENTRIES, 2)], mx.uint32, (m,), (1, 1))
        layers, shape = segments.most(problem, m, tiling.rows), output_shape(problem, operands)
        return multiply(factors + table, [shape], operands.x.dtype, (layers,), (groups, layers))

    return run


# By whether it ends in a weighted sum, and whether it has shared experts.
_GEMV_SOURCES = {
    (False, False): "metal/gather_gemv.metal",
    (True, False): "metal/gather_combine.metal",
    (False, True): "metal/gather_shared.metal",
    (True, True): "metal/gather_combine_shared.metal",
}
# Each choice reads its expert for itself, where a grouped GEMM reads it once.
_MOST_ROWS_EACH = 16
_GEMV_SPACE = {
    "outputs": (1, 2, 4, 8),
    "lanes": (8, 16, 32),
    "vector": (4, 8, 16, 32),
    "unroll": (1, 2, 4),
    "simdgroups": (1, 2, 4, 8),
    "split": (1, 2, 4),
}


def _gemv_unsupported(problem: ExpertProduct, backend: Backend) -> str | None:
    if not problem.transpose:
        return "it needs weights packed along K (transpose=True)"
    if problem.sorted and problem.rows_each > _MOST_ROWS_EACH:
        return f"it serves up to {_MOST_ROWS_EACH} sorted rows for each expert"
    if problem.activation == RELU2 and not problem.shared:
        return "it squares a ReLU only beside shared experts"
    if problem.combine and problem.shared > 1:
        return "it adds one shared expert, since a weight's rows must be K long"
    return "it needs N above 1" if problem.n == 1 else _unsupported(problem)


def _gemv_illegal(problem: ExpertProduct, params: Params, backend: Backend) -> str | None:
    return gemv.why_illegal(problem.product(1), params, backend)


def _gemv_guesses(problem: ExpertProduct, backend: Backend) -> Iterator[Params]:
    """Yield the points that leave fewest lanes idle, since an expert's K is short."""
    vectors = (32, 16) if problem.quantization else (8, 4)
    spans = [(lanes, vector) for vector in vectors for lanes in (32, 16, 8)]
    spans.sort(key=lambda span: -problem.k % (span[0] * span[1]))
    # A weighted sum has a layer for each token only, so that it needs narrower tiles.
    wide = 2 if problem.combine or problem.activation else 4
    for lanes, vector in spans:
        yield gemv.point(wide, lanes, vector, 1, 4, 1)
        yield gemv.point(wide // 2, lanes, vector, 1, 2, 1)


def _gemv_plan(problem: ExpertProduct, params: Params, backend: Backend) -> Plan:
    source = _GEMV_SOURCES[problem.combine > 0, problem.shared > 0]
    last = "scores" if problem.combine else "fanout"
    tiling = replace(gemv.tiling_of(problem.product(1), params), source=source)
    kernel, groups = _build(problem, tiling, backend, ("indices", last))

    def run(operands: Operands) -> list[mx.array]:
        # MLX would pass an array with no dimensions by value.
        inputs = [array if array.ndim else array.reshape(1) for array in operands.arrays]
        shapes = output_shapes(problem, operands)
        scalars = () if problem.combine else (operands.fanout,)
        layers = operands.indices.size // (problem.combine or 1)
        if problem.fanout:
            layers += layers // problem.fanout * problem.shared
        return kernel(inputs, shapes, operands.x.dtype, scalars, (groups, layers))

    return run


GEMV = Family(
    "metal_gather_gemv",
    frozenset({Region.SKINNY}),
    _GEMV_SPACE,
    _gemv_unsupported,
    _gemv_plan,
    _gemv_illegal,
    _gemv_guesses,
    sources=tuple(_GEMV_SOURCES.values()),
    operation="experts",
    features=FEATURES,
)


_GEMM_SOURCE = "metal/gather_gemm.metal"
_GEMM_SPACE = {
    "bm": (8, 16, 32, 64, 128),
    "bn": (32, 64, 128),
    "bk": (32, 64),
    "wm": (1, 2, 4),
    "wn": (1, 2, 4),
    "widen": (0, 1),
    "prefetch": (0, 1),
}


def _gemm_unsupported(problem: ExpertProduct, backend: Backend) -> str | None:
    return segments.why_unsupported(problem) or _unsupported(problem)


def _gemm_illegal(problem: ExpertProduct, params: Params, backend: Backend) -> str | None:
    reason = segments.height_illegal(problem, params["bm"], least=8)
    return reason or tiled_gemm.why_illegal(problem.product(params["bm"]), params, backend)


def _gemm_guesses(problem: ExpertProduct, backend: Backend) -> Iterator[Params]:
    # M1 and M2 emulate bfloat16, and a widened panel is never rounded to it.
    for widen in (1, 0) if problem.dtype == "bfloat16" else (0,):
        for bm in segments.best_heights(problem, _GEMM_SPACE["bm"], overhead=8)[:2]:
            for bn in (64, 32):
                tile = (bm, bn, 32, max(1, bm // 32), 2)
                yield tiled_gemm.point(tile, widen=widen, prefetch=1)


def _gemm_plan(problem: ExpertProduct, params: Params, backend: Backend) -> Plan:
    tiling = tiled_gemm.tiling_of(problem.product(params["bm"]), params)
    return _grouped_plan(problem, replace(tiling, source=_GEMM_SOURCE), backend)


GEMM = Family(
    "metal_gather_gemm",
    frozenset({Region.SKINNY, Region.STEEL}),
    _GEMM_SPACE,
    _gemm_unsupported,
    _gemm_plan,
    _gemm_illegal,
    _gemm_guesses,
    sources=(_GEMM_SOURCE, _SEGMENTS),
    operation="experts",
    features=frozenset(GLU_GATES),
)


_NAX_SOURCE = "metal/gather_gemm_nax.metal"
# A segment is one tile tall, and the experts' tiles fill the chip with no parts of K.
_FIXED = {"swizzle": 0, "partitions": 1}
_NAX_SPACE = {name: values for name, values in nax_gemm.SPACE.items() if name not in _FIXED}


def _nax_unsupported(problem: ExpertProduct, backend: Backend) -> str | None:
    reason = segments.why_unsupported(problem) or _unsupported(problem)
    return reason or nax.why_unsupported(backend, problem.dtype)


def _nax_illegal(problem: ExpertProduct, params: Params, backend: Backend) -> str | None:
    reason = segments.height_illegal(problem, params["bm"], least=16)
    one = problem.product(params["bm"])
    return reason or nax_gemm.why_illegal(one, {**params, **_FIXED}, backend)


def _nax_guesses(problem: ExpertProduct, backend: Backend) -> Iterator[Params]:
    for bm in segments.best_heights(problem, _NAX_SPACE["bm"], overhead=32)[:3]:
        for bn, wn in ((64, 2), (32, 1)):
            yield tiled_gemm.point((bm, bn, 64, min(bm // 16, max(2, bm // 32)), wn), prefetch=0)


def _nax_plan(problem: ExpertProduct, params: Params, backend: Backend) -> Plan:
    tiling = nax_gemm.tiling_of(problem.product(params["bm"]), {**params, **_FIXED})
    return _grouped_plan(problem, replace(tiling, source=_NAX_SOURCE), backend)


NAX = Family(
    "metal_gather_nax_gemm",
    frozenset({Region.SKINNY, Region.STEEL}),
    _NAX_SPACE,
    _nax_unsupported,
    _nax_plan,
    _nax_illegal,
    _nax_guesses,
    sources=(_NAX_SOURCE, _SEGMENTS),
    operation="experts",
    features=frozenset(GLU_GATES),
)
