"""The gated delta rule: its check, its family, and the ways in which programs reach it."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_lm.generate import BatchGenerator
from mlx_lm.models import gated_delta as theirs
from mlx_lm.models.cache import make_prompt_cache

import autotune
from autotune import backends
from autotune.compiler import check
from autotune.dispatch import dispatcher
from autotune.families.rewrites.fast_gated_delta import FAMILY
from autotune.ops.accuracy import WrongResult
from autotune.ops.gated_delta.operation import OPERATION
from autotune.ops.gated_delta.problem import GatedDelta
from autotune.ops.matmul.problem import Matmul
from autotune.patching import hooks
from autotune.search import order
from autotune.workloads import model_problems
from tests import winners
from tests.lm.architectures import build
from tests.lm.conftest import pristine  # noqa: F401
from tests.metalsim import UNAVAILABLE, mac

SMALL = GatedDelta(2, 4, 32, 24, 5, 2, "float32")
KINDS = [
    replace(SMALL, dtype=dtype, gates=gates, **{flag: True} if flag else {})
    for dtype, gates in (("float32", "vector"), ("bfloat16", "scalar"), ("float16", "scalar"))
    for flag in ("", "masked", "gradient")
]
TOKENS = mx.random.randint(0, 96, (1, 24), key=mx.random.key(0))


def by_mlx_lm(call):
    return theirs.gated_delta_ops(call.queries, call.keys, *call[2:7])


def tuned_calls(work):
    read = dispatcher.meter()
    result = work()
    return result, {p: t.tuned for p, t in read().items() if isinstance(p, GatedDelta)}


def with_winners(db, work):
    """Patch, with a winner for each gated delta problem that `work` poses."""
    with hooks.counting():
        _, posed = tuned_calls(work)
    winners.store(db, *(winners.made_up(problem, FAMILY.name) for problem in posed))
    autotune.patch()


@pytest.mark.parametrize("problem", KINDS, ids=str)
def test_mlx_lm_and_the_family_agree_with_float64(problem):
    call, plan = OPERATION.inputs(problem, 0), FAMILY.plan(problem, {}, backends.current())
    OPERATION.verify(problem, call, OPERATION.stock_call(problem)(*call.arrays))
    for case in (call, *dict(OPERATION.hard_cases(problem, call)).values()):
        OPERATION.verify(problem, case, plan(case))


@pytest.mark.parametrize("problem", [SMALL, SMALL.backward], ids=str)
def test_one_wrong_element_in_any_result_fails(problem):
    call = OPERATION.inputs(problem, 0)
    right = OPERATION.stock_call(problem)(*call.arrays)
    for index, array in enumerate(right):
        wrong = mx.array(array)
        wrong[(-1,) * array.ndim] += mx.abs(array).max()
        with pytest.raises(WrongResult):
            OPERATION.verify(problem, call, [*right[:index], wrong, *right[index + 1 :]])


def test_mlxs_own_mask_is_not_the_loops_and_padding_never_reaches_the_state():
    problem = replace(SMALL, masked=True)
    call = OPERATION.inputs(problem, 0)
    with pytest.raises(WrongResult):
        found = mx.fast.gated_delta_update(call.queries, call.keys, *call[2:7])
        OPERATION.verify(problem, call, found)
    padded = call._replace(values=mx.where(call.mask[..., None, None], call.values, mx.nan))
    _, state = FAMILY.plan(problem, {}, backends.current())(padded)
    assert mx.allclose(state, by_mlx_lm(call)[1], atol=1e-5)


def test_one_entry_serves_every_long_prompt_and_is_timed_on_a_short_one():
    prompts = [GatedDelta(16, 48, tokens=tokens) for tokens in (65, 700, 2048, 30000)]
    assert len({problem.key for problem in prompts}) == 1
    assert {problem.as_recorded.tokens for problem in prompts} == {256}


def test_a_patched_model_runs_the_winner_for_prompts_and_steps(db):
    model, own = build("qwen3_5"), theirs.gated_delta_ops

    def logits():
        cache = make_prompt_cache(model)
        return [model(TOKENS[:, a:b], cache=cache) for a, b in ((0, 19), (19, 23), (23, 24))]

    wanted = logits()
    with_winners(db, logits)
    found, tuned = tuned_calls(logits)
    assert sorted(problem.tokens for problem, calls in tuned.items() if calls) == [1, 4, 64]
    assert check.agree(found, wanted)
    autotune.fuse(model)
    before = autotune.stats()["replayed"]
    found, tuned = tuned_calls(logits)
    assert autotune.stats()["replayed"] == before + 2 and sum(tuned.values()) == 3
    assert check.agree(found, wanted)
    autotune.unpatch()
    assert theirs.gated_delta_ops is own


@pytest.fixture
def looped(monkeypatch):
    """Gets an item for each token that mlx-lm's loop takes."""
    own, taken = theirs._gated_delta_step_ops, []
    monkeypatch.setattr(theirs, "_gated_delta_step_ops", lambda *a: taken.append(1) or own(*a))
    return taken


def test_a_long_prompt_is_never_looped_over_once_its_range_has_a_winner(db, looped):
    model = build("qwen3_5")
    winners.force(db, GatedDelta(1, 2, 32, 32, 256, dtype="float32"), FAMILY.name)
    autotune.patch()
    work = partial(model, mx.zeros((1, 260), mx.int32), cache=make_prompt_cache(model))
    assert sum(tuned_calls(work)[1].values()) == 1 and not looped


def test_listing_a_long_prompt_loops_over_few_of_its_tokens(looped):
    calls = model_problems.trace(build("qwen3_5"), [2048]).calls
    assert GatedDelta(1, 2, 32, 32, 256, dtype="float32") in calls
    assert len(looped) < 256


