"""Infers types and shapes, and the elements of small values, in one pass from inputs to outputs."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from loopwise import limits
from loopwise.errors import ModelError
from loopwise.graph import Array, Dim, Graph, Node, Symbol, TensorType, Value, Weights, dims
from loopwise.graph.core import CONTENT_LIMIT
from loopwise.graph.types import CODE_OF_DTYPE
from loopwise.ops.baked_lengths import baked_length_advice
from loopwise.ops.base import Arrays, Invalid, Op, Undetermined, definition

_DEEPEST_DIM = 8  # A dimension with quotients and extremes nested deeper counts as unknown.
_USUAL_ADVICE = "Check the shapes that the model is given, or export it again."


def infer_graph(graph: Graph) -> None:
    for node in graph.nodes():
        infer_node(node)


def infer_node(node: Node) -> None:
    op = definition(node)
    if op is None:
        for subgraph in node.subgraphs:
            infer_subgraph(node, subgraph)
        return
    assert node.schema is not None
    for value in node.outputs:
        value.weights = value.known = None
    try:
        objection = node.schema.type_objection(tuple(v.dtype if v else None for v in node.operands))
        if objection:
            raise Invalid(objection)
        types = op.infer(node)
        for value, found in zip(node.outputs, _listed(types), strict=False):
            value.dtype = found.dtype
            value.shape = found.shape and tuple(_checked(node, dim) for dim in found.shape)
            limits.check_shape(node, value.shape or ())
        if op.pure and all(_is_small(value) for value in node.outputs):
            _learn_contents(node, op)
    except Undetermined:
        for value, dtype in zip(node.outputs, op.result_dtypes(node), strict=False):
            value.dtype, value.shape = dtype, None
    except Invalid as reason:
        operands = ", ".join(str(value) for value in node.operands if value) or "nothing"
        advice = baked_length_advice(node) or _USUAL_ADVICE
        raise ModelError(
            f"{node} cannot run, because {reason}.\n  It reads {operands}.\n  {advice}"
        ) from None


@contextmanager
def nested_sizes(graph: Graph) -> Iterator[None]:
    """Forget the sizes that are learnt inside: a branch or a loop's body may never run."""
    context = graph.context
    outer, context.sizes = context.sizes, set(context.sizes)
    try:
        yield
    finally:
        context.sizes = outer


def infer_subgraph(node: Node, subgraph: Graph) -> None:
    for inner, outer in zip(subgraph.captures, node.captures, strict=True):
        inner.learn_from(outer)
    with nested_sizes(subgraph):
        infer_graph(subgraph)


def evaluate_node(node: Node) -> list[Array] | None:
    """The results of a pure node whose operands are constant, or None if it must be run."""
    op = definition(node)
    values = [value for value in (*node.inputs, *node.outputs) if value]
    if op is None or not op.pure or any(value and not value.weights for value in node.inputs):
        return None
    if not op.moves_data and any(value.dtype not in CODE_OF_DTYPE for value in values):
        return None
    if any(value.dtype is None or dims.static(value.shape) is None for value in node.outputs):
        return None
    with np.errstate(all="ignore"):
        results = op.evaluate(node, *(value and value.array for value in node.operands))
    if results is None:
        return None
    return [
        np.asarray(result).astype(value.dtype, copy=False).reshape(dims.static(value.shape))
        for value, result in zip(node.outputs, _listed_arrays(results), strict=False)
    ]


def _listed(types: TensorType | list[TensorType]) -> Sequence[TensorType]:
    return [types] if isinstance(types, TensorType) else types


def _listed_arrays(arrays: Arrays) -> Sequence[Array]:
    return arrays if isinstance(arrays, list) else [np.asarray(arrays)]


def _checked(node: Node, dim: Dim) -> Dim:
    if isinstance(dim, int):
        if dim < 0:
            raise Invalid(f"its result would have a size of {dim}; the input is too short")
        return dim
    limits.ELEMENTS.check(node, max(dim.constant, *dim.terms.values()))
    if node.context.assumptions is not None:
        known = dims.symbols(dim) <= node.context.assumptions.example.keys()
        if known and not node.context.at_most(0, dim):
            raise Invalid("its result would have a negative size; the input is too short")
    return dim if dims.nesting(dim) <= _DEEPEST_DIM else Symbol()


def _is_small(value: Value) -> bool:
    shape = dims.static(value.shape)
    return shape is not None and value.dtype is not None and math.prod(shape) <= CONTENT_LIMIT


def _learn_contents(node: Node, op: Op) -> None:
    if node.outputs[0].weights is not None:
        return
    is_constant = all(value is None or value.weights for value in node.inputs)
    results: Arrays = evaluate_node(node) if is_constant else None
    results = op.propagate(node) if results is None else results
    if results is None:
        return
    for value, result in zip(node.outputs, _listed_arrays(results), strict=False):
        result = np.asarray(result).reshape(dims.static(value.shape))
        if result.dtype == object and any(isinstance(item, dims.Expr) for item in result.flat):
            value.known = result
        elif result.dtype != object or value.dtype is None or value.dtype.kind not in "iu":
            value.weights = Weights.of(result.astype(value.dtype, copy=False))
        elif all(np.iinfo(value.dtype).min <= n <= np.iinfo(value.dtype).max for n in result.flat):
            value.weights = Weights.of(result.astype(value.dtype))
