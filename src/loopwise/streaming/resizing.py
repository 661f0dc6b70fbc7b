"""Resize streams if its pattern of samples and weights repeats for ever."""

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from itertools import accumulate

from loopwise.graph import Node, Value
from loopwise.ops.emitter import Operand
from loopwise.ops.resize import Resize, Stretch, has_sizes, is_simple
from loopwise.ops.scales import keeps_ties, stored
from loopwise.streaming.emitter import sizes
from loopwise.streaming.errors import Refusal
from loopwise.streaming.flow import Flow, streams
from loopwise.streaming.timeline import Window, constant_count
from loopwise.streaming.tracks import Track, guarded, mirrored, windowed

_HALF = Fraction(1, 2)
# For each way of placing outputs: output `o` lies at `(o + first) / scale - second`.
_CENTRES = {
    "asymmetric": (Fraction(0), Fraction(0)),
    "tf_half_pixel_for_nn": (_HALF, Fraction(0)),
    **dict.fromkeys(("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"), (_HALF, _HALF)),
}
_NEAREST: Mapping[str, Callable[[Fraction], int]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda place: math.ceil(place - _HALF),
    "round_prefer_ceil": lambda place: math.floor(place + _HALF),
}


@streams(Resize)
def resize(flow: Flow, node: Node) -> Sequence[Track]:
    """The node itself runs on the frames and their neighbours, and its margins are dropped."""
    stretches = Resize.stretches(node)
    for stretch in stretches:
        if flow.time.rate(stretch.size):
            _require_periodic(flow, node, stretch)
            if all(other is stretch or other.outputs == other.size for other in stretches):
                _exclude_copies(flow, stretch)
    if node.input(0) not in flow.tracks:
        raise Refusal(f"stretches {node.input(0)} to the final length", "Repeat it with Expand")
    source = flow.plain(node)
    axis, length = source.axis, source.line.length
    unchanged = Stretch(axis, length, length, 1, (0, 1))
    own = next((stretch for stretch in stretches if stretch.axis == axis), unchanged)
    scale = _scale(flow, node, own)
    window, lead = _resize_window(node, scale)
    behind, ahead = window.before + (window.crop < 0), window.reach - window.before - window.stride
    if flow.draft.catches_up and scale != 1:
        # Frames come in order, so each also waits for what those before it need.
        outputs = range(-window.burst - window.crop, window.burst - window.crop)
        lasts = [*accumulate((_last_read(node, scale, at) for at in outputs), max)]
        needs = [max(last + window.before + 1, 1) for last in lasts[window.burst :]]
        window = window._replace(needs=needs)
    is_nearest = node.get("mode") == "nearest"
    reweighs = node.get("antialias") or node.get("mode") == "cubic"
    if (behind or ahead) and reweighs and node.get("exclude_outside"):
        raise Refusal("weighs the frames at both ends anew", "Set `exclude_outside` to 0")
    if scale == 1 and not is_nearest:
        source = guarded(flow.draft, source, 0)  # Neighbours are read, with a weight of zero.
    source = mirrored(
        flow.draft, source, "edge", behind, ahead + (window.stride > 1) * window.reach
    )
    changes = {}
    if node.get("coordinate_transformation_mode") == "pytorch_half_pixel":
        # It treats a result of one element apart, and a chunk may give just one.
        if any(stretch.outputs == 1 != stretch.size for stretch in stretches):
            raise Refusal("shrinks another axis to one element", "Resize one axis at a time")
        changes["coordinate_transformation_mode"] = "half_pixel"

    def compute(frames: Value) -> Value:
        count = sizes(frames)[axis] * scale.numerator // scale.denominator
        operands: list[Operand] = [frames, *(v and flow.fixed(v) for v in node.inputs[1:3])]
        if node.optional(3):
            wanted = [count if s is own else flow.time.fix(s.outputs) for s in stretches]
            operands.append(flow.emit.sizes(wanted))
        (resized,) = flow.emit.like(node, operands, **changes)
        constant_count(sizes(resized)[axis] - count)
        return flow.emit.take(resized, axis, lead, count - lead)

    return [windowed(flow.draft, source, window, node.outputs[0].type, own.outputs, compute)]


