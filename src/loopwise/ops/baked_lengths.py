"""Recognises the traced length that PyTorch's default exporter leaves behind a GRU or an LSTM."""

from loopwise.graph import Node, dims

_RECURRENCES = ("GRU", "LSTM", "RNN")


def baked_length_advice(node: Node) -> str | None:
    """What to do, if `node` is a Reshape that takes only one length of a recurrence before it."""
    if node.op_type != "Reshape" or (constant := node.input(1).array) is None:
        return None
    shape, wanted = node.input(0).shape, constant.ravel().tolist()
    recurrence = _recurrence_before(node)
    if not shape or not recurrence or not (steps := recurrence.input(0).shape):
        return None
    length, count = steps[recurrence.get("layout", 0)], dims.product(shape)
    if min(wanted, default=0) < 1 or (not isinstance(length, int) and isinstance(count, int)):
        return None
    return (
        f"Its new shape {wanted} is a constant, so it takes only one length of {recurrence}.\n  "
        "PyTorch's default exporter writes the traced length there. Convert the module with "
        "`lw.from_torch`, or export it with `dynamo=False`."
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
