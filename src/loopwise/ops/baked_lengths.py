"""Recognises the traced length that PyTorch's exporters leave in a Reshape."""

from loopwise.graph import Node, dims

_RECURRENCES = ("GRU", "LSTM", "RNN")


def baked_length_advice(node: Node) -> str | None:
    """What to do, if `node` is a Reshape that has failed, and seems to take only one length."""
    if node.op_type != "Reshape" or not (shape := node.input(0).shape):
        return None
    known, recurrence = node.input(1).content, _recurrence_before(node)
    wanted = known.ravel().tolist() if known is not None else [-1]
    is_fixed = all(isinstance(size, int) and size > 0 for size in wanted)
    is_open = not isinstance(dims.product(shape), int)
    if not recurrence or not (steps := recurrence.input(0).shape):
        advice = (
            f"Its new shape {wanted} is a constant, so it takes only one length.\n  If PyTorch's "
            "tracing wrote the example's length there, convert the module with `lw.from_torch`."
        )
        return advice if is_fixed and is_open else None
    if not is_open and not isinstance(steps[recurrence.get("layout", 0)], int):
        return None
    if node.input(1).array is None:
        finding = "Its new shape may be computed from only one length of"
    elif is_fixed:
        finding = f"Its new shape {wanted} is a constant, so it takes only one length of"
    else:
        return None
    return (
        f"{finding} {recurrence}.\n  PyTorch's default exporter writes the traced length there. "
        "Convert the module with `lw.from_torch`, or export it with `dynamo=False`."
    )


def _recurrence_before(node: Node) -> Node | None:
    """The nearest one whose sequence of results leads to `node`."""
    queue, seen = [node], {node}
    for each in queue:
        for value in each.inputs:
            if value and (producer := value.producer) and producer not in seen:
                if producer.op_type in _RECURRENCES and value is producer.outputs[0]:
                    return producer
                seen.add(producer)
                queue.append(producer)
    return None
