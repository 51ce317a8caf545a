"""A shared library with no code, whose symbols are addresses in this process. The layout is the System V ABI's."""

import struct
import sys
from pathlib import Path

PT_LOAD, PT_DYNAMIC, PT_GNU_STACK = 1, 2, 0x6474E551
DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT = 4, 5, 6, 10, 11
GLOBAL_FUNCTION, SHN_ABS, READ_WRITE, ET_DYN = 0x12, 0xFFF1, 6, 3
HEADER, SEGMENT, SYMBOL, TAG = map(struct.Struct, ("<16sH2sIQQQIHHHHHH", "<IIQQQQQQ", "<IBBHQQ", "<qQ"))


def shared_library(addresses):
    names, symbols = b"\0", bytes(SYMBOL.size)
    for name, address in addresses.items():
        symbols += SYMBOL.pack(len(names), GLOBAL_FUNCTION, 0, SHN_ABS, address, 0)
        names += name.encode() + b"\0"
    count = len(addresses) + 1
    hashes = struct.pack(f"<{count + 3}I", 1, count, count - 1, 0, *range(count - 1))  # one bucket, one chain

    tags_at, tags_size = HEADER.size + 3 * SEGMENT.size, 6 * TAG.size
    symbols_at = tags_at + tags_size
    hashes_at = symbols_at + len(symbols)
    names_at = hashes_at + len(hashes)
    size = names_at + len(names)
    tags = {DT_HASH: hashes_at, DT_STRTAB: names_at, DT_SYMTAB: symbols_at, DT_STRSZ: len(names)}
    with Path(sys.executable).open("rb") as python:
        identity, _, machine, *_ = HEADER.unpack(python.read(HEADER.size))
    return b"".join(
        [
            HEADER.pack(identity, ET_DYN, machine, 1, 0, HEADER.size, 0, 0, HEADER.size, SEGMENT.size, 3, 0, 0, 0),
            SEGMENT.pack(PT_LOAD, READ_WRITE, 0, 0, 0, size, size, 1 << 16),
            SEGMENT.pack(PT_DYNAMIC, READ_WRITE, *[tags_at] * 3, tags_size, tags_size, 8),
            SEGMENT.pack(PT_GNU_STACK, READ_WRITE, 0, 0, 0, 0, 0, 16),
            *(TAG.pack(*tag) for tag in (*tags.items(), (DT_SYMENT, SYMBOL.size), (0, 0))),
            symbols,
            hashes,
            names,
        ]
    )
