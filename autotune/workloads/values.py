"""Parses numbers, flags, dtypes and shapes, as people and spreadsheets write them."""

import numbers
import re
import reprlib
import unicodedata
from decimal import Decimal

from autotune.errors import AutotuneError
from autotune.ops.fields import check_size
from autotune.ops.formats import ITEM_BYTES
from autotune.ops.matmul.problem import Matmul

DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16", "bfloat", "bf16r"), "bfloat16"),
    **dict.fromkeys(("float16", "fp16", "f16", "half", "f16r"), "float16"),
    **dict.fromkeys(("float32", "fp32", "f32", "float", "single", "tf32", "f32r"), "float32"),
}
_LIBRARY = re.compile(r"^(mlx\.core|mlx|mx|torch|numpy|np|jnp)\.")
_PLAIN = re.compile(r"[+-]?[0-9]{1,30}(\.[0-9]{0,30})?(e\+?[0-9]{1,2})?")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([,. '\u2019_])[0-9]{3}(\1[0-9]{3}){0,5}((?!\1)[.,]0+)?")
_DECIMAL_COMMA = re.compile(r"[0-9]+,[0-9]+(e\+?[0-9]+)?")
# 512.000 is 512 with three decimals in one country, and 512000 in the next.
_AMBIGUOUS = re.compile(r"[1-9][0-9]{0,2}[.,]000")
_FLAGS = {
    **dict.fromkeys(("true", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "n", "0", "0.0"), False),
}


def clean(value: object) -> str:
    """Put text in lower case, without padding, invisible marks or a spreadsheet's guards."""
    text = str(value)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text)
        text = "".join(c for c in text if unicodedata.category(c) != "Cf")
    return text.strip().removeprefix("=").strip("\"'\u201c\u201d\u2018\u2019 ").lower()


def whole_number(name: str, value: object, *, rounded: bool = False) -> int:
    """Read `4096`, `4096.0`, `4096,0`, `4,096`, `4.096`, `4 096` or `4.096E+03` as 4096.

    A size has no fraction, so a mark before three digits groups thousands, unless they are 000.
    A spreadsheet shows 128256 as 1.28E+05, which passes only where `rounded` figures will do.
    """
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    text = clean(value)
    # A real number, as JSON has them, never groups its digits.
    if isinstance(value, str):
        if _AMBIGUOUS.fullmatch(text):
            few, many = text[:-4], text[:-4] + "000"
            raise AutotuneError(f"{name} {text!r} could be {few} or {many}; write digits only")
        if grouped := _GROUPED.fullmatch(text):
            return int(text.removesuffix(grouped[3] or "").replace(grouped[1], ""))
        if _DECIMAL_COMMA.fullmatch(text):
            text = text.replace(",", ".")
    if _PLAIN.fullmatch(text) and (number := Decimal(text)) == int(number):
        if int(number.as_tuple().exponent) > 0 and not rounded:
            raise AutotuneError(f"{name} {text!r} may have been rounded; write all its digits")
        return int(number)
    raise AutotuneError(f"{name} must be a whole number, not {reprlib.repr(value)}")


def fraction(name: str, value: object) -> float:
    try:
        return float(clean(value).replace(",", "."))
    except ValueError:
        raise AutotuneError(f"{name} must be a number, not {reprlib.repr(value)}") from None


def flag(name: str, value: object) -> bool:
    try:
        return _FLAGS[clean(value)]
    except KeyError:
        raise AutotuneError(f"{name} must be true or false, not {reprlib.repr(value)}") from None


def parse_shape(text: str) -> tuple[int, int, int]:
    """Read M, N and K from `4x4096x4096`, `4X4096X4096` or `4,4096,4096`."""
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
    """Return MLX's name for a dtype, from any usual spelling or from the dtype itself."""
    name = re.sub(r"[ _-]", "", _LIBRARY.sub("", clean(text)))
    if name not in DTYPES:
        listed = ", ".join(ITEM_BYTES)
        raise AutotuneError(f"unknown dtype {reprlib.repr(text)}; choose from {listed}")
    return DTYPES[name]


def parse_ms(text: str) -> list[int]:
    """Read a list of M such as `1-8,512`, in ascending order.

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
