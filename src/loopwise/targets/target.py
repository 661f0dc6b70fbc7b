"""What the compiler needs to know of a processor."""

from dataclasses import dataclass

ALIGNMENT = 64
CHAINS = 8  # Independent sums that keep the multiply-add pipelines full.
NEAR_STRIDE = 4  # Up to here, a strided access is a wide one and a shuffle.


@dataclass(frozen=True, slots=True)
class Target:
    name: str
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int

    @property
    def converts_halves(self) -> bool:
        """Whether one instruction widens a vector of float16."""
        return self.name != "sse"
