"""The CUDA families for a batch of weights, and for quantized weights with transpose=False."""

from dataclasses import replace

import pytest

from autotune.families import legality, registry
from autotune.ops.formats import Quantization
from autotune.ops.matmul.operands import random_operands
from autotune.ops.matmul.problem import Matmul
from tests.accuracy import assert_matches_float64, offset_operands
from tests.cuda import cards, cases
from tests.cuda.cases import FULL, Q4
from tests.experts.cases import every_value, exhaustive, one_point_each
from tests.quantized_cases import FORMATS, extreme_operands

NAMES = ("cuda_batch_skinny", "cuda_batch_tiled", "cuda_packed_nn")
FAMILIES = {name: registry.for_backend("cuda")[name] for name in (*NAMES, "cuda_warpgroup")}
every_family = pytest.mark.parametrize("name", NAMES)
everywhere = pytest.mark.parametrize("where", cards.WHERE)
EDGES = [
    Matmul(1, 3, 7, "float16", batch=2),
    Matmul(11, 35, 192, quantization=Q4, batch=3, epilogue=FULL),
    Matmul(41, 19, 96, quantization=Quantization.of(None, None, "mxfp4"), batch=2),
    Matmul(1, 64, 1, layout="nn", quantization=Q4),
    Matmul(19, 160, 77, "float16", "nn", Quantization(3, 32), batch=2, epilogue=FULL),
    Matmul(70, 192, 136, layout="nn", quantization=Q4),
]
DEEP = [
    Matmul(2, 35, 3072, quantization=Q4, batch=2),
    Matmul(5, 20, 136, batch=2),
    *(Matmul(m, 70, 1088, quantization=Q4, batch=2) for m in (5, 12, 70)),
    *(Matmul(m, 192, 520, layout="nn", quantization=Q4) for m in (9, 40)),
]


def check(name, backend, chosen, make=random_operands):
    chosen = list(chosen)
    assert chosen
    for problem, params in chosen:
        print(problem, params)
        plan, operands = FAMILIES[name].plan(problem.compiled, params, backend), make(problem, 7)
        assert_matches_float64(problem, operands, plan(operands))
        assert_matches_float64(problem, operands, plan(offset_operands(problem, operands)))


@everywhere
@every_family
def test_edge_sizes_and_epilogues(where, name):
    backend = cards.running(where)
    check(name, backend, one_point_each(FAMILIES[name], EDGES, backend))


@pytest.mark.slow
@pytest.mark.parametrize(("where", "name"), exhaustive(NAMES, emulated=["cuda_packed_nn"]))
def test_every_value_of_every_parameter(where, name):
    backend = cards.running(where)
    check(name, backend, every_value(FAMILIES[name], DEEP, backend))


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("packing", [*FORMATS[:18:4], FORMATS[10], *FORMATS[-3:]], ids=str)
def test_every_format_packed_along_n(where, packing):
    backend, problem = cards.running(where), Matmul(3, 5 * packing.group_size, 70, layout="nn")
    problems = [replace(problem, dtype=t, quantization=packing) for t in ("bfloat16", "float16")]
    chosen = one_point_each(FAMILIES["cuda_packed_nn"], problems, backend)
    check("cuda_packed_nn", backend, chosen, extreme_operands)


@everywhere
def test_hoppers_gemm_takes_weights_packed_along_n(where):
    backend = cards.running(where, "cuda_warpgroup")
    problems = [
        Matmul(70, 320, 200, layout="nn", quantization=Q4, epilogue=FULL),
        Matmul(130, 512, 1088, layout="nn", quantization=Q4),
        Matmul(19, 160, 77, "float16", "nn", Quantization(3, 32)),
        Matmul(40, 288, 520, layout="nn", quantization=Quantization.of(None, None, "mxfp4")),
    ]
    check("cuda_warpgroup", backend, cases.one_point_each("cuda_warpgroup", problems, backend))


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("packing", [*FORMATS[:18:4], FORMATS[10], *FORMATS[-3:]], ids=str)
def test_hoppers_gemm_takes_every_format_packed_along_n(where, packing):
    backend = cards.running(where, "cuda_warpgroup")
    problem = Matmul(20, 9 * packing.group_size, 270, layout="nn", quantization=packing)
    points = cases.points("cuda_warpgroup", problem, backend)
    # One tile for each warp, then as many as the format allows.
    narrow, *_, wide = sorted(points, key=lambda p: (p["bn"] // p["wn"], p["bn"]))
    chosen = [(replace(problem, dtype="float16"), narrow), (problem, wide)]
    check("cuda_warpgroup", backend, chosen, extreme_operands)


@cards.needs_linux
@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("cuda_batch_skinny", Matmul(1, 512, 128, quantization=Q4, batch=128)),
        ("cuda_batch_tiled", Matmul(256, 256, 512, quantization=Q4, batch=20)),
        ("cuda_packed_nn", Matmul(2048, 4096, 14336, layout="nn", quantization=Q4)),
    ],
)
def test_real_shapes_have_seeds_that_compile(name, problem, tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_AUTOTUNE_CACHE", str(tmp_path))
    family, card = FAMILIES[name], cards.A100
    seeds = family.first_guesses(problem, card)
    family.plan(
        problem, next(p for p in seeds if not legality.why_illegal(family, problem, p, card)), card
    )
    assert list(tmp_path.rglob("*.cubin"))
