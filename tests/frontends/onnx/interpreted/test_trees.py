import numpy as np
import pytest
from onnx import numpy_helper

from loopwise.frontends.onnx.interpreted.scores import TRANSFORMS
from tests.frontends.onnx.interpreted.nodes import agrees, refuses
from tests.support import noise

X = np.vstack([(noise(60, 3) * 2).round() / 2, np.diag([np.nan] * 3)], dtype=np.float32)
LEAVES = [(tree, node) for tree in range(3) for node in (2, 3, 4)]
NODES = {
    "nodes_treeids": np.repeat(range(3), 5).tolist(),
    "nodes_nodeids": [0, 1, 2, 3, 4] * 3,
    "nodes_featureids": [0, 1, 0, 0, 0, 1, 2, 0, 0, 0, 2, 0, 0, 0, 0],
    "nodes_values": [0.5, 0.0, 0.0, 0.0, 0.0] * 3,
    "nodes_truenodeids": [1, 3, 0, 0, 0] * 3,
    "nodes_falsenodeids": [2, 4, 0, 0, 0] * 3,
    "nodes_missing_value_tracks_true": [1, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0],
    "nodes_modes": [
        mode
        for pair in (("LEQ", "LT"), ("GTE", "GT"), ("NEQ", "EQ"))
        for mode in (*(f"BRANCH_{each}" for each in pair), "LEAF", "LEAF", "LEAF")
    ],
}


def leaves(prefix, targets, *, is_positive=False, is_sparse=False):
    rows = [(*leaf, target) for leaf in LEAVES for target in targets][:: 1 + 2 * is_sparse]
    weights = noise(len(rows)) / 3
    columns = [*zip(*rows, strict=True), (abs(weights) if is_positive else weights).tolist()]
    names = ("treeids", "nodeids", "ids", "weights")
    return {f"{prefix}_{name}": each for name, each in zip(names, columns, strict=True)} | NODES


def base_values(count):
    return {"base_values": [0.2, -0.1, 0.3][:count]} if count else {}


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize("targets", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("bases", [0, 1, 2])
@pytest.mark.parametrize("is_positive", [False, True])
def test_classifiers_of_two_classes(transform, targets, bases, is_positive):
    given = leaves("class", targets, is_positive=is_positive) | base_values(bases)
    is_usual = targets == (0,) and bases < 2 and transform != "SOFTMAX"
    check = agrees if is_usual or (targets, bases) == ((1,), 0) else refuses
    for labels in ({"classlabels_int64s": [4, 7]}, {"classlabels_strings": ["b", "a"]}):
        check("TreeEnsembleClassifier", X, outputs=2, post_transform=transform, **given, **labels)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("bases", [0, 3])
def test_classifiers_of_three_classes(transform, bases):
    given = leaves("class", (0, 1, 2, 1), is_sparse=True) | base_values(bases)
    given |= {"classlabels_strings": list("cab"), "post_transform": transform}
    agrees("TreeEnsembleClassifier", X, outputs=2, **given)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("count", [1, 2])
def test_regressors(transform, aggregate, count):
    given = leaves("target", range(count)) | base_values(count)
    given |= {"aggregate_function": aggregate, "post_transform": transform}
    check = agrees if count > 1 or transform in ("NONE", "PROBIT") else refuses
    check("TreeEnsembleRegressor", X.astype(f"f{4 * count}"), n_targets=count, **given)


@pytest.mark.parametrize("transform", range(5))
@pytest.mark.parametrize("aggregate", range(4))
@pytest.mark.parametrize("count", [1, 2])
def test_the_newer_form(transform, aggregate, count):
    def tensor(items, dtype=np.float32):
        return numpy_helper.from_array(np.array(items, dtype))

    check = agrees if (count, transform) == (2, 3) or transform in (0, 4) else refuses
    check(
        "TreeEnsemble",
        X.round(),
        ml=5,
        n_targets=count,
        post_transform=transform,
        aggregate_function=aggregate,
        tree_roots=[0, 2],
        nodes_modes=tensor([0, 6, 6], np.uint8),
        nodes_featureids=[0, 1, 2],
        nodes_splits=tensor([0.5, 0, 0]),
        nodes_missing_value_tracks_true=[1, 0, 0],
        membership_values=tensor([2, 1, np.nan, 3, 0, np.nan]),
        nodes_truenodeids=[1, 1, 3],
        nodes_trueleafs=[0, 1, 1],
        nodes_falsenodeids=[0, 2, 4],
        nodes_falseleafs=[1, 1, 1],
        leaf_targetids=[each % count for each in range(5)],
        leaf_weights=tensor([0.1, 0.2, 0.3, 0.4, -0.05]),
    )
