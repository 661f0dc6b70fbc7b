import numpy as np

from loopwise.graph import Weights
from loopwise.tools.quantize.calibration import Calibration
from loopwise.tools.quantize.costs import Costs
from loopwise.tools.quantize.formats import HALF, INT4, INT8, PRODUCT, Encoded
from loopwise.tools.quantize.layers import WeightLayer
from loopwise.tools.quantize.planning import Option, choose
from tests.tools.quantize.models import VNNI

ERRORS = {HALF: 1e-4, INT8: 0.005, PRODUCT: 0.008, INT4: 0.08}


def chosen(width, rows, budget, sensitivities=(1,)):
    table = np.broadcast_to(np.float32(0), (width, width))
    layers = [
        WeightLayer("", "", Weights.of(table), "Gemm", 1, 1, False, True) for _ in sensitivities
    ]
    options = [
        Option(layer, Encoded(form, table), np.array([error * sensitivity]))
        for layer, sensitivity in zip(layers, sensitivities, strict=True)
        for form, error in ERRORS.items()
    ]
    choice = choose(options, budget, Costs(VNNI, Calibration(rows=dict.fromkeys(layers, rows))))
    assert np.linalg.norm([option.errors for option in choice.values()]) <= budget
    return [choice[layer].encoded.format if layer in choice else None for layer in layers]


def test_weights_from_memory_take_the_fewest_bits_that_fit():
    assert [chosen(16384, 1, budget) for budget in (0.1, 0.006, 0.001, 1e-5)] == [
        [INT4],
        [INT8],
        [HALF],
        [None],
    ]


def test_weights_in_the_cache_and_many_rows_take_integer_products():
    assert chosen(512, 1, 0.1) == chosen(2048, 512, 0.1) == [PRODUCT]


def test_the_budget_goes_to_the_layers_that_mind_least():
    assert chosen(256, 1, 0.02, (2.4, 1, 1)) == [HALF, PRODUCT, PRODUCT]
