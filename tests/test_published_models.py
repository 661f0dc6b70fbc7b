"""Real models on real speech, each carrying its own state, beside ONNX Runtime."""

import json

import numpy as np
import pytest
import soundfile
from numpy.lib.stride_tricks import sliding_window_view

import loopwise as lw
from tests.support import DATA, assert_close, needs_data, noise, reference, reference_session

pytestmark = needs_data

WINDOW = np.sqrt(np.hanning(513)[:-1])
STREAMS = (
    *("tdnnf", "tcn", "matchbox", "crn", "lstm", "seanet", "hifigan", "tasnet", "fsmn"),
    *("stft_front", "unet1d", "local_attn", "bilstm", "global_norm", "squeeze_excite", "full_attn"),
)


def recording(name="noisy_speech"):
    return soundfile.read(DATA / "models" / f"{name}.wav", dtype="float32")[0]


def frames(signal, length, hop):
    return sliding_window_view(signal, length, axis=0)[::hop]


def spectra():
    spectrum = np.fft.rfft(frames(np.pad(recording(), 256, "reflect"), 512, 256) * WINDOW)
    return np.stack([spectrum.real, spectrum.imag], axis=-1)


def mel_windows():
    mel = reference(DATA / "models" / "oww_melspec.onnx", {"input": recording()[None] * 32767})
    return frames(mel["output"][0, 0] / 10 + 2, 76, 8).transpose(0, 2, 1)


STEPS = {
    "silero_vad": lambda: frames(np.pad(recording(), (64, 0)), 576, 512),
    "dtln_1": lambda: abs(np.fft.rfft(frames(recording(), 512, 128))),
    "dtln_2": lambda: frames(recording(), 512, 128),
    "gtcrn": spectra,
    "oww_melspec": lambda: frames(recording() * 32767, 1760, 1280),
    "oww_embedding": mel_windows,
}


def stepped(run, name):
    """The outputs of each step, with the state fed back."""
    facts = json.loads((DATA / "models" / "models.json").read_text())[name]
    feeds = {key: np.zeros(shape, np.float32) for key, shape in facts["shapes"].items()}
    feeds |= {key: np.array(value) for key, value in facts["constants"].items()}
    signal = next(iter(feeds))
    for step in STEPS[name]():
        feeds[signal] = step.astype(np.float32).reshape(feeds[signal].shape)
        results = run(feeds)
        feeds |= {key: results[output] for key, output in facts["state"].items()}
        yield results


@pytest.mark.parametrize("name", STEPS)
def test_a_real_time_model_follows_onnx_runtime_over_speech(name, target):
    path = DATA / "models" / f"{name}.onnx"
    session = reference_session(path)
    names = [output.name for output in session.get_outputs()]
    theirs = stepped(lambda feeds: dict(zip(names, session.run(None, feeds), strict=True)), name)
    for actual, expected in zip(stepped(lw.compile(path).run, name), theirs, strict=True):
        assert_close(actual, expected)


def test_gtcrn_reproduces_its_authors_recording():
    compiled = lw.compile(DATA / "models" / "gtcrn.onnx")
    spectrum = np.array([step["enh"][0, :, 0] @ [1, 1j] for step in stepped(compiled.run, "gtcrn")])
    pieces = np.fft.irfft(spectrum) * WINDOW
    enhanced = (pieces[:-1, 256:] + pieces[1:, :256]).reshape(-1)
    np.testing.assert_allclose(enhanced, recording("gtcrn_enhanced"), rtol=0, atol=1e-4)


def test_silero_takes_its_other_branch_at_8_khz():
    path = DATA / "models" / "silero_vad.onnx"
    feeds = {"input": noise(3, 288), "state": noise(2, 3, 128), "sr": np.array(8000)}
    assert_close(lw.compile(path).run(feeds), reference(path, feeds))


@pytest.mark.parametrize("name", STREAMS)
def test_an_offline_model_matches_at_every_length_with_one_general_compile(name):
    facts = json.loads((DATA / "streams" / "streams.json").read_text())[name]
    path, multiple = DATA / "streams" / f"{name}.onnx", facts["multiple"]
    compiled = lw.compile(path)
    for chunks in (3, 10, 17, 0, 5):
        length = facts["minimum"] + chunks * (facts["chunk"] + 1) // multiple * multiple
        feeds = {"x": noise(*(length if n == "T" else n for n in facts["inputs"]["x"]))}
        if name != "stft_front" or chunks:  # At its minimum, that model's last pool has no output.
            assert_close(compiled.run(feeds), reference(path, feeds))
    assert len(compiled._variants.compiled) == 2
