"""Runs what has no native code through `onnx.reference`, which is imported only then."""

import threading
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np
import onnx
from onnx import defs

from loopwise.errors import FeedError, UnsupportedError
from loopwise.formats.tensors import dtype_of

_PACKAGES = {
    "": "ops",
    "ai.onnx.ml": "ops.aionnxml",
    "ai.onnx.preview": "ops.aionnx_preview",
    "ai.onnx.preview.training": "ops.aionnx_preview_training",
}


def reference_knows(domain: str, op_type: str, opset: int) -> bool:
    if domain not in _PACKAGES or not defs.has(op_type, opset, domain):
        return False
    schema = defs.get_schema(op_type, opset, domain)
    if schema.has_function or schema.has_context_dependent_function:  # type: ignore[attr-defined]
        return True
    try:
        import_module(f"onnx.reference.{_PACKAGES[domain]}").load_op(domain, op_type, opset)
    except (NotImplementedError, RuntimeError, ValueError):
        return False
    return True


class Reference:
    """Takes and gives arrays, lists for sequences, dictionaries for maps, and None for nothing."""

    def __init__(self, model: onnx.ModelProto, label: str) -> None:
        from onnx.reference import ReferenceEvaluator
        from onnx.reference.op_run import OpRun

        class Optional(OpRun):
            """The evaluator's own makes a list, which its other operators take for a sequence."""

            def _run(self, x: Any = None, **_: Any) -> tuple[Any]:
                return (x,)

            def run(self, *inputs: Any, **_: Any) -> tuple[Any]:
                return self._run(*inputs)  # The base class would refuse None as a result.

        self._label, self._lock = label, threading.Lock()
        self._types = {info.name: info.type for info in model.graph.output}
        try:
            self._evaluator = ReferenceEvaluator(model, new_ops=[Optional])
        except Exception as error:  # It has no class of its own for what it declines.
            raise UnsupportedError(
                f"onnx.reference cannot load {label}: {error}\n  Export the model without that."
            ) from error

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        try:
            with self._lock, np.errstate(all="ignore"):
                results = self._evaluator.run(None, dict(feeds))
            pairs = zip(self._types.items(), results, strict=True)
            return {name: _as_declared(result, kind) for (name, kind), result in pairs}
        except Exception as error:
            raise FeedError(
                f"onnx.reference failed on {self._label}: {error}\n  Check the values that are fed."
            ) from error


def _as_declared(result: Any, kind: onnx.TypeProto) -> Any:
    """A copy, since the evaluator may hand back a feed or a constant, and of the promised type."""
    if result is None:
        return None
    if kind.HasField("optional_type"):
        return _as_declared(result, kind.optional_type.elem_type)
    if isinstance(result, list) and not kind.HasField("tensor_type"):
        return [_as_declared(item, kind.sequence_type.elem_type) for item in result]
    if isinstance(result, dict):
        return dict(result)
    return np.array(result, dtype_of(kind.tensor_type.elem_type), order="C")
