"""Denoises a 16 kHz recording with GTCRN, 16 ms at a time and in constant memory.

python examples/denoise_gtcrn.py gtcrn.onnx noisy.wav clean.wav [--expect enhanced.wav]

The model is the streaming export of Xiaobin-Rong/gtcrn. It takes one frame of a spectrum and its
own state, so the STFT and its inverse are done here, as streams too.
"""

import argparse
import itertools
import os

import numpy as np
import soundfile

import loopwise as lw

RATE, HOP = 16_000, 256
WINDOW = np.sin(np.pi * np.arange(2 * HOP) / (2 * HOP))  # The square root of a periodic Hann.
STATE = {name: f"{name}_out" for name in ("conv_cache", "tra_cache", "inter_cache")}


def frames(blocks):
    """The frames of a centred STFT with reflected ends, each as soon as its samples are in."""
    recent = np.concatenate([next(blocks), next(blocks)])
    waiting = np.concatenate([recent[HOP:0:-1], recent])
    for block in itertools.chain(blocks, [None]):
        if block is None:
            block = recent[-2 : -HOP - 2 : -1]
        recent = np.concatenate([recent, block])[-2 * HOP :]
        waiting = np.concatenate([waiting, block])
        while len(waiting) >= 2 * HOP:
            yield waiting[: 2 * HOP]
            waiting = waiting[HOP:]


def denoise(stream, blocks):
    """Takes blocks of HOP samples, and gives as many samples, but for an incomplete last block."""
    overlap = None
    for frame in frames(blocks):
        spectrum = np.fft.rfft(frame * WINDOW).astype(np.complex64)
        # A push takes steps on a new axis 0: here, one step of [1, 257, 1, 2].
        result = stream.push({"mix": spectrum.view(np.float32).reshape(1, 1, -1, 1, 2)})["enh"]
        samples = np.fft.irfft(result.view(np.complex64).ravel()) * WINDOW
        if overlap is not None:  # The first half frame lies before the recording.
            yield overlap + samples[:HOP]  # The squares of the two windows add up to 1.
        overlap = samples[HOP:]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("model", "noisy", "clean"):
        parser.add_argument(name)
    parser.add_argument("--expect", help="a recording that the result must match")
    arguments = parser.parse_args()
    info = soundfile.info(arguments.noisy)
    if (info.samplerate, info.channels) != (RATE, 1) or info.frames <= HOP:
        parser.error(f"GTCRN takes one channel at {RATE} Hz, of more than {HOP} samples")
    if os.path.exists(arguments.clean) and os.path.samefile(arguments.noisy, arguments.clean):
        parser.error("the result would overwrite the recording")

    stream = lw.stream(arguments.model, state=STATE)
    with soundfile.SoundFile(arguments.clean, "w", RATE, 1, "FLOAT") as clean:
        for samples in denoise(stream, soundfile.blocks(arguments.noisy, HOP)):
            clean.write(samples)
    print(f'Wrote "{arguments.clean}".')

    if arguments.expect:
        got, expected = (soundfile.read(path)[0] for path in (arguments.clean, arguments.expect))
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4)
        print(f"It matches within {np.abs(got - expected).max():.1e}.")


if __name__ == "__main__":
    main()
