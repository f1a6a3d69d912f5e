"""A step is replayed only if running its Python now would build the same graph."""

import contextlib
import copy
import importlib
import io
import random
import signal
import sys
import threading
from functools import partial, partialmethod, wraps
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import mlx_lm.models
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map
from mlx_lm.generate import generate_step
from mlx_lm.models import llama
from mlx_lm.models.cache import KVCache, trim_prompt_cache
from mlx_lm.tuner import trainer
from mlx_lm.tuner.utils import linear_to_lora_layers

import autotune
from autotune.dispatch import probes
from autotune.lm import model_hook, replayer, shadow, stamps
from autotune.lm.provenance import WOULD_SKIP
from tests.lm.architectures import build
from tests.lm.twins import REPLAYED, Twins, tokens, traces, trusting


@pytest.fixture(autouse=True, params=["stamps", "no stamps"])
def either_check(request, monkeypatch):
    if request.param == "no stamps":
        monkeypatch.setattr(stamps, "_versions_work", lambda: False)
        monkeypatch.setattr(stamps, "_watching_works", lambda: False)
        monkeypatch.setattr(stamps, "_descriptor", list)
    return request.param


def warmed(name="llama", **changes):
    twins = Twins(build(name, **changes))
    twins.replays(1, 1)
    return twins


def _scale_in_place(model, factor=3):
    weight = model.layers[0].mlp.up_proj.weight
    weight *= factor


def _through_a_compiled_function(model):
    def halve():
        model.update(tree_map(lambda p: p * 0.9, model.parameters()))

    mx.compile(halve, inputs=model.state, outputs=model.state)()


def _through_numpy(model):
    mx.eval(model.model.norm.weight)
    mx.synchronize()
    np.array(model.model.norm.weight, copy=False)[:] *= 1.5


def _adapt(model):
    linear_to_lora_layers(model, 2, {"rank": 2, "scale": 9.0, "dropout": 0.0})
    model.update(tree_map(lambda p: p + 0.01, model.parameters()))
    model.eval()


def _attention(model):
    return model.layers[0].self_attn


def _rename_a_bias(model):
    layer = _attention(model).q_proj
    old, new = ("bias", "stash") if "bias" in layer else ("stash", "bias")
    layer[new] = layer.pop(old) + 1


# These change only arrays.
WEIGHTS = {
    "update": lambda m: m.update(tree_map(lambda p: p * 1.1, m.parameters())),
    "load_weights": lambda m: m.load_weights([(k, -p) for k, p in tree_flatten(m.parameters())]),
    "one weight": lambda m: setattr(m.model.norm, "weight", m.model.norm.weight * 2),
    "a write": lambda m: m.model.norm.weight.__setitem__(slice(9), 5.0),
    "an operator in place": _scale_in_place,
    "past the layer": lambda m: dict.update(m.model.norm, weight=m.model.norm.weight + 1),
    "mx.compile's outputs": _through_a_compiled_function,
    "a NumPy view": _through_numpy,
}
SETTINGS = {
    "swapped layers": lambda m: m.model.layers.reverse(),
    "a new layer": lambda m: m.model.layers.__setitem__(1, copy.deepcopy(m.layers[0])),
    "a layer with no weights": lambda m: setattr(_attention(m), "rope", nn.RoPE(32, True)),
    "a setting": lambda m: setattr(_attention(m), "scale", _attention(m).scale * 3),
    "a setting in vars": lambda m: vars(m.model.norm).update(eps=m.model.norm.eps * 3 + 0.1),
    "a new dictionary": lambda m: object.__setattr__(
        m.model.norm, "__dict__", vars(m.model.norm) | {"eps": m.model.norm.eps + 0.5}
    ),
    "a rotation's scale": lambda m: vars(_attention(m).rope).update(
        scale=2 * _attention(m).rope.scale
    ),
    "an argument": lambda m: setattr(m.args, "tie_word_embeddings", not m.args.tie_word_embeddings),
    "a plain object": lambda m: setattr(m, "args", SimpleNamespace(**vars(m.args))),
    "a renamed bias": _rename_a_bias,
}
ONCE = {
    "quantize": lambda m: nn.quantize(m, 32, 2),
    "an adapter": _adapt,
    "a dtype": lambda m: m.model.norm.set_dtype(mx.float16),
    "a shadowed weight": lambda m: object.__setattr__(m.model.norm, "weight", mx.full(64, 2.0)),
    "another class": lambda m: object.__setattr__(m.model.norm, "__class__", nn.Identity),
}
# Each puts another function or value of a library where the step looks for one.
LIBRARY = {
    "a global": (llama, "swiglu", mx.multiply),
    "a method": (nn.RMSNorm, "__call__", nn.Identity.__call__),
}


