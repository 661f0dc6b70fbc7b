"""Each operator gives the same result whether its operands are fed, folded or tabulated."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import loopwise as lw
from loopwise.graph.types import CODE_OF_DTYPE
from loopwise.ops import OPERATORS, Op
from tests.ops.comparisons import one_node, run
from tests.ops.hard_values import TYPES, cases, hard, newest_opset
from tests.support import parse

# MelWeightMatrix has no code of its own, and moving data computes nothing.
FOLDED = sorted(
    name
    for name, op in OPERATORS.items()
    if type(op).evaluate is not Op.evaluate and not op.moves_data and name != "MelWeightMatrix"
)
TOLERANCES = {2: 2e-3, 4: 1e-5, 8: 1e-11}


def assert_same(actual, expected, message):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), message
    if expected.dtype.kind == "f":
        tolerance = TOLERANCES[expected.itemsize]
        wide = (each.astype(np.float64) for each in (actual, expected))
        np.testing.assert_allclose(*wide, tolerance, tolerance / 10, err_msg=message)
    else:
        np.testing.assert_array_equal(actual, expected, message)


def results(all_cases, is_constant, **options):
    """Of one model with a node for each case. `is_constant` chooses among the slots."""
    nodes, inputs, weights, feeds = [], [], [], {}
    for number, case in enumerate(all_cases):
        names = [f"x{number}_{slot}" for slot in range(len(case.operands))]
        nodes.append(helper.make_node(case.op, names, [f"y{number}"], **case.attributes))
        for slot, (name, x) in enumerate(zip(names, map(np.asarray, case.operands), strict=True)):
            if slot in case.fixed or is_constant(slot):
                weights.append(numpy_helper.from_array(x, name))
            else:
                inputs.append(helper.make_tensor_value_info(name, CODE_OF_DTYPE[x.dtype], x.shape))
                feeds[name] = x
    outputs = [helper.make_empty_tensor_value_info(node.output[0]) for node in nodes]
    opsets = [helper.make_opsetid("", newest_opset(all_cases[0].op))]
    graph = helper.make_graph(nodes, "g", inputs, outputs, weights)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return lw.compile(model, **options).run(feeds).values()


@pytest.mark.parametrize("op", FOLDED)
def test_constant_operands_give_what_fed_ones_do(op):
    all_cases = list(cases(op))
    if not all_cases:
        pytest.skip("the installed onnx lacks this operator")
    fed = results(all_cases, lambda _: False)
    ways = {
        "folded": results(all_cases, lambda _: True),
        "lowered": results(all_cases, lambda _: True, skip={"fold"}),
    }
    if len(all_cases[0].operands) > 1:
        ways["with constant settings"] = results(all_cases, lambda slot: slot > 0)
    for way, found in ways.items():
        for case, actual, expected in zip(all_cases, found, fed, strict=True):
            types = [np.asarray(x).dtype.name for x in case.operands]
            assert_same(actual, expected, f"{way}: {types} {case.attributes}")


@pytest.mark.parametrize("dtype", [each for each in TYPES if each != np.float64], ids=str)
def test_a_literal_is_cast_as_data_is(dtype):
    """Each Expand is too large to be folded early, and is lowered as one literal."""
    numbers, to = hard(np.dtype(np.float64)), CODE_OF_DTYPE[dtype]
    slots = range(len(numbers))
    body = " ".join(f"e{i} = Expand(x{i}, n) y{i} = Cast<to={to}>(e{i})" for i in slots)
    text = f"g () => ({', '.join(f'y{i}' for i in slots)}) {{ {body} }}"
    model = parse(text, n=[200], **{f"x{i}": numbers[i] for i in slots})
    found = [y[0] for y in lw.compile(model, skip={"fold"}).run({}).values()]
    np.testing.assert_array_equal(found, run("Cast", [numbers], to=to)[0])


LEAST = np.iinfo(np.int32).min


@pytest.mark.parametrize(
    ("op", "open_operands", "plain_operands", "attributes"),
    [
        ("Cast", [np.float32([np.nan])], [np.float32([-(2**31)])], {"to": 6}),
        ("Cast", [np.float32([2**31])], [np.float32([2**31 - 128])], {"to": 6}),
        ("Cast", [np.float32([-1])], [np.float32([-0.9, 255.9])], {"to": 2}),
        ("Pow", np.int32([[2], [31]]), np.int32([[2], [30]]), {}),
        ("Pow", np.int32([[0], [-1]]), np.int32([[2], [-1]]), {}),
        ("Div", np.int32([[LEAST], [-1]]), np.int32([[LEAST], [-2]]), {}),
        ("ReduceSum", [np.int32([LEAST, -1])], [np.int32([LEAST, 1])], {}),
        ("ReduceLogSum", [np.int32([0])], [np.int32([9])], {}),
        ("ReduceMax", [np.float32([1, np.nan])], [np.float32([1, np.inf])], {}),
        ("ArgMax", [np.float32([1, np.nan])], [np.float32([1, np.inf])], {}),
        ("ReduceL2", [np.float32([1e30])], [np.float32([1e10])], {}),
        ("ReduceSum", [np.float32([1e9, 1, -1e9])], [np.float32([1e9, 1, 1e9])], {}),
    ],
)
def test_a_file_keeps_the_nodes_on_which_runtimes_differ(
    op, open_operands, plain_operands, attributes
):
    def is_kept(operands):
        model, _ = one_node(op, list(operands), fixed=range(len(operands)), **attributes)
        return any(node.op_type == op for node in lw.optimize(model).graph.node)

    assert is_kept(open_operands)
    assert not is_kept(plain_operands)


def test_a_long_running_sum_is_folded_without_drift():
    x = np.full(500_000, 0.1, np.float32)
    (y,) = run("CumSum", [x, np.int64(0)], fixed=(0, 1))
    np.testing.assert_array_equal(y, np.float32(np.cumsum(x, dtype=np.float64)))


@pytest.mark.parametrize(
    ("op", "x", "expected"),
    [
        ("ReduceL2", [30_000, 40_000], 50_000),
        ("ReduceMean", [2**31 - 1, 2**31 - 3], 2**31 - 2),
        ("ReduceLogSum", [2**31 - 1, 2**31 - 1], 22),
        # The logarithm is -0.59. ONNX Runtime truncates it before it adds the peak, and gives -1.
        ("ReduceLogSumExp", [-1, -2, -3], 0),
    ],
)
def test_only_the_result_of_a_real_reduction_is_an_integer(op, x, expected):
    assert run(op, [np.int32(x)], opset=18)[0].tolist() == [expected]


def test_a_large_odd_exponent_keeps_the_sign():
    assert run("Pow", [np.float32([-1, -1]), np.int64([2**24 + 1, 2**24])])[0].tolist() == [-1, 1]
