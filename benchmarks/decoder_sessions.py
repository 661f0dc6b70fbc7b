"""Times a decoder's step through `InferenceSession` on one thread, its cache fed and returned.

    python benchmarks/decoder_sessions.py model.onnx [HEAD_SIZE]

The model is optimum's export with a past, or onnxruntime-genai's, which leaves the head size open.
"""

import statistics
import sys
import time

import numpy as np
import onnxruntime

import loopwise

HELD = (32, 512, 2048)
STEPS = 24


def milliseconds(session, held, head_size):
    """The median step, from `held` tokens on."""
    inputs = {each.name: each.shape for each in session.get_inputs()}
    names = [each.name.replace("present", "past_key_values") for each in session.get_outputs()]
    random = np.random.default_rng(0)
    feeds = {
        name: random.standard_normal((1, shape[1], held, head_size), np.float32)
        for name, shape in inputs.items()
        if name.startswith("past")
    }
    times = []
    for position in range(held, held + STEPS):
        feeds["input_ids"] = random.integers(0, 200, (1, 1))
        feeds["attention_mask"] = np.ones((1, position + 1), np.int64)
        feeds["position_ids"] = np.array([[position]])
        given = {name: feeds[name] for name in inputs}
        start = time.perf_counter()
        results = session.run(None, given)
        times.append(time.perf_counter() - start)
        feeds = dict(zip(names, results, strict=True))
    return statistics.median(times) * 1e3


def main(path, head_size=64):
    print("| ms a token | " + " | ".join(map(str, HELD)) + " |\n" + "| --- " * 4 + "|")
    for engine in (loopwise, onnxruntime):
        options = engine.SessionOptions()
        options.intra_op_num_threads = 1
        session = engine.InferenceSession(path, options)
        row = (f"{milliseconds(session, held, int(head_size)):.2f}" for held in HELD)
        print(f"| {engine.__name__} | {' | '.join(row)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
