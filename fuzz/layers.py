"""Steps of a random graph that are layers of a network. `operators.py` says what a step is."""

import numpy as np
from onnx import TensorProto, helper

_COORDINATES = ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
_CODES = (
    *((TensorProto.INT8, -128, 128), (TensorProto.UINT8, 0, 256)),
    *((TensorProto.INT4, -8, 8), (TensorProto.UINT4, 0, 16)),
)
_EINSUMS = {
    2: ("ab,cb->ac", "ab,ac->bc", "ab,ab->a", "ab,ab->"),
    3: ("abc,adc->abd", "abc,abd->dca", "abc,abc->cb", "...c,...c->..."),
    4: ("abcd,abed->abce", "abcd,aecd->abe", "abcd,abcd->db"),
}


class Layers:
    def positive(self, *shape):
        return np.asarray(abs(self.normal(*shape)) + np.float32(0.3))

    def add_plain_conv(self, x, shape):
        """The forms that networks use most, and that have fast paths."""
        rank, taps = len(shape) - 2, self.pick(1, 2, 3, 3, 3, 3, 4, 5, 7, 9)
        groups = self.pick(1, 1, 1, shape[1])
        filters, depth = self.pick(*self.sizes) if groups == 1 else groups, shape[1] // groups
        weights = self.normal(filters, depth, *[taps] * rank, fan_in=depth * taps**rank)
        if self.chance(0.15):
            weights *= self.numbers.random((filters, depth, *[1] * rank)) < 0.2
        elif self.chance(0.15):  # Taps, channels or filters of very different sizes.
            sizes = np.where(np.arange(weights.ndim) == self.axis(weights.shape), weights.shape, 1)
            weights *= self.numbers.choice(np.float32([0, 1e-6, 1, 1, 1]), sizes)
        elif self.chance(0.1):
            weights = (weights * depth**0.5).round()
        padding = self.pick(
            {"pads": [taps // 2] * 2 * rank},
            {"pads": [taps - 1] * rank + [0] * rank},
            {"auto_pad": self.pick("SAME_UPPER", "SAME_LOWER", "VALID")},
        )
        bias = self.pick("", self.normal(filters))
        strides = [self.pick(1, 1, 1, 2)] * rank
        if "pads" in padding and self.chance(0.3):
            padding["dilations"] = [self.pick(1, 2, 3) for _ in range(rank)]
        if self.chance(0.2):
            weights = weights.astype(np.float16).astype(weights.dtype)
        return self.node("Conv", x, weights, bias, group=groups, strides=strides, **padding)

    def add_short_time_transform(self, x, shape):
        """The channels in turn as one signal, through a short-time transform and perhaps back."""
        length = self.pick(256, 320, 400, 512)
        waves = np.fft.rfft(np.diag(np.hanning(length))).T / length**0.5
        basis = np.vstack([waves.real, waves.imag])[:, None].astype(self.dtype(x))
        signal = self.node("Reshape", x, np.array([0, 1, -1]))
        strides = [self.pick(100, 128, 256)]
        spectra = self.node("Conv", signal, basis, strides=strides, pads=[length // 2] * 2)
        if self.chance(0.5):
            return spectra
        return self.node("ConvTranspose", spectra, basis, strides=strides)

    def add_dense(self, x, shape):
        size, flags = self.pick(*self.sizes), self.flags("transA", "transB")
        if len(shape) != 2:
            product = self.node("MatMul", self.normal(size, shape[-2], fan_in=shape[-2]), x)
            return self.node("Add", product, self.normal(size, 1))
        depth = shape[1 - flags["transA"]]
        weights = self.normal(depth, size, fan_in=depth)
        bias = self.normal(*self.pick((size,), (1, size), (1,)))
        scales = {name: self.pick(1.0, 1.0, 0.5, -2.0) for name in ("alpha", "beta")}
        return self.node(
            "Gemm", x, weights.T if flags["transB"] else weights, bias, **flags, **scales
        )

    def add_vector_product(self, x, shape):
        return self.node(
            "MatMul", x, self.values(self.dtype(x), self.pick(shape[-1:], [shape[-1], 5]))
        )

    def add_einsum(self, x, shape):
        equation = self.pick(*_EINSUMS.get(len(shape), ()))
        return self.node("Einsum", x, self.twin(x), equation=equation)

    def add_attention(self, x, shape):
        rank = len(shape)
        if max(sizes[-2] * np.prod(sizes[:-1]) for sizes in self.shapes(x)) > 4_000_000:
            return None
        if self.opset >= 23 and rank == 4 and self.chance(0.5):
            return self.node("Attention", x, self.twin(x), self.twin(x), **self.flags("is_causal"))
        keys = self.node("Transpose", self.twin(x), perm=[*range(rank - 2), rank - 1, rank - 2])
        scale = np.float32((shape[-1] or 64) ** -0.5)
        scores = self.node("Mul", self.node("MatMul", x, keys), scale)
        if self.chance(0.4):
            hidden = np.float32(self.pick(-np.inf, -1e4))
            everywhere = self.node("Expand", hidden, self.node("Shape", scores))
            scores = self.node("Add", scores, self.node("Trilu", everywhere, np.int64(1)))
        return self.node("MatMul", self.node("Softmax", scores, axis=rank - 1), self.twin(x))

    def add_channel_norm(self, x, shape):
        op = self.pick("Batch", "Batch", "Instance", *["Group"] * (self.opset >= 21))
        stored = [self.normal(shape[1]), self.positive(shape[1])] * (2 if op == "Batch" else 1)
        epsilon, groups = self.pick(1e-5, 1e-2), self.pick(1, 2, shape[1])
        return self.node(f"{op}Normalization", x, *stored, epsilon=epsilon, num_groups=groups)

    def add_layer_norm(self, x, shape):
        axis = self.pick(-1, -1, self.signed_axis(shape))
        scale = self.normal(*shape[axis:])
        if self.opset >= 17:
            op = self.pick("Layer", "Layer", *["RMS"] * (self.opset >= 23))
            bias = [scale + 1] * (op == "Layer" and self.chance(0.6))
            return self.node(f"{op}Normalization", x, scale, *bias, axis=axis)
        centred = self.node("Sub", x, self.node("ReduceMean", x, [axis]))
        variance = self.node("ReduceMean", self.node("Pow", centred, np.float32(2)), [axis])
        deviation = self.node("Sqrt", self.node("Add", variance, np.float32(1e-5)))
        return self.node("Mul", self.node("Div", centred, deviation), scale)

    def add_other_norm(self, x, shape):
        op = self.pick(
            "LpNormalization", "LRN", "GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"
        )
        size, axis = self.pick(1, 3, 5), self.signed_axis(shape)
        return self.node(op, x, p=self.pick(1, 2), axis=axis, size=size, alpha=0.5)

    def add_any_pool(self, x, shape):
        rank = len(shape) - 2
        window = self.window(rank) | {"dilations": self.several(rank, 1, 1, 2)}
        reach = (np.array(window["kernel_shape"]) - 1) * window["dilations"]
        if (reach >= self.least(x)[2:]).any():
            return None
        if self.chance(0.3) and min(np.subtract(window["kernel_shape"], window["strides"])) >= 0:
            del window["pads"], window["dilations"]
            window["auto_pad"] = self.pick("SAME_UPPER", "SAME_LOWER", "VALID")
        op = self.pick("MaxPool", "AveragePool", "LpPool", "indices")
        if op == "indices":
            return self.node("MaxPool", x, outputs=2, **window)[1]
        return self.node(op, x, p=self.pick(1, 2), **self.flags("count_include_pad"), **window)

    def add_any_resize(self, x, shape):
        scales = [1] * (len(shape) - 2) + self.several(2, 1, 2, 2, 0.5, 4, 0.75, 1.5)
        sizes = [*shape[:-2], *self.several(2, 1, 4, 7, 16)]
        is_sized = None not in sizes and self.opset >= 13 and self.chance(0.4)
        if self.opset < 11:
            return self.node("Upsample", x, np.float32(scales), mode="nearest")
        return self.node(
            "Resize",
            x,
            "" if self.opset >= 13 else np.float32([]),
            *(("", sizes) if is_sized else (np.float32(scales),)),
            mode=self.pick("nearest", "linear", "cubic"),
            nearest_mode=self.pick(*_ROUNDINGS),
            coordinate_transformation_mode=self.pick(*_COORDINATES),
        )

    def add_sampling(self, x, shape):
        grid = self.normal(shape[0], self.pick(1, 5), self.pick(3, 17), 2)
        mode = self.pick("linear", "cubic", "nearest")
        mode = "bi" + mode if self.opset < 20 and mode != "nearest" else mode
        padding, flags = self.pick("zeros", "border", "reflection"), self.flags("align_corners")
        return self.node("GridSample", x, grid, mode=mode, padding_mode=padding, **flags)

    def add_started_recurrence(self, x, shape):
        (op, gates), units = self.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4)), self.pick(*self.sizes)
        perm = self.pick((0, 1, 2), (2, 0, 1))
        steps, batch, width = (shape[axis] for axis in perm)
        direction = self.pick("forward", "forward", "reverse", "bidirectional")
        count = 1 + (direction == "bidirectional")
        weights = [self.normal(count, gates * units, n, fan_in=4 * n) for n in (width, units)]
        lengths = ""
        if self.chance(0.3):
            lengths = self.numbers.integers(1, (steps or 1) + 1, batch + 0).astype(np.int32)
        starts = [self.normal(count, batch, units)]
        if op == "LSTM":
            starts += [starts[0] / 2, self.pick("", self.normal(count, 3 * units))]
        attributes = {"clip": 0.5} if self.chance(0.2) else {}
        attributes |= {"hidden_size": units, "direction": direction}
        attributes |= self.flags("linear_before_reset")
        x = self.node("Transpose", x, perm=perm)
        results = self.node(op, x, *weights, "", lengths, *starts, outputs=2, **attributes)
        return self.pick(*results, results[0])

    def quantized(self, x):
        grid = np.float32(self.pick(1 / 16, 0.03)), np.uint8(self.pick(0, 128, 117))
        return self.node("QuantizeLinear", x, *grid), *grid

    def add_quantization(self, x, shape):
        if self.chance(0.3):
            return self.node("DequantizeLinear", *self.node("DynamicQuantizeLinear", x, outputs=3))
        return self.node("DequantizeLinear", *self.quantized(x))

    def add_byte_product(self, x, shape):
        is_conv = len(shape) in (3, 4) and self.chance(0.5)
        sizes, window = [shape[-1], self.pick(*self.sizes)], {}
        if is_conv:
            window = self.window(len(shape) - 2)
            groups = window["group"] = self.pick(
                *(n for n in (1, 1, 2, shape[1]) if shape[1] % n == 0)
            )
            sizes = [-(-sizes[1] // groups) * groups, shape[1] // groups, *window["kernel_shape"]]
        # Without VNNI, ONNX Runtime saturates sums of two products of larger weights.
        weights = self.numbers.integers(-63, 64, sizes).astype(np.int8)
        grid, op = (np.float32(0.01), np.int8(self.pick(0, 0, 3))), ("MatMul", "Conv")[is_conv]
        x, scale, zero = self.quantized(x)
        match self.pick("integer", "linear", "float"):
            case "integer":
                return self.node(f"{op}Integer", x, weights, zero, grid[1], **window)
            case "linear":
                result = np.float32(0.1), np.uint8(128)
                return self.node(f"QLinear{op}", x, scale, zero, weights, *grid, *result, **window)
        operands = (x, scale, zero), (weights, *grid)
        return self.node(op, *(self.node("DequantizeLinear", *each) for each in operands), **window)

    def narrow_weights(self, *shape, fan_in):
        """Weights in 16, 8 or 4 bits, behind the node that widens them."""
        weights = self.normal(*shape, fan_in=fan_in)
        if self.chance(0.15):  # Float32 that fits bfloat16.
            return (weights.view(np.uint32) & 0xFFFF0000).view(np.float32)
        if self.chance(0.25):
            kind = self.pick(TensorProto.FLOAT16, TensorProto.BFLOAT16)
            halves = weights.astype(helper.tensor_dtype_to_np_dtype(kind))
            return self.node("Cast", halves, to=TensorProto.FLOAT)
        kind, low, high = self.pick(*_CODES[: 4 if self.opset >= 21 else 2])
        axis, block = self.axis(shape), self.pick(0, 16, 32) * (self.opset >= 21)
        sizes = self.pick((), *[(shape[axis],)] * (self.opset >= 13))
        if block:
            sizes = (*shape[:axis], -(-shape[axis] // block), *shape[axis + 1 :])
        dtype = helper.tensor_dtype_to_np_dtype(kind)
        codes, zeros = (self.numbers.integers(low, high, n).astype(dtype) for n in (shape, sizes))
        scales = np.asarray(self.positive(*sizes) / high / fan_in**0.5, np.float32)
        given = codes, scales, self.pick("", zeros)
        return self.node("DequantizeLinear", *given, axis=axis, block_size=block)

    def add_narrow_layer(self, x, shape):
        """A layer with enough narrow weights for them to stay narrow in native code."""

        def width(others):
            return -(-self.pick(4100, 20_000) // max(others, 32)) + self.pick(0, 3)

        if len(shape) == 3 and self.chance(0.4):
            taps = self.pick(1, 3, 4)
            depth = shape[1] * taps
            if self.chance(0.3):
                weights = self.narrow_weights(shape[1], width(depth), taps, fan_in=depth)
                return self.node("ConvTranspose", x, weights, strides=[self.pick(1, 2)])
            weights = self.narrow_weights(width(depth), shape[1], taps, fan_in=depth)
            return self.node("Conv", x, weights, pads=[taps - 1, 0])
        depth, columns = shape[-1], width(shape[-1])
        if self.chance(0.15):
            rows = self.node("ArgMax", x, axis=len(shape) - 1, keepdims=0)
            return self.node("Gather", self.narrow_weights(depth, columns, fan_in=1), rows)
        if self.chance(0.5):
            return self.node("MatMul", x, self.narrow_weights(depth, columns, fan_in=depth))
        weights = self.narrow_weights(columns, depth, fan_in=depth)
        return self.node("MatMul", x, self.node("Transpose", weights, perm=[1, 0]))

    def add_spectrum(self, x, shape):
        signal = self.node("Unsqueeze", x, [len(shape)])
        if len(shape) == 2 and self.chance(0.6):
            size, hop = self.pick(4, 6, 16, 20), np.int64(self.pick(1, 2, 4, 5))
            window = self.node(self.pick("HannWindow", "HammingWindow"), np.int64(size))
            return self.node("STFT", signal, hop, window, np.int64(size), **self.flags("onesided"))
        axis = np.int64(self.random.randrange(1, len(shape)))
        return self.node("DFT", signal, "", axis, **self.flags("onesided"))

    def add_fourier_basis(self, x, shape):
        size = self.pick(16, 32, 64, 256) if shape[-1] is None else shape[-1]
        angles = 2 * np.pi * np.outer(np.arange(size // 2 + 1), np.arange(size)) / size
        basis = np.float32(np.vstack([np.cos(angles), -np.sin(angles)]) * np.hanning(size))
        if shape[-1] is not None:
            return self.node("MatMul", x, basis.T)
        rows = self.node("Reshape", x, [int(np.prod(shape[:-1])), 1, -1])
        return self.node("Conv", rows, basis[:, None], strides=[size // self.pick(2, 4)])
