"""Applies the options to a graph: cuts it, fixes or names dimensions, makes inputs constants."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from loopwise.errors import OptionError, quoted, suggestion
from loopwise.graph import Array, Dim, Editor, Graph, Symbol, Value, dims
from loopwise.options import Options, Shapes
from loopwise.rewrite.cutting import cut


def apply_options(graph: Graph, options: Options) -> None:
    graph.context.preserve, graph.context.as_of = options.preserve, options.as_of
    shapes, constants = dict(options.shapes), dict(options.constants)
    if (options.inputs or options.outputs) and not graph.context.is_cut:
        # What is said of the model's own inputs comes first, since it may fix sizes at the cut.
        own = [value.name for value in graph.inputs]
        fix_shapes(graph, {name: shapes.pop(name) for name in own if name in shapes})
        fixed = {name: constants.pop(name) for name in own if name in constants}
        fix_constants(graph, fixed)
        cut(graph, [name for name in options.inputs if name not in fixed], options.outputs)
        graph.context.is_cut = True
    fix_shapes(graph, shapes)
    fix_constants(graph, constants)


def require_preserved_names(graph: Graph) -> None:
    if not graph.context.preserve:
        return
    known: set[str] = set()
    for each in graph.walk():
        results = [value for node in each.members for value in node.outputs]
        known.update(item.name for item in (*each.inputs, *each.spare, *results))
        known.update(node.name for node in each.members)
    for name in sorted(graph.context.preserve - known):
        raise OptionError(
            f'`preserve` names "{name}", which is no node or value.{suggestion(name, known)}'
        )


def _find_input(graph: Graph, name: str, option: str) -> Value:
    inputs = {value.name: value for value in graph.inputs}
    if name not in inputs:
        raise OptionError(
            f'`{option}` names "{name}", which is not an input.{suggestion(name, inputs)}\n'
            f"  The inputs are {quoted(inputs)}."
        )
    return inputs[name]


def fix_shapes(graph: Graph, shapes: Shapes) -> None:
    named = {
        dim.name: dim
        for value in graph.inputs
        for dim in value.shape or ()
        if isinstance(dim, Symbol)
    }
    for name, wanted in shapes.items():
        value = _find_input(graph, name, "shapes")
        declared = tuple(Symbol() for _ in wanted) if value.shape is None else value.shape
        problem = f"Cannot give {value} the shape {list(wanted)}"
        if len(declared) != len(wanted):
            raise OptionError(f"{problem}: it has {len(declared)} dimensions.")
        shape: list[Dim] = []
        for axis, (old, new) in enumerate(zip(declared, wanted, strict=True)):
            if new is None or (isinstance(new, str) and isinstance(old, int)):
                shape.append(old)
            elif isinstance(new, str):
                shape.append(Symbol() if new == "?" else named.setdefault(new, Symbol(new)))
            elif not isinstance(new, int | np.integer) or new < 0:
                raise OptionError(f"{problem}: use sizes of 0 or more, names, or None.")
            elif isinstance(old, int) and old != new:
                raise OptionError(f"{problem}: the model fixes axis {axis} at {old}.")
            else:
                shape.append(int(new))
        value.shape = tuple(shape)


def fix_constants(graph: Graph, constants: Mapping[str, Any]) -> None:
    for name, given in constants.items():
        value = _find_input(graph, name, "constants")
        Editor(graph).replace(value, Value.constant(_as_input(value, np.asarray(given)), name))
        graph.inputs.remove(value)
        graph.defaults.pop(value, None)


def _as_input(value: Value, given: Array) -> Array:
    problem = f"Cannot fix {value} at a value of {given.dtype}{list(given.shape)}"
    array = given
    if value.dtype is not None and given.dtype != value.dtype:
        if given.dtype.kind not in "biuf":
            raise OptionError(f"{problem}: it is not a number.")
        with np.errstate(all="ignore"):
            array = given.astype(value.dtype)
        if value.dtype.kind != "f" and not np.array_equal(array, given):
            raise OptionError(f"{problem}: it does not fit that type.")
    if value.shape is None:
        return array
    if array.size == 1 and dims.product(value.shape) == 1:
        return array.reshape([1] * len(value.shape))
    pairs = zip(value.shape, array.shape, strict=False)
    if array.ndim != len(value.shape) or any(isinstance(a, int) and a != b for a, b in pairs):
        raise OptionError(f"{problem}: the shapes differ.")
    return array
