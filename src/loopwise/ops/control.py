"""Operators that hold subgraphs."""

from loopwise.errors import ModelError
from loopwise.graph import Graph, Node, Symbol, TensorType, dims
from loopwise.kernel.builder import Builder
from loopwise.kernel.tensors import Tensor
from loopwise.ops.base import Op, Tensors, Types, operator
from loopwise.ops.inference import infer_subgraph
from loopwise.ops.lowering import lower_graph
from loopwise.ops.operands import agree, require, shape_of


@operator("If")
class Conditional(Op):
    @staticmethod
    def branches(node: Node) -> tuple[Graph, Graph]:
        return node.get("then_branch"), node.get("else_branch")

    def infer(self, node: Node) -> Types:
        condition = node.input(0)
        if condition.shape is not None:
            agree(node, dims.product(condition.shape), 1, "its condition's size and 1")
        for branch in self.branches(node):
            require(
                len(branch.outputs) == len(node.outputs), "its branches' outputs are not its own"
            )
            require(not branch.inputs, "its branches take inputs")
            try:
                branch.fault = None
                infer_subgraph(node, branch)
            except ModelError as error:
                # A branch that is meant for other shapes is no error unless it is taken.
                branch.fault = str(error)
        possible = self.branches(node)
        if condition.array is not None:
            possible = (possible[0 if condition.array.all() else 1],) * 2
        sound = [branch for branch in possible if branch.fault is None]
        if not sound:
            raise ModelError(possible[0].fault)
        pairs = zip(sound[0].outputs, sound[-1].outputs, strict=True)
        return [_either(node, first.type, second.type) for first, second in pairs]

    def lower(self, node: Node, build: Builder, condition: Tensor, *captures: Tensor) -> Tensors:
        fixed = node.input(0).array
        if fixed is not None:
            return lower_graph(self.branches(node)[0 if fixed.all() else 1], build, captures)
        results = [
            build.homes.get(value) or build.scratch(value.dtype, shape_of(value))
            for value in node.outputs
            if value.dtype is not None
        ]
        command = build.branch(condition)
        for branch, block in zip(
            self.branches(node), (command.if_true, command.if_false), strict=True
        ):
            with build.inside(block):
                if branch.fault is not None:
                    build.fail(branch.fault)
                    continue
                for result, tensor in zip(
                    results, lower_graph(branch, build, captures), strict=True
                ):
                    build.store(result, tensor)
        return results


def _either(node: Node, first: TensorType, second: TensorType) -> TensorType:
    is_typed = first.dtype is not None and second.dtype is not None
    require(not is_typed or first.dtype == second.dtype, "its branches give different types")
    dtype = first.dtype if is_typed else None
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return TensorType(dtype, None)
    pairs = zip(first.shape, second.shape, strict=True)
    return TensorType(dtype, tuple(a if node.context.equal(a, b) else Symbol() for a, b in pairs))
