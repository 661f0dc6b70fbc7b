"""Records a few steps of a Python loop, and finds in them the body and the state of one scan."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._higher_order_ops.scan import scan_op
from torch.utils._pytree import tree_flatten, tree_leaves

from loopwise.frontends.torch.respelling import name_of
from loopwise.frontends.torch.time_index import FramePick, refuse_loop

STEPS = 3  # The first reads the initial state. The others show that all later ones are alike.
_RANDOM = ("rand", "normal", "bernoulli", "multinomial", "poisson")
_STEPS_DIFFER = "must do the same in each step, and read only what the step before has left"

Slot = tuple[int, int]  # A call within a step, and one of its results.


class _Entry(NamedTuple):
    function: Any  # A `FramePick` stands for reading a frame.
    layout: Any
    operands: list[Any]
    results: list[torch.Tensor]


class _Provenance(NamedTuple):
    age: int  # How many steps ago it was computed.
    slot: Slot


class Tape:
    def __init__(self, count: Any) -> None:
        self.steps: list[list[_Entry]] = []
        self.writes: list[tuple[torch.Tensor, FramePick, torch.Tensor]] = []  # Of the latest step.
        self.fills: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []  # Likewise.
        self._count = count
        self._made: dict[int, tuple[int, Slot]] = {}  # By identity. The entries keep them alive.
        self._literals: dict[int, _Entry] = {}  # Made from no tensor, as a missing state may be.
        self._changed: list[torch.Tensor] = []

    def begin_step(self) -> None:
        self.steps.append([])
        self.writes, self.fills = [], []

    def read(self, tensor: torch.Tensor, pick: FramePick) -> torch.Tensor:
        frame = pick.read(tensor)[0]
        self._add(_Entry(pick, None, [tensor], [frame]))
        return frame

    def write(self, tensor: torch.Tensor, pick: FramePick, frame: Any) -> None:
        if not isinstance(frame, torch.Tensor):
            refuse_loop("stores something other than a tensor")
        shape = pick.read(tensor).shape[1:]
        self.writes.append((tensor, pick, self.call(torch.Tensor.expand, (frame, shape), {})))

    def fill(self, tensor: torch.Tensor, where: torch.Tensor, number: Any) -> None:
        if not isinstance(number, int | float):
            refuse_loop("fills a row of a mask with something other than a number")
        value = self.call(torch.full, ((), number), {"dtype": tensor.dtype})
        self.call(torch.where, (where, value, value), {})  # So that the steps are compared.
        self.fills.append((tensor, where, value))

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        operands, layout = tree_flatten((args, kwargs))
        versions = [(x, x._version) for x in _tensors(operands)]
        result = function(*args, **kwargs)
        changed = [x for x, version in versions if x._version != version]
        entry = _Entry(function, layout, operands, _tensors(result) + changed)
        self._changed += changed
        for x in changed:
            if x._base is not None or self._made.get(id(x), [None])[0] != len(self.steps) - 1:
                refuse_loop("changes a tensor in place; write `h = h + x`, not `h += x`")
        if not versions and not _is_random(function):
            self._literals |= {id(x): entry for x in entry.results}
        elif entry.results:
            self._add(entry)
        return result

    def _add(self, entry: _Entry) -> None:
        for at, x in enumerate(entry.results):
            if not any(x is operand for operand in entry.operands):
                self._made.setdefault(id(x), (len(self.steps) - 1, (len(self.steps[-1]), at)))
        self.steps[-1].append(entry)

    def _source(self, x: Any, step: int) -> _Provenance | None:
        made = self._made.get(id(x))
        return made and _Provenance(step - made[0], made[1])

    def _is_same(self, a: Any, b: Any) -> bool:
        """Whether two operands that no step has computed are equal."""
        if a is b or not isinstance(a, torch.Tensor):
            return a is b or (type(a) is type(b) and bool(a == b))
        one, other = self._literals.get(id(a)), self._literals.get(id(b))
        return bool(one and other and one[:3] == other[:3])

    def _states(self) -> dict[Slot, Any]:
        """The initial value of each result that the next step reads."""
        states: dict[Slot, Any] = {}
        if len({len(step) for step in self.steps}) > 1:
            refuse_loop(_STEPS_DIFFER)
        for first, second, third in zip(*self.steps, strict=True):
            if not first[:2] == second[:2] == third[:2]:
                refuse_loop(_STEPS_DIFFER)
            for a, b, c in zip(first.operands, second.operands, third.operands, strict=True):
                start, source = self._source(a, 0), self._source(c, 2)
                if source is None:
                    is_regular = self._is_same(a, c) and self._is_same(b, c)
                elif source.age == 1 and start is None:
                    is_regular = self._is_same(states.setdefault(source.slot, a), a)
                else:
                    is_regular = start == source
                if not is_regular or self._source(b, 1) != source:
                    refuse_loop(_STEPS_DIFFER)
        return states

    def _result(self, slot: Slot) -> torch.Tensor:
        return self.steps[-1][slot[0]].results[slot[1]]

    def _split(self) -> tuple[list[_Entry], list[_Entry], list[Slot]]:
        """The reads of frames, the calls that depend on the step, and the results of both."""
        reads, calls, varying = [], [], dict[Slot, None]()

        def varies(x: Any) -> bool:
            source = self._source(x, STEPS - 1)
            return bool(source and (source.age or source.slot in varying))

        for at, entry in enumerate(self.steps[-1]):
            depends = any(map(varies, entry.operands))
            if isinstance(entry.function, FramePick):
                if depends:
                    refuse_loop("picks a frame from a tensor that it changes")
                reads.append(entry)
            elif depends or _is_random(entry.function):
                calls.append(entry)
            else:
                continue
            for place, x in enumerate(entry.results):
                if self._made.get(id(x)) == (STEPS - 1, (at, place)):
                    varying[at, place] = None
        if any(self._made[id(x)][1] not in varying for x in self._changed):
            refuse_loop("fills a new tensor in place; use `torch.cat` or `torch.stack`")
        used = {id(_storage(x)) for entry in self.steps[-1] for x in _tensors(entry.operands)}
        if any(id(_storage(target)) in used for target, _, _ in (*self.writes, *self.fills)):
            refuse_loop("reads the tensor that it fills; keep the state in a variable")
        return reads, calls, [slot for slot in varying if not self._result(slot).is_complex()]

    def scanned(self) -> Iterator[tuple[list[torch.Tensor], torch.Tensor, torch.Tensor | None]]:
        """For each result: its recorded tensors, all steps stacked, and its end if it is state."""
        states, (reads, calls, slots) = self._states(), self._split()
        if not states and not slots:
            return
        starts = [_initial(start, self._result(slot)) for slot, start in states.items()]
        ends, wanted = ([self._result(slot) for slot in each] for each in (states, slots))
        before = [self.steps[-2][at].results[place] for at, place in states]
        frames = [read.function.read(read.operands[0]) for read in reads]
        given = [*before, *(read.results[0] for read in reads)]
        calls, outer = _needed(calls, [*ends, *wanted], given)
        if not starts or not frames:  # A scan needs both.
            starts.append(spare := torch.zeros(1))
            frames.append(torch.zeros(self._count, 1))
            given = [*before, spare, *given[len(before) :], torch.zeros(1)]
            ends.append(spare)
        body = _replay(calls, [*given, *outer], [*ends, *wanted])
        results = scan_op(body, starts, frames, tuple(x.clone() for x in outer))
        finals = dict(zip(states, results, strict=False))
        for slot, stacked in zip(slots, results[len(starts) :], strict=True):
            yield [step[slot[0]].results[slot[1]] for step in self.steps], stacked, finals.get(slot)


def _tensors(item: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(item) if isinstance(x, torch.Tensor)]


def _storage(x: torch.Tensor) -> torch.Tensor:
    return x if x._base is None else x._base


def _is_random(function: Any) -> bool:
    return name_of(function).startswith(_RANDOM)


def _initial(start: Any, like: torch.Tensor) -> torch.Tensor:
    if not isinstance(start, torch.Tensor):
        return torch.full(like.shape, start, dtype=like.dtype)
    if start.shape != like.shape or start.dtype != like.dtype:
        refuse_loop("changes the shape or the type of its state")
    return start.clone(memory_format=torch.contiguous_format)


def _needed(
    calls: list[_Entry], results: list[torch.Tensor], given: list[torch.Tensor]
) -> tuple[list[_Entry], list[torch.Tensor]]:
    """The calls that lead to `results`, and what they read from outside the loop."""
    live, kept = {id(x): x for x in results}, []
    for entry in reversed(calls):
        if any(id(x) in live for x in entry.results):
            kept.append(entry)
            live |= {id(x): x for x in _tensors(entry.operands)}
    inner = {id(x) for x in given}
    for entry in reversed(kept):
        inner |= {id(x) for x in entry.results} - {id(x) for x in entry.operands}
    return kept[::-1], [x for key, x in live.items() if key not in inner]


def _replay(
    calls: list[_Entry], inputs: list[torch.Tensor], outputs: list[torch.Tensor]
) -> Callable[..., list[torch.Tensor]]:
    def body(*arguments: torch.Tensor) -> list[torch.Tensor]:
        values = dict(zip(map(id, inputs), arguments, strict=True))
        for entry in calls:
            args, kwargs = entry.layout.unflatten([values.get(id(x), x) for x in entry.operands])
            results = _tensors(entry.function(*args, **kwargs))
            values.update(zip(map(id, entry.results), results, strict=False))
        # A scan takes no result that shares memory with another tensor.
        return [values[id(x)].clone(memory_format=torch.contiguous_format) for x in outputs]

    return body
