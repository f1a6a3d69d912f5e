"""Which stored verdict a step follows."""

import pytest

from autotune import backends
from autotune.lm import verdicts
from autotune.results import Strategy, Verdict


def verdict(context, tokens=1, model="a"):
    origin = backends.current().device, backends.current().environment
    return Verdict(*origin, model, "name", 1, tokens, Strategy.STOCK, (), context=context)


@pytest.mark.parametrize(
    ("cached", "followed"), [(0, 64), (1000, 64), (1100, 16384), (262144, 16384)]
)
def test_a_step_follows_the_verdict_nearest_to_its_cached_length(cached, followed):
    known = [verdict(0), verdict(64), verdict(16384), verdict(cached, tokens=4)]
    assert verdicts.nearest(known, "a", 1, 1, cached) == known[1 + (followed > 64)]


def test_a_verdict_that_records_no_context_counts_as_short():
    known = [verdict(16384), verdict(0)]
    assert verdicts.nearest(known, "a", 1, 1, 500) == known[1]


def test_a_quantized_cache_has_verdicts_of_its_own():
    known = [verdict(64), verdict(64, model=verdicts.with_cache("a", 4))]
    found = [verdicts.nearest(known, verdicts.with_cache("a", bits), 1, 1) for bits in (None, 4, 8)]
    assert found == [*known, None]
