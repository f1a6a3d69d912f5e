"""`autotune.compile` keeps `mx.compile`'s contract, and adds fusions and winners."""

import json
from collections import namedtuple
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx.utils import tree_flatten

import autotune
from autotune.compiler.function import UNFUSED
from autotune.dispatch import dispatcher
from autotune.ops.matmul.problem import Epilogue, Matmul
from tests.compiler import steps
from tests.compiler.joining import ENABLED, NO_FUSE, set_compile_mode

FUSED = Matmul(2, 32, 64, "float32", "nt", epilogue=Epilogue(activation="silu", residual=True))
PLAIN = Matmul(2, 32, 64, "float32", "nt")
ROUNDING = 1e-5 if mx.default_device() == mx.cpu else 5e-3


@pytest.fixture(autouse=True)
def winners(db, monkeypatch):
    steps.add_stock_like_families(monkeypatch)
    steps.force(db, [FUSED, PLAIN])
    monkeypatch.setattr(mx, "enable_compile", partial(set_compile_mode, NO_FUSE))
    mx.enable_compile()
    yield
    set_compile_mode(ENABLED)
    autotune.unpatch()


@pytest.fixture
def arrays():
    mx.random.seed(0)
    mx.eval(found := [mx.random.normal(shape) for shape in ((2, 64), (32, 64), (2, 32))])
    return found


def block(x, w, r):
    return nn.silu(x @ w.T) + r


def counted(work):
    """The work's result, the problems that ran tuned, and the reasons for any fallback."""
    read = dispatcher.meter()
    result = work()
    counts = read()
    reasons = [each for each in counts if isinstance(each, str) and each.startswith(UNFUSED)]
    return result, [problem for problem, tally in counts.items() if tally.tuned], reasons


def assert_same(found, wanted):
    found, wanted = tree_flatten(found), tree_flatten(wanted)
    assert [name for name, _ in found] == [name for name, _ in wanted]
    for (_, ours), (_, theirs) in zip(found, wanted, strict=True):
        if isinstance(theirs, mx.array):
            assert ours.dtype == theirs.dtype
            assert mx.allclose(ours, theirs, rtol=ROUNDING, atol=100 * ROUNDING)
        else:
            assert ours == theirs


def test_its_python_runs_once_for_each_shape_and_constant(arrays):
    runs = []

    @autotune.compile
    def scaled(x, w, *, r, by=1):
        """Its own docstring."""
        runs.append(by)
        return {"y": [block(x, w, r) * by], "by": by, "nothing": None}

    x, w, r = arrays
    found, tuned, _ = counted(lambda: scaled(x, w, r=r))
    assert tuned == [FUSED] and scaled.__doc__ == "Its own docstring."
    assert_same(found, {"y": [block(x, w, r)], "by": 1, "nothing": None})
    assert_same(scaled(-x, 2 * w, r=r)["y"], [block(-x, 2 * w, r)])
    assert_same(scaled(x, w, r=r, by=3)["y"], [3 * block(x, w, r)])
    assert_same(scaled(x[:1], w, r=r[:1])["y"], [block(x[:1], w, r[:1])])
    assert runs == [1, 3, 1]


def test_later_calls_are_lazy_and_leave_their_arguments_alone(arrays):
    def changing(x, w, r):
        x *= 2
        return namedtuple("Pair", "y x")(block(x, w, r), x)

    compiled, before = autotune.compile(changing), arrays[0].tolist()
    assert_same(compiled(*arrays), mx.compile(changing)(*arrays))
    assert not autotune.dispatch.probes.is_evaluated(compiled(*arrays)[0])
    assert arrays[0].tolist() == before


@pytest.mark.parametrize("fallback", [False, True])
def test_inputs_and_outputs_are_read_and_written(arrays, fallback):
    x, w, r = arrays

    def run(compile):
        state = {"w": w + 0, "total": [r + 0], "calls": mx.array(0)}

        def step(x):
            state["total"][0] = block(x, state["w"], state["total"][0])
            state["calls"] += 1
            y = mx.fast.rms_norm(state["total"][0], None, 1e-5)
            return mx.checkpoint(mx.tanh)(y) if fallback else y

        compiled, results = compile(step, inputs=state, outputs=state), []
        for _ in range(3):
            results.append(compiled(x))
            state["w"] = state["w"] / 2
        return results, state

    found, tuned, reasons = counted(lambda: run(autotune.compile))
    assert_same(found, run(mx.compile))
    assert (tuned, len(reasons)) == (([], 1) if fallback else ([FUSED], 0))


def test_the_random_state_may_be_an_input_and_an_output(arrays):
    def run(compile):
        mx.random.seed(1)
        noisy = compile(
            lambda x, w: block(x, w, mx.random.normal((2, 32))), mx.random.state, mx.random.state
        )
        return [noisy(*arrays[:2]), noisy(*arrays[:2]), mx.random.uniform()]

    found, tuned, _ = counted(lambda: run(autotune.compile))
    assert_same(found, run(mx.compile))
    assert tuned == [FUSED] and not mx.allclose(found[0], found[1])


