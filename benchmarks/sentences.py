"""Text to speech on sentences of ever new lengths, beside ONNX Runtime.

    pip install huggingface_hub
    python benchmarks/sentences.py [--threads 1] [NAME ...]

"New sentences" is the mean time from the third on, with no cache. "Restart" is a new process that
loads the model and speaks three sentences, after `warm` has filled a temporary cache. Phonemes and
Kokoro's style are drawn at random.
"""

import argparse
import resource
import tempfile
import time

import numpy as np
from workloads import in_new_process

LENGTHS = (40, 55, 70, 23, 96, 48, 31, 120, 62)
FILES = {
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}


def sentence(name, length):
    random = np.random.default_rng(length)
    if name == "piper":
        ids, scales = random.integers(3, 60, (1, length)), np.float32([0, 1, 0])
        return {"input": ids, "input_lengths": np.array([length]), "scales": scales}
    ids = np.pad(random.integers(43, 69, (1, length // 2)), [(0, 0), (1, 1)])
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    return {"input_ids": ids, "style": style, "speed": np.float32([1])}


def ours(path, threads, cache):
    import loopwise

    return loopwise.compile(path, threads=threads, cache=cache).run


def theirs(path, threads, _):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def new_sentences(name, path, threads):
    runs, seconds = [load(path, threads, False) for load in (ours, theirs)], [0.0, 0.0]
    for number, length in enumerate(LENGTHS):
        for at, run in enumerate(runs):
            start = time.perf_counter()
            run(sentence(name, length))
            seconds[at] += (time.perf_counter() - start) * (number >= 2)
    return [total / (len(LENGTHS) - 2) for total in seconds]


def warm(name, path, threads, cache):
    import loopwise

    start = time.perf_counter()
    loopwise.compile(path, threads=threads, cache=cache).warm(sentence(name, 50))
    return time.perf_counter() - start


def restart(load, name, path, threads, cache):
    start = time.perf_counter()
    run = load(path, threads, cache)
    for length in LENGTHS[:3]:
        run(sentence(name, length))
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def main():
    from huggingface_hub import hf_hub_download

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    columns = "new sentences (ms) | ONNX Runtime | gain | warm (s) | restart (s) | ONNX Runtime"
    print(f"| model | {columns} | peak (MB) | ONNX Runtime |\n{'| --- ' * 9}|")
    for name in arguments.names or FILES:
        given = name, hf_hub_download(*FILES[name]), arguments.threads
        mine, other = in_new_process(new_sentences, *given)
        with tempfile.TemporaryDirectory() as cache:
            warming = in_new_process(warm, *given, cache)
            a, b = (in_new_process(restart, load, *given, cache) for load in (ours, theirs))
        print(
            f"| {name} | {mine * 1e3:.0f} | {other * 1e3:.0f} | {other / mine:.2f}x "
            f"| {warming:.0f} | {a[0]:.2f} | {b[0]:.2f} | {a[1]} | {b[1]} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
