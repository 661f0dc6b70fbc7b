import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import loopwise as lw
from loopwise.frontends.onnx.writer import write_model
from loopwise.frontends.snapshot import Snapshot
from loopwise.frontends.sources import load_graph
from loopwise.graph import verify
from tests.support import DATA, assert_close, needs_data, noise, parse, reference, symlink

LAYER = "g (float[2, 8] x) => (float[2, 8] y) { a = MatMul(x, w)  y = Relu(a) }"
FEEDS = {"x": noise(2, 8)}
CALLS = """
<ir_version: 10, opset_import: ["": 18, "local": 1], producer_name: "tests", doc_string: "notes">
g (float[2, 8] x, bool flag) => (float[2, 8] y) {
    a = local.scaled <factor = 3.0> (x)
    y = If (flag) <
        then_branch = t () => (float[2, 8] b) { b = local.twice(a) },
        else_branch = e () => (float[2, 8] c) { c = Add(a, x) }>
}
<domain: "local", opset_import: ["": 18]>
scaled <factor: float = 2.0> (p) => (q) {
    k = Constant <value_float: float = @factor> ()
    q = Mul(p, k)
}
<domain: "local", opset_import: ["": 18, "local": 1]>
twice (p) => (q) { q = local.scaled(p) }
"""


def layer():
    return parse(LAYER, w=noise(8, 8))


def test_nothing_is_lost_on_a_round_trip():
    model = onnx.parser.parse_model(CALLS)
    model.opset_import.append(helper.make_opsetid("acme", 3))
    graph = model.graph
    for described in (model, graph, graph.node[0], graph.input[0]):
        described.metadata_props.add(key="owner", value="lab")
        described.doc_string = "about it"
    graph.node[0].attribute[0].doc_string = "how much"
    graph.node.append(
        helper.make_node("Odd", ["x", ""], ["", "z"], domain="acme", names=["a", "b"])
    )
    graph.node[-1].attribute.append(helper.make_attribute("kind", graph.input[0].type))
    graph.initializer.append(helper.make_tensor("unused", onnx.TensorProto.BFLOAT16, [2], [1, 2]))
    values = numpy_helper.from_array(np.float32([1, 2]), "sparse")
    indices = numpy_helper.from_array(np.int64([0, 5]))
    graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 4]))
    graph.value_info.append(helper.make_tensor_value_info("a", onnx.TensorProto.FLOAT, [2, "n"]))
    graph.quantization_annotation.add(tensor_name="a")
    loaded = load_graph(model)
    verify(loaded)
    assert write_model(loaded) == model
    assert write_model(loaded.clone()) == model


@needs_data
def test_published_models_survive_a_round_trip():
    for path in sorted({*DATA.glob("*/*.onnx")} - {*DATA.glob("cases/*")}):
        assert write_model(load_graph(path)) == onnx.load(path), path.name


@pytest.mark.parametrize("flag", [False, True])
def test_functions_run_inside_and_outside_branches(flag):
    results = lw.compile(CALLS).run({**FEEDS, "flag": flag})
    assert_close(results, {"y": FEEDS["x"] * (6 if flag else 4)})


def test_a_function_that_calls_itself_is_refused():
    with pytest.raises(lw.ModelError, match="calls itself"):
        lw.compile(CALLS.replace("q = local.scaled(p)", "q = local.twice(p)"))


def test_a_standard_function_may_leave_out_optional_outputs():
    model = parse("g (float[1, 2, 3, 4] q) => (float[1, 2, 3, 4] y) { y = Attention(q, q, q) }", 23)
    feeds = {"q": noise(1, 2, 3, 4)}
    assert_close(lw.compile(model).run(feeds), reference(model, feeds))


