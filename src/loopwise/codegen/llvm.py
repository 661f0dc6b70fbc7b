"""Turns one function of loop IR into LLVM's text form."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from loopwise.codegen.clock import read_clock
from loopwise.codegen.dot_products import WORD_PRIMITIVES, word_primitive
from loopwise.codegen.instructions import Instructions, Register, literal, literals, type_name
from loopwise.codegen.memory import Lanes, stored_type
from loopwise.codegen.nibbles import nibble
from loopwise.codegen.vector_math import DOMAINS, FORMULAS, fused
from loopwise.graph import Dim, Symbol, dims
from loopwise.graph.dims import Binary, Expr
from loopwise.graph.types import FLOAT32, INT64
from loopwise.kernel import loops
from loopwise.kernel.loops import Function, Local, Memory, Ramp, Shuffle, Statement
from loopwise.kernel.scalar import Apply, Const, Index, Scalar, apply
from loopwise.kernel.tensors import Buffer, Role, extent
from loopwise.runtime.pool import PARALLEL
from loopwise.targets.target import Target

# The last two are given only to a function that takes a share.
ENTRY_PARAMETERS = "ptr %words, i64 %part, i64 %parts"
_LIKELY = '!prof !{!"branch_weights", i32 999, i32 1}'


@dataclass(slots=True)
class _Scope:
    """A block being written. Index arithmetic goes into the outermost one that can hold it."""

    lines: list[str] = field(default_factory=list)
    known: list[object] = field(default_factory=list)  # What to forget when it closes.


class FunctionWriter:
    """An entry takes its pointers and sizes in one array of 64-bit words, and gives a status."""

    def __init__(
        self, function: Function, target: Target, declarations: dict[str, None], is_entry: bool
    ) -> None:
        self.function, self.target, self.is_entry = function, target, is_entry
        self.arrays: list[str] = []
        self.code = Instructions(declarations)
        self.scopes = [_Scope(self.code.lines)]
        self.cache: dict[object, Any] = {}
        self.depths: dict[Symbol, int] = {}
        self.slots: dict[Local, str] = {}

    def text(self) -> str:
        function, parameters = self.function, []
        for index, item in enumerate((*function.buffers, *function.sizes)):
            kind, name = "ptr" if isinstance(item, Buffer) else "i64", f"%p{index}"
            if self.is_entry:
                word = self.code.line(f"getelementptr i64, ptr %words, i64 {index}")
                name = self.code.line(f"load {kind}, ptr {word}")
            parameters.append(f"{kind} {name}")
            self.cache[item] = name
        self.depths = dict.fromkeys(function.sizes, 0)
        for symbol, name in zip(function.share or (), ("%part", "%parts"), strict=False):
            self.define(symbol, name)
        self.block(function.body)
        slots = (f"{slot} = alloca {type_name(v.dtype, v.lanes)}" for v, slot in self.slots.items())
        head = ENTRY_PARAMETERS if self.is_entry else ", ".join(parameters)
        end = "ret i32 0" if self.is_entry else "ret void"
        return "\n".join([f"({head}) #0 {{", *slots, *self.arrays, *self.code.lines, end, "}"])

    @contextmanager
    def scope(self) -> Iterator[list[str]]:
        scope = _Scope()
        self.scopes.append(scope)
        self.code.lines = scope.lines
        yield scope.lines
        for key in self.scopes.pop().known:
            del self.cache[key]
        self.code.lines = self.scopes[-1].lines

    def remember(self, key: object, value: Any, depth: int = -1) -> Any:
        self.cache[key] = value
        self.scopes[depth].known.append(key)
        return value

    def define(self, symbol: Symbol, register: str) -> None:
        self.remember(symbol, register)
        self.depths[symbol] = len(self.scopes) - 1

    def block(self, statements: Sequence[Statement]) -> None:
        code = self.code
        for statement in statements:
            match statement:
                case loops.Assign(local, value):
                    result = self.vector(value, local.lanes)
                    code.lines.append(f"store {result}, ptr {self.slot(local)}")
                case loops.Let(symbol, value):
                    self.define(symbol, self.value(value).text)
                case loops.Prefetch(buffer, address):
                    pointer = self.pointer(buffer, address, type_name(buffer.dtype))
                    hints = [("ptr", pointer), ("i32", "0"), ("i32", "2"), ("i32", "1")]
                    code.call_void("llvm.prefetch.p0", hints)
                case loops.ReadClock(local):
                    ticks = read_clock(code, self.target)
                    code.lines.append(f"store {ticks}, ptr {self.slot(local)}")
                case loops.Store(target, value):
                    self.lanes(target).store(self.vector(value, target.lanes))
                case loops.For(counter, body):
                    self.loop(counter, body)
                case loops.If(condition, if_true, if_false):
                    self.branch(self.value(condition), if_true, if_false)
                case loops.Call():
                    self.call(statement)
                case loops.Copy(target, source, size):
                    self.copy(target, source, size)
                case loops.Compare():
                    self.compare(statement)
                case loops.Return(status):
                    code.lines += [f"ret i32 {status}", f"{code.name('unreached')}:"]

    def call(self, call: loops.Call) -> None:
        code = self.code
        args = [f"ptr {self.pointer(*pair, 'i8')}" for pair in call.pointers]
        args += [f"i64 {self.index(size)}" for size in call.sizes]
        if call.threads is None and not call.may_fail:
            code.lines.append(f"call void @{call.function}({', '.join(args)})")
            return
        words = code.name()
        self.arrays.append(f"{words} = alloca i64, i32 {len(args)}")
        for index, arg in enumerate(args):
            word = code.line(f"getelementptr i64, ptr {words}, i64 {index}")
            code.lines.append(f"store {arg}, ptr {word}")
        if call.threads is not None:
            job = [("ptr", f"@{call.function}"), ("ptr", words), ("i64", self.index(call.threads))]
            code.call_void(PARALLEL, job)
            return
        status = code.line(f"call i32 @{call.function}(ptr {words}, i64 0, i64 1)")
        is_done = code.line(f"icmp eq i32 {status}, 0")
        failed, done = code.name("block"), code.name("block")
        code.lines += [f"br i1 {is_done}, label %{done}, label %{failed}, {_LIKELY}"]
        code.lines += [f"{failed}:", f"ret i32 {status}", f"{done}:"]

    def copy(
        self, target: tuple[Buffer, Dim], source: tuple[Buffer, Dim] | None, size: Dim
    ) -> None:
        name = "llvm.memcpy.p0.p0.i64" if source else "llvm.memset.p0.i64"
        content = ("ptr", self.pointer(*source, "i8")) if source else ("i8", "0")
        args = [("ptr", self.pointer(*target, "i8")), content, ("i64", self.index(size))]
        self.code.call_void(name, [*args, ("i1", "false")])

    def compare(self, statement: loops.Compare) -> None:
        code = self.code
        first, second = (self.pointer(*at, "i8") for at in (statement.first, statement.second))
        is_same = code.line(f"icmp eq ptr {first}, {second}")
        size = code.line(f"select i1 {is_same}, i64 0, i64 {self.index(statement.size)}")
        args = [("ptr", first), ("ptr", second), ("i64", size)]
        differs = code.line(f"icmp ne i32 {code.line(code.call_text('i32', 'memcmp', args))}, 0")
        code.lines.append(f"store i1 {differs}, ptr {self.slot(statement.differs)}")

    def loop(self, counter: Symbol, body: Sequence[Statement]) -> None:
        code, limit = self.code, self.index(extent(counter))
        before, head, latch, after = (code.name("block") for _ in range(4))
        step, following = code.name(), code.name()
        with self.scope() as lines:
            self.define(counter, step)
            self.block(body)
        enters, repeats = code.line(f"icmp sgt i64 {limit}, 0"), code.name()
        code.lines += [
            f"br i1 {enters}, label %{before}, label %{after}",
            f"{before}:\nbr label %{head}",
            f"{head}:\n{step} = phi i64 [0, %{before}], [{following}, %{latch}]",
            *lines,
            f"br label %{latch}",
            f"{latch}:\n{following} = add nuw nsw i64 {step}, 1",
            f"{repeats} = icmp ne i64 {following}, {limit}",
            f"br i1 {repeats}, label %{head}, label %{after}",
            f"{after}:",
        ]

    def branch(self, condition: Register, *sides: Sequence[Statement]) -> None:
        yes, no, after = (self.code.name("block") for _ in range(3))
        text = [f"br {condition}, label %{yes}, label %{no}"]
        for label, side in zip((yes, no), sides, strict=True):
            with self.scope() as lines:
                self.block(side)
            text += [f"{label}:", *lines, f"br label %{after}"]
        self.code.lines += [*text, f"{after}:"]

    def slot(self, local: Local) -> str:
        return self.slots.get(local) or self.slots.setdefault(local, f"%local{len(self.slots)}")

    def depth(self, dim: Dim) -> int:
        return max(map(self.depths.__getitem__, dims.symbols(dim)), default=0)

    @contextmanager
    def at_depth(self, depth: int) -> Iterator[None]:
        lines, self.code.lines = self.code.lines, self.scopes[depth].lines
        yield
        self.code.lines = lines

    def index(self, dim: Dim) -> str:
        if not isinstance(dim, Expr):
            return str(dim)
        if dim not in self.cache:
            depth = self.depth(dim)
            with self.at_depth(depth):
                self.remember(dim, self._compute_index(dim), depth)
        return str(self.cache[dim])

    def _compute_index(self, dim: Expr) -> str:
        code = self.code
        if isinstance(dim, Binary):
            left, right = (Register(self.index(side), INT64) for side in (dim.left, dim.right))
            if dim.kind != "//":
                return code.intrinsic(f"s{dim.kind}", left, right).text
            if isinstance(dim.right, Expr):
                right = code.intrinsic("smax", right, literal(1, INT64))
            if dims.bounds(dim.left)[0] >= 0:
                return code.binary("udiv", left, right).text
            # For a negative numerator, floor(n / d) == ~(~n / d).
            sign = code.binary("ashr", left, literal(63, INT64))
            quotient = code.binary("udiv", code.binary("xor", left, sign), right)
            return code.binary("xor", quotient, sign).text
        if dim.constant:
            return code.line(f"add i64 {self.index(dim - dim.constant)}, {dim.constant}")
        last = self._innermost_term(dim)
        if last != dim:
            return code.line(f"add i64 {self.index(dim - last)}, {self.index(last)}")
        ((monomial, factor),) = dim.terms.items()
        *others, atom = sorted(monomial, key=self.depth)
        return code.line(f"mul i64 {self.index(atom)}, {self.index(dims.product(others) * factor)}")

    def _innermost_term(self, dim: Expr) -> Dim:
        monomial = max(dim.terms, key=lambda monomial: max(map(self.depth, monomial)))
        return dims.product(monomial) * dim.terms[monomial]

    def pointer(self, buffer: Buffer, address: Dim, element: str) -> str:
        """A pointer, built up from the outermost loop's part, so that each adds only its own."""
        if address == 0:
            return str(self.cache[buffer])
        if isinstance(address, int) or address.constant:
            fixed = address if isinstance(address, int) else address.constant
            base = self.pointer(buffer, address - fixed, element)
            return self.code.line(f"getelementptr {element}, ptr {base}, i64 {fixed}")
        key = (buffer, address, element)
        if key not in self.cache:
            depth, last = self.depth(address), self._innermost_term(address)
            with self.at_depth(depth):
                base = self.pointer(buffer, address - last, element)
                step = f"getelementptr {element}, ptr {base}, i64 {self.index(last)}"
                self.remember(key, self.code.line(step), depth)
        return str(self.cache[key])

    def lanes(self, access: Memory) -> Lanes:
        element = type_name(stored_type(access.dtype))
        offset = self.value(access.args[0]) if access.args else None

        def pointer_at(lane: int, back: int) -> str:
            address = access.address + access.stride * lane - back
            pointer = self.pointer(access.buffer, address, element)
            if offset is None or offset.lanes > 1:
                return pointer
            return self.code.line(f"getelementptr {element}, ptr {pointer}, {offset}")

        stride, count = (
            dim if isinstance(dim, int) else Register(self.index(dim), INT64)
            for dim in (access.stride, access.count)
        )
        offsets = offset if offset and offset.lanes > 1 else None
        has_slack = access.buffer.role not in (Role.INPUT, Role.OUTPUT, Role.CACHE)
        shift = access.address.constant if isinstance(access.address, Expr) else access.address
        return Lanes(
            self.code,
            access.dtype,
            access.lanes,
            pointer_at,
            stride,
            count,
            offsets,
            has_slack,
            shift,
        )

    def vector(self, node: Scalar, lanes: int) -> Register:
        return self.widen(self.value(node), lanes)

    def widen(self, value: Register, lanes: int) -> Register:
        if value.lanes == lanes:
            return value
        key = (value.text, value.dtype, lanes)
        result: Register = self.cache.get(key) or self.remember(key, self.code.splat(value, lanes))
        return result

    def value(self, node: Scalar) -> Register:
        if isinstance(node, Const):
            return literal(node.value, node.dtype)
        if isinstance(node, Local):
            text = f"load {type_name(node.dtype, node.lanes)}, ptr {self.slot(node)}"
            return self.code.emit(text, node.dtype, node.lanes)
        result: Register = self.cache.get(node) or self.remember(node, self._compute(node))
        return result

    def _compute(self, node: Scalar) -> Register:
        if isinstance(node, Memory):
            return self.lanes(node).load()
        if isinstance(node, Index):
            return Register(self.index(node.dim), INT64)
        if isinstance(node, Ramp):
            return literals(range(node.lanes), INT64)
        if isinstance(node, Shuffle):
            first, *rest = (self.vector(arg, node.source_lanes) for arg in node.args)
            return self.code.shuffle(first, rest[0] if rest else None, node.picks)
        assert isinstance(node, Apply)
        if node.dtype == FLOAT32 and (formula := fused(node)):
            return self.value(formula)
        args = [self.value(arg) for arg in node.args]
        if node.op in FORMULAS and node.dtype == FLOAT32:
            result = self.value(FORMULAS[node.op](*node.args))
            return self._corrected(node, result) if node.op in DOMAINS else result
        if node.op == "sigmoid":
            return self.value(1 / (1 + apply("exp", -node.args[0])))
        lanes = max([arg.lanes for arg in args])
        args = [self.widen(arg, lanes) for arg in args]
        if node.op in WORD_PRIMITIVES:
            return word_primitive(self.code, self.target, node.op, args)
        if node.op == "nibble":
            return nibble(self.code, self.target, *args)
        return self.code.primitive(node.op, node.dtype, args)

    def _corrected(self, node: Apply, result: Register) -> Register:
        """`result`, with the lanes that lie outside its formula's domain from the C library."""
        code, holds = self.code, self.vector(DOMAINS[node.op](*node.args), result.lanes)
        args = [self.vector(arg, result.lanes) for arg in node.args]
        bits = code.line(f"bitcast {holds} to i{result.lanes}")
        is_done = code.line(f"icmp eq i{result.lanes} {bits}, -1")
        test, rare, after = (code.name("block") for _ in range(3))
        code.lines += [f"br label %{test}", f"{test}:"]
        code.lines += [f"br i1 {is_done}, label %{after}, label %{rare}, {_LIKELY}", f"{rare}:"]
        mixed = code.select(holds, result, code.primitive(node.op, node.dtype, args))
        code.lines += [f"br label %{after}", f"{after}:"]
        choice = f"phi {result.type} [{result.text}, %{test}], [{mixed.text}, %{rare}]"
        return code.emit(choice, result.dtype, result.lanes)
