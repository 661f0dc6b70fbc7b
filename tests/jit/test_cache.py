"""The disk cache as users meet it: what is warm, and what must never be."""

import os
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import loopwise as lw
from loopwise import pipeline
from loopwise.jit import recipe
from loopwise.jit.supplier import Supplier
from loopwise.targets.native import runnable_targets
from tests.runtime.test_stream import CELL, CONV, pushed, ragged
from tests.support import assert_close, noise, parse, reference

SOURCE = str(Path(lw.__file__).parents[1])
X = {"x": noise(3, 4)}
WINDOW = parse("g (float[1, 8] x) => (float[1, 2] y) { y = MatMul(x, w) }", w=noise(8, 2))
STAGED = parse(
    """g (float[8] x) => (float[A] y, float[B] z) <int64[1] a = {0}, float zero = {0}> {
        big = Greater(x, zero)  at = NonZero(big)  flat = Squeeze(at, a)  y = Gather(x, flat)
        e = Sin(y)  again = Greater(e, zero)  z = Compress(e, again) }"""
)


def dense(seed=0, rows=3):
    text = f"g (float[{rows}, 4] x) => (float[{rows}, 40] y) {{ p = MatMul(x, w)  y = Tanh(p) }}"
    return parse(text, w=noise(4, 40, seed=seed))


def with_positives(count):
    return {
        "x": np.float32([1, 2, 4, 7, 8, 1, 2, 5])
        * np.where(np.arange(8) < count, 1, -1).astype(np.float32)
    }


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPWISE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


EVERYTHING = """
import pickle, sys, numpy as np, loopwise as lw
from loopwise.runtime import machine
assembled, assemble = [], machine.assemble
machine.assemble = lambda *given: assembled.append(1) or assemble(*given)
ones = lambda *shape: np.ones(shape, np.float32)
results = [lw.compile(name).run({"x": ones(3, 4)}) for name in ("dense.onnx", "outside.onnx")]
results += [lw.compile("negate.onnxtxt").run({"x": ones(2)})]
varying = lw.compile("conv.onnx")
results += [varying.run({"x": ones(1, 3, length)}) for length in (20, 21, 90)]
results += [lw.compile("staged.onnx").run({"x": ones(8)})]
results += [lw.compile("random.onnx", seed=1).run({"x": ones(2)})]
for name, keywords, feeds in [
    ("conv", {"chunk": 4}, {"x": ones(1, 3, 9)}),
    ("window", {"time": {"x": 1}, "hop": 2}, {"x": ones(1, 9)}),
    ("cell", {"state": {"h": "next"}}, {"x": ones(1, 1, 3), "mode": np.array(2)}),
]:
    stream = lw.stream(f"{name}.onnx", **keywords)
    results += [stream.push(feeds) for _ in range(3)]
    results += [pickle.loads(pickle.dumps(stream)).push(feeds), stream.flush()]
options = lw.SessionOptions()
options.add_free_dimension_override_by_name("B", 1)
session = lw.InferenceSession("conv.onnx", options)
results += session.run(None, {"x": ones(1, 3, 5)})
results += [session.get_inputs(), session.get_outputs(), session.get_modelmeta()]
with np.printoptions(floatmode="unique"):
    print(results)
print(len(assembled), *sys.modules)
"""


