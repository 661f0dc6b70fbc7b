"""What each kind of component computes in test mode."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple, TypeAlias

import numpy as np

from loopwise.errors import ModelError
from loopwise.frontends.kaldi.columns import (
    Columns,
    by_timing,
    columns,
    filled,
    is_timeless,
    join,
    scaled,
    split,
    width,
)
from loopwise.frontends.kaldi.scanner import LARGEST_DIM, Fields
from loopwise.graph import Array, Value
from loopwise.ops.emitter import Emitter

_NORM_FLOOR = 2.0**-66
_SMALLEST_SCALE = 1e-4


class Component(NamedTuple):
    """`compute` is given the input at each of `taps` side by side, and sees no other frame."""

    input_dim: int  # Zero if it reads nothing.
    output_dim: int
    compute: Callable[[Emitter, Columns], Columns]
    taps: Sequence[int] = (0,)
    optional_taps: frozenset[int] = frozenset()  # Zero where the input does not exist.


Reader: TypeAlias = Callable[[Fields], Component]
READERS: dict[str, Reader] = {}


def _reads(*kinds: str) -> Callable[[Reader], Reader]:
    def register(reader: Reader) -> Reader:
        READERS.update({f"{kind}Component": reader for kind in kinds})
        return reader

    return register


def _whole(inputs: int, outputs: int, compute: Callable[[Emitter, Value], Value]) -> Component:
    return Component(inputs, outputs, lambda emit, x: [compute(emit, join(emit, x))])


def _ratio(fields: Fields, whole: int, part: int) -> int:
    if not part or not whole or whole % part:
        fields.fail(f"cannot divide {whole} values into groups of {part}")
    return whole // part


@_reads("Affine", "NaturalGradientAffine", "FixedAffine", "Linear", "Tdnn")
def _affine(fields: Fields) -> Component:
    weights = fields.matrix("Params" if fields.has("Params") else "LinearParams")
    has_bias = not fields.has("Params") and fields.vector("BiasParams").size
    bias = [fields.vector("BiasParams", len(weights))] if has_bias else []
    taps = fields.integers("TimeOffsets") if fields.has("TimeOffsets") else [0]

    def compute(emit: Emitter, x: Columns) -> Columns:
        timed: Columns = []
        fixed, start = [*map(emit.literal, bias)], 0
        for run in by_timing(x):
            product = emit("MatMul", join(emit, run), weights[:, start : start + width(run)].T)
            (fixed if is_timeless(product) else timed).append(product)
            start += width(run)
        add = partial(emit, "Add")
        return [reduce(add, [reduce(add, terms) for terms in (timed, fixed) if terms])]

    return Component(_ratio(fields, weights.shape[1], len(taps)), len(weights), compute, taps)


@_reads("TimeHeightConvolution")
def _convolution(fields: Fields) -> Component:
    """A convolution along height, whose channels are the filters at each time offset."""
    filters, outputs = fields.size("NumFiltersIn"), fields.size("NumFiltersOut")
    height, new_height = fields.size("HeightIn"), fields.size("HeightOut")
    stride, offsets = fields.size("HeightSubsampleOut"), fields.integers("Offsets")
    times, heights, weights = offsets[::2], offsets[1::2], fields.matrix("LinearParams")
    if len(times) != len(heights) or weights.shape != (outputs, len(times) * filters):
        fields.fail(f"has weights of shape {list(weights.shape)}, which do not fit its offsets")
    taps, lowest = sorted(set(times)), min(heights)
    reach = max(heights) - lowest + 1
    overhang = (new_height - 1) * stride + lowest + reach - height
    if len(taps) * reach > 64 * len(times) or max(abs(lowest), overhang) >= height + reach:
        fields.fail("has offsets that are too far apart, or that miss its input")
    kernel = np.zeros((outputs, len(taps), filters, reach), np.float32)
    for at, (time, place) in enumerate(zip(times, heights, strict=True)):
        kernel[:, taps.index(time), :, place - lowest] += weights[:, at * filters :][:, :filters]
    bias = fields.vector("BiasParams", outputs)

    def compute(emit: Emitter, blocks: Columns) -> Columns:
        frames = split(emit, blocks, height * filters, len(taps))
        x = emit.reshape(join(emit, frames), [0, len(taps), height, filters])
        x = emit.reshape(emit.transpose(x, (0, 1, 3, 2)), [0, len(taps) * filters, height])
        if lowest > 0 or overhang < 0:
            x = emit.cut(x, max(lowest, 0), height + min(overhang, 0), axis=2)
        pads = (max(-lowest, 0), max(overhang, 0))
        y = emit("Conv", x, kernel.reshape(outputs, -1, reach), bias, strides=(stride,), pads=pads)
        return [emit.reshape(emit.transpose(y, (0, 2, 1)), [0, new_height * outputs])]

    optional = frozenset(taps).difference(fields.integers("RequiredTimeOffsets"))
    return Component(height * filters, new_height * outputs, compute, taps, optional)


def _activation(op_type: str, fields: Fields) -> Component:
    return _whole(fields.size("Dim"), fields.size("Dim"), lambda emit, x: emit(op_type, x))


_reads("RectifiedLinear")(partial(_activation, "Relu"))
for _op_type in ("Sigmoid", "Tanh", "Softmax", "LogSoftmax"):
    _reads(_op_type)(partial(_activation, _op_type))


def _scaling(fields: Fields, scale: float) -> Component:
    return Component(fields.size("Dim"), fields.size("Dim"), lambda emit, x: scaled(emit, x, scale))


@_reads("NoOp", "GeneralDropout", "SpecAugmentTimeMask", "ClipGradient", "BackpropTruncation")
def _training_aid(fields: Fields) -> Component:
    return _scaling(fields, fields.real("Scale", 1))


@_reads("Dropout")
def _dropout(fields: Fields) -> Component:
    return _scaling(fields, 1 - fields.real("DropoutProportion"))


@_reads("DropoutMask")
def _dropout_mask(fields: Fields) -> Component:
    kept = 1 if fields.flag("Continuous") else 1 - fields.real("DropoutProportion")
    dim = fields.size("OutputDim")
    return Component(0, dim, lambda emit, _: [filled(kept, dim)])


def _per_element(fields: Fields, **steps: Array) -> Component:
    """Applies each operator in turn, with its vector repeated up to `<Dim>`."""
    dim = fields.size("Dim", len(next(iter(steps.values()))))
    copies = {op_type: _ratio(fields, dim, len(vector)) for op_type, vector in steps.items()}

    def compute(emit: Emitter, x: Value) -> Value:
        for op_type, vector in steps.items():
            x = emit(op_type, x, np.tile(vector, copies[op_type]))
        return x

    return _whole(dim, dim, compute)


@_reads("BatchNorm")
def _batch_norm(fields: Fields) -> Component:
    if fields.real("Count") <= 0:
        raise ModelError(
            f"{fields.owner} at byte {fields.offset} has no statistics.\n  "
            "Kaldi would make up random ones. Use a model that has been trained."
        )
    block = fields.size("BlockDim")
    variance = np.maximum(fields.vector("StatsVar", block).astype(np.float64), 0)
    scale = fields.real("TargetRms") / np.sqrt(variance + fields.real("Epsilon"))
    return _per_element(fields, Mul=scale, Add=-scale * fields.vector("StatsMean", block))


@_reads("PerElementScale", "NaturalGradientPerElementScale", "FixedScale")
def _scales(fields: Fields) -> Component:
    return _per_element(fields, Mul=fields.vector("Scales" if fields.has("Scales") else "Params"))


@_reads("PerElementOffset", "FixedBias")
def _offsets(fields: Fields) -> Component:
    return _per_element(fields, Add=fields.vector("Bias" if fields.has("Bias") else "Offsets"))


@_reads("ScaleAndOffset")
def _scale_and_offset(fields: Fields) -> Component:
    scales = fields.vector("Scales")
    scales = np.where(scales < 0, -1, 1) * np.maximum(abs(scales), _SMALLEST_SCALE)
    return _per_element(fields, Mul=scales, Add=fields.vector("Offsets", len(scales)))


@_reads("Normalize")
def _normalize(fields: Fields) -> Component:
    dim = fields.size("Dim" if fields.has("Dim") else "InputDim")
    block, rms = fields.size("BlockDim", dim), fields.real("TargetRms", 1)
    groups, adds_log = _ratio(fields, dim, block), fields.flag("AddLogStddev")
    if not 1 / LARGEST_DIM < rms < LARGEST_DIM:
        fields.fail(f"has {rms} as <TargetRms>")

    def compute(emit: Emitter, x: Value) -> Value:
        x = emit.reshape(x, [0, groups, block]) if groups > 1 else x
        power = emit("Mul", emit("ReduceMean", emit("Mul", x, x), [-1]), rms**-2.0)
        norm = emit("Sqrt", emit("Max", power, _NORM_FLOOR))
        y = emit("Div", x, norm)
        if adds_log:
            y = emit("Concat", y, emit("Add", emit("Log", norm), math.log(rms)), axis=-1)
        return emit.reshape(y, [0, dim + groups * adds_log]) if groups > 1 else y

    return _whole(dim, dim + groups * adds_log, compute)


@_reads("Permute")
def _permute(fields: Fields) -> Component:
    order = fields.integers("ColumnMap")
    if sorted(order) != list(range(len(order))):
        fields.fail("has a <ColumnMap> that is no permutation")
    return _whole(len(order), len(order), lambda emit, x: emit("Gather", x, order, axis=1))


def _across_blocks(fields: Fields, op_type: str) -> Component:
    inputs, outputs = fields.size("InputDim"), fields.size("OutputDim")
    count, scale = _ratio(fields, inputs, outputs), fields.real("Scale", 1)

    def compute(emit: Emitter, x: Columns) -> Columns:
        return scaled(emit, [reduce(partial(emit, op_type), split(emit, x, outputs, count))], scale)

    return Component(inputs, outputs, compute)


_reads("ElementwiseProduct")(partial(_across_blocks, op_type="Mul"))
_reads("SumBlock")(partial(_across_blocks, op_type="Add"))


@_reads("Pnorm")
def _two_norm(fields: Fields) -> Component:
    inputs, outputs = fields.size("InputDim"), fields.size("OutputDim")
    shape = [0, outputs, _ratio(fields, inputs, outputs)]
    return _whole(
        inputs, outputs, lambda emit, x: emit("ReduceL2", emit.reshape(x, shape), [2], keepdims=0)
    )


@_reads("LstmNonlinearity")
def _lstm(fields: Fields) -> Component:
    """The cell and the output, from the four gates' inputs, the last cell and perhaps 3 masks."""
    peepholes, masks = fields.matrix("Params"), 3 * fields.flag("UseDropout")
    rows, cells = peepholes.shape
    if rows != 3:
        fields.fail(f"has {rows} rows of peepholes, but needs 3")

    def compute(emit: Emitter, x: Columns) -> Columns:
        enter, forget, new, leave, last = split(emit, x, cells, 5)
        scales = split(emit, columns(emit, x, 5 * cells, masks), 1, masks)

        def gate(index: int, part: Value, cell: Value) -> Value:
            opening = emit("Sigmoid", emit("Add", part, emit("Mul", cell, peepholes[index])))
            return emit("Mul", opening, scales[index]) if scales else opening

        added = emit("Mul", gate(0, enter, last), emit("Tanh", new))
        cell = emit("Add", emit("Mul", gate(1, forget, last), last), added)
        return [cell, emit("Mul", gate(2, leave, cell), emit("Tanh", cell))]

    return Component(5 * cells + masks, 2 * cells, compute)
