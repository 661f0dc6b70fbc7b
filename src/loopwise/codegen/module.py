"""An LLVM module: kernels, each distinct one once, and the entries that call them.

A large module can be given out in pieces as it grows. Where it is cut depends only on its text.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence

from loopwise.codegen.half_floats import half_conversions
from loopwise.codegen.llvm import ENTRY_PARAMETERS, FunctionWriter
from loopwise.dump import dump, is_dumping
from loopwise.kernel import format_ir
from loopwise.kernel.loops import Function
from loopwise.runtime.fingerprint import digest
from loopwise.targets.target import Target

# Lengths in characters. A piece costs LLVM as much as 3,000 more would, and pages of its own.
_LEAST_PIECE = 48_000
_LEAST_ALONE = 16_000  # Such a kernel is a piece by itself, which other modules may have too.
_KERNEL = re.compile(r"@(kernel\w+)")


class Module:
    def __init__(
        self,
        target: Target,
        flushes_denormals: bool = False,
        take_piece: Callable[[str], None] | None = None,
    ) -> None:
        self.target = target
        self.flushes_denormals = flushes_denormals and target.architecture.float_mode.flushing_bits
        self.declarations: dict[str, None] = {}
        self.names: dict[str, str] = {}  # By the text of a function, so that twins share code.
        self.definitions: dict[str, str] = {}  # By name, each from its result's type on.
        self.entries: dict[str, str] = {}  # The text of each, by its name.
        self._listings: list[str] = []  # The loop IR, for LOOPWISE_DUMP.
        self._take_piece = take_piece
        self._kept: dict[str, str] = {}  # The definitions that no piece has held.

    def add_kernel(self, function: Function) -> str:
        """Add `function` and return its name. If it takes a share, other threads can enter it."""
        is_entry, needs = function.share is not None or function.computes, dict[str, None]()
        text = FunctionWriter(function, self.target, needs, is_entry).text()
        if text not in self.names:
            self.declarations |= needs
            is_alone = self._take_piece and len(text) >= _LEAST_ALONE and not _KERNEL.search(text)
            suffix = f"_{digest(text.encode())[:32]}" if is_alone else len(self.names)
            name = self.names[text] = f"kernel{suffix}"
            self._list(name, function)
            self._define(name, "i32" if is_entry else "void", text)
            if is_alone:
                self._give([name], needs)
            elif self._take_piece and sum(map(len, self._kept.values())) >= _LEAST_PIECE:
                self._give(list(self._kept), self.declarations)
        return self.names[text]

    def _define(self, name: str, result: str, text: str) -> None:
        self.definitions[name] = self._kept[name] = f"{result} @{name}{text}"

    def _give(self, names: Sequence[str], declarations: Iterable[str]) -> None:
        assert self._take_piece
        functions = [f"define {self._kept.pop(name)}" for name in names]
        self._take_piece(self._complete(declarations, functions, names))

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
        self._define(f"{name}.body", "i32", text)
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
        text = self._with_entries(self.definitions, is_private)
        if is_dumping():
            dump("generate.loops", "\n\n".join(self._listings))
            dump("generate.ll", text)
        return text

    def last_piece(self) -> str:
        """The entries, and the kernels that no piece has held."""
        if is_dumping():
            self.text()
        return self._with_entries(self._kept)

    def _with_entries(self, definitions: dict[str, str], is_private: bool = False) -> str:
        head = "define internal i32 @{}.private" if is_private else "define i32 @{}"
        functions = [f"define internal {each}" for each in definitions.values()]
        functions += [head.format(name) + text for name, text in self.entries.items()]
        return self._complete(self.declarations, functions, definitions)

    def _complete(
        self, declarations: Iterable[str], functions: Sequence[str], defined: Collection[str]
    ) -> str:
        """`functions`, with all else that LLVM needs to compile them."""
        named = dict.fromkeys(name for each in functions for name in _KERNEL.findall(each))
        outside = (self.definitions[name] for name in named if name not in defined)
        parts = [f'target triple = "{self.target.triple}"', *declarations]
        parts += [*(f"declare {each[: each.index(' {')]}" for each in outside), *functions]
        if any("half" in text for text in functions):
            parts.append(half_conversions(self.target))
        bits = self.target.vector_bytes * 8
        attributes = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        parts.append(self.target.architecture.stack_probes.get(self.target.system, ""))
        attributes += f" noinline {self.target.function_attributes}"
        return "\n".join([*parts, f"attributes #0 = {{ {attributes} }}"])