@pytest.mark.skipif(mx.metal.is_available(), reason="mlx-lm has a kernel on Metal")
def test_a_prompts_loop_is_tuned_before_its_products():
    rule, product = GatedDelta(16, 48, tokens=256), Matmul(2048, 17408, 5120)
    assert list(order.ordered({product: 128, rule: 768})) == [rule, product]


def test_a_gradient_that_divides_by_the_gates_fails():
    call = OPERATION.inputs(problem := SMALL.backward, 0)
    [(_, shut), *_] = OPERATION.hard_cases(problem, call)
    found = OPERATION.stock_call(problem)(*shut.arrays)
    found[3] = found[3] * shut.gates / shut.gates
    with pytest.raises(WrongResult, match="not finite"):
        OPERATION.verify(problem, shut, found)


def test_a_batch_of_unequal_prompts_gives_the_same_tokens(db):
    model = build("qwen3_5")

    def generate():
        generator = BatchGenerator(model, max_tokens=3)
        generator.insert([TOKENS[0, :length].tolist() for length in (24, 9)])
        return [[r.token for r in each] for each in iter(generator.next_generated, [])]

    wanted = generate()
    with_winners(db, generate)
    found, tuned = tuned_calls(generate)
    assert found == wanted and any(calls and problem.masked for problem, calls in tuned.items())


@pytest.mark.parametrize("results", [slice(2), slice(1), slice(1, 2)], ids=["both", "y", "state"])
def test_a_compiled_function_runs_the_winner(db, results):
    call = OPERATION.inputs(SMALL, 0)
    winners.force(db, SMALL, FAMILY.name)
    compiled = autotune.compile(lambda *arrays: by_mlx_lm(type(call)(*arrays))[results])
    found, tuned = tuned_calls(lambda: compiled(*call.arrays))
    assert sum(tuned.values()) == 1 and check.agree(found, by_mlx_lm(call)[results])


@pytest.mark.parametrize("winning", [["forward"], ["backward"], ["forward", "backward"]], ids=str)
def test_a_gradient_is_mlxs_only_where_that_has_won(db, winning):
    model = build("qwen3_5")
    model.train()
    step = nn.value_and_grad(model, lambda: mx.square(model(TOKENS[:, :5])).mean())
    wanted = step()
    forward = GatedDelta(1, 2, 32, 32, 4, dtype="float32")
    problems = {"forward": forward, "backward": forward.backward}
    winners.store(db, *(winners.made_up(problems[name], FAMILY.name) for name in winning))
    autotune.patch()
    found, tuned = tuned_calls(step)
    assert [name for name in problems if tuned.get(problems[name])] == winning
    assert check.agree(*([array for _, array in tree_flatten(each)] for each in (found, wanted)))


def test_a_programs_own_function_is_never_skipped(db, monkeypatch):
    def doubled(q, k, v, g, beta, state=None, mask=None):
        return 2 * v, state

    monkeypatch.setattr(theirs, "gated_delta_ops", doubled)
    call = OPERATION.inputs(SMALL, 0)
    winners.force(db, SMALL, FAMILY.name)
    autotune.patch()
    for run in (by_mlx_lm, autotune.compile(by_mlx_lm)):
        assert mx.array_equal(run(call)[0], 2 * call.values)
    autotune.unpatch()


def test_a_model_lists_its_recurrence_for_generation_and_for_training():
    def listed(calls):
        return {(p.batch, p.tokens, p.gradient) for p in calls if isinstance(p, GatedDelta)}

    calls = model_problems.trace(build("qwen3_5"), [1, 4, 100]).calls
    assert listed(calls) == {(1, 1, False), (1, 4, False), (4, 1, False), (1, 256, False)}
    calls = model_problems.trace_training(build("qwen3_5"), [256])
    assert listed(calls) == {(4, 64, False), (4, 64, True)}


def test_a_model_lists_all_that_a_server_poses():
    model = build("qwen3_5")

    def serve():
        generator = BatchGenerator(model, max_tokens=3)
        for lengths in ((24, 9), (20,), (5,)):
            generator.insert([TOKENS[0, :length].tolist() for length in lengths])
            list(iter(generator.next_generated, []))

    with hooks.counting():
        _, posed = tuned_calls(serve)
    assert len(posed) == 4
    assert {p.key for p in posed} <= {p.key for p in model_problems.trace(model, None).calls}


ON_A_MAC = """
import json
from mlx_lm.models import gated_delta as theirs
from tests.gated_delta.test_gated_delta import *

call, found = OPERATION.inputs(replace(SMALL, masked=True), 0), []
functions = "gated_delta_kernel", "gated_delta_ops"
work = lambda: [getattr(theirs, f)(call.queries, call.keys, *call[2:7]) for f in functions]
wanted = work()
with_winners(sys.argv[1], work)
results, tuned = tuned_calls(work)
agreed = [*map(check.agree, results, wanted), check.agree(*wanted)]
print(json.dumps([agreed, [[problem.loop, calls] for problem, calls in tuned.items()]]))
"""


@pytest.mark.slow
@pytest.mark.metal
@pytest.mark.skipif(bool(UNAVAILABLE), reason=str(UNAVAILABLE))
def test_on_metal_the_kernel_and_the_loop_each_keep_their_masked_outputs(db, tmp_path):
    command = [sys.executable, "-c", ON_A_MAC, str(db)]
    result = subprocess.run(command, env=mac.environment(tmp_path), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == [[True, True, False], [[False, 1], [True, 1]]]
