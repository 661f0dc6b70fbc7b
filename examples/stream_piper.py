"""Speaks with a Piper voice, and gives the first audio long before the sentence is complete.

python examples/stream_piper.py en_US-ljspeech-medium.onnx speech.wav [--phonemes IPA]

The voice is from rhasspy/piper-voices, with its .onnx.json beside it. Its front half looks at the
whole sentence, so it runs offline. The vocoder does most of the work, and it streams.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import soundfile

import loopwise as lw

FRAMES, AUDIO = "/Mul_7_output_0", "/dec/Tanh_output_0"  # What the vocoder takes and gives.
CHUNK = 8  # Frames, of 256 samples each.
SCALES = np.array([0.667, 1, 0.8], np.float32)  # Noise, slowness, and noise in the durations.
PHONEMES = "ðə fˈɜːst wˈɜːdz ɑːɹ hˈɜːd bɪfˌoːɹ ðə lˈæst ɑːɹ kəmpjˈuːɾᵻd."  # noqa: RUF001


def feeds_for(phonemes, table):
    """Piper marks the start and the end, and puts a blank behind each symbol."""
    ids = [id for symbol in f"^{phonemes}" for id in table[symbol] + table["_"]] + table["$"]
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": SCALES}


def speak(vocoder, frames):
    """Blocks of samples, each as soon as it is computed."""
    vocoder.reset()
    for start in range(0, frames.shape[2], CHUNK):
        yield vocoder.push({FRAMES: frames[..., start : start + CHUNK]})[AUDIO].ravel()
    yield vocoder.flush()[AUDIO].ravel()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("voice")
    parser.add_argument("speech")
    parser.add_argument("--phonemes", default=PHONEMES, help="as from espeak-ng --ipa")
    arguments = parser.parse_args()
    settings = json.loads(Path(f"{arguments.voice}.json").read_text("utf-8"))
    if unknown := set(arguments.phonemes) - set(settings["phoneme_id_map"]):
        parser.error(f"the voice has no phoneme {sorted(unknown)}")
    feeds = feeds_for(arguments.phonemes, settings["phoneme_id_map"])

    front = lw.compile(arguments.voice, outputs=[FRAMES])
    cut = {"inputs": [FRAMES], "outputs": [AUDIO]}
    vocoder = lw.stream(arguments.voice, **cut, time={FRAMES: 2}, chunk=CHUNK)
    front.warm(feeds)
    next(speak(vocoder, front.run(feeds)[FRAMES]))  # A stream compiles when it sees its sizes.

    start, blocks, times = time.perf_counter(), [], []
    frames = front.run(feeds)[FRAMES]
    for block in filter(len, speak(vocoder, frames)):
        blocks.append(block)  # A program would play it here.
        times.append((time.perf_counter() - start) * 1000)
    samples, rate = np.concatenate(blocks), settings["audio"]["sample_rate"]
    soundfile.write(arguments.speech, samples, rate, "FLOAT")
    print(f"First audio after {times[0]:.0f} ms.")
    print(f"All {len(samples) / rate:.1f} s of it after {times[-1]:.0f} ms.")

    offline = lw.compile(arguments.voice, **cut).run({FRAMES: frames})[AUDIO].ravel()
    np.testing.assert_allclose(samples, offline, rtol=0, atol=1e-4)
    print(f"It matches the offline vocoder within {np.abs(samples - offline).max():.1e}.")


if __name__ == "__main__":
    main()
