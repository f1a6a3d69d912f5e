"""What cannot be replayed safely runs as before, and a change to a model ends its traces."""

import gc
import threading
import weakref
from functools import wraps

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models import llama
from mlx_lm.models.cache import KVCache, make_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers

import autotune
from autotune import compiler as fusion
from autotune.lm import model_hook, replayer, standins
from autotune.lm.refusal import TRANSFORMED
from tests.lm.architectures import build
from tests.lm.twins import REPLAYED, Twins, close, tokens, traces


def warmed(name="llama", **changes):
    twins = Twins(build(name, **changes))
    twins.replays(1, 1)
    return twins


def _scale_in_place(model):
    weight = model.layers[0].mlp.up_proj.weight
    weight *= 3


def _adapt(model):
    linear_to_lora_layers(model, 2, {"rank": 2, "scale": 9.0, "dropout": 0.0})
    model.update(tree_map(lambda p: p + 0.01, model.parameters()))
    model.eval()


CHANGES = {
    "update": lambda m: m.update(tree_map(lambda p: p * 1.5, m.parameters())),
    "load_weights": lambda m: m.load_weights([(k, -p) for k, p in tree_flatten(m.parameters())]),
    "one weight": lambda m: setattr(m.model.norm, "weight", m.model.norm.weight * 2),
    "a write to a weight": lambda m: m.model.norm.weight.__setitem__(slice(9), 5.0),
    "an operator in place": _scale_in_place,
    "quantize": lambda m: nn.quantize(m, 32, 2),
    "an adapter": _adapt,
    "swapped layers": lambda m: m.model.layers.reverse(),
    "a new layer": lambda m: m.model.layers.__setitem__(1, llama.TransformerBlock(m.args)),
    "a layer with no weights": lambda m: setattr(m.layers[0].self_attn, "rope", nn.RoPE(32, True)),
    "an item": lambda m: m.model.norm.__setitem__("weight", m.model.norm.weight * 2),
    "a shadowed weight": lambda m: object.__setattr__(m.model.norm, "weight", mx.full(64, 2.0)),
    "a setting": lambda m: setattr(m.layers[0].self_attn, "scale", 3.0),
    "an argument": lambda m: setattr(m.args, "tie_word_embeddings", True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_ends_the_trace(change):
    twins = warmed()
    (old,) = traces(twins.model)
    CHANGES[change](twins.model)
    twins.replays(1, 1)
    assert all(trace is not old for trace in traces(twins.model))


def test_a_store_that_goes_round_the_hooks_is_found_at_the_next_prompt():
    twins = warmed()
    vars(twins.model.layers[0].self_attn)["scale"] = 3.0
    Twins(twins.model, prompt=20).replays(1, 1)


def test_a_write_while_unpatched_is_not_missed():
    twins = warmed()
    autotune.unpatch()
    _scale_in_place(twins.model)
    autotune.patch()
    twins.replays(1, 1)


def test_an_unchanged_model_keeps_its_trace_for_the_next_prompt():
    twins = warmed()
    (old,) = traces(twins.model)
    Twins(twins.model, prompt=40).replays(1, 1)
    assert traces(twins.model) == [old] and traces(twins.model)[0] is old


class Parallel(llama.TransformerBlock):
    """Its residual is wired differently."""

    def __call__(self, x, mask=None, cache=None):
        attended = self.self_attn(self.input_layernorm(x), mask, cache)
        return x + attended + self.mlp(self.post_attention_layernorm(x))


def test_a_subclass_runs_its_own_code():
    twins = warmed()
    twins.model.layers[1].__class__ = Parallel
    assert twins.step().startswith("Parallel is not one of mlx-lm's classes")
    with pytest.warns(RuntimeWarning, match="stays unfused: Parallel is not"):
        autotune.fuse(twins.model)


@pytest.mark.parametrize(
    ("home", "name"),
    [
        (llama.MLP, "__call__"),
        (nn.RMSNorm, "__call__"),
        (llama, "swiglu"),
        (mx.fast, "rope"),
        (KVCache, "update_and_fetch"),
    ],
)
def test_a_hook_sees_every_step(home, name, monkeypatch):
    twins, calls, own = warmed(), [], getattr(home, name)

    @wraps(own)
    def hook(*arguments, **keywords):
        calls.append(1)
        return own(*arguments, **keywords)

    with monkeypatch.context() as patches:
        patches.setattr(home, name, hook)
        for _ in range(2):
            calls.clear()
            twins.model(given := tokens(1), cache=twins.ours)
            assert model_hook.refusal(twins.model).endswith(
                f"{name} has a hook, which a replay would skip"
            )
            ours = len(calls)
            twins.stock(given, twins.theirs)
            assert len(calls) == 2 * ours > 0
    twins.replays(1, 1)


def test_a_function_in_place_of_a_layer_runs():
    twins = warmed()
    twins.model.layers[0].mlp = lambda x: x * 2
    assert twins.step() == "a TransformerBlock has a hook on mlp, which a replay would skip"


def test_a_wrapper_in_the_list_of_layers_captures_every_hidden_state():
    class Capture:
        def __init__(self, layer):
            self.layer, self.use_sliding, self.seen = layer, False, []

        def __call__(self, *arguments, **keywords):
            self.seen.append(self.layer(*arguments, **keywords))
            return self.seen[-1]

    twins = warmed()
    twins.model.model.layers[0] = capture = Capture(twins.model.layers[0])
    assert "a LlamaModel has a hook on layers" in twins.step()
    twins.step()
    assert len(capture.seen) == 4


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
    assert twins.step() == "its code needs the value of an array, such as its cache's offset"


def test_embeddings_in_place_of_tokens_are_not_replayed():
    twins, given = warmed(), mx.random.normal((1, 1, 64))
    found = twins.model(tokens(1), cache=twins.ours, input_embeddings=given)
    assert model_hook.refusal(twins.model) == "it was given more than tokens and a cache"
    autotune.unpatch()
    close(found, twins.model(tokens(1), cache=twins.theirs, input_embeddings=given))


def test_a_cache_may_be_given_by_place():
    twins, given = warmed(), tokens(1)
    found = twins.model(given, twins.ours, input_embeddings=None)
    assert model_hook.refusal(twins.model) is REPLAYED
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
    assert model_hook.refusal(twins.model) == TRANSFORMED
    wanted = nn.value_and_grad(twins.model, lambda: twins.stock(given, twins.theirs).sum())()
    for (_, ours), (_, theirs) in zip(tree_flatten(found), tree_flatten(wanted), strict=True):
        close(ours, theirs)


def test_an_outer_compile_runs_the_models_own_code():
    twins, given = warmed(), tokens(1)
    found = mx.compile(lambda x: twins.model(x, cache=twins.ours))(given)
    assert model_hook.refusal(twins.model) == TRANSFORMED
    close(found, twins.stock(given, twins.theirs))
    Twins(twins.model).replays(1)


def _off_by(spoil):
    def lowered(step, inputs, memo):
        return lambda *arrays: spoil(step(*arrays))

    return lowered


@pytest.mark.parametrize(
    "spoil",
    [
        lambda out: [out[0] * 1.05, *out[1:]],
        lambda out: [out[0] * float("nan"), *out[1:]],
        lambda out: [*out[:-1], out[-1] * 2],
        lambda out: [out[0].astype(mx.float16), *out[1:]],
    ],
    ids=["logits", "not a number", "cache", "dtype"],
)
def test_a_wrong_replay_never_reaches_the_user(spoil, monkeypatch):
    monkeypatch.setattr(fusion, "lowered", _off_by(spoil))
    twins = Twins(build("llama"))
    assert all(twins.step().startswith("its replay differed from its own code") for _ in range(5))


def test_the_check_sees_a_look_at_one_spare_slot(monkeypatch):
    monkeypatch.setattr(standins.StandIn, "make_mask", lambda *_, **__: mx.ones((1, 256), mx.bool_))
    twins = Twins(build("llama", mx.bfloat16), prompt=254, tolerance=0.03)
    assert twins.step().startswith("its replay differed")


def test_traces_are_bounded(monkeypatch):
    monkeypatch.setattr(replayer, "MOST_TRACES", 3)
    twins = Twins(build("llama"))
    twins.replays(1, 2, 3, 4, 5, 1)
    assert len(traces(twins.model)) == 3


def test_weights_that_keep_changing_stop_being_traced():
    twins = warmed()
    for _ in range(40):
        CHANGES["one weight"](twins.model)
        twins.step()
    assert twins.outcomes["its shapes or weights change too often for tracing to pay"] > 10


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


def test_unpatch_leaves_no_hook():
    places = [(llama.Model, "__call__"), (mx.array, "__setitem__"), (nn.Module, "__init__")]
    own = [getattr(*place) for place in places]
    twins = warmed()
    assert all(getattr(*place) is not was for place, was in zip(places, own, strict=True))
    autotune.unpatch()
    assert [getattr(*place) for place in places] == own
    assert not traces(twins.model)
