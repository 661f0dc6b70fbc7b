"""Arithmetic on complex tensors that are held as two real ones, since ONNX has no others."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True, slots=True)
class Pair:
    """Its parts are tensors of one shape, or numbers."""

    real: Any
    imag: Any

    @staticmethod
    def of(x: Any) -> "Pair":
        if isinstance(x, Pair):
            return x
        return Pair(x, torch.zeros_like(x) if isinstance(x, torch.Tensor) else 0)

    @staticmethod
    def unstacked(x: torch.Tensor) -> "Pair":
        return Pair(x.select(x.dim() - 1, 0), x.select(x.dim() - 1, 1))

    def stacked(self) -> torch.Tensor:
        return torch.stack([self.real, self.imag], self.real.dim())

    def map(self, function: Callable[[Any], Any]) -> "Pair":
        return Pair(function(self.real), function(self.imag))


def from_parts(real: Any, imag: Any) -> Pair:
    return Pair(*torch.broadcast_tensors(real, imag)).map(torch.clone)


def polar(abs: Any, angle: Any) -> Pair:
    return Pair(abs * angle.cos(), abs * angle.sin())


def atan2(input: Any, other: Any) -> torch.Tensor:
    """The exporters' own gives -pi on the negative real axis, and NaN at the origin."""
    y, x = input, other

    def is_negative(value: Any) -> Any:
        return value + value.reciprocal() < 0  # Minus zero counts.

    angle = torch.where(y.abs() + x.abs() == 0, y, y / x).atan()
    turned = torch.where(is_negative(y), angle - math.pi, angle + math.pi)
    return torch.where(is_negative(x), turned, angle)


def phase(z: Pair) -> torch.Tensor:
    return atan2(z.imag, z.real)


def power(z: Pair) -> Any:
    return z.real * z.real + z.imag * z.imag


def magnitude(z: Pair) -> torch.Tensor:
    return power(z).sqrt()


def conjugate(z: Pair) -> Pair:
    return Pair(z.real.clone(), -z.imag)


def product(function: Callable[..., Any], *factors: Any) -> Any:
    """`function` of real and complex factors. It is linear in each."""
    for at, factor in enumerate(factors):
        if isinstance(factor, Pair):
            before, after = factors[:at], factors[at + 1 :]
            a, b = (product(function, *before, x, *after) for x in (factor.real, factor.imag))
            return Pair(a.real - b.imag, a.imag + b.real) if isinstance(a, Pair) else Pair(a, b)
    return function(*factors)


def multiply(a: Any, b: Any) -> Any:
    return product(lambda x, y: x * y, a, b)


def divide(a: Any, b: Any) -> Any:
    if isinstance(b, Pair):
        a, b = multiply(a, Pair(b.real, -b.imag)), power(b)
    return Pair(a.real / b, a.imag / b)


def add(a: Any, b: Any, alpha: Any = 1) -> Pair:
    a, b = Pair.of(a), Pair.of(b if alpha == 1 else multiply(b, alpha))
    return Pair(a.real + b.real, a.imag + b.imag)


def subtract(a: Any, b: Any, alpha: Any = 1) -> Pair:
    a, b = Pair.of(a), Pair.of(b if alpha == 1 else multiply(b, alpha))
    return Pair(a.real - b.real, a.imag - b.imag)


def exponential(z: Pair) -> Pair:
    return polar(z.real.exp(), z.imag)


def sign(z: Pair) -> Pair:
    size = magnitude(z)
    return z.map(lambda part: part / torch.where(size == 0, 1.0, size))


def raised(z: Any, exponent: Any) -> Any:
    if not isinstance(z, Pair) or isinstance(exponent, Pair):
        return NotImplemented
    if isinstance(exponent, int | float) and exponent == 2:
        return multiply(z, z)
    return polar(magnitude(z) ** exponent, phase(z) * exponent)
