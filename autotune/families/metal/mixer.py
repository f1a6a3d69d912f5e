"""Runs a recurrent layer's mixer in one launch, or two if its norm spans several threadgroups.

Parameters:
    rows: Rows of a head's state for one threadgroup.
    simdgroups: Simdgroups in a threadgroup.
    depth: Rows that a thread holds at once, each with seven other lanes.
"""

import mlx.core as mx

from autotune.backends import metal, sources
from autotune.backends.backend import Backend
from autotune.families import mixers
from autotune.families.family import Params, Plan
from autotune.ops.mixer import SMALL_WEIGHTS, Mixer, Operands, output_forms

_SOURCES = ("metal/mixer.metal", "metal/mixer_body.metal", "metal/mixer_norm_body.metal")
_SPACE = {"rows": mixers.ROWS, "simdgroups": (4, 8, 16, 32), "depth": (1, 2, 4)}
# `LANES` in mixer.metal.
_LANES = 8
# With more floats of the state, a key and a query than this, a thread would spill.
_MOST_FLOATS = 96


def _why_unsupported(problem: Mixer, backend: Backend) -> str | None:
    return mixers.why_unsupported(problem)


def _why_illegal(problem: Mixer, params: Params, backend: Backend) -> str | None:
    depth = params["depth"]
    if reason := mixers.why_illegal(problem, params, 32 * params["simdgroups"] // _LANES * depth):
        return reason
    if (depth + 2) * problem.key_size // _LANES > _MOST_FLOATS:
        return "a thread's rows would spill its registers"
    # `Shared` in mixer.metal, which is padded to 16 bytes.
    shared = 4 * problem.tokens * (2 * problem.key_size + params["rows"] + problem.decays + 4) + 12
    if shared > backend.limits.shared_bytes:
        return f"{shared} bytes of threadgroup memory do not fit"
    return None


def _first_guesses(problem: Mixer, backend: Backend) -> list[Params]:
    """Begin with whole heads. Every Apple GPU runs 256 threads, whatever their registers."""
    teams = (8, 2), (8, 1), (4, 1)
    return [{"rows": r, "simdgroups": s, "depth": d} for r in mixers.ROWS[::-1] for s, d in teams]


def _left_floats(problem: Mixer, params: Params) -> int:
    """Count what the first launch leaves of a token: its outputs, and each threadgroup's sum."""
    return (
        problem.width + problem.width // params["rows"] if mixers.team(problem, params) > 1 else 0
    )


def _scratch_bytes(problem: Mixer, params: Params) -> int:
    return 4 * problem.step_tokens * _left_floats(problem, params)


def _aliases(problem: Mixer) -> str:
    """Name the buffer of each letter's arrays, since one may hold several letters."""
    lines = [
        f"const device autotune::T* {letter} = projected{found.array};"
        for letter, found in zip("qkvzab", mixers.columns(problem), strict=True)
    ]
    for letter in "qkv":
        i = problem.columns(letter, convolved=True).array
        bias = "bias" if problem.conv_bias else "history"
        arrays = f"history{i}, filter{i}, {bias}{i}, new_history{i}"
        lines.append(f"const autotune::Convolution {letter}_convolution = {{{arrays}}};")
    return "\n".join([*lines, ""])


def _plan(problem: Mixer, params: Params, backend: Backend) -> Plan:
    left, threads = _left_floats(problem, params), 32 * params["simdgroups"]
    types = {"T": metal.TYPES[problem.dtype], "Output": "float" if left else "T"}
    types["Filter"] = "float" if problem.taps_first else "T"
    known = metal.declarations(types, mixers.constants(problem, params))
    file, body, norm_body = _SOURCES[0], *map(sources.read, _SOURCES[1:])

    def numbered(groups: str, *names: str) -> list[str]:
        return [f"{name}{i}" for name in names for i in range(groups.count("+") + 1)]

    inputs = [
        *numbered(problem.projections, "projected"),
        "state",
        *numbered(problem.convolutions, "history", "filter", *["bias"] * problem.conv_bias),
        *("paddings", *SMALL_WEIGHTS, "tokens", "padded"),
    ]
    outputs = ["out", "new_state", *numbered(problem.convolutions, "new_history")]
    body, small = _aliases(problem) + body, ("paddings", *SMALL_WEIGHTS)
    kernel = metal.build(backend, file, known, body, inputs, outputs, threads, any_space=small)
    norm = metal.build(backend, file, known, norm_body, ["left"], ["out"], threads)

    def run(call: Operands) -> list[mx.array]:
        shapes, dtypes = output_forms(problem, call)
        (batch, tokens, width), dtype = shapes[0], dtypes[0]
        padded = call.padding.size > 0
        padding = call.padding if padded else mx.array([0])
        # The kernel is handed a filter in place of each weight that it will not read.
        weights = [call.filters[0] if w is None else w for w in call[-len(SMALL_WEIGHTS) :]]
        arrays = [*call.projected, call.state, *call.histories, *call.filters, *call.biases]
        if left:
            shapes, dtypes = [(batch, tokens, left), *shapes[1:]], (mx.float32, *dtypes[1:])
        scalars, grid = (tokens, int(padded)), (width // params["rows"], batch)
        out, *kept = kernel([*arrays, padding, *weights], shapes, dtypes, scalars, grid)
        if left:
            grid = width // problem.norm_width, batch * tokens
            [out] = norm([out], [(batch, tokens, width)], dtype, (), grid)
        return [out, *kept]

    return run


GATED_DELTA_NET, SSM = mixers.families(
    "metal", _SPACE, _why_unsupported, _plan, _why_illegal, _first_guesses, _scratch_bytes, _SOURCES
)
