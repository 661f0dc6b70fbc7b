"""A rewrite rule of your own: it finds a sigmoid that was written out by hand.

python examples/custom_transform.py
"""

import numpy as np

import loopwise as lw
from loopwise import op

MODEL = """
<ir_version: 10, opset_import: ["": 18]>
gate (float[T, 8] x) => (float[T, 8] y) <float one = {1}> {
    negative = Neg(x)
    power = Exp(negative)
    sum = Add(one, power)
    y = Reciprocal(sum)
}
"""


# The pattern names what it captures, and the function takes those names. Add matches either way
# round. A replacement that would change the result's type or shape is refused.
@lw.rule(op.Reciprocal(op.Add(op.Exp(op.Neg("x")), 1.0)))
def spelled_out_sigmoid(x):
    """1 / (1 + exp(-x)) is Sigmoid(x)."""
    return op.Sigmoid(x)


def main():
    smaller = lw.optimize(MODEL, transforms=[spelled_out_sigmoid])
    operators = [node.op_type for node in smaller.graph.node]
    assert operators == ["Sigmoid"], operators

    x = np.linspace(-20, 20, 800, dtype=np.float32).reshape(100, 8)
    before, after = (lw.compile(model).run({"x": x})["y"] for model in (MODEL, smaller))
    np.testing.assert_allclose(after, before, rtol=0, atol=1e-4)
    print(f"Four nodes became {operators}, and match within {np.abs(after - before).max():.1e}.")


if __name__ == "__main__":
    main()
