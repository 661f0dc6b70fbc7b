"""Sequences and optionals. An optional is its element, or None."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from loopwise.frontends.onnx.interpreted.base import Attributes, Function, defines, require
from loopwise.graph import Array


class TensorList:
    """A sequence that never changes, and whose edits still copy nothing.

    An edit hands the list to the new sequence, and leaves the old one a note of how to undo it.
    A loop that appends therefore takes linear time. It is for one thread.
    """

    __slots__ = ("_edits", "_items", "_undo")

    def __init__(self, items: Iterable[Array] = ()) -> None:
        self._items = list(items)
        self._undo: tuple[TensorList, slice, list[Array]] | None = None
        self._edits = 0  # Since the list was copied.

    @property
    def items(self) -> list[Array]:
        """Valid until the next edit."""
        if self._undo:
            notes, newest = [], self
            while newest._undo:
                newest, place, replaced = newest._undo
                notes.append((place, replaced))
            self._items, self._undo, self._edits = list(newest._items), None, 0
            for place, replaced in reversed(notes):
                self._items[place] = replaced
        return self._items

    def replaced(self, start: int, stop: int, tensors: list[Array]) -> "TensorList":
        items, result = self.items, TensorList()
        if self._edits > len(items):  # Notes keep erased tensors alive, so their chain must end.
            result._items = list(items)
        else:
            result._items, result._edits = items, self._edits + 1
            self._undo = result, slice(start, start + len(tensors)), items[start:stop]
        result._items[start:stop] = tensors
        return result


def _index(position: Array | None, sequence: TensorList, *, may_be_end: bool = False) -> int:
    """A position counted from the front. By default it is the last one."""
    length = len(sequence.items)
    last = length - (not may_be_end)
    index = last if position is None else int(position.item())
    require(-length <= index <= last, f"{index} is no position in a sequence of {length}")
    return index + length * (index < 0)


@defines("SequenceEmpty")
@defines("SequenceConstruct")
def sequence_construct(_: Attributes) -> Function:
    return lambda *tensors: TensorList(tensors)


@defines("SequenceLength")
def sequence_length(_: Attributes) -> Function:
    return lambda sequence: np.array(len(sequence.items), np.int64)


@defines("SequenceAt")
def sequence_at(_: Attributes) -> Function:
    return lambda sequence, position: sequence.items[_index(position, sequence)]


@defines("SequenceInsert")
def sequence_insert(_: Attributes) -> Function:
    def run(sequence: TensorList, tensor: Array, position: Array | None = None) -> TensorList:
        index = _index(position, sequence, may_be_end=True)
        return sequence.replaced(index, index, [tensor])

    return run


@defines("SequenceErase")
def sequence_erase(_: Attributes) -> Function:
    def run(sequence: TensorList, position: Array | None = None) -> TensorList:
        index = _index(position, sequence)
        return sequence.replaced(index, index + 1, [])

    return run


@defines("ConcatFromSequence")
def concat_from_sequence(attributes: Attributes) -> Function:
    join: Any = np.stack if attributes["new_axis"] else np.concatenate

    def run(sequence: TensorList) -> Any:
        require(sequence.items, "its sequence is empty")
        return join(sequence.items, attributes["axis"])

    return run


@defines("SplitToSequence")
def split_to_sequence(attributes: Attributes) -> Function:
    axis = attributes["axis"]

    def run(x: Array, split: Array | None = None) -> TensorList:
        total, drops_axis = x.shape[axis], False
        if split is None or split.ndim == 0:
            step = 1 if split is None else int(split)
            require(step > 0, f"it cannot cut pieces of size {step}")
            sizes = [min(step, total - start) for start in range(0, total, step)]
            drops_axis = step == 1 and not attributes["keepdims"]
        else:
            sizes = split.tolist()
            is_whole = sum(sizes) == total and min(sizes, default=0) >= 0
            require(is_whole, f"pieces of the sizes {sizes} do not make up {total}")
        pieces = np.split(x, np.cumsum(sizes, dtype=np.int64), axis)[:-1]
        return TensorList(piece.squeeze(axis) if drops_axis else piece for piece in pieces)

    return run


@defines("Identity")
@defines("Optional")
def identity(_: Attributes) -> Function:
    return lambda x=None: x


@defines("OptionalHasElement")
def optional_has_element(_: Attributes) -> Function:
    return lambda x=None: np.array(x is not None)


@defines("OptionalGetElement")
def optional_get_element(_: Attributes) -> Function:
    def run(x: Any) -> Any:
        require(x is not None, "its optional is empty")
        return x

    return run
