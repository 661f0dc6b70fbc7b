"""An LLVM module: kernels, each distinct one once, and the entries that call them."""

from string import Template

from loopwise.codegen.llvm import ENTRY_PARAMETERS, FunctionWriter
from loopwise.kernel.loops import Function
from loopwise.kernel.target import Target

# For each architecture: what must be declared, and code that makes a $call with denormals read
# and written as zero, and then restores the caller's mode.
_FLUSHING = {
    "x86": (
        "declare void @llvm.x86.sse.stmxcsr(ptr)\ndeclare void @llvm.x86.sse.ldmxcsr(ptr)",
        Template("""%saved = alloca i32
        %wanted = alloca i32
        call void @llvm.x86.sse.stmxcsr(ptr %saved)
        %mode = load i32, ptr %saved
        %flushing = or i32 %mode, 32832  ; FTZ and DAZ
        store i32 %flushing, ptr %wanted
        call void @llvm.x86.sse.ldmxcsr(ptr %wanted)
        $call
        call void @llvm.x86.sse.ldmxcsr(ptr %saved)"""),
    ),
    "arm": (
        "declare i64 @llvm.aarch64.get.fpcr()\ndeclare void @llvm.aarch64.set.fpcr(i64)",
        Template("""%mode = call i64 @llvm.aarch64.get.fpcr()
        %flushing = or i64 %mode, 16777216  ; FZ
        call void @llvm.aarch64.set.fpcr(i64 %flushing)
        $call
        call void @llvm.aarch64.set.fpcr(i64 %mode)"""),
    ),
}


class Module:
    def __init__(self, target: Target, flushes_denormals: bool = False) -> None:
        self.target, self.flushes_denormals = target, flushes_denormals
        self.declarations: dict[str, None] = {}
        self.names: dict[str, str] = {}  # By the text of a function, so that twins share code.
        self.definitions: list[str] = []
        self.entries: dict[str, str] = {}  # The text of each, by its name.

    def add_kernel(self, function: Function) -> str:
        """Returns the name to call it by. One that takes a share is an entry for other threads."""
        is_entry = function.share is not None
        text = FunctionWriter(function, self.target, self.declarations, is_entry).text()
        if text not in self.names:
            name = self.names[text] = f"kernel{len(self.names)}"
            if is_entry:
                self.definitions.append(f"define internal i32 @{name}{self._entry(name, text)}")
            else:
                self.definitions.append(f"define internal void @{name}{text}")
        return self.names[text]

    def add_entry(self, name: str, function: Function) -> None:
        text = FunctionWriter(function, self.target, self.declarations, is_entry=True).text()
        self.entries[name] = self._entry(name, text)

    def _entry(self, name: str, text: str) -> str:
        if self.flushes_denormals:
            declaration, wrapper = _FLUSHING[
                "x86" if self.target.triple.startswith("x86") else "arm"
            ]
            self.declarations[declaration] = None
            self.definitions.append(f"define internal i32 @{name}.body{text}")
            body = wrapper.substitute(call=f"%status = call i32 @{name}.body({ENTRY_PARAMETERS})")
            text = f"({ENTRY_PARAMETERS}) #0 {{\n{body}\nret i32 %status\n}}"
        return text

    def text(self, is_private: bool = False) -> str:
        """A private module calls its entries `<name>.private`, and shows them to no linker."""
        head = "define internal i32 @{}.private" if is_private else "define i32 @{}"
        entries = [head.format(name) + text for name, text in self.entries.items()]
        bits = self.target.vector_bytes * 8
        widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        parts = [f'target triple = "{self.target.triple}"', *self.declarations, *self.definitions]
        return "\n".join([*parts, *entries, f"attributes #0 = {{ nounwind noinline {widths} }}"])
