"""What cannot be replayed safely runs as before."""

import copy
import gc
import itertools
import sys
import threading
import weakref

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import base, llama
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers

import autotune
from autotune.compiler.capture import NEEDS_VALUES
from autotune.compiler.executor import TRANSFORMED
from autotune.lm import model_hook, program, replayer
from autotune.results import Strategy
from tests.lm.architectures import build
from tests.lm.twins import REPLAYED, Twins, close, same_caches, tokens, traces


def warmed(name="llama", **changes):
    twins = Twins(build(name, **changes))
    twins.replays(1, 1)
    return twins


def test_an_unchanged_model_keeps_its_trace_for_the_next_prompt():
    twins = warmed()
    (old,) = traces(twins.model)
    Twins(twins.model, prompt=40).replays(1, 1)
    assert traces(twins.model) == [old] and traces(twins.model)[0] is old


def test_an_unknown_cache_is_named():
    class Evicting(KVCache):
        pass

    twins = Twins(build("llama"), [KVCache(), Evicting()])
    assert twins.step() == "replay does not know its kind of cache, Evicting"


def test_dropout_is_not_frozen():
    model = build("llama")
    linear_to_lora_layers(model, 2, {"rank": 2, "scale": 9.0, "dropout": 0.5})
    model.train()
    with pytest.warns(RuntimeWarning, match="dropout"):
        assert "training mode" in Twins(model).step()


def test_a_model_that_needs_its_offset_as_a_number_says_so():
    scaling = {"type": "dynamic", "factor": 2.0}
    twins = Twins(build("llama", rope_scaling=scaling))
    assert twins.step() == NEEDS_VALUES


def test_embeddings_in_place_of_tokens_are_replayed():
    twins = warmed()
    for given in mx.random.normal((2, 1, 1, 64)):
        found = twins.model(ids := tokens(1), cache=twins.ours, input_embeddings=given)
        assert model_hook.why_not_replayed(twins.model) is REPLAYED
        with model_hook.forced(twins.model, Strategy.STOCK):
            close(found, twins.model(ids, cache=twins.theirs, input_embeddings=given))


def test_an_argument_that_the_model_changes_in_place_is_changed():
    twins, given = warmed("gemma3"), mx.ones((1, 1, 64))
    twins.model(tokens(1), cache=twins.ours, input_embeddings=given)
    assert "changes one of its arguments in place" in model_hook.why_not_replayed(twins.model)
    assert given.max().item() == 8


def test_a_cache_may_be_given_by_place():
    twins, given = warmed(), tokens(1)
    found = twins.model(given, twins.ours, input_embeddings=None)
    assert model_hook.why_not_replayed(twins.model) is REPLAYED
    close(found, twins.stock(given, twins.theirs))


@pytest.mark.parametrize("given", [mx.zeros((1, 1)), mx.zeros((3, 1), mx.int32)])
def test_bad_tokens_raise_stocks_error(given):
    twins = warmed()
    with pytest.raises(ValueError) as wanted:
        twins.stock(given, twins.theirs)
    with pytest.raises(ValueError) as found:
        twins.model(given, cache=twins.ours)
    assert str(found.value) == str(wanted.value)


def test_gradients_are_stocks():
    twins, given = warmed(), tokens(1)
    found = nn.value_and_grad(twins.model, lambda: twins.model(given, cache=twins.ours).sum())()
    assert model_hook.why_not_replayed(twins.model) == TRANSFORMED
    wanted = nn.value_and_grad(twins.model, lambda: twins.stock(given, twins.theirs).sum())()
    for (_, ours), (_, theirs) in zip(tree_flatten(found), tree_flatten(wanted), strict=True):
        close(ours, theirs)


def test_an_outer_compile_runs_the_models_own_code():
    twins, given = warmed(), tokens(1)
    found = mx.compile(lambda x: twins.model(x, cache=twins.ours))(given)
    assert model_hook.why_not_replayed(twins.model) == TRANSFORMED
    close(found, twins.stock(given, twins.theirs))
    Twins(twins.model).replays(1)


def test_traces_are_bounded(monkeypatch):
    monkeypatch.setattr(replayer, "MOST_PROGRAMS", 3)
    twins = Twins(build("llama"))
    twins.replays(1, 2, 3, 4, 5, 1)
    assert len(traces(twins.model)) == 3


def test_settings_that_keep_changing_stop_being_captured():
    twins = warmed()
    for scale in range(40):
        twins.model.layers[0].self_attn.scale = scale / 40
        twins.step()
    assert twins.outcomes["its shapes or settings change too often for a capture to pay"] > 10


def test_traces_are_freed_with_their_model_and_wait_for_no_collection(request):
    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    before = mx.get_active_memory()
    twins = warmed(vocab_size=20000)
    model, weight = weakref.ref(twins.model), weakref.ref(twins.model.model)
    assert mx.get_active_memory() > before + 10**7
    del twins
    mx.synchronize()
    assert model() is None and weight() is None
    assert mx.get_active_memory() < before + 10**5


def test_another_thread_replays_the_same_model():
    model, done = warmed().model, []

    def work():
        Twins(model, make_prompt_cache(model)).replays(1, 1, 2)
        done.append(True)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert done


def _attributes():
    owners = (llama.Model, mx, mx.fast, mx.array, nn.Module, base, KVCache, RotatingKVCache)
    found = [{**vars(owner), "__slotnames__": None} for owner in owners]
    return found, sys.gettrace(), gc.isenabled()


def test_unpatch_restores_every_class(either_write):
    autotune.unpatch()
    own = _attributes()
    twins = warmed()
    assert _attributes() != own
    autotune.unpatch()
    assert _attributes() == own and not traces(twins.model)
    same_caches(twins.ours, twins.theirs)


def interrupted_at(moment, work):
    """Raise Ctrl-C at one call or return of a function. Says whether there were that many."""
    events = itertools.count()

    def interrupt(frame, event, argument):
        watched = "/patching/" in frame.f_code.co_filename or frame.f_code.co_name in WINDING
        if watched and next(events) == moment:
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


WINDING = ("observe", "during", "_resume", "_take", "give_back", "hook", "capture_step")


@pytest.mark.parametrize("stride", [53, pytest.param(3, marks=pytest.mark.slow)])
def test_ctrl_c_at_any_point_leaves_no_hook_behind(stride):
    model = build("llama", num_hidden_layers=1)
    model(tokens(2), cache=(prompted := make_prompt_cache(model)))
    autotune.unpatch()
    own = _attributes()
    for moment in itertools.count(0, stride):
        cache = copy.deepcopy(prompted)
        autotune.fuse(model)
        model_hook._runner(model)._budget.__init__()
        hit = interrupted_at(moment, lambda c=cache: (model(tokens(1), cache=c), c[0].keys))
        assert (sys.gettrace(), gc.isenabled()) == own[1:]
        assert vars(mx.array)["shape"] is own[0][3]["shape"] and mx.fast.rope is own[0][2]["rope"]
        autotune.unpatch()
        assert _attributes() == own and vars(cache[0]).keys() == vars(prompted[0]).keys()
        if not hit:
            break
    assert moment > 200
    Twins(model).replays(1, 1)


def test_a_rule_that_raises_leaves_the_step_to_the_models_own_code(monkeypatch):
    def broken(graph):
        raise KeyError("no such node")

    monkeypatch.setattr(program, "rules_for", lambda paged: [broken])
    assert Twins(build("llama")).step() == "its graph could not be fused (KeyError: 'no such node')"
