"""The sampling kernels keep the tokens that mlx-lm's own filters keep."""

import math
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import sample_utils

from autotune import backends
from autotune.families import legality, registry
from autotune.ops import accuracy
from autotune.ops.sampling.operation import OPERATION, Operands
from autotune.ops.sampling.problem import Sampling
from tests.cuda import cards, sanitizer
from tests.metal.conftest import backend as metal_backend  # noqa: F401

# Top-p, min-p and top-k.
SETTINGS = [(0.8, 0, 20), (0.9, 0, 0), (0, 0, 1), (0, 0, 250), (0.95, 0.05, 0), (0, 0.3, 5)]
# Fewer threads than any point of the space has, since each costs the emulator time.
SMALL = {"warps": 2, "blocks": 1}
LARGE = {"warps": 32, "blocks": 8}


@pytest.fixture(params=[*cards.WHERE, pytest.param("metal", marks=pytest.mark.metal)])
def device(request):
    if request.param == "metal":
        return request.getfixturevalue("metal_backend")
    return cards.running(request.param)


@pytest.fixture
def uncompiled():
    """MLX would compile a kernel for each setting of mlx-lm's filters."""
    mx.disable_compile()
    yield
    mx.enable_compile()


def planned(problem, device, params=SMALL):
    [family] = registry.serving(device.name, "sampling").values()
    return family.plan(problem.compiled, params, device)


def by_mlx_lm(x, top_p, min_p, top_k):
    x = sample_utils.apply_top_p(x, top_p) if top_p else x
    x = sample_utils.apply_min_p(x, min_p) if min_p else x
    return sample_utils.apply_top_k(x, top_k) if top_k else x


def every_kind_of_row(problem):
    """One call whose rows are an ordinary one and each hard case."""
    one = problem.at(1)
    ordinary = OPERATION.inputs(one, 0)
    cases = [ordinary, *dict(OPERATION.hard_cases(one, ordinary)).values()]
    return mx.concatenate([case.logprobs for case in cases])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_same_tokens_are_kept_as_by_mlx_lm(device, dtype, uncompiled):
    problem = Sampling(1, 531, dtype)
    plan, rows = planned(problem, device), every_kind_of_row(problem)
    [moved] = accuracy.misaligned([rows])
    for settings in SETTINGS if dtype == "bfloat16" else SETTINGS[:2]:
        [found] = plan(Operands(moved, *settings))
        assert mx.array_equal(found, by_mlx_lm(rows, *settings)), settings


def test_a_thread_looks_after_several_segments(device, uncompiled):
    problem = Sampling(1, 17_000, top_p=0.8, min_p=0, top_k=20)
    rows = OPERATION.inputs(problem, 0).logprobs
    rows[0, 7::601] = rows.max() + 2
    rows[0, -1] = rows[0, 7] + 1
    [found] = planned(problem, device, SMALL | {"blocks": 2})(Operands(rows, *problem.settings))
    assert mx.array_equal(found, by_mlx_lm(rows, *problem.settings))
    assert (found > -math.inf).sum() == 20


def test_rows_that_are_certain_masked_or_broken(device):
    problem = Sampling(1, 531)
    rows = np.full((5, 531), -np.inf, np.float32)
    rows[0, :4] = -30, 0.0, -0.0, 0.0
    rows[1, 3:] = -3.3e38
    rows[1, 9] = 0
    rows[3], rows[4, :3] = np.nan, (np.inf, np.nan, 1)
    [found] = planned(problem, device)(Operands(mx.array(rows, mx.bfloat16), 0, 0, 2))
    kept = [np.flatnonzero(row != -np.inf).tolist() for row in accuracy.to_float64(found)]
    assert kept[:3] == [[1, 2], [3, 9], []]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_check_passes_mlx_lm_and_fails_one_token_more_or_fewer(settings, uncompiled):
    problem = Sampling(1, 531, "bfloat16", *settings)
    for row in every_kind_of_row(problem):
        call, right = Operands(row, *settings), by_mlx_lm(row, *settings)
        assert mx.array_equal(OPERATION.stock_call(problem)(row)[0], right)
        OPERATION.verify(problem, call, [right])
        kept = int((right > -math.inf).sum())
        for count in {kept - 1, min(kept + 1, int((row > -math.inf).sum()))} - {kept}:
            wrong = mx.where(mx.argsort(mx.argsort(-row)) < count, row, -math.inf)
            with pytest.raises(accuracy.WrongResult):
                OPERATION.verify(problem, call, [wrong])


def test_each_filter_decides_some_hard_case():
    problem = Sampling(1, 50_000)
    rows, right = every_kind_of_row(problem), OPERATION.stock_call(problem)
    for name in ("top_p", "min_p", "top_k"):
        without = OPERATION.stock_call(replace(problem, **{name: 0}))
        assert not mx.array_equal(without(rows)[0], right(rows)[0]), name


@cards.needs_linux
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_nvrtc_compiles_it(dtype):
    assert planned(Sampling(1, 262_144, dtype), cards.A100, LARGE)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "problem",
    [Sampling(1, 128_256, "float16"), Sampling(1, 151_936), Sampling(1, 262_144, "float32")],
    ids=str,
)
def test_real_vocabularies(problem, uncompiled):
    device, rows = replace(backends.current(), poison=True), every_kind_of_row(problem)
    [family] = registry.serving("cuda", "sampling").values()
    plans = [planned(problem, device, p) for p in legality.legal_points(family, problem, device)]
    for settings in SETTINGS:
        call, wanted = Operands(rows, *settings), by_mlx_lm(rows, *settings)
        found = [plan(call)[0] for plan in plans]
        OPERATION.verify(problem, call, found[:1])
        # Stock's own rounding may move the edge of a wide float32 nucleus by a token.
        leeway = 2 if problem.dtype == "float32" and not settings[2] else 0
        assert all((each != wanted).sum(-1).max() <= leeway for each in found), settings


def launch_once():
    problem = Sampling(3, 151_936)
    mx.eval(planned(problem, backends.current(), LARGE)(OPERATION.inputs(problem, 0)))
    print("launched")


@pytest.mark.gpu
@sanitizer.each_tool
def test_under_the_sanitizer(tool):
    sanitizer.assert_clean(tool, launch_once)
