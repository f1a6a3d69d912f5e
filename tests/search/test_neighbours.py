"""One search serves the other sizes of its band, and no size between two is left out."""

from dataclasses import replace

import pytest

from autotune import backends
from autotune.families import registry
from autotune.ops.attention.problem import Attention
from autotune.ops.experts.problem import ExpertProduct
from autotune.ops.matmul.problem import Epilogue
from autotune.results import STOCK, Config, State
from autotune.search import order
from autotune.search.effort import Effort
from autotune.search.hints import History
from autotune.search.outcome import Reason
from autotune.search.schedule import Schedule
from autotune.store.database import open_store
from tests.search.faults import PROBLEM, faulty, stored
from tests.search.virtual import Device, tune
from tests.winners import made_up, ship

UPCAST, SWAP = Config("upcast"), Config.of("swap", {"copy_x": 1})


def test_a_neighbour_only_confirms_the_winner():
    device = Device()
    outcomes = tune(device, [PROBLEM, PROBLEM.at(5)])
    assert [outcome.entry.config for outcome in outcomes] == [UPCAST, UPCAST]
    assert len(device.tried(PROBLEM)) > 3
    assert device.tried(PROBLEM.at(5)) == [UPCAST]
    assert ("confirm", PROBLEM.at(5), UPCAST) in device.requests


def test_an_earlier_runs_search_serves_too():
    tune(Device(), [PROBLEM])
    tune(device := Device(), [PROBLEM.at(5)])
    assert device.tried(PROBLEM.at(5)) == [UPCAST]


def test_where_the_winner_loses_the_search_is_made_again_without_the_hopeless():
    def share(problem, config):
        return {SWAP: 0.7, UPCAST: 0.5 if problem.m == 4 else 1.2}.get(config, 1.5)

    device = Device(share)
    _, other = tune(device, [PROBLEM, PROBLEM.at(5)])
    assert other.entry.config == SWAP
    assert device.tried(PROBLEM.at(5)) == [UPCAST, SWAP]


def test_stock_for_a_neighbour_is_no_reason_to_store_stock():
    device = Device(lambda problem, config: 0.5 if (problem.m, config) == (5, SWAP) else 1.1)
    assert [o.entry.config for o in tune(device, [PROBLEM, PROBLEM.at(5)])] == [STOCK, SWAP]


def test_every_size_between_two_is_verified_and_each_band_is_searched_once():
    device = Device()
    outcomes = tune(device, [PROBLEM.at(1), PROBLEM.at(100)])
    assert [outcome.problem.m for outcome in outcomes if not outcome.between] == [1, 100]
    ranges = sorted(entry.problem.size_range for entry in stored()[0] if entry.config == UPCAST)
    assert [size for low, high in ranges for size in range(low, high + 1)] == [*range(1, 129)]
    searched = [o.problem.m for o in outcomes if len(device.tried(o.problem)) > 1]
    assert searched == [1, 4, 100, 32, 9]


def test_a_models_fusion_is_not_tuned_between_its_steps_and_a_prompts_chunks(tmp_path):
    fused = replace(PROBLEM, epilogue=Epilogue(activation="silu"))
    calls = dict.fromkeys([fused.at(15), fused.at(2048)], 1)
    with open_store(tmp_path / "db") as store:
        schedule = Schedule(
            store, backends.current(), calls, Effort(), between=True, replayed=[fused.at(15)]
        )
    assert sorted(p.m for p in schedule.waiting if p.parts) == [15, 16, 2048]


def test_a_second_run_measures_nothing_and_a_retune_searches_each_band_once():
    problems = [PROBLEM.at(2), PROBLEM.at(12)]
    tune(Device(), problems)
    outcomes = tune(again := Device(), problems)
    assert {outcome.reason for outcome in outcomes} == {Reason.ALREADY_TUNED}
    assert again.requests == []
    faster = Device(lambda problem, config: 0.2 if config == SWAP else 0.9)
    outcomes = tune(faster, problems, retune=True)
    assert {outcome.entry.config for outcome in outcomes} == {SWAP}
    assert [o.problem.m for o in outcomes if len(faster.tried(o.problem)) > 2] == [4, 12]


