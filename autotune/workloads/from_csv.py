"""Workloads in CSV, as people save or type it."""

import csv
import re
from collections.abc import Iterable, Iterator

from autotune.errors import AutotuneError
from autotune.workloads import columns
from autotune.workloads.values import clean

_DELIMITERS = ",;\t| "
_HEADER_LINES = 100
_LONGEST_HEADER = 2**16
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?")

Header = list[str | None]


def rows(text: str) -> columns.Rows:
    """The rows under the header. A later header, as in joined files, takes over."""
    lines = text.split("\n")
    start, delimiter = _find_header(lines[:_HEADER_LINES])
    header: Header = []
    for number, cells in _table(lines[start:], delimiter, start):
        names = [] if _has_size(header, cells) else _names(cells)
        if columns.is_complete(names):
            header = names
            if twice := [name for name in filter(None, names) if names.count(name) > 1]:
                raise AutotuneError(f"line {number}: two columns are named {twice[0]}")
        elif not _is_remark(header, cells):
            yield f"line {number}", _row(number, header, cells)


def _find_header(lines: list[str]) -> tuple[int, str]:
    """The first line that names the sizes, and its delimiter; spaces are a last resort."""
    for delimiters in (_DELIMITERS[:-1], _DELIMITERS[-1]):
        for index, line in enumerate(lines):
            found = {}
            for delimiter in delimiters:
                reader = csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter)
                names = _names(next(reader, []))
                if columns.is_complete(names):
                    found[delimiter] = len(names)
            if found:
                return index, max(found, key=found.__getitem__)
    raise AutotuneError(
        f"no header with the columns m, n and k is in its first {_HEADER_LINES} lines"
    )


def _table(lines: Iterable[str], delimiter: str, above: int) -> Iterator[tuple[int, list[str]]]:
    """Each record and the line where it starts. An open quote is refused: it would eat rows."""
    padding = re.compile(rf'(?<=") +(?={re.escape(delimiter)}|$)' if delimiter != " " else "^ +")
    tidy = (padding.sub("", line.rstrip(" ")) + "\n" for line in lines)
    reader = csv.reader(tidy, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = above + 1
    try:
        for cells in reader:
            yield number, cells
            number = above + reader.line_num + 1
    except csv.Error as error:
        raise AutotuneError(f"line {number}: a quoted cell is not well formed ({error})") from None


def _names(cells: list[str]) -> Header:
    return [columns.name_of(cell) for cell in cells]


def _has_size(header: Header, cells: list[str]) -> bool:
    named = zip(header, cells, strict=False)
    return any(name in columns.SIZES and clean(cell)[:1].isdigit() for name, cell in named)


def _is_remark(header: Header, cells: list[str]) -> bool:
    """Whether a row is blank, a rule, a comment, a total or a note, and so names no product."""
    filled = [text for cell in cells if (text := clean(cell).strip("-:= "))]
    if not filled or _TOTAL.fullmatch(filled[0]):
        return True
    # A spreadsheet's error, such as #REF!, is no comment, and nor is a row labelled #1.
    if header[0] is not None and re.match(r"#(?![a-z/0]+[!?]$|n/a$)|//", clean(cells[0])):
        return True
    if len(filled) == 1:
        return not _has_size(header, cells)
    return not any(name and clean(cell) for name, cell in zip(header, cells, strict=False))


def _row(number: int, header: Header, cells: list[str]) -> dict[str, str]:
    if any(map(clean, cells[len(header) :])):
        raise AutotuneError(
            f"line {number}: it has {len(cells)} cells under {len(header)} headings; "
            "quote any cell that holds the delimiter"
        )
    padded = cells + [""] * (len(header) - len(cells))
    return {name: cell for name, cell in zip(header, padded, strict=False) if name}
