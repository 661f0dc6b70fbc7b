"""One definition for each operator, in files by family. Importing a family registers it."""

from loopwise.ops import (  # noqa: F401
    activations,
    control,
    convolution,
    delay,
    detection,
    determinant,
    einsum,
    elements,
    elementwise,
    encoding,
    framing,
    generators,
    images,
    indexing,
    loops,
    matmul,
    normalization,
    norms,
    pooling,
    quantization,
    random,
    ranking,
    recurrent,
    reduction,
    reshaping,
    resize,
    slicing,
    spectral,
    streaming,
)
from loopwise.ops.base import OPERATORS, Op, definition
from loopwise.ops.inference import evaluate_node, infer_graph, infer_node

__all__ = ["OPERATORS", "Op", "definition", "evaluate_node", "infer_graph", "infer_node"]
