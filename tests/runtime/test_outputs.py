"""Large outputs use memory again, but only once the caller has let go of it."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import loopwise as lw
from tests.support import noise, parse

GROWING = parse(
    """g (float[N, 256] past, float[1, 256] x) => (float[?, 256] present, float[1, 256] y) {
    present = Concat<axis=0>(past, x)  y = Neg(x) }"""
)


def feeds(rows, seed=0):
    return {"past": noise(rows, 256, seed=seed), "x": noise(1, 256, seed=seed)}


def joined(given):
    return np.concatenate([given["past"], given["x"]])


@pytest.fixture
def model():
    compiled = lw.compile(GROWING, threads=1)
    compiled.warm(feeds(2000))
    return compiled


def test_a_growing_cache_takes_turns_in_two_blocks(model):
    given, blocks = feeds(2000), []
    for _ in range(30):
        results = model.run(given)
        assert list(results) == ["present", "y"]
        np.testing.assert_array_equal(results["present"], joined(given))
        given["past"] = results["present"]
        blocks.append(weakref.ref(given["past"].base))
    assert len({id(block()) for block in blocks}) == 2
    assert all(block() is not None for block in blocks)


@pytest.mark.parametrize(
    "hold",
    [lambda x: x, lambda x: x[5:9].T, memoryview, np.from_dlpack, lambda x: x.view(np.uint8)],
    ids=["array", "view", "memoryview", "dlpack", "bytes"],
)
def test_a_result_that_is_held_in_any_way_stays_as_it_is(model, hold):
    held = hold(model.run(feeds(2000))["present"])
    before = np.array(held)
    for seed in range(1, 7):
        model.run(feeds(2000, seed))
    np.testing.assert_array_equal(np.array(held), before)


def test_results_that_are_kept_are_not_kept_by_the_model_too(model):
    kept = [model.run(feeds(2000))["present"] for _ in range(10)]
    blocks = [weakref.ref(each.base) for each in kept]
    del kept
    assert sum(block() is not None for block in blocks) <= 3


def test_the_memory_goes_with_the_model():
    compiled = lw.compile(GROWING, cache=False)
    block = weakref.ref(compiled.run(feeds(2000))["present"].base)
    del compiled
    gc.collect()
    assert block() is None


def test_threads_get_their_own_results(model):
    def work(seed):
        given = feeds(2000 + seed % 2, seed)
        return all(np.array_equal(model.run(given)["present"], joined(given)) for _ in range(20))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_unusual_feeds_are_still_converted_or_refused(model):
    given = feeds(2000)
    model.run(given)
    strided = given | {"past": np.asfortranarray(given["past"]), "x": given["x"].tolist()}
    np.testing.assert_array_equal(model.run(strided)["present"], joined(given))
    with pytest.raises(lw.FeedError, match="float64"):
        model.run(given | {"past": given["past"].astype(np.float64)})
