"""An LLVM module: kernels, each distinct one once, and the entries that call them.

A large module can be given out in pieces as it grows. Where it is cut depends only on its text.
"""

import re
from collections.abc import Callable, Sequence

from loopwise.codegen.half_floats import half_conversions
from loopwise.codegen.llvm import ENTRY_PARAMETERS, FunctionWriter
from loopwise.dump import dump, is_dumping
from loopwise.kernel import format_ir
from loopwise.kernel.loops import Function
from loopwise.targets.target import Target

# Characters in a piece. Each costs LLVM as much as 5,000 more would, and pages of its own.
_LEAST_PIECE = 48_000
_PIECE_GROWTH = 16  # A piece is longer by this fraction of all before it.
_KERNEL = re.compile(r"@kernel\d+")


class Module:
    def __init__(
        self,
        target: Target,
        flushes_denormals: bool = False,
        take_piece: Callable[[str], None] | None = None,
    ) -> None:
        self.target, self.flushes_denormals = target, flushes_denormals
        self.declarations: dict[str, None] = {}
        self.names: dict[str, str] = {}  # By the text of a function, so that twins share code.
        self.definitions: list[str] = []  # Each from its result's type on.
        self.entries: dict[str, str] = {}  # The text of each, by its name.
        self._listings: list[str] = []  # The loop IR, for LOOPWISE_DUMP.
        self._take_piece = take_piece
        self._given: dict[str, str] = {}  # The declarations of the kernels in pieces, by symbol.
        self._given_length = 0

    def add_kernel(self, function: Function) -> str:
        """Add `function` and return its name. If it takes a share, other threads can enter it."""
        is_entry = function.share is not None or function.computes
        text = FunctionWriter(function, self.target, self.declarations, is_entry).text()
        if text not in self.names:
            name = self.names[text] = f"kernel{len(self.names)}"
            self._list(name, function)
            result = "i32" if is_entry else "void"
            self.definitions.append(f"{result} @{name}{text}")
            self._give_piece()
        return self.names[text]

    def _give_piece(self) -> None:
        waiting = self.definitions[len(self._given) :] if self._take_piece else []
        length = sum(map(len, waiting))
        if self._take_piece and length >= _LEAST_PIECE + self._given_length // _PIECE_GROWTH:
            self._take_piece(self._piece([f"define {each}" for each in waiting]))
            self._given_length += length
            for each in waiting:
                head = each[: each.index(" {")]
                self._given[_KERNEL.findall(head)[0]] = f"declare {head}"

    def add_entry(self, name: str, function: Function) -> None:
        self._list(name, function)
        text = FunctionWriter(function, self.target, self.declarations, is_entry=True).text()
        is_flushing = self.flushes_denormals and function.computes
        self.entries[name] = self._flushing(name, text) if is_flushing else text

    def _list(self, name: str, function: Function) -> None:
        if is_dumping():
            self._listings.append(f"=== {name}\n{format_ir(function)}")

    def _flushing(self, name: str, text: str) -> str:
        """An entry that runs `text` with denormals flushed, and then restores the caller's mode."""
        mode = self.target.architecture.float_mode
        self.declarations[mode.functions] = None
        self.definitions.append(f"i32 @{name}.body{text}")
        return f"""({ENTRY_PARAMETERS}) #0 {{
            %mode = call i64 @mode.get()
            %flushing = or i64 %mode, {mode.flushing_bits}
            call void @mode.set(i64 %flushing)
            %status = call i32 @{name}.body({ENTRY_PARAMETERS})
            call void @mode.set(i64 %mode)
            ret i32 %status
        }}"""

    def text(self, is_private: bool = False) -> str:
        """A private module calls its entries `<name>.private`, and shows them to no linker."""
        text = self._with_context(self._functions(0, is_private))
        if is_dumping():
            dump("generate.loops", "\n\n".join(self._listings))
            dump("generate.ll", text)
        return text

    def last_piece(self) -> str:
        """The entries, and the kernels that no piece has held."""
        if is_dumping():
            self.text()
        return self._piece(self._functions(len(self._given)))

    def _functions(self, first: int, is_private: bool = False) -> list[str]:
        head = "define internal i32 @{}.private" if is_private else "define i32 @{}"
        entries = [head.format(name) + text for name, text in self.entries.items()]
        return [*(f"define internal {each}" for each in self.definitions[first:]), *entries]

    def _piece(self, functions: Sequence[str]) -> str:
        named = dict.fromkeys(symbol for each in functions for symbol in _KERNEL.findall(each))
        earlier = [self._given[symbol] for symbol in named if symbol in self._given]
        return self._with_context([*earlier, *functions])

    def _with_context(self, functions: Sequence[str]) -> str:
        bits = self.target.vector_bytes * 8
        widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        parts = [f'target triple = "{self.target.triple}"', *self.declarations, *functions]
        if any("half" in text for text in functions):
            parts.append(half_conversions(self.target))
        return "\n".join([*parts, f"attributes #0 = {{ nounwind noinline {widths} }}"])
