"""From a command's options to the problems that they name."""

from collections import Counter
from dataclasses import dataclass, replace

from autotune.cli import output
from autotune.errors import AutotuneError
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Epilogue, Matmul
from autotune.ops.problem import Problem
from autotune.workloads import presets
from autotune.workloads.files import read_workload
from autotune.workloads.shapes import parse_dtype, parse_ms, parse_shape
from autotune.workloads.values import whole_number
from autotune.workloads.workload import Workload

_PRESET_MS = "3-6"
# These have no say in a workload file's problems, nor in a model's.
_ATTRIBUTES = ("batch", "bias", "activation", "residual", "precision", "group")


@dataclass(frozen=True, slots=True)
class Kind:
    """The options that say everything about a product but its shape. None is not given."""

    dtype: str | None = None
    layout: str | None = None
    bits: int | None = None
    group_size: int | None = None
    mode: str | None = None
    batch: int = 1
    bias: bool = False
    activation: str | None = None
    residual: bool = False
    precision: str = "standard"
    group: str | None = None

    @property
    def quantization(self) -> Quantization | None:
        if self.bits is None and self.mode is None:
            if self.group_size is not None:
                raise AutotuneError("--group-size needs --bits")
            return None
        return Quantization.of(self.bits, self.group_size, (self.mode or "affine").lower())

    def given(self, *names: str) -> list[str]:
        """Those of the named options that are not at their defaults."""
        return [name for name in names if getattr(self, name) != getattr(Kind(), name)]

    def problem(self, m: int, n: int, k: int) -> Problem:
        dtype, layout = ("float32", "nn") if self.precision == "extended" else ("bfloat16", "nt")
        return Matmul(
            m,
            n,
            k,
            parse_dtype(dtype if self.dtype is None else self.dtype),
            layout if self.layout is None else self.layout.lower(),
            self.quantization,
            self.batch,
            Epilogue(self.bias, self.activation, self.residual),
            ()
            if self.group is None
            else tuple(whole_number("--group", n) for n in self.group.split("+")),
            self.precision,
        )


def workload(
    kind: Kind, shapes: list[str] | None, file: str | None, preset: str | None, ms: str | None
) -> Workload:
    """Every problem named, with its calls. `ms` takes the place of each problem's own M."""
    # A bad option is reported even when no shape comes to use it.
    replace(kind, group=None, activation=None).problem(1, 128, 128)
    calls = Counter(kind.problem(*parse_shape(shape)) for shape in shapes or ())
    if file is not None:
        calls.update(_from_file(kind, file))
    if preset is not None:
        for (n, k), count in presets.weights(preset).items():
            calls.update({kind.problem(m, n, k): count for m in parse_ms(ms or _PRESET_MS)})
    return dict(calls) if ms is None else _at_each_m(calls, parse_ms(ms))


def _from_file(kind: Kind, file: str) -> Workload:
    plain = Kind(kind.dtype, kind.layout, kind.bits, kind.group_size, kind.mode)
    typical = plain.problem(1, 128, 128)
    calls = read_workload(
        file,
        dtype=typical.dtype,
        layout=typical.layout,
        quantization=typical.quantization,
        note=output.note,
    )
    for name in kind.given(*_ATTRIBUTES):
        output.tell(f"Note: --{name} does not apply to {file}; a column `{name}` in it would.")
    return calls


def check_model(kind: Kind, model: str | None, fuse: bool) -> None:
    """Raise for options that make no sense with a model, or without one."""
    if model is None:
        if fuse:
            raise AutotuneError("--fuse needs --model; `run --fuse --record` records fused shapes")
        return
    if given := kind.given("layout", *_ATTRIBUTES):
        raise AutotuneError(f"--{given[0]} does not go with --model, whose layers decide that")


def traced(kind: Kind, model: str, ms: str | None, fuse: bool) -> Workload:
    """The problems of a model's steps."""
    from autotune.workloads import models, tracing

    rows = None if ms is None else parse_ms(ms)
    calls, notes = tracing.trace(
        models.build(model, kind.dtype, kind.quantization, output.note)[0], rows, fuse
    )
    for note in notes:
        output.tell(f"Note: {note}.")
    return calls


def starter(kind: Kind, backend: str, ms: str | None) -> Workload:
    """The built-in set, in whatever kind and at whatever M the options ask for."""
    calls = presets.starter(backend)
    if kind != Kind():
        calls = {kind.problem(p.m, p.n, p.k): count for p, count in calls.items()}
    return calls if ms is None else _at_each_m(calls, parse_ms(ms))


def _at_each_m(calls: Workload, ms: list[int]) -> Workload:
    spread: Workload = Counter()
    for problem, count in calls.items():
        for m in ms:
            spread[replace(problem, m=m)] += count
    return dict(spread)
