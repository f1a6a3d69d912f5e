"""Draws problems and legal points, and checks a point against float64."""

import random
from dataclasses import replace

import mlx.core as mx

from autotune.families import legality, registry
from autotune.families.metal import nax
from autotune.ops.formats import ITEM_BYTES
from autotune.ops.matmul.operands import random_operands
from autotune.ops.matmul.problem import ACTIVATIONS, GLU_GATES, LAYOUTS, Epilogue, Matmul
from tests.accuracy import assert_matches_float64, offset_operands
from tests.metal import device
from tests.metal.device import described
from tests.quantized_cases import FORMATS, extreme_operands

# Why this Mac cannot run the NAX families. They are then left out, and test_nax.py says so.
NO_NAX = nax.why_unsupported(device.backend(), "float16") if mx.metal.is_available() else None
FAMILIES = {
    name.removeprefix("metal_"): family
    for name, family in registry.serving("metal", "matmul").items()
    if name.startswith("metal_") and not (NO_NAX and "nax" in name)
}
QUANTIZED = [name for name in FAMILIES if name.startswith(("quantized", "nax", "gemm_direct"))]
STANDARD = [name for name in FAMILIES if name != "extended"]


def rows_for(name):
    """An M that the family serves, and that fills no tile."""
    return 1 if name.endswith("gemv") else 5 if "skinny" in name or "gemv" in name else 21


def typical(name, **changes):
    """A small ragged problem for the family."""
    problem = Matmul(rows_for(name), 37, 147)
    if name == "extended":
        problem = replace(problem, dtype="float32", precision="extended")
    if name.startswith("quantized"):
        problem = replace(problem, k=320, quantization=FORMATS[7])
    if name.endswith("_nn"):
        problem = replace(problem, n=192, k=147, layout="nn")
    return replace(problem, **changes)


def draw_point(name, problem, rng, wanted=()):
    """The legal point, among a few drawn at random, that has the most `wanted` (name, value)s."""
    family, backend = FAMILIES[name], described()
    if legality.why_unsupported(family, problem, backend):
        return None
    legal = []
    for _ in range(3000):
        params = {key: rng.choice(values) for key, values in family.space.items()}
        if not legality.why_illegal(family, problem, params, backend):
            legal.append(params)
            if len(legal) == (60 if wanted else 1):
                break
    return max(legal, key=lambda params: len(params.items() & set(wanted)), default=None)


def draw_problem(name, rng):
    """Any mix of size, type, layout, format, batch, epilogue and group that the family takes."""
    while True:
        try:
            problem = _any_problem(name, rng)
        except ValueError:
            continue
        if not legality.why_unsupported(FAMILIES[name], problem, described()):
            return problem


def _any_problem(name, rng):
    def edge(*powers):
        return max(1, rng.choice(powers) + rng.choice((-2, -1, 0, 0, 0, 1, 2, 4)))

    m = rng.choice((1, rng.randint(2, 16), edge(16, 32, 48, 64, 128)))
    n, k = edge(1, 8, 16, 32, 64, 128), edge(1, 8, 32, 64, 128, *((512, 1024) if m <= 16 else ()))
    layout, batch = rng.choice(LAYOUTS), rng.choice((1, 1, 1, 2, 3))
    if name == "extended":
        return Matmul(m, n, k, "float32", layout, batch=batch, precision="extended")
    packing = rng.choice((None, rng.choice(FORMATS)))
    if packing:
        packed = n if layout == "nn" else k
        packed = packing.group_size * max(1, packed // packing.group_size + rng.randint(0, 2))
        # On the CPU, mx.quantize fails unless a matrix holds a multiple of 32 elements.
        packed += packed % 32
        n, k = (packed, k) if layout == "nn" else (n, packed)
    activation = rng.choice((None,) * 5 + tuple(name for name in ACTIVATIONS if name != "relu2"))
    group = rng.choice(((), (), (), (n, edge(8, 32)), (edge(1, 16), n, edge(8))))
    group = (n, n) if activation in GLU_GATES else group
    epilogue = Epilogue(rng.random() < 0.4, activation, rng.random() < 0.3)
    dtype = rng.choice(list(ITEM_BYTES))
    norm = rng.choice((None, 1e-5))
    return Matmul(m, sum(group) or n, k, dtype, layout, packing, batch, epilogue, group, norm=norm)


def check(name, problem, params, backend):
    """One plan matches float64 at `problem.m` on aligned arrays, and at the least M of the range
    on views that start one element into their buffers."""
    assert legality.why_illegal(FAMILIES[name], problem, params, backend) is None
    plan = FAMILIES[name].plan(problem.compiled, params, backend)
    make = extreme_operands if problem.quantization else random_operands
    least = replace(problem, m=problem.size_range[0])
    for case, operands in (
        (problem, make(problem, 0)),
        (least, offset_operands(least, make(least, 1))),
    ):
        try:
            outputs = plan(operands)
            mx.eval(outputs)
            assert_matches_float64(case, operands, outputs)
        except Exception as error:
            error.add_note(f"{name} {params} on {case}")
            raise


def check_drawn(name, problem, backend):
    """`check` at a legal point that depends only on the family and the problem."""
    params = draw_point(name, problem, random.Random(f"{name} {problem}"))
    assert params, f"{name} has no legal point for {problem}"
    check(name, problem, params, backend)
