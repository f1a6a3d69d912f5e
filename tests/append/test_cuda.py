"""What the emulator cannot show of append.cu: that it compiles, and that its blocks do not race."""

import mlx.core as mx
import pytest

from autotune import backends
from autotune.ops.append.operands import random_operands
from autotune.ops.append.operation import OPERATION
from autotune.ops.append.problem import Append
from autotune.ops.append.verification import among_nan, hard_cases, verify
from tests.append.test_kernels import plan
from tests.cuda import cards, sanitizer

LLAMA = Append(32, 8, 128, 1024, 4, causal=True, dims=128)
LONG = Append(4, 1, 128, 4097, 2, causal=True, sinks=True, dims=64, norm=1e-6)


@cards.needs_linux
@pytest.mark.parametrize(
    "card", [cards.H100, cards.A100, cards.RTX_4090], ids=lambda card: card.device.name
)
def test_nvrtc_compiles_both_passes(card, tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_AUTOTUNE_CACHE", str(tmp_path))
    plan(LONG, card, passes=2, warp_keys=16)
    assert [path.read_bytes()[:4] for path in tmp_path.rglob("*.cubin")] == [b"\x7fELF"] * 2


@pytest.mark.parametrize("where", cards.WHERE)
def test_hopper_multiplies_64_rows_at_once(where):
    problem = Append(8, 1, 64, 301, 7, causal=True, dims=64)
    run = plan(problem, cards.running(where, "cuda_warpgroup"), row_warps=4, warp_keys=64)
    call = among_nan(random_operands(problem, 0), [3, 290, 100, 50, 32])
    verify(problem, call, run(call))


@pytest.mark.gpu
def test_the_last_block_joins_alike_whichever_it_is():
    """The launches are independent, so they overlap, and each is given recycled memory."""
    run, call = plan(LLAMA, backends.current(), splits=8), random_operands(LLAMA, 0)
    calls = [among_nan(call, [0, keys, 0, keys - 35, 31]) for keys in (1024, 70, 600)]
    firsts = [run(call) for call in calls]
    for call, first in zip(calls, firsts, strict=True):
        verify(LLAMA, call, first)
    for _ in range(20):
        same = [mx.array_equal(run(calls[i % 3])[0], firsts[i % 3][0]) for i in range(30)]
        assert mx.stack(same).all()


def launch_ragged_cases():
    chosen = [(problem, {"splits": 4}) for problem in OPERATION.examples]
    for problem, wanted in [*chosen, (LONG, {"splits": 16, "passes": 2})]:
        run = plan(problem, backends.current(), **wanted)
        # Made on the CPU, so that the sanitizer spends its time on our kernels.
        with mx.stream(mx.cpu):
            full = random_operands(problem, 0)
            calls = [full, next(hard_cases(problem, full))[1]]
            mx.eval([call.arrays for call in calls])
        mx.eval([run(call) for call in calls])
    print("launched")


@pytest.mark.gpu
@pytest.mark.slow
@sanitizer.each_tool
def test_the_sanitizer_finds_nothing(tool):
    sanitizer.assert_clean(tool, launch_ragged_cases)
