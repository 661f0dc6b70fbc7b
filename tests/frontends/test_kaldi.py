import os
import tracemalloc

import numpy as np
import pytest
from typer.testing import CliRunner

import loopwise as lw
from loopwise.cli.main import app
from tests.frontends.kaldi_files import Network, write
from tests.support import DATA, assert_close, needs_data, noise, reference

SEEDS = int(os.environ.get("LOOPWISE_SEEDS", "6"))
IVECTOR = ("ReplaceIndex", "ivector", "t", 0)


def at(name, offset):
    return ("Offset", name, offset)


def maybe(name, offset):
    return ("IfDefined", at(name, offset))


TDNN = {
    "a": ("Append", at("input", -1), "input", at("input", 2), IVECTOR),
    "b": ("Append", at("a", -1), "a"),
    "c": ("Append", "b", at("b", 1)),
    "d": ("Sum", ("Scale", 0.75, at("b", -3)), at("c", 3)),
}
NETWORKS = {
    "tdnn": Network(TDNN, "d"),
    "delayed output": Network(
        {"a": ("Append", at("input", -2), maybe("a", -3)), "b": ("Append", at("a", -3), "a")},
        at("b", 5),
    ),
    "two delays": Network({"a": ("Append", "input", maybe("a", -1), maybe("a", -2))}, at("a", -2)),
    "late member of a loop": Network(
        {"a": ("Append", "input", maybe("b", -1)), "b": ("Append", "a", at("input", -4))}, "b"
    ),
    "member that always exists": Network(
        {"a": ("Append", "input", maybe("b", -2)), "b": maybe("a", -1)}, "a"
    ),
    "optional sum": Network(
        {"a": ("Append", "input", ("IfDefined", ("Sum", at("input", -4), at("input", -1))))}, "a"
    ),
    "failover": Network(
        {"a": ("Append", "input", ("Failover", at("input", -2), "input"), ("Const", 0.5, 3))}, "a"
    ),
    "optional future": Network({"a": ("Append", "input", maybe("input", 2))}, at("a", -1)),
    "loop that looks past the end": Network(
        {"a": ("Append", "input", maybe("input", 1), maybe("a", -1))}, "a"
    ),
    "backward": Network(
        {"a": ("Append", at("input", 1), maybe("a", 1)), "b": ("Append", "a", maybe("b", -3))}, "b"
    ),
}


def streamed(stream, feeds, piece=5):
    starts = range(0, len(feeds["input"]), piece)
    parts = [
        stream.push({name: x[t : t + piece] if x.ndim == 2 else x for name, x in feeds.items()})
        for t in starts
    ]
    return {"output": np.concatenate([part["output"] for part in [*parts, stream.flush()]])}


def check(network, subsampling, *, native=False, streams=True):
    graph = lw.load_kaldi(network.file(), subsampling=subsampling)
    exported = lw.optimize(graph)
    runs = [lambda feeds: reference(exported, feeds)]
    if native:
        runs.append(lw.compile(graph).run)
    if native and streams:
        stream = lw.stream(graph, chunk=2 * subsampling)
        runs.append(lambda feeds: streamed(stream, feeds))
    for frames in (17, 1, 6):
        feeds = {"input": noise(frames, 3), "ivector": noise(3)}
        for run in runs:
            assert_close(run(feeds), {"output": network.run(feeds, subsampling)})


@pytest.mark.parametrize("subsampling", [1, 3])
@pytest.mark.parametrize("name", NETWORKS)
def test_networks_follow_the_rules_of_time(name, subsampling):
    check(NETWORKS[name], subsampling, native=subsampling == 3, streams=name != "backward")


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_networks(seed):
    random, sources, known = np.random.default_rng(seed), {}, ["input"]
    for name in "abc":
        parts = [at(known[-1], int(offset)) for offset in random.integers(-3, 4, 2)]
        for target in random.choice([*known, name], random.integers(3)):
            offset = -random.integers(1, 5) if target == name else random.integers(-4, 5)
            parts.append(maybe(str(target), int(offset)))
        sources[name] = ("Append", *parts)
        known.append(name)
    network = Network(sources, at("c", int(random.integers(4))), seed)
    check(network, int(random.integers(1, 5)), native=True)


