import gc
import pickle
import sys

import numpy as np
import pytest

import loopwise as lw
from loopwise.runtime import weights
from loopwise.runtime.fingerprint import digest
from loopwise.runtime.weights import PackedWeights, Table, held_table, room_for_tables, table_name
from tests.support import assert_close, noise, parse, reference


def table_of(seed, size=100_000):
    (place,) = room_for_tables([size])
    place[:] = np.random.default_rng(seed).integers(0, 256, size, np.uint8)
    return Table(table_name(place), place)


def held_bytes():
    gc.collect()
    return sum(table.data.size for table in weights._held.values())


def layers(rows="N", seed=0):
    """Three large tables, of which two are equal, and a small one."""
    body = "a = MatMul(x, u)  b = Tanh(a)  c = MatMul(b, v)  d = Tanh(c)  e = MatMul(d, twin)"
    u, v = (noise(256, 256, seed=seed + n) / 16 for n in (1, 2))
    text = f"g (float[{rows}, 256] x) => (float[{rows}, 256] y) {{ {body}  y = Add(e, bias) }}"
    return parse(text, u=u, v=v, twin=u, bias=noise(256))


def test_a_table_is_held_only_while_it_is_used():
    table = table_of(0)
    name = table.name
    assert held_table(name) is table and not table.data.flags.writeable
    del table
    assert held_table(name) is None


def test_a_place_is_given_back_after_its_last_view_and_spares_its_neighbours():
    places = room_for_tables([70_001, 70_001, 70_001])
    assert all(place.ctypes.data % 64 == 0 for place in places)
    for place in places:
        place[:] = 1
    block, view = np.frombuffer(places[0].base, np.uint8), places.pop(1)[1:].view(np.int16)
    assert block.sum() == 3 * 70_001
    del view
    assert all(place.all() for place in places)
    if sys.platform == "linux":  # Other systems clear the pages only once they need them.
        assert block.sum() < 2.5 * 70_001


def test_the_digest_of_weights_covers_contents_and_no_address():
    small, tables = np.arange(64, dtype=np.uint8), [table_of(1), table_of(2)]
    first = PackedWeights(small, tables)
    assert digest(first) == digest(pickle.loads(pickle.dumps(first)))
    others = PackedWeights(small, tables[::-1]), PackedWeights(small[::-1], tables)
    assert len({digest(each) for each in (first, *others)}) == 3


@pytest.mark.parametrize("threads", [1, 2])
def test_models_with_equal_weights_hold_them_once(threads):
    model, feeds, before = layers(), {"x": noise(48, 256)}, held_bytes()
    compiled = [lw.compile(model, threads=threads, cache=False) for _ in range(3)]
    assert compiled[0].run(feeds)
    once = held_bytes() - before
    assert once >= 2 * 256 * 256 * 4
    assert compiled[1].run(feeds) and compiled[2].run(feeds)
    assert held_bytes() - before == once
    del compiled[:2]
    assert held_bytes() - before == once
    assert_close(compiled[0].run(feeds), reference(model, feeds))
    del compiled
    assert held_bytes() == before


def test_streams_and_a_model_share_what_they_pack_alike():
    text = "g (float[1, 256, T] x) => (float[1, 256, T] y) { y = Conv(x, w) }"
    model, feeds = parse(text, w=noise(256, 256, 1, seed=7) / 16), {"x": noise(1, 256, 12)}
    before, compiled = held_bytes(), lw.compile(model, cache=False)
    streams = [lw.stream(model, chunk=12, cache=False) for _ in range(2)]
    for run in (compiled.run, *(stream.push for stream in streams)):
        assert_close(run(feeds), reference(model, feeds))
    assert 256 * 256 * 4 <= held_bytes() - before < 2 * 256 * 256 * 4
