"""Guesses which inputs of a one-step model are state. It gives advice, and decides nothing."""

import json
import re
from difflib import SequenceMatcher

from loopwise.frontends.onnx.tensors import dtype_of
from loopwise.graph import Graph, Port, Value

_STATE_NAME = re.compile(r"state|cache|past|hidden|^[hc]\d*$", re.IGNORECASE)
_MOST_SHOWN = 4


def state_advice(graph: Graph) -> str | None:
    if not (pairs := list(_likely_pairs(graph).items())):
        return None
    shown = ", ".join(f"{_quoted(x)}: {_quoted(y)}" for x, y in pairs[:_MOST_SHOWN])
    more = f", and {len(pairs) - _MOST_SHOWN} more" * (len(pairs) > _MOST_SHOWN)
    return (
        "It looks like one step of a model with state.\n  "
        f"Say which output feeds each state input, as in state={{{shown}}}{more}."
    )


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


def _likely_pairs(graph: Graph) -> dict[str, str]:
    """The first input and output are usually signals, and so is an input of the same shape."""
    pairs, free = {}, graph.ports[1:]
    for value in graph.inputs:
        if not _STATE_NAME.search(value.name) and value.shape == graph.inputs[0].shape:
            continue
        scores = {
            port.name: SequenceMatcher(None, value.name, port.name).ratio()
            for port in free
            if _may_feed(port, value)
        }
        if scores:
            pairs[value.name] = best = max(scores, key=scores.__getitem__)
            free = [port for port in free if port.name != best]
    return pairs


def _may_feed(port: Port, value: Value) -> bool:
    if port.origin is None or not value.shape:
        return False
    tensor = port.origin.type.tensor_type
    sizes = [dim.dim_value for dim in tensor.shape.dim]  # Zero where it is open.
    return (
        dtype_of(tensor.elem_type) == value.dtype
        and len(sizes) == len(value.shape)
        and all(a in (0, b) for a, b in zip(sizes, value.shape, strict=True) if isinstance(b, int))
    )
