"""Every primitive that MLX's Python can make is captured, built again, and gives the same bits."""

import re
from functools import partial
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.core import quantize
from mlx.core.fast import layer_norm, rms_norm, rope, scaled_dot_product_attention

from autotune.compiler import capture, custom_kernels, executor, primitives, trees
from autotune.compiler.passes.simplify import simplify
from autotune.errors import Fallback

ON_CPU = mx.default_device() == mx.cpu
UNARY = """abs arccos arcsin arcsinh arctan arctanh ceil cos cosh erf erfinv exp expm1 floor log
log2 log10 log1p negative round rsqrt sigmoid sign sin sinh sqrt square tan tanh logical_not
stop_gradient contiguous hadamard_transform softmax sort argsort"""
BINARY = """add subtract multiply divide floor_divide remainder divmod power maximum minimum
arctan2 logaddexp equal not_equal greater greater_equal less less_equal logical_and logical_or"""
ALONG = """sum prod min max all any mean var argmin argmax logsumexp cumsum cumprod cummax cummin
logcumsumexp median"""
BITWISE = "bitwise_and bitwise_or bitwise_xor left_shift right_shift"
INDEX = {
    "slice": (slice(1, None), slice(None, None, 2)),
    "backward": (..., slice(None, None, -1)),
    "backward part": (slice(None), slice(-1, 0, -2)),
    "empty": (slice(1, 1),),
    "row": (1,),
    "rows": ("i",),
    "later rows": (slice(None), "i"),
    "two indices": ("i", slice(None), "i"),
    "neighbours": ("i", "i"),
    "rows and a slice": ("i", slice(1, 3)),
    "new axis": (None, ..., "i"),
}


def integers(x):
    return mx.stop_gradient(8 * x).astype(mx.int32)


def indexed(index, x):
    rows = integers(x[0, 0, :2]) * 0 + mx.array([-1, 0])
    return tuple(rows if isinstance(part, str) else part for part in index)


def written(index, x):
    x[indexed(index, x)] = 2 * x[indexed(index, x)] + 1
    return x


def masked(x):
    x[x > 0.5] = mx.arange(x.size, dtype=x.dtype)
    return x


def packed(x, mode="affine"):
    return mx.quantize(mx.tile(x, (1, 8, 16)), mode=mode)


def gathered(x, mode="affine", **named):
    rows, chosen = mx.tile(x, 16)[:, :1], mx.sort(integers(x[:, 0, 0]) % 2)
    named = {name: chosen if value == "i" else value for name, value in named.items()}
    if mode is None:
        return mx.gather_mm(rows, mx.tile(x, 16).swapaxes(1, 2), **named)
    return mx.gather_qmm(rows, *packed(x, mode), mode=mode, **named)


def square(x):
    return x[0, :, :4] @ x[0, :, :4].T + mx.eye(4)


def heads(x):
    return mx.tile(x, 8)[None]


def key(x):
    return integers(x[0, 0, :2]).astype(mx.uint32)


def blocks(x, *masks):
    given = dict.fromkeys(masks, x[0, :2, :2] > 0.5)
    return mx.block_masked_mm(*[mx.tile(x[0], (16, 8))] * 2, 32, **given)


