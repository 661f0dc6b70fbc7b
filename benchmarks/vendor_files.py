"""What ONNX Runtime's quantizers and optimizers make of models, timed beside ONNX Runtime.

    python benchmarks/large_models.py FOLDER minilm kokoro_int8
    python benchmarks/vendor_files.py FOLDER [NAME ...] [--threads 1] [--seconds 1] [--offline]

The files are written to FOLDER/vendor, and kept. A NAME is that of a model (dtln_1), of a tool
(dynamic) or of a row (dtln_1/dynamic). A tool that leaves a model in standard, real operators gets
no row. Errors are RMS, relative to the output's. "Error" is against ONNX Runtime without its
optimizer. A quantizer turns a last-bit difference into a whole step, so "its own" gives that of
ONNX Runtime as it comes. In Kokoro such steps can change a phoneme's duration, and the error is
then infinite. With `--seconds 0`, runs are not timed. The models are the shared real-time ones,
MiniLM and Kokoro. `--offline` adds the shared offline ones, which take much longer.
"""

import argparse
import contextlib
import logging
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx.version_converter
import workloads
from sentences import sentence
from whole import tokens

import loopwise as lw
from loopwise.cli.stopwatch import format_seconds, median_seconds

COLUMNS = ("loopwise", "ONNX Runtime", "gain", "compile (s)", "error", "its own")


def session(path, threads=1, level="ORT_ENABLE_ALL", save_to=""):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath = str(save_to)
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def dynamic(source, target, _):
    from onnxruntime.quantization import quantize_dynamic

    extra = {"EnableSubgraph": True, "DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(source, target, extra_options=extra)


def static(form, source, target, feeds):
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        get_next = partial(next, iter([feeds]), None)

    form, unsigned = quantization.QuantFormat[form], quantization.QuantType.QUInt8
    quantization.quantize_static(source, target, Samples(), form, activation_type=unsigned)


def four_bits(source, target, _):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    # For a table it raises the opset's number, and leaves the nodes in their old forms.
    model = onnx.load(source)
    has_tables = source.stem == "minilm"
    model = onnx.version_converter.convert_version(model, 21) if has_tables else model
    kinds = ("MatMul", "Gather") if has_tables else ("MatMul",)
    quantizer = MatMulNBitsQuantizer(model, block_size=32, op_types_to_quantize=kinds)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


def saved(source, target, _):
    session(source, level="ORT_ENABLE_EXTENDED", save_to=target)


def transformers(source, target, _):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), opt_level=0).save_model_to_file(str(target))


def in_turn(first, second, source, target, feeds):
    between = target.with_suffix(".first")
    first(source, between, feeds)
    second(between, target, feeds)
    between.unlink()


TOOLS = {
    "dynamic": dynamic,
    "operators": partial(static, "QOperator"),
    "qdq": partial(static, "QDQ"),
    "four_bits": four_bits,
    "saved": saved,
    "transformers": transformers,
    "dynamic_saved": partial(in_turn, dynamic, saved),
    "transformers_dynamic": partial(in_turn, transformers, dynamic),
}


def operators(path):
    found, pending = set(), [onnx.load(path, format="protobuf").graph]
    while pending:
        for node in pending.pop().node:
            found.add((node.domain, node.op_type))
            pending += [each.g for each in node.attribute if each.HasField("g")]
    return found


def made(tool, source, target, feeds):
    """Whether the tool has brought in operators of its own, or quantizers."""
    if not target.exists():
        logging.disable(logging.WARNING)
        target.parent.mkdir(exist_ok=True)
        with contextlib.redirect_stdout(sys.stderr):
            TOOLS[tool](source, unfinished := target.with_suffix(".part.onnx"), feeds)
        unfinished.replace(target)
    new = operators(target) - operators(source)
    if tool.partition("_")[0] == "transformers" and "_" in tool:
        return any(domain and "Quantize" not in name for domain, name in new)
    return any(domain or "Linear" in name or "LayerNorm" in name for domain, name in new)


def relative_error(actual, expected):
    pairs = zip(actual, expected, strict=True)
    return max(
        np.linalg.norm(a - b) / (np.linalg.norm(b) or 1) if a.shape == b.shape else np.inf
        for a, b in pairs
    )


def measure(tool, source, folder, feeds, threads, seconds):
    """The cells of a row by column, and the gain. There are no cells if there is no such file."""
    path = folder / "vendor" / f"{source.stem}.{tool}.onnx" if tool in TOOLS else source
    try:
        if tool in TOOLS and not made(tool, source, path, feeds):
            return {}, None
        expected = session(path, threads, "ORT_DISABLE_ALL").run(None, feeds)
        theirs = partial(session(path, threads).run, None, feeds)
    except Exception as error:  # Its tools do not take every model.
        return {"ONNX Runtime": failure(error)}, None
    start = time.perf_counter()
    try:
        ours = partial(lw.compile(path, threads=threads, cache=False).run, feeds)
        ours()
    except lw.LoopwiseError as error:
        return {"loopwise": failure(error)}, None
    cells = {
        "compile (s)": f"{time.perf_counter() - start:.1f}",
        "error": f"{relative_error(ours().values(), expected):.0e}",
        "its own": f"{relative_error(theirs(), expected):.0e}",
    }
    if not seconds:
        return cells, None
    times = median_seconds({"loopwise": ours, "ONNX Runtime": theirs}, seconds)
    gain = times["ONNX Runtime"] / times["loopwise"]
    return cells | {k: format_seconds(t) for k, t in times.items()} | {"gain": f"{gain:.2f}x"}, gain


def failure(error):
    return f"fails: {' '.join(str(error).split())[:100].replace('|', '/')}"


def rows(folder, offline=False):
    """The tool, the model and its feeds, by the row's name."""
    shared = workloads.steps() + (workloads.whole_runs() if offline else [])
    models = {each.path: each.feeds for each in shared}
    models[folder / "minilm.onnx"] = tokens(128)
    found = {f"{p.stem}/{tool}": (tool, p, feeds) for p, feeds in models.items() for tool in TOOLS}
    published = "published", folder / "kokoro_int8.onnx", sentence("kokoro", 40)
    return found | {"kokoro_int8/published": published}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--offline", action="store_true")
    arguments = parser.parse_intermixed_args()
    every = rows(arguments.folder, arguments.offline)
    names = set(arguments.names or every)
    if unknown := names.difference(every, *(row.split("/") for row in every)):
        parser.error(f"there is no model or tool {', '.join(sorted(unknown))}")
    print(f"| file | {' | '.join(COLUMNS)} |\n{'| --- ' * (len(COLUMNS) + 1)}|")
    gains = []
    for row, (tool, source, feeds) in every.items():
        is_wanted = names & {row, *row.split("/")}
        if is_wanted and not source.exists():
            print(f"No row for {row}: {source} is missing.", file=sys.stderr)
        elif is_wanted:
            given = tool, source, arguments.folder, feeds, arguments.threads, arguments.seconds
            cells, gain = workloads.in_new_process(measure, *given)
            if cells:
                print(f"| {row} | {' | '.join(cells.get(c, '-') for c in COLUMNS)} |", flush=True)
            gains += [gain] if gain else []
    if gains:
        mean = f"Geometric mean {statistics.geometric_mean(gains):.2f}x"
        print(f"\n{mean}, least {min(gains):.2f}x, over {len(gains)} rows")


if __name__ == "__main__":
    main()
