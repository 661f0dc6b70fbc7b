import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest

import loopwise as lw
from loopwise import pipeline
from loopwise.schedule.checker import ProgramError
from tests.support import noise, parse

MODEL = parse(
    "g (float[4, 8] x) => (float[4, 8] y) { a = Softmax(x)  b = MatMul(a, w)  y = Relu(b) }",
    w=noise(8, 8),
)


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPWISE_DUMP", str(tmp_path / "dump"))
    return tmp_path / "dump"


def compile_and_run(model=MODEL):
    return lw.compile(model).run({model.graph.input[0].name: noise(4, 8)})


def files(folder):
    return {path.name: path.read_text() for path in sorted(folder.iterdir())}


def test_each_form_is_written_in_order_and_the_same_every_time(root, monkeypatch):
    compile_and_run()
    (first,) = map(files, root.iterdir())
    assert [int(name[:4]) for name in first] == list(range(1, len(first) + 1))
    kinds = list(dict.fromkeys(name.rpartition(".")[2] for name in first))
    assert kinds == ["graph", "tensors", "kernels", "program", "loops", "ll"]
    assert not any(" at 0x" in text for text in first.values())
    monkeypatch.setenv("LOOPWISE_DUMP", str(root / "again"))
    compile_and_run()
    assert list(map(files, (root / "again").iterdir())) == [first]


def test_a_stream_and_an_export_are_dumped_too(root, tmp_path):
    model = parse("g (float[1, 1, T] x) => (float[1, 1, U] y) { y = Conv(x, w) }", w=noise(1, 1, 3))
    lw.stream(model, time={"x": 2}, chunk=4).push({"x": noise(1, 1, 8)})
    assert "state0" in next(root.glob("*/*.program")).read_text()
    count = len(list(root.glob("*/*.ll")))
    lw.export(MODEL, tmp_path / "out")
    assert len(list(root.glob("*/*.ll"))) > count


def test_threads_and_processes_have_folders_of_their_own(root, tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    code = "import loopwise as lw; lw.plan('model.onnx')"
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    subprocess.run(
        [sys.executable, "-c", code],
        cwd=tmp_path,
        check=True,
        env=os.environ | {"PYTHONPATH": paths},
    )
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        for job in [pool.submit(lw.plan, MODEL) for pool in (one, other)]:
            job.result()
    first, *others = (list(files(folder)) for folder in root.iterdir())
    assert others == [first, first]


def test_no_name_from_a_model_becomes_a_path(root):
    model = parse("g (float[4, 8] x) => (float[4, 8] y) { y = Neg(x) }")
    model.graph.name = model.graph.node[0].name = "../name"
    model.graph.input[0].name = model.graph.node[0].input[0] = "../name\x1b"
    assert compile_and_run(model)["y"].shape == (4, 8)
    for path in root.glob("*/*"):
        assert re.fullmatch(r"\d{4}-[a-z-]+\.[a-z]+", path.name) and "name" not in path.name
        assert "\x1b" not in path.read_text()


def test_a_pass_that_breaks_a_graph_is_named(root, monkeypatch):
    def reverse_ranks(graph):
        for node in graph.nodes():
            node.rank = -node.rank

    monkeypatch.setattr(pipeline, "restore_phases", reverse_ranks)
    with pytest.raises(ProgramError, match=r'(?s)"restore phases".*restore-phases\.graph'):
        compile_and_run()


def test_a_program_that_goes_wrong_in_memory_is_refused(root, monkeypatch):
    plan_memory = pipeline.plan_memory

    def backwards(commands, *rest):
        plan = plan_memory(commands, *rest)
        commands.reverse()
        return plan

    monkeypatch.setattr(pipeline, "plan_memory", backwards)
    with pytest.raises(ProgramError, match=r'"build program".*not yet written'):
        compile_and_run()


def test_a_warm_cache_is_bypassed(tmp_path, monkeypatch):
    lw.compile(MODEL, cache=tmp_path / "cache")
    assert any((tmp_path / "cache").iterdir())
    monkeypatch.setenv("LOOPWISE_DUMP", str(tmp_path / "dump"))
    lw.compile(MODEL, cache=tmp_path / "cache")
    assert any(tmp_path.glob("dump/*/*.ll"))


def test_a_folder_that_cannot_be_made_is_explained(root):
    root.write_text("")
    with pytest.raises(lw.OptionError, match="LOOPWISE_DUMP"):
        compile_and_run()
