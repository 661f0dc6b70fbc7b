"""Chooses how each product holds its weights, and where it widens them.

    sum(x[k] * (float(codes[k, n]) * scales[n]))    =>    sum(x[k] * narrow[k, n]) * scales[n]

`narrow` is one load of float32 to the passes that follow, and `packing.py` gives it its few bits.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from loopwise.graph import Array, Symbol, dims
from loopwise.graph.types import FLOAT32, INT32
from loopwise.kernel.interpret import interpret, is_constant, tabulate
from loopwise.kernel.program import Command, Kernel, blocks, kernels
from loopwise.kernel.scalar import Apply, Const, Reduce, Scalar, apply, as_scalar, transform, walk
from loopwise.kernel.small_weights import from_bfloat16, narrow_load
from loopwise.kernel.tensors import (
    Buffer,
    Load,
    Role,
    dependencies,
    extent,
    reductions,
    substitute,
)
from loopwise.runtime.mapping import release_sources
from loopwise.runtime.weights import LEAST_SHARED
from loopwise.schedule.estimates import Estimate
from loopwise.schedule.loop_nest import split_quotients
from loopwise.schedule.tiling.formats import (
    BFLOAT16,
    BYTE_PAIRS,
    FLOAT16,
    INT4,
    INT8,
    Format,
    Narrow,
)
from loopwise.schedule.tiling.packing import is_packable
from loopwise.schedule.tiling.reuse import weight_bytes
from loopwise.targets.target import Target

_LEAST_HALVED = 2 / 3  # Of the L1 cache. Smaller weights stay in it.
_FEW_USES = 4  # Of each weight. Up to here, a product waits for its weights.
_SOME_USES = 64  # The same for weights beyond the caches, and for bytes, which should stay bytes.
_MANY_USES = 256  # From here, it pays to widen them once in each run, ahead of the product.
_STAGED_SHARE = 1 / 2  # Of the L2 cache, for weights that are widened so.
_ROUND_STEPS = 256  # Weights that are whole multiples of one over this were chosen, not trained.
_SAMPLE = 256
_SLAB = 1 << 18


def choose_widening(commands: list[Command], estimate: Estimate, target: Target) -> None:
    is_far = weight_bytes(kernels(commands)) > target.caches.l3
    _Widener(estimate, target, is_far).visit(commands)


class _Widener:
    def __init__(self, estimate: Estimate, target: Target, is_far: bool) -> None:
        self.estimate, self.target, self.is_far = estimate, target, is_far
        self.halved: dict[Buffer, Narrow | None] = {}
        self.rows: dict[Buffer, Callable[[Load], Scalar] | None] = {}

    def visit(self, commands: list[Command]) -> None:
        result: list[Command] = []
        for command in commands:
            for block in blocks(command):
                self.visit(block)
            if isinstance(command, Kernel):
                stages: list[Command] = []
                self.narrow_products(command, stages)
                self.narrow_tables(command)
                result += stages
            result.append(command)
        commands[:] = result

    def narrow_products(self, kernel: Kernel, stages: list[Command]) -> None:
        def change(fold: Reduce) -> Scalar:
            if not fold.is_contraction or (
                fold.args[0].dtype != FLOAT32 and fold.product != "i16*i16"
            ):
                return fold
            pair = [self.operand(kernel, fold, each, stages) for each in fold.args]
            (left, first), (right, second) = pair
            if (left, right) == fold.args:
                return fold
            # Code generation looks for weights in the second place.
            is_swapped = left is not fold.args[0] and right is fold.args[1]
            result = fold.rebuilt((right, left) if is_swapped else (left, right))
            for scale in filter(None, (first, second)):
                result *= scale
            return result

        if any(root.reductions for root in kernel.values):
            kernel.values = transform(kernel.values, Reduce, change)
        if any(fold.product == "bf16*bf16" for fold in reductions(kernel.values)):
            kernel.values = transform(kernel.values, Apply, _by_reciprocal)

    def operand(
        self, kernel: Kernel, fold: Reduce, weights: Scalar, stages: list[Command]
    ) -> tuple[Scalar, Scalar | None]:
        """What the product reads in the place of `weights`, and the factor for its sum."""
        main = weights if isinstance(weights, Load) else narrow_load(weights)
        axes = (*kernel.loops, *fold.axes)
        if main is None or not is_packable(main, axes):
            return weights, None
        needs = dependencies([weights])
        used = [axis for axis in axes if axis in needs[weights]]
        uses = dims.product(extent(axis) for axis in kernel.loops if axis not in used)
        if main is weights:
            is_roomy = self.is_far or fold.product == "i16*i16"
            waits = self.estimate(uses) < _SOME_USES if is_roomy else dims.at_most(uses, _FEW_USES)
            # Code for any number of rows shares its weights with that for a single one.
            waits |= self.is_far and not isinstance(uses, int)
            narrow = waits and self.halve(main.buffer)
            return Load(narrow, main.index) if narrow else weights, None
        if not is_constant(weights, used):
            return weights, None
        room = _STAGED_SHARE * self.target.caches.l2 / FLOAT32.itemsize
        is_cached = self.estimate.volume(map(extent, used)) <= room
        if is_cached and self.estimate(uses) >= _MANY_USES and kernel.guard is None:
            return _staged(kernel, _with_narrow_load(weights, main), used, stages), None
        core, scale = _without_scale(weights, main, used)
        core = _with_narrow_load(core, main)
        if scale is None or dependencies([scale])[scale].isdisjoint(fold.axes):
            return core, scale
        return apply("scale", core, scale), None

    def halve(self, buffer: Buffer) -> Narrow | None:
        """Half the bytes, for weights that lose nothing by it."""
        if buffer not in self.halved:
            self.halved[buffer], data = None, buffer.data
            assert data is not None
            usable = [BFLOAT16, BYTE_PAIRS]
            usable = [FLOAT16, *usable] if self.target.converts_halves else usable
            if data.nbytes >= _LEAST_HALVED * self.target.caches.l1:
                forms = (each for each in usable if each.wide == data.dtype and _fits(data, each))
                if form := next(forms, None):
                    self.halved[buffer] = Narrow(data, form, form.encode)
        return self.halved[buffer]

    def narrow_tables(self, kernel: Kernel) -> None:
        """Tables whose rows are picked by data, such as embeddings."""

        def change(load: Load) -> Scalar:
            if not load.args or load.data is None or load.data.nbytes < LEAST_SHARED:
                return load
            if load.buffer not in self.rows:
                self.rows[load.buffer] = self.narrow_reader(load.buffer, load.data)
            read = self.rows[load.buffer]
            return read(load) if read and not isinstance(load.index[-1], Scalar) else load

        if any(load.args and load.data is not None for load in kernel.reads):
            kernel.change_loads(change)
            if not kernel.ordered:
                split_quotients(kernel)

    def narrow_reader(self, buffer: Buffer, data: Array) -> Callable[[Load], Scalar] | None:
        if data.dtype == FLOAT32 and (narrow := self.halve(buffer)):
            halves = Buffer.constant(narrow.encode(data))
            release_sources()
            widen = from_bfloat16 if narrow.format is BFLOAT16 else lambda x: x.to(FLOAT32)
            return lambda load: widen(Load(halves, load.index))
        if data.dtype.kind not in "iu" or data.itemsize > 1 or data.shape[-1] % 2:
            return None
        if int(data.max()) - (least := int(data.min())) > 15:
            return None
        # The two halves of a row share its bytes, so that each is read in whole vectors.
        low, high = ((half - least).view(np.uint8) for half in np.split(data, 2, -1))
        pairs, length = Buffer.constant(low | high << 4), low.shape[-1]

        def read(load: Load) -> Scalar:
            at = load.position[-1]
            pair = Load(pairs, (*load.index[:-1], at % length)).to(INT32)
            return ((pair >> as_scalar(at // length * 4, INT32) & 15) + least).to(load.dtype)

        return read


def _by_reciprocal(node: Apply) -> Scalar:
    """A division costs half as much as a short sum of bfloat16, whose last bit means nothing."""
    match node.op, node.args:
        case "div", (Reduce(product="bf16*bf16") as total, Const(value=divisor)):
            return total * (1 / divisor) if 2.0**-64 < abs(divisor) < 2.0**64 else node
    return node


def _fits(data: Array, form: Format) -> bool:
    """Whether `form` holds every element as it is. Most weights fail among the first few."""
    flags: list[np._NDIterFlagsKind] = ["external_loop", "buffered"]
    with np.errstate(over="ignore"):
        if not form.is_exact(np.asarray(data.flat[:_SAMPLE])):
            return False
        result = all(form.is_exact(np.asarray(s)) for s in np.nditer(data, flags, buffersize=_SLAB))
    release_sources()
    return result


def _staged(kernel: Kernel, weights: Scalar, used: Sequence[Symbol], stages: list[Command]) -> Load:
    """A load from scratch, which a further kernel among `stages` fills with `weights`."""
    own = tuple(Symbol("i", extent(axis)) for axis in used)
    origins = kernel.origins[:1]
    wide = Buffer(FLOAT32, tuple(map(extent, used)), Role.SCRATCH, origins[0])
    values = substitute([weights], dict(zip(used, own, strict=True)))
    stages.append(Kernel(own, [Load(wide, own)], values, origins))
    return Load(wide, tuple(used))


def _without_scale(
    weights: Scalar, main: Load, used: Sequence[Symbol]
) -> tuple[Scalar, Scalar | None]:
    """`weights` as two factors, of which the second may as well multiply a sum."""
    core, scale = weights, None
    while isinstance(core, Apply) and core.op == "mul":
        core, factor = sorted(core.args, key=lambda arg: main not in walk([arg]))
        if main in walk([factor]):
            return weights, None
        scale = factor if scale is None else scale * factor
    if scale is None:
        return weights, None
    needs = dependencies([scale])[scale]
    scales = tabulate(scale, [axis for axis in used if axis in needs])
    if not np.isfinite(scales).all():
        return weights, None
    # Products of round weights with whole numbers are exact, and must stay so.
    picks = np.random.default_rng(0).integers(1 << 30, size=(len(used), _SAMPLE))
    sample = interpret(weights, {a: at % extent(a) for a, at in zip(used, picks, strict=True)})
    is_round = not (sample * _ROUND_STEPS % 1).any()
    return (weights, None) if is_round and (np.frexp(scales)[0] != 0.5).any() else (core, scale)


def _with_narrow_load(formula: Scalar, main: Load) -> Scalar:
    """`formula` with one load from a `Narrow` for `main` and the conversions that follow it."""
    formula = transform([formula], Apply, _subtracted_as_floats)[0]
    only_main = (n for n in walk([formula]) if {main} == set(filter(_is_load, walk([n]))))
    for node in reversed([each for each in only_main if each.dtype == FLOAT32]):
        if narrow := _as_narrow(node, main):
            return transform([_replaced(formula, node, narrow)], Apply, _one_offset)[0]
    return formula


def _is_load(node: Scalar) -> bool:
    return isinstance(node, Load)


def _replaced(root: Scalar, old: Scalar, new: Scalar) -> Scalar:
    if root is old or old not in walk([root]):
        return new if root is old else root
    return root.rebuilt(tuple(_replaced(arg, old, new) for arg in root.args))


def _subtracted_as_floats(node: Apply) -> Scalar:
    """`float(code - zero)` is `float(code) - float(zero)`, since bytes are exact in float32."""
    (inner, *_) = node.args
    if node.op == "cast" and node.dtype == FLOAT32 and isinstance(inner, Apply):
        sides = [a.args[0] if isinstance(a, Apply) and a.op == "cast" else a for a in inner.args]
        if inner.op == "sub" and inner.dtype == INT32 and all(s.dtype.itemsize == 1 for s in sides):
            return sides[0].to(FLOAT32) - sides[1].to(FLOAT32)
    return node


def _one_offset(node: Apply) -> Scalar:
    """`(code + 8) - zero` is `code - (zero - 8)`, where both are small integers."""
    match node.op, node.args:
        case "sub", (Apply(op="add", args=(Load() as code, Const() as offset)), Apply() as zero):
            is_whole = zero.op == "cast" and zero.args[0].dtype.itemsize == 1
            if is_whole and isinstance(code.tensor, Narrow):
                return code - (zero - offset)
    return node


def _as_narrow(node: Scalar, main: Load) -> Scalar | None:
    """`node`, which is a function of `main` alone, by the fewest bits that hold all its values."""
    data = main.data
    assert data is not None
    if data.itemsize == 2:
        patterns = np.arange(1 << 16, dtype=np.uint16)
        values = interpret(node, {}, {main: patterns.view(data.dtype)})
        for form in (FLOAT16, BFLOAT16):
            if np.array_equal(values, form.decode(patterns), equal_nan=True):
                return Load(Narrow(data, form, lambda raw: raw.view(form.dtype)), main.index)  # noqa: B023
        return None
    if data.dtype.kind not in "iu":
        return None
    raw = np.arange(int(data.min()), int(data.max()) + 1).astype(data.dtype)
    values = interpret(node, {}, {main: raw})
    release_sources()
    if not (abs(values) < 1 << 16).all() or (values % 1).any():
        return None
    least, most = int(values.min()), int(values.max())
    for form in (INT4, INT8):
        half = 1 << form.bits - 1
        if most - least < 2 * half:
            offset = 0 if -half <= least and most < half else least + half
            codes = np.zeros(256, np.int8)
            codes[raw.view(np.uint8)] = values - offset
            load = Load(Narrow(data, form, partial(_looked_up, codes)), main.index)
            return load + offset if offset else load
    return None


def _looked_up(codes: Array, raw: Array) -> Array:
    return np.frombuffer(raw.tobytes().translate(codes.tobytes()), np.int8).reshape(raw.shape)
