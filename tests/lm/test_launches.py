"""A replayed step of a popular model is nothing but our own launches, from its first layer on."""

from collections import Counter
from functools import cache
from pathlib import Path

import mlx.core as mx
import pytest

from autotune import backends
from autotune.compiler.graph import CONSTANT, ITEM, LAUNCH
from autotune.compiler.passes import fusing, stretches
from autotune.dispatch import dispatcher
from autotune.families import registry
from autotune.lm import model_hook, problems
from autotune.lm.step import Call
from autotune.ops import registry as operations
from autotune.ops.formats import Quantization
from autotune.results import Strategy
from autotune.search.selfcheck import first_config
from autotune.workloads import caches, models
from tests.compiler import steps
from tests.compiler.joining import NO_FUSE, set_compile_mode
from tests.cuda import cards, graphs
from tests.lm.architectures import build
from tests.lm.twins import Twins, tokens
from tests.metal.conftest import backend  # noqa: F401
from tests.metal.device import described

# The layers that hold one of each kind, all the layers, and the launches of the former with the
# logits, on CUDA and on Metal.
MODELS = {
    "qwen3-1.7b": (1, 28, 6, 6),
    "qwen3-30b-a3b": (1, 48, 7, 7),
    "gpt-oss-20b": (2, 24, 13, 13),
    "qwen3.5-27b": (4, 64, 23, 23),
    "qwen3.5-35b-a3b": (4, 40, 27, 27),
    "nemotron-3-nano-30b": (6, 52, 19, 23),
    "gemma-4-31b": (6, 60, 45, 51),
    "gemma-4-26b-a4b": (6, 30, 75, 81),
}


@cache
def lazy(name):
    folder = Path(__file__).parents[2] / "benchmarks" / name
    return models.build(str(folder), None, Quantization(4, 64), layers=MODELS[name][:2])[0]


def fused(name, batch, length):
    """One step after a short prompt, at the model's real widths. Nothing is evaluated."""
    model, given = lazy(name), mx.zeros((batch, length), mx.int32)
    model(mx.zeros((1, 2), mx.int32), cache=(begun := caches.empty(model)))
    call = Call(type(model).__call__, (given,), {}, caches.batched(begun, batch), given.shape)
    return problems.listed(model, call)


def left_to_mlx(graph):
    """The kinds of node that lie between two launches."""
    after, before = set(), set()
    for node in graph.nodes:
        if node.kind == LAUNCH or not after.isdisjoint(node.inputs):
            after.add(node)
    for node in reversed(graph.nodes):
        if node.kind == LAUNCH or node in before:
            before.update(node.inputs)
    return {node.kind for node in after & before} - {LAUNCH, ITEM, CONSTANT, "Reshape"}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("device", "batch", "length"),
    [
        ("cuda", 1, 1),
        ("metal", 4, 1),
        pytest.param("cuda", 1, 16, marks=pytest.mark.slow),
        pytest.param("metal", 1, 16, marks=pytest.mark.slow),
    ],
)
def test_the_problems_that_are_listed_leave_nothing_to_mlx(
    db, monkeypatch, name, device, batch, length
):
    steps.force(db, [], cards.H100 if device == "cuda" else described())
    asked = fused(name, batch, length).missed
    monkeypatch.setattr(dispatcher, "plan", lambda p: p in asked and fusing.is_served(p))
    step = fused(name, batch, length)
    assert not left_to_mlx(step.graph)
    assert not step.missed
    # A soft cap of more than four rows of logits stays one kernel of MLX's.
    capped = name.startswith("gemma") and batch * length > 4
    assert step.tuned.total() + capped == MODELS[name][2 + (device == "metal")]


def check_a_small_model(db, device, strategy, name, wanted):
    model = build(name, mx.float16, bits=8)
    for gate in (layer for layer in model.modules() if "e_score_correction_bias" in layer):
        # It is built as zeros, and checkpoints keep its correction in float32.
        gate.weight = (mx.random.normal(gate.weight.shape) / 8).astype(mx.float16)
        gate.e_score_correction_bias = mx.random.normal(gate.weight.shape[:1]) / 8
    mx.eval(model.parameters())
    twins = Twins(model, prompt=3, tolerance=0.02)
    steps.force(db, [], device)
    steps.force(
        db, filter(fusing.is_served, problems.problems(model, tokens(2), twins.ours)), device
    )
    read = dispatcher.meter()
    with model_hook.forced(model, strategy):
        twins.replays(2, 2)
    kinds = Counter(word for p, tally in read().items() if tally.tuned for word in p.kind.split())
    assert all(kinds[word] for word in wanted), kinds


every_small_model = pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("qwen3_5_moe", ["copy", "sigmoid(1)", "shared-gate", "shared_gate", "fanout=2", "rope"]),
        ("gemma4_moe", ["scaled", "tanh(2)", "add(7,8)", "rope"]),
        ("nemotron_h", ["shared=1", "append"]),
    ],
)


@pytest.mark.slow
@pytest.mark.metal
@every_small_model
def test_a_small_model_on_metal(db, backend, name, wanted):  # noqa: F811
    set_compile_mode(NO_FUSE)
    check_a_small_model(db, backend, Strategy.REPLAY, name, wanted)


@pytest.mark.slow
@cards.needs_linux
@pytest.mark.skipif(mx.cuda.is_available(), reason="stock would compile for minutes on a GPU")
@every_small_model
def test_a_small_model_as_one_emulated_cuda_graph(db, monkeypatch, name, wanted):
    monkeypatch.setattr(stretches, "LEAST_LAUNCHES", 2)
    ran = graphs.emulate(monkeypatch)
    check_a_small_model(db, cards.running("emulator"), Strategy.GRAPH, name, wanted)
    assert len(set(map(id, ran))) == 1


def is_special(problem):
    """Whether Llama's and Qwen3's steps have nothing like it."""
    features = problem.features & {"shared", "shared_gate", "scaled"}
    wide = problem.operation == "append" and problem.head_size > 128
    return (
        features or wide or problem.operation == "rowwise" or len(getattr(problem, "group", ())) > 3
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", list(MODELS)[3:])
@pytest.mark.parametrize("length", [1, 4])
def test_each_special_launch_at_its_real_size(name, length):
    device, special = backends.current(), list(filter(is_special, fused(name, 1, length).missed))
    assert special
    for problem in special:
        operation, families = operations.of(problem), registry.serving("cuda", problem.operation)
        configs = {f: first_config(f, problem, device) for f in families.values() if f.sources}
        operands = operation.inputs(problem, 0)
        assert any(configs.values()), problem
        for family in filter(configs.get, configs):
            print(problem, configs[family])
            plan = family.plan(problem.compiled, configs[family].params, device)
            operation.verify(problem, operands, plan(operands))
