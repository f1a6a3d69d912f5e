"""Checks that a stack of weights lies as kernels read it, and so is not copied at each call.

Python cannot see strides, and some checkpoints are loaded as slices of a larger stack.
"""

import io

import mlx.core as mx

NOT_SWAPPED = "the experts' weights are not given as w.swapaxes(-1, -2), and would be copied"
STRIDED = "the experts' weights are a strided view, which would be copied; use mx.contiguous"

# By shape and dtype. A probe waits for the device, so the first stack speaks for all the layers.
_strided: dict[object, bool] = {}


def why_illegal(stack: mx.array, swapped: bool) -> str | None:
    """Say why a kernel must not be given this stack. A `swapped` one is (experts, K, N)."""
    kind = (stack.shape, stack.dtype, swapped)
    if not swapped and kind in _strided:
        return STRIDED if _strided[kind] else None
    graph = io.StringIO()
    mx.export_to_dot(graph, stack)
    _, *pending = graph.getvalue().split('[label ="')
    if swapped and not (pending and pending[-1].startswith('Transpose"')):
        return NOT_SWAPPED
    # Weights that are still to be computed are not evaluated for this.
    due = kind not in _strided and len(pending) == swapped
    if due and (found := _probe(stack.swapaxes(-1, -2) if swapped else stack)) is not None:
        _strided[kind] = found
    return STRIDED if _strided.get(kind) else None


def _probe(stack: mx.array) -> bool | None:
    """Say whether it is strided, or give None for a trace's placeholder.

    A view of its own memory would move all of it to unified memory on CUDA. A unary operation keeps
    two experts' reversed axes in that order only where they lie in one piece.
    """
    try:
        mx.eval(negated := -stack[:2].T)
        return not memoryview(negated).f_contiguous
    except (ValueError, RuntimeError, BufferError):
        return None
