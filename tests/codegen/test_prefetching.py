import pytest

import loopwise as lw
from loopwise.codegen.assembler import Assembler
from tests.support import assert_close, noise, parse


@pytest.fixture
def prefetches(monkeypatch):
    """Checks a model against `expected`, and tells whether its code prefetches."""
    texts, add = [], Assembler.add
    monkeypatch.setattr(Assembler, "add", lambda self, text: texts.append(text) or add(self, text))

    def check(model, feeds, expected):
        assert_close(lw.compile(model, cache=False).run(feeds), {"y": expected})
        return any("call void @llvm.prefetch" in text for text in texts)

    return check


@pytest.mark.parametrize(("columns", "is_far"), [(100, False), (8200, True)])
def test_one_row_asks_ahead_only_for_weights_in_main_memory(prefetches, columns, is_far):
    x, w = noise(1, 1030), noise(1030, columns)
    model = parse("g (float[1, 1030] x) => (float[1, ?] y) { y = MatMul(x, w) }", w=w)
    assert prefetches(model, {"x": x}, x @ w) == is_far


@pytest.mark.parametrize(("count", "is_long"), [(13, False), (1001, True)])
def test_a_few_queries_ask_ahead_for_a_long_cache_of_keys(prefetches, count, is_long):
    q, k = noise(3, 64), noise(count, 64)
    model = parse(
        "g (float[3, 64] q, float[T, 64] k) => (float[3, T] y) { y = Gemm <transB = 1> (q, k) }"
    )
    assert prefetches(model, {"q": q, "k": k}, q @ k.T) == is_long
