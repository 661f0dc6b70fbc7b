"""Operators that slide a window along time: convolution, pooling and the STFT."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from loopwise.graph import Dim, Node, Value, dims
from loopwise.ops import definition
from loopwise.ops.convolution import Conv, ConvTranspose
from loopwise.ops.emitter import Operand
from loopwise.ops.framing import ShortTimeFourier
from loopwise.ops.images import BlockShuffle, Col2Im
from loopwise.ops.operands import shape_of
from loopwise.ops.pooling import Pool
from loopwise.ops.quantization import IntegerConv
from loopwise.ops.windows import SlidingWindow, padding_mode
from loopwise.streaming.emitter import sizes
from loopwise.streaming.errors import Refusal
from loopwise.streaming.flow import Flow, streams
from loopwise.streaming.framewise import framewise
from loopwise.streaming.timeline import Span, Window
from loopwise.streaming.tracks import Track, padded, windowed


def _slides(flow: Flow, node: Node, first_axis: int = 2) -> bool:
    track = flow.tracks.get(node.input(0))
    return track is not None and max(track.lines) >= first_axis


def _own_pads(windows: Sequence[SlidingWindow], index: int) -> dict[str, Any]:
    """Attributes that pad every axis as before, but not time."""
    margins = [(0, 0) if at == index else (w.before, w.after) for at, w in enumerate(windows)]
    return {"pads": tuple(pair[end] for end in (0, 1) for pair in margins), "auto_pad": None}


def _on_frames(
    flow: Flow, node: Node, rest: Sequence[Operand], **changes: Any
) -> Callable[[Value], Value]:
    """`node` as a function of its first operand."""
    return lambda frames: flow.emit.like(node, [frames, *rest], **changes)[0]


def _slide(
    flow: Flow, node: Node, windows: Sequence[SlidingWindow], fill: Value | float, **changes: Any
) -> tuple[Track, Window]:
    source, rest = flow.plain(node), flow.rest(node)
    own = windows[source.axis - 2]
    reach = (own.taps - 1) * own.dilation + 1
    window = Window(reach, own.stride, flow.time.fix(own.before))
    overhang = flow.time.largest((own.outputs - 1) * own.stride - window.before + reach - own.size)
    source = padded(flow.draft, source, fill, window.before > 0, overhang > 0)
    changes |= _own_pads(windows, source.axis - 2)
    compute = _on_frames(flow, node, rest, **changes)
    return windowed(flow.draft, source, window, node.outputs[0].type, own.outputs, compute), window


@streams(Conv)
def convolution(flow: Flow, node: Node) -> Sequence[Track]:
    if not _slides(flow, node):
        return framewise(flow, node)
    return [_slide(flow, node, Conv.windows(node), 0)[0]]


@streams(IntegerConv)
def integer_convolution(flow: Flow, node: Node) -> Sequence[Track]:
    op = definition(node)
    assert isinstance(op, IntegerConv)
    if not _slides(flow, node):
        return framewise(flow, node)
    zero = node.optional(2)
    fill = flow.emit.reshape(flow.fixed(zero), ()) if zero else 0
    return [_slide(flow, node, op.windows(node), fill)[0]]


@streams(Pool)
def pooling(flow: Flow, node: Node) -> Sequence[Track]:
    if not _slides(flow, node):
        return framewise(flow, node)
    windows, dtype, fill = Pool.windows(node), node.input(0).dtype, 0.0
    if node.op_type == "MaxPool" and dtype is not None:
        fill = -math.inf if dtype.kind == "f" else np.iinfo(dtype).min
    changes = {} if padding_mode(node) == "NOTSET" else {"ceil_mode": None}
    pooled, window = _slide(flow, node, windows, fill, **changes)
    own = windows[pooled.axis - 2]
    if node.op_type == "AveragePool":
        return [_without_padding(flow, node, pooled, window, own)]
    return [pooled]


def _without_padding(
    flow: Flow, node: Node, pooled: Track, window: Window, own: SlidingWindow
) -> Track:
    """Corrects an average for the taps at either end that it should not have counted."""
    draft, emit, line = flow.draft, flow.emit, flow.plain(node).line
    counts_padding = bool(node.get("count_include_pad"))
    limit = own.size + (own.after if counts_padding else 0)
    overhang = (own.outputs - 1) * own.stride - window.before + window.reach - limit
    opens, closes = window.before > 0 and not counts_padding, flow.time.largest(overhang) > 0
    if not opens and not closes:
        return pooled

    def read(span: Span) -> Value:
        inputs, _ = window.sources(span)
        start = draft.start_in(line, inputs) if opens else None
        stop = draft.stop_in(replace(line, length=limit), inputs) if closes else None
        ones = emit.full((inputs.size,), 1, pooled.type.dtype)
        inside = emit("Edge", ones, start, stop, emit.constant(0, ones.dtype), axis=0)
        starts = emit.along(emit.numbers(0, span.size, own.stride), 0, 2)
        taps = emit("Add", starts, emit.numbers(0, own.taps, own.dilation))
        weights = emit.constant(np.full(own.taps, 1 / own.taps), ones.dtype)
        share = emit("MatMul", emit("Gather", inside, taps, axis=0), weights)
        plain = pooled.read(span)
        exact = emit("Div", plain, emit.along(share, pooled.axis, len(sizes(plain))))
        return draft.steady(exact, plain)

    return Track(pooled.type, pooled.lines, read, [pooled])


@streams(ConvTranspose)
def transposed_convolution(flow: Flow, node: Node) -> Sequence[Track]:
    """Each input frame completes `stride` outputs, together with a few of the frames before it."""
    if not _slides(flow, node):
        return framewise(flow, node)
    source, rest, spreads = flow.plain(node), flow.rest(node), ConvTranspose.spreads(node)
    own = spreads[source.axis - 2]
    if flow.time.rate(own.outputs) != flow.time.rate(source.line.length) * own.stride:
        raise Refusal("has an `output_shape` made for one length", "Export it with `pads`")
    earlier = (own.taps - 1) * own.dilation // own.stride
    window = Window(earlier + 1, 1, earlier, own.stride, flow.time.fix(own.before))
    crops, extras = [], []
    for size, spread in zip(shape_of(node.input(0))[2:], spreads, strict=True):
        before, outputs = spread.before, spread.outputs
        if spread is own:
            size, before, outputs = earlier + 1, earlier * own.stride, own.stride
        whole = (size - 1) * spread.stride + (spread.taps - 1) * spread.dilation + 1
        crops.append((before, dims.maximum(whole - before - outputs, 0)))
        extras.append(dims.maximum(before + outputs - whole, 0))
    changes = {
        "pads": tuple(pair[end] for end in (0, 1) for pair in crops),
        "output_padding": tuple(extras),
        "output_shape": None,
        "auto_pad": None,
    }
    overhang = (own.outputs - 1 + window.crop) // own.stride + 1 - source.line.length
    source = padded(flow.draft, source, 0, earlier > 0, flow.time.largest(overhang) > 0)
    compute = _on_frames(flow, node, rest, **changes)
    return [windowed(flow.draft, source, window, node.outputs[0].type, own.outputs, compute)]


@streams(Col2Im)
def overlap_add(flow: Flow, node: Node) -> Sequence[Track]:
    """Col2Im streams as a transposed convolution does. It often ends an inverse STFT."""
    if not _slides(flow, node):
        return framewise(flow, node)
    source, windows = flow.plain(node), Col2Im.windows(node)
    timed = [at for at, window in enumerate(windows) if window.outputs != 1]
    if len(timed) != 1:
        raise Refusal("adds blocks along time and another axis", "Fold along time alone")
    index, own = timed[0], windows[timed[0]]
    reach = (own.taps - 1) * own.dilation + 1
    earlier = (reach - 1) // own.stride

    def compute(frames: Value) -> Value:
        count = sizes(frames)[2]
        image: list[Dim] = [flow.time.fix(w.size) if w is not own else 0 for w in windows]
        image[index] = (count - 1) * own.stride + max(reach, own.stride)
        operands: list[Operand] = [frames, flow.emit.sizes(image), *flow.rest(node, 2)]
        (sums,) = flow.emit.like(node, operands, **_own_pads(windows, index))
        return flow.emit.take(sums, 2 + index, earlier * own.stride, (count - earlier) * own.stride)

    window = Window(earlier + 1, 1, earlier, own.stride, flow.time.fix(own.before))
    source, like = padded(flow.draft, source, 0, earlier > 0, True), node.outputs[0].type
    return [windowed(flow.draft, source, window, like, own.size, compute, 2 + index)]


@streams(BlockShuffle)
def shuffle_blocks(flow: Flow, node: Node) -> Sequence[Track]:
    if not _slides(flow, node):
        return framewise(flow, node)
    source, block, result = flow.plain(node), node.get("blocksize"), node.outputs[0]
    window = Window(burst=block) if node.op_type == "DepthToSpace" else Window(block, block)
    compute = _on_frames(flow, node, [])
    length = shape_of(result)[source.axis]
    return [windowed(flow.draft, source, window, result.type, length, compute)]


@streams(ShortTimeFourier)
def short_time_fourier(flow: Flow, node: Node) -> Sequence[Track]:
    if not _slides(flow, node, 1):
        return framewise(flow, node)
    source, rest, result = flow.plain(node), flow.rest(node), node.outputs[0]
    reach, step = ShortTimeFourier.framing(node)
    compute = _on_frames(flow, node, rest)
    length = shape_of(result)[1]
    return [windowed(flow.draft, source, Window(reach, step), result.type, length, compute)]
