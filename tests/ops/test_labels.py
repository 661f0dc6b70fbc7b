"""What operators say of their axes is true, and streaming and hoisting follow from it."""

import numpy as np
import pytest
from onnx import helper

import loopwise as lw
from loopwise.ops import OPERATORS, Op
from loopwise.ops.labels import axis_labels
from tests.ops.label_cases import CASES, X, case, unsigned
from tests.recurrence.cells import bodies, hoisted
from tests.support import assert_close, noise, reference

FED = [each for each in CASES if each.fed]
SIZED = ("Reshape", "Expand", "Tile")


def unmixed(each):
    """For each label of the result: its size, and its axis in each operand that has that size."""
    node = each.node()
    labels = axis_labels(node)
    for label, size in zip(labels.results[0], node.outputs[0].shape, strict=True):
        places = (
            (slot, axis)
            for slot in range(len(each.operands))
            for axis in labels.axes_with(slot, label)
        )
        axes = {
            slot: axis
            for slot, axis in places
            if each.operands[slot] is not None and each.operands[slot].shape[axis] == size
        }
        if label is not None and axes:
            yield labels, label, size, axes


def test_every_definition_of_the_labels_has_a_case():
    covered = {type(OPERATORS[each.op]).axis_labels for each in CASES}
    assert {type(op).axis_labels for op in OPERATORS.values()} - covered == {Op.axis_labels}


@pytest.mark.parametrize("each", FED, ids=str)
def test_places_picked_from_an_unmixed_axis_give_the_same_places_of_the_results(each):
    whole, random = reference(*each.model()), np.random.default_rng(0)
    found = list(unmixed(each))
    assert found
    for labels, label, size, axes in found:
        picks = random.integers(0, size, size + 2 * (labels.sized_by is None))
        picks[0] = size - 1
        operands = [
            x.take(picks, axes[at]) if at in axes else x for at, x in enumerate(each.operands)
        ]
        expected = {
            name: y.take(picks, list(labels.of_result(at)).index(label))
            for at, (name, y) in enumerate(whole.items())
        }
        assert_close(reference(*each.model(operands)), expected)


def test_axes_that_only_seem_free_are_mixed():
    assert axis_labels(case("MaxPool", X, kernel_shape=[2], outputs=2).node()) is None
    rows = case("MatMulInteger", unsigned(3, 4), unsigned(4, 2), unsigned(3))
    assert [label for _, label, *_ in unmixed(rows)] == ["column"]
    blocks = case("DequantizeLinear", unsigned(3, 4), noise(3, 2), block_size=2)
    assert not list(unmixed(blocks))


@pytest.mark.parametrize("each", FED, ids=str)
def test_it_streams_along_an_unmixed_axis(each):
    for labels, label, size, axes in unmixed(each):
        if labels.sized_by is None and axes.keys() <= set(each.fed):
            model, feeds = each.model()
            for value in model.graph.input:
                if (slot := int(value.name[1:])) in axes:
                    value.type.tensor_type.shape.dim[axes[slot]].dim_param = "T"
            stream = lw.stream(model, chunk=size - 1 or 1, cache=False)
            parts, expected = [stream.push(feeds), stream.flush()], reference(model, feeds)
            for at, (name, y) in enumerate(expected.items()):
                axis = list(labels.of_result(at)).index(label)
                assert_close(
                    {name: np.concatenate([part[name] for part in parts], axis)}, {name: y}
                )
            return
    # A constant operand of the rest is made for one length.
    assert each.op in SIZED or each.op in ("GatherElements", "ScatterElements", "Einsum", "RNN")


def scanned(each, steps):
    """A Scan whose body is the node alone, and feeds whose frames differ."""
    model, frames = each.model()
    random, results = np.random.default_rng(steps), reference(model, frames)

    def stacks(arrays, suffix, *leading):
        return [
            helper.make_tensor_value_info(
                name + suffix, helper.np_dtype_to_tensor_dtype(x.dtype), [*leading, *x.shape]
            )
            for name, x in arrays.items()
        ]

    body = helper.make_graph(model.graph.node, "step", stacks(frames, ""), stacks(results, ""))
    names = [[f"{name}s" for name in arrays] for arrays in (frames, results)]
    scan = helper.make_node("Scan", *names, body=body, num_scan_inputs=len(frames))
    ends = stacks(frames, "s", "T"), stacks(results, "s", "T")
    model.graph.CopyFrom(helper.make_graph([scan], "g", *ends, model.graph.initializer))
    feeds = {
        f"{name}s": np.stack([random.permutation(x.ravel()).reshape(x.shape) for _ in range(steps)])
        for name, x in frames.items()
    }
    return model, feeds


@pytest.mark.parametrize(
    "each", [each for each in FED if each.op not in ("Dropout", "Identity")], ids=str
)
def test_it_leaves_a_loop_and_keeps_its_results(each):
    model, feeds = scanned(each, 7)
    result, expected = hoisted(model), reference(model, feeds)
    assert bodies(result) == []
    assert_close(reference(result, feeds), expected)
    compiled = lw.compile(model, cache=False)
    for steps in (7, 0):
        first = {name: x[:steps] for name, x in feeds.items()}
        assert_close(compiled.run(first), {name: y[:steps] for name, y in expected.items()})
