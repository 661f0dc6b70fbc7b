"""Changes the last bits of every value in a model, to see how far rounding may move a result."""

import onnx
from onnx import helper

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
    *("RNN", "GRU", "LSTM", "Scan", "Loop", "If"),
}
_HAVING_SETTINGS = {"Resize", "Upsample", "Pow", "Range"}  # Later operands are no measurements.


def copied(model):
    return onnx.ModelProto.FromString(model.SerializeToString())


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

    def jitter(source, result, code, op="Mul"):
        centre, draw = float(op == "Mul"), f"draw {len(nodes)}"
        bounds = {"low": centre - size, "high": centre + size, "seed": 1e3 * trial + len(nodes)}
        nodes.append(helper.make_node("RandomUniformLike", [source], [draw], dtype=code, **bounds))
        nodes.append(helper.make_node(op, [source, draw], [result]))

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
