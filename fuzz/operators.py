"""Steps of a random graph that compute element by element, move data or index it.

Each takes a value and its shape, with None for a size that changes. A step that does not suit them
may fail in any way: the graph then tries another.
"""

import numpy as np
from onnx import helper, numpy_helper

_TYPES = ("f4", "f4", "f4", "f8", "i8", "i8", "i4", "i4", "i2", "i1", "u1", "u2", "u4", "u8", "?")
_UNARY = {
    "f": "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Gelu HardSwish Identity "
    "IsInf IsNaN Log Mish Neg Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Softsign Sqrt "
    "Tan Tanh Celu Elu HardSigmoid LeakyRelu Selu Shrink ThresholdedRelu Swish Dropout",
    "i": "Abs Neg Sign BitwiseNot Relu Identity",
    "u": "Abs Sign BitwiseNot",
    "b": "Not",
}
_COMMON = "Add Sub Mul Div Max Min Mod Equal Less LessOrEqual Greater GreaterOrEqual "
_BINARY = {
    "f": _COMMON + "Add Sub Mul Div Pow PRelu Sum Mean",
    "i": _COMMON + "BitwiseAnd BitwiseOr BitwiseXor",
    "u": _COMMON + "BitwiseAnd BitwiseOr BitwiseXor",
    "b": "And Or Xor Equal",
}
_REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")
_END = 2**63 - 1


