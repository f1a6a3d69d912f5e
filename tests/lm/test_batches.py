"""A server's batch changes size all the time, and each size is replayed from its first step."""

import copy
from contextlib import closing

import mlx.core as mx
import pytest
from mlx_lm.generate import BatchGenerator

import autotune
from autotune.dispatch import dispatcher
from autotune.dispatch.state import REPLAYED
from autotune.lm import caches, padding, replayer
from autotune.lm.problems import problems
from tests.compiler import steps
from tests.lm.architectures import build
from tests.lm.test_strategies import raced, store
from tests.lm.twins import Twins, merged, on_loan, tokens, traces


@pytest.fixture
def padded(monkeypatch):
    monkeypatch.setattr(padding, "pays", lambda: True)


def draining(model, users):
    """Decode ragged requests, of which one ends at every other step. Gives tokens and steps."""
    before, found = dispatcher.steps.copy(), []
    sizes = {"completion_batch_size": users, "prefill_batch_size": users}
    with closing(BatchGenerator(model, **sizes)) as batch:
        prompts = [list(range(user, 2 * user + 20)) for user in range(users)]
        batch.insert(prompts, max_tokens=[2 * user + 2 for user in range(users)])
        while responses := batch.next_generated():
            found += [response.token for response in responses]
    return found, dispatcher.steps - before


@pytest.mark.parametrize(("pads", "programs"), [(False, 34), (True, 3)])
def test_every_size_is_replayed_from_its_first_step(db, monkeypatch, pads, programs):
    monkeypatch.setattr(padding, "pays", lambda: pads)
    wanted, _ = draining(model := build("llama", num_hidden_layers=1), 34)
    store(db, raced(model, batch=4, stock=2, replay=1))
    store(db, raced(model, stock=2, replay=1))
    autotune.patch()
    found, counts = draining(model, 34)
    assert found == wanted and counts == {REPLAYED: 69}
    assert len(traces(model)) == programs
    monkeypatch.setattr(replayer, "_captured", None)
    assert draining(model, 34) == (found, counts)


def test_a_small_batch_borrows_a_larger_graph_until_it_has_earned_its_own(padded, db, monkeypatch):
    monkeypatch.setattr(padding, "_BORROWED_STEPS", 2)
    model = build("llama")
    large, small = merged(model, [3] * 7), merged(model, [3, 7])
    theirs, given = copy.deepcopy(small), tokens(1, batch=2)
    wanted = [model(given, cache=theirs) for _ in range(4)]
    store(db, raced(model, batch=4, stock=2, replay=1))
    autotune.patch()
    model(tokens(1, batch=7), cache=large)
    for logits, rows, graphs in zip(wanted, (8, 8, 8, 4), (1, 1, 1, 2), strict=True):
        assert mx.allclose(model(given, cache=small), logits, atol=1e-4)
        assert (on_loan(small[0]).rows, len(traces(model))) == (rows, graphs)


def test_a_new_requests_lone_first_step_never_stalls_a_server(padded, db, monkeypatch):
    monkeypatch.setattr(padding, "_BORROWED_STEPS", 1)
    model = build("llama")
    large, requests = merged(model, [3] * 7), [merged(model, [length]) for length in (3, 4, 5)]
    given = tokens(1)
    wanted = [model(given, cache=copy.deepcopy(each)) for each in requests]
    store(db, raced(model, batch=4, stock=2, replay=1))
    store(db, raced(model, stock=2, replay=1))
    autotune.patch()
    for request, logits in zip(requests, wanted, strict=True):
        model(tokens(1, batch=7), cache=large)
        assert mx.allclose(model(given, cache=request), logits, atol=1e-4)
        assert (on_loan(request[0]).rows, len(traces(model))) == (8, 1)
    for _ in range(2):
        model(given, cache=request)
    assert (on_loan(request[0]).rows, len(traces(model))) == (0, 2)


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "qwen3_moe"])
def test_a_padded_batch_leaves_stocks_caches(padded, either_write, name):
    model = build(name)
    twins = Twins(model, merged(model, [3, 7, 5]), prompt=0)
    twins.replays(*[1] * 6, batch=3)
    assert on_loan(twins.ours[0]).rows == 4
    twins.both(lambda layers: [cache.filter([0, 2]) for cache in layers] and None)
    twins.replays(1, 1, batch=2)
    assert len(traces(model)) == 1