@pytest.mark.parametrize("change", WEIGHTS)
def test_new_weights_are_used_at_once_and_need_no_new_capture(change):
    twins = warmed()
    twins.replays(2)
    old = [program.fused for program in traces(twins.model)]
    for _ in range(2):
        WEIGHTS[change](twins.model)
        twins.replays(1, 2)
    assert [program.fused for program in traces(twins.model)] == old


def test_weights_are_constants_until_one_changes_and_are_then_let_go(either_check):
    twins = warmed()
    twins.replays(2)
    weights = len(tree_flatten(twins.model.parameters())) if stamps._descriptor() else 0
    assert [program.fixed for program in traces(twins.model)] == [weights] * 2
    assert bool(weights) == (either_check == "stamps")
    _scale_in_place(twins.model)
    twins.replays(1)
    assert [program.fixed for program in traces(twins.model)] == [0, 0]


@pytest.mark.parametrize("change", [*SETTINGS, *ONCE])
def test_any_other_change_is_captured_anew_at_the_next_step(change):
    twins = warmed(attention_bias=True)
    (old,) = traces(twins.model)
    (SETTINGS | ONCE)[change](twins.model)
    twins.replays(1, 1)
    assert all(trace is not old for trace in traces(twins.model))


@pytest.mark.parametrize("change", LIBRARY)
def test_a_change_among_a_librarys_own_functions_is_followed(change, monkeypatch):
    twins = warmed()
    with monkeypatch.context() as patches:
        patches.setattr(*LIBRARY[change])
        twins.replays(1, 1)
    twins.replays(1)


def test_a_setting_in_a_plain_object_or_on_its_class_is_guarded():
    class Settings:
        tie_word_embeddings = False

    class Slotted:
        __slots__ = ("tie_word_embeddings",)

    twins = warmed()
    twins.model.args = Settings()
    twins.replays(1)
    Settings.tie_word_embeddings = True
    twins.replays(1)
    twins.model.args.tie_word_embeddings = False
    twins.replays(1)
    twins.model.args = Slotted()
    for tied in (True, False):
        twins.model.args.tie_word_embeddings = tied
        twins.replays(1)


def test_stamps_are_used_only_if_every_change_shows(monkeypatch, either_check):
    monkeypatch.undo()
    assert stamps._versions_work.__wrapped__() or sys.version_info >= (3, 13)
    assert stamps._watching_works.__wrapped__() == (sys.version_info >= (3, 12))
    unchanged = {}
    monkeypatch.setattr(stamps, "_changes", lambda: (unchanged for _ in range(9)))
    assert not (stamps._versions_work.__wrapped__() or stamps._watching_works.__wrapped__())


@pytest.mark.skipif(sys.version_info < (3, 12), reason="dictionaries have watchers from 3.12 on")
def test_a_dictionary_is_watched_until_its_last_owner_is_gone():
    owners, held = [set(), set()], {}
    for index in range(2):
        stamps._watch(owners[index], [held])
    read = stamps.Stamps([stamps._CHANGE_COUNT]).read
    for shows in (True, True, False):
        before = read()
        held["key"] = []
        assert (read() != before) == shows
        del owners[:1]


def test_a_capture_leaves_the_default_device_alone(monkeypatch):
    """It is one setting for all threads, and one that saves it meanwhile would stay on the CPU."""
    with mock.patch.object(mx, "stream", wraps=mx.stream) as stream:
        assert probes.probes_work.__wrapped__()
        warmed()
    assert not stream.called


def test_nothing_derived_from_a_weight_is_frozen():
    twins = warmed("gemma3")
    norm = twins.model.language_model.model.norm
    mx.synchronize()
    np.array(norm.weight, copy=False)[:] = 3
    twins.replays(1)


def test_what_the_step_never_reads_does_not_matter(monkeypatch):
    class Served(llama.Model):
        def describe(self):
            raise AssertionError

    twins = warmed()
    twins.model.__class__, twins.model.count, twins.model.log = Served, 0, print
    twins.model.tokenizer = SimpleNamespace(table=np.ones(3), encode=partial(mx.add, 1))
    monkeypatch.setattr(KVCache, "filter", lambda self, indices: None, raising=False)
    monkeypatch.setattr(llama, "initialize_rope", lambda *arguments: None)
    twins.both(lambda cache: setattr(cache[0], "owner", print))
    twins.replays(1)
    (old,) = traces(twins.model)
    for twins.model.count in range(1, 4):
        monkeypatch.setattr(llama, "SERVED", twins.model.count, raising=False)
        twins.replays(1)
    assert traces(twins.model)[0] is old
    autotune.fuse(twins.model)


def test_a_layer_that_the_step_never_runs_is_never_evaluated():
    model = build("llama")
    model.vision_tower = nn.Linear(2000, 2000)
    before = mx.get_active_memory()
    Twins(model).replays(1, 1)
    assert mx.get_active_memory() < before + 4 * 10**6


