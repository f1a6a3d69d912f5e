"""Makes a program's own Metal or CUDA kernel again, from the source that MLX generated for it.

The kernel's object was made before any capture, so its call cannot be hooked. A capture uses the
result only if MLX generates the same kernel from it once more.
"""

import gc
import hashlib
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import mlx.core as mx

from autotune.compiler.graph import Node
from autotune.errors import Fallback

INITIAL_VALUE = "the program gives a custom kernel an init_value, which a graph does not hold"
_METAL = re.compile(
    r"(?P<header>.*?)(?:template <(?P<names>[^\n]*)>\n)?"
    r"\[\[kernel\]\] void NAME\(\n(?P<parameters>.*?)\) \{\n(?P<body>.*)\n\}\n"
    r"(?:\ntemplate \[\[host_name[^\n]* NAME<(?P<values>[^\n]*)>;\n)?",
    re.DOTALL,
)
_CUDA = re.compile(
    r".*?#include <cooperative_groups.h>\n\n(?P<header>.*)namespace mlx::core::cu \{\n\n[^\n]*\n\n"
    r"__global__ void NAME\(\n(?P<parameters>.*?)\) \{\n(?P<body>.*)\n\}\n\n\} [^\n]*\n",
    re.DOTALL,
)
_METAL_BUFFER = re.compile(r"(\w+) \[\[buffer")
_CUDA_BUFFER = re.compile(r"(\w+)(?:,|$)", re.MULTILINE)
_TYPES = {"float": "float32", "bool": "bool_"}
# In the order of MLX's numbers for them.
_MATH_MODES = ("safe", "relaxed", "fast")


class Kernel(NamedTuple):
    """What a custom kernel's primitive holds, but for its name."""

    metal: bool
    header: str
    parameters: str
    body: str
    template: tuple[tuple[str, Any], ...]
    settings: tuple[Any, ...]


def parse(node: Node) -> Kernel:
    name, source, _, *settings = node.arguments
    source = source.replace(name, "NAME")
    if not (found := _METAL.fullmatch(source) or _CUDA.fullmatch(source)):
        raise Fallback("it has a custom kernel whose source is not as MLX generates it")
    parts = found.groupdict()
    template: tuple[tuple[str, Any], ...] = ()
    if parts.get("names"):
        template = tuple(map(_argument, parts["names"].split(", "), parts["values"].split(", ")))
    text = parts["header"], parts["parameters"], parts["body"]
    return Kernel(found.re is _METAL, *text, template, tuple(settings))


def _argument(declaration: str, value: str) -> tuple[str, Any]:
    kind, name = declaration.split()
    if kind == "typename":
        return name, getattr(mx, _TYPES.get(value, value.removesuffix("_t")))
    return name, bool(int(value)) if kind == "bool" else int(value)


def require_no_stored_initial_value() -> None:
    """Raise a `Fallback` if any dictionary, such as a `partial`'s, holds an `init_value`.

    The code that calls a kernel with one need not name it, and a trial of the kernel cannot show
    that it writes all its outputs for other inputs too.
    """
    held = (each for each in gc.get_referents(*gc.get_objects()) if issubclass(type(each), dict))
    if any(hasattr(type(dict.get(each, "init_value")), "__float__") for each in held):
        raise Fallback(INITIAL_VALUE)


@lru_cache(256)
def _function(metal: bool, names: tuple[tuple[str, ...], ...], body: str, **options: Any) -> Any:
    if mode := options.pop("mode", 0):
        options["compile_options"] = {"math_mode": _MATH_MODES[mode]}
    # MLX finds a compiled kernel by its name, which must therefore tell every source apart. It is
    # the same in every process, or macOS could not reuse what it compiled for an earlier one.
    name = f"captured_{hashlib.sha256(repr((names, body, options)).encode()).hexdigest()[:16]}"
    return (mx.fast.metal_kernel if metal else mx.fast.cuda_kernel)(name, *names, body, **options)


def launch(node: Node, arrays: Sequence[mx.array], init_value: float | None = None) -> Any:
    kernel = parse(node)
    grid, threadgroup = kernel.settings[:3], kernel.settings[3:6]
    extents, contiguous, _, _, shared_memory, mode = kernel.settings[6:12]
    strided = (strides or a.size == 1 for (_, strides, _), a in zip(extents, arrays, strict=True))
    if not (contiguous or all(strided)):
        # Passes keep an array's values, but not always its layout.
        raise Fallback("it has a custom kernel that assumes the layout of an input")
    buffers = iter((_METAL_BUFFER if kernel.metal else _CUDA_BUFFER).findall(kernel.parameters))
    inputs = []
    for described in extents:
        # After an input come its shape, its strides and its rank, if the kernel reads them.
        inputs += [next(buffers) for _ in range(1 + sum(described))][:1]
    options = {"header": kernel.header, "ensure_row_contiguous": contiguous}
    if kernel.metal:
        options |= {"atomic_outputs": "atomic<" in kernel.parameters, "mode": mode}
    else:
        options["shared_memory"] = shared_memory
    function = _function(kernel.metal, (tuple(inputs), tuple(buffers)), kernel.body, **options)
    shapes, dtypes = zip(*node.results, strict=True)
    return function(
        inputs=list(arrays),
        output_shapes=shapes,
        output_dtypes=dtypes,
        grid=grid,
        threadgroup=threadgroup,
        template=list(kernel.template),
        init_value=init_value,
    )


def lower(node: Node, arrays: Sequence[mx.array]) -> Any:
    return launch(node, arrays)
