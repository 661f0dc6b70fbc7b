"""Follows time through a graph, node by node, with one rule for each family of operators."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias, TypeVar

from loopwise.graph import Dim, Graph, Node, Value, dims
from loopwise.kernel.views import replaced
from loopwise.ops import Op, definition
from loopwise.ops.generators import OfShape
from loopwise.ops.operands import shape_of
from loopwise.ops.random import draws
from loopwise.streaming.draft import Draft
from loopwise.streaming.errors import Refusal
from loopwise.streaming.timeline import Band, Timeline
from loopwise.streaming.tracks import Track, cached_late, keep, stored

# Gives each leading result, as a track or as a value of the chunk graph that has no time axis.
# The others are only known at the end of the input.
Rule: TypeAlias = Callable[["Flow", Node], Sequence[Track | Value | None]]
Family: TypeAlias = type[Op] | str
_Rule = TypeVar("_Rule", bound=Rule)

_RULES: dict[Family, Rule] = {}
_RANDOM = ("Random", "Bernoulli", "Multinomial")  # As other domains name theirs.
_LONGEST_CHAIN = 24  # Of tracks that read one another. It bounds the recursion.


def streams(*families: Family) -> Callable[[_Rule], _Rule]:
    """Register the rule for operators of these names or classes."""

    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(families, rule))
        return rule

    return register


def _rule_for(node: Node) -> Rule | None:
    """The rule for an operator's name, or else for the nearest class that it belongs to."""
    families: list[Family] = [node.op_type, *type(definition(node)).__mro__] if node.schema else []
    return next((_RULES[family] for family in families if family in _RULES), None)


