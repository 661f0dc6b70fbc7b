import io
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile

from loopwise.cli import arrays, options
from loopwise.cli.audio.writer import AudioWriter
from loopwise.cli.main import main
from tests.support import (
    ABSENT,
    DATA,
    alias,
    assert_close,
    needs_data,
    noise,
    parse,
    reference,
    reference_session,
)

LONG = 40_001  # Several pushes, and no whole number of chunks.
ECHO = "y = Conv <pads = [3, 1]> (x, w)"
GAIN = parse("g (float[1, T] x) => (float[1, T] y) { y = Mul(x, k) }", k=np.float32(4))
COPY = parse("g (float[T] x) => (float[T] y) { y = Identity(x) }")


def filtering(body=ECHO, w=(1, 1, 5), **more):
    signature = f"g (float[batch, {w[1]}, T] x) => (float[batch, C, U] y)"
    return parse(f"{signature} {{ {body} }}", w=noise(*w) / 4, **more)


def record(name="in.wav", length=LONG, channels=1, rate=16_000, subtype=None):
    """Writes a file, and gives what it then holds as [1, channels, time]."""
    samples = np.clip(noise(length, channels) / 8, -0.9, 0.9)
    soundfile.write(name, samples, rate, subtype)
    return heard(name)


def heard(name):
    return soundfile.read(name, dtype="float32", always_2d=True)[0].T[None].copy()


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a model in an empty folder, expects a status, and gives what was printed."""
    monkeypatch.chdir(tmp_path)

    def contents():
        return {path: path.read_bytes() for path in tmp_path.iterdir()}

    def call(model, line, status=0):
        onnx.save(model, "model.onnx")
        before = contents() if status else None
        monkeypatch.setattr(sys, "argv", ["loopwise", "run", "model.onnx", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = "".join(capsys.readouterr())
        assert stop.value.code == status, printed
        if status:
            assert contents() == before
        return printed

    return call


@pytest.mark.parametrize(
    ("body", "w", "rate"),
    [
        (ECHO, (2, 2, 5), 16_000),
        ("y = Conv <pads = [2, 2], strides = [2]> (x, w)", (3, 1, 5), 8_000),
        ("y = ConvTranspose <strides = [3]> (x, w)", (1, 1, 7), 48_000),
    ],
)
def test_audio_equals_the_offline_result_at_its_own_rate(run, body, w, rate):
    model, x = filtering(body, w), record(channels=w[1])
    printed = run(model, "in.wav -o out.wav")
    assert_close({"y": heard("out.wav")}, expected := reference(model, {"x": x}))
    assert soundfile.info("out.wav").samplerate == rate
    assert f"float32{list(expected['y'].shape)}" in printed
    assert "whole" not in printed
    assert "\x1b" not in printed


@pytest.mark.parametrize(
    ("shape", "axis", "channels", "flags"),
    [
        ("T", 0, 1, ""),
        ("N, T", 1, 1, ""),
        ("N, T", 1, 2, "--shapes x=2,T"),
        ("T, 2", 0, 2, ""),
        ("1, T, 2", 1, 2, "--chunk 100"),
        ("batch, channels, samples", 2, 3, ""),
        ("A, B, C", 1, 2, "--time x:1"),
    ],
)
def test_layouts(run, shape, axis, channels, flags):
    text = f"g (float[{shape}] x) => (float[{shape}] y) {{ y = CumSum(x, axis) }}"
    x = record(length=3000, channels=channels)
    run(parse(text, axis=np.int64(axis)), f"in.wav -o out.wav {flags}")
    assert_close({"y": heard("out.wav")}, {"y": x.cumsum(2)})


@pytest.mark.parametrize(
    ("name", "subtype"),
    [
        *(("in.wav", subtype) for subtype in ("PCM_U8", "PCM_16", "PCM_24", "FLOAT", "ULAW")),
        *((name, None) for name in ("IN.WAV", "é=[b].flac", "in.ogg", "in.mp3", "in.aiff")),
    ],
)
def test_every_format_is_read_without_loss(run, name, subtype):
    x = record(name, subtype=subtype)
    run(COPY, f"{name} -o out.wav")
    np.testing.assert_allclose(heard("out.wav"), x, rtol=0, atol=1e-6 * name.endswith("mp3"))


def test_sizes_that_a_pipe_left_open(run):
    x, flac = record(), record("in.flac")
    data = bytearray(Path("in.wav").read_bytes())
    data[4:8] = data[40:44] = b"\xff" * 4
    Path("in.wav").write_bytes(data)
    data = bytearray(Path("in.flac").read_bytes())
    data[22:26] = bytes(4)
    Path("in.flac").write_bytes(data)
    for name, expected in (("in.wav", x), ("in.flac", flac)):
        run(COPY, f"{name} -o out.wav")
        np.testing.assert_array_equal(heard("out.wav"), expected)


@pytest.mark.parametrize("flags", ["out.flac", "out.wav --encoding pcm_16", "out.caf", "out.aif"])
def test_whole_numbers_survive_each_lossless_output(run, flags):
    x = record()
    run(COPY, f"in.wav -o {flags}")
    np.testing.assert_array_equal(heard(flags.split()[0]), x)


@pytest.mark.parametrize("name", ["out.ogg", "out.opus", "out.mp3"])
def test_lossy_outputs_keep_the_length(run, name):
    x = record()
    run(COPY, f"in.wav -o {name}")
    assert np.corrcoef(heard(name).ravel(), x.ravel())[0, 1] > 0.5


def test_loud_samples_are_kept_or_refused(run):
    x = record()
    run(GAIN, "in.wav -o out.wav")
    np.testing.assert_array_equal(heard("out.wav"), x * 4)
    assert "would clip" in run(GAIN, "in.wav -o out.flac", 1)
    assert "would clip" in run(GAIN, "in.wav -o out.wav --encoding pcm_16", 1)


def test_double_precision_is_kept(run):
    soundfile.write("in.wav", x := np.linspace(-1, 1, 999), 8000, "DOUBLE")
    run(parse("g (double[T] x) => (double[T] y) { y = Neg(x) }"), "in.wav -o out.wav")
    np.testing.assert_array_equal(soundfile.read("out.wav")[0], -x)


def test_a_wav_file_beyond_4_gb_is_rf64(tmp_path):
    path = tmp_path / "out.wav"
    AudioWriter(path, path, 48_000, noise(1, 2), 1 << 29, None).close()
    assert soundfile.info(path).format == "RF64"


def test_features_go_to_numpy_files(run, monkeypatch):
    monkeypatch.setattr(arrays, "_COPIED_BYTES", 1000)
    model = parse(
        "g (float[1, 1, T] x) => (float[1, 80, U] y, int64[1, U] best) {"
        "  y = Conv <strides = [160]> (x, w)  best = ArgMax <axis = 1, keepdims = 0> (y) }",
        w=noise(80, 1, 400),
    )
    expected = reference(model, {"x": record()})
    run(model, "in.wav -o out.npz")
    assert_close(dict(np.load("out.npz")), expected)
    run(model, "in.wav -o out.npy --select y")
    assert_close({"y": np.load("out.npy")}, {"y": expected["y"]})
    assert "which are no channels" in run(model, "in.wav -o out.wav", 1)


def test_several_recordings_arrays_and_outputs(run):
    model = parse(
        "g (float[1, T] near, float[1, T] far, float[1] k) => (float[1, T] echo, float[1, T] y) {"
        "  echo = Mul(far, k)  y = Sub(near, echo) }"
    )
    near, far = record(), record("far.wav", subtype="PCM_U8")
    np.save("k.npy", np.float32([0.5]))
    run(model, "far=far.wav in.wav k.npy -o out.wav --select y")
    assert_close({"y": heard("out.wav")}, {"y": near - far / 2})
    assert "--select" in run(model, "in.wav far.wav k.npy -o out.wav", 1)
    np.save("far.npy", far[0])
    assert "whole recording" in run(model, "in.wav far.npy k.npy -o out.wav --select y")
    assert_close({"y": heard("out.wav")}, {"y": near - far / 2})
    record("far.wav", length=5)
    assert "until they are alike" in run(model, "in.wav far.wav k.npy", 1)


@pytest.mark.parametrize(("size", "flags"), [("160", ""), ("N", "--hop 160 --chunk 7")])
def test_a_one_step_model(run, size, flags):
    model = parse(
        f"g (float[1, {size}, 2] x, float[1, 160, 2] h) => (float[1, 160, 2] y, float[1, 160, 2] n)"
        "{ s = Add(x, h)  y = Tanh(s)  n = Mul(y, half) }",
        half=np.float32(0.5),
    )
    x = record(channels=2)
    run(model, f"in.wav -o out.wav --state h=n {flags}")
    session, h, parts = reference_session(model), np.zeros((1, 160, 2), np.float32), []
    for step in np.pad(x[0].T, [(0, -LONG % 160), (0, 0)]).reshape(-1, 1, 160, 2):
        y, h = session.run(None, {"x": step, "h": h})
        parts.append(y)
    assert_close({"y": heard("out.wav")}, {"y": np.concatenate(parts, 1)[:, :LONG].swapaxes(1, 2)})


@needs_data
def test_silero_takes_overlapping_steps(run):
    model = onnx.load(DATA / "models" / "silero_vad.onnx")
    x = heard(DATA / "models" / "noisy_speech.wav")[0, 0, : 512 * 70]
    soundfile.write("in.wav", x, 16_000)
    flags = "--state state=stateN --shapes input=1,576 --hop 512 --constants sr="
    run(model, f"in.wav -o out.npy {flags}16000")
    session, state, parts = reference_session(model), np.zeros((2, 1, 128), np.float32), []
    for start in range(0, len(x), 512):
        step = np.pad(x, (64, 0))[None, start : start + 576]
        y, state = session.run(None, {"input": step, "state": state, "sr": np.array(16_000)})
        parts.append(y)
    assert_close({"y": np.load("out.npy")}, {"y": np.stack(parts)})
    assert "is at 16000 Hz" in run(model, f"in.wav {flags}8000", 1)


def test_a_fixed_window(run):
    model = parse("g (float[N, 400] x) => (float[N, 400] y) { y = Softmax(x) }")
    x = record()[0, 0]

    def windows(samples, hop):
        stacked = np.lib.stride_tricks.sliding_window_view(samples, 400)[::hop]
        return reference(model, {"x": stacked.copy()})["y"]

    assert "--hop 400" in run(model, "in.wav", 1)
    assert "last 201 samples" in run(model, "in.wav --hop 394 -o out.npy")
    assert_close({"y": np.load("out.npy")}, {"y": windows(x, 394)})
    run(model, "in.wav --hop 400 -o out.wav")
    expected = windows(np.pad(x, (0, 399)), 400).reshape(1, 1, -1)[..., :LONG]
    np.testing.assert_allclose(heard("out.wav"), expected, rtol=1e-4)
    assert "no series" in run(model, "in.wav --hop 394 -o out.wav", 1)


@pytest.mark.parametrize("length", [1, LONG])
def test_a_length_that_the_model_refuses_is_padded(run, length):
    body = (
        "a = Conv <strides = [8]> (x, w)  b = ConvTranspose <strides = [8]> (a, w)  y = Add(x, b)"
    )
    model, x = filtering(body, (4, 1, 8)), record(length=length)
    assert "Silence of 7 samples" in run(model, "in.wav -o out.wav")
    padded = reference(model, {"x": np.pad(x, [(0, 0), (0, 0), (0, 7)])})["y"]
    assert_close({"y": heard("out.wav")}, {"y": padded[..., :length]})


def test_a_length_that_only_the_stream_refuses_runs_whole(run):
    model = filtering('y = Conv <auto_pad = "SAME_UPPER", strides = [4]> (x, w)', (1, 1, 7))
    x = record()
    assert "whole recording" in run(model, "in.wav -o out.wav")
    assert_close({"y": heard("out.wav")}, reference(model, {"x": x}))
    assert soundfile.info("out.wav").samplerate == 4000
    assert "whole recording" not in run(model, "in.wav -o out.wav --pad")
    padded = np.pad(x, [(0, 0), (0, 0), (0, 3)])
    assert_close({"y": heard("out.wav")}, reference(model, {"x": padded}))


def test_unlimited_attention_streams_with_a_capacity(run):
    model = parse(
        """g (float[1, T] x) => (float[1, T] y) {
            q = Transpose(x)  s = MatMul(q, x)  w = Trilu(s)  y = MatMul(x, w) }"""
    )
    expected = reference(model, {"x": record(length=701)[0]})
    assert "capacity" in run(model, "in.wav -o out.npz")
    for capacity in (701, 5000, 100):
        printed = run(model, f"in.wav -o out.npz --capacity {capacity}")
        assert ("whole recording" in printed) == (capacity < 701)
        assert_close(dict(np.load("out.npz")), expected)


def test_a_state_grows_within_a_capacity(run):
    model = parse(
        """g (float[4] x, float[P] h) => (float[1] y, float[?] next) {
            next = Concat <axis = 0> (h, x)  y = ReduceSum(next) }"""
    )
    x = record(length=400).ravel()
    run(model, "in.wav -o out.npz --state h=next --capacity 400")
    assert_close(dict(np.load("out.npz")), {"y": np.cumsum(x)[3::4, None]})
    assert "capacity" in run(model, "in.wav -o short.npz --state h=next --capacity 99", 1)


def test_a_model_that_cannot_stream_runs_whole(run):
    model = parse(
        "g (float[1, T] x) => (float[1, T] y, float[1, 1] peak) {"
        "  peak = ReduceMax(x)  y = Div(x, peak) }"
    )
    expected = reference(model, {"x": record()[0]})
    printed = run(model, "in.wav -o out.wav")
    assert "ReduceMax" in printed
    assert "whole recording" in printed
    assert_close({"y": heard("out.wav")[0]}, {"y": expected["y"]})
    run(model, "in.wav -o out.npz")
    assert_close(dict(np.load("out.npz")), expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("stereo.wav", '"stereo.wav" has 2 channels, but the model takes 1 channel'),
        ("absent.wav", ABSENT),
        ("empty.wav", "holds no samples"),
        ("blank.wav", "as audio"),
        ("in.wav -o in.wav", "being read"),
        ("in.wav -o link.wav", "being read"),
        ("in.wav -o absent/out.wav", "Cannot write"),
        ("in.wav -o out.txt", "must end in"),
        ("in.wav -o out.flac --encoding float", '"pcm_24"'),
        ("in.wav -o out.opus", "at 44100 Hz"),
        ("z=in.wav", 'names "z"'),
        ("in.wav --time x:7", "axis 7"),
        ("in.wav --hop 5", "fixed window"),
        ("in.wav --chunk 0", "whole number"),
        ("in.wav --select z", "no such output"),
        ("--hop 5", "need an audio file"),
    ],
)
def test_errors_name_the_cause_and_leave_nothing(run, line, message):
    record(length=99, rate=44_100)
    record("stereo.wav", 99, channels=2)
    record("empty.wav", 0)
    Path("blank.wav").touch()
    alias("in.wav", "link.wav")
    printed = run(filtering(), line, 1)
    assert message in printed
    assert len(printed.splitlines()) <= 3


@pytest.mark.parametrize("shape", ["1, 80, T", "1, T, 40", "1, 257, 1, 2"])
def test_samples_are_not_fed_as_features(run, shape):
    record(length=257, channels=2)
    model = parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Neg(x) }}")
    assert "looks like features" in run(model, "in.wav", 1)


@pytest.mark.parametrize("name", ["in.wav", "in.flac", "in.ogg", "in.aiff", "in.w64"])
def test_a_file_that_is_cut_short_is_refused(run, name):
    record(name)
    Path(name).write_bytes(Path(name).read_bytes()[:-3000])
    assert "cut short" in run(COPY, f"{name} -o out.wav", 1)


def test_an_interruption_keeps_the_older_output(run, monkeypatch):
    write = AudioWriter.write

    def interrupted(self, samples):
        write(self, samples)
        raise KeyboardInterrupt

    record()
    record("out.wav", 5)
    monkeypatch.setattr(AudioWriter, "write", interrupted)
    run(COPY, "in.wav -o out.wav", 130)


def test_a_terminal_shows_progress(run, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    record()
    console = type(options.error_console)(file=Terminal(), force_interactive=True)
    monkeypatch.setattr("loopwise.cli.audio.command.error_console", console)
    run(COPY, "in.wav")
    assert "100%" in console.file.getvalue()


@pytest.mark.parametrize("out", ["out.wav", "out.npz"])
def test_memory_does_not_grow_with_the_recording(run, monkeypatch, out):
    monkeypatch.setattr(arrays, "_COPIED_BYTES", 1 << 16)
    peaks = []
    for length in (LONG, 2_000_000):
        record(length=length)
        tracemalloc.start()
        run(GAIN, f"in.wav -o {out}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 1_000_000  # The samples alone take 8 MB.


def test_a_scalar_input_takes_an_array_of_one_element(run):
    model = parse("g (float[T] x, int64 sr) => (float[T] y) { k = Cast<to=1>(sr)  y = Div(x, k) }")
    x = record()
    np.save("sr.npy", [16_000])
    run(model, "in.wav sr.npy -o out.wav")
    assert_close({"y": heard("out.wav") * 16_000}, {"y": x})
    np.save("sr.npy", [8000])
    assert "is at 16000 Hz" in run(model, "in.wav sr.npy", 1)
    assert "is at 16000 Hz" in run(model, "in.wav --constants sr=[8000]", 1)


def test_content_tells_what_a_feed_is(run):
    x = record()
    Path("in.wav").rename("take.1")
    run(COPY, "take.1 -o out.wav")
    np.testing.assert_array_equal(heard("out.wav"), x)
    Path("in.m4a").write_bytes(b"\0\0\0\x1cftypM4A " + bytes(99))
    assert "MP4" in run(COPY, "in.m4a --hop 5", 1)


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        (filtering(), ""),
        (filtering("y = Conv <strides = [5]> (x, w)"), "--pad"),
        (parse("g (float[1, 400] x) => (float[1, 400] y) { y = Neg(x) }"), "--hop 400"),
        (
            parse("g (float[8] x, float[8] s) => (y, t) { y = Add(x, s) t = Neg(y) }"),
            "--state s=t",
        ),
    ],
)
def test_a_warm_run_imports_no_compiler_for_a_recording_of_another_length(tmp_path, model, flags):
    onnx.save(model, tmp_path / "model.onnx")
    script = "import sys; from loopwise.cli.main import app; app(standalone_mode=False); "
    command = [sys.executable, "-c", script + "print('onnx' in sys.modules)", "run", "model.onnx"]
    command += ["in.wav", "--out", "out.wav", *flags.split()]
    environment = os.environ | {"LOOPWISE_CACHE": "cache", "PYTHONPATH": os.pathsep.join(sys.path)}
    for length, is_cold in ((LONG, b"True"), (LONG - 1234, b"False")):
        record(tmp_path / "in.wav", length)
        assert (
            subprocess.check_output(command, env=environment, cwd=tmp_path).split()[-1] == is_cold
        )
