"""Compares a function's BAR registers with the memory that the kernel assigned to them."""

import re
import struct

from deviceplugin.host.attributes import Attributes
from deviceplugin.host.snapshot import Bars

_COUNT = 6
_ROW = re.compile(r"^0x[0-9a-f]{16} 0x[0-9a-f]{16} 0x([0-9a-f]{16})$", re.MULTILINE)
# The kernel's flags, in the last column of `resource`.
_FIXED, _MEMORY, _MEMORY_64, _UNSET = 0x10, 0x200, 0x100000, 0x20000000
# A register's low bits, which a reset leaves.
_IS_IO, _IS_64_BIT, _TYPE_BITS = 0x1, 0x4, 0xF


def read_bars(function: Attributes, registers: bytes) -> Bars:
    """`registers` are the 24 bytes of config space from 0x10."""
    rows = [int(flags, 16) for flags in _ROW.findall(function.text_if_present("resource"))]
    if len(rows) < _COUNT or len(registers) != 4 * _COUNT:
        return Bars()
    words = [*struct.unpack(f"<{_COUNT}I", registers), 0]
    unassigned, programmed, index = [], [], 0
    while index < _COUNT:
        word, flags = words[index], rows[index]
        is_memory = not word & _IS_IO
        is_wide = bool(flags & _MEMORY_64 or (is_memory and word & _IS_64_BIT))
        # An absent BAR has an empty row too, but its register is 0. Servers often run out of I/O ports, harmlessly.
        if flags & _UNSET or (not flags and word and is_memory):
            unassigned.append(index)
        elif flags & _MEMORY and not flags & _FIXED:
            programmed.append(word & ~_TYPE_BITS or (is_wide and words[index + 1]))
        index += 2 if is_wide else 1
    return Bars(tuple(unassigned), cleared=bool(programmed) and not any(programmed))
