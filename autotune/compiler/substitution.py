"""Answers a step's calls with winners, as its Python runs for the second time."""

from collections.abc import Sequence

import mlx.core as mx

from autotune import stock
from autotune.compiler import choice
from autotune.compiler.choice import Chosen
from autotune.compiler.graph import Node, Site
from autotune.compiler.intercept import VIEW, Invocation
from autotune.compiler.rule import Fusion
from autotune.ops.operation import Call

_PLAIN = (bool, int, float, str)


class Diverged(Exception):
    """The step did not make the calls that it made the first time."""


class Substitution:
    """One run of a step."""

    def __init__(self, sites: Sequence[Site], chosen: Chosen) -> None:
        self._sites = iter(sites)
        self._chosen = chosen
        self._replaced = {node for fusion, _ in self._chosen.values() for node in fusion.replaces}
        # Each is a handle of our own, which the model's `+=` cannot point elsewhere.
        self._values: dict[Node, mx.array] = {}

    def answer(self, call: Invocation) -> mx.array:
        site, arrays = next(self._sites, None), call.arrays
        if site is None or (site.function, site.operands.keys()) != (call.function, arrays.keys()):
            raise Diverged
        # A longer buffer may bring a window with it.
        if any(
            type(v) in _PLAIN and v != call.arguments[name] for name, v in site.settings.items()
        ):
            raise Diverged
        for name, node in site.operands.items():
            if node.site is None and node in self._chosen:
                # No intercepted call made it, so that its winner's output goes in here.
                if node not in self._values:
                    self._launch(*self._chosen[node])
                call = call.given({name: self._value(node)})
            if node not in self._values:
                self._values[node] = arrays[name].__copy__()
        if site.result is None:
            return call.stock()
        if site.result not in self._chosen:
            self._values[site.result] = self._alone(site, call)
        elif site.result not in self._values:
            self._launch(*self._chosen[site.result])
        return self._values[site.result].__copy__()

    def finish(self) -> None:
        if next(self._sites, None):
            raise Diverged

    def _launch(self, fusion: Fusion, plan: Call) -> None:
        arrays = [self._value(a) if isinstance(a, Node) else a for a in fusion.arrays]
        self._values.update(zip(fusion.outputs, plan(*arrays), strict=True))

    def _value(self, node: Node) -> mx.array:
        array = self._values.get(node)
        if array is None or (tuple(array.shape), array.dtype) != (node.shape, node.dtype):
            raise Diverged
        return array

    def _alone(self, site: Site, call: Invocation) -> mx.array:
        """A call that ends no fusion."""
        if site.function == "rms_norm" and "weight" in site.fixed:
            return stock.rms_norm(call.arguments["x"], site.fixed["weight"], call.arguments["eps"])
        if site.function == VIEW and site.result:
            sources = [
                node for node in choice.in_the_same_order(site.result) if node in self._values
            ]
            if sources:
                return self._values[sources[-1]].reshape(call.stock().shape)
        return call.stock() if site.result in self._replaced else choice.alone(call)
