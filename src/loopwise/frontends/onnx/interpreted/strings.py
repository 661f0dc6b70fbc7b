"""Operators on text. A tensor of strings is an array of `str` objects."""

import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from loopwise.frontends.onnx.interpreted.base import (
    STRING,
    Attributes,
    Function,
    as_rows,
    choice,
    defines,
    each_element,
    require,
)
from loopwise.graph import Array, DType

# An escape, a set of characters, or a single piece of syntax.
_REGEX_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]])*\]|\{,|.", re.DOTALL)
_IN_SET = {r"\s": r"\t\n\f\r ", r"\S": r"\S\v"}
_OUTSIDE_SET = {r"\s": r"[\t\n\f\r ]", r"\S": r"[\S\v]", r"\z": r"\Z", "{,": r"\{,"}
_INTEGER_START = re.compile(r"\s*[-+]?[0-9]+")


def _letter_by_letter(change: Callable[[str], str]) -> Callable[[str], str]:
    """A change of case that maps each letter to one letter, as C's does: "ß" stays."""
    return lambda text: "".join(new if len(new := change(old)) == 1 else old for old in text)


_CASES: dict[str, Callable[[str], str]] = {
    "NONE": str,
    "LOWER": _letter_by_letter(lambda letter: letter.lower()[0]),
    "UPPER": _letter_by_letter(str.upper),
}


@defines("StringNormalizer")
def string_normalizer(attributes: Attributes) -> Function:
    change = _CASES[choice(attributes["case_change_action"], _CASES)]
    folded = _CASES["NONE" if attributes["is_case_sensitive"] else "LOWER"]
    stopwords = set(map(folded, attributes.one_of("stopwords")))
    locale = attributes.get("locale", "")
    is_usual = not re.match(r"(tr|az)(?![a-z])|(C|POSIX)$", locale)
    require(is_usual, f'the letter cases of the locale "{locale}" are not supported')

    def run(x: Array) -> Array:
        require(x.shape[:-1] in ((), (1,)), f"it takes one row of strings, not {list(x.shape)}")
        kept = [change(text) for text in x.flat if folded(text) not in stopwords]
        return np.array(kept or [""], STRING).reshape(*x.shape[:-1], -1) if x.size else x

    return run


@defines("StringConcat")
def string_concat(_: Attributes) -> Function:
    return lambda first, second: np.asarray(first + second, STRING)


@defines("StringSplit")
def string_split(attributes: Attributes) -> Function:
    delimiter, most = attributes.get("delimiter"), attributes.get("maxsplit", -1)

    def split(text: str) -> list[str]:
        if delimiter:
            return text.split(delimiter, most) if text else []
        text = text.strip(" ")
        return (re.split(" +", text, maxsplit=max(most, 0)) if most else [text]) if text else []

    def run(x: Array) -> tuple[Array, Array]:
        rows = list(map(split, x.flat))
        width = max(map(len, rows), default=0)
        padded = np.array([row + [""] * (width - len(row)) for row in rows], STRING)
        counts = np.array(list(map(len, rows)), np.int64)
        return padded.reshape(*x.shape, width), counts.reshape(x.shape)

    return run


@defines("RegexFullMatch")
def regex_full_match(attributes: Attributes) -> Function:
    try:
        regex = re.compile(_from_re2(attributes["pattern"]), re.ASCII)
    except re.error as error:
        raise ValueError(f"Python cannot read its pattern: {error}") from error
    return lambda x: each_element(lambda text: regex.fullmatch(text) is not None, x, bool)


def _from_re2(pattern: str) -> str:
    """The pattern in Python's spelling. What Python would silently misread is refused."""
    flags = "".join(re.findall(r"\(\?([a-zA-Z-]+)[:)]", pattern))
    require("i" not in flags or pattern.isascii(), "it ignores the case of letters beyond ASCII")
    outside = _OUTSIDE_SET | ({} if "m" in flags else {"$": r"\Z"})

    def respelled(match: re.Match[str]) -> str:
        token = match[0]
        if not token.startswith("["):
            return outside.get(token, token)
        require(not re.search(r".\[:\^?\w+:\]", token), f"its pattern holds the named set {token}")
        return "[" + re.sub(r"\\.|[\[&|~]", _respelled_in_set, token[1:])

    return _REGEX_TOKEN.sub(respelled, pattern)


def _respelled_in_set(match: re.Match[str]) -> str:
    return _IN_SET.get(match[0], match[0]) if len(match[0]) > 1 else "\\" + match[0]


@defines("TfIdfVectorizer")
def tf_idf_vectorizer(attributes: Attributes) -> Function:
    pool = attributes.one_of("pool_strings", "pool_int64s").tolist()
    columns = attributes["ngram_indexes"]
    spans = enumerate(pairwise([*attributes["ngram_counts"], len(pool)]), 1)
    grams = [tuple(pool[at : at + n]) for n, span in spans for at in range(*span, n)]
    column_of, width = dict(zip(grams, columns.tolist(), strict=True)), columns.max() + 1
    mode = choice(attributes["mode"], ("TF", "IDF", "TFIDF"))
    scale, weights = np.ones(width, np.float32), attributes.one_of("weights")
    if weights.size and mode != "TF":
        scale[columns] = weights
        require(np.array_equal(scale[columns], weights), "grams of one column differ in weight")
    # The words of a gram are evenly spaced. Single words count once, whatever is skipped.
    windows = [
        ((length - 1) * stride + 1, stride)
        for length in range(attributes["min_gram_length"], attributes["max_gram_length"] + 1)
        for stride in range(1, 2 + attributes["max_skip_count"] * (length > 1))
    ]

    def counts(words: list[Any]) -> Array:
        found = (
            column_of.get(tuple(words[at : at + reach : stride]))
            for reach, stride in windows
            for at in range(len(words) - reach + 1)
        )
        known = np.array([each for each in found if each is not None], int)
        return np.bincount(known, minlength=width)

    def run(x: Array) -> Any:
        table = np.array(list(map(counts, as_rows(np.atleast_1d(x)).tolist())), np.float32)
        table = table.reshape(*x.shape[:-1], width)
        return (table.clip(0, 1) if mode == "IDF" else table) * scale

    return run


def cast_strings(x: Array, dtype: DType) -> Array:
    """A Cast from or to strings."""
    if x.dtype == dtype:
        return x
    if dtype == STRING:
        return each_element(_as_text, x, STRING)
    if dtype.kind in "biu" or "int" in dtype.name:
        widest = np.uint64 if dtype == np.uint64 else np.int64
        return each_element(_as_integer, x, widest).astype(dtype)
    return each_element(float, x, np.float64).astype(dtype)


def _as_text(number: Any) -> str:
    if isinstance(number, int):
        return str(int(number))
    text = f"{number:.8g}"
    return {"nan": "NaN", "inf": "INF", "-inf": "-INF"}.get(text, text)


def _as_integer(text: str) -> int:
    start = _INTEGER_START.match(text)
    if start is None:
        raise ValueError(f'"{text}" is no integer')
    return int(start[0])
