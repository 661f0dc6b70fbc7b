"""Puts an ONNX node of our choice into the trace of either exporter."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

OPSET = 20
_SUFFIXES = {int: "i", float: "f", str: "s"}


def onnx_node(
    op_type: str,
    inputs: Sequence[torch.Tensor | None],
    shape: Sequence[Any],
    compute: Callable[[], torch.Tensor],
    **attributes: Any,
) -> torch.Tensor:
    """A result of the first input's type. TorchScript's tracer needs its value, from `compute`."""
    assert inputs[0] is not None
    if not torch.jit.is_tracing():
        return torch.onnx.ops.symbolic(
            op_type, inputs, attributes, dtype=inputs[0].dtype, shape=shape, version=OPSET
        )

    tracer = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # The steps to the value are no part of the graph.
    try:
        result = compute()
    finally:
        torch._C._set_tracing_state(tracer)

    class TracedNode(torch.autograd.Function):
        @staticmethod
        def forward(*_: Any) -> torch.Tensor:
            return result.clone()

        @staticmethod
        def symbolic(graph: Any, *operands: Any) -> Any:
            typed = {
                f"{name}_{_SUFFIXES[type(item[0] if isinstance(item, list) else item)]}": item
                for name, item in attributes.items()
            }
            sizes = [size if isinstance(size, int) else None for size in shape]
            return graph.op(op_type, *operands, **typed).setType(
                operands[0].type().with_sizes(sizes)
            )

    return TracedNode.apply(*inputs)


def integer(size: Any) -> torch.Tensor:
    """A size as a scalar. It is an int, a symbol of `torch.export`, or a traced tensor."""
    return size if isinstance(size, torch.Tensor) else torch.scalar_tensor(size, dtype=torch.int64)
