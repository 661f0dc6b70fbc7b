"""Lets kernels store their results over an operand that nothing needs afterwards.

    b[i] = a[i] + conv(x)[i]    =>    a[i] = a[i] + conv(x)[i]

It runs when addresses and tiles are final, so a kernel does the same work either way.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from loopwise.graph import dims
from loopwise.kernel.program import Kernel
from loopwise.kernel.tensors import Buffer, Role
from loopwise.options import CycleDetection
from loopwise.schedule.estimates import Estimate
from loopwise.schedule.memory.claims import Claim, DataFlow, grant
from loopwise.schedule.memory.effects import (
    CommandBlock,
    Survey,
    dependences,
    positions,
    stored_value,
)

# Only a buffer's last few readers may claim it, so that one with very many costs linear time.
_MOST_CLAIMS = 16


class Choice(NamedTuple):
    granted: list[Claim]
    earlier: list[list[int]]  # For each command, those that it must follow.


def choose_in_place(
    survey: Survey,
    block: CommandBlock,
    kept: Collection[Buffer],
    estimate: Estimate,
    mode: CycleDetection,
) -> Choice:
    """The claims of `block` that are safe together. No buffer of `kept` is overwritten."""
    readers, writers = block.users()
    rivals: Counter[Buffer] = Counter()
    claims = []
    for claim in _possible_claims(survey, block, readers, writers):
        rivals[claim.source] += 1
        if rivals[claim.source] <= _MOST_CLAIMS and claim.source not in kept:
            claims.append(claim)
    if mode == "fast":
        claims = [claim for claim in claims if _is_only_reader(claim, readers, writers)]

    def priority(claim: Claim) -> tuple[int, ...]:
        """Large buffers choose first. Claims that move no command go before those that do."""
        users = readers[claim.source]
        is_last = users[-1] == claim.writer
        return -estimate(claim.source.nbytes), not claim.is_copy, not is_last, len(users)

    # An only reader waits for no other, so its claim needs no graph to be tried on.
    flow = DataFlow(block, claims, mode) if claims and mode != "fast" else None
    granted: dict[Buffer, Claim] = {}
    taken: set[Buffer] = set()
    for claim in sorted(claims, key=priority):
        is_open = claim.result not in granted and claim.source not in taken
        if is_open and (flow is None or grant({flow: [claim]})):
            granted[claim.result] = claim
            if not (flow and claim.is_view):  # Only the graph can watch a source that lives on.
                taken.add(claim.source)
    earlier = flow.dependences() if flow else list(dependences(block.effects))
    return Choice(list(granted.values()), earlier)


def _is_only_reader(
    claim: Claim, readers: dict[Buffer, list[int]], writers: dict[Buffer, list[int]]
) -> bool:
    """Whether no other command reads what the last write leaves in the source."""
    last = max(writers[claim.source], default=-1)
    return [at for at in readers[claim.source][-2:] if at > last] == [claim.writer]


def _possible_claims(
    survey: Survey,
    block: CommandBlock,
    readers: dict[Buffer, list[int]],
    writers: dict[Buffer, list[int]],
) -> Iterator[Claim]:
    """Each operand that a kernel could overwrite, from the last command to the first."""
    for at in reversed(range(len(block.commands))):
        kernel, effects = block.commands[at], block.effects[at]
        if not isinstance(kernel, Kernel):
            continue
        for result, (target, *others) in effects.writes.items():
            is_first = writers[result][0] == at and (readers[result] or [at + 1])[0] > at
            is_whole = positions(kernel) == dims.product(result.shape)
            is_free = result in block.local or (result.role is Role.OUTPUT and is_whole)
            if others or target.args or not (is_first and is_free):
                continue
            for source, reads in effects.reads.items():
                if (
                    source in block.local
                    and source.dtype.itemsize == result.dtype.itemsize
                    # A smaller result would keep the rest of the source from being reused.
                    and source.nbytes == result.nbytes
                    and all(read.index == target.index for read in reads)
                    and survey.may_overwrite(kernel, target, reads)
                ):
                    is_copy = is_whole and stored_value(kernel, target) in reads
                    is_view = is_copy and result in block.local and writers[result] == [at]
                    yield Claim(at, source, result, is_copy=is_copy, is_view=is_view)
