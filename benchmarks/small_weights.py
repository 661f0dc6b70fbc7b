"""Narrow weights, integer products and bfloat16, each beside its toughest peer, on one thread.

    python benchmarks/large_models.py FOLDER minilm minilm_int8 whisper_encoder
    python benchmarks/small_weights.py FOLDER [NAME ...] [--seconds 1]

A NAME is that of a group (bfloat16) or of a row (bfloat16/minilm/128). The groups are:

bfloat16   precision="bfloat16" against OpenVINO as it comes
bytes      int8 MiniLM against ONNX Runtime
layers     the products of a decoder like SmolLM2-135M, for so many rows, against ONNX Runtime

To compare on a processor without AVX-512 and VNNI, hide those from the whole process. Errors are
RMS, relative to the output's, against ONNX Runtime without its optimizer. With `--seconds 0`, runs
are not timed.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from vendor_files import relative_error, session
from whole import ROWS, model_of, signal
from workloads import in_new_process

import loopwise as lw
from loopwise.cli.peers import load_openvino
from loopwise.cli.stopwatch import format_seconds, median_seconds

COLUMNS = ("loopwise", "peer", "gain", "error", "the peer's")
WIDTH, HIDDEN, LAYERS = 576, 1536, 60
BLOCK = 32


def as_bfloat16(name, x, y, weights):
    """Float32 weights that were trained in bfloat16."""
    kept = (weights.view(np.uint32) & 0xFFFF0000).view(np.float32)
    return [helper.make_node("MatMul", [x, name], [y])], {name: kept}


def as_int8(name, x, y, weights):
    scales = abs(weights).max(0) / 127
    arrays = {f"{name}.codes": np.int8(np.rint(weights / scales)), f"{name}.scales": scales}
    widening = helper.make_node("DequantizeLinear", list(arrays), [name], axis=1)
    return [widening, helper.make_node("MatMul", [x, name], [y])], arrays


def as_int4(level, name, x, y, weights):
    depth, columns = weights.shape
    blocks = weights.T.reshape(columns, -1, BLOCK)
    scales = abs(blocks).max(-1, keepdims=True) / 7
    codes = np.uint8(np.rint(blocks / scales) + 8)
    arrays = {name: codes[..., ::2] | codes[..., 1::2] << 4, f"{name}.scales": scales.ravel()}
    form = {"K": depth, "N": columns, "bits": 4, "block_size": BLOCK, "accuracy_level": level}
    product = helper.make_node("MatMulNBits", [x, *arrays], [y], domain="com.microsoft", **form)
    return [product], arrays


FORMS = {
    "bfloat16": as_bfloat16,
    "int8": as_int8,
    "int4": partial(as_int4, 0),
    "int4_level4": partial(as_int4, 4),
}


def layers(form, folder):
    """The path of a stack of residual layers, with as many weights as the decoder."""
    if (path := folder / f"layers.{form}.onnx").exists():
        return path
    random, nodes, arrays = np.random.default_rng(0), [], {}
    for at in range(LAYERS):
        steps = [(f"x{at}", f"a{at}", (WIDTH, HIDDEN)), (f"b{at}", f"c{at}", (HIDDEN, WIDTH))]
        for x, y, shape in steps:
            weights = random.standard_normal(shape, np.float32) / np.float32(2 * shape[0] ** 0.5)
            new, stored = FORMS[form](f"{y}.w", x, y, weights)
            nodes, arrays = nodes + new, arrays | stored
            if y.startswith("a"):
                nodes.append(helper.make_node("Relu", [y], [f"b{at}"]))
        nodes.append(helper.make_node("Add", [f"x{at}", f"c{at}"], [f"x{at + 1}"]))
    ends = (f"x{at}" for at in (0, LAYERS))
    ports = ([helper.make_tensor_value_info(n, TensorProto.FLOAT, ["rows", WIDTH])] for n in ends)
    tensors = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, form, *ports, tensors)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    onnx.save(model, unfinished := path.with_suffix(".part"), format="protobuf")
    return unfinished.replace(path)


def measure(row, folder, seconds):
    group, _, case = row.partition("/")
    if group == "layers":
        form, count = case.split("/")
        path, feeds = layers(form, folder), signal("x0", int(count), WIDTH)
    else:
        path, feeds = folder / f"{model_of(case)}.onnx", ROWS[case]()
    expected = session(path, level="ORT_DISABLE_ALL").run(None, feeds)
    if group == "bfloat16":
        precision, theirs = "bfloat16", load_openvino(path, feeds, 1, is_exact=False)
    else:
        precision, theirs = "float32", partial(session(path).run, None, feeds)
    ours = partial(lw.compile(path, precision=precision, threads=1, cache=False).run, feeds)
    errors = [f"{relative_error(each, expected):.0e}" for each in (ours().values(), theirs())]
    if not seconds:
        return ["-", "-", "-", *errors]
    times = median_seconds({"loopwise": ours, "peer": theirs}, seconds)
    gain = times["peer"] / times["loopwise"]
    return [
        format_seconds(times["loopwise"]),
        format_seconds(times["peer"]),
        f"{gain:.2f}x",
        *errors,
    ]


EVERY_ROW = [
    *(f"bfloat16/{row}" for row in ROWS if model_of(row) in ("minilm", "whisper_encoder")),
    *(f"bytes/{row}" for row in ROWS if model_of(row) == "minilm_int8"),
    *(f"layers/{form}/{count}" for form in FORMS for count in (1, 64)),
]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--seconds", type=float, default=1.0)
    arguments = parser.parse_intermixed_args()
    names = set(arguments.names or EVERY_ROW)
    if unknown := names.difference(EVERY_ROW, map(model_of, EVERY_ROW)):
        parser.error(f"there is no {', '.join(sorted(unknown))}; try {', '.join(EVERY_ROW)}")
    print(f"| row | {' | '.join(COLUMNS)} |\n{'| --- ' * (len(COLUMNS) + 1)}|")
    for row in (row for row in EVERY_ROW if names & {row, model_of(row)}):
        cells = in_new_process(measure, row, arguments.folder, arguments.seconds)
        print(f"| {row} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
