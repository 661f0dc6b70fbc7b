"""An LLVM module: kernels, each distinct one once, and the entries that call them."""

from loopwise.codegen.half_floats import half_conversions
from loopwise.codegen.llvm import ENTRY_PARAMETERS, FunctionWriter
from loopwise.dump import dump, is_dumping
from loopwise.kernel import format_ir
from loopwise.kernel.loops import Function
from loopwise.targets.target import Target


class Module:
    def __init__(self, target: Target, flushes_denormals: bool = False) -> None:
        self.target, self.flushes_denormals = target, flushes_denormals
        self.declarations: dict[str, None] = {}
        self.names: dict[str, str] = {}  # By the text of a function, so that twins share code.
        self.definitions: list[str] = []
        self.entries: dict[str, str] = {}  # The text of each, by its name.
        self._listings: list[str] = []  # The loop IR, for LOOPWISE_DUMP.

    def add_kernel(self, function: Function) -> str:
        """Add `function` and return its name. If it takes a share, other threads can enter it."""
        is_entry = function.share is not None or function.computes
        text = FunctionWriter(function, self.target, self.declarations, is_entry).text()
        if text not in self.names:
            name = self.names[text] = f"kernel{len(self.names)}"
            self._list(name, function)
            result = "i32" if is_entry else "void"
            self.definitions.append(f"define internal {result} @{name}{text}")
        return self.names[text]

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
        self.definitions.append(f"define internal i32 @{name}.body{text}")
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
        head = "define internal i32 @{}.private" if is_private else "define i32 @{}"
        entries = [head.format(name) + text for name, text in self.entries.items()]
        bits = self.target.vector_bytes * 8
        widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        parts = [f'target triple = "{self.target.triple}"', *self.declarations, *self.definitions]
        if any("half" in text for text in (*self.definitions, *entries)):
            parts.append(half_conversions(self.target))
        text = "\n".join([*parts, *entries, f"attributes #0 = {{ nounwind noinline {widths} }}"])
        if is_dumping():
            dump("generate.loops", "\n\n".join(self._listings))
            dump("generate.ll", text)
        return text
