"""A recurrent cell that ONNX has no operator for, written as its equations.

python examples/custom_cell.py

It is a light gated unit with one more path, from four steps back:

    z[t] = sigmoid(x[t] Wz + h[t - 1] Uz)
    h[t] = z[t] h[t - 1] + (1 - z[t]) tanh(x[t] Wc + h[t - 4] Uc)
"""

import numpy as np

import loopwise as lw

FEATURES, UNITS = 40, 64
random = np.random.default_rng(0)
Wz, Wc = random.normal(0, 0.1, (2, FEATURES, UNITS))
Uz, Uc = random.normal(0, 0.1, (2, UNITS, UNITS))


def cell():
    """Each term stands for all of time. loopwise finds the loop, and moves `x @ W` out of it."""
    b = lw.Builder()
    x = b.input("x", ["T", FEATURES])
    h = b.forward("h", ["T", UNITS])  # Read now, defined below.
    z = b.op("Sigmoid", x @ Wz + b.past(h) @ Uz)
    candidate = b.op("Tanh", x @ Wc + b.past(h, 4) @ Uc)
    b.define(h, z * b.past(h) + (1 - z) * candidate)
    return b.build(y=h)


def in_numpy(x):
    h = [np.zeros(UNITS)] * 4
    for frame in x:
        z = 1 / (1 + np.exp(-(frame @ Wz + h[-1] @ Uz)))
        h.append(z * h[-1] + (1 - z) * np.tanh(frame @ Wc + h[-4] @ Uc))
    return np.array(h[4:])


def main():
    graph, x = cell(), random.standard_normal((500, FEATURES), np.float32)
    expected = in_numpy(x)

    whole = lw.compile(graph).run({"x": x})["y"]  # All 500 steps in one native call.
    np.testing.assert_allclose(whole, expected, rtol=0, atol=1e-4)

    stream = lw.stream(graph, time={"x": 0}, chunk=10)  # The same graph, with its state kept.
    parts = [stream.push({"x": frames})["y"] for frames in np.split(x, 50)]
    live = np.concatenate([*parts, stream.flush()["y"]])
    np.testing.assert_allclose(live, expected, rtol=0, atol=1e-4)
    print(f"Whole and streamed, it matches NumPy within {np.abs(live - expected).max():.1e}.")


if __name__ == "__main__":
    main()
