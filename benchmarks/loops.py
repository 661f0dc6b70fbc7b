"""Times recurrent cells beside other runtimes, and loop analysis on a large graph.

python benchmarks/loops.py [--steps 500] [--seconds 1]
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from workloads import DATA

import loopwise as lw
from loopwise.cli.peers import load_peers
from loopwise.cli.stopwatch import format_seconds, median_seconds
from loopwise.options import Options
from loopwise.recurrence import optimize_loops

RANDOM = np.random.default_rng(0)

SCAN = """g (float[T,1,64] x) => (float[T,1,64] y) {{
    last, y = Scan <num_scan_inputs = 1, {attributes} body = step (float[1,64] h, float[1,64] xt)
        => (float[1,64] next, float[1,64] out) {{ {body} }}> (h0, x) }}"""
ELMAN = "p = MatMul(xt, W) q = MatMul(h, U) s = Add(p, q) next = Tanh(s) out = MatMul(next, V)"
CELLS = {
    "reverse": SCAN.format(
        attributes="scan_input_directions = [1], scan_output_directions = [1],", body=ELMAN
    ),
    "normalised": SCAN.format(
        attributes="",
        body="""p = MatMul(xt, W) n = LayerNormalization(p, gain) q = MatMul(h, U)
        m = LayerNormalization(q, gain) s = Add(n, m) next = Tanh(s) out = Identity(next)""",
    ),
    "stacked": """g (float[T,1,64] x) => (float[T,1,64] y) {
        low, high, y = Scan <num_scan_inputs = 1, body = step
            (float[1,64] a, float[1,64] b, float[1,64] xt)
            => (float[1,64] a2, float[1,64] b2, float[1,64] out) {
            p = MatMul(xt, W) q = MatMul(a, U) s = Add(p, q) a2 = Tanh(s)
            r = MatMul(a2, V) t = MatMul(b, R) u = Add(r, t) b2 = Tanh(u) out = Identity(b2)
        }> (h0, h0, x) }""",
    "delay_3": f"""g (float[T,1,64] x) => (float[T,1,64] y) {{
        l1, l2, l3, y = Scan <num_scan_inputs = 1, body = step
            (float[1,64] a, float[1,64] b, float[1,64] h, float[1,64] xt)
            => (float[1,64] next, float[1,64] b2, float[1,64] h2, float[1,64] out) {{
            {ELMAN} b2 = Identity(a) h2 = Identity(b) }}> (h0, h0, h0, x) }}""",
}
LSTM = """g (float[T,1,40] x) => (float[T,{count},1,128] y) {{
    y = LSTM <hidden_size = 128, direction = "{direction}"> (x, W, R, B) }}"""


def noise(*shape: int) -> np.ndarray:
    return RANDOM.standard_normal(shape).astype(np.float32)


def model_of(text: str, **shapes: tuple[int, ...]) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]>\n{text}')
    for name, shape in shapes.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(noise(*shape) / 16, name))
    return model


def lstm(direction: str, count: int) -> onnx.ModelProto:
    text = LSTM.format(direction=direction, count=count)
    return model_of(text, W=(count, 512, 40), R=(count, 512, 128), B=(count, 1024))


def cases(folder: Path, steps: int) -> Iterator[tuple[Path, np.ndarray]]:
    for name, facts in json.loads((DATA / "loops" / "loops.json").read_text()).items():
        shape = (steps if size == "T" else size for size in facts["inputs"]["x"])
        yield DATA / "loops" / f"{name}.onnx", noise(*shape)
    square = dict.fromkeys("WUVR", (64, 64))
    for name, text in CELLS.items():
        onnx.save(model_of(text, **square, h0=(1, 64), gain=(64,)), folder / f"{name}.onnx")
        yield folder / f"{name}.onnx", noise(steps, 1, 64)
    onnx.save(lstm("bidirectional", 2), folder / "bidirectional_lstm.onnx")
    yield folder / "bidirectional_lstm.onnx", noise(steps, 1, 40)


def compare_with_peers(steps: int, seconds: float) -> None:
    gains = []
    with tempfile.TemporaryDirectory() as folder:
        for path, x in cases(Path(folder), steps):
            ours = partial(lw.compile(path, threads=1).run, {"x": x})
            peers = load_peers(path, {"x": x})
            runners = {name: peer for name, peer in peers.items() if callable(peer)}
            expected = runners["ONNX Runtime"]()[0]
            np.testing.assert_allclose(ours()["y"], expected, 0, 1e-4 * max(abs(expected).max(), 1))
            times = median_seconds({"loopwise": ours, **runners}, seconds)
            gains.append(min(times[name] for name in runners) / times["loopwise"])
            cells = [
                f"{name} {format_seconds(times[name]) if name in times else 'fails'}"
                for name in ("loopwise", *peers)
            ]
            print(f"{path.stem:20}{gains[-1]:5.1f}x  {', '.join(cells)}")
    print(f"{'geometric mean':20}{statistics.geometric_mean(gains):5.1f}x")


def compare_with_own_lstm(steps: int, seconds: float) -> None:
    models = {"cell": DATA / "loops" / "concat_lstm.onnx", "operator": lstm("forward", 1)}
    feeds = {"x": noise(steps, 1, 40)}
    runs = {name: partial(lw.compile(each, threads=1).run, feeds) for name, each in models.items()}
    times = median_seconds(runs, seconds)
    print(
        f"An LSTM cell in a Scan takes {times['cell'] / times['operator']:.2f}x the operator's time"
    )


def time_analysis(loops: int = 1000, nodes_in_each: int = 100) -> None:
    builder = lw.Builder()
    term = builder.input("x", ["T", 8])
    for index in range(loops):
        state = builder.forward(f"h{index}", ["T", 8])
        term = term + builder.past(state)
        for _ in range(nodes_in_each - 3):
            term = builder.op("Tanh", term)
        builder.define(state, term)
    start = time.perf_counter()
    graph = builder.build(y=term)
    middle = time.perf_counter()
    optimize_loops(graph, Options())
    end = time.perf_counter()
    print(
        f"{loops * nodes_in_each:,} nodes in {loops:,} loops: found and written as Scans in "
        f"{format_seconds(middle - start)}, hoisted in {format_seconds(end - middle)}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seconds", type=float, default=1, help="of calls to each runtime")
    arguments = parser.parse_args()
    compare_with_peers(arguments.steps, arguments.seconds)
    compare_with_own_lstm(arguments.steps, arguments.seconds)
    time_analysis()
