import json
import os
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile

from tests.support import DATA, assert_close, needs_data, noise, parse, reference

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"{package} is not installed")


@pytest.fixture
def example(monkeypatch, capsys):
    def call(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return call


@pytest.mark.parametrize(
    "name",
    [
        "custom_transform.py",
        "custom_cell.py",
        pytest.param(
            "torch_to_stream.py", marks=[needs("onnxscript"), pytest.mark.xdist_group("torch")]
        ),
    ],
)
def test_an_example_passes_its_own_check(example, name):
    assert "within" in example(name)


@needs_data
def test_gtcrn_gives_the_published_recording(example, tmp_path):
    names = ("gtcrn.onnx", "noisy_speech.wav", "gtcrn_enhanced.wav")
    model, noisy, enhanced = (DATA / "models" / name for name in names)
    printed = example("denoise_gtcrn.py", model, noisy, tmp_path / "out.wav", "--expect", enhanced)
    assert "matches" in printed


@pytest.mark.parametrize("length", [257, 512, 513, 1023, 1024, 2000])
def test_the_streamed_frames_are_those_of_a_centred_stft(length):
    frames, x = runpy.run_path(str(EXAMPLES / "denoise_gtcrn.py"))["frames"], noise(length)
    blocks = (x[start : start + 256] for start in range(0, length, 256))
    expected = np.lib.stride_tricks.sliding_window_view(np.pad(x, 256, "reflect"), 512)[::256]
    np.testing.assert_array_equal(list(frames(blocks)), expected)


def test_piper_is_streamed_behind_its_front_half(example, tmp_path):
    model = parse(
        """g (int64[1, N] input, int64[1] input_lengths, float[3] scales) => (float[1,1,S] output) {
            found = Gather(table, input)
            sounds = Transpose <perm = [0, 2, 1]> (found)
            total = ReduceSum(sounds, time)
            count = Cast <to = 1> (input_lengths)
            slowness = Gather(scales, second)
            duration = Mul(count, slowness)
            mean = Div(total, duration)
            "/Mul_7_output_0" = Sub(sounds, mean)
            wide = ConvTranspose <strides = [4], pads = [2, 2]> ("/Mul_7_output_0", up)
            "/dec/Tanh_output_0" = Tanh(wide)
            output = Identity("/dec/Tanh_output_0")
        }""",
        table=noise(200, 3),
        time=[2],
        second=1,
        up=noise(3, 1, 8),
    )
    onnx.save(model, voice := tmp_path / "voice.onnx")
    symbols = {symbol: [at] for at, symbol in enumerate("_^$ab")}
    settings = {"audio": {"sample_rate": 8000}, "phoneme_id_map": symbols}
    (tmp_path / "voice.onnx.json").write_text(json.dumps(settings))

    printed = example("stream_piper.py", voice, tmp_path / "out.wav", "--phonemes", "abba" * 3)
    assert "First audio after" in printed
    ids = np.array([[1, 0, *[3, 0, 4, 0, 4, 0, 3, 0] * 3, 2]])
    feeds = {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.ones(3, "f")}
    samples, rate = soundfile.read(tmp_path / "out.wav", dtype="float32")
    assert rate == 8000
    assert_close({"output": samples[None, None]}, reference(model, feeds))


SMALL = {"vocab_size": 50, "init_std": 0.3, "initializer_range": 0.3, "pad_token_id": 0}
LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, **SMALL}
GATED = {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 4, **LAYERS}
FAMILIES = {
    "gpt2": LAYERS,
    "llama": GATED,
    "gemma2": {"sliding_window": 5, **GATED},
    "bloom": LAYERS,
    "gpt_neox": {"intermediate_size": 24, "rotary_pct": 0.5, **LAYERS},
}


