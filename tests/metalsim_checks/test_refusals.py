"""Source and launches that Metal refuses are refused, and their valid neighbours are not."""

import mlx.core as mx
import pytest

from tests.metalsim import SimulatorError, evaluated, metal_kernel
from tests.metalsim_checks.harness import MARKS, run

pytestmark = MARKS

# Each case: the header, the body, and what the message must hold.
REFUSED = {
    "double": ("", "double d = x[i];", "no double"),
    "long long": ("", "long long n = i;", "no long long"),
    "float to bfloat": ("", "bfloat b = x[i];", "bfloat only explicitly"),
    "float literal to bfloat": ("", "bfloat16_t b = 1.0f;", "bfloat only explicitly"),
    "float added into bfloat": ("", "bfloat b = 0; b += x[i];", "bfloat only explicitly"),
    "float to bfloat in a template": (
        "template <typename T> T narrow(float f) { return f; }",
        "narrow<bfloat>(1);",
        "line 1: template",
    ),
    "half to bfloat": ("", "half h = 1; bfloat b = h;", "bfloat"),
    "bfloat to half": ("", "bfloat b = 1; half h = b;", "bfloat"),
    "float splat into bfloat4": ("", "bfloat4 b = bfloat4(x[i]);", "no matching"),
    "implicit vector conversion": ("", "half4 h = 1; float4 f = h;", "no viable conversion"),
    "vector of one": ("", "vec<float, 1> v;", "2, 3, 4 or 8"),
    "mixed min": ("", "min(int(i), i);", "ambiguous"),
    "as_type of another size": ("", "as_type<ushort>(x[i]);", "one size"),
    "unqualified pointer": ("", "const float* p = x;", "address space"),
    "unqualified cast": ("", "y[i] = *(const float*)x;", "address space"),
    "unqualified parameter": ("void f(float& v) {}", "", "line 1: void f"),
    "unqualified const reference": ("void f(const float& v) {}", "", "address space"),
    "unqualified array parameter": ("void f(float v[4]) {}", "", "address space"),
    "unqualified result": ("float* f(thread float* p) { return p; }", "", "address space"),
    "unqualified member": ("struct S { float* p; };", "", "address space"),
    "wrong address space": ("", "const threadgroup float* p = x;", "address space|cannot init"),
    "cast between spaces": ("", "auto p = (const constant float*)x;", "address space|not allowed"),
    "threadgroup variable in a helper": ("void f() { threadgroup float a[4]; }", "", "local"),
    "program-scope variable": ("constexpr int WIDTH = 4;", "", "constant address space"),
    "static member": ("struct S { static constexpr int n = 4; };", "", "constant address space"),
    "static local": ("", "static int calls = 0;", "constant address space"),
    "recursion": ("int f(int n) { return n ? f(n - 1) : 0; }", "f(i);", "recurse"),
    "mutual recursion": (
        "int g(int); int f(int n) { return g(n); } int g(int n) { return n ? f(n - 1) : 0; }",
        "f(i);",
        "recurse",
    ),
    "goto": ("", "goto end; end:;", "no goto"),
    "lambda": ("", "auto f = [](int n) { return n; };", "no lambdas"),
    "variable-length array": ("", "float a[i + 1];", "not a constant"),
    "empty array": ("", "float a[0];", "zero size"),
    "missing return": ("float f(int n) { if (n) return 1; }", "", "return a value"),
    "reserved type name": ("typedef bfloat bfloat16;", "", "redefinition"),
    "reserved word": ("", "int fragment = 0;", "error"),
    "name from MLX's preamble": ("template <typename U> struct Limits {};", "", "redefinition"),
    "quoted include": ('#include "mlx/backend/metal/kernels/utils.h"', "", "not found"),
    "matrix load of another type": ("", "simdgroup_half8x8 m; simdgroup_load(m, x);", "matching"),
    "device value to a thread reference": (
        "void f(const thread float& v) {}",
        "f(x[i]);",
        "thread reference",
    ),
    "function constant": ("constant bool fast [[function_constant(1)]];", "", "function constant"),
    "second kernel": ("[[kernel]] void other() {}", "", r"no \[\[kernel"),
    "function that is not simulated": ("", "metal::sinpi(bfloat(i));", "not simulated"),
}

