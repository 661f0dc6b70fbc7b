import functools
import http.server
import json
import shutil
import threading

import numpy as np
import onnx
import pytest
import soundfile

import loopwise as lw
from loopwise.cli.demo_model import denoiser
from tests.platforms import succeeds
from tests.support import assert_close, noise, parse, reference
from tests.tools.export.test_models import DENSE, LOOKUP
from tests.tools.export.test_streams import MIXED
from tests.tools.export.tools import needs

pytestmark = needs("node")

# An optimizer would hide allocations of the script, and make some of its own.
FLAGS = "--expose-gc", "--no-opt", "--no-sparkplug"


def in_node(folder, model, script, **keywords):
    """Runs `script` with `model` loaded, and gives what it printed as JSON."""
    lw.export(model, folder, name="net", target="wasm", **keywords)
    (folder / "main.mjs").write_text(f"""
        import assert from "node:assert/strict";
        import {{ readFileSync }} from "node:fs";
        import {{ load }} from "./net.mjs";
        const model = await load(), print = (x) => console.log(JSON.stringify(x));
        {script}""")
    return json.loads(succeeds("node", *FLAGS, "main.mjs", cwd=folder) or "null")


def test_the_module_imports_nothing_and_loads_from_bytes(tmp_path):
    script = """
        const bytes = readFileSync("net.wasm"), module = new WebAssembly.Module(bytes);
        assert.deepEqual(WebAssembly.Module.imports(module), []);
        const feeds = { x: new Float32Array(60).fill(0.5), b: Array(33).fill(1) };
        const first = model.run(feeds);
        model.run({ ...feeds, b: new Float32Array(33) });
        for (const source of [bytes, module, new Uint8Array(bytes).buffer]) {
            const results = { y: new Float32Array(99), best: new BigInt64Array(3) };
            assert.equal((await load(source)).run(feeds, results), results);
            assert.deepEqual(results, first);
        }
        print([...first.y]);"""
    feeds = {"x": np.full((3, 20), 0.5, np.float32), "b": np.ones(33, np.float32)}
    y = np.float32(in_node(tmp_path, DENSE, script)).reshape(3, 33)
    assert_close({"y": y}, {"y": reference(DENSE, feeds)["y"]})


def test_misuse_of_a_model_names_the_cause(tmp_path):
    lw.export(DENSE, tmp_path / "other", name="net", target="wasm")
    script = """
        assert.throws(() => model.run({}), /The input "i" is missing/);
        assert.throws(() => model.run({ i: [1, 2] }), /"i" must be a flat BigInt64Array/);
        assert.throws(() => model.run({ i: new BigInt64Array(3) }), /has 3 elements, and needs 2/);
        assert.throws(() => model.run({ i: BigInt64Array.of(1n, 5n) }), /Gather.*out of range/);
        await assert.rejects(load(readFileSync("other/net.wasm")), /different exports/);
        print(model.run({ i: BigInt64Array.of(4n, 0n) }).y.length);"""
    assert in_node(tmp_path, LOOKUP, script) == 6


def test_a_refused_push_changes_nothing_and_memory_grows_for_a_long_one(tmp_path):
    script = """
        const wave = (n) => Float32Array.from({ length: n }, (_, i) => Math.sin(i));
        const feeds = (n) => ({ x: wave(2 * n), gain: wave(n), bias: wave(3) });
        const whole = (stream, disturb) =>
            [9, 200001].map((n) => (disturb(), stream.push(feeds(n)))).concat(stream.flush());
        const expected = whole(await load(), () => {});
        assert.deepEqual(whole(model, () => {
            assert.throws(() => model.push({ ...feeds(4), gain: wave(5) }), /"gain" has 5.* 4/);
            assert.throws(() => model.push({ ...feeds(4), x: wave(7) }), /a multiple of 2/);
            assert.throws(() => model.push(feeds(40), model.room(4)), /"y" has 6.*room for 60/);
        }), expected);
        assert.deepEqual(whole(model, () => {}), expected);
        print(expected.reduce((n, part) => n + part.z.length, 0));"""
    assert in_node(tmp_path, MIXED, script, time={"x": 2, "gain": 0}) == 2 * 200010


def test_a_push_allocates_nothing_when_given_its_arrays(tmp_path):
    script = """
        const blocks = [128, 1, 441].map((n) => ({ audio: new Float32Array(n).fill(0.1) }));
        const results = model.room(441), used = () => process.memoryUsage().heapUsed;
        const growths = Array.from({ length: 9 }, () => {
            gc();
            const before = used();
            for (let i = 0; i < 5000; i++) model.push(blocks[i % 3], results);
            return used() - before;
        });
        print(growths.sort((a, b) => a - b)[4]);"""
    # The engine takes a little for itself. One object for each push would take 80,000.
    assert 0 <= in_node(tmp_path, denoiser(), script, time={"audio": 2}) < 16_000


def test_names_stay_text(tmp_path):
    odd = ["__proto__", '*/ "a\\', "</script>", "日本語 ${x} `", "a\u2028b"]
    tensor, make = onnx.helper.make_tensor_value_info, onnx.helper.make_node
    nodes = [make("Neg", ["constructor"], [name]) for name in odd]
    ports = [tensor("constructor", 1, ["T"])], [tensor(name, 1, ["T"]) for name in odd]
    graph = onnx.helper.make_graph(nodes, "g", *ports)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)])
    script = """
        const results = model.push({ constructor: [1, 2] });
        print(Object.entries(results).map(([name, y]) => [name, [...y], model.frames[name]]));"""
    assert in_node(tmp_path, model, script, chunk=2) == [[name, [-1, -2], 2] for name in odd]


def test_random_draws_follow_the_seed(tmp_path):
    model = parse("g () => (float[9] y) { y = RandomNormal<shape=[9]>() }")
    y = in_node(tmp_path, model, "model.run({}); model.seed(5); print([...model.run({}).y]);")
    assert_close({"y": np.float32(y)}, lw.compile(model, seed=5).run({}))


@pytest.fixture
def page(tmp_path):
    """Chromium with a made-up microphone, and a server for `tmp_path`."""
    playwright = pytest.importorskip("playwright.sync_api")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    flags = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
    flags += ["--disable-quic", "--disable-component-update", "--disable-background-networking"]
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        playwright.sync_playwright() as driver,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        yield browser.new_page(base_url=f"http://127.0.0.1:{server.server_port}")
        server.shutdown()


@needs("chromium")
def test_the_page_denoises_a_recording_and_the_microphone(tmp_path, page):
    lw.export(denoiser(), tmp_path, target="wasm", time={"audio": 2})
    x = noise(1, 1, 8000) / 8
    soundfile.write(tmp_path / "in.wav", x[0, 0], 16000, "FLOAT")
    page.goto("example.html")
    page.get_by_text("Choose a recording").wait_for()
    page.set_input_files("#file", tmp_path / "in.wav")
    with page.expect_download() as download:
        page.click("#save")
    y, rate = soundfile.read(download.value.path(), dtype="float32")
    (expected,) = reference(denoiser(), {"audio": x}).values()
    assert rate == 16000 and len(y) >= 8000 and "samples takes" in page.inner_text("#status")
    assert_close({"y": y[:7000]}, {"y": expected[0, 0, :7000]})

    page.reload()
    page.click("#microphone")
    page.get_by_text("of real time").wait_for()
    page.click("text=Stop the microphone")

    lw.export(DENSE, tmp_path, target="wasm")
    page.route("**/*", lambda route: route.continue_())  # This turns the browser's cache off.
    page.reload()
    page.get_by_text("A call takes").wait_for()
    assert page.is_hidden("#sound")
