"""Streams a TDNN-F and a TDNN-LSTM of production size beside Kaldi's looped computation.

Kaldi's programs must be on the PATH, or in the folder given as --kaldi. They make both networks,
with random weights, and compute the results that ours are checked against. All runs use one thread.
"""

import argparse
import os
import re
import struct
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import loopwise as lw

FEATURES, IVECTOR, SUBSAMPLING = 40, 100, 3
RANDOM = np.random.default_rng(0)


class Config:
    """The input of nnet3-init. Each method adds layers and returns the last one's name."""

    def __init__(self):
        self.lines = [
            f"input-node name=ivector dim={IVECTOR}",
            f"input-node name=input dim={FEATURES}",
        ]

    def add(self, kind, source, **settings):
        name = f"n{len(self.lines)}"
        listed = " ".join(f"{key.replace('_', '-')}={value}" for key, value in settings.items())
        self.lines.append(f"component name={name} type={kind}Component {listed}")
        self.lines.append(f"component-node name={name} component={name} input={source}")
        return name

    def affine(self, source, inputs, outputs):
        sizes = {"input_dim": inputs, "output_dim": outputs}
        return self.add("NaturalGradientAffine", source, **sizes, bias_stddev=0.1)

    def linear(self, source, inputs, outputs):
        return self.add("Linear", source, input_dim=inputs, output_dim=outputs)

    def activate(self, source, dim):
        return self.add("BatchNorm", self.add("RectifiedLinear", source, dim=dim), dim=dim)

    def first_layer(self, offsets, dim):
        inputs = len(offsets) * FEATURES + IVECTOR
        source = f"Append({spliced('input', offsets)}, ReplaceIndex(ivector, t, 0))"
        lda = self.add("FixedAffine", source, input_dim=inputs, output_dim=inputs)
        return self.activate(self.affine(lda, inputs, dim), dim)

    def lstm(self, source, inputs, cells, projection):
        name = f"lstm{len(self.lines)}"
        past = f"Append({source}, IfDefined(Offset({name}.r, -3)))"
        gates = self.affine(past, inputs + projection, 4 * cells)
        past = f"Append({gates}, IfDefined(Offset({name}.c, -3)))"
        both = self.add("LstmNonlinearity", past, cell_dim=cells)
        result = self.affine(self.part(f"{name}.m", both, cells, cells), cells, 2 * projection)
        cell = self.part(f"{name}.cell", both, 0, cells)
        state = f"Append({cell}, {self.part(f'{name}.p', result, 0, projection)})"
        state = self.add("BackpropTruncation", state, dim=cells + projection, scale=0.85)
        self.part(f"{name}.c", state, 0, cells)
        self.part(f"{name}.r", state, cells, projection)
        return result

    def part(self, name, source, start, dim):
        self.lines.append(
            f"dim-range-node name={name} input-node={source} dim-offset={start} dim={dim}"
        )
        return name

    def text(self, output):
        return "\n".join([*self.lines, f"output-node name=output input={output}\n"])


def spliced(name, offsets):
    return ", ".join(f"Offset({name}, {offset})" for offset in offsets)


def tdnnf(outputs):
    """17 layers of 1536 with bottlenecks of 160."""
    config, wide, narrow = Config(), 1536, 160
    x = config.first_layer((-1, 0, 1), wide)
    for stride in (1, 1, 1, 0, *[3] * 12):
        before, after = (f"-{stride},0", f"0,{stride}") if stride else ("0", "0")
        sizes = {"input_dim": wide, "output_dim": narrow, "use_bias": "false"}
        y = config.add("Tdnn", x, **sizes, time_offsets=before)
        sizes = {"input_dim": narrow, "output_dim": wide, "bias_stddev": 0.1}
        y = config.activate(config.add("Tdnn", y, **sizes, time_offsets=after), wide)
        x = config.add("NoOp", f"Sum(Scale(0.66, {x}), {y})", dim=wide)
    x = config.activate(config.affine(config.linear(x, wide, 256), 256, wide), wide)
    x = config.add("BatchNorm", config.linear(x, wide, 256), dim=256)
    return config.text(config.affine(x, 256, outputs))


def tdnn_lstm(outputs):
    """Seven layers of 1024 and three LSTMs of 1024 cells, projected to 256 + 256."""
    config, wide = Config(), 1024
    x, dim = config.first_layer((-2, -1, 0, 1, 2), wide), wide
    for stride in (1, 3, 3):
        for _ in range(2):
            source = f"Append({spliced(x, (-stride, 0, stride))})"
            x, dim = config.activate(config.affine(source, 3 * dim, wide), wide), wide
        x, dim = config.lstm(x, wide, wide, 256), 512
    return config.text(f"Offset({config.affine(x, dim, outputs)}, 5)")


def only_search(outputs):
    """Costs next to nothing, so its time is that of reading features and of the search."""
    config = Config()
    source = "Append(input, ReplaceIndex(ivector, t, 0))"
    return config.text(config.affine(config.affine(source, FEATURES + IVECTOR, 1), 1, outputs))


def binary(array):
    sizes = b"".join(struct.pack("<bi", 4, size) for size in array.shape)
    return (b"FV ", b"FM ")[array.ndim - 1] + sizes + array.astype("<f4").tobytes()


