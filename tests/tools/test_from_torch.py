"""An export costs a second or more, so each module here holds several spellings."""

import math
import re
from pathlib import Path

import numpy as np
import pytest

import loopwise as lw
from loopwise.frontends.onnx.writer import write_model
from tests.support import assert_close, noise, reference

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn, functional = torch.nn, torch.nn.functional
pytestmark = [
    pytest.mark.xdist_group("torch"),
    pytest.mark.filterwarnings("error::loopwise.LengthWarning"),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def module_of(function, **layers):
    module = type("Net", (nn.Module,), {"forward": function})()
    for name, layer in layers.items():
        setattr(module, name, layer)
    return module


def signal(length, channels=4):
    return torch.tensor(noise(1, length, channels))


def converted(module, example, lengths):
    """The model, held against the module in ONNX Runtime at lengths of our own."""
    model = write_model(lw.from_torch(module, {"x": signal(example)}, time={"x": 1}))
    for length in lengths:
        x = signal(length)
        x[:, length // 3 : length // 2] = 0
        expected = {name: y.detach().numpy() for name, y in module.eval()(x).items()}
        assert_close(reference(model, {"x": x.numpy()}), expected)
    return model


def operators(model):
    return [node.op_type for node in model.graph.node]


def assert_streams(model, module, x, name):
    stream = lw.stream(model, time={"x": 1}, chunk=8, outputs=[name])
    parts = [stream.push({"x": block.numpy()})[name] for block in x.split(8, 1)]
    live = np.concatenate([*parts, stream.flush()[name]], 1)
    assert_close({name: live}, {name: module(x)[name].detach().numpy()})


def test_the_readme_streams_its_module():
    text, names = (Path(__file__).parents[2] / "README.md").read_text("utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", text, re.S)[1], names)
    end = np.concatenate([names["live"], names["rest"]], 2)
    offline = names["module"](names["audio"]).detach().numpy()
    assert end.shape[2] >= 160
    assert_close({"y": end}, {"y": offline[..., -end.shape[2] :]})


def test_no_length_is_baked_behind_a_recurrence():
    def forward(self, x):
        y = self.lstm(self.gru(x)[0])[0]
        return {"y": y.unflatten(2, (2, 3)).sum(3), "both": self.both(x)[0].flatten(1)}

    module = module_of(
        forward,
        gru=nn.GRU(4, 5, batch_first=True),
        lstm=nn.LSTM(5, 6, 2, batch_first=True),
        both=nn.RNN(4, 3, bidirectional=True, batch_first=True, bias=False),
    )
    assert_streams(converted(module, 10, [1, 77]), module, signal(37), "y")


def test_running_products_extremes_and_log_sums():
    def forward(self, x):
        top, low = x.cummax(1), torch.cummin(x.mT, dim=-1).values.mT
        ramp = 30 * torch.ones_like(x).cumsum(1)  # Beside the last frame, the first would vanish.
        return {
            "top": top.values,
            "where": top.indices,
            "low": low,
            "product": (x + 4).sigmoid().cumprod(1).cumprod(2),
            "sum": (x + ramp).logcumsumexp(1),
        }

    module = module_of(forward)
    model = converted(module, 10, [1, 2, 77])
    for name in ("top", "where", "low", "product", "sum"):
        assert_streams(model, module, signal(37), name)


def test_names_that_the_exporter_also_gives_to_steps():
    def forward(self, mean):
        return {"tanh": (mean.mean(2, keepdim=True) + mean.tanh()).diff(dim=2)}

    module, x = module_of(forward), signal(9)
    graph = lw.from_torch(module, {"mean": x}, time={"mean": 1})
    assert_close(
        reference(write_model(graph), {"mean": x.numpy()}), {"tanh": module(x)["tanh"].numpy()}
    )


def test_layers_that_the_exporters_refuse():
    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        y, (h, c) = self.lstm(x)
        longer = functional.interpolate(x.mT, scale_factor=3, mode="linear")
        return {"attended": self.encoder(x, mask), "y": y, "h": h, "c": c, "longer": longer}

    module = module_of(
        forward,
        encoder=nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1),
        lstm=nn.LSTM(4, 5, proj_size=3, bidirectional=True, batch_first=True),
    )
    assert "Resize" in operators(converted(module, 6, [2, 33]))


