"""An operation and a family from outside the package: a softmax over each row."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import mlx.core as mx
import numpy as np

from autotune import backends
from autotune.errors import AutotuneError
from autotune.families import registry as families
from autotune.families.family import Family
from autotune.ops import accuracy, registry
from autotune.ops.arrays import Array, Signature, flatten
from autotune.ops.fields import Size
from autotune.ops.operation import Function, Operation
from autotune.ops.problem import Problem

_softmax = mx.softmax


@dataclass(frozen=True, slots=True)
class Softmax(Problem):
    operation: ClassVar[str] = "softmax"
    size_field: ClassVar[str] = "rows"
    dtype: ClassVar[str] = "float32"
    kind: ClassVar[str] = "softmax"

    rows: Size
    width: Size

    flops = property(lambda self: 4 * self.rows * self.width)
    moved_bytes = property(lambda self: 8 * self.rows * self.width)
    weight_bytes = property(lambda self: self.moved_bytes)


class Operands(NamedTuple):
    x: mx.array

    @property
    def arrays(self):
        return flatten(self)


def bind(a, /, axis=None, *, precise=False):
    return (a,), ((axis,), a.shape, a.dtype)


def read(a, axis):
    if a.ndim != 2 or axis != -1 or a.dtype != mx.float32:
        raise AutotuneError("only the rows of a float32 matrix are tuned")
    return Softmax(*a.shape), [a]


def verify(problem, operands, found):
    accuracy.check_shapes(found, [operands.x.shape], mx.float32)
    powers = np.exp(accuracy.to_float64(operands.x))
    wanted = powers / powers.sum(-1, keepdims=True)
    return accuracy.check_values(accuracy.to_float64(found[0]), wanted, accuracy.LIMITS["float32"])


OPERATION = Operation(
    Softmax,
    Signature(lambda problem: Operands(Array(("rows", problem.width), problem.dtype))),
    stock_call=lambda problem: lambda x: [_softmax(x, axis=-1)],
    verify=verify,
    examples=(Softmax(3, 7),),
    functions=(Function("mlx.core.softmax", bind, read),),
)


def why_unsupported(problem, backend):
    return None


def plan(problem, params, backend):
    """With `base=2` it is wrong, and the search must find that out."""

    def run(operands):
        shifted = operands.x - operands.x.max(-1, keepdims=True)
        powers = mx.exp(shifted) if params["base"] == 3 else 2**shifted
        return [powers / powers.sum(-1, keepdims=True)]

    return run


FAMILY = Family(
    "by_hand", frozenset(), {"base": (2, 3)}, why_unsupported, plan, operation="softmax"
)


def register():
    registry.register(OPERATION)
    families.register(backends.current().name, FAMILY)


def unregister():
    del registry.every()[OPERATION.name]
    del families.for_backend(backends.current().name)[FAMILY.name]


register()
