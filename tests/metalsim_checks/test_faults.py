"""A planted bug of each kind is caught, and the same kernel passes once it is mended."""

import mlx.core as mx
import pytest

from tests.accuracy import offset_view
from tests.metalsim import SimulatorError, SimulatorWarning, launch
from tests.metalsim_checks.harness import MARKS, run

pytestmark = MARKS

HEADER = "struct alignas(16) Pack { float v[4]; };"
TILE = "threadgroup float a[64]; a[i] = x[i];"
GROUP = "threadgroup_barrier(mem_flags::mem_threadgroup);"
SIMD = "simdgroup_barrier(mem_flags::mem_threadgroup);"
DEVICE = "threadgroup_barrier(mem_flags::mem_device);"
MATRIX = "simdgroup_float8x8 m(1);"

# Each case: the kind, a body with a gap, the bug that fills it, and the mend.
PLANTED = {
    "read past an input": ("overrun", "y[i] = x[i + @];", "193", "192"),
    "read before an input": ("overrun", "y[i] = x[int(i) - @];", "1", "0"),
    "read far away": ("overrun", "y[i] = x[ulong(i) << @];", "40", "2"),
    "unused read": ("overrun", "float unused = x[@]; y[i] = 0;", "256", "255"),
    "wide read": (
        "overrun",
        "y[i] = float4(*(const device packed_float4*)(x + @)).x;",
        "253",
        "252",
    ),
    "write past an output": ("overrun", "y[i + @] = 0;", "1", "0"),
    "write to an input": ("overrun", "y[i] = 0; ((device float*)@)[i] = 0;", "x", "y"),
    "threadgroup pointer": (
        "overrun",
        TILE + "threadgroup float* p = a; y[i] = p[i + @];",
        "64",
        "0",
    ),
    "private array": ("overrun", "float a[4] = {}; y[i] = a[i % @];", "5", "4"),
    "private member": ("overrun", "Pack p = {}; y[i] = p.v[i % @];", "5", "4"),
    "vector element": ("overrun", "float2 v = 0; y[i] = v[i % @];", "3", "2"),
    "matrix element": ("overrun", MATRIX + "y[i] = m.thread_elements()[@];", "2", "1"),
    "matrix load": ("overrun", MATRIX + "simdgroup_load(m, x, @); y[i] = 0;", "36", "35"),
    "vector load": (
        "misaligned",
        "float4 v = *(const device float4*)(x + @); y[i] = v.x;",
        "2",
        "4",
    ),
    "vector member": ("misaligned", "y[i] = ((const device float4*)(x + @))->y;", "2", "4"),
    "vector argument": (
        "misaligned",
        "y[i] = as_type<half4>(*(const device uint2*)(x + @)).x;",
        "1",
        "2",
    ),
    "struct load": (
        "misaligned",
        "Pack p = *(const device Pack*)(x + @); y[i] = p.v[0];",
        "2",
        "4",
    ),
    "scalar load": (
        "misaligned",
        "y[i] = *(const device uint*)((const device char*)x + @);",
        "2",
        "4",
    ),
    "vector store": (
        "misaligned",
        "y[i] = 0;" + DEVICE + "if (!i) *(device float2*)(y + @) = float2(1) + float2(2);",
        "1",
        "2",
    ),
    "threadgroup vector": (
        "misaligned",
        "@ threadgroup float a[256]; ((threadgroup float4*)a)[i] = float4(1); y[i] = a[4 * i];",
        "",
        "alignas(16)",
    ),
    "no barrier": ("race", TILE + "@ y[i] = a[i ? i - 1 : 0];", "", GROUP),
    "barrier too narrow": ("race", TILE + "@ y[i] = a[i % 32];", SIMD, GROUP),
    "lanes with no barrier": ("race", TILE + "simd_sum(1); @ y[i] = a[i ^ 1];", "", SIMD),
    "write after a read": ("race", TILE + GROUP + "y[i] = a[63 - i]; @ a[i] = 0;", "", GROUP),
    "write after many reads": (
        "race",
        TILE + GROUP + "y[i] = a[0]; @ if (i == 63) a[0] = 1;",
        SIMD,
        GROUP,
    ),
    "two writers": ("race", "threadgroup float a; a = @;" + GROUP + "y[i] = a;", "i", "1"),
    "device read": ("race", "y[i] = 1; @ float seen = y[i ^ 1];", GROUP, DEVICE),
    "threadgroup read": (
        "uninitialised",
        "threadgroup float a[65]; a[i] = 1;" + GROUP + "y[i] = a[i + @];",
        "1",
        "0",
    ),
    "output read": ("uninitialised", "y[i] @ x[i];", "+=", "="),
    "private variable": ("uninitialised", "float sum @; sum += x[i]; y[i] = sum;", "", "= 0"),
    "matrix accumulator": (
        "uninitialised",
        MATRIX + "simdgroup_float8x8 c @; simdgroup_multiply_accumulate(c, m, m, c);"
        "y[i] = c.thread_elements()[0];",
        "",
        "(0)",
    ),
    "inactive lane": ("uninitialised", "y[i] = i % 2 ? 0 : simd_shuffle(x[i], @);", "1", "2"),
    "element left out": ("unwritten", "if (i < @) y[i] = 0;", "63", "64"),
    "two barriers": (
        "divergence",
        "if (i < @) {" + GROUP + "} else {" + GROUP + "} y[i] = 0;",
        "32",
        "64",
    ),
    "partial matrix operation": (
        "divergence",
        MATRIX + "if (i < @) simdgroup_multiply(m, m, m); y[i] = 0;",
        "31",
        "32",
    ),
    "lanes load different matrices": (
        "divergence",
        MATRIX + "simdgroup_load(m, x + i / @); y[i] = 0;",
        "16",
        "32",
    ),
    "division by zero": ("crash", "y[i] = 8 / (i + @);", "0", "1"),
}


