from dataclasses import replace

import mlx.core as mx
import pytest

from autotune.backends import cpu
from autotune.backends.device import Device
from autotune.families import legality, registry
from autotune.ops.formats import Quantization
from autotune.ops.matmul.operands import random_operands
from autotune.ops.matmul.problem import Epilogue, Matmul
from tests.accuracy import assert_matches_float64, offset_operands

BACKEND = cpu.detect()
REWRITES = registry.serving("cpu", "matmul")
PROBLEMS = [
    *(Matmul(5, 67, 256, "float32", layout) for layout in ("nt", "nn", "tn", "tt")),
    Matmul(3, 300, 1024, "bfloat16"),
    Matmul(9, 20, 128, "float16", epilogue=Epilogue(bias=True)),
    Matmul(4, 20, 128, "float32", epilogue=Epilogue(True, "gelu", True)),
    Matmul(6, 24, 128, "bfloat16", "tn", batch=3),
    Matmul(40, 24, 128, "bfloat16"),
    Matmul(5, 70, 128, "bfloat16", quantization=Quantization(4, 64)),
    Matmul(2, 64, 96, "float32", "nn", Quantization(3, 32)),
    Matmul(4, 40, 64, "float32", quantization=Quantization.of(None, None, "mxfp4")),
]


@pytest.fixture(autouse=True)
def on_the_cpu():
    with mx.stream(mx.cpu):
        yield


@pytest.mark.parametrize("name", [name for name in REWRITES if name != "cpu_stream"])
def test_every_legal_point_matches_float64(name):
    family, tried = REWRITES[name], set()
    for problem in PROBLEMS:
        for params in legality.legal_points(family, problem, BACKEND):
            plan = family.plan(problem.compiled, params, BACKEND)
            operands = random_operands(problem, 1)
            assert_matches_float64(problem, operands, plan(offset_operands(problem, operands)))
            tried.add(problem)
    assert tried


def test_leading_dimensions_fold_into_m():
    problem = Matmul(6, 67, 256, "bfloat16")
    operands = random_operands(problem, 2)
    operands = operands._replace(x=operands.x.reshape(2, 3, 256))
    for family in REWRITES.values():
        for params in legality.legal_points(family, problem, BACKEND):
            outputs = family.plan(problem, params, BACKEND)(operands)
            assert_matches_float64(problem, operands, outputs)


def test_the_cpu_stream_is_a_candidate_for_tiny_products_on_a_gpu_alone():
    family, tiny = REWRITES["cpu_stream"], Matmul(2, 16, 16, "float32")
    gpu = replace(BACKEND, device=replace(BACKEND.device, backend="metal"))
    assert family.refusal(tiny, gpu) is None
    assert "already" in family.refusal(tiny, BACKEND)
    assert "too large" in family.refusal(Matmul(4, 4096, 4096), gpu)
    operands = random_operands(tiny, 0)
    assert_matches_float64(tiny, operands, family.plan(tiny, {}, gpu)(operands))


def test_temporary_memory_is_capped():
    small = replace(BACKEND, limits=replace(BACKEND.limits, memory_bytes=2**24))
    problem = Matmul(4, 4096, 4096)
    assert legality.objection(REWRITES["upcast"], problem, {}, BACKEND) is None
    assert "temporary memory" in legality.objection(REWRITES["upcast"], problem, {}, small)


def test_padding_is_seeded_at_the_next_fast_path_of_an_apple_chip():
    m4 = replace(BACKEND, device=Device("metal", "Apple M4 Pro", "applegpu_g16s", 20))
    seeds, affine = REWRITES["pad_m"].seeds, Matmul(2, 4096, 4096, quantization=Quantization())
    assert seeds(affine, m4) == [{"rows": 4}]
    assert seeds(replace(affine, quantization=Quantization(4, 16, "nvfp4")), m4) == [{"rows": 6}]
    assert seeds(replace(affine, m=4), m4) == seeds(affine, BACKEND) == []