class Parallel(llama.TransformerBlock):
    """Its residual is wired differently."""

    def __call__(self, x, mask=None, cache=None):
        attended = self.self_attn(self.input_layernorm(x), mask, cache)
        return x + attended + self.mlp(self.post_attention_layernorm(x))


def _steered(self, x, strength, own=llama.MLP.__call__):
    return own(self, x) + strength


HOOKS = {
    "a subclass": lambda m, _: object.__setattr__(m.layers[1], "__class__", Parallel),
    "a function for a layer": lambda m, _: setattr(m.layers[0], "mlp", lambda x: x * 2),
    "a partial of MLX's": lambda m, _: setattr(m.layers[0], "mlp", partial(mx.multiply, 2)),
    "a partial in a module": lambda _, p: p.setattr(llama, "swiglu", partial(mx.add)),
    "a partialmethod": lambda _, p: p.setattr(
        llama.MLP, "__call__", partialmethod(_steered, strength=1)
    ),
    "a library's partialmethod": lambda _, p: p.setattr(
        llama.MLP, "__call__", partialmethod(llama.MLP.__call__)
    ),
    "a custom function": lambda _, p: p.setattr(llama, "swiglu", mx.custom_function(mx.add)),
    "a compiled function": lambda _, p: p.setattr(llama, "swiglu", mx.compile(lambda a, b: a - b)),
    "a mock": lambda _, p: p.setattr(llama, "swiglu", mock.Mock(wraps=mx.add)),
    "a property": lambda _, p: p.setattr(llama.Attention, "scale", property(lambda _: 2.0), False),
    "an operator": lambda _, p: p.setattr(mx.array, "__add__", lambda a, b: mx.add(a, b)),
    "new code": lambda _, p: p.setattr(
        llama.MLP.__call__, "__code__", (lambda self, x: x).__code__
    ),
}


@pytest.mark.parametrize("hook", HOOKS)
def test_the_users_code_is_never_skipped(hook, monkeypatch):
    twins = warmed()
    with monkeypatch.context() as patches:
        HOOKS[hook](twins.model, patches)
        assert twins.step().endswith(WOULD_SKIP)
        with pytest.warns(RuntimeWarning, match="stays unfused: it runs"):
            autotune.fuse(twins.model)


@pytest.mark.parametrize("name", ["update_and_fetch", "make_mask"])
def test_a_method_set_on_one_cache_is_the_users(name, either_write):
    twins = warmed()
    for cache in (twins.ours, twins.theirs):
        setattr(cache[0], name, partial(getattr(KVCache, name), cache[0]))
    twins.model(tokens(1), cache=twins.ours)
    assert f"one of its caches has its own {name}" in model_hook.why_not_replayed(twins.model)


@pytest.mark.parametrize(
    ("home", "name"),
    [
        (llama.MLP, "__call__"),
        (nn.RMSNorm, "__call__"),
        (llama, "swiglu"),
        (mx.fast, "rope"),
        (KVCache, "update_and_fetch"),
        (KVCache, "make_mask"),
    ],
)
def test_a_hook_sees_every_step_once_and_never_a_placeholder(home, name, monkeypatch):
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
            assert model_hook.why_not_replayed(twins.model).endswith(WOULD_SKIP)
            ours = len(calls)
            twins.stock(given, twins.theirs)
            assert len(calls) == 2 * ours > 0
    twins.replays(1, 1)


@pytest.mark.parametrize("edit", ["", "\n# One more line.\n"])
def test_a_model_file_is_trusted_only_as_it_was_installed(tmp_path, monkeypatch, edit):
    """Even a true copy is not where its package put it."""
    (tmp_path / "llama.py").write_text(Path(llama.__file__).read_text() + edit)
    monkeypatch.setattr(mlx_lm.models, "__path__", [str(tmp_path), *mlx_lm.models.__path__])
    monkeypatch.setattr(mlx_lm.models, "llama", llama)
    monkeypatch.delitem(sys.modules, llama.__name__)
    importlib.invalidate_caches()
    with pytest.warns(RuntimeWarning, match="it runs Model.__call__ of mlx_lm.models.llama"):
        assert Twins(build("llama")).step().endswith(WOULD_SKIP)


def during_a_capture(monkeypatch, work):
    """Do some work once, in the middle of the model's Python."""
    own, waiting = shadow.Shadow.copy, [work]

    def copied(*arguments):
        return own(*arguments), waiting and waiting.pop()()

    def hook(*arguments):
        return copied(*arguments)[0]

    for function in (copied, hook, work):
        trusting(monkeypatch, function)
    monkeypatch.setattr(shadow.Shadow, "copy", hook)


