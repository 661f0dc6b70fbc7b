"""Writes LLVM instructions as text. No text from a model ever reaches it."""

import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from loopwise.codegen.library import remainder
from loopwise.graph import DType
from loopwise.graph.types import BOOL, FLOAT32, INT32

_FLOAT_NAMES = {2: "half", 4: "float", 8: "double"}
_INTEGER_OPS = {"add", "sub", "mul", "and", "or", "xor", "shl"}  # LLVM has the same names.
_FLOAT_OPS = {
    "add": "fadd",
    "sub": "fsub",
    "mul": "fmul",
    "scale": "fmul",
    "div": "fdiv",
}
_FLOAT_INTRINSICS = {
    "abs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "round": "roundeven",
    "copysign": "copysign",
    "fma": "fmuladd",
}


class Register(NamedTuple):
    text: str
    dtype: DType
    lanes: int = 1
    is_number: bool = False  # A literal that is not NaN.

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    @property
    def argument(self) -> tuple[str, str]:
        """The register as `call_text` takes it."""
        return self.type, self.text

    def __str__(self) -> str:
        return f"{type_name(self.dtype, self.lanes)} {self.text}"


@cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    if dtype.kind == "f":
        element = _FLOAT_NAMES[dtype.itemsize]
    else:
        element = "i1" if dtype == BOOL else f"i{dtype.itemsize * 8}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


@cache
def suffix(dtype: DType, lanes: int) -> str:
    """How the name of an intrinsic spells a type."""
    element = f"f{dtype.itemsize * 8}" if dtype.kind == "f" else type_name(dtype)
    return element if lanes == 1 else f"v{lanes}{element}"


def literal(value: float, dtype: DType) -> Register:
    if dtype.kind == "f":
        return Register(f"0x{struct.pack('>d', value).hex()}", dtype, 1, value == value)
    return Register(str(int(value)), dtype, 1, True)


def literals(values: Sequence[int], dtype: DType) -> Register:
    return _literals(tuple(values), dtype)


@lru_cache(1024)
def _literals(values: tuple[int, ...], dtype: DType) -> Register:
    elements = ", ".join(str(literal(value, dtype)) for value in values)
    return Register(f"<{elements}>", dtype, len(values))


def _call(result: str, function: str, args: Sequence[tuple[str, str]]) -> tuple[str, str]:
    """The declaration of a function, and a call to it."""
    head = f"{result} @{function}"
    types, given = ", ".join([kind for kind, _ in args]), ", ".join(map(" ".join, args))
    return f"declare {head}({types})", f"call {head}({given})"


@cache
def _intrinsic(name: str, dtype: DType, lanes: int, count: int) -> tuple[str, str]:
    kind = type_name(dtype, lanes)
    return _call(kind, f"llvm.{name}.{suffix(dtype, lanes)}", [(kind, "{}")] * count)


