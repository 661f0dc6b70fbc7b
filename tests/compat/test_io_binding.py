"""`OrtValue` and `IOBinding`: the same program gives the same results with ONNX Runtime's."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import loopwise as lw
from loopwise.compat import io_binding
from tests import decoders
from tests.support import assert_close, noise, parse, reference

TWO_OUTPUTS = parse("g (float[N] x) => (float[N] a, float[N] b) { a = Neg(x)  b = Abs(x) }")
SIZES = [3, 300_000]  # Small outputs are copied to their buffers, and large ones written there.


def session_of(ort, model=TWO_OUTPUTS):
    return ort.InferenceSession(model.SerializeToString())


def on_both(program):
    ours, theirs = program(lw), program(onnxruntime)
    np.testing.assert_equal(ours, theirs)


def bind_buffer(bind, name, array):
    bind(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)


@pytest.mark.parametrize("dtype", ["f4", "f8", "f2", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "?"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_a_value_describes_itself(dtype, shape):
    def program(ort):
        value = ort.OrtValue.ortvalue_from_numpy(np.ones(shape, dtype))
        blank = ort.OrtValue.ortvalue_from_shape_and_type(shape, value.element_type())
        questions = ["shape", "data_type", "element_type", "device_name", "tensor_size_in_bytes"]
        questions += ["has_value", "is_tensor", "is_tensor_sequence", "is_sparse_tensor"]
        return value.numpy().copy(), [
            getattr(x, name)() for x in (value, blank) for name in questions
        ]

    on_both(program)


def test_a_value_shares_a_dense_array_and_copies_another():
    def program(ort):
        x = noise(2, 3)
        value, turned = (ort.OrtValue.ortvalue_from_numpy(each) for each in (x, x.T))
        value.update_inplace(noise(3, 2).T)
        is_shared = value.data_ptr() == x.ctypes.data == value.numpy().ctypes.data
        return x, turned.numpy().copy(), is_shared

    on_both(program)


def test_values_pass_through_dlpack_and_numpy():
    x = noise(4)
    value = lw.OrtValue.from_dlpack(x)
    assert np.shares_memory(np.from_dlpack(value), x)
    assert np.shares_memory(np.asarray(value), x)
    assert not np.shares_memory(np.array(value), x)


def test_runs_take_values():
    def program(ort):
        session, feeds = session_of(ort), {"x": ort.OrtValue.ortvalue_from_numpy(noise(3))}
        values = session.run_with_ort_values(["b", "a"], feeds)
        return [each.numpy().copy() for each in values], session.run(None, feeds)

    on_both(program)


@pytest.mark.parametrize("size", SIZES)
def test_outputs_come_in_the_order_of_binding_and_keep_their_memory(size):
    def program(ort):
        session, x = session_of(ort), noise(size)
        binding = session.io_binding()
        binding.bind_cpu_input("x", x)
        for name in "bab":
            binding.bind_output(name)
        before = [each.has_value() for each in binding.get_outputs()]
        session.run_with_iobinding(binding)
        values, copies = binding.get_outputs(), binding.copy_outputs_to_cpu()
        x *= 2
        session.run_with_iobinding(binding)
        later = [each.numpy().copy() for each in values]
        binding.clear_binding_outputs()
        binding.bind_output("a")
        x *= 2
        session.run_with_iobinding(binding)
        return before, copies, later, values[1].numpy().copy(), binding.copy_outputs_to_cpu()

    on_both(program)


@pytest.mark.parametrize("size", SIZES)
def test_buffers_are_bound_by_address_or_as_values(size):
    def program(ort):
        session, seen = session_of(ort), []
        binding = ort.IOBinding(session)
        for length in (size, size, size + 1):
            x, a = noise(length), np.zeros(length, np.float32)
            b = ort.OrtValue.ortvalue_from_shape_and_type([length], np.float32)
            bind_buffer(binding.bind_input, "x", x)
            bind_buffer(binding.bind_output, "a", a)
            binding.bind_ortvalue_output("b", b)
            binding.synchronize_inputs()
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            seen += [a, b.numpy().copy(), binding.get_outputs()[0].data_ptr() == a.ctypes.data]
        return seen

    on_both(program)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("shift", [0, 1])
def test_an_output_may_overlap_an_input_that_is_read_later(size, shift):
    model = parse(
        """g (float[N] x) => (float[N] a, float[N] b) <int64 axis = {0}> {
        a = Neg(x)  b = CumSum<reverse=1>(x, axis) }"""
    )
    session, memory = session_of(lw, model), np.sign(noise(size + 1))
    binding = session.io_binding()
    bind_buffer(binding.bind_input, "x", x := memory[:size])
    bind_buffer(binding.bind_output, "a", memory[shift:][:size])
    binding.bind_output("b")
    for _ in range(3):
        expected = reference(model, {"x": x})
        session.run_with_iobinding(binding)
        assert_close(dict(zip("ab", binding.copy_outputs_to_cpu(), strict=True)), expected)


@pytest.mark.parametrize("held", [8, 1500])
@pytest.mark.parametrize("name", ["TensorScatter", "ScatterND", "branching"])
def test_one_buffer_is_both_past_and_present(name, held, monkeypatch):
    model = decoders.branching_decoder() if name == "branching" else decoders.decoder(name)
    session, copied = session_of(lw, model), []
    caches = {f"past_{x}": decoders.step_feeds(1, held)[f"past_{x}"] for x in "kv"}
    binding, copy = session.io_binding(), np.copyto
    binding.bind_output("y")
    for x in "kv":
        bind_buffer(binding.bind_output, f"present_{x}", caches[f"past_{x}"])
    monkeypatch.setattr(io_binding.np, "copyto", lambda a, b: (copied.append(a.size), copy(a, b)))
    for at in range(3):
        feeds = decoders.step_feeds(1, held, at) | caches
        feeds["k"] += at
        feeds["q"] = abs(feeds["q"])
        expected = reference(model, feeds)
        for each in feeds.items():
            binding.bind_cpu_input(*each)
        copied.clear()
        session.run_with_iobinding(binding)
        results = [binding.get_outputs()[0].numpy(), *caches.values()]
        assert_close(dict(zip(expected, results, strict=True)), expected)
    if held > 1000 and name != "branching":
        assert caches["past_k"].size not in copied


def test_a_decoder_takes_its_own_outputs():
    def program(ort):
        session, past = session_of(ort, decoders.merged_decoder()), {}
        for step, tokens in enumerate((3, 1, 1, 1)):
            binding = session.io_binding()
            feeds = decoders.step_feeds(tokens, 0) | {"use_cache": np.array([step > 0])}
            for each in feeds.items():
                binding.bind_cpu_input(*each)
            for each in past.items():
                binding.bind_ortvalue_input(*each)
            for output in session.get_outputs():
                binding.bind_output(output.name, "cpu", 0)
            session.run_with_iobinding(binding)
            past = dict(zip(("past_k", "past_v"), binding.get_outputs()[1:], strict=True))
        return dict(enumerate(binding.copy_outputs_to_cpu()))

    assert_close(program(lw), program(onnxruntime))


def run_with_buffer(session, binding, shape, dtype=np.float32):
    binding.bind_cpu_input("x", noise(3))
    binding.bind_ortvalue_output("a", lw.OrtValue.ortvalue_from_shape_and_type(shape, dtype))
    session.run_with_iobinding(binding)


def read_only():
    return lw.OrtValue.ortvalue_from_numpy(np.frombuffer(bytes(12), np.float32))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda s, b: b.bind_cpu_input("xx", noise(3)), 'no input "xx"'),
        (lambda s, b: b.bind_output("c"), 'no output "c"'),
        (lambda s, b: b.bind_output("a", "cuda"), "CPU"),
        (lambda s, b: b.bind_input("x", "cpu", 0, np.float32, [3], 0), "no address"),
        (lambda s, b: b.bind_input("x", "cpu", 0, np.float32, [-3], 64), "no shape"),
        (lambda s, b: b.bind_input("x", "cpu", 0, object, [3], 64), "no element type"),
        (lambda s, b: b.bind_output("a", buffer_ptr=64), "no element type"),
        (lambda s, b: b.bind_ortvalue_input("x", noise(3)), "OrtValue"),
        (lambda s, b: b.bind_ortvalue_output("a", read_only()), "read-only"),
        (lambda s, b: s.run_with_iobinding(b), "No output is bound"),
        (lambda s, b: (b.bind_output("a"), s.run_with_iobinding(b)), "No feed"),
        (lambda s, b: (b.bind_output("a"), b.copy_outputs_to_cpu()), "no value yet"),
        (lambda s, b: (b.bind_output("a"), b.get_outputs()[0].numpy()), "no tensor"),
        (lambda s, b: session_of(lw).run_with_iobinding(b), "another session"),
        (lambda s, b: s.run_with_iobinding({}), "no IOBinding"),
        (lambda s, b: lw.IOBinding(session_of(onnxruntime)), "loopwise session"),
        (lambda s, b: run_with_buffer(s, b, [1, 3]), r"bound to it is float32\[1, 3\]"),
        (lambda s, b: run_with_buffer(s, b, [3], np.float64), "float64"),
        (lambda s, b: lw.OrtValue.ortvalue_from_numpy([1]), "not a list"),
        (lambda s, b: lw.OrtValue.ortvalue_from_numpy(noise(3)).update_inplace(noise(4)), "Cannot"),
        (lambda s, b: read_only().update_inplace(noise(3)), "read-only"),
    ],
)
def test_misuse_is_explained(misuse, message):
    session = session_of(lw)
    with pytest.raises(lw.LoopwiseError, match=message):
        misuse(session, session.io_binding())


def test_a_session_knows_its_path(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(TWO_OUTPUTS.SerializeToString())
    on_both(lambda ort: (ort.InferenceSession(path)._model_path, session_of(ort)._model_path))


def test_what_optimum_imports():
    program = """
import sys, numpy, loopwise
sys.modules["onnxruntime"] = loopwise
from onnxruntime import InferenceSession, IOBinding, SessionOptions
from onnxruntime.transformers.io_binding_helper import TypeHelper
assert TypeHelper.ort_type_to_numpy_type("tensor(int64)") is numpy.int64
"""
    subprocess.run([sys.executable, "-c", program], check=True)
