"""Names for the types of a session's inputs and outputs, where optimum imports them from."""

from typing import Any

from loopwise.compat.values import type_named


class TypeHelper:
    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        scalar: type = type_named(ort_type).type
        return scalar

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        import torch  # It is optional.

        return getattr(torch, type_named(ort_type).name)
