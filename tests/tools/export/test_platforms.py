"""Each export runs on the machine that it is for, or in an emulator of that."""

import json
import os
import re
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import loopwise as lw
from tests.platforms import PLATFORMS, STRICT, build, emulate, results, succeeds
from tests.support import DATA, assert_close, needs_data, noise, parse, reference
from tests.tools.export.test_models import HALVES
from tests.tools.export.test_streams import MIXED
from tests.tools.export.tools import needs

FUNCTIONS = "Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Atanh Exp Erf Floor Ceil Round Softplus"
BOARDS = ["cortex-m4", "cortex-m55"]


def on(*names):
    def case(name):
        missing = PLATFORMS[name].missing
        lacking = pytest.mark.skipif(bool(missing), reason=f"{' and '.join(missing)} not installed")
        return pytest.param(
            PLATFORMS[name], id=name, marks=[lacking, pytest.mark.xdist_group(name)]
        )

    return pytest.mark.parametrize("platform", list(map(case, names or PLATFORMS)))


def functions(kind):
    calls = {name: f"{name}(x)" for name in FUNCTIONS.split()}
    calls |= {"far": "Sin(big)", "power": "Pow(size, x)", "rest": "Mod<fmod=1>(big, size)"}
    calls |= {"root": "Sqrt(size)", "log": "Log(size)"}
    outputs = ", ".join(f"{kind}[37] y{name}" for name in calls)
    nodes = " ".join(f"y{name} = {call}" for name, call in calls.items())
    return parse(
        f"g ({kind}[37] x, {kind}[37] big) => ({outputs}) {{ size = Abs(big) {nodes} }}", 22
    )


def undefined(written):
    return set(succeeds("arm-none-eabi-nm", "-uj", written.object).decode().split())


@on()
@pytest.mark.parametrize("chunk", [None, 8])
def test_a_stream_matches_onnx_runtime(tmp_path, platform, chunk):
    written = lw.export(MIXED, tmp_path, time={"x": 2, "gain": 0}, chunk=chunk, **platform.keywords)
    feeds = {"x": noise(1, 2, 227), "bias": noise(1, 3, 1), "gain": noise(227)}
    program = build(written, platform)
    assert_close(results(written, platform, feeds, program), reference(MIXED, feeds))
    assert not platform.compiler or "ok:" in emulate(platform, program)


@on()
@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_functions_need_no_library(tmp_path, platform, kind, dtype):
    feeds = {"x": np.linspace(-0.99, 0.99, 37, dtype=dtype), "big": dtype(3.7) ** np.arange(-9, 28)}
    feeds["big"] = feeds["big"].astype(dtype)
    found = results(lw.export(functions(kind), tmp_path, **platform.keywords), platform, feeds)
    for name, expected in lw.compile(functions(kind)).run(feeds).items():
        np.testing.assert_array_max_ulp(found[name], expected, 8)


@on()
def test_other_types(tmp_path, platform):
    x = noise(19).astype(np.float16) * 9
    feeds = {"x": x, "d": noise(19, seed=1).astype(float), "c": x > 0}
    found = results(lw.export(HALVES, tmp_path, **platform.keywords), platform, feeds)
    assert_close(found, lw.compile(HALVES).run(feeds))


@on()
def test_denormals_are_kept_where_they_show(tmp_path, platform):
    model = parse("g (float[16] x) => (float[16] y) { square = Mul(x, x)  y = Log(square) }")
    feeds = {"x": np.geomspace(1e-21, 1e-17, 16, dtype=np.float32)}
    found = results(lw.export(model, tmp_path, **platform.keywords), platform, feeds)
    assert_close(found, {"y": np.log(feeds["x"] ** 2)})


@on(*BOARDS)
def test_a_board_needs_no_float64_and_keeps_weights_in_flash(tmp_path, platform):
    assert undefined(lw.export(functions("float"), tmp_path, **platform.keywords)) <= {
        "__aeabi_memclr",
        "__aeabi_memclr8",
    }
    model = parse("g (float[5,64] x) => (float[5,96] y) { y = MatMul(x, w) }", w=noise(64, 96))
    written = lw.export(model, tmp_path, **platform.keywords)
    listing = succeeds("arm-none-eabi-size", written.object).splitlines()[1]
    text, data, zeroed = map(int, listing.split()[:3])
    assert (text, data, zeroed) == (written.flash_bytes, 0, 0) and written.memory_bytes < 1000
    assembly = succeeds("arm-none-eabi-objdump", "-dmarmv8.1-m.main", written.object).decode()
    assert bool(re.search(r"vfma\.f32\s+q", assembly)) == (platform.target == "cortex-m55")


