"""The tests' random networks, widened to other opsets, types, shapes and values."""

import math
import random

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper

from fuzz.layers import Layers
from fuzz.operators import Operators
from tests.networks import SIZES, Network

_OPSETS = (7, 9, 10, 11, 12, 13, 13, 14, 15, 16, 17, 17, 18, 18, 19, 20, 21, 22, 22, 23, 24)
_LARGE_SIZES = (24, 32, 48, 49, 64, 80, 96, 127, 128, 200)
_DENORMALS = (1e-40, -1e-44, 1.2e-38)
_FINITE = (0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, 20.0, -20.0, 88.0, -104.0, 1e-10, 1e4)
_NON_FINITE = (np.nan, np.inf, -np.inf)


class Graph(Layers, Operators, Network):
    """`style` is "small", "special" (values), "large", "timed" or "convolutional".

    In the last two, only the last axis changes.
    """

    def __init__(self, seed, style, is_static=False):
        choose = random.Random(f"graph {seed}")
        self.style, self.is_static = style, is_static
        self.is_over_time = style in ("timed", "convolutional")
        self.numbers = np.random.default_rng(seed)
        self.opset = choose.choice(_OPSETS)
        self.specials = []
        if style == "special":
            self.specials = choose.sample(_DENORMALS + _FINITE + _NON_FINITE * 3, 5)
        if style == "large":
            self.sizes, self.most_elements = _LARGE_SIZES, 1_500_000
        super().__init__(seed, choose.randint(1, 9 if style in ("small", "special") else 5))

    def inputs(self, seed):
        pick = self.random.choice
        if self.style == "large":
            first, size = pick((1, 1, 2, 3)), pick(self.sizes)
            shape, others = pick(
                (
                    ([first, size, 0], (50, 131, 256, 500, 1000, 2100)),
                    ([first, size, pick((7, 14, 23, 28)), 0], (7, 14, 28, 33, 56)),
                    ([first, pick((2, 4)), 0, pick((16, 40, 64))], (130, 257, 384, 500)),
                    ([0, size * pick((1, 4, 9))], (1, 2, 7, 64, 200)),
                    ([0, first, size], (1, 20, 65, 300)),
                )
            )
            changing = [shape.index(0)]
        elif self.style == "convolutional":
            shape = [pick((1, 1, 2)), pick(SIZES), *pick(([], [], [7], [12])), 0]
            changing, others = [len(shape) - 1], (9, 24, 41, 48, 67, 96, 150)
        else:
            rank = pick((3, 3, 3, 4, 2) if self.style == "timed" else (1, 2, 2, 3, 3, 3, 4, 4, 5))
            shape = [pick((1, 1, 2, 3) if rank - axis > 2 else SIZES) for axis in range(rank)]
            changing, others = [rank - 1], (24, 36, 41, 48, 60, 67, 96)
            if self.style != "timed":
                if self.chance(0.5):  # Many layers need fixed channels.
                    changing = self.random.sample(range(rank), min(rank, pick((1, 1, 2))))
                others = (*SIZES, 1, 6, 9, 15, 31, 64, 65, *[0] * (self.chance(0.15) * 8))
        is_static = self.is_static or (not self.is_over_time and self.chance(0.35))
        runs = [[pick(others) if a in changing else n for a, n in enumerate(shape)] for _ in "1234"]
        runs = [runs[0]] * 2 if is_static else runs[: 3 if self.style == "large" else 4]
        declared = [
            n if is_static or axis not in changing else ("T", "N")[changing.index(axis)]
            for axis, n in enumerate(runs[0])
        ]
        may_vary = self.style in ("small", "special") and not self.is_static
        dtypes = {"x": self.number_type() if may_vary and self.chance(0.3) else np.float32}
        if self.chance(0.4):
            dtypes = {"z": self.number_type() if self.chance(0.5) else np.float32, **dtypes}
        feeds = [{n: self.values(dtype, run) for n, dtype in dtypes.items()} for run in runs]
        return feeds, dict.fromkeys(dtypes, declared)

    def chance(self, probability):
        return self.random.random() < probability

    def values(self, dtype, shape):
        dtype = np.dtype(dtype)
        if dtype.kind == "b":
            return np.asarray(self.numbers.random(shape) < 0.5)
        if dtype.kind == "f":
            array, specials = np.asarray(self.numbers.standard_normal(shape), dtype), self.specials
        else:
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            array = np.asarray(self.numbers.integers(max(low, -9), 10, shape), dtype)
            specials = [low, low + 1, high, high - 1, high // 2 + 1] if self.specials else []
        if specials and self.chance(0.7):
            places = self.numbers.random(shape) < self.random.choice((0.02, 0.2, 0.6))
            array = np.where(places, self.numbers.choice(np.array(specials, dtype), shape), array)
        return array

    def families(self):
        everything = super().families()
        if self.style == "large":
            heavy = self.add_plain_conv, self.add_attention, self.add_matmul, self.add_dense
            everything += [self.add_short_time_transform] * 8 + [self.add_narrow_layer] * 20
            return everything + [*heavy] * 20 + [self.add_unary, self.add_binary] * 10
        if self.style == "convolutional":
            return everything + [self.add_plain_conv] * 2 * len(everything)
        # A few families, so that they meet one another.
        few = self.random.sample(everything, self.random.choice((4, 8, 20, len(everything))))
        return few + [self.add_function, self.add_arithmetic] * (len(few) // 8)

    def grow(self, family, x, shape):
        try:
            return family(x, shape)
        except (IndexError, TypeError, ValueError, ArithmeticError, defs.SchemaError):
            return None  # The family does not suit this shape or this opset.

    def evaluate(self, result):
        model = self.build([result])
        for node in model.graph.node:
            context = onnx.checker.C.CheckerContext()
            context.ir_version, context.opset_imports = model.ir_version, {"": self.opset}
            if not any(attribute.HasField("g") for attribute in node.attribute):
                onnx.checker.check_node(node, context)
        arrays = super().evaluate(result)
        return arrays if len({array.ndim for array in arrays}) == 1 else None

    def accepts(self, array):
        has_empty_feed = any(not feeds["x"].size for feeds in self.feeds)
        if array.size > self.most_elements or array.ndim > 6:
            return False
        if not array.size:
            return has_empty_feed or self.chance(0.2)
        return bool(self.specials) or array.dtype.kind != "f" or abs(array).max() < 1e3

    def node(self, op_type, *inputs, outputs=1, **attributes):
        """Takes the newest form of an operator, and writes the one of this opset."""
        newest, schema = defs.get_schema(op_type), defs.get_schema(op_type, self.opset)
        inputs = list(inputs)
        for slot, (formal, item) in enumerate(zip(newest.inputs, inputs, strict=False)):
            name = {"constant_value": "value", "K": "k"}.get(formal.name, formal.name)
            if name in schema.attributes and not isinstance(item, str):
                is_list = schema.attributes[name].type == defs.OpSchema.AttrType.INTS
                attributes[name] = np.ravel(item).tolist() if is_list else np.asarray(item).item()
                inputs[slot] = ""
        while inputs and isinstance(inputs[-1], str) and not inputs[-1]:
            inputs.pop()
        known = {n: item for n, item in attributes.items() if n in schema.attributes}
        return super().node(op_type, *inputs, outputs=outputs, **known)

    def constant(self, values):
        values = np.asarray(values)
        if self.chance(0.1):
            return super().node("Constant", value=numpy_helper.from_array(values))
        is_data = values.dtype.kind == "f" and math.prod(values.shape) > 8
        if is_data and not self.is_over_time and self.chance(0.04):
            return self.fed(values)
        return super().constant(values)

    def fed(self, values):
        """A further input, with the same value in each run."""
        name = self.name()
        self.declared[name] = values.shape
        self.arrays = {name: [values] * len(self.feeds), **self.arrays}
        for feeds in self.feeds:
            feeds[name] = values
        return name

    def subgraph(self, inputs, body):
        """`inputs` are pairs of a type and a shape. `body` takes their names and gives outputs."""
        outer, self.nodes = self.nodes, []
        try:
            declared = [
                helper.make_tensor_value_info(
                    self.name(), helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
                )
                for dtype, shape in inputs
            ]
            results = [self.node("Identity", y) for y in body(*(info.name for info in declared))]
            outputs = [onnx.ValueInfoProto(name=name) for name in results]
            return helper.make_graph(self.nodes, self.name(), declared, outputs)
        finally:
            self.nodes = outer
