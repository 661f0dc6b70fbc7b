"""Streaming ONNX gives the growing states of a step model a fixed size, or says what to do."""

from itertools import islice

import numpy as np
import pytest

import loopwise as lw
from tests.runtime.step_models import HEADS, WIDTH, Driven, cached_layers, grouped_attention
from tests.streaming.driver import Streamed
from tests.support import assert_close, noise, parse

ONE_TOKEN = {"x": [1, HEADS, 1, WIDTH]}


def signal(model, pairs, steps):
    """So many steps, and what ONNX Runtime gives for them one by one."""
    feeds = {"x": noise(steps, 1, HEADS, 1, WIDTH), "at": np.arange(steps)[:, None]}
    feeds["pick"] = feeds["at"] % 4
    run = Driven(lw.stream(model, state=pairs, capacity=steps), model, pairs)
    results = [run.expect({name: x[at] for name, x in feeds.items()}) for at in range(steps)]
    return feeds, {"y": np.stack([each["y"] for each in results])}


@pytest.mark.parametrize("chunk", [1, 3])
@pytest.mark.parametrize("update", ["Concat", "Concat behind a Transpose", "ScatterElements"])
def test_streaming_onnx_is_exact_up_to_its_capacity(update, chunk):
    model, pairs = cached_layers(update)
    streamed = Streamed(model, ONE_TOKEN, state=pairs, capacity=7, chunk=chunk)
    feeds, expected = signal(model, pairs, 12)
    # Past the end, the driver feeds integers that are no indexes. The calls before it tell all.
    calls = list(islice(streamed.calls(feeds), 9 // chunk))
    joined = np.concatenate([call["y"] for call in calls])
    assert_close({"y": joined[:7]}, {"y": expected["y"][:7]})
    if update != "ScatterElements":
        assert streamed.exact == [at < 7 // chunk for at in range(len(calls))]


def test_grouped_attention_streams_with_a_cache_and_a_mask_of_full_length():
    model, pairs = grouped_attention()
    state = dict.fromkeys(pairs, np.zeros((1, HEADS, 5, WIDTH), np.float32))
    shapes = {"x": [1, 1, None], "mask": [1, 5]} | {name: x.shape for name, x in state.items()}
    feeds = {"x": noise(5, 1, 1, 8 * WIDTH), "mask": np.tri(5, dtype=np.int64)[:, None]}
    run, calls = (
        Driven(None, model, pairs, state),
        Streamed(model, shapes, state=pairs).calls(feeds),
    )
    for at, results in enumerate(islice(calls, 5)):
        expected = run.expect({name: x[at] for name, x in feeds.items()})
        assert_close(results, {"y": expected["y"][None]})


@pytest.mark.parametrize("model", [cached_layers("Concat"), grouped_attention()])
def test_without_a_capacity_the_refusal_suggests_one(model, tmp_path):
    model, pairs = model
    stream = lw.stream(model, state=pairs)
    sizes = {"T": 1, "B": 1, "M": 1}
    shapes = {x.name: [sizes.get(n, n) for n in x.shape[1:]] for x in stream.inputs}
    for refused in (
        lambda: stream.push(
            {x.name: np.ones([1, *shapes[x.name]], x.dtype) for x in stream.inputs}
        ),
        lambda: lw.to_streaming(model, state=pairs, shapes=shapes),
        lambda: lw.export(model, tmp_path, state=pairs, shapes=shapes),
    ):
        with pytest.raises(lw.OptionError, match="capacity=2048"):
            refused()


MASKED = """g (float[1] x, float[M] mask, float[P] past) => (float y, float[?] present) {
    present = Concat<axis=0>(past, x)  y = MatMul(present, mask) }"""


@pytest.mark.parametrize(
    ("model", "shapes", "words"),
    [
        ((parse(MASKED), {"past": "present"}), {}, "A feed that grows"),
        ((parse(MASKED), {"past": "present"}), {"mask": [1]}, "do not fit it after 7 steps"),
        (grouped_attention(), {"x": [1, 1, None], "mask": [1, 8]}, "same number of frames"),
    ],
)
def test_a_feed_that_grows_is_refused_with_advice(model, shapes, words, tmp_path):
    for make in (lw.to_streaming, lambda model, **options: lw.export(model, tmp_path, **options)):
        with pytest.raises(lw.LoopwiseError, match=f"(?s){words}.*Use `lw.stream`"):
            make(model[0], state=model[1], shapes=shapes, capacity=8)
