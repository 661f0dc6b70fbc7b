"""`Target`: all that the compiler knows of a machine. Callers read its facts, never its names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

ALIGNMENT = 64
CHAINS = 8  # Independent sums that keep the multiply-add pipelines full.
NEAR_STRIDE = 4  # Up to here, a strided access is a wide one and a shuffle.
PARTS_PER_THREAD = 2  # Shared work is cut finer than the threads, since some of them start late.

ObjectFormat: TypeAlias = Literal["elf", "macho", "coff", "wasm"]
# By system. "none" is a microcontroller, and "web" any engine of WebAssembly. The rest use ELF.
_OBJECT_FORMATS: dict[str, ObjectFormat] = {
    "windows": "coff",
    "macos": "macho",
    "ios": "macho",
    "web": "wasm",
}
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


_FIXED_MODE = FloatMode("", 0)  # There is no such register, or denormals are never slow.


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
    triples: Mapping[str, str]  # For each system that it runs, the usual one first.
    float_mode: FloatMode = _FIXED_MODE
    # Only targets that run in this process are timed. The first reads a steady counter that is
    # open to user code, and the second waits until all earlier instructions are done.
    clock: tuple[Intrinsic, Intrinsic] | None = None
    dot_products: Sequence[DotProduct] = ()
    # Where LLVM calls a library to convert float16: the type in which it passes one.
    half_arguments: Mapping[ObjectFormat, str] = field(default_factory=dict)
    has_prefetch: bool = True
    has_unsigned_offsets: bool = False  # An access adds its own offset only if that cannot wrap.
    baseline: str = ""  # The attributes of a function that any of its processors must run.
    # Where a large frame must be touched page by page, and C libraries differ on the name of the
    # function that does so: LLVM text that defines one, `@stack.probe`.
    stack_probes: Mapping[str, str] = field(default_factory=dict)
    # Where someone must provide a stack: reads a function's assembly, and says how much it takes.
    frame_bytes: Callable[[str], int] | None = None


def _needs_no_check() -> str:
    return "define internal i1 @export.has_features() #1 { ret i1 true }"


@dataclass(frozen=True, slots=True, kw_only=True)
class Target:
    name: str  # As users give it.
    description: str
    architecture: Architecture
    system: str
    triple: str
    object_format: ObjectFormat
    cpu: str
    features: str = ""  # As LLVM lists them.
    # If its vector instructions always flush denormals: the features that do without them.
    exact_features: str | None = None
    relocation: Literal["pic", "static"] = "pic"
    code_model: Literal["small", "large"] = "small"
    vector_bytes: int
    registers: int
    loads_ahead: bool = (
        False  # Its compiler issues all loads of a loop's body before they are used.
    )
    broadcast_cycles: float = 0.5  # To load one element of a tile's row into all lanes.
    converts_halves: bool = True  # One instruction widens a vector of float16.
    has_rounding: bool = True  # One instruction rounds a float to a whole number.
    has_float64: bool = True  # Otherwise the C compiler's library does that arithmetic, slowly.
    nibble_lookup: str | None = None  # Picks one of 16 floats by the low bits of each lane.
    caches: Caches = TYPICAL_CACHES
    cores: int = 1
    # Gives LLVM text that defines `i1 @export.has_features()`.
    processor_check: Callable[[], str] = _needs_no_check
    compiler_flags: str = ""  # Those that GCC or Clang need to give code that links with it.

    @staticmethod
    def first_of(architecture: Architecture, **facts: Any) -> "Target":
        """A target on the usual system of its architecture."""
        facts |= _on(architecture, next(iter(architecture.triples)))
        return Target(architecture=architecture, **facts)

    def on(self, system: str) -> "Target":
        return replace(self, **_on(self.architecture, system))

    @property
    def function_attributes(self) -> str:
        has_probe = self.system in self.architecture.stack_probes
        return "nounwind" + ' "probe-stack"="stack.probe"' * has_probe

    @property
    def title(self) -> str:
        has_choice = len(self.architecture.triples) > 1
        return f"{self.description} on {self.system}" if has_choice else self.description

    @property
    def is_microcontroller(self) -> bool:
        return self.system == "none"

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


def _on(architecture: Architecture, system: str) -> dict[str, Any]:
    triple, object_format = architecture.triples[system], _OBJECT_FORMATS.get(system, "elf")
    return {"system": system, "triple": triple, "object_format": object_format}