def test_a_batch_comes_back_no_roomier_than_stocks(monkeypatch):
    monkeypatch.setattr(caches.Caches, "growth", lambda self, weight_bytes: 1024)
    twins = Twins(model := build("llama"), merged(model, [3]), prompt=0)
    twins.replays(1, 1)
    assert on_loan(twins.ours[0]).groups[0].capacity == 1024
    assert twins.ours[0].keys.shape[2] == 256
    twins.replays(1, 1)


@pytest.mark.parametrize("why", ["state", "held", "memory", "winners"])
def test_a_batch_keeps_its_size_where_padding_would_cost(padded, db, monkeypatch, why):
    model = build("qwen3_next" if why == "state" else "llama")
    cache = merged(model, [3, 7, 5])
    if why == "memory":
        monkeypatch.setattr(padding, "_MEMORY_SHARE", 0)
    elif why == "winners":
        steps.add_stock_like_families(monkeypatch)
        steps.force(db, [])
        steps.force(db, problems(model, tokens(1, batch=3), cache))
    model(tokens(1, batch=3), cache=cache)
    twins = Twins(model, cache, prompt=0)
    _held = why == "held" and cache[0].keys
    twins.replays(1, 1, batch=3)
    assert traces(model)[-1].fused.graph.outputs[0].shape[0] == 3


def test_the_step_that_learns_not_to_pad_is_replayed_too(padded, db, monkeypatch):
    model = build("llama")
    steps.add_stock_like_families(monkeypatch)
    steps.force(db, [])
    steps.force(db, problems(model, tokens(1, batch=5), merged(model, [3] * 5)))
    twins = Twins(model, merged(model, range(3, 8)), prompt=0)
    twins.replays(1, batch=5)
    assert on_loan(twins.ours[0]).rows == 0


def test_signed_and_unsigned_tokens_share_a_capture():
    twins = Twins(model := build("llama"))
    for given in (mx.array([[-2]]), mx.array([[7]], mx.uint32)):
        assert mx.allclose(
            model(given, cache=twins.ours), twins.stock(given, twins.theirs), atol=1e-2
        )
    assert len(traces(model)) == 1


def test_tokens_that_are_more_than_indices_keep_their_dtype():
    twins = Twins(model := build("gemma3n"))
    for _ in range(3):
        model(mx.array([[7]], mx.uint32), cache=twins.ours)
    assert traces(model)[-1].fused.graph.inputs[0].dtype == mx.uint32


def plain_state(cache):
    return {
        name: (value.dtype, value.tolist()) if isinstance(value, mx.array) else value
        for name, value in vars(cache).items()
    }


@pytest.mark.parametrize("kept", [[0, 2], [2], [-1, 1, 1], mx.array([0])], ids=str)
def test_a_replayed_batch_drops_sequences_as_stock_does(kept):
    model = build("llama")
    own = type((ours := merged(model, [3, 7, 5]))[-1]).filter
    autotune.fuse(model)(tokens(1, batch=3), cache=ours)
    theirs = copy.deepcopy(ours)
    assert type(ours[-1]).filter is not own
    for cache in ours:
        cache.filter(kept)
    autotune.unpatch()
    assert type(ours[-1]).filter is own
    for cache in theirs:
        cache.filter(kept)
    assert [*map(plain_state, ours)] == [*map(plain_state, theirs)]
    ours[0].left_padding += 1
    assert plain_state(ours[1]) == plain_state(theirs[1])


def test_dropping_sequences_reads_nothing_that_the_device_has_yet_to_compute(monkeypatch):
    model = build("llama")
    autotune.fuse(model)(tokens(1, batch=3), cache=(ours := merged(model, [3, 7, 5])))
    monkeypatch.setattr(mx.array, "tolist", None)
    ours[0].filter([0, 2])
    monkeypatch.undo()
    assert ours[0].left_padding.tolist() == [2, 0]
    with pytest.raises(ValueError, match="gather"):
        ours[1].filter([])
