"""Node counts and time of `lw.optimize` beside onnxsim and onnxslim, and how its time scales.

python benchmarks/optimizer.py models     # needs onnxsim, onnxslim and huggingface_hub
python benchmarks/optimizer.py scaling
"""

import argparse
import statistics
import time

import onnx
from onnx import helper
from workloads import DATA

import loopwise as lw

DOWNLOADS = {
    "MiniLM": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "Piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}
TIMED = ("gtcrn", "MiniLM", "Piper")


def count_nodes(graph):
    """With those of subgraphs, and without Constant, which other tools turn into initializers."""
    return sum(
        (node.op_type != "Constant") + sum(count_nodes(item.g) for item in node.attribute)
        for node in graph.node
    )


def measure(optimizer, path, runs):
    """The nodes left, and the median seconds from one ModelProto to the next."""
    times = []
    for _ in range(runs):
        model = onnx.load(path)
        start = time.perf_counter()
        result = optimizer(model)
        times.append(time.perf_counter() - start)
    return count_nodes(result.graph), statistics.median(times)


def compare_models(runs):
    import onnxsim
    import onnxslim
    from huggingface_hub import hf_hub_download

    optimizers = [lw.optimize, lambda model: onnxsim.simplify(model)[0], onnxslim.slim]
    paths = {path.stem: path for path in sorted((DATA / "models").glob("*.onnx"))}
    paths |= {name: hf_hub_download(*source) for name, source in DOWNLOADS.items()}
    print("| model | before | loopwise | onnxsim | onnxslim |\n| --- | --- | --- | --- | --- |")
    ratios, speedups = [], []
    for name, path in paths.items():
        ours, sim, slim = (measure(optimizer, path, runs) for optimizer in optimizers)
        cells = " | ".join(f"{nodes}; {seconds:.3f} s" for nodes, seconds in (ours, sim, slim))
        print(f"| {name} | {count_nodes(onnx.load(path).graph)} | {cells} |", flush=True)
        ratios.append(ours[0] / min(sim[0], slim[0]))
        speedups += [sim[1] / ours[1]] if name in TIMED else []
    print(f"\nNodes against the better peer: {statistics.geometric_mean(ratios):.3f}")
    print(
        f"Speed against onnxsim on {', '.join(TIMED)}: {statistics.geometric_mean(speedups):.2f}x"
    )


def deep_chain(count):
    """Each block has a twin to merge, transposes that cancel and an Identity."""
    x = "x"
    for n in range(count // 6):
        yield helper.make_node("Transpose", [x], [f"a{n}"])
        yield helper.make_node("Transpose", [f"a{n}"], [f"b{n}"])
        yield helper.make_node("Tanh", [f"b{n}"], [f"c{n}"])
        yield helper.make_node("Tanh", [f"b{n}"], [f"d{n}"])
        yield helper.make_node("Add", [f"c{n}", f"d{n}"], [f"e{n}"])
        yield helper.make_node("Identity", [f"e{n}"], [x := f"f{n}"])
    yield helper.make_node("Neg", [x], ["y"])


def wide_fan(count):
    """One value has a third of all nodes as readers, and one node as many operands."""
    for n in range(count // 3):
        yield helper.make_node("Identity", ["x"], [f"a{n}"])
        yield helper.make_node("LeakyRelu", [f"a{n}"], [f"b{n}"], alpha=float(n // 2))
        yield helper.make_node("Mul", [f"b{n}", "x"], [f"c{n}"])
    yield helper.make_node("Sum", [f"c{n}" for n in range(count // 3)], ["y"])


def show_scaling(largest):
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", 4]) for name in "xy")
    print("| graph | nodes | seconds | µs a node |\n| --- | --- | --- | --- |")
    for shape in (deep_chain, wide_fan):
        for count in (size for size in (10_000, 100_000, 1_000_000) if size <= largest):
            graph = helper.make_graph(list(shape(count)), shape.__name__, [x], [y])
            model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])
            start = time.perf_counter()
            lw.optimize(model)
            seconds = time.perf_counter() - start
            row = f"| {graph.name} | {count:,} | {seconds:.2f} | {seconds / count * 1e6:.0f} |"
            print(row, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["models", "scaling"])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--largest", type=int, default=1_000_000)
    arguments = parser.parse_args()
    lw.optimize('<opset_import: ["": 18]> g (float x) => (float y) { y = Neg(x) }')  # Imports.
    if arguments.part == "models":
        compare_models(arguments.runs)
    else:
        show_scaling(arguments.largest)
