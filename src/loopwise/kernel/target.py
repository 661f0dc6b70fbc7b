"""What the compiler needs to know of a processor."""

from dataclasses import dataclass

# Kernels may read, and ignore, this far beyond either end of the arena and of the weights.
SLACK_BYTES = 512
ALIGNMENT = 64


@dataclass(frozen=True, slots=True)
class Target:
    name: str
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
