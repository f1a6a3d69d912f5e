"""What tuning a model adds to a search: its race, and the problems that its replay poses."""

from dataclasses import replace

import pytest

from autotune import backends
from autotune.measure.compile_pools import StockWarmup
from autotune.measure.harness import Harness
from autotune.ops.append.problem import Append
from autotune.ops.attention.problem import Attention
from autotune.ops.matmul.problem import Epilogue, Matmul
from autotune.results import STOCK, Strategy, Verdict
from autotune.search import order
from autotune.search.lookahead import Lookahead
from autotune.search.order import Tier
from autotune.search.outcome import Reason
from autotune.search.revalidation import due, revalidate
from autotune.search.tuner import Interlude
from autotune.store.database import open_store
from tests.search.faults import REAL
from tests.search.virtual import Device, VirtualSession, tune

ONE = Matmul(1, 256, 2048, "float16")


def pause(device, seconds, calls, after=Tier.FOUR_TOKENS):
    def run(left):
        calls.append((sorted(problem.m for problem in device.reached), left))
        device.now += seconds

    return Interlude(after, seconds, run)


def test_each_race_comes_after_its_own_steps_and_before_any_other():
    device, calls = Device(), []
    pauses = [pause(device, 5, calls, t) for t in (Tier.ONE_TOKEN, Tier.FOUR_TOKENS, Tier.PROMPT)]
    tune(device, [ONE, ONE.at(4), ONE.at(32)], interludes=pauses, budget=100)
    assert [ms for ms, _ in calls] == [[1], [1, 4], [*range(1, 17), 32]]


def test_the_search_goes_on_until_a_race_is_ready_or_nothing_else_is_left():
    device, calls = Device(), []
    pauses = [
        replace(pause(device, 0, calls, Tier.ONE_TOKEN), ready=lambda: len(device.reached) > 1),
        replace(pause(device, 0, calls), ready=lambda: False),
    ]
    tune(device, [ONE, ONE.at(4), ONE.at(5)], interludes=pauses)
    assert [ms for ms, _ in calls] == [[1, 4], [1, 2, 3, 4, 5]]


def test_a_race_that_is_not_ready_still_comes_before_a_wait_for_mlx_s_compiler(monkeypatch):
    device, calls = Device(), []
    monkeypatch.setattr(StockWarmup, "busy", lambda warmup, problem: problem.m > 1)
    race = replace(pause(device, 0, calls, Tier.ONE_TOKEN), ready=lambda: False)
    tune(device, [ONE, ONE.at(2)], interludes=[race])
    assert [ms for ms, _ in calls] == [[1]]


def test_decoding_waits_neither_for_a_long_chat_nor_for_attention_that_appends_nothing():
    short, long = (Append(8, 2, 64, keys) for keys in (1024, 4000))
    tiers = order.tiers([short, long, short.attention], replayed=True)
    assert list(tiers.values()) == [Tier.ONE_TOKEN, Tier.LONG_CONTEXT, Tier.UNREPLAYED]
    assert order.tiers([short.attention], replayed=True) == {short.attention: Tier.ONE_TOKEN}


def test_short_prompts_come_before_the_longest_and_that_before_the_rarer_steps():
    workload = {ONE.at(m): 1 for m in (1, 2, 4, 16, 32, 512, 2048, 8192)}
    assert [problem.m for problem in order.ordered(workload)] == [1, 4, 32, 2048, 2, 16, 512, 8192]


@pytest.mark.parametrize("m", [1, 4])
def test_the_race_keeps_its_seconds_and_the_run_its_budget(m):
    device, calls = Device(stock_seconds=lambda problem: 0.02), []
    problems = [replace(ONE, m=m, n=n) for n in range(256, 356)]
    outcomes = tune(device, problems, interludes=[pause(device, 10, calls)], budget=40)
    assert 9 < calls[0][1] <= 10 and device.now < 41
    assert outcomes[-1].reason is Reason.UNREACHED


def test_a_needless_problem_is_not_tried_unless_a_later_pause_finds_it_needed():
    device, needless = Device(), {2, 3}
    pauses = [
        Interlude(tier, 0, run, lambda problem: problem.m in needless)
        for tier, run in ((Tier.ONE_TOKEN, print), (Tier.PROMPT, lambda left: needless.remove(3)))
    ]
    outcomes = tune(device, [ONE.at(m) for m in range(1, 6)], interludes=pauses)
    assert [(o.problem.m, o.reason) for o in outcomes[-2:]] == [
        (3, Reason.TUNED),
        (2, Reason.NEEDLESS),
    ]
    assert len(outcomes) == 5 and not device.tried(ONE.at(2))


def test_only_the_steps_of_weights_that_a_replay_poses_are_judged_as_replayed():
    device, other = Device(), replace(ONE, n=512)
    tune(device, [ONE, ONE.at(32), other], replayed=[ONE])
    assert {p for p, replayed in device.replayed.items() if replayed} == {
        ONE.at(m) for m in range(1, 17)
    }


def test_attention_without_bounds_comes_late_whatever_a_replay_poses_in_its_place():
    plain = Attention(8, 2, 64, 500)
    assert order.tiers([plain])[plain] is Tier.ONE_TOKEN
    assert order.tiers([plain], replayed=True)[plain] is Tier.UNREPLAYED


def test_a_fusion_that_lost_its_search_is_not_searched_again_at_each_size():
    fused = replace(ONE, epilogue=Epilogue(activation="relu"))
    device = Device(share=lambda problem, config: 1.5 if problem.parts else 0.5)
    outcomes = tune(device, [fused.at(4), fused.at(5)])
    assert [o.entry.config for o in outcomes if o.problem.parts] == [STOCK, STOCK]
    assert len(device.tried(fused.at(5))) <= 2 < len(device.tried(fused.at(4)))


def test_a_later_search_is_compiled_during_the_neighbours_before_it(monkeypatch):
    device, asked = Device(), {}
    monkeypatch.setattr(
        Lookahead, "_compile", lambda self, p, opens: opens and asked.setdefault(p, device.now)
    )
    tune(device, [ONE, ONE.at(4), ONE.at(16)], interludes=[pause(device, 10, [])], budget=100)
    assert device.reached[ONE.at(4)] + 10 <= asked[ONE.at(16)] <= device.reached[ONE.at(2)]


@pytest.mark.parametrize("way", [Strategy.STOCK, Strategy.REPLAY])
def test_revalidating_judges_a_step_s_winners_as_the_verdicts_run_them(way):
    device, backend = Device(), backends.current()
    tune(device, [ONE, ONE.at(32)])
    device.replayed.clear()
    harness = Harness(backend, (REAL["upcast"],))
    with VirtualSession(harness, device) as session, open_store() as store:
        rates = (Strategy.STOCK, 1.0), (Strategy.REPLAY, 2.0)
        store.put_verdict(Verdict(backend.device, backend.environment, "a", "a", 1, 1, way, rates))
        list(revalidate(session, store, due(store, backend, everything=True)))
    assert (device.replayed[ONE], device.replayed[ONE.at(32)]) == (way is Strategy.REPLAY, False)
