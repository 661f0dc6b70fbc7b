"""Descriptors: the expressions that say which frames of which nodes a node reads."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NoReturn, TypeAlias

from loopwise.errors import UnsupportedError
from loopwise.frontends.kaldi.scanner import LARGEST_DIM, CorruptError

_DEEPEST = 100
_FURTHEST = 1 << 14
_TOKEN = re.compile(r"[(),]|[^\s(),]+")


@dataclass(frozen=True, slots=True)
class Read:
    """`scale * node[t + offset]`."""

    node: str
    offset: int = 0
    scale: float = 1.0
    is_pinned: bool = False  # Under ReplaceIndex or Round, as i-vectors are.


@dataclass(frozen=True, slots=True)
class Filler:
    value: float
    dim: int


@dataclass(frozen=True, slots=True)
class Compound:
    kind: str  # Append, Sum, IfDefined or Failover. The others are folded into the reads.
    operands: tuple[Descriptor, ...]


Descriptor: TypeAlias = Read | Filler | Compound


def moved(term: Descriptor, offset: int = 0, scale: float = 1, pin: bool = False) -> Descriptor:
    if isinstance(term, Compound):
        return Compound(term.kind, tuple(moved(each, offset, scale, pin) for each in term.operands))
    if isinstance(term, Filler):
        return replace(term, value=term.value * scale)
    return Read(term.node, term.offset + offset, term.scale * scale, term.is_pinned or pin)


def reads(term: Descriptor) -> Iterator[Read]:
    if isinstance(term, Read):
        yield term
    elif isinstance(term, Compound):
        for operand in term.operands:
            yield from reads(operand)


def deciding_reads(term: Descriptor) -> list[Read]:
    """The reads that decide at which times `term` can be computed."""
    if not isinstance(term, Compound):
        return list(reads(term))
    groups = [deciding_reads(operand) for operand in term.operands]
    if term.kind == "IfDefined" or (term.kind == "Failover" and not all(groups)):
        return []
    return [read for group in groups for read in group]


def parse_descriptor(text: str, owner: str, offset: int) -> Descriptor:
    parser = _Parser(text, owner, offset)
    term = parser.term(0)
    parser.expect("")
    return term


class _Parser:
    def __init__(self, text: str, owner: str, offset: int) -> None:
        self.tokens: list[str] = _TOKEN.findall(text)[::-1]
        self.owner, self.offset = owner, offset

    def fail(self, problem: str) -> NoReturn:
        raise CorruptError(self.offset, f'the input of the node "{self.owner}" {problem}')

    def refuse(self, what: str) -> NoReturn:
        raise UnsupportedError(
            f'the node "{self.owner}" uses {what}, which loopwise does not translate.\n  '
            "Write it with Append, Offset, Sum, Scale, Const, IfDefined and Failover."
        )

    def take(self) -> str:
        return self.tokens.pop() if self.tokens else ""

    def accept(self, token: str) -> bool:
        return self.tokens[-1:] == [token] and bool(self.take())

    def expect(self, token: str) -> None:
        if (found := self.take()) != token:
            self.fail(f'has "{found}" in place of "{token}"' if token else "goes on after its end")

    def real(self) -> float:
        token = self.take()
        try:
            number = float(token)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            self.fail(f'has "{token}" in place of a number')
        return number

    def next_integer(self, lowest: int = -_FURTHEST, highest: int = _FURTHEST) -> int:
        self.expect(",")
        if (number := self.real()) % 1 or not lowest <= number <= highest:
            self.fail(f"has {number:g} in place of an integer from {lowest} to {highest}")
        return int(number)

    def term(self, depth: int) -> Descriptor:
        name = self.take()
        if depth > _DEEPEST or name in ("", "(", ")", ","):
            self.fail("is nested too deeply" if depth > _DEEPEST else "lacks a name")
        if not self.accept("("):
            return Read(name)
        term = self._call(name, depth + 1)
        self.expect(")")
        return term

    def _call(self, name: str, depth: int) -> Descriptor:
        if name == "Const":
            return Filler(self.real(), self.next_integer(1, LARGEST_DIM))
        if name == "Scale":
            scale = self.real()
            self.expect(",")
            return moved(self.term(depth), scale=scale)
        operands = [self.term(depth)]
        if name == "Offset":
            offset = self.next_integer()
            if self.tokens[-1:] == [","] and self.next_integer():
                self.refuse("an Offset of the index x")
            return moved(operands[0], offset)
        if name in ("ReplaceIndex", "Round"):
            if name == "ReplaceIndex" and not (self.accept(",") and self.accept("t")):
                self.refuse("a ReplaceIndex of the index x")
            self.next_integer()
            return moved(operands[0], pin=True)
        if name not in ("Append", "Sum", "IfDefined", "Failover"):
            self.refuse(f'the descriptor "{name}"')
        while self.accept(","):
            operands.append(self.term(depth))
        if len(operands) != {"IfDefined": 1, "Failover": 2}.get(name, len(operands)):
            self.fail(f"gives {name} {len(operands)} operands")
        return Compound(name, tuple(operands))
