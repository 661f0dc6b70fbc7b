"""The entries through which exported code drives a stream. None needs memory of open size."""

from itertools import accumulate

from loopwise.codegen.driver import Code, Driver, Pointer, equals, starts
from loopwise.graph import Dim, Symbol, dims
from loopwise.kernel.loops import Function, If, Memory, Return, Store
from loopwise.kernel.scalar import as_scalar
from loopwise.runtime.state import LENGTH
from loopwise.targets.target import ALIGNMENT


def held_offsets(driver: Driver) -> list[int]:
    """Where `accept` keeps each input, after the driver's own workspace; then where those end."""
    program, axes = driver.program, driver.protocol.input_axes
    sizes = (
        program.most(dims.product(driver.for_chunks(x, driver.runs.usual)) * x.dtype.itemsize)
        * (x.origin in axes)
        for x in program.inputs
    )
    return [*accumulate((n + -n % ALIGNMENT for n in sizes), initial=driver.facts.workspace_bytes)]


def exported_entries(driver: Driver) -> dict[str, Function]:
    """The arrays of `accept` and `step` are as long as a usual run, and those of `process` dense.

    `accept` takes the first `frames` frames of its inputs, which are the last if `ends` is 1.
    `step` runs them, and writes the first and the count of each output's real frames to the table.
    `pending` gives 1 while an input that has ended leaves chunks to run.
    `process` takes any number of frames, and reports as `step` does.
    """
    program, protocol, usual = driver.program, driver.protocol, driver.runs.usual
    frames, ends, length = Symbol("frames"), Symbol("ends", 2), Symbol("length")
    position = [*driver.position, driver.load(length, LENGTH)]
    inputs, size = starts(program.inputs), driver.chunk * usual
    held: list[Pointer] = [
        (driver.workspace, offset) if x.origin in protocol.input_axes else staged
        for x, offset, staged in zip(
            program.inputs, held_offsets(driver), driver.staged, strict=False
        )
    ]
    longer = driver.length + frames

    def accept(count: Dim) -> Code:
        return driver.copy_inputs((held, size, 0), (inputs, size, 0), count)

    ending = [
        *driver.require_exact(longer),
        *accept(frames),
        *driver.silence(held, size, frames),
        Store(Memory(driver.state, LENGTH), as_scalar(longer)),
    ]
    accepting = If(equals(ends, 1), ending, [*driver.require_room(longer), *accept(size)])

    def step(end: Dim | None) -> Code:
        room, numbers = [], list[Dim]()
        for y, count in zip(protocol.outputs, driver.new_frames(usual, end), strict=True):
            early = 0 if y.backlog else dims.maximum(y.delay - driver.chunks * y.frames, 0)
            room.append((y.frames * usual + y.backlog, dims.minimum(early, y.frames * usual)))
            numbers += room[-1][1], count
        return [*driver.push(held, size, room, end), *driver.report(numbers)]

    whole = driver.report(number for y in protocol.outputs for number in (0, y.frames * usual))
    stepping = If(
        equals(ends, 1), step(length), [*driver.directly(held, size, *whole), *step(None)]
    )
    counts = driver.new_frames(driver.completed_by(frames))
    process = [
        *driver.require_room(longer),
        *driver.take_timeless(inputs),
        *driver.push(inputs, frames, [(count, 0) for count in counts]),
        *driver.report(number for count in counts for number in (0, count)),
    ]
    pending = If(equals(driver.chunks_left(length), 0), [], [Return(1)])
    fed, given = [*driver.blocks, *program.inputs], program.outputs
    return {
        "accept": Function(
            fed, [frames, ends], [*position, accepting, *driver.take_timeless(inputs)]
        ),
        "step": Function([*driver.blocks, *given], [ends], [*position, stepping], computes=True),
        "pending": Function(driver.blocks, [], [*position, pending]),
        "process": Function([*fed, *given], [frames], [*position, *process], computes=True),
    }
