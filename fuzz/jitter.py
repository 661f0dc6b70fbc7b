"""Changes the last bits of every value in a model, to see how far rounding may move a result."""

import random

import numpy as np
import onnx
from onnx import helper, numpy_helper

MOVING = {
    *("Identity", "Constant", "ConstantOfShape", "Reshape", "Transpose", "Slice", "Concat", "Pad"),
    *("Split", "Squeeze", "Unsqueeze", "Flatten", "Expand", "Tile", "Gather", "GatherElements"),
    *("GatherND", "DepthToSpace", "SpaceToDepth", "Trilu", "ReverseSequence", "Where", "Compress"),
    *("Shape", "Size", "Dropout", "EyeLike", "Abs", "Neg", "Floor", "Ceil", "Round", "Max", "Min"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf", "Relu"),
}
_CHOOSING = {
    *("ArgMax", "ArgMin", "TopK", "Hardmax", "MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin"),
    *("Unique", "Sign", "Clip", "Cast", "NonZero", "OneHot", "Mod"),
}
_EXACT = MOVING | _CHOOSING
# ONNX Runtime's forms of these are accurate beside 1, and not beside their own results.
_SATURATING = {
    *("Sigmoid", "Softplus", "Gelu", "Elu", "Selu", "Celu", "Mish", "LogSoftmax", "Swish"),
    *("RNN", "GRU", "LSTM", "Scan", "Loop", "If", "BlackmanWindow", "HannWindow"),
}
_HAVING_SETTINGS = {"Resize", "Upsample", "Pow", "Range"}  # Later operands are no measurements.
_NO_DRAWS = 22  # From this opset on, ONNX Runtime has no RandomUniformLike.
_TABLE = 10_007


def copied(model):
    return onnx.ModelProto.FromString(model.SerializeToString())


def _blur_if_basis(tensor, trial):
    """Where a wave crosses zero, a Fourier basis holds only the rounding of its larger weights."""
    if tensor.data_type == onnx.TensorProto.FLOAT and np.prod(tensor.dims) > 1000:
        weights = numpy_helper.to_array(tensor)
        peak = abs(weights).max()
        if ((weights != 0) & (abs(weights) < 1e-14 * peak)).any():
            blur = np.random.default_rng(trial).uniform(-1, 1, weights.shape) * peak * 2.0**-24
            tensor.CopyFrom(numpy_helper.from_array(np.float32(weights + blur), tensor.name))


def jittered(model, ulps, trial):
    """The model with the last bits of the operands and results of each rounding node changed."""
    model = copied(model)
    typed = onnx.shape_inference.infer_shapes(model).graph
    codes = {
        i.name: i.type.tensor_type.elem_type
        for i in (*typed.input, *typed.value_info, *typed.output)
    }
    codes |= {tensor.name: tensor.data_type for tensor in typed.initializer}
    nodes, size = [], ulps * 2.0**-23
    seeds = random.Random(trial)  # With seeds in a row, ONNX Runtime draws some elements alike.
    for tensor in model.graph.initializer:
        _blur_if_basis(tensor, trial)

    def add(op, *operands, result=None, **attributes):
        nodes.append(helper.make_node(op, operands, [result or f"step {len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def constant(array):
        return add("Constant", value=numpy_helper.from_array(np.asarray(array)))

    def draws(like, code, low, high):
        if model.opset_import[0].version < _NO_DRAWS:
            seed = seeds.random() * 2**24
            return add("RandomUniformLike", like, dtype=code, low=low, high=high, seed=seed)
        table = np.random.default_rng(seeds.getrandbits(32)).uniform(low, high, _TABLE)
        places = add("Range", constant(0), add("Size", like), constant(1))
        table = constant(table.astype(helper.tensor_dtype_to_np_dtype(code)))
        flat = add("Gather", table, add("Mod", places, constant(_TABLE)))
        return add("Reshape", flat, add("Shape", like), allowzero=1)

    def jitter(source, result, code, op="Mul"):
        centre = float(op == "Mul")
        add(op, source, draws(source, code, centre - size, centre + size), result=result)

    for node in copied(model).graph.node:
        is_float = [codes.get(name) in (1, 11) for name in (*node.input, *node.output)]
        if node.op_type in _EXACT or not any(is_float):
            nodes.append(node)
            continue
        for slot, name in enumerate(
            node.input[:1] if node.op_type in _HAVING_SETTINGS else node.input
        ):
            if is_float[slot]:
                node.input[slot] = f"operand {len(nodes)}"
                jitter(name, node.input[slot], codes[name])
        results = {
            slot: name for slot, name in enumerate(node.output) if codes.get(name) in (1, 11)
        }
        for slot, name in results.items():
            node.output[slot] = f"exact {name}"
        nodes.append(node)
        for name in results.values():
            source = f"exact {name}"
            if node.op_type in _SATURATING:
                jitter(source, source := f"shifted {name}", codes[name], "Add")
            jitter(source, name, codes[name])
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model
