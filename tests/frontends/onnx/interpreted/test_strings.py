import sys

import numpy as np
import pytest
from onnx import TensorProto

from tests.frontends.onnx.interpreted.nodes import agrees, refuses, strings

LOCALE = {"win32": "en-US", "darwin": "en_US.UTF-8"}.get(sys.platform, "C.UTF-8")
TEXTS = strings(["The cat", "the", "THE", "", "Éß x", " a  b\tc ", "a,b,,c,", "x\n", "٣", "\v"])


@pytest.mark.parametrize("action", ["NONE", "LOWER", "UPPER"])
@pytest.mark.parametrize("is_sensitive", [0, 1])
def test_normalizer_keeps_accents_and_drops_only_whole_stopwords(action, is_sensitive):
    given = {"case_change_action": action, "is_case_sensitive": is_sensitive, "locale": LOCALE}
    for x in (TEXTS, TEXTS[None], TEXTS[1:2]):
        agrees("StringNormalizer", x, ml=None, stopwords=["the", "cat"], **given)


@pytest.mark.parametrize("delimiter", [None, "", ",", " "])
@pytest.mark.parametrize("most", [None, 0, 1, 2])
def test_split(delimiter, most):
    for x in (TEXTS.reshape(2, 5), TEXTS[:0], TEXTS[3:4]):
        agrees("StringSplit", x, ml=None, outputs=2, delimiter=delimiter, maxsplit=most)


def test_concat():
    agrees("StringConcat", TEXTS[:, None], strings(["\0", "é"]), ml=None)
    agrees("StringConcat", strings("a"), strings("b"), ml=None)


@pytest.mark.parametrize(
    "pattern",
    [r"\w+ \w", r"\d", r"\s", r"[\s]", r"[^\S]", r"x$\n", r"(?i)the\z", r"x{,1}", r"[]a,-c]+"],
)
def test_regular_expressions(pattern):
    agrees("RegexFullMatch", TEXTS, ml=None, pattern=pattern)


@pytest.mark.parametrize("pattern", [r"[[:alpha:]]+", r"\pL", "(?i)é"])
def test_patterns_that_python_would_misread_are_refused(pattern):
    refuses("RegexFullMatch", TEXTS, ml=None, pattern=pattern)


def test_casts():
    reals = np.array([0, -0.0, 1, 0.1, 1e-7, 123456789, np.nan, np.inf, -np.inf])
    for x in (reals, reals.astype(np.float32), np.array([-3, 1 << 60]), np.array([True, False])):
        agrees("Cast", x, ml=None, to=TensorProto.STRING)
    agrees("Cast", strings(["1e-3", "-INF", "NaN", " 2"]), ml=None, to=TensorProto.FLOAT)
    for to in (TensorProto.INT64, TensorProto.UINT8, TensorProto.BOOL):
        agrees("Cast", strings(["12", "0", "100.7", "-3"]), ml=None, to=to)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(("shortest", "longest", "skips"), [(1, 1, 0), (1, 3, 2), (2, 2, 1)])
def test_n_grams(mode, shortest, longest, skips):
    given = {"mode": mode, "min_gram_length": shortest, "max_gram_length": longest}
    given |= {"max_skip_count": skips, "ngram_counts": [0, 2, 6], "ngram_indexes": [4, 0, 1, 3, 2]}
    pool, x = [0, 1, 0, 1, 2, 2, 0, 1, 2], np.random.default_rng(0).integers(0, 3, (3, 12))
    for weights in (None, [0.5, 2.0, 3.0, 4.0, 5.0]):
        for rows in (x, x[0], x[:, :0]):
            agrees("TfIdfVectorizer", rows, ml=None, pool_int64s=pool, weights=weights, **given)
        words = x.astype(str).astype(object)
        agrees(
            "TfIdfVectorizer", words, ml=None, pool_strings=map(str, pool), weights=weights, **given
        )
