"""Seeded cases of the differential fuzzer, and proof that it notices what it should."""

import ctypes
from dataclasses import replace

import numpy as np
import onnx
import pytest

from fuzz import judging
from fuzz.campaign import FAULTS
from fuzz.cases import SOURCES, Case, make_case
from fuzz.differential import try_case
from fuzz.guards import guarded
from fuzz.jitter import jittered
from fuzz.shrinking import shrunk, write_case
from fuzz.worker import Verdict, Worker
from loopwise.ops import winograd_safety
from loopwise.ops.base import OPERATORS
from loopwise.runtime import executable
from loopwise.targets.native import native_target
from tests.support import noise, parse, reference


@pytest.fixture
def worker():
    with Worker() as started:
        yield started


def case_of(body, x, result="float[N]", **weights):
    model = parse(f"g (float[N] x) => ({result} y) {{ {body} }}", **weights)
    return Case("compile", model, [{"x": x}], target=native_target().name)


@pytest.mark.parametrize("source", [name for name in SOURCES if name != "standard"])
def test_seeded_cases_show_no_fault(source, worker, tmp_path):
    verdicts = [try_case(worker, source, seed, tmp_path) for seed in range(2, 5)]
    assert not [verdict for verdict in verdicts if verdict.kind in FAULTS]
    assert "passed" in [verdict.kind for verdict in verdicts]


def test_a_number_always_gives_the_same_case(worker):
    first, second = (worker.call(make_case, "small", 5) for _ in range(2))
    assert (first.model, first.options) == (second.model, second.options)


def test_a_wrong_operator_is_found_and_written_alone(monkeypatch, worker, tmp_path):
    monkeypatch.setitem(OPERATORS, "Sin", OPERATORS["Cos"])
    case = case_of("a = Abs(x)  b = Sin(a)  c = Exp(b)  y = Add(c, x)", noise(9))
    verdict = worker.verdict(judging.judge, case)
    assert verdict.kind == "wrong"
    write_case(*shrunk(case, verdict, worker), tmp_path / "case")
    written = onnx.parser.parse_model((tmp_path / "case.onnxtxt").read_text())
    assert [node.op_type for node in written.graph.node] == ["Sin"]


def test_only_the_elements_that_last_bits_decide_are_excused():
    case = case_of("s = Add(x, w)  y = Floor(s)", np.float32([0.75, 0.25]), w=np.float32(0.25))
    expected = {"y": np.float32([1, 0])}
    assert judging.compare(case, 0, {"y": np.float32([0, 0])}, expected).kind == "ill-conditioned"
    assert judging.compare(case, 0, {"y": np.float32([1, 1])}, expected).kind == "wrong"


def test_a_cast_out_of_range_is_left_open():
    case = case_of("y = Cast<to = 6>(x)", np.float32([1e20]), "int32[N]")
    results = {"y": np.int32([5])}, {"y": np.int32([7])}
    assert judging.compare(case, 0, *results).kind == "left open"
    assert (
        judging.compare(replace(case, feeds=[{"x": np.float32([7])}]), 0, *results).kind == "wrong"
    )


def scribble(kind, offset):
    with guarded(0) as guards:
        block = (
            executable.aligned_bytes(64) if kind == "arena" else guards.feeds({"x": noise(16)})["x"]
        )
        ctypes.memset(block.ctypes.data + offset, 0, 1)
        return Verdict("passed" if guards.are_intact() else "overwrite")


@pytest.mark.parametrize(
    ("kind", "offset", "expected"),
    [
        ("arena", 63, "passed"),
        ("arena", 64, "overwrite"),
        ("arena", -1, "overwrite"),
        ("arena", 8192, "crash"),
        ("feed", 0, "crash"),
    ],
)
def test_guards_notice_stray_writes(kind, offset, expected, worker):
    assert worker.verdict(scribble, kind, offset).kind == expected


def spin():
    while True:
        pass


def test_a_hang_ends_only_its_own_call():
    with Worker(seconds=0.2) as worker:
        assert worker.verdict(spin).kind == "hang"
        assert worker.call(abs, -2) == 2


def windowed_case(x):
    model = parse(
        "g (float[1, 1, N] x) => (float[1, 1, ?] y) { y = Conv (x, w) }", w=noise(1, 1, 2)
    )
    case = Case("compile", model, [{"x": np.float32([[x]])}])
    return case, reference(model, case.feeds[0])


@pytest.mark.parametrize(
    ("x", "leak"),
    [([1, 2, 0, 0, 0], 1e-9), ([1e9, 2, 1, 3, 1], 0.01), ([np.nan, 2, 1, 3, 1], np.nan)],
)
def test_each_element_is_judged_by_its_own_window(x, leak):
    case, expected = windowed_case(x)
    assert judging.compare(case, 0, {"y": expected["y"] * np.float32(1.000002)}, expected) is None
    leaked = {"y": expected["y"] + np.float32([0, 0, 0, leak])}
    assert judging.compare(case, 0, leaked, expected).kind == "wrong"


def test_winograd_without_its_check_is_found(monkeypatch):
    monkeypatch.setattr(winograd_safety, "_WIDEST_RANGE", 1e30)
    verdicts = (judging.judge(make_case("convolutions", seed)).kind for seed in range(100))
    assert "wrong" in verdicts


@pytest.mark.parametrize("opset", [7, 21, 22, 24])
def test_last_bits_change_in_every_opset(opset):
    model = parse("g (float[N] x) => (float[N] y) { y = Exp (x) }", opset)
    feeds = {"x": noise(99)}
    ratios = reference(jittered(model, 16, 0), feeds)["y"] / reference(model, feeds)["y"]
    assert 1e-6 < abs(ratios - 1).max() < 1e-5
