import numpy as np
import pytest

from loopwise.frontends.onnx.interpreted.scores import TRANSFORMS
from tests.frontends.onnx.interpreted.nodes import agrees, refuses
from tests.support import noise

X = noise(40, 3)


def numbers(count, seed=0):
    return noise(count, seed=seed).tolist()


def classes(count, key="classlabels_ints"):
    return (
        {key: [7, 3, 5, 9][:count]} if count % 2 else {"classlabels_strings": list("dbca"[:count])}
    )


def svm(count, has_probabilities, kernel="RBF", check=agrees, **more):
    pairs = count * (count - 1) // 2
    fit = {"prob_a": numbers(pairs, 1), "prob_b": numbers(pairs, 2)} if has_probabilities else {}
    check(
        "SVMClassifier",
        X,
        outputs=2,
        vectors_per_class=[2] * count,
        support_vectors=numbers(6 * count),
        coefficients=numbers(2 * count * (count - 1), 3),
        rho=numbers(pairs, 4),
        kernel_type=kernel,
        kernel_params=[0.3, 0.5, 3.0],
        **fit | classes(count) | more,
    )


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("has_probabilities", [False, True])
@pytest.mark.parametrize("count", [2, 3, 4])
def test_support_vector_classifiers(count, has_probabilities, kernel):
    svm(count, has_probabilities, kernel)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("count", [2, 3])
def test_transforms_of_classifiers(count, transform):
    common = {"outputs": 2, "post_transform": transform, **classes(count)}
    weights = numbers(3 * count)
    svm(count, True, post_transform=transform)
    agrees("SVMClassifier", X, coefficients=weights, rho=[0.2], kernel_params=[0.0] * 3, **common)
    agrees("LinearClassifier", X, coefficients=weights, intercepts=numbers(count), **common)
    check = agrees if count > 2 or transform in ("NONE", "LOGISTIC") else refuses
    svm(count, False, check=check, post_transform=transform)
    if count == 2:
        check("LinearClassifier", X[0], coefficients=weights[:3], intercepts=[0.1], **common)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("targets", [1, 2])
def test_linear_regressors(targets, transform):
    weights = {"coefficients": numbers(3 * targets), "intercepts": numbers(targets)}
    check = agrees if targets > 1 or transform in ("NONE", "PROBIT") else refuses
    check("LinearRegressor", X, targets=targets, post_transform=transform, **weights)


@pytest.mark.parametrize("one_class", [0, 1])
def test_support_vector_regressors(one_class):
    common = {"one_class": one_class, "rho": [0.1], "kernel_params": [0.3, 0.5, 2.0]}
    common["coefficients"] = numbers(3)
    agrees("SVMRegressor", X, n_supports=0, **common)
    x = np.vstack([X, [[np.nan, 0, 0], [np.inf, 0, 0]]], dtype=np.float32)
    agrees("SVMRegressor", x, n_supports=3, support_vectors=numbers(9), kernel_type="RBF", **common)
