"""Random graphs of elementwise operators and views, in which values are shared."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

UNARY, BINARY = ("Tanh", "Sigmoid", "Softsign"), ("Add", "Sub", "Mul")


def random_steps(count, seed, reach=12):
    """For each node, its operator and operands. Value 0 is the input; node i gives value i + 1."""
    random = np.random.default_rng(seed)
    steps, unread = [], [0]
    for made in range(1, count + 1):
        is_view = random.random() < 0.15
        op = str(random.choice(("Transpose", "Reverse") if is_view else UNARY + BINARY))
        operands = random.integers(max(made - reach, 0), made, 1 + (op in BINARY)).tolist()
        if unread[0] < made - reach // 2:
            operands[0] = unread[0]
        unread = [value for value in unread if value not in operands] + [made]
        steps.append((op, operands))
    return steps, unread


def random_model(count, seed=0, side=16, reach=12):
    steps, unread = random_steps(count, seed, reach)
    ends = {"last": -1, "beyond": -side - 1, "axis": 0}
    nodes = []
    for made, (op, operands) in enumerate(steps, 1):
        names = [f"v{operand}" for operand in operands]
        if op == "Reverse":
            op, names = "Slice", [*names, "last", "beyond", "axis", "last"]
        nodes.append(helper.make_node(op, names, [f"v{made}"]))
    x, *outputs = (
        helper.make_tensor_value_info(f"v{value}", TensorProto.FLOAT, (side, side))
        for value in (0, *unread)
    )
    weights = [numpy_helper.from_array(np.array([end]), name) for name, end in ends.items()]
    graph = helper.make_graph(nodes, "random", [x], outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