def _scale(flow: Flow, node: Node, own: Stretch) -> Fraction:
    time, kind = flow.time, node.get("coordinate_transformation_mode")
    if own.outputs == own.size and own.scale == 1 and own.region == (0, 1):
        return Fraction(1)
    if kind not in _CENTRES or not time.rate(own.outputs):
        raise Refusal(
            f"stretches {node.input(0)} to fit its final length",
            'Resize by a constant scale, in the mode "half_pixel" or "asymmetric"',
        )
    scale = time.rate(own.outputs) / time.rate(own.size)
    follows_sizes = node.optional(3) or kind == "half_pixel_symmetric"
    if follows_sizes and time.fix(own.outputs * scale.denominator - own.size * scale.numerator):
        raise Refusal("has a scale that changes with the length", "Give it a constant scale")
    if kind == "pytorch_half_pixel":
        time.assumptions.add(own.outputs - 2)
    return scale


def _place(node: Node, scale: Fraction, output: int) -> Fraction:
    """Where among the inputs an output lies."""
    first, second = _CENTRES[node.get("coordinate_transformation_mode")]
    return (output + first) / scale - second


def _radius(node: Node, scale: Fraction) -> Fraction:
    """The distance from which an input has no weight in an interpolation."""
    radius = Fraction(2 if node.get("mode") == "cubic" else 1)
    return radius / scale if node.get("antialias") and scale < 1 else radius


def _last_read(node: Node, scale: Fraction, output: int) -> int:
    """The last input that has a weight in an output."""
    place = _place(node, scale, output)
    if node.get("mode") == "nearest":
        return _NEAREST[node.get("nearest_mode")](place)
    is_copy = place.denominator == 1 and not (node.get("antialias") and scale < 1)
    return int(place) if is_copy else math.ceil(place + _radius(node, scale)) - 1


def _resize_window(node: Node, scale: Fraction) -> tuple[Window, int]:
    """The window, and how many frames of the node's result come before its first burst."""
    if scale == 1:
        return Window(), 0
    burst, stride, radius = scale.numerator, scale.denominator, math.ceil(_radius(node, scale))
    places = [_place(node, scale, output) for output in range(burst)]
    if node.get("mode") == "nearest":
        lowest, highest = (_last_read(node, scale, output) for output in (0, burst - 1))
    elif stride == 1:
        late = sum(place < 0 for place in places)
        return Window(2 * radius, 1, radius - 1, burst, -late), (radius - 1) * burst + late
    else:
        lowest, highest = math.floor(places[0]) + 1 - radius, math.floor(places[-1]) + radius
    behind, ahead = max(-(lowest // stride), 0), max(highest // stride, 0)
    return Window((behind + 1 + ahead) * stride, stride, behind * stride, burst), behind * burst


def _require_periodic(flow: Flow, node: Node, stretch: Stretch) -> None:
    """Each chunk counts its coordinates from 0, which must give what counting on would."""
    ratio = flow.time.rate(stretch.outputs) / flow.time.rate(stretch.size)
    if not ratio or not has_sizes(node):
        # A scale that is rounded down gives a chunk one frame less in ONNX's shape inference.
        is_periodic = not stretch.is_rounded and stored(ratio) >= ratio
    elif node.get("mode") == "nearest":
        is_periodic = keeps_ties(ratio) or keeps_ties(1 / ratio)
    else:
        is_periodic = is_simple(ratio)
    if not is_periodic:
        raise Refusal(
            f"scales time by {float(ratio):.7g}, which float32 rounds,\n  "
            "so its chunks would not sample the places that the whole model does",
            "Resize by a whole factor, then keep every n-th frame with a Slice or a pooling",
        )


def _exclude_copies(flow: Flow, stretch: Stretch) -> None:
    """An input that is too short to gain a frame is copied. A single frame is so in any case."""
    if 1 < flow.time.rate(stretch.outputs) / flow.time.rate(stretch.size) < 1.5:
        flow.time.assumptions.add(stretch.outputs - stretch.size - 1)