rotated = partial(rope, dims=4, traditional=False, base=1e4, scale=0.5, offset=3)
# Each takes an array of 2 x 4 x 8, between 0.1 and 0.9.
CASES = {
    **{n: lambda x, n=n: getattr(mx, n)(x) for n in UNARY.split()},
    **{n: lambda x, n=n: getattr(mx, n)(x, x[:1, :, ::-1]) for n in BINARY.split()},
    **{n: lambda x, n=n: [getattr(mx, n)(x, axis=a) for a in (1, -1)] for n in ALONG.split()},
    **{n: lambda x, n=n: getattr(mx, n)(integers(x), integers(x[0])) for n in BITWISE.split()},
    **{f"get {n}": lambda x, i=i: x[indexed(i, x)] for n, i in INDEX.items()},
    **{f"set {n}": partial(written, i) for n, i in INDEX.items()},
    **{f"add {n}": lambda x, i=i: x.at[indexed(i, x)].add(3) for n, i in INDEX.items()},
    **{
        f"grad {n}": mx.grad(lambda x, i=i: (x[indexed(i, x)] ** 2).sum()) for n, i in INDEX.items()
    },
    **{
        f"at {n}": lambda x, n=n: [getattr(x.at[i], n)(0.5) for i in (mx.array([1]), slice(1, 2))]
        for n in ("subtract", "multiply", "maximum", "minimum")
    },
    "an input": lambda x: [x, x],
    "in place": lambda x: x.__copy__().__iadd__(1).__imul__(x),
    "arccosh": lambda x: mx.arccosh(x + 1),
    "invert": lambda x: ~integers(x),
    "whole division": lambda x: integers(x) // 3,
    "complex": lambda x: [mx.real(z := x * 1j + 2), mx.imag(mx.conj(z))],
    "NaN is equal": lambda x: mx.array_equal(mx.log(x - 0.5), mx.log(x - 0.5) + 0, equal_nan=True),
    "where": lambda x: mx.where(x[0] > 0.5, x, 1),
    "broadcasts": lambda x: mx.broadcast_to(x[0, 0], x.shape) + mx.broadcast_to(x[0], x.shape),
    "casts": lambda x: [x.T.astype(mx.float16), x.view(mx.uint8), x.astype(mx.bool_)],
    "split key": lambda x: mx.random.split(key(x), 3),
    "early quantize": lambda x: quantize(mx.tile(x, 8)),
    "fp8": lambda x: mx.from_fp8(mx.to_fp8(x), mx.float16),
    "filled": lambda x: [mx.full(x.shape, x[0]), mx.arange(0.1, 3, 0.3), mx.eye(3), mx.tri(3)],
    "views": lambda x: mx.unflatten(x[:, None].squeeze(1).swapaxes(0, 2).flatten(1), 1, (2, 4)),
    "strided": lambda x: mx.as_strided(x.T, (3, 3), (4, 1), 2),
    "joined": lambda x: [mx.concatenate([x, x], 1), *mx.split(x, [1, 3], 2), mx.roll(x, 3)],
    "padded": lambda x: [
        mx.pad(x, [(0, 1), (2, 0), (0, 0)], constant_values=3),
        mx.pad(x, 1, "edge"),
    ],
    "backward scan": lambda x: mx.cumsum(x, 1, reverse=True, inclusive=False),
    "precise": lambda x: mx.softmax(x.astype(mx.float16), -1, precise=True),
    "partitions": lambda x: [mx.partition(x, 2, 1), mx.argpartition(x, -3), mx.topk(x, 2)],
    "search": lambda x: [mx.searchsorted(mx.sort(x[0, 0]), x, side) for side in ("left", "right")],
    "along": lambda x: mx.put_along_axis(
        x, i := mx.argsort(x, 1), mx.take_along_axis(x, i, 1) * 2, 1
    ),
    "grad along": mx.grad(lambda x: mx.take_along_axis(x, integers(x) % 4, 1).sum()),
    "taken": lambda x: [
        mx.take(x, integers(x[0]), 2),
        mx.take(x, integers(x)),
        mx.diagonal(x, 1, 1, 2),
    ],
    "mapped gather": lambda x: mx.vmap(lambda a: a[integers(a[0]) % 4])(x),
    "masked": masked,
    "dynamic": lambda x: mx.slice_update(
        x, mx.slice(x, start := integers(x[0, 0, :1]) % 2, [1], (2, 2, 8)) * 2, start + 1, [1]
    ),
    "depends": lambda x: mx.depends([x + 1, x + 2], [x * 3]),
    "products": lambda x: [x @ x[0].T, x @ x.swapaxes(1, 2), x[0, 0] @ x[1].T, x @ x[0, 0]],
    "stacks": lambda x: x[None] @ x[:, None].swapaxes(2, 3),
    "added": lambda x: [
        mx.addmm(c, x, x[0].T, 0.5, 2) for c in (x[0, 0, :4], x[..., :4], x[..., :1])
    ],
    "einsum": lambda x: mx.einsum("abc,dbc->ad", x, x),
    "convolution": lambda x: [
        mx.conv1d(x, x[:, :2, :4], stride=2, padding=1, groups=2),
        mx.conv_transpose2d(x[None], x[:, None, :2], stride=2, dilation=(1, 2)),
    ],
    "fft": lambda x: [mx.fft.ifft2(mx.fft.fft(x)), mx.fft.irfft(mx.fft.rfft(x), 7)],
    **{f"quantize {m}": partial(packed, mode=m) for m in primitives.MODES},
    **{
        f"dequantize {m}": lambda x, m=m: mx.dequantize(*packed(x, m), mode=m)
        for m in primitives.MODES
    },
    "fast": lambda x: [
        mx.fast.rms_norm(x, None, 1e-3),
        mx.fast.layer_norm(x, x[0, 0], None, 1e-3),
        mx.fast.rope(x, 4, traditional=True, base=None, scale=1.0, offset=2, freqs=x[0, 0, :2]),
        mx.fast.scaled_dot_product_attention(*[heads(x)] * 3, scale=0.1, mask=x[0, :, :4] > 0.2),
        mx.fast.cross_entropy(x[0], integers(x[0, :, 0])),
        mx.fast.gated_delta_update(*[heads(x)] * 3, x[None, ..., 0], x[None, ..., 1]),
    ],
    "bound early": lambda x: [
        rms_norm(x, x[0, 0], 1e-3),
        layer_norm(x, None, x[0, 0], 1e-3),
        rotated(x),
        scaled_dot_product_attention(*[heads(x)] * 3, scale=0.1, mask="causal"),
    ],
    "their gradients": mx.grad(
        lambda x: (
            layer_norm(rms_norm(rotated(x), x[0, 0], 1e-3), x[0, 1], x[0, 2], 1e-3) * x
        ).sum()
    ),
    "compiled": lambda x: nn.gelu(x),
}
# Stock would compile these for minutes on a GPU, or has them only on a CPU.
CPU_CASES = {
    **{
        f"quantized product {m}": lambda x, m=m: [
            mx.quantized_matmul(mx.tile(x, 16), *packed(x, m), mode=m),
            mx.quantized_matmul(mx.tile(x[0], 4), *packed(x[0][None], m), transpose=False, mode=m),
        ]
        for m in ("affine", "mxfp4")
    },
    **{
        f"gathered {m}": lambda x, m=m: [
            gathered(x, m, rhs_indices="i"),
            gathered(x, m, rhs_indices="i", sorted_indices=True),
            gathered(x, m, lhs_indices="i", sorted_indices=True),
            gathered(x, m, lhs_indices="i", rhs_indices="i"),
        ]
        for m in (None, "affine", "mxfp4")
    },
    "blocks": lambda x: [
        blocks(x, "mask_out"),
        blocks(x, "mask_lhs"),
        blocks(x, "mask_out", "mask_rhs"),
    ],
    "segments": lambda x: mx.segmented_mm(x[0], x[1].T, mx.array([[0, 3], [3, 8]], mx.uint32)),
    **{
        name: lambda x, name=name: getattr(mx.linalg, name)(square(x))
        for name in (
            "qr",
            "svd",
            "inv",
            "tri_inv",
            "cholesky",
            "eig",
            "eigvals",
            "eigh",
            "eigvalsh",
        )
    },
    "lu": lambda x: [mx.linalg.lu(square(x)), mx.linalg.lu_factor(square(x))],
}
# By MLX's header, with the reason why no graph holds it.
NEVER_IN_A_GRAPH = {
    "a base class": "UnaryPrimitive Custom",
    "the exporter drops it": "Copy StopGradient",
    "only a shapeless trace makes it": "BroadcastAxes NumberOfElements",
    "it is part of a composite call": """BitwiseInvert Contiguous ConvertFP8 CrossEntropy
        GatedDeltaUpdate GatherQQMM LUF QQMatmul SegmentedMM""",
    "MLX cannot export it": """Compiled CustomTransforms Load CrossEntropyVJP GatedDeltaUpdateVJP
        ScaledDotProductAttentionVJP""",
}
# A CPU makes these of smaller ones.
ON_A_GPU = {
    "LayerNorm",
    "LayerNormVJP",
    "RMSNorm",
    "RMSNormVJP",
    "RoPE",
    "ScaledDotProductAttention",
}


