"""Runs one node in loopwise and in a reference, on operands that are fed or constant."""

import numpy as np
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import loopwise as lw
from tests.support import assert_close, reference


def one_node(op, operands, opset=21, outputs=1, fixed=(), **attributes):
    """The model and its feeds. Every size is left open; the slots in `fixed` are initializers."""
    names = ["" if x is None else f"x{slot}" for slot, x in enumerate(operands)]
    arrays = {name: np.asarray(x) for name, x in zip(names, operands, strict=True) if name}
    weights = [numpy_helper.from_array(arrays.pop(f"x{slot}"), f"x{slot}") for slot in fixed]
    inputs = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
        for n, x in arrays.items()
    ]
    results = [f"y{slot}" for slot in range(outputs)]
    node = helper.make_node(op, names, results, **attributes)
    infos = list(map(helper.make_empty_tensor_value_info, results))
    graph = helper.make_graph([node], "g", inputs, infos, weights)
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), arrays


def standard(model, feeds):
    """ONNX's own evaluator, for what ONNX Runtime lacks."""
    evaluator = ReferenceEvaluator(model)
    return dict(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))


def check(op, *operand_sets, against=reference, **options):
    """One compiled model takes every set, so that the later ones meet run-time sizes."""
    compiled = lw.compile(one_node(op, operand_sets[0], **options)[0])
    for operands in operand_sets:
        model, feeds = one_node(op, operands, **options)
        assert_close(compiled.run(feeds), against(model, feeds))


def run(op, operands, **options):
    model, feeds = one_node(op, operands, **options)
    return list(lw.compile(model).run(feeds).values())


def integers(low, high, *shape, dtype=np.int64, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)
