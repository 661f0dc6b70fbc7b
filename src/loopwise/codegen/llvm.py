"""Turns one function of loop IR into LLVM's text form."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from loopwise.codegen.clock import read_clock
from loopwise.codegen.dot_products import WORD_PRIMITIVES, word_primitive
from loopwise.codegen.instructions import (
    Instructions,
    Register,
    literal,
    literals,
    suffix,
    type_name,
)
from loopwise.codegen.library import DIFFER
from loopwise.codegen.memory import Lanes, stored_type
from loopwise.codegen.nibbles import nibble
from loopwise.codegen.vector_math import formula_for, fused
from loopwise.graph import Dim, DType, Symbol, dims
from loopwise.graph.dims import Binary, Expr
from loopwise.graph.types import FLOAT32, INT32, INT64
from loopwise.kernel import loops
from loopwise.kernel.loops import Function, Local, Memory, Ramp, Shuffle, Statement
from loopwise.kernel.scalar import Apply, Const, Index, Scalar, walk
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
        self.address_type = INT32 if target.architecture.pointer_bytes == 4 else INT64

    def text(self) -> str:
        function, parameters = self.function, []
        for index, item in enumerate((*function.buffers, *function.sizes)):
            kind, name = "ptr" if isinstance(item, Buffer) else "i64", f"%p{index}"
            if self.is_entry:
                word = self.code.line(f"getelementptr i64, ptr %words, i64 {index}")
                name = self.code.line(f"load {kind}, ptr {word}")
            parameters.append(f"{kind} {name}")
            self.cache[item if isinstance(item, Buffer) else (item, INT64)] = name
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

    def define(self, symbol: Symbol, register: str, dtype: DType = INT64) -> None:
        self.remember((symbol, dtype), register)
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
                case loops.Prefetch(buffer, address) if self.target.architecture.has_prefetch:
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
        code.declarations[DIFFER] = None
        size = self.index(statement.size)
        differs = code.line(f"call i1 @differ(ptr {first}, ptr {second}, i64 {size})")
        code.lines.append(f"store i1 {differs}, ptr {self.slot(statement.differs)}")

    def loop(self, counter: Symbol, body: Sequence[Statement]) -> None:
        dtype = self.type_for(extent(counter))
        code, limit, kind = self.code, self.index(extent(counter), dtype), type_name(dtype)
        before, head, latch, after = (code.name("block") for _ in range(4))
        step, following = code.name(), code.name()
        with self.scope() as lines:
            self.define(counter, step, dtype)
            self.block(body)
        enters, repeats = code.line(f"icmp sgt {kind} {limit}, 0"), code.name()
        code.lines += [
            f"br i1 {enters}, label %{before}, label %{after}",
            f"{before}:\nbr label %{head}",
            f"{head}:\n{step} = phi {kind} [0, %{before}], [{following}, %{latch}]",
            *lines,
            f"br label %{latch}",
            f"{latch}:\n{following} = add nuw nsw {kind} {step}, 1",
            f"{repeats} = icmp ne {kind} {following}, {limit}",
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

    def type_for(self, *numbers: Dim) -> DType:
        """That of an address, if it is sure to hold them."""
        is_wide = self.address_type is INT64 or any(
            abs(end) >= 2**31 for number in numbers for end in dims.bounds(number)
        )
        return INT64 if is_wide else INT32

    def index(self, dim: Dim, dtype: DType = INT64) -> str:
        """In a narrower type than `dim` needs, these are its low bits."""
        if not isinstance(dim, Expr):
            return str(dim if dtype is INT64 else (dim + 2**31) % 2**32 - 2**31)
        if (key := (dim, dtype)) not in self.cache:
            depth = self.depth(dim)
            with self.at_depth(depth):
                self.remember(key, self._compute_index(dim, dtype), depth)
        return str(self.cache[key])

    def _compute_index(self, dim: Expr, dtype: DType) -> str:
        code, kind = self.code, type_name(dtype)

        def line(op: str, left: Dim, right: Dim) -> str:
            return code.line(f"{op} {kind} {self.index(left, dtype)}, {self.index(right, dtype)}")

        if isinstance(dim, Symbol):  # It was defined in the other type.
            own = INT32 if dtype is INT64 else INT64
            return code.cast(Register(self.cache[dim, own], own), dtype).text
        if isinstance(dim, Binary):
            return code.cast(self._binary(dim, self.type_for(dim.left, dim.right)), dtype).text
        if dim.constant:
            return line("add", dim - dim.constant, dim.constant)
        last = self._innermost_term(dim)
        if last != dim:
            return line("add", dim - last, last)
        ((monomial, factor),) = dim.terms.items()
        *others, atom = sorted(monomial, key=self.depth)
        return line("mul", atom, dims.product(others) * factor)

    def _binary(self, dim: Binary, dtype: DType) -> Register:
        code = self.code
        left, right = (Register(self.index(side, dtype), dtype) for side in (dim.left, dim.right))
        if dim.kind != "//":
            return code.intrinsic(f"s{dim.kind}", left, right)
        if isinstance(dim.right, Expr):
            right = code.intrinsic("smax", right, literal(1, dtype))
        if dims.bounds(dim.left)[0] >= 0:
            return code.binary("udiv", left, right)
        # For a negative numerator, floor(n / d) == ~(~n / d).
        sign = code.binary("ashr", left, literal(8 * dtype.itemsize - 1, dtype))
        return code.binary("xor", code.binary("udiv", code.binary("xor", left, sign), right), sign)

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
            flag = ""
            if self.target.architecture.has_unsigned_offsets:
                # Hidden from LLVM's rewriting of loops, which forgets that a sum cannot wrap.
                base = self.cache.get(base) or self.remember(
                    base, self.code.line(f"freeze ptr {base}")
                )
                flag = "nuw " * (fixed > 0 and dims.bounds(address - fixed)[0] >= 0)
            return self.code.line(f"getelementptr {flag}{element}, ptr {base}, i64 {fixed}")
        key = (buffer, address, element)
        if key not in self.cache:
            depth, last = self.depth(address), self._innermost_term(address)
            with self.at_depth(depth):
                base = self.pointer(buffer, address - last, element)
                distance = Register(self.index(last, self.address_type), self.address_type)
                step = f"getelementptr {element}, ptr {base}, {distance}"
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
            self.address_type,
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
        if node.dtype == FLOAT32 and (whole := fused(node)):
            return self.value(whole)
        args = [self.value(arg) for arg in node.args]
        formula = formula_for(node.op, node.dtype, self.target) if node.dtype.kind == "f" else None
        if formula and formula.usual:
            result = self.value(formula.usual(*node.args))
            return self._corrected(node, result, formula.domain) if formula.domain else result
        lanes = max([arg.lanes for arg in args])
        args = [self.widen(arg, lanes) for arg in args]
        if formula:
            return self._general(node.op, args)
        if node.op in WORD_PRIMITIVES:
            return word_primitive(self.code, self.target, node.op, args)
        if node.op == "nibble":
            return nibble(self.code, self.target, *args)
        return self.code.primitive(node.op, node.dtype, args)

    def _general(self, op: str, args: Sequence[Register]) -> Register:
        name, texts = _general_function(op, args[0].dtype, args[0].lanes, len(args), self.target)
        self.code.declarations.update(dict.fromkeys(texts))
        return self.code.call_own(name, args)

    def _corrected(self, node: Apply, result: Register, domain: Callable[..., Scalar]) -> Register:
        """`result`, with the lanes that lie outside `domain` from the general formula."""
        code, holds = self.code, self.vector(domain(*node.args), result.lanes)
        args = [self.vector(arg, result.lanes) for arg in node.args]
        bits = code.line(f"bitcast {holds} to i{result.lanes}")
        is_done = code.line(f"icmp eq i{result.lanes} {bits}, -1")
        test, rare, after = (code.name("block") for _ in range(3))
        code.lines += [f"br label %{test}", f"{test}:"]
        code.lines += [f"br i1 {is_done}, label %{after}, label %{rare}, {_LIKELY}", f"{rare}:"]
        mixed = code.select(holds, result, self._general(node.op, args))
        code.lines += [f"br label %{after}", f"{after}:"]
        choice = f"phi {result.type} [{result.text}, %{test}], [{mixed.text}, %{rare}]"
        return code.emit(choice, result.dtype, result.lanes)


@cache
def _general_function(
    op: str, dtype: DType, lanes: int, count: int, target: Target
) -> tuple[str, list[str]]:
    """The name of a function for the general formula of `op`, and all that defines it."""
    formula, needs = formula_for(op, dtype, target), dict[str, None]()
    assert formula is not None and formula.general is not None
    writer = FunctionWriter(Function([], [], []), target, needs, is_entry=False)
    given = {Scalar(dtype): Register(f"%x{index}", dtype, lanes) for index in range(count)}
    writer.cache.update(given.items())
    # From the leaves up, since the formula is too deep for recursion.
    *_, result = map(writer.value, walk([formula.general(*given)]))
    name = f"{op}.{suffix(dtype, lanes)}"
    head = f"define internal {result.type} @{name}({', '.join(map(str, given.values()))}) #0 {{"
    return name, [*needs, "\n".join([head, *writer.code.lines, f"ret {result}", "}"])]
