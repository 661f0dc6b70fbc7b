"""One push of each streamable model, beside tract's pulse and ONNX Runtime on our streaming ONNX.

    python benchmarks/streams.py [--seconds 1] [--sequence silero_vad_16k_sequence.onnx] [NAME ...]

tract is timed where it runs the model as exported, whether or not its ends are exact.
"""

import argparse
import json
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import tract
from steps import DATA, noise

import loopwise as lw
from loopwise.cli.peers import load_peers
from loopwise.cli.timing import median_seconds

WARM_UP_CHUNKS = 200
# tract takes this model, but attends only within each chunk, which is other and less work.
WRONG_IN_TRACT = {"local_attn"}


def warmed(stream, feeds):
    for _ in range(WARM_UP_CHUNKS):
        stream.push(feeds)
    return partial(stream.push, feeds)


def tract_pulse(path, facts, x):
    try:
        model = tract.onnx().load(str(path))
        model.set_input_fact(0, ",".join([*map(str, facts["inputs"]["x"]), "f32"]))
        model.set_output_fact(0, None)
        typed = model.into_model()
        typed.transform(tract.Pulse(facts["chunk"], symbol="T"))
        state = typed.into_runnable().spawn_state()
        for _ in range(WARM_UP_CHUNKS):
            state.run([x])
    except tract.TractError:
        return None
    return lambda: state.run([x])[0].to_numpy()


def onnxruntime_stream(path, chunk, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = lw.to_streaming(path, chunk=chunk).SerializeToString()
    session = onnxruntime.InferenceSession(model, options)
    states = [each for each in session.get_inputs() if each.name.startswith("stream.state.")]
    types = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(int64)": np.int64}
    feeds = {each.name: np.zeros(each.shape, types[each.type]) for each in states}
    names = list(feeds)
    wanted = [*(name.replace("state", "next") for name in names), "y"]
    feeds |= {"x": x, "stream.frames": np.array(chunk)}
    return lambda: feeds.update(zip(names, session.run(wanted, feeds), strict=False))


def chunked_models(names, seconds):
    print("| model | loopwise (µs) | tract | gain | ONNX Runtime | gain | compile (s) |")
    print("| --- " * 7 + "|")
    gains = {"tract": [], "ONNX Runtime": []}
    for name, facts in json.loads((DATA / "streams/streams.json").read_text()).items():
        if not facts["streamable"] or (names and name not in names):
            continue
        path, chunk = DATA / f"streams/{name}.onnx", facts["chunk"]
        x = noise([chunk if size == "T" else size for size in facts["inputs"]["x"]])
        start = time.perf_counter()
        stream = lw.stream(path, chunk=chunk, threads=1, cache=False)
        compiling = time.perf_counter() - start
        calls = {
            "loopwise": warmed(stream, {"x": x}),
            "tract": None if name in WRONG_IN_TRACT else tract_pulse(path, facts, x),
            "ONNX Runtime": onnxruntime_stream(path, chunk, x),
        }
        times = median_seconds({key: call for key, call in calls.items() if call}, seconds)
        cells = [f"{times['loopwise'] * 1e6:.1f}"]
        for peer, ratios in gains.items():
            if peer in times:
                ratios.append(times[peer] / times["loopwise"])
            cells += (
                [f"{times[peer] * 1e6:.1f}", f"{ratios[-1]:.1f}x"]
                if peer in times
                else ["fails", ""]
            )
        print(f"| {name} | {' | '.join(cells)} | {compiling:.1f} |", flush=True)
    for peer, ratios in gains.items():
        if ratios:
            print(
                f"{peer}: mean {statistics.geometric_mean(ratios):.1f}x, least {min(ratios):.1f}x"
            )


def against_peers(title, push, path, feeds, seconds):
    peers = {name: run for name, run in load_peers(path, feeds).items() if callable(run)}
    times = median_seconds({"loopwise": push, **peers}, seconds)
    gain = min(times[name] for name in peers) / times["loopwise"]
    print(f"{title}: {gain:.1f}x;", ", ".join(f"{n} {t * 1e6:.0f} µs" for n, t in times.items()))


def window_model(seconds):
    path = DATA / "models/oww_embedding.onnx"
    push = warmed(
        lw.stream(path, time={"input_1": 1}, hop=8, threads=1), {"input_1": noise([1, 8, 32, 1])}
    )
    against_peers("oww_embedding, hop 8", push, path, {"input_1": noise([1, 76, 32, 1])}, seconds)


def step_model(sequence, seconds, steps=300):
    stream = lw.stream(
        DATA / "models/silero_vad.onnx",
        state={"state": "stateN"},
        constants={"sr": 16000},
        threads=1,
    )
    audio, zeros = noise([steps, 576]), np.zeros([1, 1, 128], np.float32)
    push = warmed(stream, {"input": audio[:, None]})
    feeds = {"input": audio, "h": zeros, "c": zeros}
    against_peers(f"silero_vad, {steps} steps", push, sequence, feeds, seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--sequence", type=Path, help="from the silero-vad package")
    arguments = parser.parse_args()
    chunked_models(arguments.names, arguments.seconds)
    if not arguments.names or "hop" in arguments.names:
        window_model(arguments.seconds)
    if arguments.sequence:
        step_model(arguments.sequence, arguments.seconds)
