"""Problems and points that between them reach every path of every CUDA family."""

import random
from dataclasses import replace

from autotune.families import legality, registry
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Epilogue, Matmul
from tests.quantized_cases import FORMATS

# These have their own cases, in test_stacks.py.
_STACKED = ("cuda_batch_skinny", "cuda_batch_tiled", "cuda_packed_nn")
FAMILIES = {
    name: f
    for name, f in registry.serving("cuda", "matmul").items()
    if f.sources and name not in _STACKED
}
Q4 = Quantization(4, 64)
UNPACKING = ["cuda_gemv", "cuda_ring", "cuda_skinny", "cuda_tiled", "cuda_warpgroup"]
FULL = Epilogue(True, "gelu", True)
_GEGLU = Epilogue(activation="geglu_tanh")

_DEEP = [
    *(Matmul(m, 37, 8256, quantization=Q4) for m in (1, 4, 12)),
    *(Matmul(m, 70, 4104, "float16") for m in (1, 9, 30)),
    *(Matmul(m, 270, 1088, "bfloat16", quantization=Q4) for m in (60, 130)),
    Matmul(5, 20, 16320, quantization=Q4),
    Matmul(20, 70, 2056, "float16"),
    Matmul(3, 37, 4100, "float32"),
    Matmul(3, 136, 4100, "bfloat16", "nn"),
    Matmul(33, 45, 300, "float32", "nn", precision="extended"),
]
EDGES = [
    Matmul(1, 1, 1, "float16"),
    Matmul(2, 3, 7, "bfloat16", epilogue=FULL),
    Matmul(3, 33, 515, "bfloat16", epilogue=Epilogue(True, "relu")),
    Matmul(16, 17, 1026, "float16", epilogue=Epilogue(residual=True)),
    Matmul(16, 18, 515, "float32", epilogue=Epilogue(activation="silu")),
    Matmul(4, 47, 576, "float16", quantization=Q4, epilogue=FULL),
    Matmul(4, 48, 4096, "bfloat16", quantization=Q4),
    Matmul(2, 19, 576, "float32", quantization=Quantization(3, 32)),
    Matmul(75, 131, 576, "bfloat16", quantization=Q4, epilogue=FULL),
    Matmul(40, 51, 771, "bfloat16"),
    Matmul(3, 75, 576, quantization=Q4, group=(41, 17, 16, 1), epilogue=Epilogue(bias=True)),
    Matmul(4, 74, 576, quantization=Q4, group=(37, 37), epilogue=Epilogue(True, "swiglu")),
    Matmul(3, 21, 520, epilogue=Epilogue(activation="relu2")),
    Matmul(2, 50, 520, "float16", group=(33, 17)),
    Matmul(35, 66, 520, group=(33, 33), epilogue=Epilogue(activation="swiglu")),
    Matmul(3, 37, 520, "float16", epilogue=Epilogue(True, "gelu_tanh")),
    Matmul(2, 38, 520, group=(19, 19), epilogue=Epilogue(activation="geglu")),
    Matmul(1, 75, 576, quantization=Q4, group=(41, 28, 3, 3), norm=1e-5),
    Matmul(1, 33, 1408, "float16", quantization=Quantization(4, 128), epilogue=FULL, norm=1e-5),
    Matmul(11, 33, 515, "float16", epilogue=FULL, norm=0.25),
    Matmul(20, 33, 2051, "bfloat16", norm=0.25),
    Matmul(4, 74, 4096, "float16", quantization=Q4, group=(37, 37), epilogue=_GEGLU, norm=1e-6),
    Matmul(1, 1, 3, "float32", "nn"),
    Matmul(5, 67, 515, "float16", "nn", epilogue=FULL),
    Matmul(16, 64, 512, "float32", "nn", epilogue=Epilogue(bias=True)),
    Matmul(1, 1, 1, "float32", "nn", precision="extended"),
    Matmul(18, 19, 4096, "float32", "nn", precision="extended"),
]


def with_cores(backend, name):
    """Split-K is only legal where the card is far from full."""
    cores = 64 if name in ("cuda_split_k", "cuda_warpgroup") else 1
    return replace(backend, device=replace(backend.device, cores=cores))


def points(name, problem, backend):
    return list(legality.legal_points(FAMILIES[name], problem, with_cores(backend, name)))


def one_point_each(name, problems, backend, seed=0):
    """A seeded legal point for each of the problems that the family covers."""
    rng = random.Random(seed)
    found = ((problem, points(name, problem, backend)) for problem in problems)
    return [(problem, rng.choice(legal)) for problem, legal in found if legal]


def every_value(name, backend):
    """Few cases that hold every value of every parameter."""
    cases = [(problem, point) for problem in _DEEP for point in points(name, problem, backend)]
    random.Random(1).shuffle(cases)
    missing = {(key, value) for key, values in FAMILIES[name].space.items() for value in values}
    chosen = []
    while missing:
        problem, point = max(cases, key=lambda case: len(missing & case[1].items()))
        assert missing & point.items(), f"{name} never allows {missing}"
        missing -= point.items()
        chosen.append((problem, point))
    return chosen


def format_problems(dtypes=("bfloat16", "float16"), formats=FORMATS):
    """N is odd, and K either an odd number of groups or a multiple of every step."""
    return [
        Matmul(m, 35, k, dtype, quantization=packing)
        for packing in formats
        for dtype in dtypes
        for m, k in ((3, 17 * packing.group_size), (4, 1024), (40, 17 * packing.group_size))
    ]
