"""One node for each way in which an operator labels its axes."""

from typing import Any, NamedTuple

import numpy as np

from loopwise.frontends.sources import load_graph
from loopwise.ops import infer_graph
from tests.ops.comparisons import integers, one_node
from tests.support import noise


class Case(NamedTuple):
    op: str
    operands: list[Any]
    fed: tuple[int, ...]  # The other operands are constants.
    options: dict[str, Any]

    def model(self, operands=None):
        """The model, with static shapes, and its feeds."""
        operands = operands or self.operands
        fixed = [at for at, x in enumerate(operands) if x is not None and at not in self.fed]
        model, feeds = one_node(self.op, operands, fixed=fixed, **self.options)
        for value in model.graph.input:
            for dim, size in zip(
                value.type.tensor_type.shape.dim, feeds[value.name].shape, strict=True
            ):
                dim.dim_value = size
        return model, feeds

    def node(self):
        graph = load_graph(self.model()[0])
        infer_graph(graph)
        return next(node for node in graph.nodes() if node.op_type == self.op)

    def __str__(self):
        return self.op


def case(op, *operands, fed=(0,), **options):
    return Case(op, [x if x is None else np.asarray(x) for x in operands], fed, options)


def unsigned(*shape):
    return integers(0, 100, *shape, dtype=np.uint8)


X, IMAGE, VECTOR = noise(3, 4, 5), noise(3, 4, 2, 2), noise(4)
SCALE, ZERO = np.float32(0.25), np.uint8(3)
PLACES, BOTH = integers(0, 4, 3, 2, 5), (0, 1)
DISTINCT = np.argsort(noise(3, 4, 5, seed=1), 1)[:, :2]

CASES = [
    case("Add", X, noise(4, 1), fed=BOTH),
    case("Where", X > 0, noise(5), X, fed=(0, 2)),
    case("Identity", X),
    case("Reshape", X, [3, 20]),
    case("Flatten", X),
    case("Squeeze", X[:, :1], [1]),
    case("Unsqueeze", X, [2]),
    case("Transpose", X, perm=[1, 2, 0]),
    case("Expand", X[:, :1], [3, 4, 5]),
    case("Tile", X, [1, 2, 1]),
    case("ConstantOfShape", [3, 4], fed=()),
    case("Dropout", X),
    case("Slice", X, [1], [3], [1]),
    case("Pad", X, [0, 1, 0, 0, 2, 0]),
    case("Split", X, [1, 3], axis=1, outputs=2),
    case("Concat", X, noise(3, 2, 5), axis=1, fed=BOTH),
    case("Trilu", X),
    case("TopK", X, [2], axis=1, outputs=2),
    case("Hardmax", X, axis=1),
    case("LpNormalization", X, axis=1),
    case("DFT", noise(3, 8, 2), axis=1, opset=17),
    case("STFT", noise(3, 16, 1), 4, noise(8), opset=17),
    case("CumSum", X, 1),
    case("Softmax", X, axis=1),
    case("ReduceSum", X, [0], keepdims=0),
    case("GlobalAveragePool", X),
    case("GlobalLpPool", X),
    case("ArgMax", X, axis=1, keepdims=0),
    case("LayerNormalization", X, noise(5), noise(5, seed=1)),
    case("LayerNormalization", X, noise(3, 1, 5), fed=BOTH),
    case("BatchNormalization", noise(6), *[abs(noise(1))] * 4),
    case("BatchNormalization", X, VECTOR, VECTOR, VECTOR, abs(VECTOR) + 1),
    case("InstanceNormalization", X, VECTOR, VECTOR),
    case("GroupNormalization", X, VECTOR, VECTOR, num_groups=2),
    case("MeanVarianceNormalization", X, axes=[0, 2]),
    case("LRN", IMAGE, size=3),
    case("Conv", X, noise(2, 4, 3)),
    case("ConvTranspose", X, noise(4, 1, 2)),
    case("ConvInteger", unsigned(3, 4, 9), unsigned(1, 4, 3)),
    case("MaxPool", X, kernel_shape=[2]),
    case("DepthToSpace", IMAGE, blocksize=2),
    case("Col2Im", noise(3, 4, 4), [3, 3], [2, 2]),
    case("QuantizeLinear", X, SCALE, ZERO),
    case("QuantizeLinear", X, abs(VECTOR) + 1, unsigned(4), axis=1),
    case("DequantizeLinear", unsigned(3, 4, 5), abs(noise(3)), unsigned(3), axis=0),
    case("Gather", X, [[1, 0], [3, 1]], axis=1),
    case("Gather", noise(4, 1), PLACES, fed=(1,)),
    case("GatherElements", X, PLACES, axis=1),
    case("GatherElements", X, PLACES, axis=1, fed=BOTH),
    case("ScatterElements", X, DISTINCT, noise(3, 2, 5), axis=1, fed=(0, 2)),
    case("GatherND", X, integers(0, 4, 3, 2, 1), batch_dims=1, fed=BOTH),
    case("ScatterND", X, [[2], [0]], noise(2, 4, 5), fed=(0, 2)),
    case("OneHot", PLACES, 4, np.float32([0, 1]), axis=1),
    case("MatMul", X, noise(5, 2)),
    case("MatMul", noise(5), noise(3, 5, 2), fed=BOTH),
    case("MatMulInteger", unsigned(3, 4), unsigned(4, 2), ZERO, unsigned(2)),
    case(
        "QLinearMatMul", unsigned(3, 4), SCALE, ZERO, unsigned(4, 2), SCALE, ZERO, SCALE * 64, ZERO
    ),
    case("Gemm", noise(4, 3), noise(2, 4), noise(2), transA=1, transB=1),
    case("Einsum", X, noise(2, 5), equation="abc,dc->dab"),
    case("Einsum", X, noise(3, 5, 2), equation="...ij,...jk", fed=BOTH),
    case("Einsum", VECTOR, noise(4, 2), equation="a,ab"),
    case("GRU", X, noise(1, 6, 5), noise(1, 6, 2), hidden_size=2, outputs=2),
    case("RNN", X, noise(1, 2, 5), noise(1, 2, 2), None, None, noise(1, 4, 2), hidden_size=2),
]
