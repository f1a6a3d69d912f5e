"""A budget is kept, on a virtual clock."""

from collections import Counter
from dataclasses import replace

import pytest

from autotune import AutotuneError
from autotune.measure.compile_pools import StockWarmup
from autotune.measure.statistics import Decision
from autotune.ops.matmul.problem import Matmul
from autotune.results import STOCK
from autotune.search.effort import GRACE_SECONDS, Effort
from autotune.search.outcome import Reason
from tests.search import faults
from tests.search.faults import PROBLEM, stored
from tests.search.virtual import Device, tune

PROMPT = Matmul(512, 480, 512, "float16")


def test_a_short_budget_goes_to_the_heaviest_problem_and_a_later_run_finishes():
    light, heavy = PROBLEM, replace(PROBLEM, n=480)
    first, second = tune(Device(), [light, heavy], ["upcast", "swap"], budget=1e-3)
    assert (first.problem, second.problem) == (heavy, light)
    assert first.entry is not None
    assert (second.entry, second.reason) == (None, Reason.UNREACHED)
    assert len(stored()[1]) == 1
    outcomes = tune(Device(), [light, heavy], ["upcast", "swap"])
    assert all(outcome.entry.config.family == "upcast" for outcome in outcomes)
    assert len(stored()[1]) == 6


def test_a_search_that_was_cut_short_does_not_store_that_stock_is_best():
    def share(problem, config):
        return 0.5 if config.family == "swap" else 1.5

    [hurried] = tune(Device(share), [PROBLEM], ["upcast", "swap"], budget=1e-3)
    assert (hurried.entry, hurried.reason, stored()[0]) == (None, Reason.HURRIED, [])
    assert tune(Device(share), [PROBLEM])[0].entry.config.family == "swap"


def test_what_cannot_fit_is_skipped_unrun_and_leaves_its_time_to_the_rest():
    device = Device(stock_seconds=lambda problem: 10.0 if problem == PROMPT else 1e-3)
    slow, quick = tune(device, [PROMPT, replace(PROMPT, n=64)], budget=5)
    assert (slow.reason, slow.failed, quick.reason) == (Reason.TOO_SLOW, False, Reason.TUNED)
    assert "and 5 s were left" in slow.note
    assert ("baseline", PROMPT) not in device.requests


@pytest.mark.parametrize("budget", [1, 5, 30])
def test_a_candidate_that_overruns_is_stopped_and_not_blamed(budget):
    [outcome] = tune(device := Device(lambda problem, config: 1e7), [PROBLEM], budget=budget)
    assert (outcome.reason, stored()) == (Reason.HURRIED, ([], []))
    assert device.now <= 1.1 * budget + 5


def test_the_wait_for_mlx_s_compiler_ends_with_the_budget(monkeypatch):
    device = Device()

    def wait(warmup, problem, seconds):
        device.now += seconds
        return False

    monkeypatch.setattr(StockWarmup, "wait", wait)
    [outcome] = tune(device, [PROBLEM], budget=20)
    assert outcome.reason is Reason.HURRIED and "give a longer budget" in outcome.note
    assert device.now == 20 + GRACE_SECONDS


def test_starting_up_and_the_grace_are_inside_a_long_budget():
    assert Effort(115).after(20).budget + GRACE_SECONDS == 95
    assert [Effort(budget).after(9).budget for budget in (None, 1, 10)] == [None, 1, 3]


@pytest.mark.parametrize("budget", [2, 20])
def test_a_slow_machine_ends_on_time_with_decoding_done_first(budget):
    device = Device(stock_seconds=lambda problem: problem.flops / 2e8)
    problems = [replace(PROBLEM, m=m, n=n) for m in (1, 4, 512) for n in (48, 480, 960)]
    outcomes = {outcome.problem: outcome for outcome in tune(device, problems, budget=budget)}
    assert device.now <= 1.1 * budget + 5
    assert all(outcomes[problem].entry.config != STOCK for problem in problems if problem.m == 1)
    assert any(outcome.entry is None for outcome in outcomes.values())


