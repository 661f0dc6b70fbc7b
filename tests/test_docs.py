import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import loopwise as lw
from loopwise.ops import OPERATORS
from loopwise.targets import catalog
from loopwise.targets.native import runnable_targets
from tests.platforms import succeeds
from tests.recurrence.cells import bodies, cell, hoisted, scan
from tests.rewrite.checks import checked, operators
from tests.support import assert_close, noise, parse, reference
from tests.tools.export.tools import needs

DOCS = Path(__file__).parents[1] / "docs"


def test_the_api_reference_is_current():
    script = runpy.run_path(str(DOCS / "api.py"))
    assert set(script["public_names"]()) >= set(dir(lw))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run python docs/api.py"


def test_the_chart_is_current():
    script = runpy.run_path(str(DOCS / "chart.py"))
    assert script["CHART"].read_text("utf-8") == script["chart"](), "run python docs/chart.py"


def test_links_lead_to_files_and_headings():
    root = DOCS.parent
    for page in [*root.glob("*.md"), *DOCS.glob("*.md"), root / "examples" / "README.md"]:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
        for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if heading:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert heading in anchors, (page.name, path, heading)


@needs("cc", "node", "sh")
def test_the_tutorial(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "tutorial"}
    command = f'loopwise() {{ {shlex.quote(sys.executable)} -m loopwise "$@"; }}\n'
    page = (DOCS / "tutorial.md").read_text("utf-8")
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.S):
        if language == "python":
            exec(code, names)
        elif language == "sh":
            printed = succeeds("sh", "-ec", command + code).decode()
            assert code.partition("  # ")[2] in printed
        else:
            Path({"c": "filter.c", "js": "filter.mjs"}[language]).write_text(code)
    assert printed.endswith("at the end\n")


def test_the_search_for_a_wrong_value(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "g (float[4] x, float[4] z) => (float[4] y) { a = Tanh(x)  y = Add(a, z) }"
    onnx.save(parse(text), "model.onnx")
    feeds = {"x": noise(4), "z": noise(4)}
    names = {"lw": lw, "np": np, "onnxruntime": onnxruntime, "feeds": feeds}
    exec(re.search(r"```python\n(.*?)```", (DOCS / "debugging.md").read_text(), re.S)[1], names)
    assert names["difference"]("a") < 1e-6


@pytest.mark.skipif("avx2" not in runnable_targets(), reason="the listings are for AVX2")
def test_the_traced_model_gives_the_listings(tmp_path, monkeypatch):
    page = (DOCS / "architecture.md").read_text()
    monkeypatch.setenv("LOOPWISE_TARGET", "avx2")
    monkeypatch.setenv("LOOPWISE_DUMP", str(tmp_path))
    lw.stream(onnx.parser.parse_model(re.search(r"```onnx\n(.*?)```", page, re.S)[1]), chunk=8)
    dumps = [set(path.read_text().splitlines()) for path in tmp_path.glob("*/*")]
    listings = re.findall(r"```text\n(.*?)```", page, re.S)
    assert len(listings) == 7
    for listing in listings:
        assert any(set(listing.splitlines()) <= lines for lines in dumps), listing


@pytest.fixture
def extended(monkeypatch):
    """The names that the code in extending.md defines. What it registers lasts for one test."""
    monkeypatch.setenv("LOOPWISE_CACHE", "off")
    before, names = dict(OPERATORS), {}
    for code in re.findall(r"```python\n(.*?)```", (DOCS / "extending.md").read_text(), re.S):
        exec(code, names)
    yield names
    OPERATORS.clear()
    OPERATORS.update(before)


def test_the_worked_operators(extended):
    extended["test_swish"]()
    extended["test_rms_normalization"]()
    text = "g (float[T, 8] x) => (float[T, 8] y) { y = RMSNormalization(x, scale) }"
    model, feeds = parse(text, 23, scale=noise(8)), {"x": noise(7, 8)}
    stream = lw.stream(model, chunk=2)
    y = np.concatenate([stream.push(feeds)["y"], stream.flush()["y"]])
    assert_close({"y": y}, reference(model, feeds))


def test_the_worked_labels_let_it_stream_and_leave_a_loop(extended):
    text = "g (float[T, 8] x) => (float[T, 8] y) { y = RMSNormalization(x, scale) }"
    model = parse(text, 23, scale=noise(8))
    loop = cell(scan("r = RMSNormalization(xt, bias)  next = Add(h, r)  out = Neg(next)"), 23)
    assert bodies(hoisted(loop)) == [{"Add": 1}]
    feeds = {"x": noise(5, 2, 8)}
    assert_close(lw.compile(loop).run(feeds), reference(loop, feeds))

    OPERATORS["RMSNormalization"] = extended["RMSNormalization"]()  # Without the labels.
    assert bodies(hoisted(loop)) == [{"RMSNormalization": 1, "Add": 1}]
    with pytest.raises(lw.LoopwiseError, match="does not know which frames"):
        lw.stream(model, chunk=2)


def test_the_worked_rule(extended):
    for _, body, left in extended["CASES"]:
        model = parse(f"g (float[N, 4] x) => (float[N, 4] y) {{ {body} }}")
        assert operators(checked(model, transforms=[extended["drop_negation_before_abs"]])) == left


def test_the_worked_target_gives_an_object(tmp_path, monkeypatch):
    exec(re.search(r"```python\n(.*?)```", (DOCS / "targets.md").read_text(), re.S)[1], names := {})
    monkeypatch.setitem(catalog._SPELLINGS, names["RISCV"], "")
    model = parse("g (float[9] x) => (float[9] y) { r = Round(x)  y = Tanh(r) }")
    assert lw.export(model, tmp_path, target="riscv").object.read_bytes()[18] == 243  # EM_RISCV
