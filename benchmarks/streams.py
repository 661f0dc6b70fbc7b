"""One push of each streamable model, beside tract's pulse and ONNX Runtime on our streaming ONNX.

    python benchmarks/streams.py [--others FOLDER] [--sequence FILE] [--seconds 1] [NAME ...]

tract is timed where it runs the model as exported, whether or not its ends are exact.
"""

import argparse
import statistics
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import tract
from workloads import DATA, noise, streams

import loopwise as lw
from loopwise.cli.peers import load_peers
from loopwise.cli.stopwatch import median_seconds

WARM_UP_CHUNKS = 200
TAIL_PUSHES = 10_000
# Those that it runs as exported. It also takes local_attn, but attends only within each chunk.
IN_TRACT = {"tcn", "matchbox", "crn", "lstm", "seanet", "hifigan", "fsmn"}


def warmed(stream, feeds):
    for _ in range(WARM_UP_CHUNKS):
        stream.push(feeds)
    return partial(stream.push, feeds)


def tract_pulse(path, shape, chunk, x):
    model = tract.onnx().load(str(path))
    model.set_input_fact(0, ",".join([*map(str, shape), "f32"]))
    model.set_output_fact(0, None)
    typed = model.into_model()
    typed.transform(tract.Pulse(chunk, symbol="T"))
    state = typed.into_runnable().spawn_state()
    for _ in range(WARM_UP_CHUNKS):
        state.run([x])
    return lambda: state.run([x])[0].to_numpy()


def onnxruntime_stream(path, chunk, x):
    import onnxruntime  # After `workloads` has turned off its telemetry.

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


def chunked_models(workloads, seconds):
    print(
        "| model | loopwise (µs) | 99.9% | tract | gain over tract "
        "| ONNX Runtime | gain | compile (s) |"
    )
    print("| --- " * 8 + "|")
    gains = {"tract": [], "ONNX Runtime": []}
    for path, feeds, chunk, inputs in workloads:
        start = time.perf_counter()
        stream = lw.stream(path, chunk=chunk, threads=1, cache=False)
        compiling, x = time.perf_counter() - start, feeds["x"]
        calls = {
            "loopwise": warmed(stream, feeds),
            "tract": tract_pulse(path, inputs["x"], chunk, x) if path.stem in IN_TRACT else None,
            "ONNX Runtime": onnxruntime_stream(path, chunk, x),
        }
        times = median_seconds({key: call for key, call in calls.items() if call}, seconds)
        tail = np.percentile(timeit.repeat(calls["loopwise"], number=1, repeat=TAIL_PUSHES), 99.9)
        cells = [f"{each * 1e6:.1f}" for each in (times["loopwise"], tail)]
        for peer, ratios in gains.items():
            if peer in times:
                ratios.append(times[peer] / times["loopwise"])
                cells += [f"{times[peer] * 1e6:.1f}", f"{ratios[-1]:.1f}x"]
            else:
                cells += ["-", "-"]
        print(f"| {path.stem} | {' | '.join(cells)} | {compiling:.1f} |", flush=True)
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
    parser.add_argument("--others", type=Path, help="the folder of other_models.py")
    arguments = parser.parse_args()
    names, workloads = arguments.names, streams(arguments.others)
    chunked_models([w for w in workloads if not names or w.path.stem in names], arguments.seconds)
    if "hop" in names or not (names or arguments.others):
        window_model(arguments.seconds)
    if arguments.sequence:
        step_model(arguments.sequence, arguments.seconds)
