"""An optimizing compiler for neural networks that run over time."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import loopwise.runtime.forking  # noqa: F401 (A fork may come while the compiler is imported.)
from loopwise.errors import FeedError as FeedError
from loopwise.errors import LoopwiseError as LoopwiseError
from loopwise.errors import ModelError as ModelError
from loopwise.errors import OptionError as OptionError
from loopwise.errors import UnsupportedError as UnsupportedError

if TYPE_CHECKING:
    from loopwise.api.batch import StreamBatch as StreamBatch
    from loopwise.api.builder import Builder as Builder
    from loopwise.api.explain import explain as explain
    from loopwise.api.export import Export as Export
    from loopwise.api.export import export as export
    from loopwise.api.faster import apply_if_faster as apply_if_faster
    from loopwise.api.kaldi import load_kaldi as load_kaldi
    from loopwise.api.mixed import ReferenceWarning as ReferenceWarning
    from loopwise.api.model import Model as Model
    from loopwise.api.model import compile as compile
    from loopwise.api.optimize import apply_transform as apply_transform
    from loopwise.api.optimize import optimize as optimize
    from loopwise.api.optimize import optimize_file as optimize_file
    from loopwise.api.plan import Plan as Plan
    from loopwise.api.plan import plan as plan
    from loopwise.api.session import InferenceSession as InferenceSession
    from loopwise.api.session_options import ExecutionMode as ExecutionMode
    from loopwise.api.session_options import ExecutionOrder as ExecutionOrder
    from loopwise.api.session_options import GraphOptimizationLevel as GraphOptimizationLevel
    from loopwise.api.session_options import OrtValue as OrtValue
    from loopwise.api.session_options import RunOptions as RunOptions
    from loopwise.api.session_options import SessionOptions as SessionOptions
    from loopwise.api.session_options import disable_telemetry_events as disable_telemetry_events
    from loopwise.api.session_options import get_all_providers as get_all_providers
    from loopwise.api.session_options import get_available_providers as get_available_providers
    from loopwise.api.session_options import get_device as get_device
    from loopwise.api.session_options import (
        set_default_logger_severity as set_default_logger_severity,
    )
    from loopwise.api.session_options import (
        set_default_logger_verbosity as set_default_logger_verbosity,
    )
    from loopwise.api.session_options import set_seed as set_seed
    from loopwise.api.session_types import ModelMetadata as ModelMetadata
    from loopwise.api.session_types import NodeArg as NodeArg
    from loopwise.api.stream import Stream as Stream
    from loopwise.api.streaming import stream as stream
    from loopwise.api.streaming import to_streaming as to_streaming
    from loopwise.api.version import __version__ as __version__
    from loopwise.graph import Graph as Graph
    from loopwise.report.data import Explanation as Explanation
    from loopwise.rewrite.patterns import op as op
    from loopwise.rewrite.registry import register as register
    from loopwise.rewrite.rule import rule as rule
    from loopwise.rewrite.transform import Transform as Transform
    from loopwise.streaming import StreamError as StreamError

# Names are imported on first use, so that a program pays only for the parts that it calls.
_HOMES = {
    "Builder": "loopwise.api.builder",
    "Export": "loopwise.api.export",
    "export": "loopwise.api.export",
    "Graph": "loopwise.graph",
    "Model": "loopwise.api.model",
    "compile": "loopwise.api.model",
    "Stream": "loopwise.api.stream",
    "StreamBatch": "loopwise.api.batch",
    "stream": "loopwise.api.streaming",
    "StreamError": "loopwise.streaming",
    "to_streaming": "loopwise.api.streaming",
    "Transform": "loopwise.rewrite.transform",
    "apply_if_faster": "loopwise.api.faster",
    "apply_transform": "loopwise.api.optimize",
    "explain": "loopwise.api.explain",
    "Explanation": "loopwise.report.data",
    "load_kaldi": "loopwise.api.kaldi",
    "op": "loopwise.rewrite.patterns",
    "optimize": "loopwise.api.optimize",
    "optimize_file": "loopwise.api.optimize",
    "Plan": "loopwise.api.plan",
    "plan": "loopwise.api.plan",
    "ReferenceWarning": "loopwise.api.mixed",
    "register": "loopwise.rewrite.registry",
    "rule": "loopwise.rewrite.rule",
    "__version__": "loopwise.api.version",
    # ONNX Runtime's names.
    "InferenceSession": "loopwise.api.session",
    "ModelMetadata": "loopwise.api.session_types",
    "NodeArg": "loopwise.api.session_types",
    "ExecutionMode": "loopwise.api.session_options",
    "ExecutionOrder": "loopwise.api.session_options",
    "GraphOptimizationLevel": "loopwise.api.session_options",
    "OrtValue": "loopwise.api.session_options",
    "RunOptions": "loopwise.api.session_options",
    "SessionOptions": "loopwise.api.session_options",
    "disable_telemetry_events": "loopwise.api.session_options",
    "get_all_providers": "loopwise.api.session_options",
    "get_available_providers": "loopwise.api.session_options",
    "get_device": "loopwise.api.session_options",
    "set_default_logger_severity": "loopwise.api.session_options",
    "set_default_logger_verbosity": "loopwise.api.session_options",
    "set_seed": "loopwise.api.session_options",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'loopwise' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
