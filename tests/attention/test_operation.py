"""The attention problem, its stock call, its verifier and the kernel that stock picks."""

from dataclasses import replace

import mlx.core as mx
import pytest

from autotune import AutotuneError
from autotune.backends import chips
from autotune.families import legality
from autotune.ops import registry
from autotune.ops.accuracy import WrongResult
from autotune.ops.attention import calls, stock, stock_kernels
from autotune.ops.attention.operands import random_operands
from autotune.ops.attention.problem import Attention
from autotune.ops.attention.verification import filled, verify
from tests.attention import cases
from tests.cuda import cards
from tests.metal import device

LLAMA = Attention(32, 8, 128, 32000)
every_problem = pytest.mark.parametrize("problem", cases.PROBLEMS + cases.RARER, ids=str)


@every_problem
def test_a_problem_is_read_back_from_its_record_and_its_operands(problem):
    assert registry.from_record(problem.to_record()) == problem
    assert calls.read(random_operands(problem, 0)) == problem
    assert {problem.at(size).key for size in problem.size_range} == {problem.compiled.key}


def test_what_shares_an_entry():
    four = replace(LLAMA, rows=4, causal=True, window=100)
    alike = [{"rows": 2}, {"keys": 16385}, {"keys": 65536}, {"scale": 0.5}, {"window": 7}]
    assert {replace(four, **change).key for change in alike} == {four.key}
    unlike = [{"rows": 5}, {"keys": 16384}, {"window": 0}, {"causal": False}, {"batch": 2}]
    unlike += [{"sinks": True}, {"mask": "boolean"}, {"bounded": True}, {"value_size": 64}]
    assert len({four.key, *(replace(four, **change).key for change in unlike)}) == len(unlike) + 1
    assert replace(four, bounded=True, batch=9).key == replace(four, bounded=True).key
    assert four.key == (
        "attention 32/8x128/128 rows<=4 keys<=65536 batch<=1 bfloat16 causal window"
    )


def test_the_text_form():
    text = "attention:heads=64,kv_heads=8,head_size=64,keys=9000,rows=4,sinks,bits=8,scale=0.5"
    assert registry.from_text(text, {"dtype": "float16", "bits": None}) == Attention(
        64, 8, 64, 9000, 4, "float16", quantization=cases.Q8, causal=True, sinks=True, scale=0.5
    )
    assert registry.from_text("4x4096x4096", {}) is None


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ("", "keys is missing"),
        (",keys=0", "keys must be a whole number"),
        (",keys=1.5", "keys must be a whole number"),
        (",keys=4097,rows=17", "over 16 query rows"),
        (",keys=3,rows=4", "tuned for 4 to"),
        (",keys=9,kv_heads=5", "cannot share"),
        (",keys=9,bits=3", "4 and 8 bits"),
        (",keys=9,bits=4,value_size=96", "whole number of 64-groups"),
        (",keys=9,window=-1", "window must be"),
        (",keys=9,scale=nan", "scale must be"),
        (",keys=9,sinks=2", "sinks flag"),
        (",keys=9,mask=sparse", "unknown mask"),
        (",keys=9,colour=red", "no field 'colour'"),
    ],
)
def test_bad_text_names_its_fault(fields, cause):
    with pytest.raises(AutotuneError, match=cause):
        registry.from_text(f"attention:heads=32,kv_heads=8,head_size=128{fields}", {})


@every_problem
def test_stock_agrees_with_the_reference(problem):
    problem = replace(problem, dtype="float32")
    call = random_operands(problem, 0)
    if problem.bounded:
        call = call._replace(bounds=mx.array([9, problem.keys - 4, 17]))
    with mx.stream(mx.cpu):
        assert verify(problem, call, [stock.attend(call)]) < 1e-5


def in_float32(call):
    wide = stock.dequantized(filled(call, 0.0))
    q, k, v = (a.astype(mx.float32) for a in (wide.queries, *wide.keys, *wide.values))
    return [stock.attend(wide._replace(queries=q, keys=(k,), values=(v,))).astype(mx.bfloat16)]


