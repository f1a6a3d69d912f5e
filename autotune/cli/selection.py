"""Declares the options that name problems, and turns them into problems."""

from collections import Counter
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from autotune.cli import options, output
from autotune.errors import AutotuneError
from autotune.ops import registry
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Epilogue, Matmul
from autotune.ops.problem import Problem
from autotune.workloads import Workload, presets
from autotune.workloads.files import read_workload
from autotune.workloads.values import parse_dtype, parse_ms, parse_shape, whole_number

if TYPE_CHECKING:
    from autotune.bench.loading import ModelSpec
    from autotune.bench.plan import ModelPlan

_PRESET_MS = "3-6"
_KV_BITS, _LONGEST_CONTEXT = (2, 3, 4, 5, 6, 8), 262_144


@dataclass(frozen=True, slots=True)
class Format:
    """The options for how weights are stored. Each is None if it was not given."""

    dtype: Annotated[str | None, Option(help="bfloat16 (the default), float16 or float32.")] = None
    bits: Annotated[int | None, Option(help="Bits of each quantized weight.")] = None
    group_size: Annotated[int | None, Option(help="Weights that share a scale. Default: 64.")] = (
        None
    )
    mode: Annotated[str | None, Option(help="affine, mxfp4, nvfp4 or mxfp8.")] = None

    @property
    def quantization(self) -> Quantization | None:
        if self.bits is None and self.mode is None:
            if self.group_size is not None:
                raise AutotuneError("--group-size needs --bits")
            return None
        return Quantization.of(self.bits, self.group_size, (self.mode or "affine").lower())


@dataclass(frozen=True, slots=True)
class Kind(Format):
    """The options for everything about a product but its shape."""

    layout: Annotated[str | None, Option(help="nt (x @ w.T, the default), nn, tn or tt.")] = None
    batch: Annotated[int, Option(help="Independent products, each with its own weight.")] = 1
    bias: Annotated[bool, Option("--bias", help="Add a bias, as addmm and nn.Linear do.")] = False
    activation: Annotated[
        str | None, Option(help="Then apply relu, gelu or silu; swiglu with --group.")
    ] = None
    residual: Annotated[bool, Option("--residual", help="Then add an MxN array.")] = False
    precision: Annotated[str, Option(help="standard, or extended for extended_matmul.")] = (
        "standard"
    )
    group: Annotated[
        str | None, Option(metavar="N+N[+N]", help="Widths of weights that share the input.")
    ] = None

    @property
    def given(self) -> list[str]:
        """List the options beyond the format that are not at their defaults."""
        beyond = fields(Kind)[len(fields(Format)) :]
        return [field.name for field in beyond if getattr(self, field.name) != field.default]

    def product(self, m: int, n: int, k: int) -> Matmul:
        dtype, layout = ("float32", "nn") if self.precision == "extended" else ("bfloat16", "nt")
        widths = () if self.group is None else self.group.split("+")
        return Matmul(
            m,
            n,
            k,
            parse_dtype(dtype if self.dtype is None else self.dtype),
            layout if self.layout is None else self.layout.lower(),
            self.quantization,
            self.batch,
            Epilogue(self.bias, self.activation, self.residual),
            tuple(whole_number("--group", n) for n in widths),
            self.precision,
        )

    def problem(self, word: str) -> Problem:
        """Read the problem that MxNxK names, or another operation's own form."""
        stored = {"dtype": parse_dtype(self.dtype or "bfloat16")}
        stored |= self.quantization.keywords if self.quantization else {}
        if (problem := registry.from_text(word, stored)) is None:
            return self.product(*parse_shape(word))
        if self.given:
            raise AutotuneError(f"--{self.given[0]} is for MxNxK, and does not go with {word}")
        return problem

    def read(self, files: list[str] | None) -> Workload:
        """Read the problems in these files. The format and layout stand in for absent columns."""
        calls: Counter[Problem] = Counter()
        for file in files or ():
            usual = Kind(self.dtype, self.bits, self.group_size, self.mode, self.layout)
            like = usual.product(1, 128, 128)
            how = {"dtype": like.dtype, "layout": like.layout}
            calls += read_workload(file, **how, quantization=like.quantization, note=output.note)
            for name in (name for name in self.given if name != "layout"):
                output.note(f"--{name} does not apply to {file}; a column `{name}` in it would")
        return calls