class Operators:
    def pick(self, *choices):
        return self.random.choice(choices)

    def flags(self, *names):
        return {name: self.pick(0, 1) for name in names}

    def number_type(self):
        return np.dtype(self.pick(*_TYPES))

    def signed_axis(self, shape):
        return self.axis(shape) - len(shape) * (self.opset >= 11 and self.chance(0.4))

    def least(self, x):
        return np.min(self.shapes(x), axis=0).tolist()

    def number(self, x, value):
        return np.array(value, self.dtype(x))

    def cast(self, x, dtype):
        return self.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def partner(self, x, shape):
        """Something that broadcasts against `x`."""
        if self.chance(0.45):
            return self.twin(x)
        sizes = [size if size and self.chance(0.5) else 1 for size in shape]
        sizes = sizes[self.random.randint(0, len(sizes)) :]
        if self.chance(0.3):
            return np.full(sizes, self.pick(0, 1, 1, 2, 3, 0.5), self.dtype(x))
        return self.values(self.dtype(x), sizes)

    def add_function(self, x, shape):
        op = self.pick(*_UNARY[self.dtype(x).kind].split())
        if op in ("Log", "Sqrt", "Acosh") and not self.specials:
            x = self.node("Add", self.node("Abs", x), self.number(x, 1))
        if op in ("Acos", "Asin", "Atanh") and not self.specials:
            x = self.node("Softsign", x)
        names = ("alpha", "beta", "gamma", "bias", "lambd")
        attributes = {name: self.pick(0.1, 0.5, 1.0, 2.0) for name in names if self.chance(0.5)}
        attributes |= self.flags("detect_negative", "detect_positive")
        return self.node(op, x, approximate=self.pick("none", "tanh"), **attributes)

    def add_arithmetic(self, x, shape):
        op, kind = self.pick(*_BINARY[self.dtype(x).kind].split()), self.dtype(x).kind
        operands = self.random.sample([x, self.partner(x, shape)], 2)
        if op in ("Div", "Mod") and kind != "f":
            divisors = self.several(shape[-1] or 1, 1, 2, 3, 7, 8, *[-2, -5] * (kind == "i"))
            operands = [x, self.number(x, self.pick(divisors, divisors[0]))]
        if op == "PRelu":
            operands = [x, self.partner(x, shape)]
        if op == "Pow":
            operands = [x, self.number(x, self.pick(0, 1, 2, 2, 3, -1, -2, 0.5, -0.5, 1.5))]
        if op in ("Max", "Min", "Sum", "Mean") and self.chance(0.4):
            operands.append(self.partner(x, shape))
        return self.node(op, *operands, fmod=int(kind == "f" or self.chance(0.5)))

    def add_shift(self, x, shape):
        dtype = np.dtype(self.pick("u1", "u4", "u8"))
        amount = dtype.type(self.random.randrange(8 * dtype.itemsize))
        x = self.cast(self.node("Abs", x), dtype)
        return self.node("BitShift", x, amount, direction=self.pick("LEFT", "RIGHT"))

    def add_cast(self, x, shape):
        if self.chance(0.15):
            return self.cast(self.cast(x, np.float16), np.float32)
        return self.cast(x, self.number_type() if self.dtype(x) == np.float32 else np.float32)

    def add_clip(self, x, shape):
        bounds = [self.number(x, self.pick(0, 0.5, 1, 6)) * sign for sign in (-1, 1)]
        return self.node("Clip", x, *(self.pick(n, n, "") for n in bounds))

    def add_where(self, x, shape):
        mask = self.node(self.pick("Less", "Greater"), x, self.partner(x, shape))
        mask = self.pick(mask, mask, self.values(bool, [size or 1 for size in shape]))
        return self.node("Where", mask, *self.random.sample([x, self.partner(x, shape)], 2))

    def add_any_reduction(self, x, shape):
        axes = self.random.sample(range(len(shape)), self.random.randint(1, len(shape)))
        op = "Reduce" + self.pick(*_REDUCTIONS)
        return self.node(op, x, self.pick(axes, axes, [-1], ""), **self.flags("keepdims"))

    def add_arg(self, x, shape):
        flags = self.flags("keepdims", "select_last_index")
        op = self.pick("ArgMax", "ArgMin", "Hardmax")
        return self.node(op, x, axis=self.signed_axis(shape), **flags)

    def add_top(self, x, shape):
        axis = self.signed_axis(shape)
        count = self.random.randint(1, self.least(x)[axis])
        return self.pick(
            *self.node("TopK", x, [count], outputs=2, axis=axis, **self.flags("largest"))
        )

    def add_unit_axis(self, x, shape):
        if 1 in shape and self.chance(0.6):
            return self.node("Squeeze", x, [shape.index(1)])
        return self.node("Unsqueeze", x, [self.random.randint(0, len(shape))])

    def add_flatten(self, x, shape):
        return self.node("Flatten", x, axis=self.random.randint(0, len(shape)))

    def add_expand(self, x, shape):
        sizes = [self.pick(1, 2, 5) if size == 1 else 1 for size in shape]
        return self.node("Expand", x, [self.pick(1, 3)] * self.pick(0, 1) + sizes or [2])

    def add_box(self, x, shape):
        axes = self.random.sample(range(len(shape)), self.random.randint(1, len(shape)))
        starts = self.several(len(axes), 0, 0, 1, 2, -1, -3, -20, 9, _END)
        ends = self.several(len(axes), _END, _END, -1, -2, 3, 16, 40, -_END)
        steps = self.several(len(axes), 1, 1, 1, 2, -1)
        # Going backward, ONNX Runtime takes the largest end for the smallest.
        ends = [
            end * step if end == _END and step < 0 else end
            for end, step in zip(ends, steps, strict=True)
        ]
        return self.node("Slice", x, starts, ends, axes, steps)

    def add_split(self, x, shape):
        axis = self.signed_axis(shape)
        cut = self.random.randint(0, shape[axis])
        parts = self.node("Split", x, [cut, shape[axis] - cut], outputs=2, axis=axis)
        return self.pick(*parts, self.node("Concat", *parts[::-1], axis=axis))

    def add_join(self, x, shape):
        axis = self.signed_axis(shape)
        sizes = list(shape)
        sizes[axis] = self.pick(0, 1, 3, 16)
        parts = [x, self.values(self.dtype(x), sizes), self.twin(x)]
        return self.node("Concat", *self.random.sample(parts, self.pick(2, 3)), axis=axis)

    def add_margins(self, x, shape):
        mode = self.pick("constant", "edge", "reflect", *["wrap"] * (self.opset >= 19))
        most = [9 if mode == "constant" else min(n - 1, 9) for n in self.least(x)] * 2
        margins = [self.random.randint(0, n) * self.chance(0.4) for n in most]
        return self.node("Pad", x, margins, self.number(x, self.pick(0, 0, 3)), mode=mode)

    def add_blocks(self, x, shape):
        op, mode = self.pick("DepthToSpace", "SpaceToDepth"), self.pick("DCR", "CRD")
        size = self.pick(2, 2, 3)
        repeats = [1, size * size, 1, 1] if op == "DepthToSpace" else [1, 1, size, size]
        return self.node(op, self.node("Tile", x, repeats), blocksize=size, mode=mode)

    def add_triangle(self, x, shape):
        return self.node("Trilu", x, np.int64(self.pick(0, 0, 1, -2, 7)), **self.flags("upper"))

    def add_lookup(self, x, shape):
        axis = self.signed_axis(shape)
        size = self.least(x)[axis]
        indices = self.numbers.integers(-size, size, self.pick((), (3,), (2, 4), (17,)))
        indices = np.asarray(indices, self.pick(np.int32, np.int64))
        is_fed = not self.is_over_time and self.chance(0.4)
        return self.node("Gather", x, self.fed(indices) if is_fed else indices, axis=axis)

    def add_embedding(self, x, shape):
        best = self.node("ArgMax", x, axis=len(shape) - 1, keepdims=0)
        if self.chance(0.3):
            return self.node(
                "OneHot", best, np.int64(5), np.float32([-1, 2]), axis=self.pick(0, -1)
            )
        return self.node("Gather", self.normal(shape[-1], self.pick(*self.sizes)), best)

    def add_elements(self, x, shape):
        axis, sizes = self.signed_axis(shape), self.least(x)
        order = self.numbers.random(sizes).argsort(axis)
        indices = order.take(range(self.random.randint(1, sizes[axis])), axis)
        if self.chance(0.5):
            return self.node("GatherElements", x, indices - self.pick(0, sizes[axis]), axis=axis)
        reduction = self.pick("none", "add", "mul", *["max", "min"] * (self.opset >= 18))
        if reduction != "none" and self.opset >= 16:
            indices //= 2
        updates = self.values(self.dtype(x), indices.shape)
        return self.node("ScatterElements", x, indices, updates, axis=axis, reduction=reduction)

    def add_rows(self, x, shape):
        depth = self.random.randint(1, len(shape))
        places = [[self.random.randrange(n) for n in self.least(x)[:depth]] for _ in range(4)]
        indices = self.numbers.permutation(np.unique(places, axis=0))
        if self.chance(0.4):
            return self.node("GatherND", x, indices)
        updates = self.node("GatherND", self.twin(x), indices[::-1])
        return self.node("ScatterND", x, indices, updates, reduction=self.pick("none", "add"))

    def add_reversal(self, x, shape):
        time = self.pick(0, 1)
        lengths = self.numbers.integers(1, self.least(x)[time] + 1, shape[1 - time] + 0)
        return self.node("ReverseSequence", x, lengths, time_axis=time, batch_axis=1 - time)

    def add_selection(self, x, shape):
        """The shape of the result depends on the data."""
        mask = self.node("Greater", x, self.partner(x, shape))
        if self.chance(0.3):
            return self.node("NonZero", mask)
        if self.chance(0.4):
            return self.pick(*self.node("Unique", x, outputs=4, **self.flags("sorted")))
        return self.node("Compress", x, self.node("Reshape", mask, [-1]))

    def add_shape_arithmetic(self, x, shape):
        axis = self.axis(shape)
        size = self.node("Gather", self.node("Shape", x), [axis])
        part = self.node(self.pick("Div", "Sub", "Mod", "Min"), size, [self.pick(2, 3, 5)])
        return self.node("Slice", x, *self.pick(([0], part), (part, size)), [axis])

    def add_positions(self, x, shape):
        size = self.node("Gather", self.node("Shape", x), np.int64(len(shape) - 1))
        ramp = self.node("Range", np.int64(0), size, np.int64(1))
        ramp = self.pick(ramp, self.node("Mod", ramp, np.int64(3)), self.node("Size", x))
        return self.node("Add", x, self.cast(ramp, self.dtype(x)))

    def add_filled(self, x, shape):
        value = numpy_helper.from_array(self.values(self.dtype(x), [1]))
        filled = self.node("ConstantOfShape", self.node("Shape", x), value=value)
        if len(shape) == 2 and self.chance(0.5):
            filled = self.node("EyeLike", x, k=self.pick(0, 1, -2))
        return self.node(self.pick("Add", "Mul", "Concat"), x, filled, axis=self.axis(shape))

    def add_branch(self, x, shape):
        first = self.node("Gather", self.node("Reshape", x, [-1]), np.int64(0))
        size = self.node("Size", x)
        test = self.pick((first, self.number(x, 0)), (size, np.int64(self.arrays[x][0].size)))
        condition = self.node("Greater", *test)
        steps = self.add_binary, self.add_unary, self.add_softmax, lambda x, _: self.twin(x)
        branches = {
            name: self.subgraph([], lambda: [self.pick(*steps)(x, shape)])
            for name in ("then_branch", "else_branch")
        }
        return self.node("If", condition, **branches)

    def add_loop(self, x, shape):
        def body(_, go, a, b):
            mixed = self.node("Tanh", self.node(self.pick("Add", "Mul"), a, self.twin(x)))
            turned = self.node("Softmax", b, axis=self.axis(shape))
            return [go, *(self.pick(a, b, mixed, mixed, turned) for _ in range(3))]

        state = (self.dtype(x), [None] * len(shape))
        graph = self.subgraph([(np.int64, []), (bool, []), state, state], body)
        trips = np.int64(self.pick(1, 2, 3, 6))
        return self.pick(
            *self.node("Loop", trips, np.array(True), x, self.twin(x), outputs=3, body=graph)
        )

    def add_scan(self, x, shape):
        axis = self.axis(shape)
        rest = shape[:axis] + shape[axis + 1 :]

        def body(state, frame):
            if rest and self.chance(0.6):
                frame = self.node("MatMul", frame, self.normal(rest[-1], rest[-1], fan_in=rest[-1]))
            decayed = self.node("Mul", state, np.float32(0.5))
            new = self.node("Tanh", self.node(self.pick("Add", "Max"), decayed, frame))
            return [new, self.pick(new, state, self.node("Sub", new, frame))]

        graph = self.subgraph([(np.float32, rest)] * 2, body)
        axes = {"scan_input_axes": [axis], "scan_output_axes": [self.axis(shape)]}
        axes |= {f"scan_{side}_directions": [self.pick(0, 0, 1)] for side in ("input", "output")}
        start = self.normal(*rest)
        return self.pick(
            *self.node("Scan", start, x, outputs=2, body=graph, num_scan_inputs=1, **axes)
        )
