"""A weight's real layout is learnt, rarely, and a transposed view is never copied."""

import sys
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import pytest

import autotune
from autotune import backends
from autotune.dispatch import dispatcher
from autotune.families import legality, registry
from autotune.ops.matmul.problem import Epilogue, Matmul
from autotune.patching import layouts, recording
from tests import winners
from tests.dispatch.forcing import force_any
from tests.models.forcing import counted, force_plain
from tests.store.processes import finish, start

ROWS = Matmul(4, 32, 64, "float32")
COLUMNS = replace(ROWS, layout="nn")


@pytest.fixture
def probes(monkeypatch):
    """The shape of each matrix that is probed."""
    seen, probe = [], layouts.probe
    monkeypatch.setattr(layouts, "probe", lambda w: seen.append(w.shape) or probe(w))
    return seen


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
@pytest.mark.parametrize("shape", [(2, 2), (2, 9), (9, 2), (33, 64), (1, 8), (8, 1), (1, 1)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_probe_tells_a_transposed_view(shape, dtype, device):
    with mx.stream(getattr(mx, device)):
        assert layouts.probe(mx.random.normal(shape).astype(dtype)) is False
        view = mx.random.normal(shape[::-1]).astype(dtype).T
        assert layouts.probe(view) is (min(shape) > 1)
        assert layouts.probe(mx.broadcast_to(mx.array(1, dtype), shape)) is False


def test_a_traced_weight_has_no_layout():
    found = []
    mx.compile(lambda w: found.append(layouts.probe(w)) or w)(mx.ones((4, 4)))
    mx.vmap(lambda w: found.append(layouts.probe(w)) or w)(mx.ones((2, 4, 4)))
    assert found == [None, None]


@pytest.mark.parametrize("tuned", [[ROWS], [COLUMNS], [ROWS, COLUMNS]])
def test_a_layer_takes_only_the_winner_of_its_own_layout(db, monkeypatch, probes, tuned):
    x, layers = mx.random.normal((4, 64)), {p: nn.Linear(64, 32, False) for p in (ROWS, COLUMNS)}
    layers[COLUMNS].weight = mx.random.normal((64, 32)).T
    wanted = {problem: layer(x) for problem, layer in layers.items()}
    force_plain(db, monkeypatch, tuned)
    autotune.patch()
    for problem, layer in layers.items():
        read = dispatcher.meter()
        assert all(mx.array_equal(layer(x), wanted[problem]) for _ in range(3))
        assert recording.problems(read()) == {problem: 3}
        assert recording.totals(read()) == ((3, 0) if problem in tuned else (0, 3))
    assert len(probes) == 2


def test_a_layer_with_no_winner_is_not_probed(db, monkeypatch, probes):
    force_plain(db, monkeypatch, [ROWS])
    autotune.patch()
    assert counted(nn.Linear(64, 48, False), mx.ones((4, 64)))[1] == (0, 1)
    assert not probes


@pytest.mark.parametrize("addend", [False, True])
def test_a_recurring_operand_stops_taking_the_wrong_layouts_winner(db, monkeypatch, addend):
    force_plain(db, monkeypatch, [replace(ROWS, epilogue=Epilogue(bias=addend))])
    x, c = mx.random.normal((4, 64)), mx.random.normal((32,))
    rows, view = mx.random.normal((64, 32)), mx.random.normal((32, 64)).T

    def call(b):
        return mx.addmm(c, x, b) if addend else x @ b

    wanted = call(rows), call(view)
    autotune.patch()
    for b, want, last in zip((rows, view), wanted, ((0, 1), (1, 0)), strict=True):
        results = [counted(call, b) for _ in range(6)]
        assert all(mx.array_equal(found, want) for found, _ in results)
        assert results[-1][1] == last


@pytest.mark.parametrize("uses", [1, 5])
def test_training_never_probes_and_inference_resumes(db, monkeypatch, probes, uses):
    force_plain(db, monkeypatch, [ROWS])
    autotune.patch()
    layer, x, optimizer = nn.Linear(64, 32, False), mx.ones((4, 64)), optimizers.SGD(0.01)
    step = nn.value_and_grad(layer, lambda: sum(layer(x).sum() for _ in range(uses)))
    for _ in range(20):
        optimizer.update(layer, step()[1])
    assert not probes
    assert [counted(layer, x)[1] for _ in range(8)][-1] == (1, 0)


@pytest.mark.parametrize("spare_bytes", [None, 2**29], ids=["unlimited", "no room for a stack"])
def test_a_weight_at_the_end_of_a_very_long_lazy_graph(db, spare_bytes):
    if spare_bytes and (sys.platform != "linux" or mx.cuda.is_available()):
        pytest.skip("needs a limit on address space, which macOS ignores and CUDA cannot bear")
    force_any(db, ROWS)
    code = f"""
import resource, threading, psutil, autotune, mlx.core as mx, mlx.nn as nn
autotune.patch()
layer, x = nn.Linear(64, 32, False), mx.ones((4, 64))
mx.eval(nn.Linear(64, 32, False)(x))
for _ in range(300_000):
    layer.weight = -layer.weight
if spare := {spare_bytes}:
    resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + spare] * 2)
threading.stack_size(2**20)
print(layer(x).ndim, autotune.stats()["tuned"], threading.stack_size())
"""
    assert finish(start(code, prelude="")).split() == ["2", "2", str(2**20)]


@pytest.mark.gpu
def test_a_transposed_weight_is_never_copied(db):
    problem = Matmul(1, 3072, 768, "float32", "nn", epilogue=Epilogue(bias=True))
    backend = backends.current()
    family = registry.for_backend("cuda")["cuda_gemv_nn"]
    point = next(legality.legal_points(family, problem, backend))
    winners.force(db, problem, family.name, **point)
    layer, x = nn.Linear(768, 3072), mx.random.normal((1, 1, 768))
    layer.weight = mx.random.normal((768, 3072), scale=0.03).T
    wanted = (layer.weight * x[0]).sum(-1) + layer.bias

    def scratch(call):
        """The most memory that one warm call takes."""
        mx.eval(call())
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(call())
        mx.synchronize()
        return mx.get_peak_memory() - before

    autotune.patch()
    found, calls = counted(layer, x)
    assert calls == (1, 0) and mx.allclose(found[0, 0], wanted, atol=1e-4)
    assert scratch(lambda: layer(x)) < layer.weight.nbytes // 10
    # The measure does see a copy.
    assert scratch(lambda: layer.weight.flatten()) >= layer.weight.nbytes
