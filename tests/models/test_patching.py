"""`patch()` changes which kernel runs, and nothing else."""

import copy
import gc
import pickle
import subprocess
import sys
import threading
import weakref

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

import autotune
from autotune.ops.formats import Quantization
from autotune.ops.matmul import calls
from autotune.ops.matmul.problem import Epilogue, Matmul
from autotune.patching import layouts
from autotune.workloads.files import read_workload
from tests import winners
from tests.models.commands import environment
from tests.models.forcing import counted, force_plain

Q4 = Quantization()
DENSE = Matmul(4, 32, 64, "float32")
BIASED = Matmul(4, 32, 64, "float32", epilogue=Epilogue(bias=True))
PACKED = Matmul(4, 32, 64, "float32", quantization=Q4)
PLACES = {
    "@": (mx.array, "__matmul__"),
    "matmul": (mx, "matmul"),
    "addmm": (mx, "addmm"),
    "quantized_matmul": (mx, "quantized_matmul"),
    "Linear": (nn.Linear, "__call__"),
    "Embedding": (nn.Embedding, "as_linear"),
    "QuantizedLinear": (nn.QuantizedLinear, "__call__"),
    "QuantizedEmbedding": (nn.QuantizedEmbedding, "as_linear"),
}
OWN = {name: getattr(*place) for name, place in PLACES.items()}
LAYERS = {
    "linear": lambda: nn.Linear(64, 32, bias=False),
    "biased": lambda: nn.Linear(64, 32),
    "quantized": lambda: nn.QuantizedLinear(64, 32),
    "mxfp4": lambda: nn.QuantizedLinear(64, 32, bias=False, mode="mxfp4"),
    "head": lambda: nn.Embedding(32, 64),
    "quantized head": lambda: nn.QuantizedEmbedding(32, 64),
}


def replaced():
    return {name for name, place in PLACES.items() if getattr(*place) is not OWN[name]}


def product(layer, x):
    return getattr(layer, "as_linear", layer)(x)


@pytest.fixture
def x():
    mx.random.seed(0)
    return mx.random.normal((1, 4, 64))


@pytest.fixture
def tuned(db, monkeypatch):
    mxfp4 = Matmul(4, 32, 64, "float32", quantization=Quantization(4, 32, "mxfp4"))
    force_plain(db, monkeypatch, [DENSE, BIASED, PACKED, mxfp4])


def test_importing_loads_nothing_heavy():
    heavy = {"optuna", "sqlalchemy", "mlx_lm", "mlx.nn"}
    code = f"import sys, autotune; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_only_operations_with_a_winner_are_replaced(db, monkeypatch):
    autotune.patch()
    assert replaced() == set()
    winners.force(db, DENSE)
    assert replaced() == set()
    force_plain(db, monkeypatch, [PACKED])
    assert replaced() == {"quantized_matmul", "QuantizedLinear", "QuantizedEmbedding"}
    force_plain(db, monkeypatch, [BIASED, Matmul(1, 8, 8)])
    autotune.patch()
    assert replaced() == set(PLACES)
    monkeypatch.setenv("MLX_AUTOTUNE_DISABLE", "1")
    autotune.reload()
    assert replaced() == set()


def test_unpatch_restores_mlx_but_keeps_a_later_wrapper(tuned, monkeypatch):
    autotune.patch()
    with monkeypatch.context() as other:
        ours = mx.addmm
        other.setattr(mx, "addmm", lambda *arguments: ours(*arguments))
        autotune.unpatch()
        assert replaced() == {"addmm"}
    autotune.unpatch()
    assert replaced() == set()


@pytest.mark.parametrize("kind", LAYERS)
def test_each_layer_takes_its_winner_and_falls_back_at_another_m(tuned, x, kind):
    layer = LAYERS[kind]()
    wanted = product(layer, x), product(layer, x[:, :3])
    autotune.patch()
    for _ in range(2):
        hit, hit_calls = counted(product, layer, x)
        miss, miss_calls = counted(product, layer, x[:, :3])
        assert (hit_calls, miss_calls) == ((1, 0), (0, 1))
        assert mx.array_equal(hit, wanted[0]) and mx.array_equal(miss, wanted[1])


