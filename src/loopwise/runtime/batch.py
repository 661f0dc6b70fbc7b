"""`StreamBatch`: independent streams that advance together, and share each pass over the weights.

Each member has a stream of its own, which starts it, ends it and words its errors. In between,
that stream lends its state to a `Lockstep`. As in a stream, a call that raises only notes where
the batch was, and the next use takes it back there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Generic, NoReturn, Protocol, Self, TypeAlias, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from loopwise.errors import FeedError, LoopwiseError, UnsupportedError
from loopwise.runtime.executable import Executable
from loopwise.runtime.feeds import Feeds, Input, frames_of
from loopwise.runtime.lockstep import BLOCK, Lockstep, Row
from loopwise.runtime.memory import Array


class Lender(Protocol):
    """What a batch needs of a `Stream`, which describes each of these."""

    inputs: tuple[Input, ...]
    output_names: tuple[str, ...]

    def push(self, feeds: Mapping[str, Any]) -> Feeds: ...
    def flush(self) -> Feeds: ...
    def reset(self, state: Mapping[str, Any] | None = None) -> None: ...
    def state(self) -> Feeds: ...
    def fork(self) -> Self: ...
    def _mark(self) -> Mark: ...
    def _return_to(self, mark: Mark) -> None: ...
    def _share_arena(self, arenas: MutableMapping[Executable, Array]) -> None: ...
    def _progress(self) -> tuple[Hashable, int]: ...
    def _lockstep(self) -> Lockstep: ...
    def _export_state(self) -> tuple[list[Array], Feeds | None]: ...
    def _import_state(self, states: Sequence[Array]) -> None: ...


Key = TypeVar("Key", bound=Hashable)
Stream = TypeVar("Stream", bound=Lender)
# A stream's position: what it keeps in Python, and the count of its native calls.
Mark: TypeAlias = tuple[Any, int]
# Where a member was: its row, waiting frames and length, and its stream's mark if it had no row.
Position: TypeAlias = "tuple[Row | None, Feeds | None, int, Mark | None]"
Positions: TypeAlias = "dict[_Member, Position]"


class _Member:
    def __init__(self, key: Hashable, stream: Any, lockstep: Lockstep, length: int) -> None:
        self.key, self.stream, self.lockstep = key, stream, lockstep
        self.length = length  # In frames, with those that wait for their chunk to fill.
        # While the state is lent, the stream is out of date, and these two hold it.
        self.row: Row | None = None
        self.waiting: Feeds | None = None
        self.is_steady = False  # It is warm, and a whole chunk cannot fail.
        # During a push: the frames that are left, how many they are, and the results so far.
        self.feeds: Any = None
        self.count = 0
        self.parts: list[Feeds] = []

    @property
    def filled(self) -> int:
        """The frames that the next chunk already has."""
        return (self.length + self.lockstep.lead) % self.lockstep.chunk

    def expecting(self, feeds: Feeds, count: int) -> _Member:
        self.feeds, self.count, self.parts = feeds, count, []
        return self

    def finish(self) -> Feeds:
        lockstep, parts = self.lockstep, self.parts
        self.feeds, self.parts = None, []
        self.is_steady = self.length >= lockstep.warm and lockstep.is_plain
        return lockstep.joined_results(parts)

    def borrow(self) -> Row:
        states, self.waiting = self.stream._export_state()
        self.row = self.lockstep.pack(states)
        return self.row

    def _give_back(self, states: list[Array], waiting: Feeds | None) -> None:
        self.stream._import_state(states)
        if waiting is not None:
            self.stream.push(waiting)

    def own_stream(self) -> Any:
        if self.row is not None:
            self._give_back(self.lockstep.unpack(self.row), self.waiting)
            self.row = self.waiting = None
        return self.stream

    def lent_position(self) -> Position:
        """The present position as if the state were lent, which outlasts any number of pushes."""
        states, waiting = self.stream._export_state()
        return self.lockstep.pack(states), waiting, self.length, None

    def return_to(self, position: Position) -> None:
        self.row, self.waiting, self.length, mark = position
        self.feeds, self.parts, self.is_steady = None, [], False
        if mark:
            self.stream._return_to(mark)

    def take(self, count: int) -> Feeds:
        """The next frames of this push."""
        feeds: Feeds = self.feeds
        self.length += count
        self.count -= count
        if not self.count:
            return feeds
        self.feeds = frames_of(feeds, self.lockstep.axes, count)
        return frames_of(feeds, self.lockstep.axes, 0, count)

    def run_alone(self, feeds: Feeds) -> None:
        self.own_stream()
        self.parts.append(self.push(feeds))

    def push(self, feeds: Any) -> Feeds:
        """To its own stream, which must hold its state."""
        try:
            results: Feeds = self.stream.push(feeds)
        except LoopwiseError as error:
            raise _about(self.key, error) from None
        return results

    def next_chunk(self) -> Feeds:
        lockstep = self.lockstep
        if self.row is None:
            self.borrow()
        feeds = self.take(lockstep.chunk - self.filled)
        return feeds if self.waiting is None else lockstep.joined_feeds(self.waiting, feeds)

    def wait(self, feeds: Feeds) -> None:
        """Keep frames that complete no chunk. The caller may reuse their arrays."""
        if self.waiting is not None:
            feeds = self.lockstep.joined_feeds(self.waiting, feeds)
        if self.filled or self.lockstep.keeps_feeds:
            self.waiting = {name: np.array(array) for name, array in feeds.items()}


class StreamBatch(Generic[Stream]):
    """Any number of streams of one model, each under a key of the caller's choice.

    Each gives what a stream of its own would. A batch belongs to one thread at a time.
    """

    def __init__(self, stream: Stream) -> None:
        """What has been pushed to `stream` plays no part."""
        self._fresh = stream.fork()
        self._fresh.reset()
        self.inputs, self.output_names = stream.inputs, stream.output_names
        self._members: dict[Hashable, _Member] = {}
        self._owed: tuple[dict[Hashable, _Member], Positions] | None = None  # To be restored.
        self._locksteps = WeakValueDictionary[Hashable, Lockstep]()  # By signature.
        self._joinable = self._locksteps.copy()  # Those whose states have the usual shapes.
        self._arenas = WeakKeyDictionary[Executable, Array]()  # Members take turns with these.
        self._starts: dict[Hashable, Stream] = {}  # Of the keys that `reset` gave a state.

    def _settled(self) -> dict[Hashable, _Member]:
        """The members, once what a call that raised had done is undone."""
        if self._owed:
            self._members, positions = self._owed
            for member, position in positions.items():
                member.return_to(position)
            self._owed = None
        return self._members

    def __len__(self) -> int:
        return len(self._settled())

    def __iter__(self) -> Iterator[Hashable]:
        """The keys of the streams that have started and not ended. They may end meanwhile."""
        return iter(list(self._settled()))

    def __contains__(self, key: Hashable) -> bool:
        return key in self._settled()

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "A StreamBatch cannot be pickled or copied.\n"
            "  `fork(key)` gives one member as a stream of its own, which can be."
        )

    def push(self, pushes: Mapping[Key, Mapping[str, Any]]) -> dict[Key, Feeds]:
        """Push to the stream of each key, and give their results. A new key starts a stream.

        Streams that are left out stay as they are. So do all, if the push raises.
        """
        if not isinstance(pushes, Mapping):
            raise FeedError(
                f"A batch takes the feeds of each stream by key, not a {type(pushes).__name__}.\n"
                f'  For example: {{"first": {{"{self.inputs[0].name}": frames}}}}.'
            )
        members = self._settled()
        positions: Positions = {}
        try:
            return self._push(pushes, positions)
        except BaseException:
            self._owed = members, positions
            raise

    def _push(self, pushes: Mapping[Key, Any], positions: Positions) -> dict[Key, Feeds]:
        results: dict[Any, Any] = dict.fromkeys(pushes)
        # Most members bring one whole chunk, and cannot fail. They need little bookkeeping.
        usual: defaultdict[Lockstep, list[_Member]] = defaultdict(list)
        others: list[_Member] = []
        for key, feeds in pushes.items():
            if member := self._members.get(key):
                mark = None if member.row else member.stream._mark()
                positions[member] = member.row, member.waiting, member.length, mark
            if member and member.lockstep.is_useless:
                results[key] = member.push(feeds)
            elif (
                member
                and member.is_steady
                and member.lockstep.has_frames(feeds, member.lockstep.chunk)
            ):
                member.feeds = feeds
                usual[member.lockstep].append(member)
            else:
                others.append(self._admit(key, member, feeds))
        for lockstep, group in usual.items():
            for _ in range(len(group) % BLOCK if others else 0):  # Others may fill their block.
                others.append((member := group.pop()).expecting(member.feeds, lockstep.chunk))
        if others:
            self._push_others(others, results, positions)
        for lockstep, group in usual.items():
            _run_steady(lockstep, group, results)
        return results

    def _push_others(
        self, members: list[_Member], results: dict[Hashable, Feeds], positions: Positions
    ) -> None:
        groups: defaultdict[Lockstep, list[_Member]] = defaultdict(list)
        for member in members:
            if not member.parts:
                groups[member.lockstep].append(member)
        for lockstep, group in groups.items():
            if lockstep.worth_running(len(group)):
                # A member that goes in and out of blocks pushes more often than a mark outlasts.
                for member in group:
                    if (
                        not member.row
                        and member in positions
                        and member.count <= lockstep.most_frames
                    ):
                        positions[member] = member.lent_position()
                _advance(lockstep, group)
            else:
                for member in group:
                    member.run_alone(member.take(member.count))
        for member in members:
            results[member.key] = member.finish()
            if member not in positions:
                member.stream._share_arena(self._arenas)
        if new := {member.key: member for member in members if member not in positions}:
            self._members = self._members | new

    def _admit(self, key: Hashable, member: _Member | None, feeds: Any) -> _Member:
        """A member that is ready for `feeds`, or a new one that has taken them already."""
        joinable = () if key in self._starts else self._joinable.values()
        for lockstep in [member.lockstep] if member else joinable:
            if fitted := lockstep.fitted(feeds):
                length = fitted[1] + (member.length if member else 0)
                if (member or length) and length <= (lockstep.longest or length):
                    member = member or _Member(key, self._fresh.fork(), lockstep, 0)
                    return member.expecting(*fitted)
        stream = self._stream_of(key, member).fork()
        try:
            results = stream.push(feeds)
        except LoopwiseError as error:
            raise _about(key, error) from None
        member = self._enrolled(key, stream)
        member.parts.append(results)
        return member

    def _stream_of(self, key: Hashable, member: _Member | None) -> Stream:
        stream: Stream = member.own_stream() if member else self._starts.get(key, self._fresh)
        return stream

    def _enrolled(self, key: Hashable, stream: Lender) -> _Member:
        signature, length = stream._progress()
        lockstep = self._locksteps[signature] = self._locksteps.get(signature) or stream._lockstep()
        if key not in self._starts:
            self._joinable[signature] = lockstep
        return _Member(key, stream, lockstep, length)

    def flush(self, key: Hashable) -> Feeds:
        """End one stream, and give its remaining frames. The key is then free."""
        members = self._settled()
        positions: Positions = {}
        try:
            stream = self._fresh
            if member := members.get(key):
                stream = member.own_stream()
                positions[member] = None, None, member.length, stream._mark()
                self._members = members.copy()
                del self._members[key]
            results = stream.flush()
            self._starts.pop(key, None)
            return results
        except BaseException as error:
            self._owed = members, positions
            if isinstance(error, LoopwiseError):
                raise _about(key, error) from None
            raise

    def reset(self, key: Hashable, state: Mapping[str, Any] | None = None) -> None:
        """Drop one stream. With `state`, the next under that key starts as after `Stream.reset`."""
        if state is None:
            self._starts.pop(key, None)
        else:
            start = self._fresh.fork()
            start.reset(state)
            self._starts[key] = start
        self._settled().pop(key, None)

    def state(self, key: Hashable) -> Feeds:
        """What `Stream.state` gives for one member."""
        return self._stream_of(key, self._settled().get(key)).state()

    def fork(self, key: Hashable) -> Stream:
        """An independent copy of one member, as a stream of its own."""
        return self._stream_of(key, self._settled().get(key)).fork()


def _run_steady(lockstep: Lockstep, members: list[_Member], results: dict[Hashable, Feeds]) -> None:
    together, chunk = members[: lockstep.worth_running(len(members))], lockstep.chunk
    rows = [member.row or member.borrow() for member in together]
    chunks, rests = [member.feeds for member in together], []
    for at, member in enumerate(together):
        if member.waiting is not None:
            joined = lockstep.joined_feeds(member.waiting, member.feeds)
            chunks[at] = frames_of(joined, lockstep.axes, 0, chunk)
            rests.append((member, frames_of(joined, lockstep.axes, chunk)))
    outcome = rows and lockstep.run(rows, chunks)
    if outcome:
        for member, rest in rests:
            member.waiting = rest
        for member, row, outputs in zip(together, *outcome, strict=True):
            member.row, results[member.key] = row, outputs
            member.length += chunk
    for member in members[len(together) if outcome else 0 :]:
        results[member.key] = member.own_stream().push(member.feeds)
        member.length += chunk


def _advance(lockstep: Lockstep, members: list[_Member]) -> None:
    """Take each member through all its frames, in blocks wherever enough are ready."""
    chunk, warm = lockstep.chunk, lockstep.warm
    for member in members:
        if member.count > lockstep.most_frames:
            member.run_alone(member.take(member.count))
        elif member.length < warm:
            member.run_alone(member.take(min(member.count, warm - member.length)))
    members = [member for member in members if member.count or not member.parts]
    while members:
        ready = []
        for member in members:
            if member.filled + member.count >= chunk:
                ready.append(member)
            elif member.row is None:
                member.run_alone(member.take(member.count))
            else:
                member.wait(member.take(member.count))
        count = lockstep.worth_running(len(ready))
        for member in ready[count:]:
            member.run_alone(member.take(member.count))
        if count:
            _run_together(lockstep, ready[:count])
        members = [member for member in ready if member.count]


def _run_together(lockstep: Lockstep, members: list[_Member]) -> None:
    chunks = [member.next_chunk() for member in members]
    outcome = lockstep.run([member.row for member in members if member.row], chunks)
    if outcome is None:  # A check has failed. The stream at fault will say which.
        for member, chunk in zip(members, chunks, strict=True):
            member.waiting = None
            member.run_alone(chunk)
        return
    for member, row, results in zip(members, *outcome, strict=True):
        member.row, member.waiting = row, None
        member.parts.append(results)
    for member, chunk in zip(members, chunks, strict=True) if lockstep.keeps_feeds else ():
        member.wait(frames_of(chunk, lockstep.axes, 0, 0))


def _about(key: Hashable, error: LoopwiseError) -> LoopwiseError:
    return type(error)(f"In the stream {key!r}: {error}")
