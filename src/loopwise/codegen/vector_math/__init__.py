"""Mathematical functions as branch-free formulas, which work on any vector width.

Generated code calls no library for them. Each is within 4 ulp in float32 and in float64, but for
the tangent, which is within 6.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from loopwise.codegen.vector_math import angles, exponentials, powers, rounding
from loopwise.codegen.vector_math.exponentials import fused
from loopwise.graph import DType
from loopwise.graph.types import FLOAT32, FLOAT64
from loopwise.kernel.scalar import Scalar
from loopwise.targets.target import Target

__all__ = ["MathFormula", "formula_for", "fused"]


class MathFormula(NamedTuple):
    """If `usual` does not hold everywhere, `general` takes over outside its `domain`."""

    usual: Callable[..., Scalar] | None = None
    domain: Callable[..., Scalar] | None = None
    general: Callable[..., Scalar] | None = None  # It is long, and so a function of its own.


_EVERYWHERE: dict[str, Callable[..., Scalar]] = {
    name: getattr(module, name)
    for module, names in (
        (exponentials, "exp expm1 decay sigmoid log log1p erf sinh cosh tanh asinh acosh atanh"),
        (angles, "tan asin acos atan"),
    )
    for name in names.split()
}
_LAGS = {"sin": 0, "cos": 0.5}
_ROUNDINGS = {"round": rounding.nearest, "floor": rounding.floor, "ceil": rounding.ceil}


def formula_for(op: str, dtype: DType, target: Target) -> MathFormula | None:
    """None if `target` has an instruction for the primitive `op` on floats of `dtype`."""
    widest = FLOAT64 if target.has_float64 else FLOAT32
    if op in _EVERYWHERE:
        return MathFormula(_EVERYWHERE[op])
    if op in _LAGS:
        wide = max(dtype, widest)
        return MathFormula(
            partial(angles.near_wave, lag=_LAGS[op], wide=wide),
            partial(angles.is_near, wide=wide),
            partial(angles.far_wave, lag=_LAGS[op]),
        )
    if op == "pow":
        return (
            MathFormula(powers.in_float64)
            if dtype < widest
            else MathFormula(general=powers.in_two_floats)
        )
    if op == "sqrt" and dtype > widest:
        return MathFormula(powers.root)
    if op in _ROUNDINGS and (dtype > widest or not target.has_rounding):
        return MathFormula(_ROUNDINGS[op])
    return None
