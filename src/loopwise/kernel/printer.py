"""Tensors, kernels, programs and loop IR as text. Names are numbered in order of appearance.

in0: float32[4, 8]  # x
out0: float32[4]  # y
kernel i0 < 4:  # ReduceSum, output "y"
  out0[i0] = reduce_add(in0[i0, i1] for i1 < 8)
"""

from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any

from loopwise.errors import printable
from loopwise.graph import dims
from loopwise.graph.dims import Dim, Symbol
from loopwise.kernel.builder import Write
from loopwise.kernel.loops import Assign, For, Function, If, Let, Local, Memory, Store
from loopwise.kernel.printable import Printable, as_text
from loopwise.kernel.program import Branch, Kernel, Loop, Program, Tiling
from loopwise.kernel.scalar import Apply, Const, Index, Reduce, Scalar, walk
from loopwise.kernel.tensors import Assembly, Buffer, Computed, Load, Tensor, loop_symbols

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "=="}
_PREFIXES = {"input": "in", "output": "out", "constant": "w", "state": "state"}
_PREFIXES["cache"] = "cache"
_LONGEST_OPERAND = 60  # In characters. A longer one gets a line of its own.


def format_ir(form: object) -> str:
    """The text of any form of this package, or of a list of them, after the tensors it uses."""
    trial = _Printer()
    trial.write(form)
    printer = _Printer(node for node, count in trial.uses.items() if count > 1)
    printer.write(form)
    return "\n".join(map(printable, [*printer.declarations, *printer.lines]))


as_text.register(Printable, format_ir)


