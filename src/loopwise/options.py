"""The keyword options, which mean the same wherever they apply."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from loopwise.errors import OptionError, quoted, suggestion

Shapes: TypeAlias = Mapping[str, Sequence[int | str | None]]
Names: TypeAlias = Iterable[str] | str | None
CycleDetection: TypeAlias = Literal["incremental", "fast", "full"]
Precision: TypeAlias = Literal["float32", "bfloat16"]
CacheOption: TypeAlias = bool | str | os.PathLike[str]

IMPORTED_AT = time.time_ns()  # Before any pass. The cache distrusts source that is newer.


@dataclass(frozen=True, slots=True)
class Options:
    shapes: Shapes = field(default_factory=dict)
    constants: Mapping[str, Any] = field(default_factory=dict)
    skip: frozenset[str] = frozenset()
    preserve: frozenset[str] = frozenset()
    flushes_denormals: bool = False  # Streams do where it cannot show, so that silence is fast.
    cycle_detection: CycleDetection = "incremental"
    threads: int | None = None  # An upper limit.
    seed: int | None = None
    as_of: int | None = None  # A version of pickles. Passes that came later are then left out.
    cache: bool | str = False  # Whether to use the disk cache, or its folder.
    inputs: tuple[str, ...] = ()  # The values at which the model is cut.
    outputs: tuple[str, ...] = ()
    precision: Precision = "float32"  # To which products may round their operands.

    @staticmethod
    def of(
        shapes: Shapes | None = None,
        constants: Mapping[str, Any] | None = None,
        skip: Names = None,
        preserve: Names = None,
        threads: int | None = None,
        cycle_detection: CycleDetection = "incremental",
        seed: int | None = None,
        cache: CacheOption = False,
        *,
        inputs: Names = None,
        outputs: Names = None,
        precision: Precision = "float32",
    ) -> "Options":
        """Copies what the caller gave, and adds what the environment says."""
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise OptionError(f"`threads` must be 1 or more, or None; it is {threads!r}.")
        if seed is not None and not isinstance(seed, int | np.integer):
            raise OptionError(f"`seed` must be an integer or None; it is {seed!r}.")
        if not isinstance(cache, bool | str | os.PathLike):
            raise OptionError(f"`cache` must be True, False or a folder; it is {cache!r}.")
        _require_choice("cycle_detection", cycle_detection, get_args(CycleDetection))
        _require_choice("precision", precision, get_args(Precision))
        try:
            return Options(
                {name: tuple(shape) for name, shape in (shapes or {}).items()},
                {name: np.array(value) for name, value in (constants or {}).items()},
                _pass_names(skip) | _pass_names(os.environ.get("LOOPWISE_SKIP")),
                frozenset([preserve] if isinstance(preserve, str) else preserve or ()),
                cycle_detection=cycle_detection,
                threads=threads,
                seed=None if seed is None else int(seed),
                cache=cache if isinstance(cache, bool) else os.fsdecode(cache),
                inputs=_value_names(inputs, "inputs"),
                outputs=_value_names(outputs, "outputs"),
                precision=precision,
            )
        except (AttributeError, TypeError, ValueError) as error:
            raise OptionError(
                f"Cannot read the options: {error}.\n  They look like "
                'shapes={"x": [1, 80, "T"]}, constants={"sr": 16000} and skip={"fuse"}.'
            ) from error

    def applied(self) -> "Options":
        """The options for a graph that has already been cut and narrowed."""
        return replace(self, shapes={}, constants={}, inputs=(), outputs=())

    def runs(self, name: str) -> bool:
        return name not in self.skip and "all" not in self.skip

    def require_known_passes(self, known: Sequence[str]) -> None:
        for name in sorted(self.skip.difference(known, ["all"])):
            raise OptionError(
                f'Cannot skip "{name}": there is no such pass or rule.{suggestion(name, known)}\n'
                f"  There are {quoted(known)}."
            )


def _require_choice(option: str, given: object, choices: Sequence[str]) -> None:
    if not isinstance(given, str) or given not in choices:
        raise OptionError(
            f"`{option}` must be one of {quoted(choices)}; it is {given!r}."
            + suggestion(str(given), choices)
        )


def _value_names(names: Names, option: str) -> tuple[str, ...]:
    listed: list[Any] = [] if names is None else [names]
    if isinstance(names, Iterable) and not isinstance(names, str | Mapping):
        listed = sorted(names, key=str) if isinstance(names, set | frozenset) else list(names)
    if not all(isinstance(name, str) for name in listed):
        raise OptionError(f'`{option}` must be names of values, like ["x"]; it is {names!r}.')
    return tuple(dict.fromkeys(listed))


def _pass_names(names: Names) -> frozenset[str]:
    given = names.split(",") if isinstance(names, str) else names or ()
    return frozenset(name.strip() for name in given) - {""}
