"""Runs a function's Python once, and gives its graph. Nothing is evaluated.

MLX's exporter lists the primitives. A composite call, which MLX splits up differently on each
device or cannot export, is hooked and leaves one marker in the graph instead.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar, copy_context
from functools import cache, partial, wraps
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeVar

import mlx.core as mx

from autotune import stock
from autotune.compiler import custom_kernels, gc_pause, primitives
from autotune.compiler.graph import INPUT, ITEM, Call, Graph, Node, Operand, constant
from autotune.dispatch import probes
from autotune.errors import Fallback
from autotune.ops.gated_delta import stock as gated_delta
from autotune.ops.ssm import operation as ssm
from autotune.patching import call_hooks, hooks
from autotune.patching.patcher import Function, Hooks, Maker, bracket, is_native, patcher

T = TypeVar("T")
Arrays = Callable[..., Sequence[mx.array]]
# Is shown each Python function before it first runs. It says whether that is all it need see of it.
Observer = Callable[[FrameType], bool]

RMS_NORM, ROPE, ATTENTION = "rms_norm", "rope", "attention"
GATED_DELTA_ARGUMENTS = ("q", "k", "v", "g", "beta", "state", "mask")
NEEDS_VALUES = "its code needs the value of an array, such as a cache's offset"
_OUR_FILES = bracket.__code__.co_filename.removesuffix("patching/patcher.py"), "<dispatch of "
_MARKER = "autotune_composite"
# The exporter drops a primitive's stream, and a custom kernel's initial value.
_STREAMS = frozenset({"stream", "set_default_device", "set_default_stream"})
_INITIAL_VALUE = "init_value"

# The composite calls of the capture in progress: each one's kind and arguments.
_calls: ContextVar[list[tuple[str, Call]] | None] = ContextVar("calls", default=None)


class _Stop(BaseException):
    """Carries an observer's `Fallback` past any `except Exception` in the function."""


def is_recording() -> bool:
    """Say whether this code runs for a capture, and outside any composite call."""
    return _calls.get() is not None


def composite(kind: str, function: Function, *names: str) -> Function:
    """Wrap `function` so that a capture sees each call as one node.

    Args:
        names: Those of its first parameters, for rules that read them.
    """

    foreign = isinstance(function, FunctionType) and not is_ours(function.__code__)

    @wraps(function)
    def hook(*arguments: Any, **keywords: Any) -> Any:
        if (calls := _calls.get()) is None:
            return function(*arguments, **keywords)
        work = partial(_marked, calls, kind, function, names, arguments, keywords)
        return work() if foreign else unobserved(work)

    return hook


def _marked(
    calls: list[tuple[str, Call]],
    kind: str,
    function: Function,
    names: Sequence[str],
    arguments: Sequence[Any],
    keywords: dict[str, Any],
) -> Any:
    """Add a call to `calls`, and give markers in place of its results."""
    arrays: list[mx.array] = []
    places = (names[i] if i < len(names) else str(i) for i in range(len(arguments)))
    given = (*zip(places, arguments, strict=True), *keywords.items())
    call = Call(function, {name: _noted(value, arrays) for name, value in given}, len(arguments))
    # The real call gives the shapes of its results, and raises its own errors.
    _calls.set(None)
    try:
        result = call.run(arrays)
    finally:
        _calls.set(calls)
    if _are_constants(arrays):
        return result
    real = [result] if isinstance(result, mx.array) else result
    markers = _marker(len(arrays), len(real))(
        inputs=arrays,
        output_shapes=[_shape(array) for array in real],
        output_dtypes=[array.dtype for array in real],
        grid=(len(calls), 1, 1),
        threadgroup=(1, 1, 1),
    )
    calls.append((kind, call))
    return type(result)(markers) if real is result else markers[0]


_shape = vars(mx.array)["shape"].fget


def _are_constants(arrays: list[mx.array]) -> bool:
    """Say whether no array depends on an input. A function may keep such a result for later."""
    try:
        mx.async_eval(arrays)
    except (ValueError, RuntimeError):
        return False
    return True


