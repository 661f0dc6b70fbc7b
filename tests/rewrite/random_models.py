"""Random graphs, rich in the chains that the rules look for."""

import random

import numpy as np
import onnx
from onnx import helper, numpy_helper

_OPEN = 7  # The size of the symbolic axis while a graph is built. No other size is its multiple.


class _Maker:
    """Tracks each value by an array of its shape. Only the axis of size 7 is symbolic."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.opset = self.random.choice([11, 13, 15, 18, 21])
        self.nodes, self.weights, self.shapes = [], [], {}

    def constant(self, array, dtype=np.int64):
        self.weights.append(
            numpy_helper.from_array(np.array(array, dtype), f"w{len(self.weights)}")
        )
        return self.weights[-1].name

    def noise(self, *shape):
        return self.constant(self.numbers.standard_normal(shape), np.float32)

    def add(self, op_type, inputs, shape=None, **attributes):
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        if shape is not None:
            self.shapes[name] = tuple(shape)
        return name

    def with_axes(self, op_type, x, axes, shape, since=13, **attributes):
        if self.opset < since:
            return self.add(op_type, [x], shape, axes=axes, **attributes)
        return self.add(op_type, [x, self.constant(axes)], shape, **attributes)

    def axis(self, shape, fixed=True):
        axes = [axis for axis, size in enumerate(shape) if size % _OPEN or not fixed]
        return self.random.choice(axes) - self.random.choice([0, len(shape)]) if axes else None

    def twin(self, x):
        return self.random.choice([name for name, s in self.shapes.items() if s == self.shapes[x]])

    def unary(self, x, shape):
        self.add(self.random.choice(["Relu", "Neg", "Abs", "Tanh", "Identity"]), [x], shape)

    def clip(self, x, shape):
        bounds = sorted(self.random.sample([-2, -0.5, 0, 0.25, 1], 2))
        self.add("Clip", [x, *(self.constant(n, np.float32) for n in bounds)], shape)

    def binary(self, x, shape):
        operands = self.random.sample([x, self.twin(x)], 2)
        self.add(self.random.choice(["Add", "Sub", "Mul", "Max"]), operands, shape)

    def affine(self, x, shape):
        sizes = [n if n % _OPEN and self.random.random() < 0.4 else 1 for n in shape]
        sizes = sizes[self.random.randint(0, len(sizes)) :]
        number = self.random.choice([0, 1, None, None, None])
        other = self.noise(*sizes) if number is None else self.constant(np.full(sizes, number), "f")
        operands = [x, other] if self.random.random() < 0.7 else [other, x]
        self.add(self.random.choice(["Add", "Sub", "Mul"]), operands, shape)

    def cast(self, x, shape):
        back = self.add("Cast", [self.add("Cast", [x], to=self.random.choice([1, 11]))], to=1)
        self.add("Neg", [back], shape)  # ONNX Runtime loses such casts if a branch reads them.

    def transpose(self, x, shape):
        perm = self.random.sample(range(len(shape)), len(shape))
        for source in {x: None, self.twin(x): None} if shape else ():
            self.add("Transpose", [source], [shape[axis] for axis in perm], perm=perm)

    def unsqueeze(self, x, shape):
        axis = self.random.randint(0, len(shape))
        for source in {x: None, self.twin(x): None} if len(shape) < 5 else ():
            self.with_axes("Unsqueeze", source, [axis], (*shape[:axis], 1, *shape[axis:]))

    def squeeze(self, x, shape):
        if 1 in shape:
            axis = self.random.choice([axis for axis, size in enumerate(shape) if size == 1])
            self.with_axes("Squeeze", x, [axis], shape[:axis] + shape[axis + 1 :])

    def reshape(self, x, shape):
        if len(shape) < 2:
            return
        axis = self.random.randrange(len(shape) - 1)
        pair = self.random.choice([[shape[axis] * shape[axis + 1]], [shape[axis + 1], shape[axis]]])
        new = [*shape[:axis], *pair, *shape[axis + 2 :]]
        target = self.constant([n if n % _OPEN else -1 for n in new])
        if _OPEN in shape and _OPEN in new and self.random.random() < 0.6:
            sizes = self.add("Shape", [self.twin(x)])
            size = self.add("Gather", [sizes, self.constant(shape.index(_OPEN))])
            size = self.with_axes("Unsqueeze", size, [0], None)
            parts = [size if n == _OPEN else self.constant([n]) for n in new]
            target = self.add("Concat", parts, axis=0)
        self.add("Reshape", [x, target], new)

    def slice(self, x, shape):
        if (axis := self.axis(shape)) is None:
            return
        size, step = shape[axis], self.random.choice([1, 1, 1, 2, -1])
        cut = self.random.randint(-size, size)
        for start, end in [(0, cut), (cut, 99)] if step > 0 else [(cut % size, -99)]:
            new = list(shape)
            new[axis] = len(range(size)[start:end:step])
            if new[axis] % _OPEN:
                lists = [self.constant([n]) for n in (start, end, axis, step)]
                self.add("Slice", [x, *lists], new)

    def gather(self, x, shape):
        if (axis := self.axis(shape)) is not None:
            sizes = self.random.choice([(), (1,), (2,)])
            indices = self.numbers.integers(-shape[axis], shape[axis], sizes)
            new = np.empty(shape).take(indices, axis).shape
            self.add("Gather", [x, self.constant(indices)], new, axis=axis)

    def concat(self, x, shape):
        if (axis := self.axis(shape)) is not None and shape[axis] < 20:
            new = np.concatenate([np.empty(shape)] * 2, axis).shape
            self.add("Concat", [x, self.twin(x)], new, axis=axis)

    def scatter(self, x, shape):
        for _ in range(self.random.randint(1, 3) if shape and shape[0] % _OPEN else 0):
            row, other = (self.constant([self.random.randrange(shape[0])]) for _ in range(2))
            update = self.add("Gather", [self.twin(x), other], (1, *shape[1:]))
            rows = self.add("Reshape", [row, self.constant([1, 1])])
            x = self.add("ScatterND", [x, rows, update], shape)

    def mean(self, x, shape):
        if (axis := self.axis(shape, fixed=False)) is not None:
            keep = self.random.randint(0, 1)
            new = np.zeros(shape).sum(axis, keepdims=bool(keep)).shape
            self.with_axes("ReduceMean", x, [axis], new, since=18, keepdims=keep)

    def matmul(self, x, shape):
        if shape and shape[-1] % _OPEN:
            self.add("MatMul", [x, self.noise(shape[-1], 3)], (*shape[:-1], 3))

    def conv(self, x, shape):
        if len(shape) == 3 and shape[1] % _OPEN:
            padded = self.add("Pad", [x, self.constant([0, 0, 1, 0, 0, 0])])
            bias = [self.noise(2)] * self.random.randint(0, 1)
            inputs = [padded, self.noise(2, shape[1], 3), *bias]
            self.add("Conv", inputs, (shape[0], 2, shape[2]), pads=[0, 1])

    def batch_norm(self, x, shape):
        if len(shape) > 1 and shape[1] % _OPEN:
            variance = self.constant(self.numbers.random(shape[1]) + 0.5, np.float32)
            stored = [self.noise(shape[1]) for _ in range(3)]
            self.add("BatchNormalization", [x, *stored, variance], shape)

    def branch(self, x, shape):
        def body(op_type):
            name = f"{op_type}{len(self.nodes)}"
            node = helper.make_node(op_type, [self.twin(x)], [name])
            return helper.make_graph([node], name, [], [_declared(name, [None] * len(shape))])

        condition = self.random.choice(["p", self.constant(True, bool)])
        self.add("If", [condition], shape, then_branch=body("Neg"), else_branch=body("Identity"))


_STEPS = [
    *(_Maker.unary, _Maker.clip, _Maker.cast, _Maker.gather, _Maker.scatter, _Maker.mean),
    *(_Maker.matmul, _Maker.conv, _Maker.batch_norm, _Maker.branch, _Maker.concat),
    *(_Maker.binary, _Maker.affine, _Maker.transpose, _Maker.reshape) * 2,
    *(_Maker.unsqueeze, _Maker.squeeze, _Maker.slice),
]


def _declared(name, shape):
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)


def random_model(seed):
    maker = _Maker(seed)
    choose = maker.random
    shape = [choose.choice([1, 2, 3, 4]) for _ in range(choose.randint(2, 4))]
    if choose.random() < 0.5:
        shape[choose.randrange(len(shape))] = _OPEN
    maker.shapes = {"x": tuple(shape), "z": tuple(shape)}
    steps = choose.sample(_STEPS, choose.randint(3, len(_STEPS)))
    for _ in range(choose.randint(4, 24)):
        names = list(maker.shapes)
        x = names[-1] if choose.random() < 0.8 else choose.choice(names)
        choose.choice(steps)(maker, x, maker.shapes[x])
    names = list(maker.shapes)
    outputs = dict.fromkeys([names[-1], *choose.sample(names, choose.randint(0, 2))])
    inputs = [_declared(name, ["N" if n == _OPEN else n for n in shape]) for name in "xz"]
    graph = helper.make_graph(
        maker.nodes,
        "random",
        [*inputs, helper.make_tensor_value_info("p", onnx.TensorProto.BOOL, [])],
        [_declared(name, [None] * len(maker.shapes[name])) for name in outputs],
        maker.weights,
    )
    return helper.make_model(
        graph, ir_version=10, opset_imports=[helper.make_opsetid("", maker.opset)]
    )
