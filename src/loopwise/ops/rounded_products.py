"""What `precision="bfloat16"` does to a product.

Where the processor multiplies bfloat16, and each element is used often, both operands are rounded
and go in pairs. Otherwise only weights are rounded, and the product widens them as it reads.
"""

from loopwise.graph import Dim, dims
from loopwise.graph.types import FLOAT32, INT32
from loopwise.kernel.builder import Builder, view
from loopwise.kernel.casts import bfloat16_bits
from loopwise.kernel.scalar import Apply, Scalar
from loopwise.kernel.small_weights import (
    FEWEST_KEPT,
    elements_of,
    from_bfloat16,
    is_known,
    narrow_load,
)
from loopwise.kernel.tensors import Buffer, Tensor, fresh_axes
from loopwise.ops.words import Factors, pairs

_FEWEST_TERMS = 8
_FEWEST_USES = 8  # Of each element, to pay for rounding it. Weights need half as many.


def rounded_factors(
    build: Builder, factors: tuple[Tensor, Tensor], axes: tuple[int, int], uses: tuple[Dim, Dim]
) -> Factors:
    """For each factor, `axes` has the one that is summed, and `uses` how often it is read."""
    if not build.methods.allows_bfloat16 or factors[0].dtype != FLOAT32:
        return Factors(*factors)
    has_pairs = build.methods.target.dot_product("bf16*bf16")
    if not has_pairs or not all(map(_gains_by_pairs, factors, axes, uses)):
        return Factors(halved(build, factors[0]), halved(build, factors[1]))

    def words(x: Tensor, axis: int) -> Tensor:
        return build.shared((x, axis, _pair), lambda: pairs(build, x, axis, _pair))

    left, right = map(words, factors, axes)
    return Factors(left, right, "bf16*bf16")


def _pair(low: Scalar, high: Scalar) -> Scalar:
    return Apply("pair", INT32, (low, high))


def _gains_by_pairs(x: Tensor, axis: int, uses: Dim) -> bool:
    fewest = _FEWEST_USES // 2 if is_known(x) else _FEWEST_USES
    is_slight = dims.at_most(uses, fewest - 1) or dims.at_most(x.shape[axis], _FEWEST_TERMS - 1)
    return not is_slight and _stored_bytes(x) > 1


def _stored_bytes(x: Tensor) -> int:
    return (narrow_load(x[fresh_axes(x.shape)]) or x).dtype.itemsize


def halved(build: Builder, x: Tensor) -> Tensor:
    """`x` in bfloat16, if that is allowed and `x` is weights of float32."""
    if not build.methods.allows_bfloat16 or x.dtype != FLOAT32 or not is_known(x):
        return x
    if _stored_bytes(x) < FLOAT32.itemsize or dims.at_most(dims.product(x.shape), FEWEST_KEPT - 1):
        return x
    bits = Buffer.constant(bfloat16_bits(elements_of(x)))
    return view(x.shape, lambda at: from_bfloat16(bits[at]))
