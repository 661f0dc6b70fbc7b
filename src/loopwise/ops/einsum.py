"""Einsum, as a chain of contractions of two tensors each."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from itertools import combinations
from typing import NamedTuple, TypeAlias

from loopwise.graph import Dim, Node, TensorType, dims
from loopwise.kernel.builder import Builder, view
from loopwise.kernel.reductions import contract, fold
from loopwise.kernel.scalar import Scalar
from loopwise.kernel.tensors import Position, Tensor
from loopwise.ops.base import AxisLabels, Op, Tensors, Types, operator
from loopwise.ops.matmul import operand
from loopwise.ops.operands import agree, broadcast, require, shape_of
from loopwise.ops.reduction import converted
from loopwise.ops.rounded_products import rounded_factors
from loopwise.targets.target import Product

Label: TypeAlias = str | int  # The axes under an ellipsis are numbered from its end.

_TERM = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")
_TYPICAL_SIZE = 64  # Stands for a run-time size when the order of products is chosen.


class Equation(NamedTuple):
    operands: list[list[Label]]
    result: list[Label]
    sizes: dict[Label, Dim]

    @staticmethod
    def terms(node: Node) -> tuple[list[str], str]:
        """The operands' terms, and the result's, which the equation may only imply."""
        given, arrow, wanted = node.get("equation").replace(" ", "").partition("->")
        terms = given.split(",")
        is_readable = all(_TERM.fullmatch(term) for term in (*terms, wanted))
        require(is_readable, f'"{node.get("equation")}" is no equation')
        require(len(terms) == len(node.inputs), "its equation needs one term for each input")
        single = sorted(c for c in given if given.count(c) == 1 and c != ",")
        return terms, wanted if arrow else "..." * ("..." in given) + "".join(single)

    @staticmethod
    def of(node: Node) -> "Equation":
        terms, wanted = Equation.terms(node)
        operands, sizes = [], dict[Label, Dim]()
        for slot, term in enumerate(terms):
            shape = shape_of(node.input(slot))
            labels = _spelled(term, len(shape) - len(term.replace("...", "")))
            require(len(labels) == len(shape), f'"{term}" does not fit {node.input(slot)}')
            own: dict[Label, Dim] = {}
            for label, size in zip(labels, shape, strict=True):
                own[label] = agree(node, own.get(label, size), size, "the sides of a diagonal")
                (sizes[label],) = broadcast(node, [(sizes.get(label, 1),), (size,)])
            operands.append(labels)
        result = _spelled(wanted, sum(isinstance(label, int) for label in sizes))
        is_sound = len(set(result)) == len(result) and set(result) <= sizes.keys()
        require(is_sound, "its result repeats a label, or has one that no input has")
        return Equation(operands, result, sizes)


def _spelled(term: str, unnamed: int) -> list[Label]:
    left, ellipsis, right = term.partition("...")
    return [*left, *range(-unnamed if ellipsis else 0, 0), *right]


class _Factor(NamedTuple):
    tensor: Tensor
    labels: Sequence[Label]

    def at(self, places: dict[Label, Dim]) -> Scalar:
        pairs = zip(self.labels, self.tensor.shape, strict=True)
        return self.tensor[tuple(0 if size == 1 else places[label] for label, size in pairs)]


class _Chain:
    def __init__(self, build: Builder, equation: Equation) -> None:
        self.build, self.result, self.sizes = build, equation.result, equation.sizes

    def labels(self, factors: Sequence[_Factor]) -> list[Label]:
        return list(dict.fromkeys(label for factor in factors for label in factor.labels))

    def kept(self, group: Sequence[_Factor], others: Sequence[_Factor]) -> list[Label]:
        """The labels of `group` that cannot be summed over yet."""
        needed = {*self.result, *self.labels(others)}
        return [label for label in self.labels(group) if label in needed] if others else self.result

    def volume(self, labels: Collection[Label]) -> int:
        sizes = (self.sizes[label] for label in labels)
        return math.prod(size if isinstance(size, int) else _TYPICAL_SIZE for size in sizes)

    def spans(self, factor: _Factor, label: Label) -> bool:
        """Whether `factor` has one axis with this label, and is not broadcast along it."""
        axes = zip(factor.labels, factor.tensor.shape, strict=True)
        return [size for own, size in axes if own == label] == [self.sizes[label]]

    def rounded(
        self, pair: Sequence[_Factor], summed: Label, kept: Sequence[Label]
    ) -> tuple[list[_Factor], Product]:
        def uses(factor: _Factor) -> Dim:
            return dims.product(self.sizes[label] for label in kept if label not in factor.labels)

        a, b = pair
        axes = a.labels.index(summed), b.labels.index(summed)
        left, right, product = rounded_factors(
            self.build, (a.tensor, b.tensor), axes, (uses(a), uses(b))
        )
        return [_Factor(left, a.labels), _Factor(right, b.labels)], product

    def joined(self, group: Sequence[_Factor], others: Sequence[_Factor]) -> _Factor:
        """The product of one or two factors, summed over the labels that nothing else has."""
        kept = self.kept(group, others)
        summed = [label for label in self.labels(group) if label not in kept]
        extents = tuple(self.sizes[label] for label in summed)
        product: Product = "fma"
        if len(group) == 2 and summed and all(self.spans(each, summed[-1]) for each in group):
            group, product = self.rounded(group, summed[-1], kept)
            extents = (*extents[:-1], group[0].tensor.shape[group[0].labels.index(summed[-1])])

        def element(at: Position) -> Scalar:
            def term(factor: _Factor, k: Position) -> Scalar:
                return factor.at(dict(zip((*kept, *summed), (*at, *k), strict=True)))

            if len(group) == 1:
                return fold("add", extents, lambda k: term(group[0], k))
            return contract(extents, lambda k: (term(group[0], k), term(group[1], k)), product)

        make: Callable[..., Tensor] = self.build.compute if summed or len(group) > 1 else view
        return _Factor(make(tuple(self.sizes[label] for label in kept), element), kept)

    def product(self, factors: list[_Factor]) -> Tensor:
        def split(chosen: Collection[int]) -> tuple[list[_Factor], list[_Factor]]:
            others = [factor for at, factor in enumerate(factors) if at not in chosen]
            return [factors[at] for at in chosen], others

        def cost(pair: Collection[int]) -> tuple[int, int]:
            group, others = split(pair)
            return self.volume(self.labels(group)), self.volume(self.kept(group, others))

        for at in range(len(factors)):
            factors[at] = self.joined(*split([at]))
        while len(factors) > 1:
            group, others = split(min(combinations(range(len(factors)), 2), key=cost))
            factors = [self.joined(group, others), *others]
        return factors[0].tensor


@operator()
class Einsum(Op):
    def infer(self, node: Node) -> Types:
        _, result, sizes = Equation.of(node)
        return TensorType(node.input(0).dtype, tuple(sizes[label] for label in result))

    def axis_labels(self, node: Node) -> AxisLabels:
        equation = Equation.of(node)
        return AxisLabels(equation.operands, [equation.result], "sums")

    def lower(self, node: Node, build: Builder, *operands: Tensor) -> Tensors:
        equation = Equation.of(node)
        pairs = zip(operands, equation.operands, strict=True)
        factors = [_Factor(operand(build, x), labels) for x, labels in pairs]
        return converted(build, _Chain(build, equation).product(factors), operands[0].dtype)
