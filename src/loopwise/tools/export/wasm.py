"""Makes a WebAssembly module that imports nothing, from the one object that LLVM wrote.

LLVM has already given each datum an address, from 0 up. All that is left for a linker to do is to
define the memory, the stack and the table that the object imports, and to drop its own notes.
"""

import io
import re
from collections.abc import Iterator

from loopwise.targets.target import ALIGNMENT

_IMPORT, _TABLE, _MEMORY, _GLOBAL, _EXPORT, _DATA = 2, 4, 5, 6, 7, 11
_ORDER = (1, 3, _TABLE, _MEMORY, _GLOBAL, _EXPORT, 9, 12, 10, _DATA)  # Of the sections.
_HEADER_BYTES, _PAGE_BYTES = 8, 1 << 16
_EXPORTED_MEMORY, _EXPORTED_GLOBAL = 2, 3
_IMPORTS = {b"__indirect_function_table": 3, b"__linear_memory": 2, b"__stack_pointer": 2}


def with_exports(text: str, prefix: str) -> str:
    """LLVM text in which each public function is exported, under its name without the prefix."""
    head = rf"^(define +\w+ @{prefix}_(\w+)\(.*\) #1)"
    return re.sub(head, r'\1 "wasm-export-name"="\2"', text, flags=re.MULTILINE)


def heap_name(tag: int) -> str:
    """Of the exported number from which the memory is free. It tells models apart."""
    return f"heap.{tag:x}"


def linked(code: bytes, stack_bytes: int, tag: int) -> bytes:
    sections = dict(_sections(code))
    _require_no_library(sections[_IMPORT])
    top = _end_of_data(sections[_DATA]) + stack_bytes
    top += -top % ALIGNMENT
    start = b"\x41" + _number(top) + b"\x0b"  # i32.const, end
    sections[_TABLE] = _list([b"\x70\x00\x01"])  # Of functions, with one empty place.
    sections[_MEMORY] = _list([b"\x00" + _number(top // _PAGE_BYTES + 1)])
    # The stack pointer, which may change, and the start of the heap.
    sections[_GLOBAL] = _list([b"\x7f\x01" + start, b"\x7f\x00" + start])
    functions = io.BytesIO(sections[_EXPORT])
    sections[_EXPORT] = b"".join([
        _number(_read_number(functions) + 2),
        functions.read(),
        _sized(b"memory") + bytes([_EXPORTED_MEMORY, 0]),
        _sized(heap_name(tag).encode()) + bytes([_EXPORTED_GLOBAL, 1]),
    ])  # fmt: skip
    kept = (bytes([kind]) + _sized(sections[kind]) for kind in _ORDER if kind in sections)
    return b"".join([code[:_HEADER_BYTES], *kept])


def _sections(code: bytes) -> Iterator[tuple[int, bytes]]:
    source = io.BytesIO(code)
    source.seek(_HEADER_BYTES)
    while kind := source.read(1):
        yield kind[0], _read_sized(source)


def _require_no_library(imports: bytes) -> None:
    source = io.BytesIO(imports)
    for _ in range(_read_number(source)):
        _, name = _read_sized(source), _read_sized(source)
        if name not in _IMPORTS:
            raise RuntimeError(f"LLVM calls {name.decode()}, which the module lacks.")
        for _ in range(1 + _IMPORTS[name]):  # Its kind, and the numbers that give its type.
            _read_number(source)


def _end_of_data(data: bytes) -> int:
    source, end = io.BytesIO(data), 0
    for _ in range(_read_number(source)):
        source.read(2)  # It lies in memory 0, at a constant.
        address, _, size = _read_number(source), source.read(1), _read_number(source)
        source.seek(size, io.SEEK_CUR)
        end = max(end, address + size)
    return end


def _read_number(source: io.BytesIO) -> int:
    number = shift = 0
    while True:
        (byte,) = source.read(1)
        number, shift = number | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            return number


def _read_sized(source: io.BytesIO) -> bytes:
    return source.read(_read_number(source))


def _number(number: int) -> bytes:
    """In five bytes of LEB128, which read the same whether a sign is expected or not."""
    return bytes([*(number >> shift & 0x7F | 0x80 for shift in range(0, 28, 7)), number >> 28])


def _sized(content: bytes) -> bytes:
    return _number(len(content)) + content


def _list(items: list[bytes]) -> bytes:
    return _number(len(items)) + b"".join(items)
