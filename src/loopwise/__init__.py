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
    from loopwise.compat.session import InferenceSession as InferenceSession
    from loopwise.compat.session_options import ExecutionMode as ExecutionMode
    from loopwise.compat.session_options import ExecutionOrder as ExecutionOrder
    from loopwise.compat.session_options import GraphOptimizationLevel as GraphOptimizationLevel
    from loopwise.compat.session_options import OrtValue as OrtValue
    from loopwise.compat.session_options import RunOptions as RunOptions
    from loopwise.compat.session_options import SessionOptions as SessionOptions
    from loopwise.compat.session_options import disable_telemetry_events as disable_telemetry_events
    from loopwise.compat.session_options import get_all_providers as get_all_providers
    from loopwise.compat.session_options import get_available_providers as get_available_providers
    from loopwise.compat.session_options import get_device as get_device
    from loopwise.compat.session_options import (
        set_default_logger_severity as set_default_logger_severity,
    )
    from loopwise.compat.session_options import (
        set_default_logger_verbosity as set_default_logger_verbosity,
    )
    from loopwise.compat.session_options import set_seed as set_seed
    from loopwise.compat.session_types import ModelMetadata as ModelMetadata
    from loopwise.compat.session_types import NodeArg as NodeArg
    from loopwise.graph import Graph as Graph
    from loopwise.jit.mixed import ReferenceWarning as ReferenceWarning
    from loopwise.jit.model import Model as Model
    from loopwise.jit.model import compile as compile
    from loopwise.jit.streaming import stream as stream
    from loopwise.jit.streaming import to_streaming as to_streaming
    from loopwise.rewrite.patterns import op as op
    from loopwise.rewrite.registry import register as register
    from loopwise.rewrite.rule import rule as rule
    from loopwise.rewrite.transform import Transform as Transform
    from loopwise.runtime.batch import StreamBatch as StreamBatch
    from loopwise.runtime.stream import Stream as Stream
    from loopwise.streaming import StreamError as StreamError
    from loopwise.tools.builder import Builder as Builder
    from loopwise.tools.explain.data import Explanation as Explanation
    from loopwise.tools.explain.entry import explain as explain
    from loopwise.tools.export.entry import Export as Export
    from loopwise.tools.export.entry import export as export
    from loopwise.tools.faster import apply_if_faster as apply_if_faster
    from loopwise.tools.kaldi import load_kaldi as load_kaldi
    from loopwise.tools.optimize import apply_transform as apply_transform
    from loopwise.tools.optimize import optimize as optimize
    from loopwise.tools.optimize import optimize_file as optimize_file
    from loopwise.tools.plan import Plan as Plan
    from loopwise.tools.plan import plan as plan
    from loopwise.version import __version__ as __version__

# Names are imported on first use, so that a program pays only for the parts that it calls.
_HOMES = {
    "Builder": "loopwise.tools.builder",
    "Export": "loopwise.tools.export.entry",
    "export": "loopwise.tools.export.entry",
    "Graph": "loopwise.graph",
    "Model": "loopwise.jit.model",
    "compile": "loopwise.jit.model",
    "Stream": "loopwise.runtime.stream",
    "StreamBatch": "loopwise.runtime.batch",
    "stream": "loopwise.jit.streaming",
    "StreamError": "loopwise.streaming",
    "to_streaming": "loopwise.jit.streaming",
    "Transform": "loopwise.rewrite.transform",
    "apply_if_faster": "loopwise.tools.faster",
    "apply_transform": "loopwise.tools.optimize",
    "explain": "loopwise.tools.explain.entry",
    "Explanation": "loopwise.tools.explain.data",
    "load_kaldi": "loopwise.tools.kaldi",
    "op": "loopwise.rewrite.patterns",
    "optimize": "loopwise.tools.optimize",
    "optimize_file": "loopwise.tools.optimize",
    "Plan": "loopwise.tools.plan",
    "plan": "loopwise.tools.plan",
    "ReferenceWarning": "loopwise.jit.mixed",
    "register": "loopwise.rewrite.registry",
    "rule": "loopwise.rewrite.rule",
    "__version__": "loopwise.version",
    # ONNX Runtime's names.
    "InferenceSession": "loopwise.compat.session",
    "ModelMetadata": "loopwise.compat.session_types",
    "NodeArg": "loopwise.compat.session_types",
    "ExecutionMode": "loopwise.compat.session_options",
    "ExecutionOrder": "loopwise.compat.session_options",
    "GraphOptimizationLevel": "loopwise.compat.session_options",
    "OrtValue": "loopwise.compat.session_options",
    "RunOptions": "loopwise.compat.session_options",
    "SessionOptions": "loopwise.compat.session_options",
    "disable_telemetry_events": "loopwise.compat.session_options",
    "get_all_providers": "loopwise.compat.session_options",
    "get_available_providers": "loopwise.compat.session_options",
    "get_device": "loopwise.compat.session_options",
    "set_default_logger_severity": "loopwise.compat.session_options",
    "set_default_logger_verbosity": "loopwise.compat.session_options",
    "set_seed": "loopwise.compat.session_options",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'loopwise' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
