"""Seeded random networks, for differential tests."""

import random

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support import noise, reference_session

SIZES = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 33)


class Network:
    """Grows a graph from the input "x", whose last axis may change between runs.

    A step is kept only if ONNX Runtime can run it on every one of the feeds.
    """

    opset = 19
    sizes = SIZES
    most_elements = 60_000

    def __init__(self, seed, steps=8):
        self.random = random.Random(seed)
        self.nodes, self.weights, self.count = [], [], 0
        self.feeds, self.declared = self.inputs(seed)
        self.arrays = {name: [feeds[name] for feeds in self.feeds] for name in self.declared}
        families = self.families()
        for _ in range(steps * 4):
            if len(self.arrays) < steps + len(self.declared):
                self.attempt(self.random.choice(families))
        names = list(self.arrays)
        extra = self.random.sample(names, min(len(names), self.random.choice((0, 1, 2))))
        self.model = self.build(dict.fromkeys([names[-1], *extra]))

    def inputs(self, seed):
        """The feeds of each run, and the declared shape of each input."""
        leading = [self.random.choice((1, 1, 2, 3))]
        leading += [self.random.choice(SIZES) for _ in range(self.random.choice((1, 1, 2)))]
        lengths = self.random.sample((6, 9, 16, 21, 35, 48), 3)
        feeds = [{"x": noise(*leading, length, seed=seed)} for length in lengths]
        return feeds, {"x": [*leading, "T"]}

    def families(self):
        return [getattr(self, name) for name in dir(self) if name.startswith("add_")]

    def shapes(self, x):
        return [array.shape for array in self.arrays[x]]

    def dtype(self, x):
        return self.arrays[x][0].dtype

    def attempt(self, family):
        marks = len(self.nodes), len(self.weights)
        names = list(self.arrays)
        source = names[-1] if self.random.random() < 0.7 else self.random.choice(names)
        # None stands for a size that changes with the input's length.
        shape = [n[0] if len(set(n)) == 1 else None for n in zip(*self.shapes(source), strict=True)]
        result = self.grow(family, source, shape)
        try:
            arrays = result and self.evaluate(result)
        except Exception:
            arrays = None
        if arrays and all(map(self.accepts, arrays)):
            self.arrays[result] = arrays
        else:
            del self.nodes[marks[0] :], self.weights[marks[1] :]

    def grow(self, family, x, shape):
        return family(x, shape) if shape else None

    def evaluate(self, result):
        session = reference_session(self.build([result]))
        return [session.run(None, feeds)[0] for feeds in self.feeds]

    def accepts(self, array):
        return 0 < array.size < self.most_elements and array.ndim < 6 and abs(array).max() < 1e3

    def declaration(self, name, shape=None):
        if name not in self.arrays:
            return onnx.ValueInfoProto(name=name)
        code = helper.np_dtype_to_tensor_dtype(self.dtype(name))
        return helper.make_tensor_value_info(name, code, shape)

    def build(self, outputs):
        inputs = [self.declaration(name, shape) for name, shape in self.declared.items()]
        results = list(map(self.declaration, outputs))
        graph = helper.make_graph(self.nodes, "network", inputs, results, self.weights)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def node(self, op_type, *inputs, outputs=1, **attributes):
        names = [item if isinstance(item, str) else self.constant(item) for item in inputs]
        results = [self.name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, names, results, **attributes))
        return results[0] if outputs == 1 else results

    def constant(self, values):
        self.weights.append(numpy_helper.from_array(np.asarray(values), self.name()))
        return self.weights[-1].name

    def normal(self, *shape, fan_in=1):
        return noise(*shape, seed=self.count) / np.float32(fan_in**0.5)

    def several(self, count, *choices):
        return [self.random.choice(choices) for _ in range(count)]

    def axis(self, shape):
        return self.random.randrange(len(shape))

    def twin(self, x):
        kind = self.shapes(x), self.dtype(x)
        return self.random.choice(
            [n for n in self.arrays if (self.shapes(n), self.dtype(n)) == kind]
        )

    def add_unary(self, x, shape):
        ops = ("Relu", "Tanh", "Sigmoid", "Erf", "Abs", "Neg", "Elu", "Softplus", "HardSwish")
        return self.node(self.random.choice(ops), x)

    def add_binary(self, x, shape):
        op = self.random.choice(("Add", "Mul", "Sub", "Max", "Min"))
        sizes = [size if size and self.random.random() < 0.5 else 1 for size in shape]
        return self.node(op, x, self.twin(x) if self.random.random() < 0.6 else self.normal(*sizes))

    def add_transpose(self, x, shape):
        return self.node("Transpose", x, perm=self.random.sample(range(len(shape)), len(shape)))

    def add_reshape(self, x, shape):
        axis = self.axis(shape)
        tail = shape[axis:]
        if None in tail[2:] or self.random.random() < 0.3:
            return self.node("Reshape", x, [0] * axis + [-1])
        head = [-1] if self.random.random() < 0.5 else [self.random.choice((1, 2, 3, 4)), -1]
        rest = tail[2:] if len(head) == 1 else tail[1:]
        return None if None in rest else self.node("Reshape", x, [0] * axis + head + rest)

    def add_slice(self, x, shape):
        step = self.random.choice((1, 1, 1, 2, 3, 5, -1, -2))
        ends = self.random.choice((0, 1, 2, -5)), self.random.choice((-1, -2, 5, 2**63 - 1))
        start, end = ends if step > 0 else (self.random.choice((-1, -2, 4)), -(2**63) + 1)
        return self.node("Slice", x, [start], [end], [self.axis(shape)], [step])

    def add_concat(self, x, shape):
        return self.node("Concat", x, self.twin(x), self.twin(x), axis=self.axis(shape))

    def add_gated_split(self, x, shape):
        left, right = self.node("Split", x, outputs=2, axis=self.axis(shape), num_outputs=2)
        return self.node("Mul", self.node("Tanh", left), self.node("Sigmoid", right))

    def add_pad(self, x, shape):
        mode = self.random.choice(("constant", "constant", "reflect", "edge"))
        margins = self.several(2 * len(shape), 0, 0, 0, 1, 2, *[-1] * (mode == "constant"))
        return self.node("Pad", x, margins, np.float32(0.5), mode=mode)

    def add_gather(self, x, shape):
        axis = self.axis(shape)
        size = shape[axis] or 3
        indices = [self.random.randrange(-size, size) for _ in range(self.random.choice((1, 2, 5)))]
        return self.node("Gather", x, indices, axis=axis)

    def add_tile(self, x, shape):
        return self.node("Tile", x, self.several(len(shape), 1, 1, 2))

    def add_update(self, x, shape):
        row = self.node("Tanh", self.node("Slice", self.twin(x), [0], [1], [0]))
        index = [[self.random.randrange(shape[0] or 2)]]
        return self.node("ScatterND", x, index, row, reduction=self.random.choice(("none", "add")))

    def add_reduce(self, x, shape):
        op = self.random.choice(("ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2"))
        result = self.node(op, x, sorted({self.axis(shape), self.axis(shape)}))
        return self.node("Sub", x, result) if self.random.random() < 0.6 else result

    def add_softmax(self, x, shape):
        return self.node(self.random.choice(("Softmax", "LogSoftmax")), x, axis=self.axis(shape))

    def add_cumsum(self, x, shape):
        flags = dict(zip(("reverse", "exclusive"), self.several(2, 0, 0, 1), strict=True))
        return self.node("CumSum", x, np.int64(self.axis(shape)), **flags)

    def add_matmul(self, x, shape):
        if len(shape) > 1 and (shape[-1] is None or self.random.random() < 0.3):
            perm = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
            return self.node("MatMul", x, self.node("Transpose", self.twin(x), perm=perm))
        depth = shape[-1] or 1
        return self.node(
            "MatMul", x, self.normal(depth, self.random.choice(self.sizes) * 3, fan_in=depth)
        )

    def window(self, rank):
        kernel = self.several(rank, 1, 2, 3, 5)
        pads = [self.random.randrange(size) for size in kernel * 2]
        return {"kernel_shape": kernel, "strides": self.several(rank, 1, 1, 2, 3), "pads": pads}

    def convolution(self, op_type, x, shape):
        if len(shape) not in (3, 4) or shape[1] is None:
            return None
        groups = self.random.choice([n for n in (1, 1, 1, 2, shape[1]) if shape[1] % n == 0])
        depth = shape[1] // groups
        filters = self.random.choice(self.sizes if groups <= 2 else (1, 1, 2))
        window = self.window(len(shape) - 2)
        window["dilations"] = self.several(len(shape) - 2, 1, 1, 1, 2)
        channels = (filters * groups, depth) if op_type == "Conv" else (shape[1], filters)
        weights = self.normal(*channels, *window["kernel_shape"], fan_in=3 * depth)
        return self.node(op_type, x, weights, self.normal(filters * groups), group=groups, **window)

    def add_conv(self, x, shape):
        return self.convolution("Conv", x, shape)

    add_another_conv = add_conv

    def add_conv_transpose(self, x, shape):
        return self.convolution("ConvTranspose", x, shape)

    def add_pool(self, x, shape):
        if len(shape) not in (3, 4):
            return None
        window = self.window(len(shape) - 2) | {"ceil_mode": self.random.choice((0, 1))}
        # For a window wider than its input, ONNX Runtime rounds the length the wrong way.
        sizes = np.min(self.shapes(x), axis=0)[2:]
        if (sizes < window["kernel_shape"]).any():
            return None
        if self.random.random() < 0.5:
            return self.node("MaxPool", x, **window)
        return self.node("AveragePool", x, count_include_pad=self.random.choice((0, 1)), **window)

    def add_resize(self, x, shape):
        scales = np.float32([1] * (len(shape) - 1) + [self.random.choice((2, 3, 0.5, 1.5))])
        return self.node("Resize", x, "", scales, mode=self.random.choice(("nearest", "linear")))

    def add_recurrence(self, x, shape):
        if len(shape) != 3 or shape[2] is None:
            return None
        op, gates = self.random.choice((("RNN", 1), ("GRU", 3), ("LSTM", 4)))
        direction = self.random.choice(("forward", "reverse", "bidirectional"))
        count, units = 1 + (direction == "bidirectional"), self.random.choice(self.sizes)
        weights = [self.normal(count, gates * units, n, fan_in=4 * n) for n in (shape[2], units)]
        extra = {"linear_before_reset": self.random.choice((0, 1))} if op == "GRU" else {}
        bias = self.normal(count, 2 * gates * units)
        results = self.node(
            op, x, *weights, bias, outputs=2, hidden_size=units, direction=direction, **extra
        )
        return self.random.choice(results)

    def __str__(self):
        return "\n".join(onnx.printer.to_text(node) for node in self.model.graph.node)
