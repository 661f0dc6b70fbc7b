import random

import numpy as np
import pytest

import loopwise as lw
from loopwise.frontends.onnx.interpreted.containers import TensorList
from tests.frontends.onnx.interpreted.nodes import agrees, assert_same, compiled
from tests.support import noise, parse, reference

X = noise(2, 5)


def test_an_edit_leaves_every_earlier_sequence_as_it_was():
    rng, versions = random.Random(0), [(TensorList(), [])]
    for number in range(500):
        sequence, expected = rng.choice(versions[-3:] if number % 9 else versions)
        assert sequence.items == expected
        at = rng.randint(0, len(expected))
        stop, new = (at + 1, []) if at < len(expected) and number % 3 == 0 else (at, [number])
        versions.append((sequence.replaced(at, stop, new), expected[:at] + new + expected[stop:]))
    assert all(sequence.items == expected for sequence, expected in versions)


def test_appending_copies_only_now_and_then():
    sequence, copies = TensorList(), 0
    for size in range(10_000):
        before, sequence = sequence.items, sequence.replaced(size, size, [size])
        copies += sequence.items is not before
    assert copies < 20


@pytest.mark.parametrize("split", [None, 1, 2, [1, 1, 1, 1, 1], [0, 5]])
def test_split_to_sequence(split):
    operands = [X] if split is None else [X, np.array(split)]
    for keepdims in (1, 0)[: 1 + (split != 2)]:
        agrees("SplitToSequence", *operands, ml=None, axis=-1, keepdims=keepdims)


@pytest.mark.parametrize(
    "call", ["SequenceInsert(s, x, i)", "SequenceErase(s, i)", "SequenceAt(s, i)"]
)
@pytest.mark.parametrize("length", [0, 2])
def test_positions(call, length):
    model = parse(f"g (seq(float[5]) s, float[5] x, int64 i) => (y) {{ y = {call} }}")
    ours, last = compiled(model), length - ("Insert" not in call)
    for i in range(-3, 4):
        feeds = {"s": list(X[:length]), "x": X[0] * 2, "i": np.array(i)}
        if -length <= i <= last:
            assert_same(ours.run(feeds), reference(model, feeds))
        else:
            with pytest.raises(lw.FeedError, match=f"{call[:10]}.*{i} is no position"):
                ours.run(feeds)


def test_an_empty_optional_has_no_element():
    model = compiled(
        parse("g (optional(float[5]) o) => (float[5] y) { y = OptionalGetElement(o) }")
    )
    result = model.run({"o": X[0]})["y"]
    assert np.array_equal(result, X[0]) and not np.shares_memory(result, X)
    with pytest.raises(lw.FeedError, match="empty"):
        model.run({"o": None})
