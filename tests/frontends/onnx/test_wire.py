import random

import onnx
import pytest
from google.protobuf.message import DecodeError

import loopwise as lw
from loopwise.frontends.onnx.wire import without_raw_data
from tests.support import noise, parse


def content(seed=0, rows=200):
    weights = {"a": noise(rows, 100, seed=seed), "small": noise(100), "b": noise(100, 170)}
    body = "p = MatMul(x, a)  q = Add(p, small)  y = MatMul(q, b)"
    return parse(
        f"g (float[{rows}] x) => (float[170] y) {{ {body} }}", **weights
    ).SerializeToString()


def put_together(data):
    rest, cuts = without_raw_data(memoryview(data))
    model = onnx.ModelProto.FromString(rest)
    for index, (start, length) in cuts.items():
        model.graph.initializer[index].raw_data = data[start : start + length]
    return model


def test_only_large_data_is_cut():
    rest, cuts = without_raw_data(memoryview(content()))
    assert len(rest) < 1000 and list(cuts) == [0, 2]


def test_messages_that_are_joined_merge_as_in_protobuf():
    data = content() + content(1)
    assert put_together(data) == onnx.ModelProto.FromString(data)


def test_damaged_bytes_are_declined_or_read_as_protobuf_reads_them():
    whole, rng = content(), random.Random(0)
    cuts = without_raw_data(memoryview(whole))[1].values()
    places = sorted(set(range(len(whole))).difference(*(range(at, at + n) for at, n in cuts)))
    for at in places:
        for data in (whole[:at], whole[:at] + rng.randbytes(1) + whole[at + 1 :]):
            try:
                model = put_together(data)
            except ValueError:
                continue
            except DecodeError:
                with pytest.raises(DecodeError):
                    onnx.ModelProto.FromString(data)
            else:
                assert model == onnx.ModelProto.FromString(data)


def test_a_large_model_that_is_cut_off_is_explained():
    with pytest.raises(lw.ModelError, match="cut off"):
        lw.compile(content(rows=12_000)[:-30_000])
