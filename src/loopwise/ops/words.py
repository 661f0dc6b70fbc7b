"""Puts narrow factors side by side in 32-bit words, of which a product takes one at each step."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from loopwise.graph import dims
from loopwise.graph.types import INT32
from loopwise.kernel import views
from loopwise.kernel.builder import Builder
from loopwise.kernel.scalar import Const, Scalar, as_scalar, select
from loopwise.kernel.tensors import Position, Tensor
from loopwise.kernel.views import replaced
from loopwise.targets.target import Product


class Factors(NamedTuple):
    """The operands of a contraction, in the form that `product` takes."""

    left: Tensor
    right: Tensor
    product: Product = "fma"


def as_word(numbers: Sequence[Scalar]) -> Scalar:
    """The low bytes of four int32, the first lowest."""
    word, *rest = (number & 255 for number in numbers)
    for byte, term in enumerate(rest, 1):
        word |= term << 8 * byte
    return word


def quads(build: Builder, x: Tensor, axis: int, shift: int = 0) -> Tensor:
    """Each four bytes along `axis`, plus `shift`, as one word. The last is filled up with zeros."""
    words = dims.ceil_div(x.shape[axis], 4)
    margins = [(0, (4 * words - size) * (at == axis)) for at, size in enumerate(x.shape)]
    whole = views.pad(build, x, margins, Const(-shift, x.dtype))

    def word(at: Position) -> Scalar:
        places = (replaced(at, axis, 4 * at[axis] + byte) for byte in range(4))
        return as_word([whole[place].to(INT32) + shift for place in places])

    return build.compute(replaced(x.shape, axis, words), word)


def pairs(
    build: Builder, x: Tensor, axis: int, join: Callable[[Scalar, Scalar], Scalar], zero: int = 0
) -> Tensor:
    """Each element of the first half of `axis` with its peer in the second. One may get `zero`.

    Unlike neighbours, these are read in whole vectors, and their own kernel can join them.
    """
    size = x.shape[axis]
    half = size // 2

    def word(at: Position) -> Scalar:
        low = x[at] if size % 2 == 0 else select(as_scalar(at[axis]) < as_scalar(half), x[at], zero)
        return join(low, x[replaced(at, axis, at[axis] + half)])

    return build.compute(replaced(x.shape, axis, size - half), word)
