"""Turns a Python loop over time into one Scan, while `torch.export` traces it.

    for t in range(x.shape[1]):             h, ys = Scan(h, x.movedim(1, 0))
        h = cell(x[:, t], h)          ->    y = ys.movedim(0, 1)
        ys.append(h)
    y = torch.stack(ys, 1)

The loop runs for a few steps only. Later calls that take their results get the scan's instead.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._higher_order_ops.scan import scan_op
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from loopwise.frontends.torch.call import Tensors
from loopwise.frontends.torch.respelling import name_of
from loopwise.frontends.torch.sizes import varies
from loopwise.frontends.torch.tape import STEPS, Tape
from loopwise.frontends.torch.time_index import FramePick, TimeIndex, band, extreme, refuse_loop

_DESCRIPTIONS = {"shape", "size", "dim", "ndim", "dtype", "device", "is_complex"}
_JOINS = {"stack", "cat", "concat", "concatenate"}


class _Collected(NamedTuple):
    """One result of a loop."""

    recorded: list[torch.Tensor]  # What the module holds, from each step that ran.
    stacked: torch.Tensor
    last: torch.Tensor


class Rerolling(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._tape: Tape | None = None
        self._collected: dict[int, _Collected] = {}
        self.builtins = {
            "range": self._range,
            "min": partial(extreme, "min"),
            "max": partial(extreme, "max"),
        }

    def _range(self, *bounds: Any) -> Any:
        start, stop, stride = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        is_long = isinstance(stop, torch.SymInt) and varies(stop.node)
        if is_long and type(start) is type(stride) is int and stride == 1:
            return self._steps(start, stop - start)
        if is_long and isinstance(stride, torch.SymInt):  # As when a signal is one whole segment.
            return [start + at * stride for at in range((stop - start + stride - 1) // stride)]
        return range(*bounds)

    def _steps(self, first: int, count: Any) -> Iterator[TimeIndex]:
        if self._tape:
            refuse_loop("holds another, or runs beside another")
        tape = self._tape = Tape(count)
        for _ in range(STEPS):
            tape.begin_step()
            yield TimeIndex(first, count)
        self._tape = None
        for recorded, stacked, end in list(tape.scanned()):
            collected = _Collected(recorded, stacked, stacked[-1] if end is None else end)
            self._collected |= dict.fromkeys(map(id, recorded), collected)
        for target, where, value in tape.fills:
            if target.dtype == torch.bool:  # ONNX Runtime has no Where for these.
                target.copy_(where & value | target & ~where)
            else:
                target.copy_(torch.where(where, value, target))
        for target, pick, frame in tape.writes:
            if id(frame) not in self._collected:
                refuse_loop("stores the same tensor in each step")
            pick.write(target, self._collected[id(frame)].stacked)

    def finished(self, outputs: Tensors) -> Tensors:
        if self._tape:
            refuse_loop("ends early")
        return {name: self._resolved(x) for name, x in outputs.items()}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        if name in _DESCRIPTIONS:
            return function(*args, **kwargs)
        if self._collected:
            if name in _JOINS and args and any(id(x) in self._collected for x in args[0]):
                return self._joined(name == "stack", *args, **kwargs)
            args, kwargs = tree_map(self._resolved, (args, kwargs))
        if name == "unbind" and args:
            x, axis = args[0], args[1] if len(args) > 1 else kwargs.get("dim", 0)
            if isinstance(x.shape[axis], torch.SymInt):
                frames = x.movedim(axis, 0)
                return (frames[t] for t in self._steps(0, x.shape[axis]))
        if not self._tape:
            return function(*args, **kwargs)
        if name == "setitem" and (where := self._band(*args[:2])) is not None:
            return self._tape.fill(args[0], where, args[2])
        if name in ("getitem", "setitem") and (pick := FramePick.of(*args[:2])):
            access = self._tape.read if name == "getitem" else self._tape.write
            return access(args[0], pick, *args[2:])
        return self._tape.call(function, args, kwargs)

    def _band(self, tensor: torch.Tensor, index: Any) -> torch.Tensor | None:
        with self:  # A mode is off while it handles a call, but the tape must see these.
            return band(tensor, index)

    def _resolved(self, x: Any) -> Any:
        if not (found := self._collected.get(id(x))):
            return x
        if x is found.recorded[-1]:
            return found.last
        if x is not found.recorded[0]:
            refuse_loop("leaves a list that goes to neither `torch.stack` nor `torch.cat`")
        return found.stacked[0]

    def _joined(self, is_stack: bool, tensors: Any, dim: int = 0, axis: int | None = None) -> Any:
        dim = (dim if axis is None else axis) % (tensors[0].dim() + is_stack)
        parts, rest = [], list(tensors)
        while rest:
            found = self._collected.get(id(rest[0]))
            if found and list(map(id, rest[:STEPS])) == list(map(id, found.recorded)):
                whole, rest = found.stacked.movedim(0, dim), rest[STEPS:]
                parts.append(whole if is_stack else whole.flatten(dim, dim + 1))
            else:
                part = self._resolved(rest.pop(0))
                parts.append(part.unsqueeze(dim) if is_stack else part)
        return torch.cat(parts, dim)


def prune_scans(program: Any) -> None:
    """A scan stacks every value of its body, as the module may use any. Keep those that it did."""
    module = program.graph_module
    if scans := module.graph.find_nodes(op="call_function", target=scan_op):
        module.graph.eliminate_dead_code()
    for scan in (scan for scan in scans if scan.users):
        body, states = getattr(module, scan.args[0].target), len(scan.args[1])
        kept = sorted({*range(states), *(user.args[1] for user in scan.users)})
        for user in list(scan.users):
            user.update_arg(1, kept.index(user.args[1]))
        scan.meta["val"] = [scan.meta["val"][at] for at in kept]
        output = body.graph.output_node()
        output.args = ([output.args[0][at] for at in kept],)
        body.graph.eliminate_dead_code()
        body.recompile()
    module.recompile()
