"""Gives the CUDA families their hardware limits, a product's constants, and its launch."""

from collections.abc import Mapping, Sequence

import mlx.core as mx

from autotune.backends import cuda, shared_buffer
from autotune.backends.backend import Backend
from autotune.families import plans
from autotune.families.family import Params, Plan
from autotune.ops.matmul.operands import Operands, output_shapes, row_count
from autotune.ops.matmul.problem import ACTIVATIONS, FEATURES, GLU_GATES, RELU2, Matmul
from autotune.ops.norm import Normed
from autotune.ops.problem import LARGEST_SIZE, cdiv

# Ampere brought bfloat16 and asynchronous copies.
_LEAST_CAPABILITY = 80
# A multiprocessor has this many registers, and a thread at most 255 of them.
_REGISTERS = 65536
# Positions along N and K, with a tile's overhang, are 32-bit in the kernels.
_LONGEST_AXIS = 2**30
# Up to here a step waits on the host, which pays for each output of a launch.
_FEW_TOKENS = 32

# What epilogue.cuh gives every kernel.
EPILOGUES = FEATURES - {"norm"} | {RELU2}


def card_unsupported(backend: Backend) -> str | None:
    old = cuda.capability(backend) < _LEAST_CAPABILITY
    return "it needs compute capability 8.0 or later" if old else None


def why_unsupported(
    problem: Matmul, backend: Backend, layout: str, extended: bool = False
) -> str | None:
    """Say why no kernel written for this layout and precision can run the problem."""
    if reason := card_unsupported(backend):
        return reason
    if problem.extended != extended:
        return f"it covers {'extended' if extended else 'standard'} precision only"
    if problem.layout != layout:
        if problem.quantization and problem.layout == "nn":
            return "with transpose=False the weights are packed along N, and it unpacks along K"
        return f"it covers layout {layout} only"
    if problem.batch > 1:
        return "it covers one weight, not a batch"
    if problem.quantization and problem.quantization.bits == 1:
        return "it does not unpack 1-bit weights"
    if max(problem.m, problem.n, problem.k) > _LONGEST_AXIS:
        return "an axis is longer than 2^30"
    return None


def tensor_core_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.dtype == "float32" and not problem.extended:
        return "tensor cores would round float32 operands"
    return why_unsupported(problem, backend, "nt")


def block_illegal(
    backend: Backend,
    blocks: int,
    threads: int,
    registers: int,
    shared_bytes: int,
    resident: int = 1,
) -> str | None:
    """Say why blocks of this size cannot be launched, or would spill their registers."""
    if threads > backend.limits.threads:
        return f"{threads} threads do not fit in a block"
    if registers > min(255, _REGISTERS // (threads * resident)):
        return f"about {registers} registers a thread would spill"
    if shared_bytes > backend.limits.shared_bytes:
        return f"{shared_bytes} bytes of shared memory do not fit in a block"
    if blocks * threads > LARGEST_SIZE:
        return "MLX counts the grid's threads in 32 bits"
    return None


def run_length(problem: Matmul) -> int:
    """Count the weights that a lane reads at once: RUN in unpack.cuh."""
    if packing := problem.quantization:
        return 16 if packing.bits == 8 or packing.mode == "nvfp4" else 32
    return 16 // problem.item_bytes


def weight_bits(problem: Matmul) -> int:
    return problem.quantization.bits if problem.quantization else 8 * problem.item_bytes


def run_registers(problem: Matmul) -> int:
    """Count the registers for one run of weights, with its scale and bias."""
    return run_length(problem) * weight_bits(problem) // 32 + (2 if problem.quantization else 0)


def tile_count(problem: Matmul, rows: int) -> int:
    """Count the tiles of `rows` weight rows. In a gated product, a tile spans both weights."""
    return cdiv(problem.n, rows) if problem.gated else sum(cdiv(n, rows) for n in problem.widths)


def element_constants(dtype: str) -> dict[str, int]:
    """Return the constants that hardware.cuh and elements.cuh need."""
    types = {"FLOAT32": dtype == "float32", "BFLOAT16": dtype == "bfloat16"}
    return {"BLOCKS": 1, "WIDE_FETCH": 0, **types}


def norm_constants(problem: Normed) -> dict[str, int]:
    return {
        "WITH_NORM": problem.norm is not None,
        "NORM_EPSILON_BITS": cuda.float_bits(problem.norm or 0),
        **plans.offset_constants(problem),
    }


def _has_one_buffer(problem: Matmul) -> bool:
    few = problem.m <= _FEW_TOKENS and problem.m * problem.n <= _LONGEST_AXIS
    return few and bool(problem.group) and not problem.gated


def constants(problem: Matmul, params: Params) -> dict[str, int]:
    """Return a product's constants. M and N are left out, so one binary serves many shapes."""
    packing, epilogue = problem.quantization, problem.epilogue
    mode = packing.mode if packing else ""
    activation = GLU_GATES.get(epilogue.activation or "", epilogue.activation)
    return {
        **element_constants(problem.dtype),
        **norm_constants(problem),
        "CLAMPED": 0,
        "K": problem.k,
        "BITS": packing.bits if packing else 0,
        "GROUP_SIZE": packing.group_size if packing else problem.k,
        "SCALED": packing is not None,
        "AFFINE": mode == "affine",
        "NV": mode == "nvfp4",
        "SECOND_WEIGHT": len(problem.widths) > 1,
        "THIRD_WEIGHT": len(problem.widths) > 2,
        "FOURTH_WEIGHT": len(problem.widths) > 3,
        "SECOND_OUTPUT": len(problem.output_widths) > 1,
        "ONE_BUFFER": _has_one_buffer(problem),
        "GATED": problem.gated,
        "WITH_BIAS": epilogue.bias,
        "WITH_RESIDUAL": epilogue.residual,
        **{name.upper(): activation == name for name in ACTIVATIONS if name not in GLU_GATES},
        **{name.upper(): value for name, value in params.items()},
    }


def build(
    problem: Matmul,
    backend: Backend,
    file: str,
    params: Mapping[str, int],
    threads: int,
    shared_bytes: int = 0,
) -> cuda.Kernel:
    return cuda.build(backend, file, constants(problem, params), threads, shared_bytes)


def outputs(
    problem: Matmul,
    kernel: cuda.Kernel,
    inputs: Sequence[mx.array],
    x: mx.array,
    blocks: tuple[int, int],
) -> list[mx.array]:
    """Launch a kernel that takes OUTPUTS and SIZES, and return the product's outputs."""
    shapes, sizes = output_shapes(problem, x), (row_count(problem, x), *problem.widths)
    if not _has_one_buffer(problem):
        return kernel(inputs, shapes, x.dtype, sizes, blocks)
    dtypes = [x.dtype] * len(shapes)
    [buffer] = kernel(inputs, [shared_buffer.buffer_shape(shapes, dtypes)], x.dtype, sizes, blocks)
    return shared_buffer.cut(buffer, shapes, dtypes)


def single_launch(problem: Matmul, kernel: cuda.Kernel, rows: int, tokens: int) -> Plan:
    """Plan one launch whose blocks each take `rows` weight rows and `tokens` tokens."""
    tiles = tile_count(problem, rows)

    def run(operands: Operands) -> list[mx.array]:
        blocks = tiles * cdiv(row_count(problem, operands.x), tokens), 1
        return outputs(problem, kernel, operands.arrays, operands.x, blocks)

    return run
