"""What the caller asks of a stream, checked against the model."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwise.errors import OptionError, quoted, suggestion
from loopwise.graph import Graph, Symbol, Value

_LONGEST = 1 << 22
_TIME_NAME = re.compile(r"^t$|time|frame|sample|seq|len|step", re.IGNORECASE)
_BATCH_NAME = re.compile(r"^b$|batch", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Request:
    time: Mapping[str, int] | None = None
    chunk: int | None = None
    hop: int | None = None
    state: Mapping[str, str] | None = None
    capacity: int | None = None
    # Stands in for dimensions that are still open, so that a model can be refused before its
    # batch is known. None: they are an error.
    open_size: int | None = None

    def __post_init__(self) -> None:
        for option, number in (
            ("chunk", self.chunk),
            ("hop", self.hop),
            ("capacity", self.capacity),
        ):
            if number is not None and not (_is_integer(number) and 0 < number <= _LONGEST):
                raise OptionError(
                    f"`{option}` must be a whole number from 1 to {_LONGEST}, not {number!r}."
                )
        for option, pairs, example in (("time", self.time, "2"), ("state", self.state, '"x_out"')):
            if pairs is not None and not (isinstance(pairs, Mapping) and pairs):
                raise OptionError(f'`{option}` must look like {{"x": {example}}}, not {pairs!r}.')
        if self.hop is not None and (self.chunk is not None or self.state is not None):
            raise OptionError(
                "`hop` is the chunk of a fixed window. Leave out `chunk` and `state`."
            )
        if self.hop is not None and self.capacity is not None:
            raise OptionError("A fixed window holds nothing that grows. Leave out `capacity`.")
        if self.state is not None and self.time is not None:
            raise OptionError("With `state`, steps are stacked on a new axis 0. Leave out `time`.")


def _is_integer(number: Any) -> bool:
    return isinstance(number, int | np.integer) and not isinstance(number, bool)


def require_among(name: object, known: Iterable[str], option: str, kind: str) -> None:
    if name not in (names := list(known)):
        raise OptionError(
            f'`{option}` names "{name}", which is not an {kind}.{suggestion(name, names)}\n'
            f"  The {kind}s are {quoted(names)}."
        )


def time_axes(graph: Graph, given: Mapping[str, int] | None) -> dict[str, int]:
    """The time axis of each input that has one, counted from the front."""
    inputs = {value.name: value for value in graph.inputs}
    for value in inputs.values():
        if value.shape is None or value.dtype is None:
            raise OptionError(f"The shape of {value} is not known.\n  Give it in `shapes`.")
    axes, named = {}, set()
    for name, axis in (given or {}).items():
        require_among(name, inputs, "time", "input")
        shape = inputs[name].shape or ()
        if not _is_integer(axis) or not -len(shape) <= axis < len(shape):
            raise OptionError(f"`time` names axis {axis!r} of {inputs[name]}, which it lacks.")
        axes[name] = int(axis) % len(shape)
        named.add(shape[axis])
    symbols = {dim for dim in named if isinstance(dim, Symbol)} if given else {_obvious(graph)}
    for name, value in inputs.items():
        own = [axis for axis, dim in enumerate(value.shape or ()) if dim in symbols]
        if len({*own, axes.get(name)} - {None}) > 1:
            raise OptionError(
                f"{value} has time on more than one axis, so it cannot come in chunks.\n  "
                "Make the model compute it from positions, or name its axes apart in `shapes`."
            )
        if own:
            axes[name] = own[0]
    return axes


def _obvious(graph: Graph) -> Symbol:
    places = [
        (axis, dim)
        for value in graph.inputs
        for axis, dim in enumerate(value.shape or ())
        if isinstance(dim, Symbol) and not _BATCH_NAME.search(dim.name)
    ]
    for choice in (
        {dim for _, dim in places},
        {dim for _, dim in places if _TIME_NAME.search(dim.name)},
        {dim for _, dim in places} - {dim for axis, dim in places if axis == 0},
    ):
        if len(choice) == 1:
            return choice.pop()
    raise OptionError(
        f"Cannot tell which axis is time in {', '.join(map(str, graph.inputs))}.\n  "
        f'Name it, as in time={{"{graph.inputs[0].name if graph.inputs else "x"}": 1}}.'
    )


def close_shape(value: Value, time_axis: int | None, open_size: int | None) -> None:
    """Leave no dimension open but time."""
    shape = value.shape or ()
    unknown = [at for at, dim in enumerate(shape) if at != time_axis and isinstance(dim, Symbol)]
    if value.shape is None or (unknown and open_size is None):
        example = [1 if at in unknown else None for at in range(len(shape))]
        raise OptionError(
            f"A streaming model has static shapes, but that of {value} is open.\n  "
            f'Fix it, as in shapes={{"{value.name}": {example or "[1, 80]"}}}.'
        )
    value.shape = tuple(open_size or 1 if at in unknown else dim for at, dim in enumerate(shape))
