"""Random feeds for a model, and the comparison of two sets of results."""

import math
from collections.abc import Callable, Mapping
from functools import cache

import numpy as np

from loopwise import pipeline
from loopwise.api.model import Model, compile
from loopwise.errors import EditError, FeedError, ModelError, UnsupportedError
from loopwise.graph import Array, DType, Graph, Shape, dims
from loopwise.rewrite.cse import is_pure
from loopwise.rewrite.simplify import PASS_NAMES

_BOUND = 1e-4
_SIZES = (3, 5, 64, 1024)  # For open dimensions. Models with long windows refuse the first ones.
_MOST_ELEMENTS = 1 << 22
_MOST_NODES = 20_000


def random_feeds(graph: Graph, size: int) -> dict[str, Array]:
    """Floats from N(0, 1) and integers from 0 to 1, with `size` for each open dimension."""
    random = np.random.default_rng(size)
    feeds = {}
    for value in graph.inputs:
        if value in graph.defaults:
            continue
        if value.dtype is None or value.shape is None or value.dtype.kind not in "biuf":
            raise FeedError(
                f"Cannot make up a feed for {value}: it is no tensor of numbers with a known rank."
            )
        feeds[value.name] = random_array(random, _sized(value.shape, size), value.dtype)
    return feeds


def random_array(random: np.random.Generator, shape: list[int], dtype: DType) -> Array:
    drawn = random.standard_normal(shape) if dtype.kind == "f" else random.integers(0, 2, shape)
    return np.asarray(drawn).astype(dtype)


def _sized(shape: Shape, size: int) -> list[int]:
    return [dim if isinstance(dim, int) else size for dim in shape]


def relative_errors(actual: Array, expected: Array) -> Array:
    """Relative to the largest magnitude, or to 1 if that is more. A wrong NaN is infinitely off."""
    got, wanted = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    with np.errstate(all="ignore"):
        errors = abs(got - wanted) / abs(wanted[np.isfinite(wanted)]).max(initial=1)
    is_same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
    return np.where(is_same, 0, np.where(np.isnan(errors), np.inf, errors))


def disagreement(actual: Mapping[str, Array], expected: Mapping[str, Array]) -> str | None:
    """How `actual` misses the promised bound around `expected`, if it does."""
    if list(actual) != list(expected):
        return f"the outputs are {list(actual)} instead of {list(expected)}"
    for name, wanted in expected.items():
        got, wanted = np.asarray(actual[name]), np.asarray(wanted)
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return (
                f'output "{name}" is {got.dtype}{list(got.shape)} '
                f"instead of {wanted.dtype}{list(wanted.shape)}"
            )
        if wanted.dtype.kind == "f":
            bound = max(_BOUND, 2 * float(np.finfo(wanted.dtype).eps))
            is_wrong = relative_errors(got, wanted) > bound
        else:
            is_wrong = got != wanted
        if is_wrong.any():
            at = tuple(np.argwhere(is_wrong)[0].tolist())
            return f'output "{name}" has {got[at]} instead of {wanted[at]} at {list(at)}'
    return None


def check_rewrite(original: Graph, rewritten: Graph) -> str:
    """Run both on random feeds, and say what came of it. Raises `EditError` if they differ."""
    if max(len(each.members) for each in original.walk()) > _MOST_NODES:
        return f"Not checked: compiling over {_MOST_NODES:,} nodes would take too long."
    nodes = (node for each in rewritten.walk() for node in each.members if not node.subgraphs)
    if draw := next((node for node in nodes if node.schema and not is_pure(node)), None):
        return f"Not checked: {draw} draws random numbers."
    dimensions = [dim for value in original.inputs for dim in value.shape or ()]
    runs, obstacle = 0, ""
    try:
        # The rules stay off, or the original would be rewritten in the very same way.
        skip = set(pipeline.PASSES).intersection(PASS_NAMES) - {"fold", "dce"}
        before = compile(original, skip=skip, cache=False)
        after = cache(lambda: compile(rewritten, skip=skip, cache=False))
        for size in _SIZES if dims.static(dimensions) is None else _SIZES[:1]:
            if obstacle or runs:
                counts = (math.prod(_sized(value.shape or (), size)) for value in original.inputs)
                if sum(counts) > _MOST_ELEMENTS:
                    break
            feeds = random_feeds(original, size)
            try:
                expected = before.run(feeds)
            except (FeedError, ModelError) as error:
                obstacle = f"the original does not run on random feeds. {_without_advice(error)}"
                continue
            _require_agreement(after, feeds, expected)
            runs += 1
            if runs == 2:
                break
    except (FeedError, ModelError, UnsupportedError) as error:
        obstacle = f"loopwise cannot run it. {_without_advice(error)}"
    if not runs:
        return f"Not checked: {obstacle}"
    return f"Checked: the outputs agree on {runs} set{'s' * (runs > 1)} of random feeds."


def _without_advice(error: Exception) -> str:
    """The last line says how to make a model compile, which is not the aim here."""
    return str(error).rpartition("\n")[0] or str(error)


def _require_agreement(
    model: Callable[[], Model], feeds: Mapping[str, Array], expected: Mapping[str, Array]
) -> None:
    try:
        problem = disagreement(model().run(feeds), expected)
    except (FeedError, ModelError) as error:
        problem = str(error)
    if problem:
        raise EditError(
            f"The optimized model differs from the original on random feeds: {problem}.\n  "
            "Nothing was written. Find the rule at fault with --skip. If the model itself "
            "amplifies rounding, as quantized ones do, use --no-check."
        )
