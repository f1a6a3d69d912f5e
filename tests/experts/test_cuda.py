"""The CUDA families of expert products: on the GPU where there is one, otherwise emulated."""

from dataclasses import replace
from itertools import islice

import mlx.core as mx
import numpy as np
import pytest

from autotune.families import legality, registry
from autotune.families.cuda import launching
from autotune.ops.experts import verification
from autotune.ops.experts.operands import Operands, random_operands
from autotune.ops.experts.problem import ExpertProduct
from autotune.ops.matmul.operands import Weight
from autotune.ops.matmul.problem import Matmul
from tests.cuda import cards, sanitizer
from tests.experts import cases
from tests.experts.cases import MXFP4, Q4
from tests.quantized_cases import FORMATS

FAMILIES = {name: f for name, f in registry.serving("cuda", "experts").items() if f.sources}
GROUPED = ["cuda_gather_tiled", "cuda_gather_warpgroup"]
every_family = pytest.mark.parametrize("name", FAMILIES)
everywhere = pytest.mark.parametrize("where", cards.WHERE)
DEEP = [
    ExpertProduct(2, 35, 3072, 2, quantization=Q4, top_k=2),
    ExpertProduct(1, 20, 3072, 2, quantization=Q4, combine=2),
    ExpertProduct(17, 35, 3072, 1, quantization=Q4),
    ExpertProduct(7, 20, 3072, 2, quantization=Q4, combine=2),
    ExpertProduct(9, 20, 1088, 3, quantization=Q4, sorted=True),
    ExpertProduct(70, 70, 576, 2, quantization=Q4, sorted=True),
    ExpertProduct(9, 20, 136, 3, sorted=True),
]


def running(where, name):
    return cards.running(where, name.replace("gather_", ""))


@everywhere
@every_family
def test_edge_sizes_and_hard_routings(where, name):
    backend = running(where, name)
    chosen = cases.one_point_each(FAMILIES[name], cases.EDGES, backend)
    cases.check(FAMILIES[name], backend, chosen, hard=True)


@everywhere
@pytest.mark.parametrize(
    ("name", "form", "wanted"),
    [
        ("cuda_gather_ring", {"activation": "relu2", "fanout": 2}, {"integers": 1}),
        ("cuda_combine_ring", {"combine": 2, "shared_gate": True}, {"integers": 1, "warps": 2}),
        ("cuda_gather_combine", {"m": 7, "combine": 3, "shared_gate": True}, {"bm": 4, "warps": 4}),
    ],
)
def test_two_shared_experts(where, name, form, wanted):
    """K is no whole number of steps, so a step that ran on would read the other expert's part."""
    sizes = {"m": 1, "n": 19, "k": 448, "experts": 4, "quantization": Q4, "shared": 2}
    problem, backend = ExpertProduct(**sizes | form), running(where, name)
    points = legality.legal_points(FAMILIES[name], problem, backend)
    point = next(point for point in points if wanted.items() <= point.items())
    cases.check(FAMILIES[name], backend, [(problem, point)], hard=True)


@pytest.mark.slow
@pytest.mark.parametrize(("where", "name"), cases.exhaustive(FAMILIES, ["cuda_gather_skinny"]))
def test_every_value_of_every_parameter(where, name):
    backend = running(where, name)
    cases.check(FAMILIES[name], backend, cases.every_value(FAMILIES[name], DEEP, backend))


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("packing", [*FORMATS[:18:4], *FORMATS[-3:]], ids=str)
def test_each_expert_is_found_in_every_format(where, packing):
    """An odd N and an odd number of groups leave later experts at the least alignment."""
    problem = ExpertProduct(20, 19, 5 * packing.group_size, 3, quantization=packing, sorted=True)
    for family in (FAMILIES["cuda_gather_skinny"], FAMILIES["cuda_gather_tiled"]):
        backend = running(where, family.name)
        cases.check(family, backend, cases.one_point_each(family, [problem], backend))