@dataclass(frozen=True, slots=True)
class Usage:
    """How a model will be run, in the words of mlx-lm's own options."""

    kv_bits: Annotated[int | None, Option(help="With --model: bits of a quantized cache.")] = None
    context: Annotated[
        int | None, Option(metavar="TOKENS", help="With --model: the longest context.")
    ] = None
    adapter_path: Annotated[
        str | None, Option(metavar="DIR", help="With --model: a LoRA adapter's folder.")
    ] = None

    def __post_init__(self) -> None:
        if self.kv_bits not in (None, *_KV_BITS):
            listed = ", ".join(map(str, _KV_BITS))
            raise AutotuneError(f"--kv-bits must be one of {listed}, not {self.kv_bits}")
        if self.context is not None and not 1 <= self.context <= _LONGEST_CONTEXT:
            raise AutotuneError(
                f"--context must be from 1 to {_LONGEST_CONTEXT:,}, not {self.context}"
            )


@dataclass(frozen=True, slots=True)
class Selection:
    """Any mix of shapes, files, a preset and models."""

    shapes: options.Shapes = None
    kind: Kind = Kind()
    files: options.Workloads = None
    preset: Annotated[
        str | None, Option(metavar="NAME", help="The weight shapes of llama-3-8b or smollm2-135m.")
    ] = None
    models: options.Models = None
    m: Annotated[
        str | None, Option("--m", metavar="LIST", help="Values of M, such as 1-8,512.")
    ] = None
    usage: Usage = Usage()

    def __post_init__(self) -> None:
        # A bad option is reported even when no shape comes to use it.
        replace(self.kind, group=None, activation=None).product(1, 128, 128)
        if self.models and (given := self.kind.given):
            raise AutotuneError(f"--{given[0]} does not go with --model, whose layers decide that")
        self.need_model(**asdict(self.usage))

    @property
    def ms(self) -> list[int] | None:
        return None if self.m is None else parse_ms(self.m)

    def need_model(self, **given: object) -> None:
        """Raise if any of these options was given without a model."""
        for name, value in given.items():
            if value and not self.models:
                raise AutotuneError(f"--{name.replace('_', '-')} needs --model")

    def specs(self) -> list["ModelSpec"]:
        """Say how to build each model. An adapter is the first one's, as the rest are drafts."""
        from autotune.bench.loading import ModelSpec

        adapters = {0: self.usage.adapter_path}
        return [
            ModelSpec(name, self.kind.dtype, self.kind.quantization, adapters.get(index))
            for index, name in enumerate(dict.fromkeys(self.models or ()))
        ]

    def plans(self) -> list["ModelPlan"]:
        """Trace each model."""
        from autotune.bench.plan import ModelPlan

        usage = self.usage.context, self.usage.kv_bits
        return [ModelPlan.of(spec, self.ms, *usage, output.note) for spec in self.specs()]

    @property
    def only_files(self) -> bool:
        """Whether every problem comes from a workload file, with the size and calls given there."""
        return bool(self.files) and not (self.shapes or self.preset or self.models or self.ms)

    def named(self) -> Workload:
        """List every problem but the models', with its calls."""
        calls = Counter(map(self.kind.problem, self.shapes or ()))
        calls.update(self.kind.read(self.files))
        if self.preset is not None:
            for (n, k), count in presets.weights(self.preset).items():
                ms = self.ms or parse_ms(_PRESET_MS)
                calls.update({self.kind.product(m, n, k): count for m in ms})
        return self._at_each_m(calls)

    def starter(self, backend: str) -> Workload:
        """List the built-in set, in whatever kind and at whatever M the options ask for."""
        products = presets.starter(backend)
        if self.kind != Kind():
            products = [self.kind.product(p.m, p.n, p.k) for p in products]
        return self._at_each_m(dict.fromkeys(products, 1))

    def _at_each_m(self, calls: Workload) -> Workload:
        if (ms := self.ms) is None:
            return dict(calls)
        spread: Workload = Counter()
        for problem, count in calls.items():
            for size in ms if problem.size_field == "m" else [problem.size]:
                spread[problem.at(size)] += count
        return dict(spread)