def test_asking_for_trials_searches_every_size_that_was_asked_for():
    tune(device := Device(lambda problem, config: 0.5), [PROBLEM, PROBLEM.at(5)], trials=5)
    assert len(device.tried(PROBLEM.at(5))) == len(device.tried(PROBLEM)) > 3


def test_a_fused_search_starts_from_the_winner_of_its_part():
    fused = replace(PROBLEM, epilogue=Epilogue(activation="relu"))
    tune(device := Device(lambda problem, config: 0.5 if config == SWAP else 0.9), [fused])
    assert device.tried(PROBLEM)[0] != SWAP
    assert device.tried(fused)[0] == SWAP
    assert ("confirm", fused, SWAP) not in device.requests


def test_the_winner_of_a_similar_chip_is_tried_first():
    winner = made_up(PROBLEM, "swap", copy_x=1)
    other_chip = replace(winner.device, cores=9999)
    with open_store() as store:
        store.put_entry(replace(winner, device=other_chip, state=State.UNCONFIRMED))
    [outcome] = tune(device := Device(), [PROBLEM])
    assert (device.tried(PROBLEM)[0], outcome.entry.config) == (SWAP, UPCAST)


def test_the_order_is_one_token_four_tokens_a_few_and_then_prompts():
    calls = {PROBLEM.at(m): 1 for m in (256, 2, 4, 1)} | {replace(PROBLEM, m=1, n=480): 1}
    assert [(p.m, p.n) for p in order.ordered(calls)] == [
        (1, 480),
        *((m, 48) for m in (1, 4, 2, 256)),
    ]


def test_the_order_weighs_calls_and_merges_a_range():
    rare, common = replace(PROBLEM, n=480), PROBLEM
    low, high = replace(PROBLEM, m=40), replace(PROBLEM, m=60)
    assert list(order.ordered({rare: 1, common: 100, low: 2, high: 1})) == [common, rare, low]


def test_a_key_that_several_steps_share_is_tuned_with_the_one_token_step():
    alone = Attention(32, 8, 128, 1024, bounded=True)
    batched = replace(alone, batch=4)
    assert alone.key == batched.key
    assert list(order.ordered({batched: 1000, alone: 1})) == [alone]


def test_every_weight_has_its_usual_steps_before_a_dear_one_has_its_rare_steps():
    head = replace(PROBLEM, n=64 * PROBLEM.n)
    wanted = [head.at(2), PROBLEM.at(2), head.at(12), PROBLEM.at(12)]
    assert list(order.ordered(dict.fromkeys(reversed(wanted), 1))) == wanted


def test_attention_that_a_replayed_step_would_not_use_waits_for_all_that_it_would():
    plain = Attention(32, 8, 128, 1024)
    bounded, few, prompt = replace(plain, bounded=True), PROBLEM.at(16), PROBLEM.at(256)
    assert list(order.ordered({plain: 9, prompt: 9, few: 1})) == [plain, few, prompt]
    calls = {plain: 9, prompt: 9, few: 1, bounded: 1}
    assert list(order.ordered(calls)) == [bounded, few, plain, prompt]


def test_a_stored_expert_product_is_a_neighbour_whatever_the_top_k():
    posed = ExpertProduct(16, 64, 64, 8, "float32", top_k=4)
    entry = made_up(posed.at(32))
    with open_store() as store:
        store.put_entry(entry)
        assert History(store, entry.device).neighbours(posed) == [entry]


@pytest.mark.parametrize(
    ("ships", "effort", "trials"), [(True, {}, 8), (False, {}, 44), (True, {"retune": True}, 44)]
)
def test_on_a_chip_with_shipped_results_a_level_search_ends(monkeypatch, ships, effort, trials):
    family = replace(faulty("none"), space={"fault": (0,), "tile": tuple(range(60))})
    monkeypatch.setitem(registry.for_backend(backends.current().name), family.name, family)
    ship(monkeypatch, *[made_up(replace(PROBLEM, k=64), "upcast")] * ships)
    tune(device := Device(lambda problem, config: 0.5), [PROBLEM], [family], **effort)
    assert len(device.tried(PROBLEM)) in (trials, trials + 1)
    [again] = tune(device := Device(), [PROBLEM], [family])
    assert again.reason is Reason.ALREADY_TUNED and not device.tried(PROBLEM)