@everywhere
@pytest.mark.parametrize(("m", "threads"), [(1, 32), (1025, 32), (5000, 64), (33000, 1024)])
def test_segments_are_the_runs_cut_at_the_height(where, m, threads):
    rng, experts, height = np.random.default_rng(m), 40, 24
    indices = np.sort(rng.geometric(0.1, m)).astype(np.uint32)
    indices[rng.integers(0, m, 9)] = 3
    clamped, starts = np.minimum(indices, experts - 1), [0]
    for row in range(1, m):
        if clamped[row] != clamped[row - 1] or row - starts[-1] == height:
            starts.append(row)
    named, backend = {"threads": threads, "height": height}, cards.running(where)
    cut = launching.build(Matmul(1, 1, 1), backend, "cuda/segments.cu", named, threads, 4 * threads)
    [table] = cut([mx.array(indices)], [(m + 2, 2)], mx.uint32, (m, experts), (1, 1))
    wanted = [[len(starts), 0], *([row, int(clamped[row])] for row in starts), [m, 0]]
    assert table[: len(wanted)].tolist() == wanted


@pytest.mark.gpu
@pytest.mark.parametrize("name", GROUPED)
@pytest.mark.parametrize("m", [32769, 70001])
def test_more_than_32768_rows(name, m):
    problem, backend = (
        ExpertProduct(m, 70, 192, 9, quantization=Q4, sorted=True),
        running("gpu", name),
    )
    chosen = cases.one_point_each(FAMILIES[name], [problem], backend)
    cases.check(FAMILIES[name], backend, chosen, hard=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cuda_gather_skinny", *GROUPED])
def test_an_expert_that_starts_past_4_gib(name):
    problem = ExpertProduct(1024, 4096, 8192, 66, sorted=name in GROUPED)
    backend = running("gpu", name)
    [(_, params)] = cases.one_point_each(FAMILIES[name], [problem], backend)
    operands = random_operands(replace(problem, sorted=True), 0)
    [y] = FAMILIES[name].plan(problem, params, backend)(operands)
    rows, columns = np.arange(1000, 1024), np.arange(4080, 4096)
    assert operands.indices[-1].item() == 65
    wanted = verification.reference(problem, operands, rows, columns)
    np.testing.assert_allclose(verification.sample(y, rows, columns), wanted, atol=0.03)


def launch_hard_routings():
    backend = cards.running("gpu")
    for family in FAMILIES.values():
        for problem, params in cases.one_point_each(family, cases.EDGES, backend)[-2:]:
            # Made on the CPU, so that the sanitizer spends its time on our kernels.
            with mx.stream(mx.cpu):
                drawn = random_operands(problem, 0)
                hard = [case for _, case in verification.hard_cases(problem, drawn)]
                mx.eval([case.arrays for case in hard])
            mx.eval(list(map(family.plan(problem.compiled, params, backend), hard)))
    print("launched")


@pytest.mark.gpu
@pytest.mark.slow
@sanitizer.each_tool
def test_the_sanitizer_finds_nothing_on_hard_routings(tool):
    sanitizer.assert_clean(tool, launch_hard_routings)


@everywhere
@pytest.mark.parametrize("name", ["cuda_gather_skinny", *GROUPED])
def test_a_nan_in_one_row_reaches_no_other(where, name):
    problem, backend = cases.EDGES[4], running(where, name)
    [(_, params)] = cases.one_point_each(FAMILIES[name], [problem], backend)
    operands = random_operands(problem, 0)
    operands.x[1, 0, 0] = float("nan")
    [y] = FAMILIES[name].plan(problem.compiled, params, backend)(operands)
    assert mx.isnan(y).sum(axis=(1, 2)).tolist() == [0, problem.n] + [0] * (problem.m - 2)


def combining(bm, warps):
    return {"bm": bm, "tiles": 1, "warps": warps, "unroll": 2, "ahead": 0, "resident": 32}


@everywhere
@pytest.mark.parametrize(("m", "top_k", "bm", "warps"), [(7, 4, 8, 4), (5, 3, 2, 2), (1, 32, 1, 8)])
def test_tokens_that_share_a_block_keep_their_own_choices(where, m, top_k, bm, warps):
    """K leaves a whole chunk and part of another after the steps."""
    problem = ExpertProduct(m, 19, 448, 5, quantization=MXFP4, bias=True, combine=top_k)
    chosen = [(problem, combining(bm, warps))]
    cases.check(FAMILIES["cuda_gather_combine"], cards.running(where), chosen, hard=True)


@everywhere
def test_a_nan_in_one_expert_reaches_only_the_tokens_that_chose_it(where):
    problem = ExpertProduct(4, 16, 64, 3, combine=2)
    indices = mx.array([[0, 1], [1, 2], [1, 0], [2, 2]], mx.uint32)
    operands = random_operands(problem, 0)._replace(indices=indices)
    operands.weights[0].values[2, 5, 0] = float("nan")
    [y] = FAMILIES["cuda_gather_combine"].plan(problem, combining(4, 2), cards.running(where))(
        operands
    )
    assert mx.isnan(y).sum(axis=1).tolist() == [0, 1, 0, 1]


@everywhere
def test_every_mxfp4_code_is_exact_on_both_sides_of_the_quick_way(where):
    """Each row of x picks out one weight. A warp's 16 columns share a scale, all but the last."""
    problem = ExpertProduct(32, 96, 256, 1, quantization=MXFP4)
    exponents = np.repeat([8, 120, 127, 128, 130, 126], 16)
    exponents[-1] = 250
    scales = mx.array(np.broadcast_to(exponents[:, None], (1, 96, 8)).astype(np.uint8))
    words = mx.array(np.random.default_rng(0).integers(0, 2**32, (1, 96, 32), np.uint32))
    places = np.arange(32) * 33 % 256
    x = mx.array(np.eye(256, dtype=np.float32)[places, None]).astype(mx.bfloat16)
    operands = Operands(x, (Weight(words, scales),), mx.zeros(32, mx.uint32))
    params = {"bm": 32, "tiles": 1, "warps": 1, "wn": 1, "unroll": 2, "ahead": 0, "resident": 16}
    [y] = FAMILIES["cuda_gather_skinny"].plan(problem, params, cards.running(where))(operands)
    codes = np.array(words)[0][:, places // 8] >> (places % 8 * 4) & 15
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * 2.0 ** (exponents[:, None] - 127)
    wanted = np.where(codes & 8, -sizes, sizes).T
    np.testing.assert_array_equal(np.array(y[:, 0].astype(mx.float32)), wanted)


@cards.needs_linux
@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("cuda_gather_skinny", ExpertProduct(8, 768, 2048, 128, quantization=Q4)),
        ("cuda_gather_skinny", ExpertProduct(4, 2880, 2880, 32, quantization=MXFP4)),
        ("cuda_gather_combine", ExpertProduct(1, 2048, 512, 512, quantization=Q4, combine=10)),
        ("cuda_gather_tiled", ExpertProduct(1024, 2048, 768, 128, quantization=Q4, sorted=True)),
        ("cuda_gather_warpgroup", ExpertProduct(16384, 768, 2048, 128, sorted=True)),
    ],
)
def test_real_shapes_have_seeds_that_compile(name, problem, tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_AUTOTUNE_CACHE", str(tmp_path))
    family, card = FAMILIES[name], cards.H100 if "warpgroup" in name else cards.RTX_4090
    legal = (
        p
        for p in family.first_guesses(problem, card)
        if not legality.why_illegal(family, problem, p, card)
    )
    first, _ = islice(legal, 2)
    family.plan(problem, first, card)
    assert list(tmp_path.rglob("*.cubin"))


@everywhere
@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("cuda_gather_ring", ExpertProduct(4, 35, 1088, 3, quantization=Q4, top_k=4)),
        ("cuda_combine_ring", ExpertProduct(1, 35, 576, 3, quantization=Q4, combine=4)),
    ],
)
def test_one_token_on_the_integer_cores_may_name_an_expert_twice(where, name, problem):
    backend = cards.running(where)
    point = next(iter(FAMILIES[name].first_guesses(problem, backend)))
    assert point["integers"]
    cases.check(FAMILIES[name], backend, [(problem, point)], hard=True)
