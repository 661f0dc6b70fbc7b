"""Rounds a layer's weights so that its results on real inputs change least.

Each column's rounding error is made up for by the columns that are still to be rounded, as far as
their inputs go together with its own (GPTQ). The inputs' moments are not centred, so this also
cancels the shift of the mean that rounding would cause, without adding a bias to silence.
"""

import numpy as np

from loopwise.graph import Array
from loopwise.graph.types import FLOAT32
from loopwise.rewrite.quantized import MOST_TERMS
from loopwise.tools.quantize.formats import HALF, INT4, PRODUCT, Encoded, LayerFormat
from loopwise.tools.quantize.layers import WeightLayer
from loopwise.tools.quantize.moments import InputMoments

_BLOCKS = (32, 24, 40, 48, 64, 16)  # How many 4-bit weights share a scale, by preference.
_CLIPPINGS = {8: (1.0, 0.96, 0.92), 4: (1.0, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7)}
# Other signals differ from the samples. Each input is credited with this much more power of its
# own, and with this share of the mean power, so that none is trusted to stay predictable or quiet.
_OWN_DAMPING = 0.05
_MEAN_DAMPING = 0.1
_PANEL = 32  # Columns that take in the errors of all earlier ones by one product.
_TINY = 1e-30


def encode(layer: WeightLayer, form: LayerFormat, moments: InputMoments | None) -> Encoded | None:
    """None if the layer cannot take that format."""
    weights = layer.matrices
    if form is HALF:
        fits = abs(weights).max() <= np.finfo(np.float16).max
        return Encoded(form, weights.astype(np.float16)) if fits else None
    if form is INT4 and layer.op_type == "Gather":  # No runtime gathers from 4-bit tensors.
        return None
    inputs = weights.shape[2]
    if form is PRODUCT and not (layer.has_product and inputs <= MOST_TERMS):
        return None
    power, gram = _damped(moments) if moments else (np.ones_like(weights[:, :1]), None)
    gains = None
    if form is PRODUCT and moments:
        gains = _balancing_gains(weights, power)
        weights, power = weights / gains, power * gains**2
        gram = None if gram is None else gram * gains * gains.swapaxes(1, 2)
    block = next((n for n in _BLOCKS if form is INT4 and inputs % n == 0), inputs)
    limits = (-8, 7) if form is INT4 else (-127, 127)
    scales = _best_scales(weights, power, block, limits, _CLIPPINGS[form.bits])
    steps = np.repeat(scales, block, 2)
    if gram is None:
        codes = _rounded(weights, steps, limits)
    else:
        codes = _compensated(weights, steps, limits, gram)
    return Encoded(form, codes.astype(np.int8), scales, gains)


def _damped(moments: InputMoments) -> tuple[Array, Array | None]:
    """The power of each input as [groups, 1, inputs], and their products, with a mean of 1."""
    unit = moments.power.mean(2, keepdims=True) + _TINY
    own = moments.power / unit
    # From few rows, inputs seem to go together by chance.
    doubt = _OWN_DAMPING + min(own.shape[2] / moments.count, 10) / 4
    power = own * (1 + doubt) + _MEAN_DAMPING
    if moments.gram is None:
        return power.astype(FLOAT32), None
    gram, at = moments.gram / unit, np.arange(own.shape[2])
    gram[:, at, at] = power[:, 0]
    return power.astype(FLOAT32), gram


def _balancing_gains(weights: Array, power: Array) -> Array:
    """Evens out the sizes of inputs and of their weights, so that both use their 8 bits well."""
    heft = np.square(weights, dtype=float).mean(1, keepdims=True)
    heft = heft / (heft.mean() + _TINY) + _MEAN_DAMPING
    return np.asarray((heft / power) ** 0.25, FLOAT32)


def _rounded(weights: Array, steps: Array, limits: tuple[int, int]) -> Array:
    return np.asarray(np.rint(weights / steps).clip(*limits))


def _best_scales(
    weights: Array, power: Array, block: int, limits: tuple[int, int], clippings: tuple[float, ...]
) -> Array:
    """For each block, the scale whose rounding and clipping lose least."""
    blocks = weights.reshape(*weights.shape[:2], -1, block)
    worth = power.reshape(len(power), 1, -1, block)
    ends = blocks.min(3, keepdims=True) / limits[0], blocks.max(3, keepdims=True) / limits[1]
    widest = np.maximum(np.maximum(*ends), _TINY)

    def loss(clipping: float) -> Array:
        scales = widest * clipping
        misses = (_rounded(blocks, scales, limits) - blocks / scales) * clipping
        return np.asarray((misses * misses * worth).sum(3))

    best = np.argmin([loss(clipping) for clipping in clippings], 0)
    return np.asarray(widest[..., 0] * np.take(clippings, best), FLOAT32)


def _compensated(weights: Array, steps: Array, limits: tuple[int, int], gram: Array) -> Array:
    """The codes. Strong inputs go first, so that most others are left to make up for them."""
    order = np.argsort(-np.einsum("gkk->k", gram), kind="stable")
    back = order[::-1]
    upper = np.linalg.cholesky(gram[:, back][:, :, back])[:, ::-1, ::-1]  # gram = upper @ upper.T
    # shares[g, k, j] is how much of the error of column j goes to column k.
    shares = (upper / np.einsum("gkk->gk", upper)[:, None]).swapaxes(1, 2).astype(FLOAT32, "C")
    columns, steps = (np.ascontiguousarray(x.swapaxes(1, 2)[:, order]) for x in (weights, steps))
    codes, errors = np.empty_like(columns), np.empty_like(columns)
    for start in range(0, len(order), _PANEL):
        panel = slice(start, start + _PANEL)
        goals = columns[:, panel] + shares[:, panel, :start] @ errors[:, :start]
        for k in range(start, start + goals.shape[1]):
            goal = goals[:, k - start] + (shares[:, k : k + 1, start:k] @ errors[:, start:k])[:, 0]
            codes[:, k] = _rounded(goal, steps[:, k], limits)
            errors[:, k] = columns[:, k] - codes[:, k] * steps[:, k]
    return codes[:, np.argsort(order)].swapaxes(1, 2)
