"""The linear models and support vector machines of `ai.onnx.ml`."""

from itertools import combinations
from typing import Any

import numpy as np

from loopwise.frontends.onnx.interpreted.base import (
    ML,
    Attributes,
    Function,
    as_rows,
    choice,
    defines,
    require,
)
from loopwise.frontends.onnx.interpreted.scores import for_two_classes, logistic, post_transform
from loopwise.graph import Array
from loopwise.graph.types import FLOAT32, FLOAT64

_LEAST_PROBABILITY = 1e-7
# Coupling stops early, so these two of LIBSVM's numbers are part of its result.
_COUPLING_TOLERANCE = 0.005
_MOST_COUPLING_ROUNDS = 100


def _samples(x: Array, weights: Array) -> Array:
    rows, features = as_rows(x), weights.shape[1]
    require(rows.shape[1] == features, f"it takes {features} features, not {rows.shape[1]}")
    return rows.astype(FLOAT32).astype(FLOAT64)


def _products(x: Array, weights: Array) -> Any:
    return _samples(x, weights) @ weights.T


def _labels(attributes: Attributes) -> Array:
    return attributes.one_of("classlabels_strings", "classlabels_ints")


@defines("LinearRegressor", ML)
def linear_regressor(attributes: Attributes) -> Function:
    weights = attributes["coefficients"].reshape(attributes["targets"], -1)
    intercepts = attributes.one_of("intercepts")
    require(intercepts.size in (0, len(weights)), "it needs an intercept for each target, or none")
    bias = intercepts if intercepts.size else 0
    transform = post_transform(attributes["post_transform"], len(weights))
    return lambda x: transform(_products(x, weights) + bias).astype(FLOAT32)


@defines("LinearClassifier", ML)
def linear_classifier(attributes: Attributes) -> Function:
    labels, name = _labels(attributes), attributes["post_transform"]
    bias = attributes.get("intercepts", np.zeros(labels.size))
    weights, is_single = attributes["coefficients"].reshape(bias.size, -1), bias.size == 1
    require(labels.size == bias.size + is_single, "its labels do not fit its intercepts")
    transform = (
        for_two_classes(name, is_probability=True) if is_single else post_transform(name, bias.size)
    )

    def run(x: Array) -> tuple[Array, Array]:
        scores = (_products(x, weights) + bias).astype(FLOAT32)
        best = (scores[:, 0] > 0).astype(int) if is_single else scores.argmax(axis=1)
        return labels[best], transform(scores)

    return run


def _kernel(attributes: Attributes, count: int) -> Function:
    """A function from samples to their kernel values, with a column for each support vector."""
    vectors = attributes["support_vectors"].reshape(count, -1).astype(FLOAT64)
    gamma, offset, degree = attributes.get("kernel_params", np.zeros(3)).tolist()

    def radial(x: Array) -> Any:
        # Far from the origin, the expanded square would lose the distances.
        centre = vectors.mean(axis=0)
        rows, columns = _samples(x, vectors) - centre, vectors - centre
        squares = (rows**2).sum(axis=1)[:, None] + (columns**2).sum(axis=1) - 2 * rows @ columns.T
        return np.exp(-gamma * np.where(np.isinf(rows).any(axis=1)[:, None], np.inf, squares))

    kernels: dict[str, Function] = {
        "LINEAR": lambda x: _products(x, vectors),
        "POLY": lambda x: (gamma * _products(x, vectors) + offset) ** degree,
        "SIGMOID": lambda x: np.tanh(gamma * _products(x, vectors) + offset),
        "RBF": radial,
    }
    return kernels[choice(attributes["kernel_type"], kernels)]