@pytest.mark.parametrize(
    "fault",
    [
        lambda call: call._replace(bounds=call.bounds - mx.array([0, 1, 0])),
        lambda call: call._replace(bounds=call.bounds * mx.array([1, 1, 0])),
        lambda call: call._replace(bounds=call.bounds * mx.array([0, 1, 1])),
        lambda call: call._replace(causal=False),
        lambda call: call._replace(window=call.window + 1),
        lambda call: call._replace(sinks=None),
    ],
    ids=["length", "ring", "padding", "causal", "window", "sinks"],
)
def test_the_cases_catch_a_kernel_with_one_fault(fault):
    problem = Attention(4, 1, 32, 900, 3, causal=True, window=400, sinks=True, bounded=True)
    cases.check(problem, in_float32, hard=True)
    with pytest.raises(WrongResult):
        cases.check(problem, lambda call: in_float32(fault(call)), hard=True)


def test_a_wrong_head_is_caught_where_float64_does_not_look():
    problem = Attention(2, 2, 64, 9000)
    call = random_operands(problem, 0)
    [found] = in_float32(call)
    verify(problem, call, [found])
    found[0, 0] = found[0, 1]
    with pytest.raises(WrongResult, match="stock's"):
        verify(problem, call, [found])


@pytest.mark.parametrize(
    ("chip", "change", "name", "words"),
    [
        ("M4", {"rows": 8}, "sdpa_vector", "32 times"),
        ("M4", {"kv_heads": 4}, "sdpa_vector", "share their reads"),
        ("M4", {"kv_heads": 4, "rows": 5}, "sdpa_split_kv", "splits the keys"),
        ("M4", {"kv_heads": 4, "rows": 5, "sinks": True}, "sdpa_fallback", "no sinks"),
        ("M4", {"kv_heads": 4, "rows": 5, "mask": "boolean"}, "sdpa_fallback", "no array mask"),
        ("M4", {"kv_heads": 1, "rows": 2}, "sdpa_fallback", "before M5"),
        ("M5", {"kv_heads": 1, "rows": 2}, "sdpa_split_kv", "Fused"),
        ("M4", {"rows": 9}, "sdpa_full", "prompts"),
        ("M4", {"rows": 9, "head_size": 256, "value_size": 0}, "sdpa_fallback", "size 256"),
        ("M4", {"kv_heads": 4, "head_size": 512, "value_size": 0}, "sdpa_vector", "8 times"),
        ("M4", {"head_size": 512, "value_size": 0}, "sdpa_fallback", "size 512"),
        ("M4", {"quantization": cases.Q4}, "sdpa_fallback", "quantized cache"),
        (None, {"rows": 4}, "cudnn", "at most 3 query rows"),
        (None, {"keys": 100}, "sdpa_vector", "256 keys"),
        (None, {"mask": "boolean"}, "sdpa_fallback", "no array mask"),
        (None, {"rows": 4, "head_size": 256, "value_size": 0}, "sdpa_fallback", "size 256"),
        (None, {"quantization": cases.Q8}, "dequantize", "raise an error"),
    ],
)
def test_the_kernel_that_stock_picks(chip, change, name, words):
    found = stock_kernels.stock_kernel(
        replace(LLAMA, **change), cards.H100, chip and chips.named(chip)
    )
    assert found.name == name and words in found.detail


@pytest.mark.parametrize(
    "backend", [cards.H100, cards.RTX_4090, device.described()], ids=lambda b: b.device.name
)
def test_every_head_size_has_a_legal_seed(backend):
    family = cases.family(backend)
    sizes = [(size, size) for size in (64, 72, 80, 96, 128, 192, 256, 512)] + [(192, 128)]
    for size, values in sizes:
        for packing in (None, cases.Q4, cases.Q8)[: 1 if size % 64 else 3]:
            for heads, rows, keys in ((2, 1, 300), (14, 4, 3000), (32, 16, 50_000)):
                problem = Attention(heads, 2, size, keys, rows, value_size=values)
                problem = replace(problem, quantization=packing).compiled
                seed = next(iter(family.first_guesses(problem, backend)), None)
                assert seed and not legality.why_illegal(family, problem, seed, backend), problem


@cards.needs_linux
@pytest.mark.parametrize("card", [cards.H100, cards.A100], ids=lambda card: card.device.name)
def test_nvrtc_compiles_both_passes(card, tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_AUTOTUNE_CACHE", str(tmp_path))
    packing = cases.Q4 if card is cards.A100 else None
    cases.plan(Attention(8, 1, 64, 9000, 8, quantization=packing), card, passes=2, warp_keys=64)
    assert [path.read_bytes()[:4] for path in tmp_path.rglob("*.cubin")] == [b"\x7fELF"] * 2
