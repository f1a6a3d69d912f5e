"""A matmul autotuner for MLX. The names in `__all__` are public; every submodule is private."""

from autotune import startup as _startup  # noqa: F401 (first, for Ctrl-C during the rest)
from autotune import stock as _stock  # noqa: F401 (for its advice when MLX is missing)
from autotune.compiler.function import compile
from autotune.dispatch import dispatcher as _dispatcher
from autotune.dispatch.explanation import explain
from autotune.dispatch.tuned import (
    extended_matmul,
    tuned_addmm,
    tuned_attention,
    tuned_gather_mm,
    tuned_gather_qmm,
    tuned_linear,
    tuned_matmul,
    tuned_quantized_matmul,
)
from autotune.errors import AutotuneError
from autotune.lm.model_hook import fuse
from autotune.ops.matmul.regions import classify
from autotune.patching.hooks import patch, unpatch
from autotune.patching.recording import record
from autotune.tuning import tune

__version__ = "0.2.0"

reload, stats = _dispatcher.reload, _dispatcher.stats

__all__ = [
    "AutotuneError",
    "classify",
    "compile",
    "explain",
    "extended_matmul",
    "fuse",
    "patch",
    "record",
    "reload",
    "stats",
    "tune",
    "tuned_addmm",
    "tuned_attention",
    "tuned_gather_mm",
    "tuned_gather_qmm",
    "tuned_linear",
    "tuned_matmul",
    "tuned_quantized_matmul",
    "unpatch",
]
