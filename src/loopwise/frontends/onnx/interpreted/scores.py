"""The `post_transform` of the models of `ai.onnx.ml`. Scores have a row for each sample."""

from collections.abc import Callable
from typing import Any

import numpy as np

from loopwise.frontends.onnx.interpreted.base import choice, require
from loopwise.graph import Array

_WINITZKI = 0.147  # The constant of his approximation of the inverse error function.
_NEAR_ZERO = 1e-7


def logistic(x: Array) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def _softmax(x: Array) -> Any:
    powers = np.exp(x - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def _softmax_zero(x: Array) -> Any:
    """A score of zero stays zero."""
    top, counts = x.max(axis=1, keepdims=True), np.abs(x) > _NEAR_ZERO
    powers = np.where(counts, np.exp(x - top), x * np.exp(-top))
    return powers / (powers * counts).sum(axis=1, keepdims=True)


def _probit(x: Array) -> Any:
    """ONNX Runtime's approximation of probit. The exact one differs by more than our bound."""
    centred = 2 * x - 1
    log = np.log((1 - centred) * (1 + centred))
    middle = 2 / (np.pi * _WINITZKI) + log / 2
    return np.copysign(np.sqrt(2 * (np.sqrt(middle**2 - log / _WINITZKI) - middle)), centred)


TRANSFORMS: dict[str, Callable[[Array], Array]] = {  # In the order of TreeEnsemble's numbers.
    "NONE": lambda x: x,
    "SOFTMAX": _softmax,
    "LOGISTIC": logistic,
    "SOFTMAX_ZERO": _softmax_zero,
    "PROBIT": _probit,
}


def post_transform(name: str, count: int) -> Callable[[Array], Array]:
    """The transform of this name, for `count` scores a sample."""
    # The specification applies them, and ONNX Runtime does not.
    require(count > 1 or name in ("NONE", "PROBIT"), f"runtimes disagree on {name} for one score")
    return TRANSFORMS[choice(name, TRANSFORMS)]


def for_two_classes(name: str, *, is_probability: bool) -> Callable[[Array], Array]:
    """A function from the one score that a model gives the second class to those of both."""
    require(name in ("NONE", "LOGISTIC"), f"runtimes disagree on {name} for one score")
    first = int(is_probability and name == "NONE")
    return lambda score: TRANSFORMS[name](np.hstack([first - score, score]))
