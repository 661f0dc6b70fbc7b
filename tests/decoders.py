"""One layer of attention over a cache, in the forms that decoders are exported in."""

import numpy as np

from tests.support import noise, parse

GROUPS, HEADS, WIDTH = 3, 9, 64
_SIZES = {
    "two": [2],
    "nought": [0],
    "copies": [1, 1, 3, 1, 1],
    "joined": [1, HEADS, -1, WIDTH],
}
_ATTEND = """
    ku = Unsqueeze({k}, two)  ke = Expand(ku, copies)  kr = Reshape(ke, joined)
    vu = Unsqueeze({v}, two)  ve = Expand(vu, copies)  vr = Reshape(ve, joined)
    kt = Transpose<perm=[0,1,3,2]>(kr)  qs = Mul(q, scale)  ks = Mul(kt, scale)
    scores = MatMul(qs, ks)  p = Softmax(scores)  bad = IsNaN(p)  safe = Where(bad, zero, p)
    {y} = MatMul(safe, vr)
"""
UPDATES = {
    "Concat": "{out} = Concat<axis=2>({past}, {new})",
    "TensorScatter": "{out} = TensorScatter({past}, {new}, at)",
    # As PyTorch exports `index_copy`.
    "ScatterND": """{out}a = Transpose<perm=[2,0,1,3]>({past})
        {out}b = Transpose<perm=[2,0,1,3]>({new})
        {out}i = Unsqueeze(at, nought)  {out}c = ScatterND({out}a, {out}i, {out}b)
        {out} = Transpose<perm=[1,2,0,3]>({out}c)""",
    "ScatterElements": """{out}s = Shape({new})  {out}i = Expand(at, {out}s)
        {out} = ScatterElements<axis=2>({past}, {out}i, {new})""",
}


def _layer(update, suffix=""):
    k, v, y = (name + suffix for name in ("present_k", "present_v", "y"))
    lines = [
        UPDATES[update].format(out=out, past=f"past_{x}", new=x) for out, x in ((k, "k"), (v, "v"))
    ]
    return "\n".join([*lines, _ATTEND.format(k=k, v=v, y=y)])


def _model(body, outputs, more_inputs="", past="P"):
    new, held = (f"float[1,{GROUPS},{size},{WIDTH}]" for size in ("T", past))
    inputs = f"float[1,{HEADS},T,{WIDTH}] q, {new} k, {new} v, {held} past_k, {held} past_v"
    weights = {name: np.array(sizes) for name, sizes in _SIZES.items()}
    weights |= {"scale": np.float32(WIDTH**-0.25), "zero": np.float32(0)}
    text = f"g ({inputs}, int64[1] at{more_inputs}) => ({outputs}) {{ {body} }}"
    return parse(text, 24, **weights)


def _outputs(suffix=""):
    return ", ".join(f"float[1,?,?,{WIDTH}] {x}{suffix}" for x in ("y", "present_k", "present_v"))


def decoder(update="Concat"):
    return _model(_layer(update), _outputs())


def standard_decoder():
    body = 'y, present_k, present_v = Attention<is_causal=1>(q, k, v, "", past_k, past_v)'
    return _model(body, _outputs())


def cross_decoder():
    """The caches are only read, and passed on."""
    body = "present_k = Identity(past_k)  present_v = Identity(past_v)"
    return _model(body + _ATTEND.format(k="past_k", v="past_v", y="y"), _outputs())


def stacked_decoder(update="Concat"):
    """Keys and values leave as one tensor."""
    stack = """a = Unsqueeze(present_k, nought)  b = Unsqueeze(present_v, nought)
        present = Concat<axis=0>(a, b)"""
    return _model(_layer(update) + stack, "float[1,?,?,?] y, float[2,1,?,?,?] present")


def _choice(condition, first, second):
    return f"""y, present_k, present_v = If({condition}) <
        then_branch = a () => ({_outputs("1")}) {{ {first} }},
        else_branch = b () => ({_outputs("0")}) {{ {second} }}>"""


def merged_decoder():
    """As optimum joins the first step, which has no past, and the later ones."""
    first = "present_k0 = Identity(k)  present_v0 = Identity(v)"
    first += _ATTEND.format(k="k", v="v", y="y0")
    body = _choice("use_cache", _layer("Concat", "1"), first)
    return _model(body, _outputs(), ", bool[1] use_cache")


def branching_decoder():
    """Data decides whether the step is taken, or the caches are passed on."""
    idle = "y0 = Neg(q)  present_k0 = Identity(past_k)  present_v0 = Identity(past_v)"
    test = "total = ReduceSum<keepdims=0>(q)  is_active = Greater(total, zero)"
    return _model(test + _choice("is_active", _layer("TensorScatter", "1"), idle), _outputs())


def step_feeds(tokens, held, at=0):
    new = {name: noise(1, GROUPS, tokens, WIDTH, seed=held + i) for i, name in enumerate("kv")}
    past = {f"past_{x}": noise(1, GROUPS, held, WIDTH, seed=i) for i, x in enumerate("kv")}
    return {"q": noise(1, HEADS, tokens, WIDTH, seed=held), **new, **past, "at": np.array([at])}
