"""Other ONNX runtimes, each in its quickest ordinary use from Python, for comparison only."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

from loopwise.runtime.memory import Array

Feeds: TypeAlias = Mapping[str, Array]
PeerRun: TypeAlias = Callable[[], Sequence[Array]]  # Gives the outputs in the model's order.


def _onnxruntime(path: Path, feeds: Feeds, threads: int) -> PeerRun:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return partial(session.run, [output.name for output in session.get_outputs()], dict(feeds))


def load_openvino(path: Path, feeds: Feeds, threads: int, *, is_exact: bool = True) -> PeerRun:
    """Unless it `is_exact`, it runs as it comes: in bfloat16, where the processor has that."""
    # Importing its converter would send usage data, which a benchmark must not do unasked.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    import openvino

    core = openvino.Core()
    model = core.read_model(str(path))
    used = {name: feeds[name] for port in model.inputs for name in port.names if name in feeds}
    model.reshape({name: list(array.shape) for name, array in used.items() if array.ndim})
    settings: dict[str, object] = {"INFERENCE_NUM_THREADS": threads}
    settings |= {"INFERENCE_PRECISION_HINT": "f32"} if is_exact else {}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(used, share_inputs=True).to_tuple()


def _tract(path: Path, feeds: Feeds, threads: int) -> PeerRun:
    import tract

    model = tract.onnx().load(str(path))
    arrays = [feeds[model.input_name(index)] for index in range(model.input_count())]
    for index, array in enumerate(arrays):
        kind = "bool" if array.dtype == bool else f"{array.dtype.kind}{array.itemsize * 8}"
        model.set_input_fact(index, ",".join([*map(str, array.shape), kind]))
    for index in range(model.output_count()):
        model.set_output_fact(index, None)
    runnable = model.into_model().into_runnable()
    return lambda: [output.to_numpy() for output in runnable.run(arrays)]


_PEERS: dict[str, tuple[str, Callable[[Path, Feeds, int], PeerRun]]] = {
    "ONNX Runtime": ("onnxruntime", _onnxruntime),
    "OpenVINO": ("openvino", load_openvino),
    "tract": ("tract", _tract),
}


def load_peers(path: Path, feeds: Feeds, threads: int = 1) -> dict[str, PeerRun | str]:
    """A runner that has worked once for each peer that is installed, or why there is none."""
    peers: dict[str, Any] = {}
    for name, (package, load) in _PEERS.items():
        if find_spec(package):
            try:
                peers[name] = load(path, feeds, threads)
                peers[name]()
            except Exception as error:
                peers[name] = " ".join(str(error).split())[:80] or type(error).__name__
    return peers
