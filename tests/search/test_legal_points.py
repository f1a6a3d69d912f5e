"""Walking a space by what its objections read finds the points that trying each one does."""

from itertools import product
from math import prod

import pytest

from autotune.families import legality, registry
from autotune.ops import registry as operations
from tests.cuda.cards import H100

FAMILIES = [
    f for f in registry.for_backend("cuda").values() if prod(map(len, f.space.values())) < 20_000
]


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_the_same_points_in_the_same_order(family):
    examples = operations.every()[family.operation].examples
    problem = next(
        (p for p in examples if not legality.why_unsupported(family, p, H100)), examples[0]
    )
    points = (dict(zip(family.space, v, strict=True)) for v in product(*family.space.values()))
    wanted = [point for point in points if not legality.why_illegal(family, problem, point, H100)]
    assert list(legality.legal_points(family, problem, H100)) == wanted
