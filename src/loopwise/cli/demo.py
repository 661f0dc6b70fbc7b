"""`loopwise demo`: a small denoiser with random weights, compiled, streamed and checked."""

import time
from functools import partial

import numpy as np
import typer

import loopwise
from loopwise.cli.bench import comparison, largest_error
from loopwise.cli.options import console
from loopwise.cli.stopwatch import format_seconds, median_seconds
from loopwise.runtime.drafts import scratch_folder

_TOLERANCE = 1e-4


def demo() -> None:
    """Build a small audio model, compile it, stream it, check both and time them."""
    from loopwise.cli.demo_model import SAMPLE_RATE, denoiser, reference_results

    model, samples, hop = denoiser(), SAMPLE_RATE // 10, SAMPLE_RATE // 100
    console.print(f"Built a denoiser of {len(model.graph.node)} nodes: filter bank, GRU, mask.")
    tone = np.sin(np.arange(samples) * (2 * np.pi * 440 / SAMPLE_RATE))
    noisy = tone + 0.1 * np.random.default_rng(0).standard_normal(samples)
    feeds = {"audio": noisy.astype(np.float32).reshape(1, 1, -1)}

    start = time.perf_counter()
    compiled = loopwise.compile(model, cache=False)
    results = list(compiled.run(feeds).values())
    console.print(f"Compiled it to native code in {format_seconds(time.perf_counter() - start)}.")

    stream = loopwise.stream(model, time={"audio": 2}, chunk=hop, cache=False)
    chunks = np.split(feeds["audio"], samples // hop, axis=2)
    parts = [*(stream.push({"audio": chunk}) for chunk in chunks), stream.flush()]
    streamed = np.concatenate([part["clean"] for part in parts], axis=2)
    console.print(f"Streamed it in {len(chunks)} chunks of {hop} samples.")

    error = largest_error([*results, streamed], reference_results(model, feeds) * 2)
    console.print(f"Checked both against ONNX's reference: the largest error is {error:.1e}.")
    if error > _TOLERANCE:
        console.print(f"That is more than the {_TOLERANCE} allowed: a fault in loopwise.")
        raise typer.Exit(1)

    push = median_seconds({"push": partial(stream.push, {"audio": chunks[0]})}, 0.1)["push"]
    console.print(f"\nOne push of {1000 * hop // SAMPLE_RATE} ms takes {format_seconds(push)}.")
    console.print(f"One offline run on {1000 * samples // SAMPLE_RATE} ms of audio, on one thread:")
    with scratch_folder() as folder:
        path = folder / "denoiser.onnx"
        path.write_bytes(model.SerializeToString())
        console.print(comparison(compiled, path, feeds, seconds=0.3))
