"""Finds the source lines of addresses in a compiled kernel."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from tests.metalsim.translate import FILE_NAME


def source_lines(library: Path, addresses: Sequence[int]) -> list[int]:
    """The line of each address that lies in the kernel's own text, in order."""
    if not addresses:
        return []
    from elftools.elf.elffile import ELFFile  # Slow to import, and needed only after a fault.

    found = {}
    with library.open("rb") as file:
        dwarf = ELFFile(file).get_dwarf_info()
        program = dwarf.line_program_for_CU(next(dwarf.iter_CUs()))
        rows = [entry.state for entry in program.get_entries() if entry.state]
        names = [entry.name.decode() for entry in program["file_entry"]]
    for row, following in pairwise(rows):
        if not row.end_sequence and names[row.file - 1] == FILE_NAME:
            found |= {a: row.line for a in addresses if row.address <= a < following.address}
    return list(dict.fromkeys(found[address] for address in addresses if address in found))
