"""Models as PyTorch exports them, and published ones."""

import json
import os

import numpy as np
import onnx.utils
import pytest

import loopwise as lw
from tests.streaming.driver import Streamed, run
from tests.support import DATA, assert_close, needs_data, noise

STREAMABLE = "tdnnf tcn matchbox crn lstm seanet hifigan tasnet fsmn stft_front unet1d local_attn"


def described(folder, name):
    facts = json.loads((DATA / folder / f"{folder}.json").read_text())[name]
    return DATA / folder / f"{name}.onnx", facts


@needs_data
@pytest.mark.parametrize("name", STREAMABLE.split())
def test_an_exported_model_streams_exactly(name):
    path, facts = described("streams", name)
    least, multiple = facts["minimum"], facts["multiple"]
    for chunk in (facts["chunk"], 3 * facts["chunk"]):
        model = Streamed(path, facts["inputs"], chunk=chunk)
        assert {y: output.axis for y, output in model.chunks.outputs.items()} == facts["outputs"]
        long = min(model.chunks.warmup + 2, 40) * chunk + least
        for length in (least, least + multiple, -(-long // multiple) * multiple + 3 * multiple):
            assert model.chunks.lengths.accepts(length)
            model.check(model.feeds(length))


@needs_data
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("bilstm", "LSTM .* runs backwards"),
        ("global_norm", "InstanceNormalization .* normalizes"),
        ("squeeze_excite", "ReduceMean .* averages"),
        ("full_attn", "Softmax .* attend to the last"),
    ],
)
def test_a_model_that_needs_the_end_is_refused(name, words):
    path, facts = described("streams", name)
    with pytest.raises(lw.StreamError, match=words):
        lw.to_streaming(path, shapes=facts["inputs"], chunk=facts["chunk"])


@needs_data
@pytest.mark.parametrize("name", ["concat_lstm", "min_gru", "biquad_bank", "gather_loop"])
def test_a_scan_or_loop_streams_exactly(name):
    path, facts = described("loops", name)
    Streamed(path, facts["inputs"], chunk=5).check_lengths([1, 5, 23])


@pytest.mark.skipif("LOOPWISE_PIPER" not in os.environ, reason="set LOOPWISE_PIPER to a voice")
def test_the_vocoder_of_piper_streams_exactly():
    whole = onnx.load(os.environ["LOOPWISE_PIPER"])
    ends = {"/Mul_7_output_0": [1, 192, "T"], "/dec/Tanh_output_0": [1, 1, "samples"]}
    for name, shape in ends.items():
        whole.graph.value_info.append(onnx.helper.make_tensor_value_info(name, 1, shape))
    vocoder = onnx.utils.Extractor(whole).extract_model(*([name] for name in ends))
    for chunk in (1, 8):
        Streamed(vocoder, chunk=chunk).check_lengths([1, 5, 43])


@needs_data
def test_overlapping_windows_of_the_wake_word_embedding_share_their_work():
    path, facts = described("models", "oww_embedding")
    model = Streamed(path, facts["shapes"], time={"input_1": 1}, hop=8)
    x = noise(1, 76 + 8 * 12 + 5, 32, 1)
    windows = [run(model.offline, {"input_1": x[:, at : at + 76]}) for at in range(0, 97, 8)]
    expected = {name: np.concatenate([window[name] for window in windows]) for name in windows[0]}
    assert_close(model.run({"input_1": x}, use_steady=True), expected)
    apart = Streamed(path, facts["shapes"], time={"input_1": 1}, hop=77)
    assert 7 * model.chunks.multiply_adds < apart.chunks.multiply_adds


@needs_data
@pytest.mark.parametrize("name", ["silero_vad", "dtln_1", "gtcrn"])
def test_a_one_step_model_keeps_its_state_inside(name):
    path, facts = described("models", name)
    model = Streamed(path, facts["shapes"], facts["constants"], state=facts["state"], chunk=3)
    feeds = {name: 0.1 * abs(x) for name, x in model.feeds(7).items()}
    given = {name: np.array(value) for name, value in facts["constants"].items()}
    given |= {name: np.zeros(facts["shapes"][name], np.float32) for name in facts["state"]}
    steps = []
    for step in range(7):
        steps.append(run(model.offline, given | {name: x[step] for name, x in feeds.items()}))
        given |= {name: steps[-1][feeder] for name, feeder in facts["state"].items()}
    expected = {name: np.stack([step[name] for step in steps]) for name in model.chunks.outputs}
    assert_close(model.run(feeds), expected)
