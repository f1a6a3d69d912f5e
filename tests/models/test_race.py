"""The races of `tune --model`: when they are run, and for how long."""

import time
from contextlib import nullcontext
from dataclasses import replace
from math import inf

import pytest

from autotune import backends
from autotune.bench import race, racer, sampling
from autotune.bench.jobs import Job
from autotune.bench.loading import ModelSpec
from autotune.bench.racer import Racer, RacerProcess
from autotune.errors import AutotuneError
from autotune.measure import harness
from autotune.measure.session import Session
from autotune.ops.attention.problem import Attention
from autotune.results import STOCK, Strategy
from autotune.search.order import Tier
from autotune.store.database import open_store
from tests import winners
from tests.cuda.cards import H100
from tests.models.forcing import folder, tiny
from tests.models.races import HEAD, REPLAY_WINS, UP, planned, won

pytest.importorskip("mlx_lm")


def pause(db, plan, tier, seconds=600):
    with Session(harness.for_backend()) as session, open_store(db) as store:
        pauses = race.Races(session, store, {}, [plan], print).interludes(600)
        next(each for each in pauses if each.after is tier).run(seconds)


def test_decoding_is_raced_first_and_again_only_after_an_entry_that_it_uses(tmp_path, db, scripted):
    plan = planned(tmp_path, context=2560)
    pause(db, plan, Tier.ONE_TOKEN)
    winners.store(db, won(HEAD))
    pause(db, plan, Tier.ONE_TOKEN, seconds=1)
    assert scripted == []
    pause(db, plan, Tier.ONE_TOKEN)
    assert scripted == [Job("decode")]
    winners.store(db, won(HEAD.at(4)))
    pause(db, plan, Tier.FOUR_TOKENS)
    winners.store(db, won(HEAD.at(8)))
    pause(db, plan, Tier.PROMPT)
    assert scripted == list(plan.jobs)
    with open_store(db) as store:
        stored = {(v.batch, v.tokens, v.context) for v in store.verdicts()}
    assert stored == {
        (*shape, cached) for shape in ((1, 1), (1, 4), (4, 1)) for cached in (64, 2048)
    }
    winners.store(db, won(UP))
    pause(db, plan, Tier.PROMPT)
    assert scripted == [*plan.jobs, *plan.jobs[:2]]
    long = next(
        p for p in plan.trace.replayed if isinstance(p, Attention) and p.rows == 1 and p.keys > 2000
    )
    winners.store(db, replace(won(UP), problem=long, config=STOCK))
    scripted.clear()
    pause(db, plan, Tier.PROMPT)
    assert scripted == [plan.jobs[1]]


def test_slow_races_but_the_first_wait_for_the_end(tmp_path, db, monkeypatch, scripted):
    plan = planned(tmp_path, [1, 4])
    winners.store(db, won(HEAD))
    monkeypatch.setattr(race, "_PAUSE_SECONDS", 0)
    pause(db, plan, Tier.FOUR_TOKENS)
    assert scripted == [Job("decode")]
    pause(db, plan, Tier.PROMPT)
    assert scripted == list(plan.jobs)


def test_a_race_that_fails_is_noted_once_and_costs_no_other(tmp_path, db, monkeypatch, scripted):
    plan, call, notes = planned(tmp_path, context=1536), RacerProcess.call, []

    def failing(process, deadline, method, *arguments):
        timings = call(process, deadline, method, *arguments)
        if arguments[:1] == plan.jobs[1:2]:
            raise AutotuneError("out of memory")
        return timings

    monkeypatch.setattr(RacerProcess, "call", failing)
    winners.store(db, won(HEAD))
    with Session(harness.for_backend()) as session, open_store(db) as store:
        for each in race.Races(session, store, {}, [plan], notes.append).interludes(600)[1:]:
            each.run(600)
        assert len(store.verdicts()) == len(plan.jobs) - 1
    assert scripted == list(plan.jobs)
    assert len(notes) == 1 and "decode after 1,024 ended early: out of memory" in notes[0]


def stuck(self):
    time.sleep(600)


def test_a_step_that_cannot_be_interrupted_is_killed_at_the_deadline(monkeypatch):
    monkeypatch.setattr(racer, "GRACE_SECONDS", 0.1)
    process = RacerProcess()
    with pytest.raises(AutotuneError, match="its time ran out"):
        process.call(time.monotonic(), stuck)
    assert not process._child.running


