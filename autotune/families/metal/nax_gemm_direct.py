"""A GEMM on the M5's matrix units with no staging: kernels/metal/gemm_direct_nax.metal.

Its parameters are those of `direct_template`, but a simdgroup takes 4 times `vector` steps of K.
"""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families.family import Params, Plan
from autotune.families.metal import constraints, direct_template, launch, nax
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region

SOURCE = "metal/gemm_direct_nax.metal"
SPACE = {
    "bm": (16, 32, 64),
    "bn": (32, 64),
    "vector": (4, 8, 16, 32),
    "simdgroups": (1, 2, 4, 8, 16),
    "split": (1, 2, 4, 8),
}


def _why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if reason := nax.why_unsupported(backend, problem.dtype):
        return reason
    if problem.m == 1:
        return "it serves M above 1"
    packing = problem.quantization
    if problem.gated and packing and constraints.shortest_run(packing) == 32:
        return f"two weights of {packing.bits} bits would not fit in a lane's registers"
    return constraints.standard_unsupported(problem) or constraints.packed_along_k_unsupported(
        problem
    )


def _tiling(problem: Matmul, params: Params) -> launch.Tiling:
    return direct_template.tiling_of(problem, params, SOURCE, (16, 32))


def _plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    return launch.plan(problem, _tiling(problem, params), backend)


def _why_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    vector = params["vector"]
    down, across = params["bm"] // 16, launch.parts(problem) * params["bn"] // 32
    registers = (
        16 * down * across
        + down * vector
        + constraints.weight_registers(problem, 4 * across * vector)
        + (4 * across if problem.quantization else 0)
    )
    return (
        direct_template.waste_illegal(problem, params, (16, 32), 4 * vector)
        or constraints.register_illegal(registers)
        or constraints.limit_illegal(_tiling(problem, params), backend)
    )


def _first_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    """MLX gives each simdgroup 32x32, and splits K four ways when there are few rows."""
    packing = problem.quantization
    vector = max(16, constraints.shortest_run(packing)) if packing else 4 if problem.gated else 8
    for bm in (32, 16):
        for simdgroups, split in ((4, 4), (8, 8)) if problem.m <= 64 else ((8, 1), (4, 1)):
            yield direct_template.point(bm, 32, vector, simdgroups, split)


_family = launch.template((SOURCE,), _plan, _why_illegal)
FAMILY = _family(
    "metal_nax_gemm_direct",
    frozenset({Region.SKINNY, Region.SPLIT_K, Region.STEEL}),
    SPACE,
    _why_unsupported,
    first_guesses=_first_guesses,
)
