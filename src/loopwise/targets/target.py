"""`Target`: all that the compiler knows of a machine. Callers read its facts, never its names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

ALIGNMENT = 64
CHAINS = 8  # Independent sums that keep the multiply-add pipelines full.
NEAR_STRIDE = 4  # Up to here, a strided access is a wide one and a shuffle.
PARTS_PER_THREAD = 2  # Shared work is cut finer than the threads, since some of them start late.

ObjectFormat: TypeAlias = Literal["elf", "macho", "coff"]
# One step of a contraction. All but "fma" take the factors side by side in a 32-bit word, and add
# up their products. "short" takes bytes as "u8*i8" does, and keeps a sum in each half of the word.
Product: TypeAlias = Literal["fma", "u8*i8", "i8*i8", "i16*i16", "bf16*bf16", "short"]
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
    """An instruction that adds products of narrow numbers to each 32-bit lane."""

    product: Product
    lanes: int
    intrinsic: str
    feature: str | None = None  # The one that it needs, beyond vectors of that width.
    is_by_halves: bool = False  # It multiplies one half of each word, and so is used twice.


@dataclass(frozen=True, slots=True, eq=False)
class Architecture:
    """What all the processors of one instruction set share."""

    pointer_bytes: int
    float_mode: FloatMode
    clock: Intrinsic  # Reads a steady counter that is open to user code.
    barrier: Intrinsic  # Waits until all earlier instructions are done.
    dot_products: Sequence[DotProduct]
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
    relocation: Literal["pic", "static"] = "pic"
    code_model: Literal["small", "large"] = "small"
    vector_bytes: int
    registers: int
    converts_halves: bool = True  # One instruction widens a vector of float16.
    nibble_lookup: str | None = None  # Picks one of 16 floats by the low bits of each lane.
    caches: Caches = TYPICAL_CACHES
    cores: int = 1
    # Gives LLVM text that defines `i1 @export.has_features()`, and attributes #1 for code that
    # any processor of the architecture runs. None if the target cannot be exported.
    processor_check: Callable[[], str] | None = None

    def dot_product(self, product: Product, lanes: int | None = None) -> DotProduct | None:
        """The instruction for `product`, by default on whole vectors."""
        wanted = product, lanes or self.vector_bytes // 4
        present = {None, *self.features.split(",")}
        candidates = (each for each in self.architecture.dot_products if each.feature in present)
        return next((each for each in candidates if (each.product, each.lanes) == wanted), None)

    @property
    def byte_product(self) -> Product:
        """The quickest way to multiply any bytes exactly."""
        quads: tuple[Product, ...] = ("u8*i8", "i8*i8")
        return next(filter(self.dot_product, quads), "i16*i16")
