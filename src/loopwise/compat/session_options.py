"""ONNX Runtime's settings and module-level functions, for programs that were written for it."""

from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any, NoReturn, SupportsIndex

from loopwise.errors import OptionError, UnsupportedError

CPU_PROVIDER = "CPUExecutionProvider"

_seed: int | None = None


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class Refused:
    """A method of ONNX Runtime's that has no counterpart. Calling it says what to do instead."""

    def __init__(self, remedy: str) -> None:
        self._remedy = remedy

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = f"{owner.__name__}.{name}"

    def __call__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise UnsupportedError(f"loopwise does not have `{self._name}`.\n  {self._remedy}")


@dataclass(slots=True)
class SessionOptions:
    """Most of these tune ONNX Runtime's own engine, and have no effect on compiled code."""

    intra_op_num_threads: int = 0  # An upper limit; 0 sets none.
    optimized_model_filepath: str = ""
    enable_profiling: bool = False
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    config_entries: dict[str, str] = field(default_factory=dict)
    dimension_overrides: dict[str, int] = field(default_factory=dict)

    add_initializer = Refused("Store the value in the model, or feed it as an input.")
    add_external_initializers = Refused("Keep external data beside the model, and pass its path.")
    add_free_dimension_override_by_denotation = Refused("Use add_free_dimension_override_by_name.")
    register_custom_ops_library = Refused("Export the model with standard operators or functions.")

    @staticmethod
    def of(settings: dict[str, Any]) -> "SessionOptions":
        """The options for the settings of a pickle, in which each enumeration is a number."""
        options = SessionOptions()
        for name in settings.keys() & {each.name for each in fields(options)}:
            default, setting = getattr(options, name), settings[name]
            is_listed = isinstance(default, IntEnum) and setting in list(type(default))
            setattr(options, name, type(default)(setting) if is_listed else setting)
        return options

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self.dimension_overrides[name] = size

    def add_session_config_entry(self, key: str, value: str) -> None:
        self.config_entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self.config_entries, key)


@dataclass(slots=True)
class RunOptions:
    terminate: bool = False  # Refuses further runs; one that has begun goes on to its end.
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    config_entries: dict[str, str] = field(default_factory=dict)

    add_active_adapter = Refused("Merge the adapter into the model's weights.")

    def add_run_config_entry(self, key: str, value: str) -> None:
        self.config_entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self.config_entries, key)


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise OptionError(f'There is no configuration entry "{key}".\n  Add it before reading it.')
    return entries[key]


def get_available_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_all_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_device() -> str:
    return "CPU"


def set_seed(seed: SupportsIndex) -> None:
    """Makes the random operators of all sessions that are opened from now on repeatable."""
    global _seed
    if not isinstance(seed, SupportsIndex):
        raise OptionError(f"The seed must be an integer; it is {seed!r}.")
    _seed = seed.__index__()


def session_seed() -> int | None:
    return _seed


def set_default_logger_severity(level: int) -> None:
    """There is no log to quieten."""


def set_default_logger_verbosity(level: int) -> None:
    """There is no log to quieten."""


def disable_telemetry_events() -> None:
    """There is no telemetry."""
