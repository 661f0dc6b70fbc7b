"""`loopwise demo`: a small denoiser with random weights, from ONNX to checked native code."""

import tempfile
import time
from pathlib import Path

import numpy as np
import typer

import loopwise
from loopwise.cli.bench import comparison, largest_error
from loopwise.cli.options import console
from loopwise.cli.timing import format_seconds
from loopwise.formats.demo_model import SAMPLE_RATE, denoiser, reference_results

_SAMPLES = SAMPLE_RATE // 10
_TOLERANCE = 1e-4


def demo() -> None:
    """Build a small audio model, compile it, check it and time it."""
    model = denoiser()
    console.print(f"Built a denoiser of {len(model.graph.node)} nodes: filter bank, GRU, mask.")
    tone = np.sin(np.arange(_SAMPLES) * (2 * np.pi * 440 / SAMPLE_RATE))
    noisy = tone + 0.1 * np.random.default_rng(0).standard_normal(_SAMPLES)
    feeds = {"audio": noisy.astype(np.float32).reshape(1, 1, -1)}

    start = time.perf_counter()
    compiled = loopwise.compile(model)
    results = list(compiled.run(feeds).values())
    console.print(f"Compiled it to native code in {format_seconds(time.perf_counter() - start)}.")

    error = largest_error(results, reference_results(model, feeds))
    console.print(f"Checked it against ONNX's reference: the largest error is {error:.1e}.")
    if error > _TOLERANCE:
        console.print(f"That is more than the {_TOLERANCE} allowed: a fault in loopwise.")
        raise typer.Exit(1)

    console.print(f"\nOne run on {1000 * _SAMPLES // SAMPLE_RATE} ms of audio, on one thread:")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "denoiser.onnx")
        path.write_bytes(model.SerializeToString())
        console.print(comparison(compiled, path, feeds, seconds=0.3))