@needs("transformers")
@pytest.mark.xdist_group("torch")
@pytest.mark.parametrize("family", FAMILIES)
def test_text_is_generated_as_pytorch_does(family):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    module = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **FAMILIES[family]))
    own, prompt = runpy.run_path(str(EXAMPLES / "generate_text.py")), [4, 9, 1, 30, 2, 2, 7]
    stream = own["stream_of"](module.eval(), capacity=30)
    ids = np.array([prompt + list(own["generate"](stream, prompt, 20, end=None))])
    expected = module(torch.tensor(ids)).logits.numpy(force=True)
    np.testing.assert_array_equal(expected[0, 6:-1].argmax(1), ids[0, 7:])
    stream.reset()
    parts = [stream.push({"input_ids": part})["logits"] for part in np.split(ids, [1, 3, 4, 19], 1)]
    assert_close({"logits": np.concatenate(parts, 1)}, {"logits": expected})


@needs("transformers")
@pytest.mark.xdist_group("torch")
def test_speech_is_transcribed_as_pytorch_does():
    import torch
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    halves = {f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in sizes.items()}
    config = WhisperConfig(d_model=8, num_mel_bins=4, max_source_positions=10, **halves, **SMALL)
    whisper = WhisperForConditionalGeneration(config).eval()
    own = runpy.run_path(str(EXAMPLES / "transcribe.py"))
    halves = own["convert"](whisper, noise(1, 4, 20))
    for seed in (1, 2):
        features = noise(1, 4, 20, seed=seed)
        text = own["transcribe"](*halves, features, [1, 2], 9, end=None)
        given = torch.tensor([[1, 2, *text[:-1]]])
        logits = whisper(torch.tensor(features), decoder_input_ids=given).logits
        assert logits[0, 1:].argmax(1).tolist() == text


ON_A_LOCAL_CLUSTER = """
import runpy, sys, tempfile
import ray

with tempfile.TemporaryDirectory() as folder:  # The paths of its sockets must be short.
    ray.init(
        "local", num_cpus=2, include_dashboard=False, object_store_memory=10**8, _temp_dir=folder
    )
    try:
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        runpy.run_path(sys.argv.pop(1), run_name="__main__")
    finally:
        ray.shutdown()
"""


def offline_ray(home):
    """An environment in which Ray keeps to this machine."""
    # Without a cluster's configuration it asks cloud metadata servers, even with statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    return {key: value for key, value in os.environ.items() if not key.startswith("RAY_")} | {
        "HOME": str(home),
        "PYTHONPATH": str(ROOT / "src"),
        "RAY_USAGE_STATS_ENABLED": "0",
        # On Linux too: use the loopback address, rather than find the one that leads outside.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


@needs("ray")
def test_ray_processes_a_folder(tmp_path):
    model = parse(
        "g (float[1, 1, T] x) => (float[1, 1, T] y) { y = Conv <pads = [6, 2]> (x, w) }",
        w=noise(1, 1, 9),
    )
    onnx.save(model, tmp_path / "model.onnx")
    (folder := tmp_path / "in").mkdir()
    lengths = {"a.wav": 70_001, "a.flac": 5000, "b.wav": 3}
    for name, length in lengths.items():
        soundfile.write(folder / name, noise(length) / 8, 16_000)
    soundfile.write(folder / "a stereo.wav", noise(99, 2) / 8, 16_000)

    script = [sys.executable, "-c", ON_A_LOCAL_CLUSTER, EXAMPLES / "ray_folder.py"]
    ended = subprocess.run(
        [*script, "model.onnx", "in", "out"],
        cwd=tmp_path,
        env=offline_ray(tmp_path),
        capture_output=True,
        text=True,
    )
    assert "Wrote 3 of 4" in ended.stdout, ended.stderr
    assert ended.returncode == 1
    assert "a stereo.wav: " in ended.stderr
    assert {path.name for path in (tmp_path / "out").iterdir()} == {f"{n}.wav" for n in lengths}
    for name in lengths:
        x, y = (
            soundfile.read(path, dtype="float32")[0][None, None]
            for path in (folder / name, tmp_path / "out" / f"{name}.wav")
        )
        assert_close({"y": y}, reference(model, {"x": x}))
