import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.frontends.onnx.interpreted.nodes import agrees, refuses, strings

X = np.array([[1, -2, 3], [0, 0, 0], [-1, -2, -4], [0.5, 0, 2.5]], np.float32)
HOLES = np.array([[1, np.nan, 0], [np.nan, 2, -1]], np.float32)
WORDS = strings([["a", "b"], ["", "é"]])


@pytest.mark.parametrize("x", [X, X[0], X.astype(float), X.astype(np.int64)])
def test_arithmetic(x):
    for norm in ("MAX", "L1", "L2"):
        agrees("Normalizer", x, norm=norm)
    agrees("Scaler", x, offset=[0.5, 1.0, 2.0], scale=[0.3, 2.0, 1.0])
    agrees("Scaler", x, offset=[0.5], scale=[0.3])
    agrees("Binarizer", x.astype(np.float32), threshold=0.5)
    agrees("ArrayFeatureExtractor", x, np.array([[2], [0]]))
    agrees("FeatureVectorizer", x, x, inputdimensions=[2, 4], ml=1)
    agrees("ZipMap", x.astype(np.float32), classlabels_strings=list("cab"))
    agrees("ZipMap", x.astype(np.float32), classlabels_int64s=[5, 1, 3])


def test_imputer():
    agrees("Imputer", HOLES, imputed_value_floats=[7.0, 8.0, 9.0], replaced_value_float=np.nan)
    agrees("Imputer", HOLES, imputed_value_floats=[7.0], replaced_value_float=0.0)
    agrees("Imputer", X.astype(np.int64), imputed_value_int64s=[7, 8, 9], replaced_value_int64=0)


def test_one_hot_encoder():
    agrees("OneHotEncoder", WORDS, cats_strings=["b", "é", "b"])
    for x in (X, X[0].astype(np.int64), X[None].astype(float)):
        agrees("OneHotEncoder", x, cats_int64s=[2, 0, -2])


@pytest.mark.parametrize("ml", [2, 4])
def test_label_encoder(ml):
    agrees("LabelEncoder", WORDS, ml=ml, keys_strings=["a", "", "a"], values_int64s=[1, 2, 3])
    agrees("LabelEncoder", WORDS, ml=ml, keys_strings=["é"], values_floats=[0.1])
    check = agrees if ml == 4 else refuses
    check("LabelEncoder", HOLES, ml=ml, keys_floats=[np.nan, 2.0], values_strings=["n", "t"])
    if ml == 4:
        keys, values = map(numpy_helper.from_array, (np.array([0.5, 3]), np.array([0.1, 0.2])))
        default = numpy_helper.from_array(np.array([9.0]))
        given = {"keys_tensor": keys, "values_tensor": values, "default_tensor": default}
        agrees("LabelEncoder", X.astype(float), ml=ml, **given)


@pytest.mark.parametrize("x", [WORDS, X.astype(np.int64)])
def test_mappings_that_run_both_ways(x):
    agrees("LabelEncoder", x, ml=1, classes_strings=["b", "a", "b"])
    agrees("CategoryMapper", x, cats_strings=["b", "a", "b"], cats_int64s=[3, 0, 1])


def map_of(key, value):
    return {"x0": helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, []))}


def test_maps():
    types = map_of(TensorProto.STRING, TensorProto.FLOAT)
    agrees("DictVectorizer", {"a": 1.5, "z": 2.0}, types=types, string_vocabulary=["b", "a"])
    types = map_of(TensorProto.INT64, TensorProto.FLOAT)
    for cast_to in ("TO_FLOAT", "TO_INT64", "TO_STRING"):
        for form in ("DENSE", "SPARSE"):
            agrees(
                "CastMap", {3: 1.5, 1: -2.1}, types=types, cast_to=cast_to, map_form=form, max_map=5
            )