def test_the_model_is_loaded_and_rehearsed_while_the_search_runs(tmp_path, db, monkeypatch):
    plan, ahead = planned(tmp_path, [1, 4], 2560), []
    monkeypatch.setattr(RacerProcess, "start", lambda process: None)
    monkeypatch.setattr(RacerProcess, "ahead", lambda process, *work: ahead.append(work))
    with Session(harness.for_backend()) as session, open_store(db) as store:
        session.backend, session.ceilings = H100, None
        session.warmup.available = True
        pauses = race.Races(session, store, {}, [plan], print).interludes(600)
        for each in pauses[:2]:
            each.run(600)
        rehearsed = [(plan.jobs.index(w[1]), w[2]) for w in ahead if w[0] is Racer.rehearse]
        stock, replay = Strategy.STOCK, Strategy.REPLAY
        assert ahead[0][0] is Racer.load
        assert rehearsed[:5] == [(0, stock), (0, replay), (1, stock), (2, stock), (2, replay)]
        ahead.clear()
        large = replace(plan, weight_bytes=session.backend.limits.memory_bytes // 2)
        race.Races(session, store, {}, [large], print).interludes(600)
        assert not ahead


def held(racer):
    return id(racer._loaded.model)


def test_a_child_keeps_its_model_and_is_stopped_in_the_midst_of_a_rehearsal(tmp_path, db):
    setting = ModelSpec(folder(tmp_path)), inf, db, backends.current()
    process = RacerProcess()
    try:
        process.ahead(Racer.load, *setting)
        assert process.busy
        process.ahead(Racer.rehearse, Job("decode"), Strategy.STOCK)
        assert [future.result() for future in process._ahead] == [[], None]
        first = process.call(inf, held)
        process.call(inf, Racer.load, *setting)
        assert process.call(inf, held) == first
        process.ahead(stuck)
        process.ahead(stuck)
    finally:
        process.stop()
    assert not process.busy and not process._child.running


STALLED, STEADY = [3.0] + [0.4] * 5, [0.4] * 6


@pytest.mark.parametrize(
    ("tuned", "replay", "deadline", "rounds", "winner"),
    [
        (1.1, STEADY, inf, (2, 2, 2), Strategy.REPLAY),
        (0.42, STEADY, inf, (2, 6, 6), Strategy.REPLAY),
        (1.1, [0.8] * 6, inf, (6, 2, 6), Strategy.REPLAY),
        (1.1, STALLED + STEADY, inf, (12, 12, 12), Strategy.REPLAY),
        (1.1, STALLED, 0, (6, 6, 6), Strategy.STOCK),
        (1.1, [1] * 6, inf, (6, 6, 6), Strategy.STOCK),
        (2, [2] * 6, inf, (2, 2, 2), Strategy.STOCK),
    ],
    ids=["far ahead", "two leaders", "a small gain", "a stall", "no time", "no gain", "far behind"],
)
def test_a_race_goes_on_only_while_it_is_in_doubt(
    monkeypatch, tuned, replay, deadline, rounds, winner
):
    times = dict.fromkeys(Strategy, [9.0] * 12)
    times |= {Strategy.STOCK: [1.0] * 12, Strategy.TUNED: [tuned] * 12, Strategy.REPLAY: replay}
    runs = {each: sampling.Run(None, each, iter(taken)) for each, taken in times.items()}
    monkeypatch.setattr(sampling.Run, "sample", lambda run: next(run.steps))
    monkeypatch.setattr(sampling, "warmed", lambda *arguments: nullcontext(runs))
    vars(timer := Racer()).update(_loaded=None, _cache=[])
    samples, _ = timer.race(Job("decode"), deadline)
    assert tuple(len(samples[each]) for each in REPLAY_WINS) == rounds
    assert race.decide("", "", Job("decode"), samples).way is winner


def test_a_race_in_this_process_stops_at_its_deadline(tmp_path, db):
    timer = Racer()
    timer.load(tiny(tmp_path), inf, db, backends.current())
    with pytest.raises(AutotuneError, match="its time ran out"):
        timer.race(Job("decode"), 0)
    timer.release()
