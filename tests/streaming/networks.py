"""Random networks over [1, 2, T], made of every kind of layer that streams."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

END = np.iinfo(np.int64).max
CHANNELS = 2


class Network:
    """Weights are far from zero, so that the outermost frame of each window shows."""

    def __init__(self, seed, may_be_unlimited=False):
        self.may_be_unlimited = may_be_unlimited
        self.random = np.random.default_rng(seed)
        self.nodes, self.weights = [], []
        x = "x"
        for _ in range(self.number(1, 5)):
            x = self.pick(*LAYERS)(self, x)
        self.nodes.append(helper.make_node("Identity", [x], ["y"]))
        x, y = (
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, CHANNELS, length])
            for name, length in (("x", "T"), ("y", None))
        )
        graph = helper.make_graph(self.nodes, "random", [x], [y], self.weights)
        opsets = [helper.make_opsetid("", 22)]  # Before it, ONNX infers wrong sizes in ceil mode.
        self.model = helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def number(self, low, high):
        return int(self.random.integers(low, high + 1))

    def pick(self, *choices):
        return choices[self.number(0, len(choices) - 1)]

    def weight(self, *shape):
        signs = self.random.choice([-1, 1], shape)
        return (signs * self.random.uniform(0.4, 0.8, shape)).astype(np.float32)

    def __call__(self, op_type, *operands, **attributes):
        names = []
        for operand in operands:
            if not isinstance(operand, str):
                name = f"w{len(self.weights)}"
                self.weights.append(numpy_helper.from_array(np.asarray(operand), name))
            names.append(operand if isinstance(operand, str) else name)
        result = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [result], **attributes))
        return result


def convolution(net, x):
    group, taps = net.pick(1, 2), net.number(1, 4)
    attributes = {"strides": [net.pick(1, 1, 2, 3)], "group": group}
    if net.number(0, 3):
        attributes |= {
            "dilations": [net.number(1, 3)],
            "pads": [net.number(0, 5), net.number(0, 5)],
        }
    else:
        attributes["auto_pad"] = net.pick("SAME_UPPER", "SAME_LOWER", "VALID")
    return net("Conv", x, net.weight(2, 2 // group, taps), net.weight(2), **attributes)


def transposed(net, x):
    stride, taps = net.number(1, 3), net.number(1, 5)
    attributes = {
        "strides": [stride],
        "dilations": [net.number(1, 2)],
        "pads": [net.number(0, 2), net.number(0, 2)],
        "output_padding": [net.number(0, stride - 1)],
    }
    return net("ConvTranspose", x, net.weight(2, 2, taps), net.weight(2), **attributes)


def pooling(net, x):
    taps, kind = net.number(2, 4), net.pick("MaxPool", "AveragePool")
    attributes = {"count_include_pad": net.number(0, 1)} if kind == "AveragePool" else {}
    pads = [net.number(0, taps - 1), net.number(0, taps - 1)]
    attributes |= {"pads": pads, "ceil_mode": net.number(0, 1), "strides": [net.number(1, 3)]}
    return net(kind, x, kernel_shape=[taps], **attributes)


def padding(net, x):
    pads = [0, 0, net.number(-1, 6), 0, 0, net.number(-1, 4)]
    return net("Pad", x, pads, np.float32(0.5), mode=net.pick("constant", "edge", "reflect"))


def shift(net, x):
    return net("Slice", x, [net.number(0, 3)], [net.pick(END, -1, -3)], [2], [net.pick(1, 1, 2)])


def joined(net, x):
    head, tail = (net.weight(1, 2, net.number(0, 3)) for _ in range(2))
    return net("Concat", head, x, tail, axis=2)


def difference(net, x):
    gap = net.number(1, 3)
    return net("Sub", net("Slice", x, [gap], [END], [2]), net("Slice", x, [0], [-gap], [2]))


def activation(net, x):
    return net("LeakyRelu", net("Add", x, net.weight(2, 1)), alpha=0.5)


def residual(net, x):
    before = net.number(0, 4)
    return net(
        "Add", x, net("Conv", x, net.weight(2, 2, 3), dilations=[2], pads=[before, 4 - before])
    )


def even(net, x):
    """The input itself stays as it is, so that the network accepts only even lengths."""
    length = net("Shape", x, start=2)
    return x if x == "x" else net("Slice", x, [0], net("Mul", net("Div", length, 2), 2), [2])


def two_rates(net, x):
    x = even(net, x)
    slow = net("Conv", x, net.weight(2, 2, 4), strides=[2], pads=[1, 1])
    return net("Add", x, net("ConvTranspose", slow, net.weight(2, 2, 4), strides=[2], pads=[1, 1]))


def resize(net, x):
    return net(
        "Resize",
        x,
        "",
        np.float32([1, 1, net.pick(2, 3, 4, 0.5, 1.5)]),
        mode=net.pick("nearest", "linear"),
        nearest_mode=net.pick("floor", "ceil", "round_prefer_floor"),
        coordinate_transformation_mode=net.pick("asymmetric", "half_pixel"),
    )


def folded(net, x):
    pairs = net("Reshape", net("Transpose", even(net, x), perm=[0, 2, 1]), [1, -1, 4])
    mixed = net("MatMul", pairs, net.weight(4, net.pick(2, 4, 6)))
    return net("Transpose", net("Reshape", mixed, [1, -1, 2]), perm=[0, 2, 1])


def in_the_batch(net, x):
    rows = net("Tanh", net("Add", net("Reshape", x, [-1, 1]), net.weight(1)))
    return net("Reshape", rows, [1, 2, -1])


def recurrence(net, x):
    kind, gates = net.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    weights = net.weight(1, 2 * gates, 2), net.weight(1, 2 * gates, 2), net.weight(1, 4 * gates)
    initial = ["", net.weight(1, 1, 2)] * net.number(0, 1)
    y = net(kind, net("Transpose", x, perm=[2, 0, 1]), *weights, *initial, hidden_size=2)
    return net("Transpose", net("Squeeze", y, [1]), perm=[1, 2, 0])


def positions(net, x):
    return net("Range", 0, net("Gather", net("Shape", x), 2), 1)


def running_mean(net, x):
    counts = net("Cast", net("Add", positions(net, x), 1), to=TensorProto.FLOAT)
    return net("Div", net("CumSum", x, 2, exclusive=net.number(0, 1)), counts)


def attention(net, x):
    size, numbers = net.pick(1, 1, 2, 3), positions(net, x)
    blocks = net("Div", numbers, size)
    gap = net("Sub", net("Unsqueeze", blocks, [1]), blocks)
    behind = net.number(1, 4) << 20 * (net.may_be_unlimited and net.number(0, 1))
    seen = net("And", net("Less", gap, behind), net("Greater", gap, -net.number(1, 3)))
    rows = net("Transpose", x, perm=[0, 2, 1])
    scores = net("Tanh", net("MatMul", rows, x))
    if net.number(0, 1):
        scores = net("Where", seen, scores, np.float32(-np.inf))
    else:
        scores = net("Add", scores, net("Where", seen, np.float32(0), np.float32(-1e4)))
    return net("Transpose", net("MatMul", net("Softmax", scores), rows), perm=[0, 2, 1])


LAYERS = [
    *(convolution, convolution, transposed, pooling, padding, padding, shift, joined, difference),
    *(activation, residual, two_rates, resize, folded, in_the_batch, recurrence, running_mean),
    attention,
]