class Flow:
    def __init__(self, draft: Draft, bands: dict[tuple[object, ...], Band]) -> None:
        self.draft = draft
        self.emit = draft.emit
        self.time = draft.time
        self.tracks: dict[Value, Track] = {}
        self.of_length: set[Value] = set()  # Computed from the length of the input.
        self.bands = bands  # Of each mask so far, also at other paces.
        self.used_bands: list[Band] = []
        self.refusals: dict[Node, Refusal] = {}
        self.spoiled: set[Value] = set()  # Not known, since a refusal stands in the way.
        self.may_look_ahead = True  # Some relative positions are right only for earlier keys.

    def fixed(self, value: Value) -> Value:
        """The chunk graph's copy of a value with no time axis."""
        if value.weights is not None or value in self.emit.copies:
            return self.emit.copy_of(value)
        if value in self.tracks:
            raise Refusal(f"needs all of {value} at once")
        raise Refusal(
            f"uses {value}, which depends on the final length of the input",
            "Count frames with Range or CumSum instead",
        )

    def rest(self, node: Node, first: int = 1) -> list[Value | None]:
        """The operands from slot `first` on, none of which may have a time axis."""
        return [value and self.fixed(value) for value in node.inputs[first:]]

    def plain(self, node: Node, slot: int = 0) -> Track:
        """An operand with one time axis, which holds nothing but time."""
        track = self.tracks[node.input(slot)]
        if len(track.lines) > 1 or track.line.outer > 1:
            raise Refusal(
                f"works along time in {node.input(slot)}, where time has two axes or shares one",
                "Give time one axis of its own before this node",
            )
        return track

    def receive(self, graph: Graph, axes: Mapping[str, int]) -> None:
        """Give the chunk graph the inputs of `graph`, one chunk long where they have time."""
        self.emit.take_inputs(graph)
        for value in graph.inputs:
            self.emit.copies[value].origin = None
            if value.name in axes:
                block, axis, shape = self.emit.copies.pop(value), axes[value.name], shape_of(value)
                block.shape = (
                    *shape[:axis],
                    self.draft.chunk * self.draft.at_once,
                    *shape[axis + 1 :],
                )
                line = Timeline(self.draft.chunk, shape[axis], self.draft.lead)
                self.tracks[value] = stored(self.draft, block, axis, line, None)

    def timeline(self, length: Dim) -> Timeline:
        """The timeline of an axis that is made from the input's length alone."""
        frames = self.time.rate(length) * self.draft.chunk
        if frames <= 0:
            raise Refusal(f"makes an axis of {length} elements, which the final length decides")
        return Timeline(int(frames), length, None)

    def survey(self, node: Node) -> None:
        """Visit `node`. A refusal is noted, and the survey goes on to find any others."""
        try:
            is_known = all(value.content is not None for value in node.outputs)
            if self.spoiled.isdisjoint(node.inputs) or is_known or draws(node):
                self.visit(node)
                return
        except Refusal as refusal:
            self.refusals[node] = refusal
        for value in node.outputs:
            self._stand_in(value)

    def refuse(self, node: Node, refusal: Refusal) -> None:
        self.refusals[node] = refusal
        self.spoiled.update(node.outputs)

    def _stand_in(self, value: Value) -> None:
        """Go on as if `value` were an input, if it could be one."""
        axes = self.time.axes_of(value)
        with suppress(Refusal):
            if value.dtype is not None and self.time.is_sized(value) and len(axes) < 2:
                fed = Value(value.name, value.dtype, value.shape)
                if axes:
                    line = self.timeline(shape_of(value)[axes[0]]).at_least(0)
                    fed.shape = replaced(shape_of(value), axes[0], self.draft.block(line, 0).size)
                    self.tracks[value] = stored(self.draft, fed, axes[0], line, None)
                else:
                    self.emit.copies[value] = fed
                return
        self.spoiled.add(value)

    def visit(self, node: Node) -> None:
        op = definition(node)
        if all(value.weights is not None for value in node.outputs):
            return
        if node.outputs[0].known is not None:
            self.of_length.update(node.outputs)
            return
        if draws(node) or (not op and node.op_type.startswith(_RANDOM)):
            raise Refusal(
                "draws random numbers, which chunks would draw differently",
                "Feed the noise as an input",
            )
        reads_time = any(value in self.tracks for value in node.inputs)
        reads_length = any(x and not x.weights and x not in self.emit.copies for x in node.inputs)
        if isinstance(op, OfShape) and reads_time:
            self.of_length.update(node.outputs)
        elif reads_time or (reads_length and any(map(self.time.axes_of, node.outputs))):
            self._follow(node)
        elif reads_length:
            if any(dims.static(value.shape) is None for value in node.outputs):
                raise _lost_shape()
            self.of_length.update(node.outputs)
        else:
            copies = self.emit.like(node, self.rest(node, 0))
            self.emit.copies.update(zip(node.outputs, copies, strict=True))

    def _follow(self, node: Node) -> None:
        rule = _rule_for(node)
        is_sized = all(self.time.is_sized(v) for v in (*node.inputs, *node.outputs) if v and v.uses)
        if rule is None or not (is_sized or definition(node)):
            raise unknown_operator()
        if not is_sized:
            raise _lost_shape()
        found = {}
        tracks = [*rule(self, node), *[None] * len(node.outputs)]
        for value, track in zip(node.outputs, tracks, strict=False):
            if value.uses and track is None:
                raise Refusal(
                    f"gives {value}, which is only known once the input has ended",
                    "Use its result for each frame instead",
                )
            if isinstance(track, Value):
                self.emit.copies[value] = track
            elif value.uses and track:
                found[value] = self._settled(track)
        self.tracks.update(found)

    def _settled(self, track: Track) -> Track:
        if len(track.lines) > 1 or track.line.origin != 0:
            if track.depth > 3 * _LONGEST_CHAIN:
                raise Refusal("ends too long a chain of values with two time axes")
            return track
        is_cheap = track.is_view or track.line.delay is None
        if not is_cheap or track.depth >= _LONGEST_CHAIN:
            return keep(self.draft, track)
        return cached_late(self.draft, track) if self.draft.room and not track.is_stored else track


def unknown_operator() -> Refusal:
    return Refusal(
        "is on the time path, and loopwise does not know which frames it reads",
        "Export it as standard convolutions, recurrences and elementwise operators",
    )


def _lost_shape() -> Refusal:
    return Refusal(
        "has a shape that cannot be worked out from the length of the input",
        "Fix the inputs that decide it with `constants`, and compute lengths in integers",
    )