def _noted(value: Any, arrays: list[mx.array]) -> Any:
    if isinstance(value, mx.array):
        arrays.append(value)
        return Operand(len(arrays) - 1)
    if type(value) in (list, tuple):
        return type(value)([_noted(each, arrays) for each in value])
    return value


@cache
def _marker(inputs: int, outputs: int) -> Function:
    """Make a kernel that every build of MLX can export, and that none can run or differentiate.

    So a marker that left its capture, or that a gradient passed through, raises an error.
    """
    names = [f"a{index}" for index in range(inputs + outputs)]
    kernel: Function = stock.metal_kernel(_MARKER, names[:inputs], names[inputs:], "#error")
    return kernel


def _native(kind: str, *names: str) -> Maker:
    """A program's own wrapper is left in place, so that its code runs and is seen."""
    return lambda own: composite(kind, own, *names) if is_native(own) else own


# MLX cannot export these, on some device at least.
_OPAQUE = {
    mx: """bitwise_invert contiguous dequantize from_fp8 gather_qqmm logcumsumexp qqmm quantize
        segmented_mm to_fp8""",
    mx.array: "__invert__",
    mx.fast: "cross_entropy gated_delta_update layer_norm",
    mx.linalg: "lu lu_factor",
}
_COMPOSITES: Hooks = {
    (mx.fast, "rms_norm"): _native(RMS_NORM, "x", "weight", "eps"),
    (mx.fast, "rope"): _native(ROPE, "a", "dims"),
    (mx.fast, "scaled_dot_product_attention"): _native(ATTENTION, "q", "k", "v"),
    **{(owner, name): _native(name) for owner in _OPAQUE for name in _OPAQUE[owner].split()},
}


_RECURRENCES = {
    gated_delta.MODULE: ((gated_delta.LOOP, gated_delta.KERNEL), GATED_DELTA_ARGUMENTS),
    ssm.MODULE: ((ssm.SCAN, ssm.KERNEL), ssm.ARGUMENTS),
}


def _composites() -> Hooks:
    """Add the functions of mlx-lm's recurrences, if the program has imported them."""

    def make(path: str, name: str, own: Function) -> Function:
        original = call_hooks.is_original(f"{path}.{name}", own)
        return composite(name, own, *_RECURRENCES[path][1]) if original else own

    places = ((path, name) for path, (names, _) in _RECURRENCES.items() for name in names)
    imported = (place for place in places if hasattr(sys.modules.get(place[0]), place[1]))
    return {**_COMPOSITES, **{(sys.modules[p], n): partial(make, p, n) for p, n in imported}}


def capture(
    function: Arrays, inputs: Sequence[mx.array], observer: Observer | None = None, **more: Hooks
) -> Graph:
    """Give the graph of `function(*inputs)`. Only the inputs' shapes and dtypes matter.

    Args:
        observer: It may raise a `Fallback` to keep a function from running.
        more: Further hooks to have in place meanwhile.

    Raises:
        Fallback: If the function raised, or its graph would not hold all that it does.
    """
    calls: list[tuple[str, Call]] = []
    codes: dict[int, CodeType] = {}

    def recorded(*arrays: mx.array) -> Sequence[mx.array]:
        _calls.set(calls)
        probes.capturing.set(True)
        return observe(partial(function, *arrays), observer, codes)

    work = partial(copy_context().run, _exported, recorded, inputs, calls)
    try:
        graph = gc_pause.during(
            partial(patcher.call, work, hooks.PER_CALL, composites=_composites(), **more)
        )
    except Fallback:
        raise
    except Exception as error:  # A function may raise anything at a placeholder.
        raise _explained(error) from None
    _require_whole(graph, {w for code in codes.values() if not is_ours(code) for w in words(code)})
    return graph


