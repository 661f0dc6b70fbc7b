"""Chooses which convolutions use Winograd's method, and with which tiles.

Transformed weights take memory beside the plain ones. Those that save most multiply-adds for each
byte get it first, wherever in the model they are.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

from loopwise.graph import Dim, Graph, Node
from loopwise.graph.types import FLOAT32
from loopwise.kernel.builder import AxisTile, Tiles
from loopwise.ops.base import Undetermined, definition
from loopwise.ops.convolution import Conv, convolution_shapes
from loopwise.ops.decisions import decisive_values, is_indicator
from loopwise.ops.windows import SlidingWindow
from loopwise.ops.winograd import POINTS, group_count
from loopwise.targets.target import Target

_BUDGET = 96 << 20  # Bytes, for all transformed weights.
_LARGEST_SHARE = 1 / 6  # Of that, for one convolution.
_MOST_POINTS = 42  # Over both axes, whose amplifications multiply.
_FEWEST_CHANNELS = 8  # Fewer is signal processing, where a quiet frame may follow a loud one.

# Costs in multiply-adds, each for data up to so many times the L2 cache: of making or using one
# transformed element, and of fetching one weight.
_TRANSFORM = ((1, 7), (math.inf, 14))
_FETCH = ((1 / 4, 3), (4, 9), (math.inf, 18))
_CHECK = (1500, 10, 1)  # Of finding uneven tiles: once, for each position, and for each element.
_LEAST_GAIN = 1.15


def plan_tiles(
    graph: Graph, target: Target, typical: Callable[[Dim], int], plain_speed: int = 1
) -> dict[Node, Tiles]:
    """The tiles of each convolution that gains. `typical` gives a value to run-time sizes.

    `plain_speed` is that of the plain sum's products. The method's own are always of float32.
    """
    layers = dict(_layers(graph, target, typical, plain_speed))
    largest = _BUDGET * _LARGEST_SHARE
    wishes = {node: tiles for node, layer in layers.items() if (tiles := layer.cheapest(largest))}
    plan, left = {}, _BUDGET
    for node in sorted(wishes, key=lambda node: -layers[node].saving_per_byte(wishes[node])):
        layer, tiles = layers[node], wishes[node]
        if layer.nbytes(tiles) <= left or (tiles := layer.cheapest(left)):
            plan[node] = tiles
            left -= layer.nbytes(tiles)
    return plan


def _layers(
    graph: Graph, target: Target, typical: Callable[[Dim], int], plain_speed: int
) -> Iterator[tuple[Node, "_Candidate"]]:
    nodes = (node for each in graph.walk() for node in each.nodes())
    dense = [n for n in nodes if isinstance(definition(n), Conv) and n.get("group") == 1]
    decisive = decisive_values(graph) if dense else ()
    for node in dense:
        with suppress(Undetermined):  # Lowering explains that to the user.
            (batch, *_), (filters, depth, *_) = convolution_shapes(node)
            if node.outputs[0] not in decisive and not is_indicator(node.input(0)):
                windows = Conv.windows(node)
                yield (
                    node,
                    _Candidate(
                        typical(batch), filters, depth, windows, target, typical, plain_speed
                    ),
                )


@dataclass(frozen=True, slots=True)
class _Candidate:
    batch: int
    filters: int
    depth: int
    windows: Sequence[SlidingWindow]
    target: Target
    typical: Callable[[Dim], int]
    plain_speed: int = 1

    def cheapest(self, most_bytes: float) -> Tiles:
        """The cheapest way, or no tiles if the plain sum is about as good."""
        if min(self.filters, self.depth) < _FEWEST_CHANNELS:
            return {}
        choices = [
            {axis: tile for axis, tile in enumerate(each) if tile}
            for each in product(*([None, *_tiles_for(window)] for window in self.windows))
            if math.prod(tile.points for tile in each if tile) <= _MOST_POINTS
        ]
        fitting = (each for each in choices if not each or self.nbytes(each) <= most_bytes)
        return min(fitting, key=self._cost)

    def nbytes(self, tiles: Tiles) -> int:
        return self._weight_count(tiles) * FLOAT32.itemsize

    def saving_per_byte(self, tiles: Tiles) -> float:
        """Multiply-adds, without rounding to whole tiles, so that variants rank layers alike."""
        outputs = self.batch * math.prod(self.typical(window.outputs) for window in self.windows)
        tiled = self._weight_count(tiles) / math.prod(tile.outputs for tile in tiles.values())
        return outputs * (self._weight_count({}) - tiled) / self.nbytes(tiles)

    def _weight_count(self, tiles: Tiles) -> int:
        count = self.filters * self.depth * math.prod(tile.points for tile in tiles.values())
        for axis, window in enumerate(self.windows):
            count *= group_count(window, tiles[axis]) if axis in tiles else len(window.live_taps)
        return count

    def _cost(self, tiles: Tiles) -> float:
        filters, depth, typical = self.filters, self.depth, self.typical
        lanes, cached = self.target.vector_bytes // 4, self.target.caches.l2 // 4
        points = math.prod(tile.points for tile in tiles.values())
        places, is_whole, has_plain_axis = float(self.batch), True, False
        for axis, window in enumerate(self.windows):
            size = tiles[axis].outputs if axis in tiles else 1
            span = size * window.dilation if axis in tiles else 1
            is_whole &= window.outputs % span == 0
            has_plain_axis |= axis not in tiles and typical(window.outputs) >= 2 * lanes
            places *= -(-typical(window.outputs) // span) * span / size
        count = self._weight_count(tiles)
        fetch = next(price for most, price in _FETCH if count <= most * cached)
        total: float = count * max(places + _FETCH[0][1], places / 2 + fetch)
        if not tiles:
            return total / _LEAST_GAIN / self.plain_speed
        # Tiles that hang over the end take a further pass.
        phases = math.prod(self.windows[axis].stride for axis in tiles)
        elements = points * places * (depth * phases + filters * (1 if is_whole else 1.5))
        total += elements * next(price for most, price in _TRANSFORM if elements <= most * cached)
        positions = self.batch * math.prod(typical(window.size) for window in self.windows)
        total += _CHECK[0] + positions * (_CHECK[1] + depth * _CHECK[2])
        # Without a plain axis to run along, vectors must be filled with channels.
        return total if has_plain_axis else total * (filters + -filters % lanes) / filters


def _tiles_for(window: SlidingWindow) -> Iterator[AxisTile]:
    most = -(-window.taps // window.stride)  # Those of one phase.
    if 1 in (window.stride, window.dilation) and len(window.live_taps) == window.taps and most > 1:
        for outputs in (4, 3, 2):
            for taps in dict.fromkeys((most, outputs)):
                if taps <= most and (tile := AxisTile(outputs, taps)).points in POINTS:
                    yield tile