def test_a_warm_start_imports_neither_onnx_nor_the_compiler(tmp_path):
    random = parse("g (float[2] x) => (float[2] y) { y = RandomNormalLike(x) }")
    models = {"dense": dense(), "conv": CONV, "window": WINDOW, "cell": CELL, "staged": STAGED}
    for name, model in (models | {"random": random}).items():
        onnx.save(model, tmp_path / f"{name}.onnx")
    onnx.save(dense(1), tmp_path / "outside.onnx", save_as_external_data=True, size_threshold=0)
    text = onnx.printer.to_text(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"))
    (tmp_path / "negate.onnxtxt").write_text(text)

    def start():
        environment = os.environ | {"PYTHONPATH": SOURCE}
        command = [sys.executable, "-c", EVERYTHING]
        output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
        results, _, last = output.strip().rpartition("\n")
        return results, *last.split()

    (cold, _, *all_modules), (warm, assembled, *modules) = start(), start()
    assert warm == cold
    assert assembled == "0"
    parts = "graph kernel ops rewrite recurrence streaming schedule codegen pipeline"
    heavy = {"onnx", "google.protobuf", *(f"loopwise.{part}" for part in parts.split())}
    assert heavy <= set(all_modules)
    assert not heavy & set(modules)


def test_the_key_covers_contents_and_not_names(tmp_path, compiles):
    for name, seed, expected in (("a", 0, 1), ("b", 0, 0), ("a", 1, 1), ("a", 0, 0)):
        onnx.save(dense(seed), path := tmp_path / f"{name}.onnx")
        assert_close(lw.compile(path).run(X), reference(dense(seed), X))
        assert compiles() == expected


def test_the_key_covers_external_data(tmp_path, compiles):
    path = tmp_path / "model.onnx"
    onnx.save(dense(), path, save_as_external_data=True, location="w.bin", size_threshold=0)
    for seed, expected in ((0, 1), (1, 1), (0, 0)):
        noise(4, 40, seed=seed).tofile(tmp_path / "w.bin")
        assert_close(lw.compile(path).run(X), reference(dense(seed), X))
        assert compiles() == expected
    (tmp_path / "w.bin").unlink()
    with pytest.raises(lw.ModelError, match="no such file"):
        lw.compile(path)


def test_graphs_and_messages_are_cached_too(compiles):
    def graph(factor):
        build = lw.Builder()
        return build.build(y=build.input("x", [3, 4]) * factor)

    for factor, expected in ((2, 1), (3, 1), (2, 0)):
        assert_close(lw.compile(graph(factor)).run(X), {"y": X["x"] * factor})
        assert compiles() == expected
    lw.compile(dense()), lw.compile(dense()), lw.compile(dense().SerializeToString())
    assert compiles() == 1


def test_the_key_covers_options_and_the_environment(compiles, monkeypatch):
    model = parse("g (float[N] x, float k) => (float[N] y) { p = Mul(x, k)  y = Neg(p) }")
    usual = {"shapes": {"x": [4]}, "constants": {"k": 2}}
    monkeypatch.setattr(recipe, "available_cores", lambda: 2)

    def is_compiled_once(**changes):
        lw.compile(model, **usual | changes), lw.compile(model, **usual | changes)
        return compiles() == 1

    assert is_compiled_once()
    assert is_compiled_once(shapes={"x": [5]})
    assert is_compiled_once(constants={"k": 3})
    assert is_compiled_once(skip="fuse")
    assert is_compiled_once(preserve="p")
    assert is_compiled_once(cycle_detection="full")
    assert is_compiled_once(threads=1)
    assert not is_compiled_once(threads=64, seed=5)
    monkeypatch.setattr(recipe, "available_cores", lambda: 3)
    assert is_compiled_once()
    for name, value in (("LOOPWISE_SKIP", "cse"), ("LOOPWISE_TARGET", [*runnable_targets()][-1])):
        monkeypatch.setenv(name, value)
        assert is_compiled_once()


def test_a_registered_rule_does_not_reach_a_compile(monkeypatch):
    """If one ever does, the key must cover its code."""
    from loopwise.rewrite import registry

    monkeypatch.setattr(registry, "_registered", dict(registry._registered))

    @lw.register
    @lw.rule(lw.op.Tanh("x"))
    def drop_tanh(x):
        """Wrong on purpose."""
        return x

    assert_close(lw.compile(dense(), cache=False).run(X), reference(dense(), X))
    changed = lw.apply_transform("drop_tanh", dense())
    assert_close(lw.compile(dense()).run(X), reference(dense(), X))
    assert_close(lw.compile(changed).run(X), {"y": X["x"] @ noise(4, 40)})


def test_seeds_give_warm_what_they_give_cold():
    model = parse(
        "g (float[2] x, float[2] h) => (float[2] y, float[2] n) "
        "{ r = RandomNormalLike(x)  y = Add(r, h)  n = Neg(y) }"
    )
    for seed in (1, 2, 1):
        runs, pushes = [], []
        for cache in (True, False):
            feeds = {"x": noise(2), "h": noise(2)}
            runs.append(lw.compile(model, seed=seed, cache=cache).run(feeds)["y"])
            stream = lw.stream(model, state={"h": "n"}, seed=seed, cache=cache)
            pushes.append(stream.push({"x": noise(3, 2)})["y"])
        np.testing.assert_array_equal(*runs)
        np.testing.assert_array_equal(*pushes)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_model_outlives_its_files(tmp_path, folder, external, is_warm):
    path, model = tmp_path / "model.onnx", dense(rows="N")
    onnx.save(dense(rows="N"), path, save_as_external_data=external, size_threshold=0)
    if is_warm:
        lw.compile(path).run(X)
    compiled = lw.compile(path)
    compiled.run(X)
    for file in tmp_path.rglob("*"):
        if file.is_file():
            file.write_bytes(b"")
    for feeds in (X, {"x": noise(9, 4)}):
        assert_close(compiled.run(feeds), reference(model, feeds))


def test_complaints_come_warm_too(monkeypatch):
    strings = parse("g (string[2] x) => (string[2] y) { y = Identity(x) }")
    lw.compile(dense()), lw.stream(CONV, chunk=1)
    for _ in range(2):
        with pytest.warns(lw.ReferenceWarning) as caught:
            lw.compile(strings)
        assert caught[0].filename == __file__
        for keywords in ({"skip": "fuze"}, {"shapes": {"z": [1]}}, {"threads": 0}, {"cache": 3}):
            with pytest.raises(lw.OptionError):
                lw.compile(dense(), **keywords)
        for chunk in (True, 1.0, "1"):
            with pytest.raises(lw.OptionError):
                lw.stream(CONV, chunk=chunk)
    monkeypatch.setenv("LOOPWISE_TARGET", "z80")
    with pytest.raises(lw.OptionError, match="z80"):
        lw.compile(dense())


def test_code_for_run_time_sizes_serves_other_lengths(compiles):
    for lengths, expected in (((20, 40), 2), ((20, 41, 300), 0), ((3000, 7), 0)):
        compiled = lw.compile(CONV)
        for length in lengths:
            feeds = {"x": noise(1, 3, length)}
            assert_close(compiled.run(feeds), reference(CONV, feeds))
        assert compiles() == expected


def test_later_stages_serve_all_sizes_at_once(compiles):
    counts = []
    for positives in (4, 4, 5, 6, 7, 8, 0, 1, 6, 0):
        feeds = with_positives(positives)
        assert_close(lw.compile(STAGED).run(feeds), reference(STAGED, feeds))
        counts.append(compiles())
    assert counts[0] and not any(counts[1:6] + counts[8:]), counts


def test_a_new_later_stage_never_follows_another_first_one(monkeypatch):
    with monkeypatch.context() as patch:  # The cache gets the first stage alone.
        patch.setattr(Supplier, "_later_stage", lambda *_: lambda _: {"y": 0, "z": 0})
        lw.compile(STAGED).run(with_positives(4))
    warm, generate = lw.compile(STAGED), pipeline.generate

    def generate_otherwise(*given, **keywords):
        executable = generate(*given, **keywords)
        return replace(executable, code=tuple(each + bytes(8) for each in executable.code))

    monkeypatch.setattr(pipeline, "generate", generate_otherwise)
    for positives in (7, 4, 0):
        feeds = with_positives(positives)
        assert_close(warm.run(feeds), reference(STAGED, feeds))
    assert warm._variants.compiled[0][0].successor


def test_a_warm_stream_knows_its_lengths(compiles):
    model = parse(
        """g (float[1, 1, T] x) => (float[1, 1, U] y) {
            y = Conv <auto_pad = "SAME_UPPER", strides = [2]> (x, w) }""",
        w=noise(1, 1, 5),
    )
    lw.stream(model, chunk=4)
    stream, feeds = lw.stream(model, chunk=4), {"x": noise(1, 1, 30)}
    assert compiles() == 1
    assert_close(pushed(stream, feeds, {"x": 2}, {"y": 2}, ragged(4)), reference(model, feeds))
    stream.push({"x": noise(1, 1, 11)})
    with pytest.raises(lw.FeedError, match="multiples of 2"):
        stream.flush()


def test_the_cache_can_be_off_or_elsewhere(tmp_path, folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lw.compile(dense(), cache=False)
    lw.stream(CONV, cache=False)
    lw.InferenceSession(dense(), cache=False).get_inputs()
    monkeypatch.setenv("LOOPWISE_CACHE", "off")
    lw.compile(dense())
    assert not list(tmp_path.iterdir())
    lw.compile(dense(), cache=folder)
    assert list(folder.iterdir())


def test_the_default_folder_is_private_and_a_home_without_room_still_works(tmp_path, monkeypatch):
    for name in ("LOOPWISE_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    if os.name != "posix":  # Windows keeps the place in no variable.
        monkeypatch.setattr("platformdirs.user_cache_dir", lambda n: f"{os.environ['HOME']}/{n}")
    (tmp_path / "file").touch()  # Even root can make no folder in it.
    (tmp_path / "read-only").mkdir(0o500)
    for home in ("file", "read-only", "home"):
        monkeypatch.setenv("HOME", str(tmp_path / home))
        with warnings.catch_warnings(action="error"):
            assert_close(lw.compile(dense()).run(X), reference(dense(), X))
    (folder,) = (tmp_path / "home").rglob("loopwise")
    modes = {path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())}
    assert modes == ({0o700, 0o600} if os.name == "posix" else {0o777, 0o666})
