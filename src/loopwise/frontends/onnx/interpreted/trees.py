"""The tree ensembles of `ai.onnx.ml`. All samples descend all trees together, level by level."""

from dataclasses import dataclass, field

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
from loopwise.frontends.onnx.interpreted.features import as_reals
from loopwise.frontends.onnx.interpreted.scores import TRANSFORMS, for_two_classes, post_transform
from loopwise.graph import Array
from loopwise.graph.types import FLOAT32

# Both are in the order of TreeEnsemble's numbers.
_MODES = (*(f"BRANCH_{x}" for x in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")), "LEAF")
_AGGREGATES = {"AVERAGE": np.add, "SUM": np.add, "MIN": np.minimum, "MAX": np.maximum}
_COMPARISONS = (np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal)
_MEMBER, _LEAF = _MODES.index("BRANCH_MEMBER"), _MODES.index("LEAF")
_SAMPLES_AT_ONCE = 1024


@dataclass(slots=True)
class Forest:
    """Arrays with an entry for each node, leaves included, and for each weight of a leaf."""

    roots: Array
    modes: Array
    features: Array
    thresholds: Array
    nan_is_true: Array
    children: Array  # [node, 2]: for false, then for true.
    weight_nodes: Array
    weight_targets: Array
    weights: Array
    members: dict[int, Array] = field(default_factory=dict)

    def __post_init__(self) -> None:
        order = np.argsort(self.weight_nodes, kind="stable")
        self.weight_nodes, self.weight_targets, self.weights = (
            each[order] for each in (self.weight_nodes, self.weight_targets, self.weights)
        )

    def _leaves(self, rows: Array) -> Array:
        """The leaf of each sample in each tree, as a vector."""
        nodes = np.tile(self.roots, len(rows))
        moving = np.arange(nodes.size)
        for _ in self.modes:
            moving = moving[self.modes[nodes[moving]] != _LEAF]
            if not moving.size:
                return nodes
            at = nodes[moving]
            values = rows[moving // self.roots.size, self.features[at]]
            nodes[moving] = self.children[at, self._holds(at, values).astype(int)]
        raise ValueError("one of its trees has a cycle")

    def _holds(self, nodes: Array, values: Array) -> Array:
        modes, thresholds = self.modes[nodes], self.thresholds[nodes].astype(values.dtype)
        holds: Array = np.isnan(values) & (self.nan_is_true[nodes] != 0)
        for mode, compare in enumerate(_COMPARISONS):
            holds |= (modes == mode) & compare(values, thresholds)
        for node in np.unique(nodes[modes == _MEMBER]).tolist():
            here = nodes == node
            holds[here] |= np.isin(values[here], self.members[node])
        return holds

    def scores(self, x: Array, targets: int, aggregate: str) -> tuple[Array, Array]:
        """The score of each sample and target, and whether any leaf gave it a weight."""
        rows = as_reals(as_rows(x))
        start = {"MIN": np.inf, "MAX": -np.inf}.get(choice(aggregate, _AGGREGATES), 0)
        scores = np.full((len(rows), targets), start, rows.dtype)
        is_scored = np.zeros(scores.shape, bool)
        for first in range(0, len(rows), _SAMPLES_AT_ONCE):
            leaves = self._leaves(rows[first : first + _SAMPLES_AT_ONCE])
            begins, ends = (self.weight_nodes.searchsorted(leaves + past) for past in (0, 1))
            counts = ends - begins
            chosen = np.repeat(ends - counts.cumsum(), counts) + np.arange(counts.sum())
            samples = np.repeat(first + np.arange(leaves.size) // self.roots.size, counts)
            places = samples, self.weight_targets[chosen]
            _AGGREGATES[aggregate].at(scores, places, self.weights[chosen].astype(rows.dtype))
            is_scored[places] = True
        count = self.roots.size if aggregate == "AVERAGE" else 1
        return np.where(is_scored, scores / count, 0), is_scored


def _reals(attributes: Attributes, name: str) -> Array:
    return attributes.one_of(name, f"{name}_as_tensor")


def _nan_is_true(attributes: Attributes, count: int) -> Array:
    flags = attributes.one_of("nodes_missing_value_tracks_true")
    return np.pad(flags, (0, count - flags.size))


def _forest_by_ids(attributes: Attributes, prefix: str) -> Forest:
    """The older form, in which a node is named by the numbers of its tree and of itself."""
    trees = attributes["nodes_treeids"]
    named = zip(trees.tolist(), attributes["nodes_nodeids"].tolist(), strict=True)
    places = {name: place for place, name in enumerate(named)}

    def find(trees: Array, nodes: Array) -> Array:
        names = zip(trees.tolist(), nodes.tolist(), strict=True)
        return np.array([places.get(name, -1) for name in names], np.int64)

    modes = np.array([_MODES.index(choice(mode, _MODES)) for mode in attributes["nodes_modes"]])
    sides = [find(trees, attributes[f"nodes_{side}nodeids"]) for side in ("false", "true")]
    children = np.stack(sides, axis=1)
    require((children[modes != _LEAF] >= 0).all(), "a branch leads to a node that it lacks")
    return Forest(
        np.sort(np.unique(trees, return_index=True)[1]),
        modes,
        attributes["nodes_featureids"],
        _reals(attributes, "nodes_values"),
        _nan_is_true(attributes, modes.size),
        children,
        find(attributes[f"{prefix}_treeids"], attributes[f"{prefix}_nodeids"]),
        attributes[f"{prefix}_ids"],
        _reals(attributes, f"{prefix}_weights"),
    )


@defines("TreeEnsemble", ML)
def tree_ensemble(attributes: Attributes) -> Function:
    modes, weights = attributes["nodes_modes"], attributes["leaf_weights"]
    sides = [
        attributes[f"nodes_{side}nodeids"] + modes.size * attributes[f"nodes_{side}leafs"]
        for side in ("false", "true")
    ]
    listed = attributes.one_of("membership_values")
    sets = np.split(listed, np.flatnonzero(np.isnan(listed)))  # NaN ends a set, and matches none.
    forest = Forest(
        attributes["tree_roots"],
        np.concatenate([modes, np.full(weights.size, _LEAF)]),
        attributes["nodes_featureids"],
        attributes["nodes_splits"],
        _nan_is_true(attributes, modes.size),
        np.stack(sides, axis=1),
        modes.size + np.arange(weights.size),
        attributes["leaf_targetids"],
        weights,
        dict(zip(np.flatnonzero(modes == _MEMBER).tolist(), sets, strict=False)),
    )
    aggregate = list(_AGGREGATES)[attributes["aggregate_function"]]
    targets = attributes["n_targets"]
    name = list(TRANSFORMS)[attributes["post_transform"]]
    # ONNX Runtime takes the number of each for the other.
    require(
        name not in ("SOFTMAX", "LOGISTIC"),
        f"runtimes disagree on {name}, unlike a Softmax or Sigmoid node",
    )
    transform = post_transform(name, targets)
    return lambda x: transform(forest.scores(x, targets, aggregate)[0]).astype(x.dtype)


@defines("TreeEnsembleRegressor", ML)
def tree_ensemble_regressor(attributes: Attributes) -> Function:
    forest, base = _forest_by_ids(attributes, "target"), _reals(attributes, "base_values")
    targets = attributes["n_targets"]
    require(base.size in (0, targets), "it needs a base value for each target, or none")
    transform = post_transform(attributes["post_transform"], targets)

    def run(x: Array) -> Array:
        scores, is_scored = forest.scores(x, targets, attributes["aggregate_function"])
        if base.size:
            is_agreed = targets == 1 or (is_scored | (base == 0)).all()
            require(
                is_agreed, "runtimes disagree on the base value of a target that no leaf weighs"
            )
            scores += base
        return transform(scores).astype(FLOAT32)

    return run


@defines("TreeEnsembleClassifier", ML)
def tree_ensemble_classifier(attributes: Attributes) -> Function:
    forest, base = _forest_by_ids(attributes, "class"), _reals(attributes, "base_values")
    labels = attributes.one_of("classlabels_strings", "classlabels_int64s")
    if labels.size == 2:
        return _two_classes(forest, base, labels, attributes["post_transform"])
    transform = post_transform(attributes["post_transform"], labels.size)

    def run(x: Array) -> tuple[Array, Array]:
        scores, is_scored = forest.scores(x, labels.size, "SUM")
        scores[:, : base.size] += base
        is_scored[:, : base.size] = True
        best = np.where(is_scored, scores, -np.inf).argmax(axis=1)
        return labels[best], transform(scores).astype(FLOAT32)

    return run


def _two_classes(forest: Forest, base: Array, labels: Array, name: str) -> Function:
    """The leaves weigh one class, and whichever they name, the score is that of the second."""
    weighed = np.unique(forest.weight_targets).tolist()
    require(
        (weighed == [0] and base.size < 2) or (weighed == [1] and not base.size),
        "runtimes disagree on two classes unless the leaves give one score, with one base value",
    )
    is_probability, column = bool((forest.weights >= 0).all()), weighed[0]
    transform = (
        post_transform(name, 2) if column else for_two_classes(name, is_probability=is_probability)
    )

    def run(x: Array) -> tuple[Array, Array]:
        scores = forest.scores(x, column + 1, "SUM")[0]
        scores += base.sum()
        best = scores[:, column] > (0.5 if is_probability else 0)
        return labels[best.astype(int)], transform(scores).astype(FLOAT32)

    return run
