"""Types for the standard operators that loopwise has no definition of, from ONNX's own schemas."""

import onnx
from onnx import helper, shape_inference

from loopwise.frontends.onnx.functions import call_of
from loopwise.frontends.onnx.tensors import dtype_of
from loopwise.graph import Dim, Node, Symbol

# ONNX's inference has been wrong about sizes that take arithmetic. These operators only copy them.
_COPY_SIZES = frozenset(
    {"CastLike", "GroupNormalization", "NonZero", "RMSNormalization", "RotaryEmbedding"}
    | {"Shrink", "Swish"}
    | {"Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


def infer_from_schema(node: Node) -> None:
    """Fill in the element types and ranks of the results, and the sizes that can be trusted."""
    assert node.schema is not None
    call, labels, types = call_of(node), dict[Dim, str](), {}
    for name, value in zip(call.input, node.operands, strict=True):
        if value is None:
            continue
        if value.dtype is None:
            return
        shape = [
            dim if isinstance(dim, int) else labels.setdefault(dim, f"d{len(labels)}")
            for dim in value.shape or ()
        ]
        code = helper.np_dtype_to_tensor_dtype(value.dtype)
        types[name] = helper.make_tensor_type_proto(code, None if value.shape is None else shape)
    opsets = [helper.make_opsetid("", node.context.opset)]
    try:
        found = shape_inference.infer_node_outputs(
            node.schema.origin.schema, call, types, opset_imports=opsets
        )
    except (shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return  # The node stays opaque.
    named = {label: dim for dim, label in labels.items()}

    def size(dim: onnx.TensorShapeProto.Dimension) -> Dim:
        if node.op_type not in _COPY_SIZES:
            return Symbol()
        return dim.dim_value if dim.HasField("dim_value") else named.get(dim.dim_param, Symbol())

    for name, value in zip(call.output, node.outputs, strict=True):
        if name in found and found[name].HasField("tensor_type"):
            tensor = found[name].tensor_type
            value.dtype = dtype_of(tensor.elem_type)
            value.shape = tuple(map(size, tensor.shape.dim)) if tensor.HasField("shape") else None
