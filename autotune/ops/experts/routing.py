"""Makes up which experts the rows of a timed or verified product go to."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


def _shares(experts: int, skewed: bool) -> NDArray[np.float64]:
    """Give each expert's share of the rows. A trained router is skewed, by about 1 / rank."""
    # The offset keeps the favourite's share near what one expert of a top-8 can get.
    weights = 1 / (np.arange(experts) + 2.0) if skewed else np.ones(experts)
    return weights / weights.sum()


def draw(choices: int, experts: int, seed: int) -> NDArray[np.uint32]:
    """Draw an expert for each choice. Even seeds route uniformly, and odd ones with a skew."""
    rng = np.random.default_rng(seed)
    shares = rng.permutation(_shares(experts, skewed=seed % 2 == 1))
    return rng.choice(experts, choices, p=shares).astype(np.uint32)


@lru_cache(maxsize=1024)
def touched(choices: int, experts: int) -> float:
    """Count the experts that `draw` reaches, on average over both kinds of routing."""
    # Past this many experts, nearly every choice has one to itself.
    experts = min(experts, 2**16)
    missed = [np.sum((1 - _shares(experts, skewed)) ** choices) for skewed in (False, True)]
    return max(1.0, experts - float(np.mean(missed)))
