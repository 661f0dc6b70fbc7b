"""Spends a budget of error where it saves most cycles. Squared errors are taken to add up."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from loopwise.graph import Array
from loopwise.tools.quantize.costs import Costs
from loopwise.tools.quantize.formats import FULL, Encoded
from loopwise.tools.quantize.layers import WeightLayer

_FREE = 1e-9  # Of the budget: an error that counts as none.


class Option(NamedTuple):
    layer: WeightLayer
    encoded: Encoded
    errors: Array  # Of each output, when this layer alone is quantized.


Choice = Mapping[WeightLayer, Option]


def choose(options: Sequence[Option], budget: float, costs: Costs) -> Choice:
    """The fastest choice found whose expected errors are all within `budget`.

    What a format gains depends on the cache that the whole model then fits, so each is tried.
    """
    layers = dict.fromkeys(option.layer for option in options)

    def cycles(choice: Choice) -> float:
        forms = {
            layer: choice[layer].encoded.format if layer in choice else FULL for layer in layers
        }
        speed = costs.bandwidth(sum(layer.size * form.bits / 8 for layer, form in forms.items()))
        return sum(costs.cycles(layer, form, speed) for layer, form in forms.items())

    return min((_greedy(options, budget, costs, speed) for speed in costs.bandwidths), key=cycles)


def _greedy(options: Sequence[Option], budget: float, costs: Costs, bandwidth: float) -> Choice:
    """Keeps taking the option that saves most for the error that it adds to its layer's."""
    options = [option for option in options if option.errors.max() <= budget]
    choice: dict[WeightLayer, Option] = {}
    if not options:
        return choice
    # Both are relative to what each option's layer has so far.
    shares = np.square([option.errors / budget for option in options])
    savings = np.array(
        [
            costs.cycles(layer, FULL, bandwidth) - costs.cycles(layer, encoded.format, bandwidth)
            for layer, encoded, _ in options
        ]
    )
    numbers: dict[WeightLayer, int] = {}
    owners = np.array([numbers.setdefault(option.layer, len(numbers)) for option in options])
    spent = np.zeros(shares.shape[1])
    while (is_open := (savings > 0) & (spent + shares <= 1).all(1)).any():
        best = int(np.argmax(is_open * savings / np.maximum(shares.max(1), _FREE)))
        choice[options[best].layer] = options[best]
        spent += shares[best]
        shares[owners == owners[best]] -= shares[best].copy()
        savings[owners == owners[best]] -= savings[best]
    return choice