@pytest.mark.parametrize("delay", [4, 40])
def test_a_loop_that_is_longer_than_the_input_takes_several_frames_a_step(delay):
    source = ("Append", "input", maybe("a", -delay))
    network = Network({"a": source, "b": ("Append", at("a", -2), at("a", 3))}, "b")
    model = lw.compile(lw.load_kaldi(network.file()))
    for frames in (90, 47, 2):
        feeds = {"input": noise(frames, 3), "ivector": noise(3)}
        assert_close(model.run(feeds), {"output": network.run(feeds, 1)})


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("transitions", [False, True])
def test_each_form_of_file_is_a_model_source(binary, transitions, tmp_path):
    path, network = tmp_path / "final.txt", NETWORKS["two delays"]
    path.write_bytes(network.file(binary=binary, transitions=transitions))
    feeds = {"input": noise(8, 3), "ivector": noise(3)}
    for source, subsampling in ((path, 1), (path.read_bytes(), 1), (f"{path}:subsampling=3", 3)):
        expected = {"output": network.run(feeds, subsampling)}
        assert_close(reference(lw.optimize(source), feeds), expected)


@pytest.mark.parametrize("command", ["optimize", "stream"])
def test_commands_take_kaldi_files(command, tmp_path):
    (tmp_path / "final.mdl").write_bytes(NETWORKS["delayed output"].file(transitions=True))
    paths = [f"{tmp_path}/final.mdl:subsampling=3", f"{tmp_path}/out.onnx"]
    result = CliRunner().invoke(app, [command, *paths])
    assert result.exit_code == 0, result.exception
    assert (tmp_path / "out.onnx").exists()


def test_frames_that_subsampling_skips_are_not_computed():
    graph = lw.load_kaldi(NETWORKS["tdnn"].file(), subsampling=3)
    graph = lw.optimize(graph, shapes={"input": [298, 3]}, skip="all")
    graph.graph.output.extend(
        type(graph.graph.output[0])(name=node.output[0])
        for node in graph.graph.node
        if node.op_type == "Tanh"
    )
    results = reference(graph, {"input": noise(298, 3), "ivector": noise(3)})
    assert sorted(map(len, results.values())) == [100, 100, 100, 100, 102, 306]


def test_online_ivectors_have_a_row_for_each_frame():
    network = NETWORKS["tdnn"]
    graph = lw.load_kaldi(network.file(), subsampling=3, online_ivectors=True)
    feeds = {"input": noise(24, 3), "ivector": noise(4, 3).repeat(6, 0)}
    assert_close(streamed(lw.stream(graph, chunk=6), feeds), {"output": network.run(feeds, 3)})


def test_an_ivector_applies_to_the_frames_that_its_push_completes():
    network, x, ivectors = NETWORKS["tdnn"], noise(24, 3), noise(4, 3)
    stream = lw.stream(lw.load_kaldi(network.file(), subsampling=3), chunk=6)
    parts = [stream.push({"input": x[6 * k :][:6], "ivector": ivectors[k]}) for k in range(4)]
    actual = np.concatenate([part["output"] for part in [*parts, stream.flush()]])
    # The layer that reads the i-vector looks two frames ahead.
    feeds = {"input": x, "ivector": ivectors.repeat(6, 0)[2:]}
    assert_close({"output": actual}, {"output": network.run(feeds, 3)})