@pytest.mark.parametrize("change", [WEIGHTS["one weight"], SETTINGS["a setting"]])
def test_another_threads_update_during_a_capture_is_kept_and_used(monkeypatch, change):
    twins, after = Twins(build("llama")), []

    def update():
        change(twins.model)
        mx.eval(twins.model.parameters())
        after.extend([twins.model.model.norm.weight, _attention(twins.model).scale])

    def work():
        (thread := threading.Thread(target=update)).start()
        thread.join()

    during_a_capture(monkeypatch, work)
    twins.model(tokens(1), cache=copy.deepcopy(twins.ours))
    assert twins.model.model.norm.weight is after[0] and _attention(twins.model).scale == after[1]
    twins.replays(1, 1)


def test_a_signals_handler_runs_during_a_capture(monkeypatch):
    twins, handled = Twins(build("llama")), []
    earlier = signal.signal(signal.SIGUSR1, lambda number, frame: handled.append(number))
    during_a_capture(monkeypatch, lambda: signal.raise_signal(signal.SIGUSR1))
    twins.replays(1)
    signal.signal(signal.SIGUSR1, earlier)
    assert handled == [signal.SIGUSR1]


def test_a_capture_that_meets_dropout_draws_no_random_number():
    model = build("llama")
    linear_to_lora_layers(model, 2, {"rank": 2, "scale": 9.0, "dropout": 0.5})
    model.update(tree_map(lambda p: p + 0.1, model.parameters()))
    model.train()
    with pytest.warns(RuntimeWarning, match="dropout"):
        twins = Twins(model)
    given, results = tokens(1), []
    for run in (lambda: model(given, cache=twins.ours), lambda: twins.stock(given, twins.theirs)):
        mx.random.seed(1)
        results.append(run())
    assert mx.allclose(*results)
    model.eval()
    twins.replays(1)


def test_samples_from_the_lora_trainers_callback_use_the_latest_weights(tmp_path):
    model, shown = build("llama"), []
    model.freeze()
    linear_to_lora_layers(model, 2, {"rank": 8, "scale": 20.0, "dropout": 0.0})
    autotune.fuse(model)

    def sample():
        return [p.tolist() for _, p in generate_step(mx.array([1, 2, 3]), model, max_tokens=3)]

    callback = SimpleNamespace(on_train_loss_report=lambda _: shown.append(sample()))
    how = trainer.TrainingArgs(1, 6, steps_per_report=2, adapter_file=tmp_path / "a.safetensors")
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train(
            model, optim.Adam(1e-3), [([*range(1, 20)], 0)], None, how, training_callback=callback
        )
    assert model_hook.why_not_replayed(model) is REPLAYED and not np.allclose(
        shown[0], shown[-1], atol=1e-2
    )
    autotune.unpatch()
    assert np.allclose(shown[-1], sample(), atol=1e-2)


def _spoil_spare_slots(cache):
    for layer in cache:
        layer.values[:, :, layer.offset :] = layer.keys[:, :, layer.offset :] = float("nan")


CACHES = {
    "trim": lambda cache: trim_prompt_cache(cache, min(2, cache[0].offset - 1)),
    "deep copy": copy.deepcopy,
    "copy": lambda cache: [copy.copy(layer) for layer in cache],
    "vars": lambda cache: vars(cache[1])["values"].__imul__(0.5) is None,
    "a write": lambda cache: cache[0].keys.__setitem__((..., 0, slice(None)), 1.0),
    "NaN": _spoil_spare_slots,
}


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(s, marks=pytest.mark.slow) for s in range(2, 8))]
)
def test_anything_may_change_at_random_between_steps(either_write, monkeypatch, seed):
    chance, held = random.Random(seed), []
    monkeypatch.setattr(replayer.Budget, "spend", lambda *_: None)
    twins = Twins(build("llama", attention_bias=True), prompt=3, tolerance=1e-3)
    with monkeypatch.context() as patches:
        changes = [
            lambda: chance.choice([*WEIGHTS.values()])(twins.model),
            lambda: chance.choice([*SETTINGS.values()])(twins.model),
            lambda: twins.both(chance.choice([*CACHES.values()])),
            lambda: patches.setattr(*chance.choice([*LIBRARY.values()])),
            lambda: HOOKS[chance.choice(["a partialmethod", "a custom function"])](None, patches),
            lambda: held.append([cache[0].values for cache in (twins.ours, twins.theirs)]),
            lambda: held and [each.__imul__(0.5) for each in held.pop()],
            *[patches.undo] * 3,
            lambda: (autotune.unpatch(), _scale_in_place(twins.model, 0.9), autotune.patch()),
        ]
        for _ in range(40):
            for change in chance.sample(changes, chance.randrange(3)):
                change()
            twins.step(chance.choice([1, 1, 1, 3]))
    assert twins.outcomes[REPLAYED] > 15