def test_nodes_out_of_order_are_sorted():
    model = layer()
    model.graph.node.reverse()
    assert_close(lw.compile(model).run(FEEDS), reference(layer(), FEEDS))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, y)  y = Neg(a)", r'cycle: .*Add \(giving "a"\)'),
        ("y = Add(x, y)", "cycle"),
        ("y = Neg(ghost)", '"ghost", which nothing defines'),
        ("y = Neg(x)  y = Abs(x)", "defined twice"),
        ("y = Add(x)", "cannot take 1 inputs"),
        ("y = Concat(x, x)", '"axis" is missing'),
        ("y = Softmax <axis = 1.5> (x)", "must be of type INT"),
        ("y = Softmax <axis = 3> (x)", "axis 3 does not exist"),
        ("i = Shape(x)  y = Add(x, i)", "mixes float32 with int64"),
    ],
)
def test_invalid_graphs_are_explained(body, message):
    with pytest.raises(lw.ModelError, match=message):
        lw.compile(parse(f"g (float[2] x) => (float[2] y) {{ {body} }}"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (layer().SerializeToString()[:-90], "cut off"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
    ],
)
def test_files_that_are_no_model(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(lw.ModelError, match=message):
        lw.compile(tmp_path / "model.onnx")


@pytest.mark.filterwarnings("ignore::loopwise.ReferenceWarning")
def test_a_damaged_file_gives_an_error_or_a_run():
    rng = random.Random(0)
    body = "a = Conv <pads = [1, 1]> (x, w)  b = Reshape(a, s)  y = Softmax <axis = 0> (b)"
    model = parse(
        f"g (float[1, 1, 4] x) => (float[2, 2] y) {{ {body} }}", w=noise(1, 1, 3), s=[2, 2]
    )
    outcomes = set()
    for _ in range(400):
        data = bytearray(model.SerializeToString())
        data[rng.randrange(len(data))] = rng.choice((0, 1, 2, 7, 255, rng.randrange(256)))
        try:
            outcomes.add(type(lw.compile(bytes(data)).run({"x": noise(1, 1, 4)})))
        except lw.LoopwiseError:
            outcomes.add(lw.LoopwiseError)
    assert outcomes == {dict, lw.LoopwiseError}


@pytest.fixture
def external(tmp_path):
    """Saves the layer as models/m.onnx, with its weights said to be at a given location."""
    (tmp_path / "models").mkdir()
    for path in ("models/w.bin", "secret.bin"):
        noise(8, 8).tofile(tmp_path / path)

    def save(location, **entries):
        model = layer()
        onnx.external_data_helper.set_external_data(model.graph.initializer[0], location, **entries)
        model.graph.initializer[0].ClearField("raw_data")
        (tmp_path / "models/m.onnx").write_bytes(model.SerializeToString())
        return tmp_path / "models/m.onnx"

    return save


def test_external_data_is_found_however_the_path_is_spelled(external, tmp_path, monkeypatch):
    external("w.bin")
    symlink(tmp_path / "link", tmp_path / "models")
    monkeypatch.chdir(tmp_path / "models")
    for path in ("m.onnx", "./m.onnx", "../link/m.onnx", tmp_path / "models/../models/m.onnx"):
        assert_close(lw.compile(path).run(FEEDS), reference(layer(), FEEDS))


@pytest.mark.parametrize(
    "location", ["../secret.bin", "..\\secret.bin", "{}/secret.bin", "link.bin"]
)
@pytest.mark.parametrize("path", ["m.onnx", "{}/models/m.onnx"])
def test_external_data_must_lie_inside_the_folder(external, tmp_path, monkeypatch, location, path):
    external(location.format(tmp_path))
    if location == "link.bin":
        symlink(tmp_path / "models/link.bin", tmp_path / "secret.bin")
    monkeypatch.chdir(tmp_path / "models")
    with pytest.raises(lw.ModelError, match="inside the model's folder"):
        lw.compile(path.format(tmp_path))


def test_external_data_that_is_missing_or_short(external):
    with pytest.raises(lw.ModelError, match="no such file"):
        lw.compile(external("absent.bin"))
    with pytest.raises(lw.ModelError, match="too short"):
        lw.compile(external("w.bin", offset=8, length=256))
    with pytest.raises(lw.ModelError, match="without a path"):
        lw.compile(external("w.bin").read_bytes())


def test_large_weights_are_read_where_they_lie_in_the_file(tmp_path):
    weights = {"same": noise(700, 800), "twin": noise(700, 800), "small": noise(700)}
    body = "a = MatMul(small, same)  b = MatMul(x, twin)  y = Add(a, b)"
    model = parse(f"g (float[700] x) => (float[800] y) {{ {body} }}", **weights)
    graph = load_graph(Snapshot(content := model.SerializeToString()))
    arrays = [v.array for node in graph.members for v in node.inputs if v.name in ("same", "twin")]
    assert all(np.shares_memory(each, np.frombuffer(content, np.uint8)) for each in arrays)
    feeds = {"x": noise(700, seed=1)}
    assert_close(lw.compile(content).run(feeds), reference(model, feeds))
