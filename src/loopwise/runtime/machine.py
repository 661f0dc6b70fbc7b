"""LLVM itself: from its text form to an object file, and from that to callable code."""

import ctypes
import itertools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import llvmlite.binding as llvm

from loopwise.errors import UnsupportedError
from loopwise.runtime.forking import await_before_fork
from loopwise.runtime.locking import locked
from loopwise.runtime.system import system
from loopwise.targets.target import Target

_LIBRARIES_PER_LINKER = 8
_MOST_WRITERS = 6  # Python writes text no faster than this many can take it.

_lock = threading.RLock()
_llvmlite_lock = llvm.ffi.lib._lock._lock  # Each of its calls takes this, even in destructors.
_serials = itertools.count()
await_before_fork(_lock)
await_before_fork(_llvmlite_lock)


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def llvm_version() -> tuple[int, ...]:
    return tuple(llvm.llvm_version_info)


def target_machine(target: Target) -> Any:
    _initialize()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc=target.relocation, codemodel=target.code_model
    )


def optimized(text: str, machine: Any) -> Any:
    """The vector code is explicit, so all that it needs is its variables put in registers."""
    context = llvm.create_context()
    module = llvm.parse_assembly(text, context)
    # In a garbage cycle, such as a traceback's, the context could be freed first: that crashes.
    weakref.finalize(module, id, context)
    module.data_layout = str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


_parsing_machine = cache(target_machine)


def parse(text: str, target: Target) -> Any:
    """A module for an `ObjectWriter`. It has a context of its own, so any thread may take it."""
    return locked(_lock, lambda: optimized(text, _parsing_machine(target)), _llvmlite_lock)


def _unlocked(name: str, kind: Callable[..., Any]) -> Any:
    """A function of llvmlite's library, without the lock that lets only one thread into LLVM."""
    function = getattr(llvm.ffi.lib, name)._cfn
    return kind(function.restype, *function.argtypes)(ctypes.cast(function, ctypes.c_void_p).value)


_emit = _unlocked("LLVMPY_TargetMachineEmitToMemory", ctypes.CFUNCTYPE)
# These are brief, so they keep the GIL: getting it back from a busy thread takes milliseconds.
_buffer_start = _unlocked("LLVMPY_GetBufferStart", ctypes.PYFUNCTYPE)
_buffer_size = _unlocked("LLVMPY_GetBufferSize", ctypes.PYFUNCTYPE)
_free_buffer = _unlocked("LLVMPY_DisposeMemoryBuffer", ctypes.PYFUNCTYPE)


class ObjectWriter:
    """Selects instructions for one module at a time. Each has its own machines, so all may run."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._machine = cache(target_machine)
        await_before_fork(self._lock)

    def write(self, module: Any, target: Target) -> bytes:
        def emit() -> bytes:
            message = ctypes.c_char_p()
            buffer = _emit(self._machine(target), module, True, message)
            if not buffer:
                raise RuntimeError(f"LLVM gave no code: {message.value!r}")
            try:
                return ctypes.string_at(_buffer_start(buffer), _buffer_size(buffer))
            finally:
                _free_buffer(buffer)

        return locked(self._lock, emit, _llvmlite_lock)


WRITERS = tuple(ObjectWriter() for _ in range(_MOST_WRITERS))


def assemble(text: str, target: Target) -> bytes:
    return WRITERS[0].write(parse(text, target), target)


def _link(builder: Any) -> Any:
    generation, number = divmod(next(_serials), _LIBRARIES_PER_LINKER)
    try:
        return builder.link(_linker(generation), f"library{number}")
    except RuntimeError as error:
        raise UnsupportedError(
            f"Cannot load the compiled code into this process: {error}\n  It needs executable "
            "memory and the C library; LLVM has printed any symbol that it lacks.\n  "
            "Allow this program to run code that it generates, or use `export`."
        ) from error


@lru_cache(1)
def _linker(generation: int) -> Any:
    """A linker keeps a record of each library for as long as it lives, so linkers take turns.

    Each library holds its linker alive, from inside llvmlite.
    """
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=system.HAS_JIT_LINK)


class Library:
    """Object files, linked into this process. Their code is unloaded when this is collected."""

    def __init__(
        self,
        objects: bytes | Sequence[bytes],
        exports: Sequence[str],
        imports: Mapping[str, int] | None = None,
    ) -> None:
        builder = llvm.JITLibraryBuilder()
        for code in [objects] if isinstance(objects, bytes) else objects:
            builder.add_object_img(code)
        builder.add_current_process()
        for name in exports:
            builder.export_symbol(name)
        for name, address in {**system.c_functions(), **(imports or {})}.items():
            builder.import_symbol(name, address)
        self._tracker = locked(_lock, lambda: _link(builder), _llvmlite_lock)
        self.addresses: dict[str, int] = {name: self._tracker[name] for name in exports}
