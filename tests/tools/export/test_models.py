import re

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import loopwise as lw
from loopwise.cli.main import app
from loopwise.targets.native import runnable_targets
from tests.platforms import STRICT, build, run, succeeds
from tests.support import assert_close, noise, parse, reference
from tests.tools.export.tools import Instance, needs, on_x86

pytestmark = needs("cc")

DENSE = parse(
    """g (float[3,20] x, float[33] b) => (float[3,33] y, int64[3,1] best) {
        p = MatMul(x, w)  s = Add(p, b)  y = Tanh(s)  best = ArgMax<axis=1>(s) }""",
    w=noise(20, 33) / 4,
)
FEEDS = {"x": noise(3, 20), "b": noise(33)}
LOOKUP = parse("g (int64[2] i) => (float[2,3] y) { y = Gather(table, i) }", table=noise(5, 3))
HALVES = parse(
    """g (float16[19] x, double[19] d, bool[19] c) => (float16[19] y, double[19] e, int64[19] n) {
        h = Cast<to=10>(d)  m = Mod<fmod=1>(x, h)  r = Round(m)  s = Sin(x)  t = Add(r, s)
        y = Where(c, t, h)  w = Cast<to=11>(x)  e = Exp(w)  n = Cast<to=7>(x) }"""
)


def dense_outputs():
    return {"y": np.empty((3, 33), np.float32), "best": np.empty((3, 1), np.int64)}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    written = lw.export(DENSE, tmp_path_factory.mktemp("dense"), name="dense")
    return written, build(written)


@pytest.mark.parametrize("name", runnable_targets())
def test_a_shared_library_matches_onnx_runtime(tmp_path, name):
    instance, outputs = Instance(lw.export(DENSE, tmp_path, target=name)), dense_outputs()
    assert instance("run", *FEEDS.values(), *outputs.values()) == 0
    assert_close(outputs, reference(DENSE, FEEDS))


def test_the_example_runs_many_records_from_file_to_file(dense, tmp_path):
    (tmp_path / "in").write_bytes(b"".join(x.tobytes() for x in FEEDS.values()) * 2)
    succeeds(dense[1], "in", "both", cwd=tmp_path)
    succeeds(dense[1], "in", "y", "best", cwd=tmp_path)
    y, best = np.fromfile(tmp_path / "y", np.float32), np.fromfile(tmp_path / "best", np.int64)
    last = {"y": y.reshape(2, 3, 33)[1], "best": best.reshape(2, 3, 1)[1]}
    assert_close(last, reference(DENSE, FEEDS))
    assert (tmp_path / "both").read_bytes() == (last["y"].tobytes() + last["best"].tobytes()) * 2


@pytest.mark.parametrize(
    ("size", "out", "words"),
    [(0, "out", b"cut off"), (400, "out", b"cut off"), (372, "in", b"both")],
)
def test_the_example_harms_no_file_when_it_fails(dense, tmp_path, size, out, words):
    before = {"in": bytes(size), "out": b"old"}
    for name, content in before.items():
        (tmp_path / name).write_bytes(content)
    result = run(dense[1], "in", out, cwd=tmp_path)
    assert result.returncode == 1 and words in result.stderr
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_example_notices_wrong_weights(dense, tmp_path):
    assert b"ok" in succeeds(dense[1])
    other = onnx.ModelProto.FromString(DENSE.SerializeToString())
    other.graph.initializer[0].raw_data = (noise(20, 33) / 3.99).tobytes()
    written = lw.export(other, tmp_path, name="dense")
    written.example.write_bytes(dense[0].example.read_bytes())
    result = run(build(written))
    assert result.returncode == 1 and b"differs" in result.stderr


def test_a_large_test_vector_is_sampled(tmp_path):
    written = lw.export(
        parse("g (float[300,1000] x) => (float[300,1000] y) { y = Erf(x) }"), tmp_path
    )
    assert written.example.stat().st_size < 500_000
    succeeds(build(written))


def test_a_quantized_model_passes_on_another_target_than_pythons(tmp_path):
    layers = "".join(
        f"""m{i} = MatMul(x{i}, w)  q{i}, s{i}, z{i} = DynamicQuantizeLinear(m{i})
        d{i} = DequantizeLinear(q{i}, s{i}, z{i})  x{i + 1} = LayerNormalization(d{i}, gain)\n"""
        for i in range(5)
    )
    text = f"g (float[200,300] x0) => (float[200,300] x5, uint8[200,300] q4) {{ {layers} }}"
    written = lw.export(parse(text, w=noise(300, 300), gain=noise(300)), tmp_path)
    succeeds(build(written))
    vector = written.example.read_bytes()
    lw.export(parse(text, w=noise(300, 300), gain=noise(300) * 1.2), tmp_path)
    written.example.write_bytes(vector)
    assert run(build(written)).returncode == 1