def test_spectra_and_complex_numbers():
    def forward(self, x):
        window = torch.hann_window(16)
        z = torch.stft(x[..., 0], 16, 4, window=window, return_complex=True)
        masked = torch.polar(z.abs().tanh(), z.angle()) * (0.5 + 1j) + z.conj() / (2 + 1j)
        long = torch.fft.rfft(x, 2 * x.shape[1], 1)
        return {
            "y": torch.istft(masked, 16, 4, window=window, length=x.shape[1]),
            "convolved": torch.fft.irfft(long * long, dim=1),
        }

    converted(module_of(forward), 40, [19, 131])


def test_python_arithmetic_on_the_length():
    def forward(self, x):
        length = len(x[0])
        assert x.isfinite().all()
        if x.abs().max() > 1e6:
            raise ValueError("too loud")
        padded = functional.pad(x, (0, 0, 0, int(math.ceil(length / 4) * 4) - length))
        counts = torch.from_numpy(np.arange(1, length + 1)).float()
        return {
            "padded": padded,
            "ceiling": x[:, : -(-length // 3)],
            "mean": x.cumsum(1) / counts[:, None],
            "patches": functional.unfold(x[None], (length, 3)),
        }

    converted(module_of(forward), 10, [3, 16, 101])
    assert not {"int", "len", "range"} & globals().keys()


def test_a_branch_that_serves_for_all_lengths_is_found():
    def forward(self, x):
        if rest := x.shape[1] % 4:
            x = functional.pad(x, (0, 0, 0, (4 - rest) % 4))
        return {"y": x.reshape(1, -1, 16)}

    converted(module_of(forward), 8, [5, 12, 31])


def test_loops_over_time_become_scans():
    def forward(self, x):
        h, states, filled, z, turned = None, [], torch.zeros_like(x), 0 * x[:, 0] + 0j, []
        for t in range(x.shape[1]):
            h = self.cell(x[:, t], h)
            states.append(h)
            filled[:, t] = h * self.gain.exp()
        for frame in x.unbind(1):
            z = z * (0.6 + 0.5j) + frame
            turned.append(z)
        steps = [x[:, t : t + 1] - x[:, t - 1 : t] for t in range(1, x.shape[1])]
        return {
            "y": torch.stack(states, 1) + filled,
            "last": h,
            "turned": torch.stack(turned, 1).imag,
            "steps": torch.cat([x[:, :1], *steps], 1),
        }

    module = module_of(forward, cell=nn.GRUCell(4, 4), gain=nn.Parameter(torch.randn(4)))
    model = converted(module, 6, [2, 41])
    assert operators(model).count("Scan") == 3
    assert_streams(model, module, signal(37), "y")


def test_a_mask_that_is_filled_row_by_row():
    def forward(self, x):
        size = x.shape[1]
        mask, wrapped = torch.zeros(size, size, dtype=torch.bool), torch.zeros(size, size)
        for i in range(size):
            mask[i, max((i // 4 - 1) * 4, 0) : min((i // 4 + 1) * 4, size)] = True
            wrapped[i, i - 2 : i + 1] = 0.5
        return {"mask": mask, "y": wrapped @ x}

    assert "Scan" not in operators(converted(module_of(forward), 10, [3, 41]))


def on_data(self, x):
    return x * 2 if x.sum() > 0 else x


def at_rare_lengths(self, x):
    return x * 2 if x.shape[1] % 100 == 99 else x


def slightly_on_the_length(self, x):
    return x + 1e-7 * math.log(x.shape[1])


def two_steps_back(self, x):
    older = old = torch.zeros(1, 4)
    for t in range(x.shape[1]):
        older, old = old, x[:, t] + 1e-7 * older
    return old


def special_first_step(self, x):
    return torch.stack([x[:, t] * (2 if t == 0 else 1) for t in range(x.shape[1])])


@pytest.mark.parametrize(
    "forward",
    [on_data, at_rare_lengths, slightly_on_the_length, two_steps_back, special_first_step],
)
def test_what_no_graph_follows_is_refused_with_its_line(forward, capfd):
    with pytest.raises(lw.UnsupportedError, match=rf"{Path(__file__).name}:\d+: "):
        lw.from_torch(module_of(forward), {"x": signal(6)}, time={"x": 1})
    assert capfd.readouterr() == ("", "")


def test_a_branch_beyond_the_check_is_warned_of():
    module = module_of(lambda self, x: -x if x.shape[1] > 50_000 else x + 1)
    with pytest.warns(lw.LengthWarning, match="from 50001 frames on"):
        lw.from_torch(module, {"x": signal(6)}, time={"x": 1})


def test_the_module_is_left_as_it_was():
    def forward(self, x, state, gain=1.0):
        self.seen = x
        x += state[0]
        return self.norm(x.transpose(1, 2)) * gain, [state[1] + 1]

    module, x = module_of(forward, norm=nn.BatchNorm1d(4)), signal(6)
    weights = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    random = torch.get_rng_state()
    example = {"x": x, "state": (torch.ones(4), torch.ones(2)), "gain": 3.0}
    graph = lw.from_torch(module, example, time={"x": -2})
    assert module.training and module.norm.training and not hasattr(module, "seen")
    torch.testing.assert_close(dict(module.state_dict()), weights, rtol=0, atol=0)
    assert x.equal(signal(6)) and random.equal(torch.get_rng_state())

    feeds = {"x": noise(1, 9, 4), "state_0": noise(4), "state_1": noise(2)}
    y = (feeds["x"] + feeds["state_0"]).transpose(0, 2, 1) * 3
    assert_close(lw.compile(graph).run(feeds), {"output_0": y, "output_1_0": noise(2) + 1})


def test_a_decoder_of_transformers():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    decoder = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    )
    graph = lw.from_torch(decoder, {"input_ids": torch.randint(50, (1, 5))}, time={"input_ids": 1})
    ids = torch.randint(50, (1, 33))
    expected = {"logits": decoder(ids).logits.detach().numpy()}
    assert_close(reference(write_model(graph), {"input_ids": ids.numpy()}), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"module": len}, "Pass a torch.nn.Module"),
        ({"module": torch.jit.ScriptModule()}, "already TorchScript"),
        ({"example": [1]}, "by name"),
        ({"example": {"x": 1}}, "no tensor"),
        ({"example": {"x": np.ones((2, 3), "f"), "gian": 2}}, 'Did you mean "gain"'),
        ({"example": {"x": np.ones((2, 5), "f")}}, "fails on the example itself"),
        ({"time": {"y": 0}}, '"y"'),
        ({"time": {"x": 2}}, "axis 2"),
    ],
)
def test_bad_arguments_are_explained(change, message):
    module = module_of(lambda self, x, gain=1: self.layer(x), layer=nn.Linear(3, 3))
    arguments = {"module": module, "example": {"x": torch.ones(2, 3)}, "time": {"x": 0}}
    with pytest.raises(lw.LoopwiseError, match=message):
        lw.from_torch(**arguments | change)


def test_a_codec_pads_by_its_buffers_and_mirrors_only_what_is_long_enough():
    def forward(self, x):
        x, length = x.transpose(1, 2), x.shape[1]
        frames = torch.ceil((length - self.taps + self.before) / self.stride + 1).to(torch.int64)
        after = (frames - 1) * self.stride + self.taps - self.before - length
        if length <= max(self.before, after):
            x = functional.pad(functional.pad(x, (0, 9)), (self.before, after), "reflect")[..., :-9]
        else:
            x = functional.pad(x, (self.before, after), "reflect")
        y = functional.interpolate(self.conv(x), scale_factor=3, mode="nearest-exact")
        return {"y": y.transpose(1, 2)}

    module = module_of(forward, conv=nn.Conv1d(4, 4, 8, 2))
    for name, number in {"taps": 8, "stride": 2, "before": 6}.items():
        module.register_buffer(name, torch.tensor(number))
    with pytest.warns(lw.LengthWarning, match="needs 7 frames or more"):
        model = converted(module, 20, [7, 8, 33])
    assert_streams(model, module, signal(27), "y")
    with pytest.raises(lw.LoopwiseError, match="needs 7 frames or more"):
        lw.compile(model).run({"x": noise(1, 6, 4)})
