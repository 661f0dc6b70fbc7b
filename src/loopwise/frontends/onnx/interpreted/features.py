"""The operators of `ai.onnx.ml` that prepare features and name results."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from loopwise.frontends.onnx.interpreted.base import (
    ML,
    STRING,
    Attributes,
    Function,
    as_rows,
    choice,
    defines,
    each_element,
    require,
)
from loopwise.frontends.onnx.interpreted.strings import cast_strings
from loopwise.graph import Array
from loopwise.graph.types import FLOAT32, FLOAT64, INT64

_NAN = object()  # The one key of all NaNs.
_NORMS: dict[str, Function] = {
    "MAX": lambda x: np.fmax.reduce(x, axis=1, initial=np.finfo(FLOAT32).min),
    "L1": lambda x: np.abs(x).sum(axis=1),
    "L2": lambda x: np.sqrt(np.square(x).sum(axis=1)),
}


def as_reals(x: Array) -> Array:
    return x if x.dtype == FLOAT64 else x.astype(FLOAT32, copy=False)


def _per_feature(numbers: Array, x: Array) -> Array:
    """One number for all, or one for each feature. They repeat along the flattened tensor."""
    features = x.shape[min(x.ndim - 1, 1)]
    require(numbers.size in (1, features), f"it has {numbers.size} numbers for {features} features")
    return numbers if x.ndim <= 2 else np.resize(numbers, x.shape)


@defines("Scaler", ML)
def scaler(attributes: Attributes) -> Function:
    offset, scale = attributes["offset"], attributes["scale"]
    return lambda x: ((as_reals(x) - _per_feature(offset, x)) * _per_feature(scale, x)).astype(
        FLOAT32
    )


@defines("Normalizer", ML)
def normalizer(attributes: Attributes) -> Function:
    norm = _NORMS[choice(attributes["norm"], _NORMS)]

    def run(x: Array) -> Array:
        rows = as_reals(as_rows(x))
        size = norm(rows)[:, None]
        return np.where(size == 0, rows, rows / size).astype(FLOAT32).reshape(x.shape)

    return run


@defines("Binarizer", ML)
def binarizer(attributes: Attributes) -> Function:
    def run(x: Array) -> Any:
        require(not np.isnan(x).any(), "its input holds NaN")
        return (x > attributes["threshold"]).astype(x.dtype)

    return run


@defines("Imputer", ML)
def imputer(attributes: Attributes) -> Function:
    def run(x: Array) -> Array:
        kind = "float" if x.dtype.kind == "f" else "int64"
        replaced = attributes[f"replaced_value_{kind}"]
        values = attributes[f"imputed_value_{kind}s"]
        is_missing = np.isnan(x) if math.isnan(replaced) else x == replaced
        return np.where(is_missing, _per_feature(values, x).astype(x.dtype), x)

    return run


@defines("ArrayFeatureExtractor", ML)
def array_feature_extractor(_: Attributes) -> Function:
    def run(x: Array, indices: Array) -> Array:
        require(indices.size and indices.min() >= 0, "it needs indices of 0 or more")
        return np.atleast_2d(x[..., indices.ravel()])

    return run


@defines("FeatureVectorizer", ML)
def feature_vectorizer(attributes: Attributes) -> Function:
    def fitted(x: Array, width: int) -> Array:
        x = np.atleast_2d(x)
        rows = x.reshape(len(x), math.prod(x.shape[1:]))[:, :width].astype(FLOAT32)
        return np.pad(rows, [(0, 0), (0, width - rows.shape[1])])

    widths = attributes["inputdimensions"].tolist()
    return lambda *inputs: np.hstack([fitted(*pair) for pair in zip(inputs, widths, strict=True)])


def _lookup(keys: Array, values: Array, default: Any) -> Function:
    """Maps each element of a tensor. Of equal keys, the last counts."""
    require(keys.size == values.size, f"it has {keys.size} keys and {values.size} values")

    def key_of(item: Any) -> Any:
        return _NAN if isinstance(item, float) and math.isnan(item) else item

    table = dict(zip(map(key_of, keys.tolist()), values.tolist(), strict=True))
    return lambda x: each_element(lambda item: table.get(key_of(item), default), x, values.dtype)


def _both_ways(attributes: Attributes, strings: Array, numbers: Array) -> Function:
    to_number = _lookup(strings, numbers, attributes["default_int64"])
    to_string = _lookup(numbers, strings, attributes["default_string"])
    return lambda x: to_number(x) if x.dtype == STRING else to_string(x)


@defines("CategoryMapper", ML)
def category_mapper(attributes: Attributes) -> Function:
    return _both_ways(attributes, attributes["cats_strings"], attributes["cats_int64s"])


@defines("LabelEncoder", ML)
def label_encoder(attributes: Attributes) -> Function:
    if (classes := attributes.get("classes_strings")) is not None:
        return _both_ways(attributes, classes, np.arange(classes.size, dtype=INT64))
    keys, values = (
        attributes.one_of(*(f"{side}_{kind}" for kind in ("strings", "int64s", "floats", "tensor")))
        for side in ("keys", "values")
    )
    kind = {"O": "string", "f": "float"}.get(values.dtype.kind, "int64")
    default = attributes[f"default_{kind}"]
    if "default_tensor" in attributes:
        default = attributes["default_tensor"].item()
    has_nan = keys.dtype.kind == "f" and np.isnan(keys).any()
    is_agreed = attributes.version >= 4 or not has_nan
    require(is_agreed, "runtimes disagree on NaN as a key before opset 4")
    # Here ONNX Runtime takes the first of equal keys.
    return _lookup(keys[::-1], values[::-1], default)


@defines("OneHotEncoder", ML)
def one_hot_encoder(attributes: Attributes) -> Function:
    categories = attributes.one_of("cats_int64s", "cats_strings")
    places = np.arange(categories.size)
    place_of = _lookup(categories, places, -1)

    def run(x: Array) -> Any:
        found = place_of(x if x.dtype == STRING else x.astype(INT64))
        require(attributes["zeros"] or (found >= 0).all(), "its input holds an unknown category")
        return (found[..., None] == places).astype(FLOAT32)

    return run


@defines("DictVectorizer", ML)
def dict_vectorizer(attributes: Attributes) -> Function:
    keys = attributes.one_of("string_vocabulary", "int64_vocabulary").tolist()
    dtype = attributes.result_dtype
    blank = "" if dtype == STRING else 0
    return lambda table: np.array([[table.get(key, blank) for key in keys]], dtype)


@defines("CastMap", ML)
def cast_map(attributes: Attributes) -> Function:
    dtypes = {"TO_FLOAT": FLOAT32, "TO_INT64": INT64, "TO_STRING": STRING}
    dtype = dtypes[choice(attributes["cast_to"], dtypes)]

    def converted(item: Any) -> Any:
        if isinstance(item, str):
            return cast_strings(np.array(item, STRING), dtype).item()
        return f"{np.float32(item):f}" if dtype == STRING else np.float32(item)

    def run(table: Mapping[int, Any]) -> Array:
        is_dense = attributes["map_form"] == "DENSE"
        require(is_dense or min(table, default=0) >= 0, "a key is negative")
        keys = sorted(table) if is_dense else range(attributes["max_map"])
        blank = "0.f" if dtype == STRING else 0
        return np.array([[converted(table[key]) if key in table else blank for key in keys]], dtype)

    return run


@defines("ZipMap", ML)
def zip_map(attributes: Attributes) -> Function:
    labels = attributes.one_of("classlabels_strings", "classlabels_int64s").tolist()
    return lambda x: [dict(zip(labels, row, strict=True)) for row in as_rows(x).tolist()]