@on(*BOARDS)
def test_the_stack_that_is_stated_suffices(tmp_path, platform):
    written = lw.export(functions("double"), tmp_path, name="m", **platform.keywords)
    outputs = "".join(f", y[{at}]" for at in range(written.header.read_text().count("*out_")))
    (tmp_path / "main.c").write_text(f"""
        #include <stdio.h>
        #include "m.h"
        static char memory[M_MEMORY_BYTES];
        static double x[37] = {{1e30}}, y[32][37];
        int main(void) {{
            volatile char *top, *at;
            __asm__("mov %0, sp" : "=r"(top));
            for (at = top - 30000; at < top; at++) *at = 0x5A;
            int status = m_init(memory, sizeof memory) || m_run(memory, x, x{outputs});
            for (at = top - 30000; *at == 0x5A; at++) continue;
            printf("%d", (int)(top - at));
            return status;
        }}""")
    printed = emulate(platform, build(written, platform, tmp_path / "main.c"))
    assert 0.6 * written.stack_bytes < int(printed.split()[-1]) <= written.stack_bytes


@on("windows")
def test_a_large_frame_on_windows_needs_no_one_c_library(tmp_path, platform):
    names = [f"x{at}" for at in range(600)]
    inputs = ", ".join(f"float[2] {name}" for name in names)
    model = parse(f"g ({inputs}) => (float[1200] y) {{ y = Concat<axis=0>({', '.join(names)}) }}")
    written = lw.export(model, tmp_path, **platform.keywords)
    assert b"chkstk" not in written.object.read_bytes()
    assert "ok:" in emulate(platform, build(written, platform))


@pytest.mark.skipif(not find_spec("ziglang"), reason="ziglang is not installed")
@pytest.mark.parametrize(("target", "processor"), [("neon", "aarch64"), ("avx2", "x86_64")])
def test_the_example_links_for_macos(tmp_path, target, processor):
    written = lw.export(MIXED, tmp_path, chunk=4, system="macos", target=target)
    zig = sys.executable, "-m", "ziglang", "cc", "-target", f"{processor}-macos", *STRICT[:-1]
    succeeds(*zig, written.example, written.object, "-o", tmp_path / "example")
    assert (tmp_path / "example").read_bytes().startswith(b"\xcf\xfa\xed\xfe")


@needs("cmake", "cc")
def test_cmake_builds_the_example_and_serves_another_project(tmp_path):
    lw.export(MIXED, tmp_path / "my net", name="test", chunk=4)
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.16)
        project(host C)
        add_subdirectory("my net")
        add_library(example SHARED plugin.c)
        target_link_libraries(example PRIVATE loopwise::test)
        target_link_options(example PRIVATE -Wl,--no-undefined)""")
    (tmp_path / "plugin.c").write_text('#include "test.h"\nint f(void) { return test_reset(0); }')
    for folder in (tmp_path, tmp_path / "my net"):
        succeeds("sh", "-c", "cmake -B build && cmake --build build", cwd=folder)
    succeeds(tmp_path / "my net" / "build" / "example")


def published():
    def listed(folder):
        path = DATA / folder / f"{folder}.json"
        return json.loads(path.read_text()).items() if path.exists() else ()

    for name, facts in listed("models"):
        feeds = {x: noise(*shape) for x, shape in facts["shapes"].items()}
        keywords = {"shapes": facts["shapes"], "constants": facts["constants"]}
        yield pytest.param(DATA / "models" / f"{name}.onnx", feeds, keywords, id=name)
    for name, facts in (each for each in listed("streams") if each[1]["streamable"]):
        length = facts.get("minimum", 0) + 12 * facts["chunk"] + facts.get("multiple", 1)
        length -= length % facts.get("multiple", 1)
        sized = {x: [length if n == "T" else n for n in s] for x, s in facts["inputs"].items()}
        feeds = {x: noise(*shape) for x, shape in sized.items()}
        yield pytest.param(
            DATA / "streams" / f"{name}.onnx", feeds, {"chunk": facts["chunk"]}, id=name
        )


@needs_data
@pytest.mark.skipif("LOOPWISE_EVERYWHERE" not in os.environ, reason="set LOOPWISE_EVERYWHERE")
@on()
@pytest.mark.parametrize(("path", "feeds", "keywords"), list(published()))
def test_a_published_model(tmp_path, platform, path, feeds, keywords):
    written = lw.export(path, tmp_path, **keywords, **platform.keywords)
    if not platform.holds(written):
        pytest.skip("it does not fit the board")
    constants = {name: np.array(value) for name, value in keywords.get("constants", {}).items()}
    assert_close(results(written, platform, feeds), reference(path, feeds | constants))
