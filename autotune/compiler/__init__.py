"""Turns a model's step into one with bare plans, and with launches fused by dataflow.

The step's Python runs once to give its graph, in which the rules find fusions. The fused step is
then rebuilt from that graph. Where it cannot be, the Python runs again, and the call that ends a
fusion is answered with a winner's output. MLX is lazy, so the calls that it replaced are never run.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import mlx.core as mx

from autotune.backends.backend import Shape
from autotune.compiler import choice, graph, rebuilding
from autotune.compiler.choice import Chosen
from autotune.compiler.intercept import intercepting
from autotune.compiler.rule import Fusion, Rule
from autotune.compiler.substitution import Diverged, Substitution
from autotune.dispatch import dispatcher, transforms
from autotune.lm.refusal import first_line
from autotune.patching import hooks

Step = Callable[..., list[mx.array]]

UNFUSED = "a replayed step is not fused"
REBUILT = "rebuilt"


class _Analysis(NamedTuple):
    """`fusions` are those that hold for buffers of any capacity, and `shapes` the inputs'."""

    graph: graph.Graph
    shapes: Sequence[Shape]
    fusions: Sequence[Fusion]


def lowered(step: Step, inputs: Sequence[mx.array], memo: dict[str, Any]) -> Step:
    """A function equal to `step`, for `mx.compile` to trace where no transform will see it.

    Outside a trace it may fuse nothing: the model's own compiled functions then hide their calls.
    `memo` keeps the analysis, which holds while the model and the step's size stay the same.
    A run that was rebuilt leaves its `Section` there too, under `REBUILT`.
    """
    # The inputs themselves must not be held, or MLX could not update a cache in place.
    like = [mx.zeros(array.shape, array.dtype) for array in inputs]

    def fused(*arrays: mx.array) -> list[mx.array]:
        cause = "its calls differ from run to run"
        # Longer buffers may change the step's calls, and then it is analysed once more.
        for analyse in ("analysis" not in memo, True):
            if analyse:
                memo["analysis"] = _analyse(step, like)
            if isinstance(memo["analysis"], str):
                cause = memo["analysis"]
                break
            analysis = memo["analysis"]
            with hooks.suspended():
                chosen = _chosen(analysis, like)
            if _holds(analysis) and (section := rebuilding.whole(analysis.graph, chosen)):
                with suppress(rebuilding.Misshapen):
                    outputs = section.build(*arrays)
                    memo[REBUILT] = section
                    return outputs
            substitution = Substitution(analysis.graph.sites, chosen)
            with suppress(Diverged), hooks.suspended(), intercepting(substitution.answer):
                outputs = step(*arrays)
                substitution.finish()
                return outputs
        dispatcher.tally(f"{UNFUSED}: {cause}").fallback += 1
        with transforms.bare_plans():
            return step(*arrays)

    return fused


def _chosen(analysis: _Analysis, inputs: Sequence[mx.array]) -> Chosen:
    from autotune.compiler import append

    for node, array in zip(analysis.graph.inputs, inputs, strict=True):
        node.shape = tuple(array.shape)
    appending = list(append.fusions(analysis.graph))
    mx.eval([a for fusion in appending for a in fusion.arrays if isinstance(a, mx.array)])
    return choice.choose([*appending, *analysis.fusions])


def _holds(analysis: _Analysis) -> bool:
    """Whether the graph is that of its inputs' present shapes, on which only appending depends."""
    from autotune.compiler import append

    pairs = zip(analysis.graph.inputs, analysis.shapes, strict=True)
    return all(node.shape == shape or append.is_private(node) for node, shape in pairs)


def _rules() -> tuple[Rule, ...]:
    """They load `mlx.nn`, which importing this package must not."""
    from autotune.compiler import experts, post_norm, products, rope, router

    return router.fusions, products.fusions, rope.fusions, experts.fusions, post_norm.fusions


def _analyse(step: Step, inputs: Sequence[mx.array]) -> _Analysis | str:
    """For a step that MLX cannot export, such as one with a custom function, the cause."""
    try:
        with hooks.suspended():
            found = graph.trace(step, inputs)
    except (ValueError, RuntimeError) as error:
        return f"MLX cannot show its dataflow ({first_line(error)})"
    fusions = [fusion for rule in _rules() for fusion in rule(found)]
    # A norm's weight or a frequency that the model derives would be derived again in every replay.
    derived = [site.fixed.get("weight") for site in found.sites if site.function == "rms_norm"]
    derived += [a for f in fusions if f.problem.operation == "rope" for a in f.arrays]
    mx.eval([array for array in derived if isinstance(array, mx.array)])
    return _Analysis(found, [node.shape for node in found.inputs], fusions)
