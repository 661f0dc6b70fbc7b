"""Step models with a cache, in many spellings, and ONNX Runtime driven through them."""

import numpy as np
from onnx import helper

from tests.support import assert_close, noise, parse, reference_session

HEADS, WIDTH, ROOM = 2, 16, 12
END = 2**63 - 1
_ROWS = "{y}r = Range(start, stop, unit)"
# Each makes `y` of the cache `x` and the new rows. Those after the first three keep its length.
UPDATES = {
    "Concat": "{y} = Concat<axis=2>({x}, {new})",
    "Concat behind a Transpose": """{y}a = Transpose<perm=[0,1,3,2]>({x})
        {y}b = Transpose<perm=[0,1,3,2]>({new})  {y}c = Concat<axis=-1>({y}a, {y}b)
        {y} = Transpose<perm=[0,1,3,2]>({y}c)""",
    "Pad and TensorScatter": """{y}p = Concat<axis=0>(nought, count)
        {y}a = Pad({x}, {y}p, "", two)  {y} = TensorScatter({y}a, {new}, at)""",
    "TensorScatter": "{y} = TensorScatter({x}, {new}, at)",
    "a ring": '{y} = TensorScatter<mode="circular">({x}, {new}, at)',
    "ScatterND": _ROWS
    + """ {y}a = Transpose<perm=[2,0,1,3]>({x})  {y}b = Transpose<perm=[2,0,1,3]>({new})
        {y}i = Unsqueeze({y}r, one)  {y}c = ScatterND({y}a, {y}i, {y}b)
        {y} = Transpose<perm=[1,2,0,3]>({y}c)""",
    "ScatterElements": _ROWS
    + """ {y}s = Shape({new})  {y}u = Unsqueeze({y}r, one)  {y}i = Expand({y}u, {y}s)
        {y} = ScatterElements<axis=2, reduction="add">({x}, {y}i, {new})""",
    "Slice and Concat": """{y}a = Slice({x}, nought, at, two)  {y}b = Slice({x}, after, end, two)
        {y} = Concat<axis=2>({y}a, {new}, {y}b)""",
}
GROWING = list(UPDATES)[:3]
_WEIGHTS = {"nought": [0], "one": [1], "two": [2], "end": [END], "unit": 1, "zero": 0}
_ATTEND = """{y}t = Transpose<perm=[0,1,3,2]>({cache})  {y}s = MatMul({q}, {y}t)
    {y}p = Softmax({y}s)  {y}m = MatMul({y}p, {cache})  {y}n = Add({y}m, {q})  {y} = Tanh({y}n)"""


def cached_layers(update, *, is_stacked=False, reads_old=False, carries_offset=False):
    """Two layers of attention, and its pairs. A `pick` beyond 3 fails after both have written."""
    rows = "P" if update in GROWING else ROOM
    cache = f"{HEADS},{rows},{WIDTH}"
    lines = [
        "count = Shape<start=2, end=3>(x)  after = Add(at, count)",
        "start = Squeeze(at)  stop = Squeeze(after)",
    ]
    if is_stacked:
        pairs, states = {"past": "present"}, [f"float[2,1,{cache}] past"]
        lines.append("past0 = Gather(past, zero)  past1 = Gather(past, unit)")
    else:
        pairs = {"past0": "present0", "past1": "present1"}
        states = [f"float[1,{cache}] {name}" for name in pairs]
    for at, (x, y) in enumerate([("x", "hidden"), ("hidden", "last")]):
        lines.append(UPDATES[update].format(x=f"past{at}", new=x, y=f"present{at}"))
        lines.append(_ATTEND.format(cache=f"present{at}", q=x, y=y))
    lines.append("""peak = ReduceMax<keepdims=0>(last)  no = IsInf(peak)  none = Cast<to=7>(no)
        index = Add(pick, none)  gain = Gather(gains, index)  y = Mul(last, gain)""")
    outputs = ["float[1,?,?,?] y"]
    if reads_old:
        lines.append("old = Abs(past0)  sum = ReduceSum<keepdims=0>(old)  z = Add(sum, last)")
        outputs.append("float[1,?,?,?] z")
    if is_stacked:
        lines.append("""a = Unsqueeze(present0, nought)  b = Unsqueeze(present1, nought)
            present = Concat<axis=0>(a, b)""")
    outputs += [f"float[{'?,' * is_stacked}?,?,?,?] {name}" for name in pairs.values()]
    if carries_offset:
        pairs["at"] = "after"
        outputs.append("int64[1] after")
    inputs = [f"float[1,{HEADS},T,{WIDTH}] x", "int64[1] at", "int64[1] pick", *states]
    text = f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {' '.join(lines)} }}"
    return parse(text, 24, gains=noise(4), **_WEIGHTS), pairs


def tokens(count, at, pick=1):
    x = noise(1, HEADS, count, WIDTH, seed=at)
    return {"x": x, "at": np.array([at]), "pick": np.array([pick])}


def grouped_attention(rows="P"):
    """As onnxruntime-genai writes it. The mask gives the length of each row."""
    cache = f"float[B,{HEADS},{rows},D]"
    model = parse(
        f"""g (float[B,T,{8 * WIDTH}] x, int64[B,M] mask, {cache} k, {cache} v)
            => (float[B,T,?] y, float[B,?,?,?] k2, float[B,?,?,?] v2) {{
            sums = ReduceSum<keepdims=0>(mask, one)  less = Sub(sums, one)  last = Cast<to=6>(less)
            size = Shape(mask)  count = Gather(size, unit)  total = Cast<to=6>(count)
            y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads={HEADS}>
                (x, "", "", k, v, last, total)
        }}""",
        one=[1],
        unit=1,
    )
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, {"k": "k2", "v": "v2"}


class Driven:
    """A stream, and ONNX Runtime with the state passed round by hand."""

    def __init__(self, stream, model, pairs, state=None):
        self.stream, self.session, self.pairs = stream, reference_session(model), pairs
        self.state = state or stream.state()

    def expect(self, feeds):
        names = [y.name for y in self.session.get_outputs()]
        results = dict(zip(names, self.session.run(None, feeds | self.state), strict=True))
        nexts = {name: results.pop(feeder) for name, feeder in self.pairs.items()}
        self.state = {name: y if len(y) else self.state[name] for name, y in nexts.items()}
        return results

    def check(self, *steps, **unstacked):
        """Pushes the steps at once."""
        steps = [{name: x for name, x in step.items() if name not in self.pairs} for step in steps]
        results = [self.expect(step | unstacked) for step in steps]
        feeds = {name: [step[name] for step in steps] for name in steps[0]}
        feeds = {name: x[0][None] if len(x) == 1 else x for name, x in feeds.items()}
        expected = {name: np.stack([each[name] for each in results]) for name in results[0]}
        assert_close(self.stream.push(feeds | unstacked), expected)
        assert_close(self.stream.state(), self.state)


def in_place(stream):
    return {cache.name for cache in stream._moment.program.caches}
