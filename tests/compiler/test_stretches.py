"""The planning of a CUDA graph: its stretches, its views and its buffers. None needs a GPU."""

from dataclasses import replace
from itertools import combinations

import mlx.core as mx
import numpy as np
import pytest

from autotune.backends import cuda_graph
from autotune.compiler import capture, check, executor
from autotune.compiler.graph import LAUNCH
from autotune.compiler.passes import fusing, kernels, stretches
from tests.compiler import steps
from tests.cuda import cards, graphs


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_live_at_once_never_overlap(seed):
    random = np.random.default_rng(seed)
    births = sorted(random.integers(30, size=60).tolist())
    lives = {
        name: (first, first + int(random.integers(8)), int(random.integers(1, 3000)))
        for name, first in enumerate(births)
    }
    offsets, size = stretches.plan_scratch(lives)
    assert all(
        at % stretches.ALIGNMENT == 0 and at + lives[n][2] <= size for n, at in offsets.items()
    )
    for early, late in combinations(lives, 2):
        if lives[late][0] <= lives[early][1]:
            low, high = sorted((early, late), key=offsets.get)
            assert offsets[low] + lives[low][2] <= offsets[high]


def test_a_chain_of_any_length_needs_two_buffers():
    assert stretches.plan_scratch({n: (n, n + 1, 1000) for n in range(100)})[1] == 2048


VIEWS = {
    "reshape": (lambda x: x.reshape(6, 4), True),
    "rows": (lambda x: x[1:], True),
    "part of one row": (lambda x: x[1:2, 2:3, 1:3], True),
    "second half": (lambda x: mx.split(x, 2)[1], True),
    "other dtype": (lambda x: x.view(mx.uint16), True),
    "strided run": (lambda x: mx.as_strided(x, (2, 3), offset=5), True),
    "unit axis moved": (lambda x: x[:1].transpose(1, 0, 2), True),
    "columns": (lambda x: x[..., :2], False),
    "split columns": (lambda x: mx.split(x, 2, -1)[1], False),
    "every other": (lambda x: x.reshape(-1)[::2], False),
    "backwards": (lambda x: x[::-1], False),
    "transposed": (lambda x: x.transpose(0, 2, 1), False),
    "repeated": (lambda x: mx.broadcast_to(x[:1], (2, 3, 4)), False),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_is_found_at_its_own_bytes_or_not_at_all(name):
    (view, unbroken), x = VIEWS[name], mx.arange(24).reshape(2, 3, 4)
    graph = capture.capture(lambda x: [view(x)], [x])
    node, offset = graph.outputs[0], 0
    while found := kernels.as_view(node):
        node, offset = found[0], offset + found[1]
    assert (node is graph.inputs[0]) == unbroken
    if unbroken:
        wanted = np.array(mx.contiguous(view(x))).tobytes()
        assert np.array(x).tobytes()[offset : offset + len(wanted)] == wanted


def products(x, *weights):
    """Three products, one of which is read much later, then MLX's own work, and two more."""
    first = x @ weights[0].T
    second = (first @ weights[1].T) @ weights[2].T
    between = mx.sort(second, -1)[:, ::-1]
    return [(between @ weights[3].T) @ weights[4].T, mx.cumsum(first, -1)]


@pytest.fixture
def fused(db, monkeypatch):
    backend, ran = cards.running("emulator"), graphs.emulate(monkeypatch)
    shapes = [(2, 64), *[(64, 64)] * 5]
    inputs = [
        (mx.random.normal(s, key=mx.random.key(i)) / 8).astype(mx.float16)
        for i, s in enumerate(shapes)
    ]
    steps.force(db, [], backend)
    steps.force(db, steps.run(products, inputs)[2], backend)
    graph = steps.graph_of(products, inputs)
    return (
        check.fuse(graph, fusing.general_rules(), lambda: inputs, check.Record()).graph,
        inputs,
        backend,
        ran,
    )


emulated = cards.WHERE[1].marks


@pytest.mark.parametrize(
    ("least", "lengths"), [pytest.param(*case, marks=emulated) for case in ((2, [3, 2]), (3, [3]))]
)
def test_stretches_take_turns_with_mlx(fused, monkeypatch, least, lengths):
    graph, inputs, backend, ran = fused
    monkeypatch.setattr(stretches, "LEAST_LAUNCHES", least)
    found = executor.in_cuda_graphs(graph, (), backend)(*inputs)
    assert [len(stretch.launches) for stretch in ran] == lengths
    assert all(map(mx.array_equal, found, executor.build(graph, inputs)))


@pytest.mark.parametrize("early", [pytest.param(index, marks=emulated) for index in (0, 1)])
def test_a_launch_waits_if_it_reads_early_what_the_stretch_wrote(fused, monkeypatch, early):
    graph, own = fused[0], kernels.launch_of

    def reading_early(node):
        return own(node)._replace(kernel=replace(own(node).kernel, read_early=[early]))

    monkeypatch.setattr(stretches, "LEAST_LAUNCHES", 3)
    monkeypatch.setattr(kernels, "launch_of", reading_early)
    whole, stages = stretches.cut(graph, graph.inputs, lambda arrays: [True] * len(arrays))
    [stretch] = (stage.stretch for stage in stages if stage.stretch)
    assert [each.overlaps for each in stretch.launches] == [True, *[early == 1] * 2]
    assert not whole.of_kind(LAUNCH)


@pytest.mark.parametrize("limit", [pytest.param(size, marks=emulated) for size in (0, 2**20)])
def test_a_small_weight_that_is_a_view_is_copied_once_and_a_large_one_at_each_run(
    fused, monkeypatch, limit
):
    graph, inputs, backend, ran = fused
    monkeypatch.setattr(stretches, "LEAST_LAUNCHES", 3)
    monkeypatch.setattr(stretches, "_SMALL_BYTES", limit)
    monkeypatch.setattr(cuda_graph, "are_dense", lambda backend, arrays: [False] * len(arrays))
    bound = graph.bind(dict(enumerate(inputs[1:], 1)))
    found = executor.in_cuda_graphs(bound, bound.inputs, backend)(inputs[0])
    assert [(len(each.constants), each.inputs) for each in ran] == [(3, 1) if limit else (0, 4)]
    assert all(map(mx.array_equal, found, executor.build(graph, inputs)))