def observe(work: Callable[[], T], observer: Observer | None, codes: dict[int, CodeType]) -> T:
    """Run `work`, and add to `codes`, by `id`, each function that it runs on this thread."""

    def on_call(frame: FrameType, event: str, argument: Any) -> None:
        if id(code := frame.f_code) not in codes:
            try:
                if observer is None or observer(frame):
                    codes[id(code)] = code
            except Fallback as fallback:
                raise _Stop(fallback) from None

    try:
        return bracket(partial(sys.settrace, on_call), work, partial(sys.settrace, sys.gettrace()))
    except _Stop as stop:
        raise stop.args[0] from None


def unobserved(work: Callable[[], T]) -> T:
    """Run some of our own code within a capture. Python runs it far faster without an observer."""
    return bracket(partial(sys.settrace, None), work, partial(sys.settrace, sys.gettrace()))


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_OUR_FILES)


def words(code: CodeType) -> Iterator[str]:
    """List the names by which some code could reach an attribute, a key or a keyword."""
    yield from code.co_names
    for value in code.co_consts:
        yield from (v for v in (value if type(value) is tuple else (value,)) if type(v) is str)


def _explained(error: Exception) -> Fallback:
    text = str(error)
    if "eval" in text and "transformations" in text:
        return Fallback(NEEDS_VALUES)
    if "primitive Load" in text:
        return Fallback(
            "it reads an array that is not loaded yet; call mx.eval on its weights first"
        )
    if "uncaptured inputs" in text:
        return Fallback("it reads a weight through a function that it has compiled itself")
    if "Not implemented for CustomKernel" in text:
        return Fallback("it applies a transform to a norm, a rotation or attention")
    return Fallback.after("it could not be captured", error)


def _exported(function: Arrays, arrays: Iterable[mx.array], calls: list[tuple[str, Call]]) -> Graph:
    """Read the exporter's events. It lists inputs, outputs and constants before any primitive."""
    nodes: dict[str, Node] = {}
    ends: dict[str, list[str]] = {}

    def take(event: dict[str, Any]) -> None:
        if (what := event["type"]) == "primitive":
            kind, arguments, results = event["name"], tuple(event["arguments"]), event["outputs"]
            inputs = tuple([nodes[each[0]] for each in event["inputs"]])
            if kind == "CustomKernel" and _MARKER in arguments[0]:
                kind, arguments = calls[arguments[3]]
            if len(results) == 1:
                [(name, shape, dtype)] = results
                nodes[name] = Node(kind, shape, dtype, inputs, arguments)
                return
            whole = Node(kind, tuple([each[1:] for each in results]), None, inputs, arguments)
            for index, (name, shape, dtype) in enumerate(results):
                nodes[name] = Node(ITEM, shape, dtype, (whole,), index)
        elif what == "constants":
            nodes.update({name: constant(array) for name, array in event[what]})
        elif what in ("inputs", "outputs"):
            ends[what] = [each[0] for each in event[what]]
            if what == "inputs":
                nodes.update({name: Node(INPUT, *form) for name, *form in event[what]})

    stock.export_function(take, function, *arrays)
    return Graph(
        [nodes[name] for name in ends["inputs"]], [nodes[name] for name in ends["outputs"]]
    )


def _require_whole(graph: Graph, mentioned: set[str]) -> None:
    """Raise a `Fallback` unless the graph holds all that is needed to run it."""
    if not mentioned.isdisjoint(_STREAMS):
        raise Fallback("its code names a stream or a device, which a graph does not hold")
    doubtful = {}
    for node in graph.nodes:
        if node.kind == "CustomKernel" and _INITIAL_VALUE in mentioned:
            raise Fallback(custom_kernels.INITIAL_VALUE)
        if not primitives.is_fully_known(node):
            doubtful[node.kind, repr(node.arguments)] = node
    for node in doubtful.values():
        if not _comes_back(node):
            raise Fallback(f"it uses MLX's {node.kind} in a form that is not known here")


def _comes_back(node: Node) -> bool:
    """Say whether lowering the node makes the very same primitive."""
    like = [mx.zeros(source.shape, source.dtype) for source in node.inputs]
    try:
        again = _exported(lambda *arrays: primitives.lower(node, arrays), like, [])
    except Exception:  # A later MLX may fail in any way.
        return False
    return any(primitives.is_same(node, other) for other in again.nodes)
