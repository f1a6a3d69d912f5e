"""Expert products, as the rest of the package sees them."""

from autotune.ops.experts import calls, expression, operands, stock_kernels, verification
from autotune.ops.experts.problem import CLAMPED, ExpertProduct
from autotune.ops.formats import Quantization
from autotune.ops.operation import Function, Operation

_Q4, _MXFP4 = Quantization(4, 64), Quantization.of(None, None, "mxfp4")
_EXAMPLES = (
    ExpertProduct(8, 77, 576, 12, quantization=_Q4),
    ExpertProduct(100, 77, 320, 3, quantization=_Q4, sorted=True),
    ExpertProduct(4, 45, 288, 5, quantization=_MXFP4, bias=True, activation=CLAMPED),
    ExpertProduct(2, 45, 320, 6, quantization=_Q4, combine=3, residual=True),
    ExpertProduct(1, 45, 320, 6, quantization=_Q4, combine=4, float32_scores=True),
    ExpertProduct(50, 192, 128, 3, quantization=_Q4, sorted=True, layout="nn"),
    ExpertProduct(14, 45, 264, 3, "float16"),
    ExpertProduct(70, 45, 264, 3, "float16", sorted=True, activation="swiglu"),
)

OPERATION = Operation(
    "experts",
    frozenset({"gather_qmm", "gather_mm"}),
    ExpertProduct.from_record,
    operands.unflatten,
    calls.matches,
    expression.stock_call,
    operands.random_operands,
    verification.verify,
    _EXAMPLES,
    hard_cases=verification.hard_cases,
    from_text=ExpertProduct.from_text,
    assemble=expression.assemble,
    stock_kernel=stock_kernels.stock_kernel,
    stock_warmup=stock_kernels.stock_warmup,
    functions=(
        Function("mlx.core", "gather_qmm", calls.read_gather_qmm),
        Function("mlx.core", "gather_mm", calls.read_gather_mm),
    ),
)