def fault(body, header="", **keywords):
    with pytest.raises(SimulatorError) as caught:
        run(body, header, **keywords)
    return caught.value


@pytest.mark.parametrize("case", PLANTED)
def test_planted_bug(case):
    kind, body, bug, mend = PLANTED[case]
    assert fault(body.replace("@", bug), HEADER).kind == kind
    run(body.replace("@", mend), HEADER)


def test_groups_race_on_device_memory_despite_a_barrier():
    error = fault(f"y[i % 32] = i; {DEVICE}", group=32, size=32)
    assert (error.kind, "another group" in str(error)) == ("race", True)


def test_threadgroup_memory_does_not_pass_from_one_group_to_the_next():
    body = "threadgroup float a[32]; if (i < 32) a[i] = 1; y[i] = a[i % 32];"
    assert fault(body, group=32).kind == "uninitialised"


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16])
def test_an_unset_variable_shows_in_half_precision(dtype):
    body = "float sum; sum += x[i]; y[i] = T(sum);"
    assert fault(body, dtype=dtype, template=[("T", dtype)]).kind == "uninitialised"


def test_only_a_number_as_init_value_excuses_unwritten_output():
    body = "if (i) y[i] = 1;"
    assert run(body, init_value=3).tolist() == [3] + [1] * 63
    assert fault(body, init_value=float("nan")).kind == "unwritten"


@pytest.mark.parametrize("size", [8, 1000, 1 << 20])
@pytest.mark.parametrize("dtype", [mx.uint8, mx.bfloat16, mx.float32])
def test_a_view_keeps_its_misalignment(dtype, size):
    body = "uint4 wide = *(const device uint4*)x; y[i] = 0;"
    x = mx.ones(2 * size, dtype)
    run(body, x=x)
    run(body, x=offset_view(x, 16 // dtype.size))
    for offset in (1, 8 // dtype.size):
        assert fault(body, x=offset_view(x, offset)).kind == "misaligned"


def test_the_message_gives_the_place_and_every_calling_line():
    header = "float at(const device float* p, int n) {\n  return p[n];\n}"
    first, inner, outer = str(fault("y[i] = at(x, 250 + i);", header)).split("\n")
    assert "byte 1024 of x" in first and "thread 6" in first
    assert inner == "  line 2: return p[n];"
    assert outer.endswith("y[i] = at(x, 250 + i);")


def test_a_skipped_barrier_warns():
    with pytest.warns(SimulatorWarning, match="skip this barrier"):
        run(f"y[i] = 0; if (i >= 32) return; {GROUP}")


@pytest.mark.parametrize("barrier", [GROUP, SIMD])
def test_a_barrier_without_its_flag_warns(barrier):
    body = f"{TILE} {barrier} y[i] = a[i ^ 1];"
    with pytest.warns(SimulatorWarning, match="mem_threadgroup"):
        run(body.replace("mem_threadgroup", "mem_none"))


def test_an_endless_loop_is_stopped(monkeypatch):
    monkeypatch.setattr(launch, "PROCESSOR_SECONDS", 1)
    error = fault("while (i < 64) y[i] = 0;")
    assert (error.kind, "while (i < 64)" in str(error)) == ("timeout", True)
