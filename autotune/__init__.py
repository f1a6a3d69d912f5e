"""A matmul autotuner for MLX. The names in `__all__` are public; every submodule is private."""

from autotune import stock as _stock  # noqa: F401 (first, for its advice when MLX is missing)
from autotune.errors import AutotuneError
from autotune.regions.classifier import classify
from autotune.runtime.dispatch import reload, stats
from autotune.runtime.explanation import explain
from autotune.runtime.extended import extended_matmul
from autotune.runtime.linear import tuned_linear
from autotune.runtime.patching import fuse, patch, unpatch
from autotune.runtime.recording import record
from autotune.runtime.wrappers import tuned_addmm, tuned_matmul, tuned_quantized_matmul
from autotune.tuning import tune

__all__ = [
    "AutotuneError",
    "classify",
    "explain",
    "extended_matmul",
    "fuse",
    "patch",
    "record",
    "reload",
    "stats",
    "tune",
    "tuned_addmm",
    "tuned_linear",
    "tuned_matmul",
    "tuned_quantized_matmul",
    "unpatch",
]
