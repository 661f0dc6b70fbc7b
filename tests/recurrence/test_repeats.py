import numpy as np
import pytest

import loopwise as lw
from tests.support import assert_close, noise, parse, reference

REPEATS = """g (float[2, T, 3] x, int64[T] counts) => (float[2, U, 3] y)
    <int64[1] two = {2}, int64[2] lead = {1, 1}, int64[1] tail = {1}, int64[3] flat = {2, -1, 3},
     int64 second = {1}, bool yes = {1}> {
    size = Shape(x)  length = Gather(size, second)  each = Shape(counts)
    ones = ConstantOfShape <value = int64[1] {1}> (each)
    times = SplitToSequence(counts, ones)  frames = SplitToSequence <axis = 1> (x, ones)
    none = SequenceEmpty()
    all = Loop <body = step (int64 i, bool go, seq(float) before) => (bool on, seq(float) after) {
        on = Identity(go)  count = SequenceAt(times, i)  frame = SequenceAt(frames, i)
        spread = Unsqueeze(frame, two)  shape = Concat <axis = 0> (lead, count, tail)
        many = Expand(spread, shape)  piece = Reshape(many, flat)
        after = SequenceInsert(before, piece)
    }> (length, yes, none)
    y = ConcatFromSequence <axis = 1> (all) }"""


def runs():
    random = np.random.default_rng(0)
    return [{"x": noise(2, n, 3), "counts": random.integers(0, 4, n)} for n in (5, 9, 30, 4, 17)]


@pytest.mark.filterwarnings("error")
def test_repeats_are_gathered_natively(compiles):
    model = parse(REPEATS)
    compiled = lw.compile(model)
    compiled.warm(runs()[0])
    compiles()
    for feeds in runs():
        assert_close(compiled.run(feeds), {"y": feeds["x"].repeat(feeds["counts"], 1)})
    assert compiles() == 0
    assert compiled.run({"x": noise(2, 2, 3), "counts": [0, 0]})["y"].shape == (2, 0, 3)
    with pytest.raises(lw.FeedError, match="out of range"):
        compiled.run({"x": noise(2, 2, 3), "counts": [3, -2]})


@pytest.mark.filterwarnings("ignore::loopwise.ReferenceWarning")
@pytest.mark.parametrize(
    "change",
    [
        ("piece = Reshape(many, flat)", "turned = Neg(many)  piece = Reshape(turned, flat)"),
        ("(lead, count, tail)", "(count, lead, tail)"),  # It interleaves the two rows.
        ("SequenceAt(frames, i)", "SequenceAt(frames, second)"),
        ("(length, yes, none)", "(second, yes, none)"),
        ("on = Identity(go)", "on = Less(i, second)"),
    ],
)
def test_loops_that_only_look_alike_keep_their_meaning(change):
    text = REPEATS.replace(*change)
    if "count, lead" in text:
        text = text.replace("int64[1] two = {2}", "int64[1] two = {0}")
    feeds = {"x": noise(2, 4, 3), "counts": np.array([2, 3, 1, 2])}
    assert_close(lw.compile(parse(text)).run(feeds), reference(parse(text), feeds))