@pytest.mark.parametrize("norm", [nn.Identity, nn.RMSNorm])
def test_a_training_step_learns_what_mlxs_does(arrays, norm):
    def run(compile):
        mx.random.seed(0)
        model, optimizer = nn.Sequential(nn.Linear(64, 32, False), norm(32)), optim.Adam(0.01)
        state = [model.state, optimizer.state]

        def step(x, y):
            loss, gradients = nn.value_and_grad(model, lambda: mx.square(model(x) - y).mean())()
            optimizer.update(model, gradients)
            return loss

        compiled = compile(step, state, state)
        return [compiled(arrays[0], arrays[2]) for _ in range(3)], model.parameters()

    found, tuned, reasons = counted(lambda: run(autotune.compile))
    assert_same(found, run(mx.compile))
    assert (tuned, bool(reasons)) == (([PLAIN], False) if norm is nn.Identity else ([], True))


TRANSFORMS = {
    "grad": lambda f: mx.grad(lambda *given: f(*given).sum(), (0, 1)),
    "jvp": lambda f: lambda *given: mx.jvp(f, given, given),
    "vmap": lambda f: lambda *given: mx.vmap(f)(*(mx.stack([a, -a]) for a in given)),
    "compile": mx.compile,
    "shapeless": partial(mx.compile, shapeless=True),
    "ours": autotune.compile,
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("outside", [False, True])
def test_transforms_give_stocks_results(arrays, name, outside):
    def normed(x, w, r):
        return block(mx.fast.rms_norm(x, w[0], 1e-5), w, r)

    transform, compiled = TRANSFORMS[name], autotune.compile(normed)
    compiled(*arrays)
    found = transform(compiled) if outside else autotune.compile(transform(normed))
    assert_same(found(*arrays), transform(normed)(*arrays))


@pytest.mark.parametrize(
    "function", [lambda x: x.item(), lambda x: x @ x, lambda x: 1 / 0, lambda x: x.nothing]
)
def test_an_error_is_the_one_that_mlx_would_raise(arrays, function):
    errors = []
    for compile in (mx.compile, autotune.compile):
        with pytest.raises((ValueError, ZeroDivisionError, AttributeError)) as raised:
            compile(function)(arrays[0])
        errors.append((raised.type, str(raised.value)))
    assert errors[0] == errors[1]


def test_what_a_function_keeps_from_its_first_call_stays_usable(arrays):
    x, w, r = arrays
    inner, kept = mx.compile(lambda r: mx.fast.rms_norm(r, None, 1e-5) + 1), []

    def function(x):
        kept.append(mx.fast.rms_norm(r, None, 1e-5))
        return block(x, w, inner(r) + kept[0])

    assert counted(lambda: autotune.compile(function)(x))[1] == [FUSED]
    assert_same([kept[0] + 1, inner(r)], [mx.fast.rms_norm(r, None, 1e-5) + 1] * 2)


def test_a_tuned_call_or_a_patched_one_is_fused_like_any_other(arrays):
    autotune.patch()
    for product in (lambda x, w: x @ w.T, partial(autotune.tuned_matmul, transpose_b=True)):
        compiled = autotune.compile(lambda x, w, r, product=product: nn.silu(product(x, w)) + r)
        found, tuned, _ = counted(partial(compiled, *arrays))
        assert tuned == [FUSED]
        assert_same(found, block(*arrays))


def test_weights_that_are_not_loaded_yet_get_advice_that_works(arrays, tmp_path):
    x, w, r = arrays
    mx.save_safetensors(path := str(tmp_path / "w.safetensors"), {"w": w})
    lazy = mx.load(path)["w"]
    found, tuned, reasons = counted(lambda: autotune.compile(lambda x: block(x, lazy, r))(x))
    assert not tuned and "call mx.eval on its weights first" in reasons[0]
    assert_same(found, block(*arrays))
    mx.eval(lazy)
    assert counted(lambda: autotune.compile(lambda x: block(x, lazy, r))(x))[1] == [FUSED]


def test_a_recording_lists_the_fused_problems(arrays, db, tmp_path):
    dispatcher.use(db.with_name("absent.db"))
    with autotune.record(path := tmp_path / "calls.json"):
        assert_same(autotune.compile(block)(*arrays), mx.compile(block)(*arrays))
    listed = json.loads(path.read_text())["problems"]
    assert FUSED.to_record().items() <= next(p for p in listed if p.get("residual")).items()


def test_with_nothing_tuned_it_is_mlxs_own_compile(arrays, db):
    dispatcher.use(db.with_name("absent.db"))
    found, tuned, reasons = counted(lambda: autotune.compile(mx.checkpoint(block))(*arrays))
    assert_same(found, block(*arrays))
    assert not tuned and not reasons
