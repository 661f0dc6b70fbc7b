"""Layers that `torch.export` would take apart or tie to one length, in a form that streams.

The parameters have PyTorch's names, since calls are passed on as they come.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from loopwise.frontends.torch.nodes import OPSET, integer

# Each layer's operator, where ONNX's gates lie in PyTorch's order, and further attributes.
RECURRENCES: dict[str, tuple[str, Sequence[int], dict[str, Any]]] = {
    "lstm": ("LSTM", (0, 3, 1, 2), {}),
    "gru": ("GRU", (1, 0, 2), {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", (0,), {}),
    "rnn_relu": ("RNN", (0,), {"activations": ["Relu"]}),
}


def recurrence(
    kind: str,
    input: torch.Tensor,
    hx: Any,
    params: Any,
    has_biases: Any,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    """The exporter's own rule unrolls the steps, which fixes the length for all that follows."""
    op_type, order, attributes = RECURRENCES[kind]
    directions, count = 1 + bidirectional, 4 if has_biases else 2
    if not isinstance(has_biases, bool):
        return NotImplemented  # A packed sequence.
    if len(params) > num_layers * directions * count:
        y, h, c = _projected(input.transpose(0, int(batch_first)), hx, params, directions)
        return y.transpose(0, int(batch_first)), h, c
    starts, hidden = hx if kind == "lstm" else [hx], params[1].shape[1]
    attributes = {k: v * directions if isinstance(v, list) else v for k, v in attributes.items()}
    attributes |= {"hidden_size": hidden, "direction": ("forward", "bidirectional")[bidirectional]}
    ordered = [torch.cat([p[at * hidden : (at + 1) * hidden] for at in order]) for p in params]
    x, ends = input.transpose(0, 1) if batch_first else input, []
    for first in range(0, num_layers * directions, directions):
        own = ordered[first * count : (first + directions) * count]
        w, r, *biases = (torch.stack(own[at::count]) for at in range(count))
        states = [each[first : first + directions] for each in starts]
        y, *last = torch.onnx.ops.symbolic_multi_out(
            op_type,
            [x, w, r, torch.cat(biases, 1) if biases else None, None, *states],
            attributes,
            dtypes=[x.dtype] * (1 + len(states)),
            shapes=[(x.shape[0], directions, x.shape[1], hidden), *(s.shape for s in states)],
            version=OPSET,
        )
        x = torch.cat(y.unbind(1), 2) if bidirectional else y.squeeze(1)
        ends.append(last)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*ends, strict=True))


def _projected(x: torch.Tensor, hx: Any, params: Any, directions: int) -> Any:
    """ONNX's LSTM has no projection, so this is a loop over time, which becomes a Scan."""
    count, hs, cs = len(params) // len(hx[0]), [], []
    for first in range(0, len(hx[0]), directions):
        ways = []
        for at in range(first, first + directions):
            w, r, *biases, projection = params[at * count : (at + 1) * count]
            h, c, steps = hx[0][at], hx[1][at], []
            for given in (x.flip(0) if at > first else x).unbind(0):
                i, f, g, o = (given @ w.T + sum(biases) + h @ r.T).chunk(4, 1)
                c = f.sigmoid() * c + i.sigmoid() * g.tanh()
                steps.append(h := (o.sigmoid() * c.tanh()) @ projection.T)
            ways.append(torch.stack(steps).flip(0) if at > first else torch.stack(steps))
            hs.append(h)
            cs.append(c)
        x = torch.cat(ways, 2)
    return x, torch.stack(hs), torch.stack(cs)


def interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """The exporter's own rule computes positions in floats, and gathers."""
    if mode not in ("nearest", "nearest-exact", "linear", "bilinear", "trilinear") or antialias:
        return NotImplemented
    # Only its shape is used, so it leaves the graph.
    shape = torch.nn.functional.interpolate(
        input, size, scale_factor, mode, align_corners, recompute_scale_factor
    ).shape
    coordinates = "align_corners" if align_corners else "half_pixel"
    attributes = {"mode": "linear", "coordinate_transformation_mode": coordinates}
    if mode == "nearest":
        attributes = {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
    elif mode == "nearest-exact":
        attributes |= {"mode": "nearest", "nearest_mode": "round_prefer_ceil"}
    scales = scale_factor
    if not isinstance(scales, Sequence):
        scales = [scales] * (input.dim() - 2)
    if recompute_scale_factor or align_corners or not all(type(x) in (int, float) for x in scales):
        operands = [None, torch.stack([integer(each) for each in shape])]
    else:
        operands = [torch.tensor([1, 1, *scales], dtype=torch.float32)]
    return torch.onnx.ops.symbolic(
        "Resize",
        [input, None, *operands],
        attributes,
        dtype=input.dtype,
        shape=shape,
        version=OPSET,
    )


def patches(
    input: torch.Tensor,
    kernel_size: Any = None,
    dilation: Any = 1,
    padding: Any = 0,
    stride: Any = 1,
    **others: Any,
) -> Any:
    """`functional.unfold` with a kernel as long as time. The exporter's rule fixes that length."""
    if others or not isinstance(kernel_size, Sequence) or input.dim() != 4:
        return NotImplemented  # Or it is the method of that name.
    is_whole = [isinstance(size, torch.SymInt) for size in kernel_size]
    if not any(is_whole) or dilation not in (1, (1, 1)) or padding not in (0, (0, 0)):
        return NotImplemented
    x, strides = input, stride if isinstance(stride, Sequence) else (stride, stride)
    for axis, size, step in zip((2, 3), kernel_size, strides, strict=True):
        if statically_known_true(x.shape[axis] == size):
            x = x.unsqueeze(-1).transpose(axis, -1)
        else:
            x = x.unfold(axis, size, step)
    return x.permute(0, 1, 4, 5, 2, 3).flatten(4).flatten(1, 3)
