"""The geometry of a window that slides along one axis, shared by convolution and pooling."""

from collections.abc import Sequence
from typing import NamedTuple

from loopwise import limits
from loopwise.graph import Dim, Node, Shape, dims
from loopwise.kernel import views
from loopwise.kernel.builder import Builder
from loopwise.kernel.scalar import Scalar
from loopwise.kernel.tensors import Position, Tensor
from loopwise.ops.operands import require


class SlidingWindow(NamedTuple):
    """Output `o` reads the inputs `o * stride + tap * dilation - before`."""

    size: Dim  # Of the input.
    outputs: Dim
    taps: int
    stride: int
    dilation: int
    before: Dim
    after: Dim

    @property
    def live_taps(self) -> range:
        """Leaves out the taps at either end that only ever meet padding."""
        size, outputs, before = dims.static((self.size, self.outputs, self.before)) or (0, 0, 0)
        if not outputs:
            return range(self.taps)
        first = max(-((self.stride * (outputs - 1) - before) // self.dilation), 0)
        live = range(first, min((size - 1 + before) // self.dilation + 1, self.taps))
        return live or range(self.taps)


def per_axis(node: Node, name: str, count: int, default: int) -> tuple[int, ...]:
    """A list attribute, none of whose entries may be below `default`."""
    numbers: tuple[int, ...] = node.get(name) or (default,) * count
    require(len(numbers) == count, f'its "{name}" must have {count} entries')
    require(all(n >= default for n in numbers), f'its "{name}" must be at least {default}')
    limits.WINDOW.check(node, max(numbers, default=0))
    return numbers


def padding_mode(node: Node) -> str:
    mode: str = node.get("auto_pad") or "NOTSET"
    require(mode in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f'"{mode}" is no auto_pad')
    return mode


def share_padding(mode: str, amount: Dim) -> tuple[Dim, Dim]:
    """An odd element goes at the end only for SAME_UPPER."""
    half = amount // 2
    return (half, amount - half) if mode == "SAME_UPPER" else (amount - half, half)


def sliding_windows(node: Node, sizes: Shape, kernel: Sequence[int]) -> list[SlidingWindow]:
    rank, mode = len(sizes), padding_mode(node)
    require(len(kernel) == rank and all(k > 0 for k in kernel), "its kernel does not fit its input")
    pads = per_axis(node, "pads", 2 * rank, 0) if mode == "NOTSET" else (0,) * (2 * rank)
    strides, dilations = per_axis(node, "strides", rank, 1), per_axis(node, "dilations", rank, 1)
    windows = []
    for axis, (size, taps, stride) in enumerate(zip(sizes, kernel, strides, strict=True)):
        reach = (taps - 1) * dilations[axis] + 1
        limits.WINDOW.check(node, reach)
        before: Dim = pads[axis]
        after: Dim = pads[axis + rank]
        if mode.startswith("SAME"):
            outputs = dims.ceil_div(size, stride)
            amount = dims.maximum((outputs - 1) * stride + reach - size, 0)
            before, after = share_padding(mode, amount)
        elif node.get("ceil_mode") and mode == "NOTSET":
            # A window may hang over the end, but not start in the padding there.
            outputs = dims.ceil_div(size + before + after - reach, stride) + 1
            outputs = dims.minimum(outputs, dims.ceil_div(size + before, stride))
        else:
            outputs = (size + before + after - reach) // stride + 1
        windows.append(SlidingWindow(size, outputs, taps, stride, dilations[axis], before, after))
    return windows


class WindowReader:
    """Reads a tensor [batch, channel, ...] under windows, with as much padding as they touch."""

    def __init__(
        self, build: Builder, x: Tensor, windows: Sequence[SlidingWindow], fill: Scalar
    ) -> None:
        self.windows = windows
        self.extents: Shape = tuple(len(window.live_taps) for window in windows)
        margins: list[tuple[Dim, Dim]] = []
        for window in windows:
            live = window.live_taps
            last = (window.outputs - 1) * window.stride + live[-1] * window.dilation - window.before
            overhang = last + 1 - window.size
            after = window.after if dims.at_most(overhang, window.after) else overhang
            before = window.before - live[0] * window.dilation if live[0] else window.before
            if isinstance(overhang, int):
                after = overhang
            margins.append((dims.maximum(before, 0), dims.maximum(after, 0)))
        self.shifts = [before for before, _ in margins]
        self.padded = views.pad(build, x, [(0, 0), (0, 0), *margins], fill)

    def taps(self, steps: Position) -> Position:
        """The kernel's own indexes for a position within `extents`."""
        return tuple(step + w.live_taps[0] for step, w in zip(steps, self.windows, strict=True))

    def sources(self, outputs: Position, steps: Position) -> Position:
        """Where in the unpadded input a tap lies."""
        return tuple(
            at * window.stride + tap * window.dilation - window.before
            for at, tap, window in zip(outputs, self.taps(steps), self.windows, strict=True)
        )

    def read(self, batch: Dim, channel: Dim, outputs: Position, steps: Position) -> Scalar:
        moved = (a + b for a, b in zip(self.sources(outputs, steps), self.shifts, strict=True))
        return self.padded[batch, channel, *moved]