@pytest.mark.parametrize("kind", ["linear", "quantized"])
def test_odd_calls_of_the_same_size_neither_take_nor_spoil_a_layers_winner(tuned, x, kind):
    layer = LAYERS[kind]()
    autotune.patch()
    for _ in range(2):
        assert counted(layer, x.astype(mx.int32))[1] == (0, 1)
        with pytest.raises(ValueError, match="matmul"):
            layer(x.reshape(8, 32))
        assert counted(layer, x)[1] == (1, 0)


@pytest.mark.parametrize("kind", ["linear", "quantized"])
def test_a_call_with_mixed_dtypes_is_read_only_once(tuned, x, kind, monkeypatch):
    layer, half = LAYERS[kind](), x.astype(mx.float16)
    autotune.patch()
    first = layer(half)
    monkeypatch.setattr(calls, "read", None)
    assert mx.array_equal(layer(half), first)


def test_functions_take_their_winners(tuned, x):
    w, c = mx.random.normal((32, 64)), mx.random.normal((32,))
    packed, scales, biases = mx.quantize(w)
    calls = [
        lambda: x @ w.T,
        lambda: mx.matmul(x, w.T, stream=mx.default_device()),
        lambda: mx.addmm(c, x, w.T, beta=1.0),
        lambda: mx.quantized_matmul(x, packed, scales=scales, biases=biases, bits=4),
    ]
    wanted = [call() for call in calls]
    autotune.patch()
    for call, want in zip(calls, wanted, strict=True):
        found, counts = counted(call)
        assert counts == (1, 0) and mx.array_equal(found, want)


def outcome(call):
    try:
        result = call()
        return type(result), np.array(result).tolist()
    except Exception as error:
        return type(error)


def test_odd_calls_end_as_they_do_in_mlx(tuned, x):
    class Other:
        def __rmatmul__(self, left):
            return 7

    w, layer, packed = mx.ones((64, 32)), nn.Linear(64, 32, bias=False), nn.QuantizedLinear(64, 32)
    calls = [
        lambda: x @ Other(),
        lambda: x @ np.ones((64, 2), np.float32),
        lambda: x @ 2,
        lambda: x @ w[:, 0],
        lambda: x[0, 0] @ w,
        lambda: x[:, :0] @ w,
        lambda: x @ w.T,
        lambda: x.astype(mx.float16) @ w,
        lambda: mx.matmul([[1.0]], w),
        lambda: mx.matmul(x, w, stream=mx.cpu),
        lambda: mx.addmm(mx.array(1.0), x, w),
        lambda: mx.addmm(1.0, x, w),
        lambda: mx.addmm(w[0], x, w, 2, beta=0.5),
        *(
            lambda module=module, given=given: module(given)
            for module in (layer, packed)
            for given in (np.array(x), None, x[0, 0], x[..., :63], x.astype(mx.bfloat16))
        ),
    ]
    wanted = [outcome(call) for call in calls]
    autotune.patch()
    for _ in range(5):
        assert [outcome(call) for call in calls] == wanted


@pytest.mark.parametrize("kind", ["biased", "quantized"])
def test_a_layer_follows_every_change_to_its_arrays(tuned, x, kind):
    layer = LAYERS[kind]()
    floats = "scales" if kind == "quantized" else "weight"

    def in_place():
        array = layer[floats]
        array += mx.ones((), mx.float32)

    def grown():
        bias = layer.bias
        bias += mx.ones((4, 32))

    changes = [
        lambda: layer.update({floats: layer[floats] * 2}),
        in_place,
        grown,
        lambda: delattr(layer, "bias"),
        lambda: layer.set_dtype(mx.float16),
        lambda: layer.set_dtype(mx.float32),
    ]
    for change in changes:
        change()
        autotune.unpatch()
        wanted = layer(x)
        autotune.patch()
        assert all(mx.array_equal(layer(x), wanted) for _ in range(20))
    assert counted(layer, x)[1] == (1, 0)


def test_nothing_is_stored_in_a_layer_or_kept_alive(tuned, x):
    layer = nn.Linear(64, 32)
    before = pickle.dumps(layer)
    autotune.patch()
    y = layer(x)
    assert pickle.dumps(layer) == before
    assert mx.array_equal(copy.deepcopy(layer)(x), y)
    weight, noted = weakref.ref(layer.weight), {id(layer), id(layer.weight)}
    assert noted <= layouts.noted.keys()
    del layer, y
    gc.collect()
    assert weight() is None and not noted & layouts.noted.keys()