def test_a_noisy_decode_problem_is_retried_before_a_short_prompt():
    other, prompt = replace(PROBLEM, n=24), PROMPT.at(256)
    device = Device(noisy=Counter({PROBLEM: 3, prompt: 1}))
    outcomes = tune(device, [prompt, PROBLEM, other, replace(other, m=9, n=12)])
    assert [(outcome.problem, outcome.reason) for outcome in outcomes] == [
        (other, Reason.TUNED),
        (replace(other, m=9, n=12), Reason.TUNED),
        (PROBLEM, Reason.TUNED),
        (prompt, Reason.NOISY),
    ]


def test_scheduling_looks_at_each_problem_only_a_few_times(monkeypatch):
    reads, key = Counter(), Matmul.key.fget
    monkeypatch.setattr(Matmul, "key", property(lambda p: reads.update([p.n]) or key(p)))
    problems = [replace(PROBLEM, n=n) for n in range(1, 2001)]
    outcomes = tune(Device(), problems, budget=0.01)
    assert Counter(outcome.reason for outcome in outcomes)[Reason.UNREACHED] == 1999
    assert reads.total() < 20 * len(problems)


def test_a_problem_too_big_for_memory_is_skipped_unless_it_is_all_there_is():
    huge = Matmul(4, 10**6, 10**6)
    with pytest.raises(AutotuneError, match="too big for memory"):
        tune(Device(), [huge])
    skipped, tuned = tune(Device(), [PROBLEM, huge])
    assert (skipped.reason, skipped.failed, tuned.reason) == (Reason.TOO_BIG, False, Reason.TUNED)
    assert "too big for memory" in skipped.note


def test_a_problem_that_no_family_serves_costs_one_call():
    [outcome] = tune(device := Device(), [replace(PROBLEM, dtype="float32")], ["upcast"], budget=9)
    assert (outcome.entry.config, outcome.entry.stock_us) == (STOCK, pytest.approx(100))
    assert [request[0] for request in device.requests] == ["ceilings", "estimate"]


@pytest.mark.slow
def test_a_real_hang_is_ended_at_the_deadline_and_not_held_against_the_candidate():
    made = faults.harness(faults.Script({}), faults.faulty("hang"), trial_seconds=600)
    [outcome] = faults.tune(made, budget=2)
    assert (outcome.reason, stored()) == (Reason.HURRIED, ([], []))


def test_a_noisy_problem_whose_retry_is_never_reached_is_still_called_noisy():
    device = Device(noisy=Counter({PROBLEM: 1}), stock_seconds=lambda p: 1e-4 if p.n == 48 else 0.1)
    outcomes = tune(device, [PROBLEM, replace(PROBLEM, n=24)], ["upcast"], budget=2)
    assert (outcomes[-1].problem, outcomes[-1].reason) == (PROBLEM, Reason.NOISY)


def test_a_tie_that_is_never_decided_takes_little_of_the_budget():
    device = Device(noisy=Counter({PROBLEM: 99}), stock_seconds=lambda problem: 0.05)
    [outcome] = tune(device, [PROBLEM], ["upcast"], budget=10)
    races = [request for request in device.requests if request[0] == "confirm"]
    assert (outcome.reason, len(races)) == (Reason.NOISY, 2)


def test_when_a_promising_candidate_loses_its_race_the_other_families_are_still_tried():
    def share(problem, config):
        return {"upcast": 0.5, "swap": 0.6}.get(config.family, 1.5)

    class Fickle(Device):
        def confirm(self, problem, config, *rest):
            result = super().confirm(problem, config, *rest)
            lost = replace(result, decision=Decision.STOCK, note="it lost at an end")
            return lost if config.family == "upcast" else result

    others = [replace(PROBLEM, n=n, m=16) for n in range(1, 400)]
    first, *_ = tune(Fickle(share), [PROBLEM, *others], ["upcast", "swap"], budget=1)
    assert first.entry.config.family == "swap"
