"""Both halves of DTLN after `lw.quantize`, beside LiteRT's int8 files: time for a step, and error.

    pip install ai-edge-litert
    python benchmarks/quantized.py [OTHER.wav ...] [--tolerance 0.05] [--seconds 2] [--keep FOLDER]

The weights are fitted on noisy_speech.wav. Errors are RMS, relative to the output's, with the state
carried: the worst over the OTHER recordings, which are mono at 16 kHz, or else on that recording.
With `--seconds 0`, steps are not timed.
"""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import soundfile
import workloads
from numpy.lib.stride_tricks import sliding_window_view

import loopwise as lw
from loopwise.cli.stopwatch import median_seconds

MODELS = workloads.DATA / "models"
HALVES = ("dtln_1", "dtln_2")
WINDOW, HOP = 512, 128


def state_of(name):
    return json.loads((MODELS / "models.json").read_text())[name]["state"]


def stream_of(model, name):
    return lw.stream(model, state=state_of(name), threads=1)


def only(results):
    [array] = results.values()
    return array


def signals(path):
    """The steps that each half is fed when DTLN enhances a recording."""
    samples, rate = soundfile.read(path, dtype="float32")
    if rate != 16_000 or samples.ndim != 1:
        raise SystemExit(f"{path} is not mono at 16 kHz.")
    frames = sliding_window_view(np.pad(samples, (WINDOW - HOP, 0)), WINDOW)[::HOP]
    spectra = np.fft.rfft(frames)[:, None, None]
    first = {"input_2": abs(spectra).astype(np.float32)}
    masks = only(stream_of(MODELS / "dtln_1.onnx", "dtln_1").push(first))
    return {
        "dtln_1": first,
        "dtln_2": {"input_4": np.fft.irfft(spectra * masks).astype(np.float32)},
    }


class LiteRT:
    def __init__(self, name):
        from ai_edge_litert.interpreter import Interpreter

        self.engine = Interpreter(str(MODELS / f"{name}_int8.tflite"), num_threads=1)
        self.engine.allocate_tensors()
        # A step has three axes, and the state four.
        self.inputs, self.outputs = (
            [each["index"] for each in sorted(details, key=lambda each: len(each["shape"]))]
            for details in (self.engine.get_input_details(), self.engine.get_output_details())
        )
        self.state = np.zeros_like(self.engine.get_tensor(self.inputs[1]))

    def step(self, x):
        self.engine.set_tensor(self.inputs[0], x)
        self.engine.set_tensor(self.inputs[1], self.state)
        self.engine.invoke()
        self.state = self.engine.get_tensor(self.outputs[1])
        return self.engine.get_tensor(self.outputs[0])


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("others", nargs="*", type=Path)
    parser.add_argument("--tolerance", type=float, default=0.05)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--keep", type=Path, help="A folder for the quantized models.")
    arguments = parser.parse_args()
    fitting = signals(MODELS / "noisy_speech.wav")
    others = [signals(path) for path in arguments.others] or [fitting]
    print("| model | error | LiteRT's error | float32 (µs) | quantized | LiteRT int8 | gain |")
    print("| --- " * 7 + "|")
    gains = []
    for name in HALVES:
        path = MODELS / f"{name}.onnx"
        small = lw.quantize(
            path, [fitting[name]], arguments.tolerance, state=state_of(name), threads=1
        )
        if arguments.keep:
            onnx.save(small, arguments.keep / f"{name}_quantized.onnx")
        original, ours, errors = stream_of(path, name), stream_of(small, name), []
        for feeds in (each[name] for each in others):
            expected, actual = (only(stream.fork().push(feeds)) for stream in (original, ours))
            theirs = np.stack([*map(LiteRT(name).step, only(feeds))])
            errors.append((error(actual, expected), error(theirs, expected)))
        cells = [f"{worst:.1%}" for worst in np.max(errors, 0)]
        if arguments.seconds:
            step = {key: x[100:101] for key, x in fitting[name].items()}
            calls = {
                "float32": partial(original.push, step),
                "quantized": partial(ours.push, step),
                "LiteRT": partial(LiteRT(name).step, only(step)[0]),
            }
            times = median_seconds(calls, arguments.seconds)
            gains.append(times["LiteRT"] / times["quantized"])
            cells += [*(f"{1e6 * each:.1f}" for each in times.values()), f"{gains[-1]:.2f}x"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if gains:
        print(f"\nThe geometric mean is {statistics.geometric_mean(gains):.2f}x.")


if __name__ == "__main__":
    main()
