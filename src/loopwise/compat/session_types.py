"""What a session says of its model."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class NodeArg:
    """An input or output. A dimension is a size, a name or None; an unknown rank gives []."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True, slots=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]