def test_misuse_is_an_error(dense):
    instance, (y, best) = Instance(dense[0]), dense_outputs().values()
    memory, argument = instance.macro("ERROR_MEMORY"), instance.macro("ERROR_ARGUMENT")
    assert instance("init", len(instance.memory) - 1) == memory
    assert instance("run", None, FEEDS["b"], y, best) == argument
    assert instance("run", FEEDS["x"], y[2], y, best) == argument
    assert instance("run", FEEDS["x"], FEEDS["x"], y, best) == 0
    instance.memory[:] = 0
    assert instance("run", *FEEDS.values(), y, best) == memory
    assert "dense_init" in instance.message(memory)
    assert {instance.message(n) for n in (-6, 1, 2**31 - 1, -(2**31))} == {
        "There is no such status."
    }


def test_a_failed_check_of_the_data_has_pythons_message(tmp_path):
    instance, indices = Instance(lw.export(LOOKUP, tmp_path)), np.array([1, 5])
    status = instance("run", indices, np.empty((2, 3), np.float32))
    with pytest.raises(lw.FeedError) as caught:
        lw.compile(LOOKUP).run({"i": indices})
    assert status > 0 and instance.message(status) == str(caught.value).splitlines()[0]


def test_random_draws_follow_the_seed(tmp_path):
    model = parse("g () => (float[9] y) { y = RandomNormal<shape=[9]>() }")
    written, y = lw.export(model, tmp_path, seed=-3), np.empty(9, np.float32)
    instance = Instance(written)
    for seed in (-3, 2**63 + 5):
        compiled = lw.compile(model, seed=seed)
        for _ in range(3):
            assert instance("run", y) == 0
            assert_close({"y": y}, compiled.run({}))
        assert instance("seed", 2**63 + 5) == 0
    succeeds(build(written))


@needs("nm")
@pytest.mark.parametrize("name", ["avx2", "avx512", "sse", "neon"])
def test_the_object_shows_only_its_own_names_and_needs_no_libm(tmp_path, name):
    written = lw.export(HALVES, tmp_path, name="loopwise", target=name)
    symbols = re.findall(r"(\w) (\S+)\n", succeeds("nm", written.object).decode())
    defined = {symbol for kind, symbol in symbols if kind.isupper() and kind != "U"}
    assert defined == {"loopwise_init", "loopwise_run", "loopwise_message"}
    assert {symbol for kind, symbol in symbols if kind == "U"} <= {"memset"}
    assert not {kind for kind, _ in symbols} & set("bB")


def test_other_types_pass_their_test_vector(tmp_path):
    succeeds(build(lw.export(HALVES, tmp_path)))


@on_x86
@needs("qemu-x86_64-static")
@pytest.mark.parametrize(
    "cpu", ["qemu64", "Nehalem", "IvyBridge", "Haswell,-fma", "Haswell,-xsave"]
)
def test_an_old_processor_is_an_error(dense, cpu):
    result = run("qemu-x86_64-static", "-cpu", cpu, dense[1])
    assert result.returncode == 1 and b"cannot run code" in result.stderr


@on_x86
@needs("qemu-x86_64-static")
def test_haswell_runs_the_default_but_not_avx512(dense, tmp_path):
    succeeds("qemu-x86_64-static", "-cpu", "Haswell", dense[1])
    wide = build(lw.export(DENSE, tmp_path, target="AVX-512"))
    assert b"cannot run code" in run("qemu-x86_64-static", "-cpu", "Haswell", wide).stderr


@on_x86
@needs("qemu-x86_64-static")
def test_nehalem_runs_sse(tmp_path):
    program = build(lw.export(DENSE, tmp_path, target="sse"))
    succeeds("qemu-x86_64-static", "-cpu", "Nehalem", program)
    assert b"cannot run code" in run("qemu-x86_64-static", "-cpu", "core2duo", program).stderr


@needs("g++")
def test_two_exports_link_into_one_cpp_program(tmp_path):
    lw.export(DENSE, tmp_path, name="one")
    lw.export(parse("g (float[T] x) => (float[T] y) { y = Neg(x) }"), tmp_path, name="two", chunk=2)
    (tmp_path / "main.cpp").write_text("""
        #include "one.h"
        #include "two.h"
        static char a[ONE_MEMORY_BYTES], b[TWO_MEMORY_BYTES];
        int main() {
            float x[] = {1, 2};
            two_range valid;
            return one_init(a, sizeof a) || two_init(b, sizeof b) || two_push(b, x, x, &valid)
                || x[1] != -2 || two_reset(a) != TWO_ERROR_MEMORY;
        }""")
    succeeds("g++", *STRICT, "main.cpp", "one.o", "two.o", cwd=tmp_path)
    succeeds(tmp_path / "a.out")


