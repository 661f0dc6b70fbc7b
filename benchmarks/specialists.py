"""LiteRT, MNN and ncnn as peers for `steps.py`: on one thread, in float32, called from Python.

    python benchmarks/specialists.py FOLDER

LiteRT runs only files that a model's makers publish. DTLN's are among the shared models, and this
command fetches openWakeWord's for `steps.py --tflite FOLDER`. An engine that can run a model in
several ways offers them all, so that the quickest counts.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np
import onnx
from workloads import copy_from_wheel, in_new_process

import loopwise as lw

SPECIALISTS = ("LiteRT", "MNN", "ncnn")
OPENWAKEWORD = {
    "oww_melspec": "melspectrogram",
    "oww_embedding": "embedding_model",
    "alexa": "alexa_v0.1",
    "hey_jarvis": "hey_jarvis_v0.1",
    "timer": "timer_v0.1",
}
# Importing `MNN.tools` installs a logging client and reports to its makers. The converter that it
# wraps does neither.
MNN_CONVERTER = "import sys, _tools; _tools.mnnconvert(sys.argv)"


def _litert(file, feeds, outputs):
    from ai_edge_litert.interpreter import Interpreter

    engine = Interpreter(str(file), num_threads=1)
    sources = [each["index"] for each in engine.get_input_details()]
    results = [each["index"] for each in engine.get_output_details()]
    fed = list(zip(sources, feeds.values(), strict=True))
    for index, array in fed:
        engine.resize_tensor_input(index, array.shape)
    engine.allocate_tensors()

    def run():
        for index, array in fed:
            engine.set_tensor(index, array)
        engine.invoke()
        return [engine.get_tensor(index) for index in results]

    return run


def _convert_for_mnn(file):
    target = file.with_suffix(".mnn")
    options = ["-f", "ONNX", "--modelFile", file, "--MNNModel", target]
    subprocess.run([sys.executable, "-c", MNN_CONVERTER, *options], capture_output=True)
    return target


def _mnn_session(file, feeds, outputs):
    import MNN

    engine = MNN.Interpreter(str(file))
    session = engine.createSession({"backend": "CPU", "numThread": 1})
    if engine.runSession(session):
        raise ValueError(f"MNN cannot run {file.name} as a session.")

    def on_host(array):
        layout = MNN.Tensor_DimensionType_Caffe
        return MNN.Tensor(array.shape, MNN.Halide_Type_Float, array, layout)

    # The host's tensors are made once, which spares MNN a cost that the other engines pay.
    fed = [(engine.getSessionInput(session, name), on_host(x)) for name, x in feeds.items()]
    results = [engine.getSessionOutput(session, name) for name in outputs]
    copies = [(y, on_host(np.zeros(y.getShape(), np.float32))) for y in results]
    arrays = [host.getNumpyData() for _, host in copies]

    def run():
        for tensor, host in fed:
            tensor.copyFrom(host)
        engine.runSession(session)
        for tensor, host in copies:
            tensor.copyToHostTensor(host)
        return arrays

    return run


def _mnn_module(file, feeds, outputs):
    from MNN import expr, nn

    module = nn.load_module_from_file(
        str(file), list(feeds), outputs, shape_mutable=False, thread_num=1
    )

    def run():
        results = module.forward([expr.const(x, x.shape, expr.NCHW) for x in feeds.values()])
        # What `read` returns is freed with its variable.
        return [expr.convert(y, expr.NCHW).read().copy() for y in results]

    return run


def _convert_for_ncnn(file, feeds):
    # Importing the package would load PyTorch, only to start this program.
    program = Path(find_spec("pnnx").origin).with_name("pnnx")
    shapes = ",".join(str(list(x.shape)).replace(" ", "") for x in feeds.values())
    command = [program, file.name, f"inputshape={shapes}", "fp16=0"]
    subprocess.run(command, cwd=file.parent, capture_output=True)
    return file


def _ncnn(file, feeds, outputs):
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = 1
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.opt.use_bf16_packed = net.opt.use_bf16_storage = net.opt.use_vulkan_compute = False
    stem = file.with_suffix("")
    if net.load_param(f"{stem}.ncnn.param") or net.load_model(f"{stem}.ncnn.bin"):
        raise ValueError(f"ncnn cannot load what pnnx made of {file.name}.")
    # Only the example that pnnx writes says which axis of each tensor it took for the batch.
    example = Path(f"{stem}_ncnn.py").read_text()
    batch_axes = {
        name: {"batch_index": int(axis)}
        for name, axis in re.findall(r"(\w+)\.numpy\((?:\), )?batch_index=(\d+)", example)
    }
    fed = [(f"in{i}", x, batch_axes.get(f"in{i}", {})) for i, x in enumerate(feeds.values())]
    results = [(f"out{i}", batch_axes.get(f"out{i}", {})) for i in range(len(outputs))]

    def run():
        with net.create_extractor() as extractor:
            for name, array, batch in fed:
                extractor.input(name, ncnn.Mat(array, **batch).clone())
            return [extractor.extract(name)[1].numpy(**batch) for name, batch in results]

    return run


def _loaded_quietly(load):
    """The engines print from C, which would break up the table."""
    with open(os.devnull, "w") as nowhere, ExitStack() as restore:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            saved = os.dup(stream.fileno())
            restore.callback(os.close, saved)
            restore.callback(os.dup2, saved, stream.fileno())
            os.dup2(nowhere.fileno(), stream.fileno())
        run = load()
        run()
        return run


def _try(load):
    _loaded_quietly(load)  # A run cannot be sent back to the other process.


def _working(files, loaders, feeds, outputs):
    """The runs that work, each tried in another process: a failed conversion can crash there."""
    runs = []
    for file, loader in product(files, loaders):
        load = partial(loader, file, feeds, outputs)
        try:
            in_new_process(_try, load)
        except Exception:
            continue
        runs.append(_loaded_quietly(load))
    return runs


def load_specialists(path, feeds, tflite_folder=None):
    """For each engine that is installed and has a file to try, its ways to run the model."""
    constants = {name: x for name, x in feeds.items() if not x.ndim}
    feeds = {name: x for name, x in feeds.items() if x.ndim}
    model = lw.optimize(path, shapes={k: x.shape for k, x in feeds.items()}, constants=constants)
    feeds = {x.name: feeds[x.name] for x in model.graph.input if x.name in feeds}
    working = partial(_working, feeds=feeds, outputs=[y.name for y in model.graph.output])
    ways = {}
    places = [place / f"{path.stem}.tflite" for place in (path.parent, tflite_folder) if place]
    if find_spec("ai_edge_litert") and (published := [*filter(Path.exists, places)]):
        ways["LiteRT"] = working(published, [_litert])
    with tempfile.TemporaryDirectory() as folder:
        original, optimized = Path(folder, "original.onnx"), Path(folder, "optimized.onnx")
        shutil.copyfile(path, original)
        onnx.save(model, optimized)
        if find_spec("MNN"):
            ways["MNN"] = working([_convert_for_mnn(optimized)], [_mnn_session, _mnn_module])
        if find_spec("ncnn") and find_spec("pnnx"):
            files = [_convert_for_ncnn(file, feeds) for file in (original, optimized)]
            ways["ncnn"] = working(files, [_ncnn])
    return ways


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    files = {folder / f"{name}.tflite": f"/{file}.tflite" for name, file in OPENWAKEWORD.items()}
    copy_from_wheel("openwakeword==0.5.1", files)
