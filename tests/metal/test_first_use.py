"""A winner that a system update breaks costs one warning, and never the program."""

import threading
import warnings
from dataclasses import replace
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import pytest

import autotune
from autotune import explain, stock, tuned_matmul
from autotune.backends import metal
from autotune.dispatch import dispatcher, table
from autotune.families import legality, registry
from autotune.ops.append.problem import Append
from autotune.ops.attention.problem import Attention
from autotune.ops.experts.problem import ExpertProduct
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Matmul
from autotune.search.selfcheck import first_config
from tests import winners
from tests.dispatch.forcing import assert_close, counting, normal
from tests.metal.device import launch_on
from tests.metal.sampling import FAMILIES

pytestmark = pytest.mark.metal

PROBLEMS = [Matmul(m, 24, 128, "float16") for m in (3, 4)]
LOG = (
    "[metal::Device] Unable to build metal library from source\nmetal/x.h:9:1: error: no such type"
)


@pytest.fixture
def system(backend, db, tmp_path, monkeypatch):
    """Starts dispatch afresh on a build of the system, whose kernels pass through `fault`."""
    family = FAMILIES["skinny"]
    points = [(p, next(legality.legal_points(family, p, backend))) for p in PROBLEMS]
    entries = [winners.made_up(p, family.name, backend, **point) for p, point in points]

    def boot(build, fault):
        def launcher(launch):
            return fault(launch_on(backend, launch))

        monkeypatch.setattr(metal, "system_build", lambda: build)
        booted = replace(backend, launcher=launcher)
        winners.store(db, *entries, backend=booted)

    yield boot
    dispatcher.use(tmp_path / "absent.db")


def multiply():
    w = normal(24, 128)
    for problem in PROBLEMS * 2:
        x = normal(problem.m, 128)
        assert_close(tuned_matmul(x, w, transpose_b=True), x @ w.T)


def test_a_winner_is_proved_once_for_each_build(system):
    for build, proofs in (("25A1", 2), ("25A1", 0), ("25B2", 2)):
        launches = []
        system(build, lambda outputs, seen=launches: seen.append(1) or outputs)
        with counting(tuned=4):
            multiply()
        assert len(launches) == 4 + proofs


def refused(outputs):
    raise RuntimeError(LOG)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (refused, "metal/x.h:9: error: no such type"),
        (lambda outputs: [y * 2 for y in outputs], "differs from stock"),
        (lambda outputs: [y * float("nan") for y in outputs], "differs from stock"),
    ],
)
def test_a_broken_winner_falls_back_with_one_warning(system, fault, cause):
    system("25A1", lambda outputs: outputs)
    multiply()
    system("25B2", fault)
    with warnings.catch_warnings(record=True) as caught, counting(tuned=0, fallback=4):
        warnings.simplefilter("always")
        multiply()
    assert len(caught) == 1 and cause in str(caught[0].message)
    assert cause in explain(normal(4, 128), normal(24, 128), transpose_b=True).reason


Q4 = Quantization(4, 64)
LARGE = {
    "attention": Attention(2, 1, 32, 4096, dtype="float16"),
    "append": Append(2, 1, 32, 4096, dims=32, norm=1e-6),
    # The heads share one wide key, of which the value is a part, and the mask holds RoPE's scores.
    "latent": Attention(2, 1, 72, 4096, value_size=64, mask="additive", bounded=True),
    "experts": ExpertProduct(64, 32, 64, 4, "float16", quantization=Q4, sorted=True),
}


@pytest.fixture
def table_of(backend, tmp_path, monkeypatch):
    """Makes a table of one winner, on a Mac with so much memory, and lists the plan's launches."""

    def make(problem, memory, fault=lambda launch: launch):
        def launcher(launch):
            launches.append(launch)
            return launch_on(backend, fault(launch))

        limits, launches = replace(backend.limits, memory_bytes=memory), []
        mac = replace(backend, launcher=launcher, limits=limits)
        families = registry.serving("metal", problem.operation).values()
        config = next(filter(None, (first_config(f, problem, backend) for f in families)))
        entry = winners.made_up(problem, config.family, mac, **config.params)
        return table.of([entry], mac), launches

    return make


def small_memory(problem):
    """Too little for the problem, as 8 GB is for Llama-3-8B at 16,384 keys."""
    return problem.tuning_bytes


def with_a_wrong_input(launch):
    """Shifts the keys or the weights by one row. On zeros, such a kernel would seem right."""
    if len(launch.inputs) < 3:
        return launch
    first, second, *others = launch.inputs
    return launch._replace(inputs=[first, mx.roll(second, 1, -2), *others])


@pytest.mark.parametrize("name", LARGE)
def test_a_winner_too_large_for_a_small_mac_is_proved_at_its_least_size(name, table_of):
    problem = LARGE[name]
    known, launches = table_of(problem, small_memory(problem))
    assert known.plan(problem) is not None
    sizes = {length for launch in launches for array in launch.inputs for length in array.shape}
    assert problem.size_range[0] in sizes


@pytest.mark.parametrize("name", LARGE)
def test_a_broken_winner_is_caught_on_a_small_mac(name, table_of):
    problem = LARGE[name]
    known, _ = table_of(problem, small_memory(problem), with_a_wrong_input)
    assert known.plan(problem) is None
    assert "differs from stock" in known.choose(problem).reason


@pytest.mark.slow
def test_llama_3_8b_keeps_its_winner_for_long_contexts_in_8_gb(table_of):
    problem, memory = Append(32, 8, 128, 16384, dims=128), 8 * 2**30 * 2 // 3
    known, launches = table_of(problem, memory)
    assert known.plan(problem) is not None
    assert launches[0].inputs[1].shape[2] == 8192


def inside_compile(work):
    mx.enable_compile()
    mx.compile(lambda x: (work(), x)[1])(mx.ones(2))


def inside_a_shapeless_compile(work):
    mx.enable_compile()
    mx.compile(lambda x: (work(), x)[1], shapeless=True)(mx.ones(2))


def inside_an_export(work):
    """A capture also answers for stock's attention on its own thread, with a placeholder."""
    own, thread = stock.attention, threading.get_ident()

    def attention(*arguments, **keywords):
        result = own(*arguments, **keywords)
        return mx.zeros_like(result) if threading.get_ident() == thread else result

    with mock.patch.object(stock, "attention", attention):
        mx.export_function(lambda event: None, lambda x: (work(), x)[1], mx.ones(2))


def inside_a_gradient(work):
    mx.grad(lambda x: (work(), x)[1])(mx.array(1.0))


@pytest.mark.parametrize("broken", [False, True])
@pytest.mark.parametrize(
    "place", [inside_compile, inside_a_shapeless_compile, inside_an_export, inside_a_gradient]
)
def test_the_proof_is_right_inside_a_trace(place, broken, table_of):
    problem, plans = LARGE["latent"].at(1100), []
    known, _ = table_of(problem, 2**33, *[with_a_wrong_input] * broken)
    place(lambda: plans.append(known.plan(problem)))
    assert [plan is None for plan in plans] == [broken]
    assert ("differs from stock" in known.choose(problem).reason) == broken


def test_the_proof_of_a_patched_call_is_not_counted_as_a_call(system):
    system("25A1", lambda outputs: outputs)
    layer, x = nn.Linear(128, 24, bias=False), normal(4, 128)
    layer.set_dtype(mx.float16)
    wanted = layer(x)
    autotune.patch()
    try:
        with counting(tuned=1, fallback=0):
            assert_close(layer(x), wanted)
    finally:
        autotune.unpatch()
