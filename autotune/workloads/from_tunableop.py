"""Reads the rows of a file from PyTorch's TunableOp, tuned or untuned."""

import re
import reprlib

from autotune.errors import AutotuneError
from autotune.workloads import columns
from autotune.workloads.columns import Omissions

_START = re.compile(r"^[^\w\n]*(Validator\W+PT_VERSION|\w{1,40}TunableOp_)", re.I | re.M)
_CALL = re.compile(
    r"\W*(?P<op>[a-z]+)TunableOp_(?P<dtype>\w+)_[nt]{2}\W+"
    r"(?P<first>[nt])(?P<second>[nt])_(?P<n>\d+)_(?P<m>\d+)_(?P<k>\d+)(_B_(?P<batch>\d+))?"
    r"(_ld_\w*)?\b",
    re.I,
)
_SIGN_OF_CALL = re.compile(r"tunableop_(?!results|untuned)|[nt]{2}_\d+_")
_OPS = ("gemm", "gemmandbias", "gemmstridedbatched")
_DTYPES = ("float", "tf32", "half", "bfloat16")
_LONGEST_CALL = 300


def matches(text: str) -> bool:
    """Tell whether a line starts as TunableOp's do, with no CSV header to say otherwise."""
    found = _START.search(text[:4096])
    return found is not None and not any(
        columns.is_complete(set(map(columns.name_of, re.split(r"[,;\t]", line))))
        for line in text[: found.start()].splitlines()
    )


def rows(text: str, omitted: Omissions) -> columns.Rows:
    """Yield a row for each call, passing over validators and notes."""
    for number, line in enumerate(text.split("\n"), 1):
        head = line[:_LONGEST_CALL].lower()
        if head.lstrip().startswith("#") or not _SIGN_OF_CALL.search(head):
            continue
        call = _CALL.match(head)
        if call is None and not ("scaledgemm" in head or "complex" in head):
            raise AutotuneError(f"line {number}: {reprlib.repr(line)} is not a TunableOp row")
        if call and call["op"] in _OPS and call["dtype"] in _DTYPES:
            yield f"line {number}", _row(call)
        else:
            omitted.row(f"line {number}", "left out, as MLX has no such product or dtype")


def _row(call: re.Match[str]) -> dict[str, object]:
    # BLAS is column-major: it computes the transposed product, so its first operand is our second.
    return {
        **{name: call[name] for name in ("m", "n", "k", "dtype", "batch")},
        "layout": call["second"] + call["first"],
        "bias": call["op"] == "gemmandbias",
    }
