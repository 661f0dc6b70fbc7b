"""LLVM itself: from its text form to an object file, and from that to callable code."""

import itertools
import threading
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import llvmlite.binding as llvm

from loopwise.errors import UnsupportedError
from loopwise.runtime.forking import await_before_fork
from loopwise.runtime.locking import locked
from loopwise.targets.target import Target

_LIBRARIES_PER_LINKER = 8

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


@cache
def target_machine(target: Target) -> Any:
    _initialize()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )


def optimized(text: str, machine: Any) -> Any:
    """The vector code is explicit, so all that it needs is its variables put in registers."""
    module = llvm.parse_assembly(text, llvm.create_context())
    module.data_layout = str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def assemble(text: str, target: Target) -> bytes:
    def emit() -> bytes:
        machine = target_machine(target)
        return bytes(machine.emit_object(optimized(text, machine)))

    return locked(_lock, emit, _llvmlite_lock)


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
    return llvm.create_lljit_compiler(use_jit_link=True)


class Library:
    """An object file in this process. Its code is unloaded when this is collected."""

    def __init__(
        self, code: bytes, exports: Sequence[str], imports: Mapping[str, int] | None = None
    ) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        self._tracker = locked(_lock, lambda: _link(builder), _llvmlite_lock)
        self.addresses: dict[str, int] = {name: self._tracker[name] for name in exports}
