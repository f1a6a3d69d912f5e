"""Single values as people and spreadsheets write them."""

import numbers
import re
import reprlib
import unicodedata
from decimal import Decimal

from autotune.errors import AutotuneError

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
    """Lower-case text without padding, invisible marks or a spreadsheet's ="..." and ' guards."""
    text = str(value)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text)
        text = "".join(c for c in text if unicodedata.category(c) != "Cf")
    return text.strip().removeprefix("=").strip("\"'\u201c\u201d\u2018\u2019 ").lower()


def whole_number(name: str, value: object, *, rounded: bool = False) -> int:
    """`4096`, `4096.0`, `4096,0`, `4,096`, `4.096`, `4 096` and `4.096E+03` are all 4096.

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
