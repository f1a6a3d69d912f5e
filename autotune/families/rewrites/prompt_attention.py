"""Give a prompt's attention to MLX's own function in a form for which that does less work."""

import mlx.core as mx

from autotune import stock
from autotune.backends.backend import Backend
from autotune.families.family import Family, Params, Plan
from autotune.ops.attention.operands import Operands
from autotune.ops.attention.problem import PROMPT, Attention
from autotune.ops.attention.stock import attend, dequantized, whole_mask
from autotune.ops.formats import ITEM_BYTES

# Where MLX stores the scores, cuBLAS has its fast kernels only if a row of them is whole 16-byte
# words. A window of 1,024 gives a block 1,023 keys more than it has rows.
_KEY_MULTIPLE = 8


def _why_no_cache(problem: Attention, backend: Backend) -> str | None:
    return None if problem.prompt and problem.quantization else "it needs a quantized prompt"


def _why_no_window(problem: Attention, backend: Backend) -> str | None:
    return None if problem.prompt and problem.window else "it needs a prompt with a window"


def _why_no_plain_window(problem: Attention, backend: Backend) -> str | None:
    if problem.mask or problem.quantization:
        return "it takes no padding and no quantized cache"
    return _why_no_window(problem, backend)


def _why_not_wide(problem: Attention, backend: Backend) -> str | None:
    if backend.name == "metal":
        return "it is for cuBLAS, and MLX's Metal products take any number of keys"
    return None if problem.wide_prompt else "it needs a long causal prompt with large heads"


def _padded(problem: Attention, params: Params, backend: Backend) -> Plan:
    """Add as many queries as keys. The call stays causal, and no real row sees a new key."""

    def run(call: Operands) -> list[mx.array]:
        if not (more := -call.slots % _KEY_MULTIPLE):
            return [attend(call)]
        widths, arrays = [(0, 0), (0, 0), (0, more), (0, 0)], call.arrays[:3]
        queries, keys, values = (mx.pad(array, widths) for array in arrays)
        return [
            attend(call._replace(queries=queries, keys=(keys,), values=(values,)))[:, :, :-more]
        ]

    return run


def _in_one_call(problem: Attention, params: Params, backend: Backend) -> Plan:
    return lambda call: [attend(dequantized(call))]


def _in_blocks(problem: Attention, params: Params, backend: Backend) -> Plan:
    def run(call: Operands) -> list[mx.array]:
        rows, size = call.queries.shape[2], params["rows"]
        call = dequantized(_latest(call, rows + call.window - 1))
        mask, before, blocks = whole_mask(call), call.slots - rows, []
        assert mask is not None
        for start in range(0, rows, size):
            own = slice(start, start + size)
            seen = _widened(before + start - call.window + 1, before + own.stop, call.slots)
            arrays = call.queries[:, :, own], call.keys[0][:, :, seen], call.values[0][:, :, seen]
            blocks.append(
                stock.attention(
                    *arrays, scale=call.scale, mask=mask[..., own, seen], sinks=call.sinks
                ).swapaxes(1, 2)
            )
        # Rows come before heads, so that a model's reshape is no copy.
        return [mx.concatenate(blocks, axis=1).swapaxes(1, 2)]

    return run


def _widened(first: int, end: int, slots: int) -> slice:
    """Give a range of keys that holds these. If there is room, its length is a whole multiple."""
    first, end = max(first, 0), min(end, slots)
    length = end - first + (first - end) % _KEY_MULTIPLE
    first = max(0, min(first, slots - length))
    return slice(first, first + length)


def _latest(call: Operands, count: int) -> Operands:
    """Drop all but the last `count` keys."""
    first = max(0, call.slots - count)
    keys, values = (tuple(a[:, :, first:] for a in cache) for cache in (call.keys, call.values))
    mask = None if call.mask is None else call.mask[..., first:]
    return call._replace(keys=keys, values=values, mask=mask)


def _why_too_large(problem: Attention, params: Params, backend: Backend) -> str | None:
    if params["rows"] > max(problem.row_range[0], _BLOCKS["rows"][0]):
        return "some prompts of this range would be one block"
    return None


def _dense_bytes(problem: Attention, params: Params) -> int:
    items = problem.batch * problem.kv_heads * (problem.head_size + problem.value_size)
    copied = problem.quantization or problem.wide_prompt
    return items * problem.keys * ITEM_BYTES[problem.dtype] if copied else 0


_BLOCKS = {"rows": (128, 256, 512)}
_REGIONS, _FEATURES = frozenset({"attention"}), frozenset({PROMPT})
DEQUANTIZED = Family(
    "dequantize_cache",
    _REGIONS,
    {},
    _why_no_cache,
    _in_one_call,
    scratch_bytes=_dense_bytes,
    operation="attention",
    features=_FEATURES,
)
WINDOW_SIZE = Family(
    "window_size",
    _REGIONS,
    {},
    _why_no_plain_window,
    _in_one_call,
    operation="attention",
    features=_FEATURES,
    aligned_as_stock=True,
)
QUERY_BLOCKS = Family(
    "query_blocks",
    _REGIONS,
    _BLOCKS,
    _why_no_window,
    _in_blocks,
    _why_too_large,
    scratch_bytes=_dense_bytes,
    operation="attention",
    features=_FEATURES,
    aligned_as_stock=True,
)
PADDED_KEYS = Family(
    "padded_keys",
    _REGIONS,
    {},
    _why_not_wide,
    _padded,
    scratch_bytes=_dense_bytes,
    operation="attention",
    features=_FEATURES,
    aligned_as_stock=True,
)
