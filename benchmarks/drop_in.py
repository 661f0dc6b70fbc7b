"""Runs the `silero-vad` and `openwakeword` packages, unchanged, on ONNX Runtime and on loopwise.

    pip install torch onnxruntime scipy scikit-learn requests tqdm
    pip install --no-deps silero-vad openwakeword==0.5.1  # That release includes its models.
    python benchmarks/drop_in.py

Exits with status 1 if a result differs by more than 1e-4 of its largest magnitude, or of 1.
"""

import importlib
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from scipy.io import wavfile
from workloads import DATA

from loopwise.cli.bench import largest_error

TOLERANCE = 1e-4


def silero_jobs(samples):
    import silero_vad
    import torch

    audio = torch.from_numpy(samples / np.float32(32768))
    step = silero_vad.load_silero_vad(onnx=True)
    older = silero_vad.load_silero_vad(onnx=True, opset_version=15)
    sequence = silero_vad.load_silero_vad(sequence=True)

    def timestamps():
        spans = silero_vad.get_speech_timestamps(audio, step)
        return [np.array(span[edge]) for span in spans for edge in ("start", "end")]

    return {
        "speech timestamps": timestamps,
        "16 kHz": lambda: [step.audio_forward(audio, 16000).numpy()],
        "8 kHz": lambda: [step.audio_forward(audio[::2], 8000).numpy()],
        "batch of 2": lambda: [step.audio_forward(torch.stack([audio, -audio]), 16000).numpy()],
        "opset 15": lambda: [older.audio_forward(audio, 16000).numpy()],
        "sequence": lambda: [sequence.audio_forward(audio.numpy())],
    }


def wake_word_jobs(samples):
    import openwakeword

    np.random.seed(0)  # The package fills its buffers with noise.
    detector = openwakeword.Model(inference_framework="onnx")
    vad = openwakeword.VAD()
    clips = samples[: 4 * 32000].reshape(4, -1)

    def scores():
        frames = detector.predict_clip(samples)
        table = np.array([list(frame.values()) for frame in frames])
        return [table, detector.preprocessor.feature_buffer]

    return {
        "scores and features": scores,
        "embedded clips": lambda: [detector.preprocessor.embed_clips(clips)],
        "voice activity": lambda: [np.array([vad.predict(clip[:4800]) for clip in clips])],
    }


def run_jobs(engine):
    """Results and seconds by job. Each job runs twice, so that compiling is not timed."""
    sys.modules["onnxruntime"] = importlib.import_module(engine)
    _, samples = wavfile.read(DATA / "models/noisy_speech.wav")
    measured = {}
    for package, jobs in {"silero-vad": silero_jobs, "openwakeword": wake_word_jobs}.items():
        for name, job in jobs(samples).items():
            job()
            start = time.perf_counter()
            measured[f"{package}: {name}"] = job(), time.perf_counter() - start
    return measured


def main():
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as processes:
        ours, theirs = processes.map(run_jobs, ["loopwise", "onnxruntime"])
    print("| job | loopwise (ms) | ONNX Runtime | error |\n" + "| --- " * 4 + "|")
    errors = []
    for name, (expected, their_time) in theirs.items():
        actual, our_time = ours[name]
        errors.append(largest_error(actual, expected))
        print(f"| {name} | {our_time * 1e3:.1f} | {their_time * 1e3:.1f} | {errors[-1]:.0e} |")
    sys.exit(int(max(errors) > TOLERANCE))


if __name__ == "__main__":
    main()
