"""Shapes, dtypes and lists of M, as people type them."""

import re
import reprlib

from autotune.errors import AutotuneError
from autotune.ops.formats import ITEM_BYTES
from autotune.ops.matmul.problem import Matmul
from autotune.ops.problem import check_size
from autotune.workloads.values import clean, whole_number

DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16", "bfloat"), "bfloat16"),
    **dict.fromkeys(("float16", "fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("float32", "fp32", "f32", "float", "single", "tf32"), "float32"),
}
_LIBRARY = re.compile(r"^(mlx\.core|mlx|mx|torch|numpy|np|jnp)\.")


def parse_shape(text: str) -> tuple[int, int, int]:
    """M, N and K from `4x4096x4096`, `4X4096X4096` or `4,4096,4096`."""
    bare = clean(text).strip("()[]")
    parts = re.split(r"[x\u00d7*]", bare)
    if len(parts) == 1:
        parts = bare.split(",")
    if len(parts) != 3:
        raise AutotuneError(f"a shape is MxNxK, such as 4x4096x4096, not {reprlib.repr(text)}")
    try:
        m, n, k = (_size(name, part) for name, part in zip("MNK", parts, strict=True))
    except AutotuneError as error:
        raise AutotuneError(f"in the shape {reprlib.repr(text)}, {error}") from None
    return m, n, k


def parse_dtype(text: object) -> str:
    """MLX's name for a dtype, from any usual spelling or from the dtype itself."""
    name = re.sub(r"[ _-]", "", _LIBRARY.sub("", clean(text)))
    if name not in DTYPES:
        listed = ", ".join(ITEM_BYTES)
        raise AutotuneError(f"unknown dtype {reprlib.repr(text)}; choose from {listed}")
    return DTYPES[name]


def parse_ms(text: str) -> list[int]:
    """The values in a list such as `1-8,512`, ascending.

    A range gives one M for each winner that it needs: every M up to 16, and above that the
    greatest M that it has in each `m_range`.
    """
    found = set()
    for part in clean(text).split(","):
        ends = [_size("M", end) for end in re.split(r"(?<=[0-9 ])[-\u2013]", part, maxsplit=1)]
        m, last = ends[0], ends[-1]
        if m > last:
            raise AutotuneError(f"the range of M {m}-{last} runs backwards")
        while m <= last:
            top = Matmul(m, 1, 1).size_range[1]
            found.add(min(top, last))
            m = top + 1
    return sorted(found)


def _size(name: str, value: object) -> int:
    size = whole_number(name, value)
    check_size(name, size)
    return size
