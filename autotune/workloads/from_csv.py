"""Reads the rows of a CSV workload, as people save or type it."""

import csv
import re
from collections.abc import Iterable, Iterator

from autotune.errors import AutotuneError
from autotune.workloads import columns
from autotune.workloads.columns import Omissions
from autotune.workloads.values import clean

_DELIMITERS = ",;\t| "
_HEADER_LINES = 100
_LONGEST_HEADER = 2**16
_TOTAL = re.compile(r"(grand |sub)?totals?|sum")
_THREE_DIGITS = re.compile(r"[1-9][0-9]{0,2}([.,])[0-9]{3}")
_SPLIT_NUMBER = re.compile(r"(^|,)[1-9][0-9]{0,2},[0-9]{3}(,|$)")
# Three sizes, of which some may be symbols, or another operation's command-line form.
_SHAPE = re.compile(r"[(\[]?([\w?-]{1,20} ?[x\u00d7*,] ?){2}[\w?-]{1,20}[)\]]?|\w+:\w+=.*")
_SETTING = re.compile(r"\b(b?f(p|loat)?(16|32)|[2-8][ -]?bits?|int[48]|q[2-8]|(mx|nv)fp[48])\b")
# A spreadsheet's error, such as #REF!, is no comment.
_COMMENT = re.compile(r"#(?![a-z/0]+[!?]$|n/a$)|//")


def rows(text: str, omitted: Omissions) -> columns.Rows:
    """Yield the rows under the header. A later header, as in joined files, takes over."""
    lines = text.split("\n")
    start, delimiter = _find_header(lines[:_HEADER_LINES])
    for number, line in enumerate(lines[:start], 1):
        _note_remark(f"line {number}", line.split(delimiter), omitted)
    header: dict[str, int] = {}
    headings: list[str] = []
    for number, cells in _table(lines[start:], delimiter, start):
        place = f"line {number}"
        row = {name: cells[at] if at < len(cells) else "" for name, at in header.items()}
        if cells == headings:
            continue
        if not _has_size(row) and columns.is_complete(names := columns.names_of(cells)):
            header, headings = _header(number, names), cells
        elif _is_remark(cells, row, labelled=0 not in header.values()):
            if columns.is_complete(_sizes(row)):
                omitted.row(place, "left out, as a total or a comment")
            elif _is_text_in_place_of_a_size(row):
                omitted.row(place, "left out, as text in place of a size")
            _note_remark(place, cells, omitted)
        else:
            _check_width(place, cells, headings, delimiter)
            for at, heading in enumerate(headings[: len(cells)]):
                # A first column with no heading is a table's own numbering.
                if at not in header.values() and clean(cells[at]) and (at or clean(heading)):
                    columns.omit(heading.strip() or f"column {at + 1}", omitted)
            yield place, _with_decimal_points(row) if delimiter == "," else row


def _note_remark(place: str, cells: list[str], omitted: Omissions) -> None:
    """Warn of a title such as `all in fp16`, which sets nothing though its writer may think so."""
    if _SETTING.search(clean(" ".join(cells))):
        omitted.row(place, "a dtype or format in a title or a note is not read; give it a column")


def _check_width(place: str, cells: list[str], headings: list[str], delimiter: str) -> None:
    """Refuse extra cells. A blank one passes, unless an unquoted 14,336 may have made it."""
    if len(cells) <= len(headings):
        return
    may_be_blank = columns.name_of(headings[-1]) not in columns.SIZES
    shifted = delimiter == "," and may_be_blank and _SPLIT_NUMBER.search(",".join(cells))
    if shifted or any(map(clean, cells[len(headings) :])):
        raise AutotuneError(
            f"{place}: it has {len(cells)} cells under {len(headings)} headings; "
            "quote any cell that holds the delimiter"
        )


def _find_header(lines: list[str]) -> tuple[int, str]:
    """Find the first line that names the sizes, and its delimiter; spaces are a last resort."""
    for delimiters in (_DELIMITERS[:-1], _DELIMITERS[-1]):
        for index, line in enumerate(lines):
            found = {}
            for delimiter in delimiters:
                reader = csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter)
                names = columns.names_of(next(reader, []))
                if columns.is_complete(names):
                    found[delimiter] = len(names)
            if found:
                return index, max(found, key=found.__getitem__)
    raise AutotuneError(
        f"no header is in its first {_HEADER_LINES} lines; "
        "it needs the columns m, n and k, or shape, or op and that operation's sizes"
    )


def _table(lines: Iterable[str], delimiter: str, above: int) -> Iterator[tuple[int, list[str]]]:
    """Yield each record with its line. An open quote is refused, since it would eat rows."""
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


def _header(number: int, names: list[str | None]) -> dict[str, int]:
    header = {}
    for index, name in enumerate(names):
        if name in header:
            raise AutotuneError(f"line {number}: two columns are named {name}")
        if name:
            header[name] = index
    return header


def _sizes(row: dict[str, str]) -> list[str]:
    """List the columns whose cells start with a digit, or have the form of a shape."""
    return [
        name
        for name, cell in row.items()
        if clean(cell)[:1].isdigit() or (name == "shape" and _SHAPE.fullmatch(clean(cell)))
    ]


def _has_size(row: dict[str, str]) -> bool:
    return any(name in columns.SIZES for name in _sizes(row))


def _is_text_in_place_of_a_size(row: dict[str, str]) -> bool:
    texts = (clean(row.get(name, "")).strip("-:= ") for name in columns.SIZES)
    return any(text and not (_TOTAL.fullmatch(text) or _COMMENT.match(text)) for text in texts)


def _is_remark(cells: list[str], row: dict[str, str], *, labelled: bool) -> bool:
    """Tell whether a line is blank, a rule, a comment, a total or a note."""
    filled = [text for cell in cells if (text := clean(cell).strip("-:= "))]
    if not filled or _TOTAL.fullmatch(filled[0]):
        return True
    # Under a column of labels, `#1 qkv` is a label.
    if _COMMENT.match(filled[0]) and not (labelled and filled[0][1:2].isdigit()):
        return bool(clean(cells[0])) or not _has_size(row)
    return not _has_size(row) if len(filled) == 1 else not any(map(clean, row.values()))


def _with_decimal_points(row: dict[str, str]) -> dict[str, object]:
    """Read 32,000 and 32.000 as English does, since commas part the cells."""
    settled: dict[str, object] = dict(row)
    for name, cell in row.items():
        if match := _THREE_DIGITS.fullmatch(cell.strip()):
            settled[name] = float(cell) if match[1] == "." else int(cell.replace(",", ""))
    return settled