def with_statistics(model):
    """A new batch-norm has none, and Kaldi would make up other ones in each run."""

    def statistics(match):
        (dim,) = struct.unpack("<i", match[2])
        count = b"<Count> " + struct.pack("<bd", 8, 1000)
        mean, variance = binary(RANDOM.normal(0.4, 0.1, dim)), binary(RANDOM.uniform(1, 3, dim))
        return match[1] + count + b"<StatsMean> " + mean + b"<StatsVar> " + variance

    pattern = rb"(<BlockDim> \x04(....)<Epsilon> .{,64}?)<Count> .*?(?=</BatchNormComponent>)"
    return re.sub(pattern, statistics, model, flags=re.DOTALL)


class Kaldi:
    def __init__(self, programs, folder, outputs, feeds):
        self.folder = folder
        path = os.pathsep.join(filter(None, [programs, os.environ["PATH"]]))
        threads = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS")}
        self.environment = os.environ | threads | {"PATH": path}
        for name, array in feeds.items():
            (folder / f"{name}.ark").write_bytes(b"utterance \0B" + binary(array))
        phones = " ".join(map(str, range(1, outputs + 1)))
        (folder / "topo").write_text(
            f"<Topology> <TopologyEntry> <ForPhones> {phones} </ForPhones> <State> 0 <PdfClass> 0 "
            "<Transition> 0 0.5 <Transition> 1 0.5 </State> <State> 1 </State> "
            "</TopologyEntry> </Topology>\n"
        )
        (folder / "one.txt").write_text("0 0 1 0\n0\n")
        self.run("gmm-init-mono topo 1 mono.mdl tree")
        self.run("fstcompile one.txt one.fst")
        self.flags = f"--frame-subsampling-factor={SUBSAMPLING} --ivectors=ark:ivector.ark"

    def run(self, command):
        done = subprocess.run(
            command.split(), cwd=self.folder, env=self.environment, capture_output=True, text=True
        )
        if done.returncode:
            raise SystemExit(f"{command} failed:\n{done.stderr}")
        return done.stderr

    def make(self, config):
        (self.folder / "config").write_text(config)
        self.run("nnet3-init config model.raw")
        raw = self.folder / "model.raw"
        raw.write_bytes(with_statistics(raw.read_bytes()))
        self.run("nnet3-am-init mono.mdl model.raw final.mdl")
        return self.folder / "final.mdl"

    def compute(self, frames):
        flags = f"{self.flags} --use-gpu=no --frames-per-chunk={frames + SUBSAMPLING}"
        self.run(f"nnet3-compute {flags} model.raw ark:input.ark ark:output.ark")
        data = (self.folder / "output.ark").read_bytes().partition(b"FM ")[2]
        return np.frombuffer(data, "<f4", offset=10).reshape(struct.unpack_from("<xixi", data))

    def looped_seconds(self, chunk):
        flags = f"{self.flags} --determinize-lattice=false --frames-per-chunk={chunk}"
        log = self.run(
            f"nnet3-latgen-faster-looped {flags} final.mdl one.fst ark:input.ark ark:/dev/null"
        )
        return float(re.search(r"Time taken ([\d.e+-]+)s", log)[1])


def stream_through(stream, feeds, chunk):
    x, began = feeds["input"], time.perf_counter()
    parts = [stream.push(feeds | {"input": x[at : at + chunk]}) for at in range(0, len(x), chunk)]
    parts.append(stream.flush())
    return time.perf_counter() - began, np.concatenate([part["output"] for part in parts])


def seconds_to_read(size):
    """No stream can take less for a chunk than it takes to read the weights once."""
    weights, best = np.ones(size // 4, np.int32), np.inf
    for _ in range(10):
        began = time.perf_counter()
        weights.max()
        best = min(best, time.perf_counter() - began)
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kaldi", default="", help="the folder of Kaldi's programs")
    parser.add_argument("--chunks", type=int, nargs="+", default=[21, 51])
    parser.add_argument("--frames", type=int, default=2142)
    parser.add_argument("--outputs", type=int, default=6024)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    shapes = {"input": (args.frames, FEATURES), "ivector": IVECTOR}
    feeds = {name: RANDOM.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    repeats = range(args.repeats)
    print("| network | chunk | Kaldi, ms | loopwise, ms | speed-up | reading weights, ms | error |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        kaldi = Kaldi(args.kaldi, Path(folder), args.outputs, feeds)
        kaldi.make(only_search(args.outputs))
        search = {n: min(kaldi.looped_seconds(n) for _ in repeats) for n in args.chunks}
        for name, config in (("TDNN-F", tdnnf), ("TDNN-LSTM", tdnn_lstm)):
            path = kaldi.make(config(args.outputs))
            graph = lw.load_kaldi(path, subsampling=SUBSAMPLING)
            expected, size = kaldi.compute(args.frames), path.stat().st_size
            for chunk in args.chunks:
                stream, ours, theirs = lw.stream(graph, chunk=chunk, threads=1), [], []
                for _ in repeats:
                    seconds, actual = stream_through(stream, feeds, chunk)
                    ours.append(seconds)
                    theirs.append(kaldi.looped_seconds(chunk) - search[chunk])
                error = np.abs(actual - expected).max()
                if not error <= 1e-4:
                    raise SystemExit(f"{name} differs from Kaldi by {error}.")
                to_ms = 1000 * chunk / args.frames
                print(
                    f"| {name}, {size / 1e6:.0f} MB | {chunk} | {min(theirs) * to_ms:.2f} "
                    f"| {min(ours) * to_ms:.2f} | {min(theirs) / min(ours):.2f}x "
                    f"| {1000 * seconds_to_read(size):.2f} | {error:.1e} of {expected.std():.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
