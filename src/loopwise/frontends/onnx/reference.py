"""Runs what loopwise has no definition of through `onnx.reference`, which is imported only then."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np
import onnx
from onnx import defs

from loopwise.errors import FeedError, UnsupportedError
from loopwise.frontends.onnx.interpreted import DEFINITIONS
from loopwise.frontends.onnx.tensors import dtype_of
from loopwise.runtime.forking import RenewedLock
from loopwise.runtime.locking import locked

_PACKAGES = {
    "": "ops",
    "ai.onnx.preview": "ops.aionnx_preview",
    "ai.onnx.preview.training": "ops.aionnx_preview_training",
}


def reference_knows(domain: str, op_type: str, opset: int) -> bool:
    """Whether a reference stage can run the operator."""
    if not defs.has(op_type, opset, domain):
        return False
    if (domain, op_type) in DEFINITIONS or domain not in _PACKAGES:
        return (domain, op_type) in DEFINITIONS
    schema = defs.get_schema(op_type, opset, domain)
    if schema.has_function or schema.has_context_dependent_function:  # type: ignore[attr-defined]
        return True
    try:
        import_module(f"onnx.reference.{_PACKAGES[domain]}").load_op(domain, op_type, opset)
    except (NotImplementedError, RuntimeError, ValueError):
        return False
    return True


class Reference:
    """A model on tensors, for the operators that loopwise has no definition of."""

    def __init__(self, model: onnx.ModelProto, label: str) -> None:
        from onnx.reference import ReferenceEvaluator

        self._label, self._lock = label, RenewedLock()
        self._types = {info.name: info.type for info in model.graph.output}
        try:
            self._evaluator = ReferenceEvaluator(model)
        except Exception as error:  # It has no class of its own for what it declines.
            raise UnsupportedError(
                f"onnx.reference cannot load {label}: {error}\n  Export the model without that."
            ) from error

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        try:
            with np.errstate(all="ignore"):
                results = locked(self._lock.lock, lambda: self._evaluator.run(None, dict(feeds)))
            pairs = zip(self._types.items(), results, strict=True)
            return {name: _as_declared(result, kind) for (name, kind), result in pairs}
        except Exception as error:
            raise FeedError(
                f"onnx.reference failed on {self._label}: {error}\n  Check the values that are fed."
            ) from error


def _as_declared(result: Any, kind: onnx.TypeProto) -> Any:
    array = np.asarray(result, dtype_of(kind.tensor_type.elem_type))
    return array.astype(object) if array.dtype.kind == "U" else array