def test_reload_reaches_a_layer_that_has_run(tuned, db, x):
    layer = nn.QuantizedLinear(64, 32)
    autotune.patch()
    assert counted(layer, x)[1] == (1, 0)
    winners.force(db, PACKED)
    assert counted(layer, x)[1] == (0, 1)


@pytest.mark.parametrize("kind", LAYERS)
def test_transforms_give_what_they_gave(tuned, x, kind):
    layer = LAYERS[kind]()
    # MLX's own addmm keeps the shape with which it was traced.
    other = mx.random.normal(x.shape if kind == "biased" else (3, 8, 64))
    if kind.startswith("quantized"):
        layer.unfreeze(keys=["scales", "biases"])
    mx.eval(layer.parameters(), x, other)

    def results():
        def call(y):
            return product(layer, y)

        shapeless = mx.compile(lambda y: call(y), shapeless=True)
        step = nn.value_and_grad(layer, lambda: call(x).square().sum())
        gradients = step()[1] if layer.trainable_parameters() else {}
        return [
            mx.compile(lambda y: call(y))(x),
            mx.compile(lambda y: call(y), inputs=layer.state)(x),
            shapeless(x),
            shapeless(other),
            mx.grad(lambda y: call(y).square().sum())(x),
            *(gradient for _, gradient in tree_flatten(gradients)),
        ]

    wanted = results()
    autotune.patch()
    found, (hits, _) = counted(results)
    assert hits
    for got, want in zip(found, wanted, strict=True):
        assert got.shape == want.shape and mx.allclose(got, want, atol=1e-5)


@pytest.mark.parametrize("shapeless", [False, True])
def test_an_exported_function_holds_only_stock_calls(tuned, x, tmp_path, shapeless):
    layer, w = nn.Linear(64, 32), mx.random.normal((32, 64))
    mx.eval(layer.parameters(), w)

    def call(y):
        return layer(y) + autotune.tuned_matmul(y, w, transpose_b=True)

    def export():
        mx.export_function(str(tmp_path / "a.mlxfn"), call, x, shapeless=shapeless)
        with mx.exporter(str(tmp_path / "b.mlxfn"), call, shapeless=shapeless) as exporter:
            exporter(x)

    autotune.patch()
    assert counted(call, x)[1] == (2, 0)
    assert counted(export)[1] == (0, 4)
    wanted, calls = counted(call, x)
    assert calls == (2, 0)
    for name in ("a.mlxfn", "b.mlxfn"):
        assert mx.allclose(mx.import_function(str(tmp_path / name))(x)[0], wanted, atol=1e-5)


def test_another_thread_takes_the_winner(tuned, x):
    layer, found = nn.Linear(64, 32), []
    wanted = layer(x).tolist()
    autotune.patch()
    thread = threading.Thread(target=lambda: found.append(counted(lambda: layer(x).tolist())))
    thread.start()
    thread.join()
    assert found == [(wanted, (1, 0))]


def test_a_special_product_passes_through_and_is_counted(tuned, x):
    autotune.patch()
    before = autotune.stats()["untuned"].get("mx.block_masked_mm is never tuned", 0)
    y = mx.block_masked_mm(x, mx.ones((64, 8)))
    assert mx.allclose(y[..., 0], x.sum(-1), atol=1e-4)
    assert autotune.stats()["untuned"]["mx.block_masked_mm is never tuned"] == before + 1


def test_record_saves_the_calls_within_it_even_after_an_error(x, tmp_path):
    layer, path = nn.QuantizedLinear(64, 32), tmp_path / "calls.json"
    autotune.tuned_matmul(x, mx.ones((64, 5)))
    with pytest.raises(KeyError), autotune.record(path):
        layer(x), layer(x), x @ mx.ones((32, 64)).T
        raise KeyError
    assert read_workload(path) == {PACKED: 2, DENSE: 1}
    assert replaced() == set()


def test_record_alone_lasts_until_the_process_ends(tmp_path):
    code = (
        "import os, autotune, mlx.core as mx; autotune.record('calls.json'); os.chdir('/'); "
        "mx.ones((4, 64)) @ mx.ones((32, 64)).T"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment(), check=True)
    assert read_workload(tmp_path / "calls.json") == {DENSE: 1}


def test_record_refuses_a_bad_path_at_once(db, tmp_path):
    winners.force(db, DENSE)
    for path, cause in ((None, "path of a file"), (tmp_path, "cannot write"), (db, "database")):
        with pytest.raises(autotune.AutotuneError, match=cause):
            autotune.record(path)
    assert replaced() == set()
