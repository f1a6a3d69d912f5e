"""Routers, as the rest of the package sees them."""

from autotune.ops.formats import Quantization
from autotune.ops.operation import Operation
from autotune.ops.router import expression, operands, verification
from autotune.ops.router.problem import Router

_Q8 = Quantization(8, 64)
_EXAMPLES = (
    Router(3, 128, 8, scoring="normalized", gating="softmax"),
    Router(3, 75, 8, scoring="normalized", gating="softmax", k=576, quantization=_Q8, norm=1e-6),
    Router(1, 32, 4, "float16", "softmax", k=352, bias=True, norm=0.25),
    Router(2, 72, 6, "bfloat16", "normalized", True, "sigmoid", 8, 5, guard=1e-20, factor=2.5),
    Router(1, 300, 4, "float16", "softmax", largest_first=True),
    Router(1, 5, 5, "float32"),
)

OPERATION = Operation(
    "router",
    frozenset({"router"}),
    Router.from_record,
    operands.unflatten,
    operands.matches,
    expression.stock_call,
    operands.random_operands,
    verification.verify,
    _EXAMPLES,
    hard_cases=verification.hard_cases,
    assemble=expression.assemble,
)
