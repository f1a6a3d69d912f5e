"""The end of a fused block as one compiled call: o_proj, the norm, the SwiGLU and down_proj.

The launches are the same four. A decode step waits on the host, and one call costs it less.
"""

from collections.abc import Hashable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import mlx.core as mx

from autotune.runtime import dispatch, guard, identity
from autotune.runtime.dispatch import Route, Tally

_NORM_NAMES = ("mx", "fast", "rms_norm", "eps")


class Launch(NamedTuple):
    """A tuned launch that a block has made, and how many arrays its layers gave it."""

    route: Route
    arrays: int


def is_plain_norm(call: Any) -> bool:
    """Whether this is the `__call__` of MLX's RMSNorm, which `_join` stands for."""
    code = getattr(call, "__code__", None)
    return (
        code is not None and code.co_names == _NORM_NAMES and {*code.co_consts} <= {None, "weight"}
    )


def keep(
    key: Hashable,
    launches: Sequence[Launch],
    eps: float,
    weights: Sequence[mx.array],
    era: identity.Era,
) -> None:
    """Give `key` a route that takes attention's output, the block's input, and `weights`.

    Those are the norm's weight, and then the arrays of each launch in turn.
    """
    shared = (eps, *((id(launch.route), launch.arrays) for launch in launches))
    route = dispatch.routes.get(shared) or dispatch.routes.setdefault(shared, _join(launches, eps))
    identity.keep(key, route, weights, era)


def _join(launches: Sequence[Launch], eps: float) -> Route:
    out, expand, down = (launch.route.run for launch in launches)
    assert out and expand and down

    @guard.joined
    def ending(
        attended: mx.array, x: mx.array, scale: mx.array, *weights: mx.array
    ) -> Sequence[mx.array]:
        rest = iter(weights)
        first, second, third = (list(islice(rest, launch.arrays)) for launch in launches)
        h = out(attended, *first, x)
        gated = h and expand(mx.fast.rms_norm(h[0], scale, eps), *second)
        return gated and down(gated[0], *third, h[0])

    def run(*arrays: mx.array) -> Sequence[mx.array]:
        if outputs := ending(*arrays):
            for launch in launches:
                launch.route.tally.tuned += 1
        return outputs

    return Route(Tally(), run)
