"""Plans the two launches of kernels/common/sampling.h, which Metal and CUDA share."""

import math

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.backends.launch import Kernel
from autotune.families.family import Params, Plan
from autotune.ops.problem import cdiv
from autotune.ops.sampling.operation import Operands
from autotune.ops.sampling.problem import Sampling

# More warps read a wide nucleus sooner, and add up a tally later. `blocks` are shared among the
# rows: more of them write a row sooner, and each repeats the search.
SPACE = {"warps": (8, 16, 32), "blocks": (8, 32)}
# Summarizing is bound by latency, so it is spread over many small blocks.
SUMMARY_WARPS = 4
_PER_LANE = 8
# A block keeps every segment's summary in registers, and CUDA's grid has at most 65,535 rows.
_LARGEST_VOCABULARY, _MOST_ROWS = 2**20, 2**15
# The leading bits of a float32 in which two values of the dtype can differ.
_KEY_BITS = {"bfloat16": 16, "float16": 19, "float32": 32}
_LOWEST_FLOAT = mx.finfo(mx.float32).min


def why_unsupported(problem: Sampling, backend: Backend) -> str | None:
    fits = problem.vocabulary <= _LARGEST_VOCABULARY and problem.tokens <= _MOST_ROWS
    return None if fits else f"it takes at most {_MOST_ROWS:,} rows of {_LARGEST_VOCABULARY:,}"


def first_guesses(problem: Sampling, backend: Backend) -> list[Params]:
    """A Mac may refuse more than 256 threads, and has fewer cores to repeat the search on."""
    return [{"warps": 8, "blocks": 8} if backend.name == "metal" else {"warps": 16, "blocks": 32}]


def _segments(problem: Sampling) -> int:
    return cdiv(problem.vocabulary, 32 * _PER_LANE)


def constants(problem: Sampling, warps: int) -> dict[str, int]:
    return {
        "VOCABULARY": problem.vocabulary,
        "PER_LANE": _PER_LANE,
        "SEGMENTS": _segments(problem),
        "OWNED": cdiv(_segments(problem), 32 * warps),
        "KEY_BITS": _KEY_BITS[problem.dtype],
    }


def shared_bytes(problem: Sampling, warps: int) -> int:
    return 4 * (2 * warps + _segments(problem))


def plan(problem: Sampling, params: Params, summarize: Kernel, filter_rows: Kernel) -> Plan:
    """Summarize each segment of a row with one kernel, and filter the row with the other."""
    segments = _segments(problem)

    def run(operands: Operands) -> list[mx.array]:
        x, top_p, min_p, top_k = operands
        rows = x.size // problem.vocabulary
        grid = cdiv(segments, SUMMARY_WARPS), rows
        [summaries] = summarize([x], [(rows, segments, 2)], mx.float32, (), grid)
        # A filter that is left out gets a setting that no row can reach.
        log_min_p = math.log(min_p) if min_p else _LOWEST_FLOAT
        settings = float(top_p or 2), log_min_p, float(top_k or 2 * problem.vocabulary)
        blocks = min(cdiv(params["blocks"], rows), cdiv(segments, params["warps"]))
        return filter_rows([x, summaries], [x.shape], x.dtype, settings, (blocks, rows))

    return run