@defines("SVMRegressor", ML)
def svm_regressor(attributes: Attributes) -> Function:
    transform, count = attributes["post_transform"], attributes["n_supports"]
    require(transform == "NONE", f"runtimes disagree on {transform} for one score")
    weights, bias = attributes["coefficients"][None], attributes["rho"][0]
    kernel = _kernel(attributes, count) if count else None

    def run(x: Array) -> Any:
        scores = (kernel(x) @ weights.T if kernel else _products(x, weights)) + bias
        return (np.where(scores > 0, 1, -1) if attributes["one_class"] else scores).astype(FLOAT32)

    return run


@defines("SVMClassifier", ML)
def svm_classifier(attributes: Attributes) -> Function:
    counts = attributes.one_of("vectors_per_class")
    if not counts.sum():
        return _linear_svm(attributes)
    labels, name = _labels(attributes), attributes["post_transform"]
    kernel, owners = _kernel(attributes, counts.sum()), np.repeat(np.arange(labels.size), counts)
    coefficients = attributes["coefficients"].reshape(labels.size - 1, owners.size)
    pairs = list(combinations(range(labels.size), 2))
    firsts, seconds = np.triu_indices(labels.size, 1)
    slope, offset = attributes.one_of("prob_a"), attributes.one_of("prob_b")
    is_single = labels.size == 2 and not slope.size
    transform = (
        for_two_classes(name, is_probability=False)
        if is_single
        else post_transform(name, labels.size)
    )

    def decision(values: Array, first: int, second: int) -> Any:
        """A vector has a coefficient against each of the other classes."""
        own, other = owners == first, owners == second
        return (
            values[:, own] @ coefficients[second - 1, own]
            + values[:, other] @ coefficients[first, other]
        )

    def run(x: Array) -> tuple[Array, Array]:
        values = kernel(x)
        scores = np.stack([decision(values, *pair) for pair in pairs], axis=1) + attributes["rho"]
        winners = np.where(scores > 0, firsts, seconds)
        votes = np.stack([(winners == each).sum(axis=1) for each in range(labels.size)], axis=1)
        if slope.size:
            wins = logistic(-(scores * slope + offset))
            wins = wins.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
            table = np.zeros((len(scores), labels.size, labels.size))
            table[:, firsts, seconds], table[:, seconds, firsts] = wins, 1 - wins
            scores = _coupled(table)
        return labels[votes.argmax(axis=1)], transform(scores).astype(FLOAT32)

    return run


def _linear_svm(attributes: Attributes) -> Function:
    labels = _labels(attributes)
    weights = attributes["coefficients"].reshape(labels.size, -1)
    is_positive = (weights >= 0).all()
    transform = post_transform(attributes["post_transform"], labels.size)

    def run(x: Array) -> tuple[Array, Array]:
        scores = (_products(x, weights) + attributes["rho"][0]).astype(FLOAT32)
        best, top = scores.argmax(axis=1), scores.max(axis=1)
        if labels.size == 2 and not attributes.one_of("prob_a").size:
            best[top >= 0.5 if is_positive else top > 0] = 1
        return labels[best], transform(scores)

    return run


def _coupled(wins: Array) -> Array:
    """The probabilities of the classes, from those of each beating each other.

    This is the second method of Wu, Lin and Weng: minimize p'Qp with a sum of 1, class by class.
    """
    classes = wins.shape[1]
    q = -wins * wins.swapaxes(1, 2) + np.eye(classes) * (wins**2).sum(axis=1)[:, None]
    p = np.full(wins.shape[:2], 1 / classes)

    def excess() -> Any:
        """The excess of Qp over p'Qp, which is zero at the minimum."""
        gradient = np.einsum("nij,nj->ni", q, p)
        return gradient - (p * gradient).sum(axis=1, keepdims=True)

    for _ in range(_MOST_COUPLING_ROUNDS):
        is_open = np.abs(excess()).max(axis=1) >= _COUPLING_TOLERANCE / classes
        if not is_open.any():
            break
        for index in range(classes):
            p[:, index] -= np.where(is_open, excess()[:, index] / q[:, index, index], 0)
            p /= p.sum(axis=1, keepdims=True)
    return p
