"""Builds exports for other machines, and runs them in emulators."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror", "-Wl,--fatal-warnings"]
HERE = Path(__file__).parent


class Refused(AssertionError):
    """A program gave one of the messages of an export."""


class Platform(NamedTuple):
    target: str | None
    system: str | None
    compiler: list[str]
    emulator: list[str]
    most_bytes: int = 2**31  # Of flash, and of RAM.

    @property
    def keywords(self):
        return {"target": self.target, "system": self.system}

    def holds(self, written):
        return max(written.flash_bytes or 0, written.memory_bytes) <= self.most_bytes

    @property
    def missing(self):
        return [each for each in self.compiler[:1] + self.emulator[:1] if not shutil.which(each)]


def _board(target, machine, flash, ram, megabytes):
    memory = {"flash": flash, "ram": ram, "flash_size": megabytes << 20, "ram_size": 4 << 20}
    compiler = [
        *("arm-none-eabi-gcc", f"-mcpu={target}", "-mfloat-abi=hard", "-DWITH_FILES"),
        *("--specs=picolibc.specs", "--oslib=semihost", "--crt0=semihost"),
        *(f"-Wl,--defsym=__{name}={place}" for name, place in memory.items()),
        *("-Wl,--defsym=__stack_size=65536", "-Wl,--section-start=.boot=0", "-Wl,-u,boot"),
        str(HERE / "boot.c"),
    ]
    quiet = "-display", "none", "-serial", "none", "-monitor", "none", "-nic", "none"
    emulator = ["qemu-system-arm", "-M", machine, *quiet, "-icount", "shift=0", "-kernel"]
    return Platform(target, None, compiler, emulator, 3_500_000)


PLATFORMS = {
    "here": Platform(None, None, ["cc"], []),
    "aarch64": Platform(
        "neon", "linux", ["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64-static"]
    ),
    "armv7": Platform(
        "armv7",
        "linux",
        ["arm-linux-gnueabihf-gcc", "-static"],
        ["qemu-arm-static", "-cpu", "cortex-a8"],
    ),
    "windows": Platform("sse", "windows", ["x86_64-w64-mingw32-gcc"], ["wine"]),
    "cortex-m4": _board("cortex-m4", "mps2-an386", 0x100, 0x20000000, 4),
    "cortex-m55": _board("cortex-m55", "mps3-an547", 0x28000000, 0x21000000, 8),
    "wasm": Platform("wasm", None, [], ["node", str(HERE / "files.mjs")]),
}


def run(*command, **keywords):
    return subprocess.run(command, capture_output=True, check=False, **keywords)


def succeeds(*command, **keywords):
    result = run(*command, **keywords)
    assert result.returncode == 0, (result.stdout + result.stderr).decode(errors="replace")
    return result.stdout


def build(written, platform=PLATFORMS["here"], source=None):
    """The program for `source`, which is the example by default."""
    if not platform.compiler:
        return written.object.with_suffix(".mjs")
    program = written.example.with_suffix(".exe" if written.system == "windows" else "")
    sources = [source or written.example, written.object, f"-I{written.header.parent}"]
    succeeds(*platform.compiler, "-std=c99", *STRICT, *sources, "-o", program)
    return program


def emulate(platform, program, *arguments):
    """Runs it in its own folder, and gives all that it printed."""
    if "-kernel" in platform.emulator:
        listed = "".join(f",arg={each}" for each in arguments or [""])
        arguments = "-semihosting-config", f"enable=on{listed}"
    log = program.parent / "log"
    with log.open("wb") as file:  # Wine's services would hold a pipe open.
        result = subprocess.run(
            [*platform.emulator, program, *arguments],
            cwd=program.parent,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            env={"WINEDEBUG": "-all", **os.environ},
            timeout=120,
            check=False,
        )
    printed = log.read_text(errors="replace")
    if result.returncode == 1 and re.search(r"^(error: \w+|Error): ", printed, re.MULTILINE):
        raise Refused(printed)
    assert result.returncode == 0, printed
    return printed


def tensors(written, side):
    """The name, type, shape and time axis of each input or output."""
    if written.system == "web":
        script = written.object.with_suffix(".mjs").read_text()
        facts = json.JSONDecoder().raw_decode(script.partition("const FACTS = ")[2])[0]
        types = re.findall(r"/\*\* (\w+)\[", written.header.read_text())
        types = types[len(facts["inputs"]) :] if side == "out" else types
        pairs = zip(facts[f"{side}puts"], types, strict=False)
        return [(x["name"], dtype, x["shape"], x.get("axis")) for x, dtype in pairs]
    pattern = rf'the {side}put "(.*)", (\w+)(\[.*\]).*\.(?:\n \* Time is axis (\d+))?'
    found = re.findall(pattern, written.header.read_text())
    return [(x, dtype, json.loads(shape), int(t) if t else None) for x, dtype, shape, t in found]


def results(written, platform, feeds, program=None):
    """The outputs for `feeds`, which for a stream are its whole input."""
    program, inputs = program or build(written, platform), tensors(written, "in")
    pieces = [feeds[x] for x, _, _, axis in inputs if axis is None]
    if timed := [np.moveaxis(feeds[x], axis, 0) for x, _, _, axis in inputs if axis is not None]:
        rows = (np.ascontiguousarray(x).reshape(len(x), -1).view(np.uint8) for x in timed)
        pieces.append(np.hstack(list(rows)))
    (program.parent / "in").write_bytes(b"".join(piece.tobytes() for piece in pieces))
    outputs = {f"out{index}": y for index, y in enumerate(tensors(written, "out"))}
    emulate(platform, program, "in", *outputs)

    def read(file, dtype, shape, axis):
        elements = np.fromfile(program.parent / file, dtype)
        if axis is None:
            return elements.reshape(shape)
        return np.moveaxis(elements.reshape(-1, *shape[:axis], *shape[axis + 1 :]), 0, axis)

    return {name: read(file, *facts) for file, (name, *facts) in outputs.items()}
