"""Lists the weight shapes of real models, for tuning and benchmarking with no model at hand."""

from autotune.errors import AutotuneError
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Matmul

# N and K of each distinct weight, with its calls in one forward step.
PRESETS = {
    "llama-3-8b": {
        (4096, 4096): 64,
        (1024, 4096): 64,
        (14336, 4096): 64,
        (4096, 14336): 32,
        (128256, 4096): 1,
    },
    "smollm2-135m": {
        (576, 576): 60,
        (192, 576): 60,
        (1536, 576): 60,
        (576, 1536): 30,
        (49152, 576): 1,
    },
}
STARTER_SECONDS = 60.0
# Vocabulary heads take most of a minute by themselves.
_LARGEST_STARTER_N = 16384


def weights(name: str) -> dict[tuple[int, int], int]:
    if name.lower() not in PRESETS:
        raise AutotuneError(f"unknown preset {name!r}; choose from {', '.join(PRESETS)}")
    return PRESETS[name.lower()]


def starter(backend: str) -> list[Matmul]:
    """List a minute's work: a model's 4-bit layers at 1 and 4 tokens, and some dense ones."""
    layers = weights("smollm2-135m" if backend == "cpu" else "llama-3-8b")
    shapes = [shape for shape in layers if shape[0] <= _LARGEST_STARTER_N]
    q4 = Quantization(4, 64)
    problems = [Matmul(m, n, k, quantization=q4) for n, k in shapes for m in (1, 4)]
    problems += [Matmul(4, n, k) for n, k in shapes[::2]]
    if backend == "cpu":
        problems.append(Matmul(64, *shapes[2], "float32"))
    return problems
