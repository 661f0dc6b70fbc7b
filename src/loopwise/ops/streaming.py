"""The operators of streaming. No file holds them: they exist only in a context that asks."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from loopwise.graph import Context, Node, Schema, TensorType
from loopwise.kernel import views
from loopwise.kernel.builder import Builder
from loopwise.kernel.scalar import Scalar, as_scalar, maximum, minimum, select
from loopwise.kernel.state import GrowingPast, Past
from loopwise.kernel.tensors import Load, Position, Tensor
from loopwise.ops.base import Arrays, Op, Tensors, Types, operator
from loopwise.ops.operands import dim_array, shape_of


def _no_objection(_: object) -> None:
    return None


_DEFAULTS = {name: dict[str, str]() for name in ("History", "Append", "Known", "Steady", "Skew")}
_DEFAULTS["Edge"] = {"mode": "constant"}
_SCHEMAS = {name: Schema(1, defaults, _no_objection) for name, defaults in _DEFAULTS.items()}


def _find_schema(
    standard: Callable[[str, int], Schema | None], op_type: str, opset: int
) -> Schema | None:
    return _SCHEMAS.get(op_type) or standard(op_type, opset)


def with_stream_operators(context: Context) -> Context:
    return replace(context, find_schema=partial(_find_schema, context.find_schema))


@operator()
class History(Op):
    """`window, next = History(past, new, axis, frames)`

    `window` is `past` and then `new`, and `next` is its last `frames` frames. `past` is always an
    input of the graph and `next` an output, so the three may share one sliding buffer.
    In a `Draft`, which has no such input yet, it is the frames that the opening leaves behind.
    """

    def infer(self, node: Node) -> Types:
        new, axis, frames = node.input(1), node.get("axis"), node.get("frames")
        shape = shape_of(new)
        counts = frames + shape[axis], frames
        return [TensorType(new.dtype, views.replaced(shape, axis, count)) for count in counts]

    def lower(self, node: Node, build: Builder, past: Tensor, new: Tensor) -> Tensors:
        axis = node.get("axis")
        if isinstance(past, Past):
            window = past.append(build, new)
        else:
            window = views.concatenate(build, [past, new], axis)
        return [window, views.cut(build, window, axis, new.shape[axis], node.get("frames"))]


@operator()
class Append(Op):
    """`window, next = Append(cache, new, position, axis, frames)`

    `next` is `cache` with `new` written from `position` on, and `window` is its first `frames`
    frames. As with a History, `cache` is an input and `next` an output, and they share one buffer.
    """

    def infer(self, node: Node) -> Types:
        cache, new, axis = node.optional(0), node.input(1), node.get("axis")
        window = TensorType(new.dtype, views.replaced(shape_of(new), axis, node.get("frames")))
        return [window, cache.type if cache else window]

    def lower(self, node: Node, build: Builder, cache: Tensor, new: Tensor, _: Tensor) -> Tensors:
        position = node.input(2).content
        assert isinstance(cache, GrowingPast) and position is not None
        whole = cache.append(build, new, position.item())
        return [views.cut(build, whole, cache.axis, 0, node.get("frames")), whole]


@operator()
class Known(Op):
    """`Known(x, size)` is the int64 scalar `x`, which is known to equal the dimension `size`."""

    def infer(self, node: Node) -> Types:
        return node.input(0).type

    def propagate(self, node: Node) -> Arrays:
        return dim_array([node.get("size")])


@operator()
class Edge(Op):
    """`Edge(x, start, stop, fill, axis, mode)`

    The frames of `x` outside `start .. stop` are replaced as Pad would make them: by `fill`, which
    broadcasts, or by the frames that the modes "edge" and "reflect" copy. The bounds are int64
    scalars that may lie anywhere, and either may be left out.
    """

    def infer(self, node: Node) -> Types:
        return node.input(0).type

    def lower(
        self,
        node: Node,
        build: Builder,
        x: Tensor,
        start: Tensor | None = None,
        stop: Tensor | None = None,
        fill: Tensor | None = None,
    ) -> Tensors:
        axis, reflects = node.get("axis"), node.get("mode") == "reflect"
        first, last = start[()] if start else None, stop[()] - 1 if stop else None

        def masked(at: Position) -> Scalar:
            assert fill is not None
            result, other = x[at], views.broadcast_at(fill, at)
            if first is not None:
                result = select(as_scalar(at[axis]) < first, other, result)
            return result if last is None else select(as_scalar(at[axis]) > last, other, result)

        def source(at: Position) -> Scalar:
            frame = as_scalar(at[0])
            if first is not None:
                frame = maximum(frame, first * 2 - frame if reflects else first)
            if last is not None:
                frame = minimum(frame, last * 2 - frame if reflects else last)
            return maximum(minimum(frame, as_scalar(x.shape[axis] - 1)), 0)

        if fill is not None:
            return build.compute(x.shape, masked)
        table, sources = build.addressable(x), build.compute(x.shape[axis : axis + 1], source)
        return build.compute(
            x.shape, lambda at: Load(table, (*at[:axis], sources[at[axis],], *at[axis + 1 :]))
        )


@operator()
class Steady(Op):
    """`Steady(general, steady, opening)`: what each graph of a stream takes for one value.

    The first two are equal while both ends are out of reach. The last is `general` if left out.
    """

    def infer(self, node: Node) -> Types:
        return node.input(0).type


@operator()
class Skew(Op):
    """`y[..., i, j] = x[..., i, j - i + offset]` for `j < keys`; if `is_causal`, for `j <= i`."""

    def infer(self, node: Node) -> Types:
        x = node.input(0)
        return TensorType(x.dtype, (*shape_of(x)[:-1], node.get("keys")))
