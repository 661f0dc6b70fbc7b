"""Times a token of a decoder with `past_key_values.*` inputs, at several lengths of its cache.

python benchmarks/step_decoders.py model.onnx [threads]
"""

import statistics
import sys
import time

import numpy as np
import onnx

import loopwise as lw

LENGTHS, TOKENS = (32, 512, 2048), 24


def main(path: str, threads: int = 1) -> None:
    names = [value.name for value in onnx.load(path, load_external_data=False).graph.input]
    pairs = {x: x.replace("past_key_values", "present") for x in names if "past_key_values" in x}
    stream = lw.stream(path, state=pairs, capacity=4096, threads=threads)
    rng = np.random.default_rng(0)

    def push(held: int, count: int) -> float:
        feeds = {
            "input_ids": rng.integers(0, 200, (1, 1, count)),
            "position_ids": np.arange(held, held + count)[None, None],
            "attention_mask": np.ones((1, held + count), np.int64),
        }
        feeds = {name: x for name, x in feeds.items() if name in names}
        start = time.perf_counter()
        stream.push(feeds)
        return (time.perf_counter() - start) * 1e3

    push(0, 8), push(8, 1)  # Both compiles.
    for held in LENGTHS:
        stream.reset()
        prompt = push(0, held)
        token = statistics.median(push(held + at, 1) for at in range(TOKENS))
        print(f"{held:5} held: {token:6.2f} ms a token, {prompt:7.1f} ms for the prompt")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
