"""The Metal families of expert products: on a Mac's own GPU, or else in the simulator."""

import pytest

from autotune.families import legality, registry
from autotune.ops.experts.operands import random_operands
from autotune.ops.experts.problem import ExpertProduct
from tests.experts import cases
from tests.experts.cases import MXFP4, Q4
from tests.metal.device import described
from tests.metal.sampling import NO_NAX
from tests.quantized_cases import FORMATS

pytestmark = pytest.mark.metal
FAMILIES = {name: f for name, f in registry.serving("metal", "experts").items() if f.sources}
_no_nax = pytest.mark.skipif(bool(NO_NAX), reason=str(NO_NAX))
every_family = pytest.mark.parametrize(
    "family", [pytest.param(f, id=n, marks=[_no_nax] * ("nax" in n)) for n, f in FAMILIES.items()]
)
DEEP = [
    ExpertProduct(3, 40, 2112, 2, quantization=Q4),
    ExpertProduct(3, 40, 264, 2, "float16"),
    ExpertProduct(9, 70, 192, 3, quantization=Q4, sorted=True),
    ExpertProduct(70, 70, 192, 2, quantization=Q4, sorted=True),
    ExpertProduct(40, 40, 200, 2, "float16", sorted=True),
]


@every_family
def test_edge_sizes_and_hard_routings(backend, family):
    cases.check(family, backend, cases.one_point_each(family, cases.EDGES, backend), hard=True)


@pytest.mark.slow
@every_family
def test_every_value_of_every_parameter(backend, family):
    cases.check(family, backend, cases.every_value(family, DEEP, backend))


@pytest.mark.slow
@pytest.mark.parametrize("packing", [*FORMATS[:18:4], *FORMATS[-3:]], ids=str)
def test_each_expert_is_found_in_every_format(backend, packing):
    problem = ExpertProduct(9, 19, 3 * packing.group_size, 3, quantization=packing, sorted=True)
    family = FAMILIES["metal_gather_gemm"]
    cases.check(family, backend, cases.one_point_each(family, [problem], backend))


@pytest.mark.slow
def test_more_than_32768_rows(backend):
    problem, family = ExpertProduct(33001, 2, 4, 5, sorted=True), FAMILIES["metal_gather_gemm"]
    point = {"bm": 128, "bn": 32, "bk": 32, "wm": 4, "wn": 1, "widen": 0, "prefetch": 0}
    cases.check(family, backend, [(problem, point)])


def test_one_index_with_no_dimensions(backend):
    problem, family = ExpertProduct(1, 9, 64, 3, quantization=Q4), FAMILIES["metal_gather_gemv"]
    [(_, point)] = cases.one_point_each(family, [problem], backend)
    drawn = random_operands(problem, 0)
    operands = drawn._replace(x=drawn.x[0], indices=drawn.indices[0])
    cases.assert_matches_float64(problem, operands, family.plan(problem, point, backend)(operands))


@pytest.mark.parametrize(
    "problem",
    [
        ExpertProduct(8, 768, 2048, 128, quantization=Q4, activation="swiglu"),
        ExpertProduct(1, 2880, 2880, 32, quantization=MXFP4, combine=4, bias=True),
        ExpertProduct(128, 704, 2816, 128, sorted=True),
        ExpertProduct(16384, 2048, 768, 128, quantization=Q4, sorted=True),
    ],
    ids=str,
)
def test_real_shapes_have_legal_seeds(problem):
    backend = described()
    serving = [f for f in FAMILIES.values() if not legality.why_unsupported(f, problem, backend)]
    assert serving
    for family in serving:
        seeds = family.first_guesses(problem, backend)
        assert any(not legality.why_illegal(family, problem, seed, backend) for seed in seeds)
