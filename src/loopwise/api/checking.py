"""Random feeds for a model, and the comparison of two sets of results."""

from collections.abc import Mapping

import numpy as np

from loopwise.errors import FeedError
from loopwise.graph import Array, Graph, dims

_BOUND = 1e-4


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
        shape = [dim if not isinstance(dim, dims.Expr) else size for dim in value.shape]
        is_real = value.dtype.kind == "f"
        drawn = random.standard_normal(shape) if is_real else random.integers(0, 2, shape)
        feeds[value.name] = np.asarray(drawn).astype(value.dtype)
    return feeds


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
            scale = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=1))
            bound = max(_BOUND, 2 * float(np.finfo(wanted.dtype).eps)) * scale
            is_wrong = ~np.isclose(got, wanted, rtol=0, atol=bound, equal_nan=True)
        else:
            is_wrong = got != wanted
        if is_wrong.any():
            at = tuple(np.argwhere(is_wrong)[0].tolist())
            return f'output "{name}" has {got[at]} instead of {wanted[at]} at {list(at)}'
    return None
