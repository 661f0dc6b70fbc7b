"""WebAssembly with 128-bit SIMD, which every current browser runs."""

import re

from loopwise.targets.target import Architecture, DotProduct, Target


def _frame_bytes(assembly: str) -> int:
    """What it takes of the stack in linear memory. The engine keeps the rest."""
    taken = re.search(r"global.get\s+__stack_pointer\s.*?i32.const\s+(\d+)", assembly, re.DOTALL)
    return int(taken[1]) + 64 if taken else 0  # It may align its frame.


_WASM32 = Architecture(
    pointer_bytes=4,
    triples={"web": "wasm32-unknown-unknown"},
    dot_products=[DotProduct("i16*i16", 4, "llvm.wasm.dot")],
    half_arguments={"wasm": "i16"},
    has_prefetch=False,
    has_unsigned_offsets=True,
    frame_bytes=_frame_bytes,
)

WASM = Target.first_of(
    _WASM32,
    name="wasm",
    description="WebAssembly with SIMD",
    cpu="mvp",
    features="+simd128,+bulk-memory,+nontrapping-fptoint,+sign-ext,+mutable-globals",
    relocation="static",
    vector_bytes=16,
    registers=14,  # Those that V8 has to spare on x86-64.
    loads_ahead=True,
    converts_halves=False,
)