@pytest.mark.parametrize("keywords", [{"shapes": {"int": [4]}}, {"chunk": 2}])
def test_names_stay_text(tmp_path, keywords):
    odd = ['*/ "a\\', "a\n#error no", "a??/", "日本語", "A", "a", "/*", "a_1", "$a %s @b", "a\0b"]
    tensor, make = onnx.helper.make_tensor_value_info, onnx.helper.make_node
    nodes = [make("Gather", ["table", "int"], [name], name=name) for name in odd]
    outputs = [tensor(name, 1, [None]) for name in odd]
    table = onnx.numpy_helper.from_array(noise(3), "table")
    graph = onnx.helper.make_graph(nodes, "*/", [tensor("int", 7, ["T"])], outputs, [table])
    path = tmp_path / "3 */ é?.onnx".replace("/", "")
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)]), path)
    written = lw.export(path, tmp_path / "out", **keywords)
    assert written.name == "model_3"
    program = build(written)
    succeeds(program)
    np.full(4, 7).tofile(tmp_path / "in")
    message = run(program, "in", *map(str, range(len(odd))), cwd=tmp_path).stderr.decode()
    assert any(f'Gather "{name}"' in message for name in odd)


@pytest.mark.parametrize(
    ("text", "keywords", "words"),
    [
        ("(float[N,2] x) => (float[N,2] y) { y = Neg(x) }", {}, "--shapes x=1,2"),
        ("(float[4] x) => (int64[1,?] y) { y = NonZero(x) }", {}, "NonZero.*depend on"),
        (
            "(float[4] x, int64[2] s) => (float[?,?] y) { y = Reshape(x, s) }",
            {},
            '"s" with --const',
        ),
        ("(string[1] x) => (string[1] y) { y = StringNormalizer(x) }", {}, "StringNormalizer"),
        ("(float[4] x) => (float[4] y) { y = Neg(x) }", {"target": "avx"}, '"avx2"'),
        ("(float[4] x) => (float[4] y) { y = Neg(x) }", {"name": "../up"}, 'such as "up"'),
    ],
)
def test_a_refusal_names_the_cause_and_writes_nothing(tmp_path, text, keywords, words):
    with pytest.raises(lw.LoopwiseError, match=words):
        lw.export(parse(f"g {text}"), tmp_path / "out", **keywords)
    assert not list(tmp_path.iterdir())


def test_other_files_are_kept(tmp_path):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "own.h").write_text("mine")
    for model in (DENSE, LOOKUP):
        lw.export(model, tmp_path)
    with pytest.raises(lw.OptionError, match="not from an export"):
        lw.export(LOOKUP, tmp_path, name="own")
    with pytest.raises(lw.OptionError, match="it is a file"):
        lw.export(LOOKUP, tmp_path / "notes")
    assert len(list(tmp_path.iterdir())) == 6 and "in_i" in (tmp_path / "model.h").read_text()
    assert (tmp_path / "notes").read_text() == (tmp_path / "own.h").read_text() == "mine"


def test_a_projects_own_cmake_file_stays(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text("mine")
    assert [path.name for path in lw.export(DENSE, tmp_path).files] == [
        "model.o",
        "model.h",
        "example.c",
    ]
    assert (tmp_path / "CMakeLists.txt").read_text() == "mine"


@pytest.mark.parametrize("out", [".", "new"])
def test_a_full_disk_leaves_the_folder_as_it_was(tmp_path, monkeypatch, out):
    lw.export(DENSE, tmp_path)
    before, room = {path: path.read_bytes() for path in tmp_path.iterdir()}, [1, 2]

    def fsync(_):
        if not room:
            raise OSError(28, "No space left on device")
        room.pop()

    monkeypatch.setattr("os.fsync", fsync)
    with pytest.raises(lw.OptionError, match="No space"):
        lw.export(LOOKUP, tmp_path / out)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_command(tmp_path):
    path, out = tmp_path / "My Net-2.onnx", tmp_path / "deep" / "out"
    onnx.save(parse("g (float[N,T] x) => (float[N,T] y) { y = Relu(x) }"), path)
    flags = ["--out", str(out), "--time", "x:1", "--chunk", "4", "--shapes", "x=2,T"]
    result = CliRunner().invoke(app, ["export", str(path), *flags])
    assert result.exit_code == 0 and "my_net_2.o" in result.output
    succeeds("sh", "-c", "cc example.c *.o -lm && ./a.out", cwd=out)


def test_a_standard_function_whose_body_is_of_a_later_opset(tmp_path):
    model = parse("g (float[9] x) => (float[9] y) { y = Shrink<bias=1.0>(x) }", opset=11)
    feeds, outputs = {"x": noise(9)}, {"y": np.empty(9, np.float32)}
    assert Instance(lw.export(model, tmp_path))("run", feeds["x"], outputs["y"]) == 0
    assert_close(outputs, reference(model, feeds))
