from dataclasses import replace
from math import prod

import mlx.core as mx
import numpy as np
import pytest

from autotune import stock
from autotune.backends import cpu
from autotune.backends.device import Device
from autotune.families import legality, registry
from autotune.ops.formats import Quantization
from autotune.ops.matmul.operands import Operands, Weight, random_operands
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
    Matmul(6, 20, 128, "float32", epilogue=Epilogue(residual=True)),
    Matmul(3, 20, 128, "float32", "tt", batch=2, epilogue=Epilogue(residual=True)),
    Matmul(3, 20, 128, "float32", "nn", batch=2, epilogue=Epilogue(bias=True)),
    Matmul(5, 20, 128, "float32", epilogue=Epilogue(False, "relu", True)),
    Matmul(5, 20, 128, "float32", quantization=Quantization(), epilogue=Epilogue(True, None, True)),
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


@pytest.mark.parametrize("addend", ["bias", "residual"])
@pytest.mark.parametrize("name", ["swap", "pad_m", "split_rows", "split_edge", "split_k", "upcast"])
def test_a_float16_sum_may_pass_the_range_before_its_addend(name, addend):
    problem = Matmul(4, 20, 128, "float16", epilogue=Epilogue(**{addend: True}))
    x, w = mx.full((4, 128), 4, mx.float16), mx.full((20, 128), 137, mx.float16)
    operands = Operands(x, (Weight(w, bias=mx.full(20, -20_000, mx.float16)),))
    if addend == "residual":
        operands = Operands(x, (Weight(w),), mx.full((4, 20), -20_000, mx.float16))
    points = list(legality.legal_points(REWRITES[name], problem, BACKEND))
    assert points
    for params in points:
        (y,) = REWRITES[name].plan(problem, params, BACKEND)(operands)
        assert y.tolist() == [[70_144 - 20_000] * 20] * 4


@pytest.mark.parametrize("upcast", [0, 1])
def test_dequantize_takes_float16_weights_near_the_range(upcast):
    problem = Matmul(2, 8, 64, "float16", quantization=Quantization())
    # Codes of 0 and 15 in turn, which stand for -60,000 and 60,000.
    codes, each = mx.full((8, 8), 0xF0F0F0F0, mx.uint32), mx.ones((8, 1), mx.float16)
    x = mx.tile(mx.array([0, 2**-6], mx.float16), (2, 32))
    plan = REWRITES["dequantize"].plan(problem, {"upcast": upcast}, BACKEND)
    (y,) = plan(Operands(x, (Weight(codes, 8000 * each, -60_000 * each),)))
    assert y.tolist() == [[30_000] * 8] * 2


@pytest.mark.parametrize("name", [name for name in REWRITES if name != "cpu_stream"])
def test_on_cuda_no_product_is_handed_a_misaligned_view(name, monkeypatch):
    """cuBLAS and MLX's quantized kernels fail on one, or lose the GPU."""
    cuda = replace(BACKEND, device=replace(BACKEND.device, backend="cuda"))
    offsets = []

    def address(array):
        return np.asarray(array.view(mx.uint16)).ctypes.data % 16

    def watched(product):
        def call(*arrays, **keywords):
            offsets.extend(address(a) - address(mx.arange(8)) for a in arrays if a is not None)
            return product(*arrays, **keywords)

        return call

    for function in ("matmul", "addmm", "quantized_matmul"):
        monkeypatch.setattr(stock, function, watched(getattr(stock, function)))
    for problem in PROBLEMS:
        for params in legality.legal_points(REWRITES[name], problem, cuda):
            operands = random_operands(problem, 1)
            plan = REWRITES[name].plan(problem.compiled, params, cuda)
            assert_matches_float64(problem, operands, plan(offset_operands(problem, operands)))
    assert set(offsets) == ({0} if name in ("dequantize", "split_k", "upcast") else set())


@pytest.mark.parametrize("name", ["dequantize", "split_k", "upcast"])
def test_on_cuda_a_weight_is_converted_only_once_x_is_known(name, monkeypatch):
    """Sooner, it would be done while a timed chain still waits for its clock to start."""

    def dequantize(w, scales, biases, *, dtype, group_size, **_):
        """A GPU's is one launch, which waits for its scales."""
        return mx.repeat(scales.astype(dtype), group_size, -1)

    monkeypatch.setattr(mx, "dequantize", dequantize)
    cuda, tried = replace(BACKEND, device=replace(BACKEND.device, backend="cuda")), 0
    for problem in (each for each in PROBLEMS if each.epilogue == Epilogue()):
        for params in legality.legal_points(REWRITES[name], problem, cuda):
            plan = REWRITES[name].plan(problem.compiled, params, cuda)
            sizes = sizes_made_before_x(plan, random_operands(problem, 1))
            assert max(sizes, default=0) < problem.n * problem.k
            tried += 1
    assert tried


def sizes_made_before_x(plan, operands):
    mx.eval(operands.arrays)
    mx.export_function((events := []).append, lambda x: plan(operands._replace(x=x)), operands.x)
    waiting, sizes = {events[0]["inputs"][0][0]}, []
    for event in (event for event in events if event["type"] == "primitive"):
        if waiting.isdisjoint(name for name, *_ in event["inputs"]):
            sizes += [prod(shape) for _, shape, _ in event["outputs"] if event["inputs"]]
        else:
            waiting.update(name for name, *_ in event["outputs"])
    return sizes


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
    assert family.why_unsupported(tiny, gpu) is None
    assert "already" in family.why_unsupported(tiny, BACKEND)
    assert "too large" in family.why_unsupported(Matmul(4, 4096, 4096), gpu)
    operands = random_operands(tiny, 0)
    assert_matches_float64(tiny, operands, family.plan(tiny, {}, gpu)(operands))


def test_temporary_memory_is_capped():
    small = replace(BACKEND, limits=replace(BACKEND.limits, memory_bytes=2**24))
    problem = Matmul(4, 4096, 4096)
    assert legality.why_illegal(REWRITES["upcast"], problem, {}, BACKEND) is None
    assert "temporary memory" in legality.why_illegal(REWRITES["upcast"], problem, {}, small)


def test_padding_is_seeded_at_the_next_fast_path_of_an_apple_chip():
    m4 = replace(BACKEND, device=Device("metal", "Apple M4 Pro", "applegpu_g16s", 20))
    seeds, affine = (
        REWRITES["pad_m"].first_guesses,
        Matmul(2, 4096, 4096, quantization=Quantization()),
    )
    assert seeds(affine, m4) == [{"rows": 4}]
    assert seeds(replace(affine, quantization=Quantization(4, 16, "nvfp4")), m4) == [{"rows": 6}]
    assert seeds(replace(affine, m=4), m4) == seeds(affine, BACKEND) == []
