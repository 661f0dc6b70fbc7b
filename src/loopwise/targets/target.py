"""`Target`: all that the compiler knows of a machine. Callers read its facts, never its names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

ALIGNMENT = 64
CHAINS = 8  # Independent sums that keep the multiply-add pipelines full.
NEAR_STRIDE = 4  # Up to here, a strided access is a wide one and a shuffle.
PARTS_PER_THREAD = 2  # Shared work is cut finer than the threads, since some of them start late.

ObjectFormat: TypeAlias = Literal["elf", "macho", "coff"]
# The result's type, the name, and each argument's type and text, as LLVM writes them.
Intrinsic: TypeAlias = tuple[str, str, Sequence[tuple[str, str]]]


class Caches(NamedTuple):
    """The bytes of data that each level holds for one core."""

    l1: int
    l2: int
    l3: int


# Exports are tuned to these, and so is a machine that does not state its own.
TYPICAL_CACHES = Caches(48 << 10, 1 << 20, 32 << 20)


class FloatMode(NamedTuple):
    """The register that holds rounding and the treatment of denormals."""

    functions: str  # LLVM text that defines `i64 @mode.get()` and `void @mode.set(i64)`.
    flushing_bits: int  # With these set, denormals are read and written as zero.


class DotProduct(NamedTuple):
    """An instruction that adds products of narrow integers to each 32-bit lane."""

    operands: Literal["u8*i8", "i8*i8", "i16*i16"]
    lanes: int
    intrinsic: str
    feature: str | None = None  # The one that it needs, beyond vectors of that width.


@dataclass(frozen=True, slots=True, eq=False)
class Architecture:
    """What all the processors of one instruction set share."""

    pointer_bytes: int
    float_mode: FloatMode
    clock: Intrinsic  # Reads a steady counter that is open to user code.
    barrier: Intrinsic  # Waits until all earlier instructions are done.
    dot_products: Sequence[DotProduct]  # The best first.
    # Where LLVM calls a library to convert float16: the type in which it passes one.
    half_arguments: Mapping[ObjectFormat, str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Target:
    name: str  # As users give it.
    description: str
    architecture: Architecture
    triple: str
    cpu: str
    features: str = ""  # As LLVM lists them.
    object_format: ObjectFormat = "elf"
    vector_bytes: int
    registers: int
    converts_halves: bool = True  # One instruction widens a vector of float16.
    nibble_lookup: str | None = None  # Picks one of 16 floats by the low bits of each lane.
    caches: Caches = TYPICAL_CACHES
    cores: int = 1
    # Gives LLVM text that defines `i1 @export.has_features()`, and attributes #1 for code that
    # any processor of the architecture runs. None if the target cannot be exported.
    processor_check: Callable[[], str] | None = None

    def dot_product(self, lanes: int) -> DotProduct | None:
        present = {None, *self.features.split(",")}
        candidates = self.architecture.dot_products
        return next((d for d in candidates if d.lanes == lanes and d.feature in present), None)