class Instructions:
    def __init__(self, declarations: dict[str, None]) -> None:
        self.declarations = declarations
        self.lines: list[str] = []
        self.count = 0

    def name(self, prefix: str = "%v") -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def line(self, instruction: str) -> str:
        self.count += 1
        name = f"%v{self.count}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def emit(self, instruction: str, dtype: DType, lanes: int) -> Register:
        return Register(self.line(instruction), dtype, lanes)

    def call_text(self, result: str, function: str, args: Sequence[tuple[str, str]]) -> str:
        """A call to an outside function. Each argument is its type and the rest of its text."""
        declaration, call = _call(result, function, args)
        self.declarations[declaration] = None
        return call

    def call_void(self, function: str, args: Sequence[tuple[str, str]]) -> None:
        self.lines.append(self.call_text("void", function, args))

    def call(self, function: str, like: Register, args: Sequence[Register]) -> Register:
        text = self.call_text(like.type, function, [arg.argument for arg in args])
        return self.emit(text, like.dtype, like.lanes)

    def call_own(self, function: str, args: Sequence[Register]) -> Register:
        """A call to a function that the module defines. Its result is like its first argument."""
        _, call = _call(args[0].type, function, [arg.argument for arg in args])
        return self.emit(call, args[0].dtype, args[0].lanes)

    def intrinsic(self, name: str, *args: Register) -> Register:
        """A call whose arguments and result all have one type."""
        _, dtype, lanes, _ = args[0]
        declaration, form = _intrinsic(name, dtype, lanes, len(args))
        self.declarations[declaration] = None
        return self.emit(form.format(*[arg.text for arg in args]), dtype, lanes)

    def splat(self, x: Register, lanes: int) -> Register:
        if x.lanes == lanes:
            return x
        assert x.lanes == 1
        if not x.text.startswith("%"):
            return Register(f"splat ({x})", x.dtype, lanes, x.is_number)
        vector = type_name(x.dtype, lanes)
        first = self.line(f"insertelement {vector} poison, {x}, i32 0")
        spread = f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return self.emit(spread, x.dtype, lanes)

    def like(self, x: Register, value: float) -> Register:
        return self.splat(literal(value, x.dtype), x.lanes)

    def extract(self, x: Register, lane: int) -> Register:
        return x if x.lanes == 1 else self.emit(f"extractelement {x}, i32 {lane}", x.dtype, 1)

    def join(self, elements: Sequence[Register], lanes: int) -> Register:
        """A vector that starts with `elements`, and is zero after them."""
        if lanes == 1:
            return elements[0]
        vector = Register("zeroinitializer", elements[0].dtype, lanes)
        for lane, element in enumerate(elements):
            text = f"insertelement {vector}, {element}, i32 {lane}"
            vector = self.emit(text, vector.dtype, lanes)
        return vector

    def shuffle(self, first: Register, second: Register | None, picks: Sequence[int]) -> Register:
        """The lanes `picks` of two vectors laid end to end. A missing `second` is zero."""
        if len(picks) == 1:
            return self.extract(first, picks[0])
        other = second or f"{first.type} zeroinitializer"
        return self.emit(
            f"shufflevector {first}, {other}, {literals(picks, INT32)}", first.dtype, len(picks)
        )

    def binary(self, instruction: str, left: Register, right: Register) -> Register:
        return self.emit(f"{instruction} {left}, {right.text}", left.dtype, left.lanes)

    def compare(self, op: str, left: Register, right: Register) -> Register:
        if left.dtype.kind == "f":
            test = f"fcmp o{op}"
        else:
            test = "icmp eq" if op == "eq" else f"icmp {'s' if left.dtype.kind == 'i' else 'u'}{op}"
        return self.emit(f"{test} {left}, {right.text}", BOOL, left.lanes)

    def select(self, condition: Register, if_true: Register, if_false: Register) -> Register:
        return self.emit(f"select {condition}, {if_true}, {if_false}", if_true.dtype, if_true.lanes)

    def primitive(self, op: str, dtype: DType, args: Sequence[Register]) -> Register:
        """The result of the primitive `op` on `args`, which have equally many lanes."""
        if op in ("lt", "le", "eq"):
            return self.compare(op, *args)
        if op == "select":
            return self.select(*args)
        if op == "cast":
            return self.cast(args[0], dtype)
        if op == "bitcast":
            return self._convert("bitcast", args[0], dtype)
        return self._float_op(op, args) if dtype.kind == "f" else self._integer_op(op, args)

    def _float_op(self, op: str, args: Sequence[Register]) -> Register:
        x = args[0]
        if op in _FLOAT_OPS:
            return self.binary(_FLOAT_OPS[op], *args)
        if op in _FLOAT_INTRINSICS:
            return self.intrinsic(_FLOAT_INTRINSICS[op], *args)
        if op == "neg":
            return self.emit(f"fneg {x}", x.dtype, x.lanes)
        if op in ("min", "max"):
            # A failed comparison keeps `x`, so only a NaN in the other operand needs care.
            x, other = args[::-1] if x.is_number else args
            less, greater = (x, other) if op == "max" else (other, x)
            result = self.select(self.compare("lt", less, greater), other, x)
            if other.is_number:
                return result
            is_nan = self.emit(f"fcmp uno {other}, {other.text}", BOOL, x.lanes)
            return self.select(is_nan, other, result)
        assert op == "rem"
        function = f"remainder.{type_name(x.dtype)}"
        self.declarations[remainder(type_name(x.dtype))] = None
        by_lane = ([self.extract(arg, lane) for arg in args] for lane in range(x.lanes))
        return self.join([self.call_own(function, each) for each in by_lane], x.lanes)

    def _integer_op(self, op: str, args: Sequence[Register]) -> Register:
        x, sign = args[0], "s" if args[0].dtype.kind == "i" else "u"
        match op:
            case "neg":
                return self.binary("sub", self.like(x, 0), x)
            case "not":
                return self.binary("xor", x, self.like(x, 1 if x.dtype == BOOL else -1))
            case "abs" if sign == "s":
                return self.intrinsic("smax", x, self._integer_op("neg", args))
            case "min" | "max":
                return self.intrinsic(sign + op, *args)
            case "shr":
                return self.binary("ashr" if sign == "s" else "lshr", *args)
            case "fma":
                return self.binary("add", self.binary("mul", x, args[1]), args[2])
            case "div" | "rem":
                return self._divide(op, sign, *args)
            case "abs" | "floor" | "ceil" | "round":
                return x
        assert op in _INTEGER_OPS
        return self.binary(op, *args)

    def _divide(self, op: str, sign: str, left: Register, right: Register) -> Register:
        """A division with no trap: unused lanes may hold 0, and the least over -1 overflows."""
        is_trap = self.compare("eq", right, self.like(right, 0))
        if sign == "u":
            return self.binary(f"u{op}", left, self.select(is_trap, self.like(right, 1), right))
        negates = self.compare("eq", right, self.like(right, -1))
        safe = self.select(self.binary("or", is_trap, negates), self.like(right, 1), right)
        result = self.binary(f"s{op}", left, safe)
        return self.select(negates, self._integer_op("neg", [result]), result)

    def _convert(self, instruction: str, x: Register, dtype: DType) -> Register:
        return self.emit(f"{instruction} {x} to {type_name(dtype, x.lanes)}", dtype, x.lanes)

    def cast(self, x: Register, dtype: DType) -> Register:
        source = x.dtype
        if type_name(source) == type_name(dtype):
            return x._replace(dtype=dtype)
        if dtype == BOOL:
            test = "fcmp une" if source.kind == "f" else "icmp ne"
            return self.emit(f"{test} {x}, zeroinitializer", BOOL, x.lanes)
        if FLOAT32 not in (source, dtype) and "half" in (type_name(source), type_name(dtype)):
            return self.cast(self.cast(x, FLOAT32), dtype)
        grows = source == BOOL or dtype.itemsize > source.itemsize
        if source.kind == "f" and dtype.kind == "f":
            return self._convert("fpext" if grows else "fptrunc", x, dtype)
        if dtype.kind == "f":
            return self._convert("sitofp" if source.kind == "i" else "uitofp", x, dtype)
        if source.kind != "f":
            extension = "sext" if source.kind == "i" else "zext"
            return self._convert(extension if grows else "trunc", x, dtype)
        if dtype.itemsize < 4:
            # Quantization needs this to be quick. Out of range, any value will do.
            whole = self._convert("fptosi", x, INT32)
            return self.cast(self.emit(f"freeze {whole}", INT32, x.lanes), dtype)
        # Saturating, since the plain instruction is undefined out of range.
        name = f"llvm.fpto{'s' if dtype.kind == 'i' else 'u'}i.sat"
        result = Register("", dtype, x.lanes)
        return self.call(f"{name}.{suffix(dtype, x.lanes)}.{suffix(source, x.lanes)}", result, [x])
