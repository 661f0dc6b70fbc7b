import gc
import itertools
import operator
import random

import pytest

from loopwise.graph import Assumptions, Symbol, dims

T, B = Symbol("T"), Symbol("B")


def test_equal_expressions_have_one_form():
    assert (T - 16) // 8 + 1 == T // 8 - 1
    assert T // 2 // 4 == T // 8
    assert (T + 1) * (B + 2) == B * T + 2 * T + B + 2
    assert (T * B * 6) // (B * 3) == 2 * T
    assert (T - 2) * 96 // (T - 2) == 96
    assert T - T == 0
    assert hash(T * B + 1) == hash(1 + B * T)


def test_two_unknowns_are_never_equal():
    assert Symbol("T") != Symbol("T")


def test_a_split_index_recombines_and_a_joined_one_splits():
    row, column = Symbol("row", B), Symbol("column", T)
    assert T // 3 * 3 + T % 3 == T
    assert (row * T + column) // T == row
    assert (row * T + column) % T == column


def test_order_is_proved_only_where_it_holds():
    assert dims.at_most(T // 2, T)
    assert dims.at_most(Symbol("i", T) + 1, T)
    assert dims.at_most(dims.minimum(T, B), T)
    assert not dims.at_most(1, T)
    assert not dims.at_most(T, B)


def test_assumptions_follow_the_example():
    assumptions = Assumptions({T: 10})
    assert assumptions.add(T - 3)
    assert not assumptions.add(T - 11)
    assert not assumptions.add(B)
    assert list(assumptions.nonnegative) == [T - 3]


def random_expression(rng, leaves, depth):
    """A dimension, and the same arithmetic as a function of plain integers."""
    if depth == 0:
        leaf = rng.choice([*leaves, rng.randint(-6, 9)])
        return leaf, lambda values: values.get(leaf, leaf)
    left, left_of = random_expression(rng, leaves, depth - 1)
    if rng.random() < 0.4:
        divisor, op = (
            rng.choice((2, 3, 4, 6, -2, T + 1)),
            rng.choice((operator.floordiv, operator.mod)),
        )
        return op(left, divisor), lambda values: op(left_of(values), dims.evaluate(divisor, values))
    right, right_of = random_expression(rng, leaves, rng.randrange(depth))
    pairs = [(op, op) for op in (operator.add, operator.sub, operator.mul)]
    symbolic, plain = rng.choice([*pairs, (dims.minimum, min), (dims.maximum, max)])
    return symbolic(left, right), lambda values: plain(left_of(values), right_of(values))


@pytest.mark.parametrize("seed", range(10))
def test_simplification_bounds_and_proofs_agree_with_integers(seed):
    rng = random.Random(seed)
    short, index = Symbol("short", 4), Symbol("index", T)
    points = [
        {T: t, short: s, index: i}
        for t, s in itertools.product((1, 2, 3, 7, 24), range(4))
        for i in {0, t // 2, t - 1}
    ]
    for _ in range(150):
        dim, plain = random_expression(rng, [T, short, index], 3)
        low, high = dims.bounds(dim)
        is_nonnegative = dims.at_most(0, dim)
        for values in points:
            expected = plain(values)
            assert dims.evaluate(dim, values) == dims.substitute(dim, values) == expected, dim
            assert low <= expected <= high, dim
            assert expected >= 0 or not is_nonnegative, dim


def test_the_order_of_factors_does_not_depend_on_the_collector():
    """Generated code follows that order, and a cached stage must be generated again exactly."""

    def spelled(between):
        n = Symbol("n")
        n // 3
        between()
        return repr((n // 5) * (n // 3))

    assert spelled(gc.collect) == spelled(lambda: None)
