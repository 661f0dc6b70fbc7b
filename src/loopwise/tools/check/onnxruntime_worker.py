"""Runs models in ONNX Runtime for a parent process, which thus survives a crash.

It is a script, and imports nothing of loopwise. A request is a model's number with either its
path or bytes, to load it, or feeds, to run it. A reply is the outputs, or an error's text.
"""

import os
import pickle
import sys
from typing import Any


def _answer(sessions: dict[int, Any], number: int, request: Any) -> dict[str, Any]:
    import onnxruntime

    if isinstance(request, dict):
        names = [output.name for output in sessions[number].get_outputs()]
        return dict(zip(names, sessions[number].run(names, request), strict=True))
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_reuse = False  # It would take dimensions of one name to be equal.
    options.enable_cpu_mem_arena = False
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    sessions[number] = onnxruntime.InferenceSession(request, options, ["CPUExecutionProvider"])
    return {}


def _serve() -> None:
    sessions: dict[int, Any] = {}
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # Whatever a library prints must not mix with the replies.
        while True:
            number, request = pickle.load(sys.stdin.buffer)
            reply: dict[str, Any] | str
            try:
                reply = _answer(sessions, number, request)
            except Exception as error:  # ONNX Runtime's errors have no common base.
                reply = " ".join(str(error).split()) or type(error).__name__
            pickle.dump(reply, replies)
            replies.flush()


if __name__ == "__main__":
    _serve()
