"""Runs the nodes of a reference stage one by one, each by the best definition that there is.

That is, in this order: a driver of control flow, whose bodies are partitioned in turn; a NumPy
definition of ours; native code on types that stand in for the rare ones; `onnx.reference`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Protocol, TypeAlias

import numpy as np
import onnx
from onnx import helper

from loopwise.errors import FeedError, LoopwiseError, UnsupportedError
from loopwise.frontends.onnx.interpreted import DEFINITIONS, attributes_of
from loopwise.frontends.onnx.interpreted.control import DRIVERS, Body
from loopwise.frontends.onnx.interpreted.strings import cast_strings
from loopwise.frontends.onnx.partition import Single, label_of
from loopwise.frontends.onnx.reference import Reference
from loopwise.frontends.onnx.schemas import standard_domain
from loopwise.frontends.onnx.stand_ins import StandIns, accepts_stand_ins, stand_in
from loopwise.graph import DType
from loopwise.graph.types import CODE_OF_DTYPE
from loopwise.jit.stages import Run
from loopwise.rewrite.expansion import NeedsReference

Values: TypeAlias = dict[str, Any]
Step: TypeAlias = Callable[[Values], None]  # Reads the values that it needs, and adds its own.
_Evaluate: TypeAlias = Callable[[Values, list[Any]], Sequence[Any]]  # From scope and operands.
_Signature: TypeAlias = tuple[tuple[DType, int] | None, ...]  # Each operand's type and rank.


class BodyCompiler(Protocol):
    """Compiles the models that one node needs: its bodies, or itself for the types at hand."""

    def body(self, model: onnx.ModelProto) -> Step:
        """A step that may be taken many times in one run."""

    def late(self, model: onnx.ModelProto) -> Run:
        """Native code that is asked for during a run. Raises `NeedsReference` if there is none."""


def node_step(single: Single, compiler: BodyCompiler) -> Step:
    node, label, constants = single.node, label_of(single.node), single.constants()
    with _explained(UnsupportedError, f"Cannot run {label}", "Export the model without that."):
        evaluate = _evaluator(single, compiler)
    names, results = list(node.input), list(zip(node.output, single.result_dtypes(), strict=True))
    constants[""] = None
    failure = partial(_explained, FeedError, f"{label} failed", "Check the values that are fed.")

    def step(values: Values) -> None:
        operands = [values[name] if name in values else constants[name] for name in names]
        with failure():
            found = evaluate(values, operands)
        for (name, dtype), result in zip(results, found, strict=False):
            if name:
                is_tensor = isinstance(result, np.ndarray | np.generic)
                values[name] = np.asarray(result, dtype) if is_tensor else result

    return step


@contextmanager
def _explained(kind: type[LoopwiseError], problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except LoopwiseError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise kind(f"{problem}: {error}.\n  {remedy}") from error


def _evaluator(single: Single, compiler: BodyCompiler) -> _Evaluate:
    node = single.node
    domain = standard_domain(node.domain)
    if not domain and node.op_type in DRIVERS:
        return _driven(single, compiler)
    if definition := DEFINITIONS.get((domain, node.op_type)):
        function = definition(attributes_of(node, single.opset, single.result_dtypes()[0]))
        return lambda _, operands: r if isinstance(r := function(*operands), tuple) else (r,)
    return _Ordinary(single, compiler).evaluate


def _driven(single: Single, compiler: BodyCompiler) -> _Evaluate:
    driver, attributes = DRIVERS[single.node.op_type], attributes_of(single.node, single.opset)
    graphs = {each.name: each.g for each in single.node.attribute if each.HasField("g")}
    runs = {name: _body_run(single, graph, compiler) for name, graph in graphs.items()}

    def evaluate(scope: Values, operands: list[Any]) -> Sequence[Any]:
        bodies = {name: Body(graphs[name], partial(run, scope)) for name, run in runs.items()}
        return driver(attributes, bodies, *operands)

    return evaluate


def _body_run(
    single: Single, graph: onnx.GraphProto, compiler: BodyCompiler
) -> Callable[..., list[Any]]:
    model = single.closed(graph)
    inputs, outputs = ([info.name for info in side] for side in (graph.input, graph.output))
    captures = [info.name for info in model.graph.input[len(inputs) :]]
    step = compiler.body(model)

    def run(scope: Values, *arguments: Any) -> list[Any]:
        values = {name: scope[name] for name in captures if name in scope}
        values.update(zip(inputs, arguments, strict=True))
        step(values)
        return [values[name] for name in outputs]

    return run


class _Ordinary:
    """An operator on tensors. It is compiled once the types of its operands are seen."""

    def __init__(self, single: Single, compiler: BodyCompiler) -> None:
        self.single, self.compiler, self.node = single, compiler, single.node
        self.fed = [info.name for info in single.model.graph.input]
        self.native_for = cache(self._native)
        self.reference = cache(partial(Reference, single.model, label_of(single.node)))
        if not single.compiles:
            self.reference()  # What it cannot load is refused now.

    def evaluate(self, scope: Values, operands: list[Any]) -> Sequence[Any]:
        if self.single.compiles and self.node.op_type in ("Cast", "CastLike"):
            target = operands[1].dtype if operands[1:] else self.single.result_dtypes()[0]
            if target is not None and object in (operands[0].dtype, target):
                return [cast_strings(operands[0], target)]
        if self.single.compiles and (
            run := self.native_for(
                tuple(None if x is None else (x.dtype, x.ndim) for x in operands)
            )
        ):
            stand_ins = StandIns(self.node, self.single.opset, operands)
            results = run(dict(zip(self.node.input, stand_ins.operands, strict=True)))
            named = enumerate(self.node.output)
            return [name and stand_ins.restored(slot, results[name]) for slot, name in named]
        results = self.reference().run({name: scope[name] for name in self.fed if name in scope})
        return [results.get(name) for name in self.node.output]

    def _native(self, signature: _Signature) -> Run | None:
        types = {name: kind for name, kind in zip(self.node.input, signature, strict=True) if kind}
        if not accepts_stand_ins(self.node, [dtype for dtype, _ in types.values()]):
            return None
        fed = {
            n: kind for n, kind in types.items() if n in self.fed or kind[0] not in CODE_OF_DTYPE
        }
        inputs = [
            helper.make_tensor_value_info(name, CODE_OF_DTYPE[stand_in(dtype)], [None] * rank)
            for name, (dtype, rank) in fed.items()
        ]
        try:
            run = self.compiler.late(self.single.taking(inputs))
        except NeedsReference:
            return None
        return lambda operands: run({name: operands[name] for name in fed})