# Each body leaves 6 in `v`.
ACCEPTED = {
    "bfloat literal": ("", "float v = 6.0bf;"),
    "integer to bfloat": ("", "bfloat b = 3; b *= 2; float v = b;"),
    "swizzles": ("", "float4 a(1, 2, 3, 4); float v = float4(a.zw, a.xy).x + a.z;"),
    "temporary to a const reference": (
        "float twice(const thread float& f) { return 2 * f; }",
        "float v = twice(3.0f);",
    ),
    "qualified constructor": (
        "struct S { float f; S(float a, float b) thread : f(a * b) {} }; S g() { return {2, 3}; }",
        "S s = g(); S t = s; t = s; float v = t.f;",
    ),
    "several threadgroup variables": (
        "",
        "threadgroup float a[64], b[2][32]; a[i] = 2; b[i / 32][i % 32] = 3;"
        "float v = a[i] * b[i / 32][i % 32];",
    ),
    "template recursion that ends": (
        "template <int N> int sum() { if constexpr (N) return N + sum<N - 1>(); else return 0; }",
        "float v = sum<3>();",
    ),
    "constant table": ("constant float table[] = {6, 6};", "float v = table[i % 2];"),
    "OpenCL's keywords as names": ("", "int local = 2, global = 3; float v = local * global;"),
    "refused words in comments": ("// A double, [[kernel]], function_constant", "float v = 6;"),
    "range for": ("", "float a[] = {1, 2, 3}, v = 0; for (float f : a) v += f;"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused(case):
    header, body, expected = REFUSED[case]
    with pytest.raises(SimulatorError, match=expected) as caught:
        run(f"{body}\ny[i] = 0;", header)
    assert caught.value.kind == "compile"


@pytest.mark.parametrize("case", ACCEPTED)
def test_accepted(case):
    header, body = ACCEPTED[case]
    assert run(f"{body}\ny[i] = v;", header).tolist() == [6] * 64


def test_a_tiny_input_is_in_constant_memory():
    body = "const device float* p = x; y[i] = p[0];"
    assert run(body, x=mx.ones(8)).tolist() == [1] * 64
    with pytest.raises(SimulatorError, match="__constant"):
        run(body, x=mx.ones(7))


def threads(count):
    return run("y[i] = 1;", threads=count, group=count)


def threadgroup_bytes(count):
    return run(f"threadgroup float a[4096]; threadgroup char b[{count - 16384}]; y[i] = 1;")


def buffers(count):
    kernel = metal_kernel("many", [f"x{i}" for i in range(count - 1)], ["y"], "y[0] = x0[0];")
    shapes = {"output_shapes": [(1,)], "output_dtypes": [mx.float32]}
    inputs = [mx.ones(1)] * (count - 1)
    return evaluated(*kernel(inputs=inputs, grid=(1, 1, 1), threadgroup=(1, 1, 1), **shapes))


@pytest.mark.parametrize(
    ("using", "limit"), [(threads, 1024), (threadgroup_bytes, 32768), (buffers, 31)]
)
def test_limits(using, limit):
    assert using(limit)[0].item() == 1
    with pytest.raises(SimulatorError, match=str(limit)) as caught:
        using(limit + 1)
    assert caught.value.kind == "limit"


def test_a_line_directive_names_the_place_of_an_error():
    header = '#line 40 "metal/sample.h"\n\nfloat f() { return missing; }'
    with pytest.raises(SimulatorError, match=r"metal/sample.h:41:\d+: error: .*\n.*sample.h:41: f"):
        run("y[i] = f();", header)


@pytest.mark.parametrize(
    ("shape", "operand", "words"),
    [("16, 2, 16", "left", "only a 16x32x16"), ("16, 32, 16", "right", "no matching member")],
    ids=["another shape", "operand types out of order"],
)
def test_a_tensor_product_that_is_known_to_go_wrong_on_a_mac(shape, operand, words):
    first, second = ("a", "b") if operand == "left" else ("b", "a")
    body = f"""
    using namespace mpp::tensor_ops;
    constexpr auto mode = matmul2d_descriptor::mode::multiply_accumulate;
    matmul2d<matmul2d_descriptor({shape}, false, true, true, mode), execution_simdgroup> op;
    auto a = op.get_left_input_cooperative_tensor<half, half, float>();
    auto b = op.get_right_input_cooperative_tensor<half, half, float>();
    auto c = op.get_destination_cooperative_tensor<
        remove_addrspace_t<decltype({first})>, remove_addrspace_t<decltype({second})>, float>();
    op.run(a, b, c);
    """
    with pytest.raises(SimulatorError, match=words):
        run(body, "#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>")