class _Printer:
    """Gives each expression of `shared` a name, where it is first used."""

    def __init__(self, shared: Iterable[Scalar] = ()) -> None:
        self.shared, self.uses = set(shared), Counter[Scalar]()
        self.declarations: list[str] = []
        self.lines: list[str] = []
        self._indent = ""
        self._counts = Counter[str]()
        self._symbols: dict[Symbol, Dim] = {}
        self._names: dict[Tensor | Local, str] = {}
        self._offsets: dict[Buffer, Dim] = {}
        self._texts = ChainMap[Scalar, str]()  # One map for each open block.

    def line(self, text: str, note: str = "") -> None:
        self.lines.append(self._indent + text + (note and f"  # {note}"))

    @contextmanager
    def block(self, head: str, note: str = "") -> Iterator[None]:
        self.line(f"{head}:", note)
        outer = self._indent, self._texts
        self._indent, self._texts = self._indent + "  ", self._texts.new_child()
        yield
        self._indent, self._texts = outer

    def nest(self, head: str, body: object) -> None:
        with self.block(head):
            self.write(body)

    def write(self, form: Any) -> None:
        text = self.text
        match form:
            case list():
                for each in form:
                    self.write(each)
            case Program():
                self._offsets = form.offsets
                sizes = text(form.arena_bytes), form.weight_bytes, form.state_bytes
                head = "program, bytes: arena {}, weights {}, state {}".format(*sizes)
                self.nest(head, form.commands)
            case Function(buffers, sizes, body, share):
                self.nest(f"function({self._list([*buffers, *sizes, *(share or ())])})", body)
            case Kernel():
                self._kernel(form)
            case Computed():
                with self.block(f"compute {self._ranges(loop_symbols(form.axes))}", form.origin):
                    self._store(Load(form, form.axes), form.body)
            case Assembly():
                parts = (f"{text(tensor)} at {text(start)}" for start, tensor in form.parts)
                self.line(f"{text(form)} = assemble({', '.join(parts)})")
            case Write(axes, target, value, origin):
                with self.block(f"write {self._ranges(loop_symbols(axes))}", origin):
                    self._store(target, value)
            case Loop(counter, body, threads=int(threads)):
                self.nest(f"for {self._ranges([counter])} on {threads} threads", body)
            case Loop(counter, body) | For(counter, body):
                self.nest(f"for {self._ranges([counter])}", body)
            case Branch(condition, if_true, if_false) | If(condition, if_true, if_false):
                self.nest(f"if {text(condition)}", if_true)
                if if_false:
                    self.nest("else", if_false)
            case Store(target, value):
                self._store(target, value)
            case Assign(name, value) | Let(name, value):
                self.line(f"{text(name)} = {text(value)}")
            case _ if is_dataclass(form):
                self._statement(form)
            case _:
                self.line(text(form))

    def _statement(self, form: Any) -> None:
        """Any other dataclass reads as a call, and its lists of statements as blocks."""
        given = {each.name: getattr(form, each.name) for each in fields(form)}
        bodies = [k for k, v in given.items() if isinstance(v, list) and any(map(is_dataclass, v))]
        self.line(self._call(form, [key for key in given if key not in bodies]))
        for key in bodies:
            self.nest(key, given[key])

    def _call(self, form: object, keys: Iterable[str], *args: str) -> str:
        given = ((key, getattr(form, key)) for key in keys)
        named = (f"{key}={self.text(value)}" for key, value in given if value is not None)
        return f"{type(form).__name__}({', '.join([*args, *named])})"

    def _kernel(self, kernel: Kernel) -> None:
        head = f"{'ordered ' * kernel.ordered}kernel {self._ranges(kernel.loops)}"
        with self.block(head, ", ".join(kernel.origins)):
            if (tiling := kernel.tiling) != Tiling():
                chosen = (each.name for each in fields(tiling) if getattr(tiling, each.name))
                self.line(self._call(tiling, chosen))
            if kernel.sharing:
                self.line(self._call(kernel.sharing, kernel.sharing._fields))
            for target, value in kernel.stores:
                self._store(target, value)

    def _store(self, target: Scalar, value: Scalar) -> None:
        place = self._formula(target, list(map(self.text, target.args)))
        self.line(f"{place} = {self.text(value)}")

    def _ranges(self, axes: Iterable[Symbol]) -> str:
        return ", ".join(f"{self.text(axis)} < {self.text(axis.limit)}" for axis in axes) or "once"

    def _list(self, items: Iterable[object]) -> str:
        return ", ".join(map(self.text, items))

    def _fresh(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def text(self, item: object) -> str:
        match item:
            case Tensor() | Local():
                return self._names.get(item) or self._declare(item)
            case Scalar():
                return self._expression(item)
            case dims.Expr():
                for each in dims.oldest_first(dims.symbols(item)):
                    if each not in self._symbols:
                        self._symbols[each] = Symbol(self._fresh(each.name.strip("?") or "n"))
                return str(dims.substitute(item, self._symbols))
            case list() | tuple():
                return f"[{self._list(item)}]"
            case dict():
                pairs = (f"{self.text(key)}: {self.text(value)}" for key, value in item.items())
                return "{" + ", ".join(pairs) + "}"
        return repr(item)

    def _declare(self, item: Tensor | Local) -> str:
        if isinstance(item, Local):
            prefix, rest = "r", f" x {item.lanes}"
        else:
            role = item.role.value if isinstance(item, Buffer) else ""
            place = f" at {self.text(self._offsets[item])}" if item in self._offsets else ""
            prefix = _PREFIXES.get(role, "tmp")
            rest = self.text(item.shape) + place + (item.origin and f"  # {item.origin}")
        name = self._names[item] = self._fresh(prefix)
        self.declarations.append(f"{name}: {item.dtype}{rest}")
        return name

    def _expression(self, root: Scalar) -> str:
        for node in walk([root]):
            if node not in self._texts:
                self.uses.update(node.args)
                text = self._formula(node, [self._texts[arg] for arg in node.args])
                is_long = len(text) > _LONGEST_OPERAND and node is not root
                if (node in self.shared or is_long) and not isinstance(node, Const | Local):
                    self.line(f"{(name := self._fresh('v'))} = {text}")
                    text = name
                self._texts[node] = text
        self.uses[root] += 1
        return self._texts[root]

    def _formula(self, node: Scalar, args: list[str]) -> str:
        match node:
            case Const():
                return str(node.dtype.type(node.value))
            case Local():
                return self.text(node)
            case Index():
                return f"index({self.text(node.dim)})"
            case Load():
                data = iter(args)
                index = (next(data) if isinstance(i, Scalar) else self.text(i) for i in node.index)
                return f"{self.text(node.tensor)}[{', '.join(index)}]"
            case Memory():
                place = " + ".join([self.text(node.address), *args])
                place += f", lanes={node.lanes}" * (node.lanes > 1)
                place += f", stride={self.text(node.stride)}" * (node.stride != 1)
                place += f", count={self.text(node.count)}" * (node.count != node.lanes)
                return f"{self.text(node.buffer)}[{place}]"
            case Reduce():
                kind = "running" if node.running else "reduce"
                term = (" * " if node.product == "fma" else f" <{node.product}> ").join(args)
                return f"{kind}_{node.op}({term} for {self._ranges(node.axes)})"
            case Apply(op=op) if op in _INFIX:
                return f"({args[0]} {_INFIX[op]} {args[1]})"
            case Apply(op=op):
                kind = f"_{node.dtype}" if op in ("cast", "bitcast") else ""
                return f"{op}{kind}({', '.join(args)})"
        return self._call(node, type(node).__slots__, *args)