def argument():
    mx.eval(x := mx.random.uniform(0.1, 0.9, (2, 4, 8), key=mx.random.key(0)))
    return x


def flat(function):
    return lambda x: trees.arrays(function(x.__copy__()))


def check_round_trip(function):
    x, runs = argument(), []
    graph = capture.capture(lambda x: runs.append(1) or flat(function)(x), [x])
    for form in (graph, simplify(graph)):
        for found, wanted in zip(executor.build(form, [x]), flat(function)(x), strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            exact = mx.array_equal(found, wanted, equal_nan=True)
            # MLX joins a compiled function's operations, which rounds differently.
            assert exact or (function is CASES["compiled"] and mx.allclose(found, wanted))
    assert len(runs) == 1


@pytest.mark.parametrize("name", [*CASES, *(CPU_CASES if ON_CPU else ())])
def test_a_graph_gives_its_functions_result(name):
    function = (CASES | CPU_CASES)[name]
    check_round_trip(function)


def test_random_numbers_are_those_of_their_key():
    def function(x):
        drawn = [mx.random.normal((size,), key=key(x)) for size in (5, 6)]
        drawn += mx.random.bernoulli(0.3, (7,), key=key(x)), mx.random.categorical(x, key=key(x))
        return [*drawn, mx.random.permutation(8, key=key(x))]

    found = executor.build(simplify(capture.capture(flat(function), [argument()])), [argument()])
    assert all(map(mx.array_equal, found, flat(function)(argument())))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["fast", "bound early", "their gradients", "early quantize", "dequantize affine"]
)
def test_what_a_gpu_has_its_own_primitives_for(name):
    check_round_trip(CASES[name])