def one_component(kind, dim, **fields):
    nodes = f"input-node name=input dim={dim}\ncomponent-node name=n component=c input=input\n"
    return nodes + "output-node name=output input=n", {"c": (kind, fields)}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm(x):
    enter, forget, new, leave, last = np.split(x[:, :10], 5, 1)
    cell = x[:, 11:12] * sigmoid(forget + P[1] * last) * last
    cell += x[:, 10:11] * sigmoid(enter + P[0] * last) * np.tanh(new)
    return np.hstack([cell, x[:, 12:] * sigmoid(leave + P[2] * cell) * np.tanh(cell)])


def normalize(x):
    blocks = x.reshape(-1, 2, 2)
    rms = np.sqrt((blocks**2).mean(2, keepdims=True))
    return np.concatenate([0.5 * blocks / rms, np.log(rms)], 2).reshape(-1, 6)


def convolve(x):
    """Time -1 is optional and so zero at the start; height -1 is padding."""
    maps = np.pad(x.reshape(-1, 4, 2), [(1, 0), (1, 0), (0, 0)])
    patches = np.concatenate([maps[:-1, 0:4:2], maps[1:, 2::2]], 2)
    return (patches @ W.T + V).reshape(-1, 4)


P, W, V = noise(3, 2), noise(2, 4), noise(2)
STATISTICS = {"Epsilon": 0.25, "TargetRms": 2.0, "Count": 9.0, "StatsMean": V, "StatsVar": V**2}
MAPS = {"NumFiltersIn": 2, "NumFiltersOut": 2, "HeightIn": 4, "HeightOut": 2}
COMPONENTS = [
    ("Linear", 4, {"Params": W}, lambda x: x @ W.T),
    (
        "Tdnn",
        2,
        {"TimeOffsets": [-1, 0], "LinearParams": W, "BiasParams": np.zeros(0)},
        lambda x: np.hstack([np.vstack([x[:1], x[:-1]]), x]) @ W.T,
    ),
    (
        "BatchNorm",
        4,
        {"Dim": 4, "BlockDim": 2, "TestMode": False, **STATISTICS},
        lambda x: 2 * (x - np.tile(V, 2)) / np.sqrt(np.tile(V**2, 2) + 0.25),
    ),
    ("LstmNonlinearity", 13, {"Params": P, "UseDropout": True}, lstm),
    (
        "Normalize",
        4,
        {"InputDim": 4, "BlockDim": 2, "TargetRms": 0.5, "AddLogStddev": True},
        normalize,
    ),
    (
        "TimeHeightConvolution",
        8,
        {
            **MAPS,
            "HeightSubsampleOut": 2,
            "Offsets": [[-1, -1], [0, 1]],
            "RequiredTimeOffsets": [0],
            "LinearParams": W,
            "BiasParams": V,
        },
        convolve,
    ),
    ("Permute", 3, {"ColumnMap": [2, 0, 1]}, lambda x: x[:, [2, 0, 1]]),
    ("BackpropTruncation", 2, {"Dim": 2, "Scale": 0.5}, lambda x: x / 2),
    ("Dropout", 2, {"Dim": 2, "DropoutProportion": 0.25}, lambda x: x * 0.75),
    ("ElementwiseProduct", 4, {"InputDim": 4, "OutputDim": 2}, lambda x: x[:, :2] * x[:, 2:]),
    ("Pnorm", 4, {"InputDim": 4, "OutputDim": 2}, lambda x: np.hypot(x[:, ::2], x[:, 1::2])),
    ("PerElementOffset", 4, {"Offsets": V, "Dim": 4}, lambda x: x + np.tile(V, 2)),
    ("ScaleAndOffset", 2, {"Dim": 2, "Scales": V, "Offsets": -V}, lambda x: x * V - V),
]


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize(("kind", "dim", "fields", "formula"), COMPONENTS)
def test_components(kind, dim, fields, formula, binary):
    graph, x = lw.load_kaldi(write(*one_component(kind, dim, **fields), binary)), noise(5, dim)
    assert_close(reference(lw.optimize(graph), {"input": x}), {"output": np.float32(formula(x))})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (write(*one_component("Novel", 2, Dim=2)), 'NovelComponent "c"'),
        (write(*one_component("Tanh", 2, Dim=3)), 'byte 39, the node "n" reads 2 values'),
        (write(*one_component("Linear", 4, Params=W))[:-50], r"at byte \d+, <Params> needs 32"),
        (write(*one_component("BatchNorm", 2, Count=0.0)), "no statistics"),
        (Network({"a": ("Sum", "input", ("IfDefined", "a"))}, "a").file(), "has no delay"),
        (Network({"a": ("Sum", "input", at("a", -1))}, "a").file(), "no IfDefined breaks"),
        (Network({"a": ("Switch", "input", "input")}, "a").file(), '"Switch"'),
        (Network({"a": ("Round", "input", 3)}, "a").file(), "only for i-vectors"),
        (b"\0B<TransitionModel> </TransitionModel> <DIMENSION> ", "GMM"),
        (b"", "at byte 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_explained(data, message):
    with pytest.raises(lw.LoopwiseError, match=message):
        lw.load_kaldi(data)


@pytest.mark.parametrize("subsampling", [0, -3, 1.5, True, "3"])
def test_bad_subsampling(subsampling):
    with pytest.raises(lw.OptionError, match="subsampling"):
        lw.load_kaldi(NETWORKS["tdnn"].file(), subsampling=subsampling)


def test_a_false_size_allocates_nothing():
    data = write(*one_component("Linear", 4, Params=W))
    lw.load_kaldi(data)
    tracemalloc.start()
    with pytest.raises(lw.ModelError, match="are left"):
        lw.load_kaldi(data.replace(b"FM \4\2\0\0\0", b"FM \4\0\0\0\1"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


@pytest.mark.parametrize("binary", [False, True])
def test_every_cut_is_reported_with_an_offset(binary):
    data = NETWORKS["two delays"].file(binary=binary, transitions=True).rstrip()
    for size in range(len(data)):
        with pytest.raises(lw.ModelError, match=r"at byte \d+"):
            lw.load_kaldi(data[:size])


@pytest.mark.parametrize("seed", range(SEEDS))
def test_damage_gives_a_graph_or_an_explanation(seed):
    random, binary, refused = np.random.default_rng(seed), seed % 2 == 0, 0
    files = [network.file(binary=binary) for network in NETWORKS.values()]
    files += [write(*one_component(k, dim, **fields), binary) for k, dim, fields, _ in COMPONENTS]
    for original in files * 10:
        data, place = bytearray(original), random.integers(len(original))
        filler = random.choice(list(b"\0\1\4\x7f\xff-0129 \n<>[](),"), random.integers(3))
        data[place : place + random.integers(3)] = bytes(filler.tolist())
        try:
            lw.load_kaldi(bytes(data), subsampling=3)
        except lw.LoopwiseError:
            refused += 1
    assert refused > len(files)


@needs_data
@pytest.mark.parametrize(
    "path", ["rnn/model.txt", "tdnnf/model.mdl", "tdnn_lstm/model.raw", "cnn_tdnnf/model.raw"]
)
def test_results_equal_those_of_kaldi(path):
    path = DATA / "kaldi" / path
    graph = lw.load_kaldi(path, subsampling=1 if path.parent.name == "rnn" else 3)
    model, stream, exported = lw.compile(graph), lw.stream(graph, chunk=21), lw.optimize(graph)
    for case in ("long", "short"):
        feeds = {v.name: np.load(path.with_name(f"{v.name}_{case}.npy")) for v in graph.inputs}
        expected = np.load(path.with_name(f"output_{case}.npy"))
        for results in (model.run(feeds), streamed(stream, feeds), reference(exported, feeds)):
            np.testing.assert_allclose(results["output"], expected, rtol=0, atol=1e-4)