def test_the_cases_cover_every_primitive_that_mlx_has():
    folder = Path(mx.__file__).parent / "include/mlx"
    headers = "".join((folder / name).read_text() for name in ("primitives.h", "fast_primitives.h"))
    declared = set(re.findall(r"class (?:MLX_API )?(\w+) : public", headers))
    graphs = (
        capture.capture(flat(function), [argument()]) for function in (CASES | CPU_CASES).values()
    )
    made = {node.kind for graph in graphs for node in graph.nodes} | {"CustomKernel"} | ON_A_GPU
    assert declared - made == set(" ".join(NEVER_IN_A_GRAPH.values()).split())
    assert declared & made == primitives._PRIMITIVES.keys()


def test_an_argument_that_a_later_mlx_adds_is_used_only_at_its_default(monkeypatch):
    # The lowering now knows one argument too few, as it would on such a release.
    monkeypatch.setitem(primitives._PRIMITIVES, "Sqrt", lambda n, a: mx.sqrt(*a))
    monkeypatch.setitem(primitives._KNOWN, "Sqrt", 0)
    check_round_trip(mx.sqrt)
    with pytest.raises(Fallback, match="MLX's Sqrt in a form that is not known"):
        capture.capture(flat(mx.rsqrt), [argument()])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * x.sum().item(), "needs the value of an array"),
        (lambda x: mx.add(x, x, stream=mx.cpu), "names a stream"),
        (mx.checkpoint(lambda x: x * 2), "CustomTransforms"),
        (mx.grad(lambda x: mx.fast.rms_norm(x, None, 1e-3).sum()), "applies a transform"),
        (mx.vmap(lambda x: mx.contiguous(x)), "applies a transform"),
    ],
)
def test_what_a_graph_cannot_hold_is_named(function, reason):
    with pytest.raises(Fallback, match=reason):
        capture.capture(flat(function), [argument()])


def metal_kernel(**options):
    source = (
        "uint i = thread_position_in_grid.x;\nout[i] = T(twice(a[i]) * N + a_shape[0] * B) + b;"
    )
    header = "template <typename U> U twice(U x) { return 2 * x; }\n"
    return mx.fast.metal_kernel("scaled", ["a", "b"], ["out", "other"], source, header, **options)


def launched(kernel, x, **more):
    shapes = {"output_shapes": [x.shape, (1,)], "output_dtypes": [x.dtype, mx.int32]}
    grid = {"grid": (x.size, 1, 1), "threadgroup": (8, 1, 1)}
    template = [("T", mx.bfloat16), ("N", -3), ("B", True)]
    return kernel(inputs=[x, mx.array(2.0)], template=template, **shapes, **grid, **more)


@pytest.mark.parametrize("options", [{}, {"compile_options": {"math_mode": "fast"}}])
def test_a_custom_kernel_is_generated_again_from_its_source(options):
    graph = capture.capture(partial(launched, metal_kernel(**options)), [argument()])
    again = capture.capture(lambda x: executor.build(graph, [x]), [argument()])
    [first], [second] = (each.of_kind("CustomKernel") for each in (graph, again))
    assert custom_kernels.parse(first) == custom_kernels.parse(second)
    assert custom_kernels.parse(first).template == (("T", mx.bfloat16), ("N", -3), ("B", True))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: launched(metal_kernel(), x, init_value=0), "init_value"),
        (lambda x: launched(metal_kernel(ensure_row_contiguous=False), x), "CustomKernel"),
    ],
)
def test_a_custom_kernel_that_assumes_more_than_a_graph_holds_is_named(function, reason):
    with pytest.raises(Fallback, match=reason):
        capture.capture(function, [argument()])


@pytest.mark.gpu
def test_a_cuda_kernel_runs_from_its_graph():
    source = """auto i = cooperative_groups::this_grid().thread_rank();
        out[i] = float(T(twice(a[i]) * N + a_shape[0] * B)) + b[0]; other[0] = 7;"""
    header = "__device__ float twice(float x) { return 2 * x; }\n"
    kernel = mx.fast.cuda_kernel("scaled", ["a", "b"], ["out", "other"], source, header)
    check_round_trip(partial(launched, kernel))
