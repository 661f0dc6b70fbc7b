import numpy as np
import pytest

import loopwise as lw
from tests.ops.comparisons import check, integers, run, standard
from tests.support import noise

SIZES = {"a": 2, "b": 3, "c": 17, "d": 5, "B": 4}


@pytest.mark.parametrize(
    "equation",
    [
        "abcd,abBd->abcB",
        "ac,cd,dB,Bb",
        "cc,cd->dc",
        "ab,cd->",
        "dB",
        "c,d->dc",
        "ac,ac,ac->c",
        ",c",
    ],
)
def test_equations(equation):
    terms = equation.partition("->")[0].split(",")
    sets = [
        [noise(*(sizes[c] for c in term), seed=at) for at, term in enumerate(terms)]
        for sizes in (SIZES, {**SIZES, "c": 6})
    ]
    check("Einsum", *sets, equation=equation, against=standard)


def test_ellipses_broadcast():
    check("Einsum", [noise(2, 1, 3, 4), noise(1, 5, 4, 6)], equation="...ij, ...jk -> ...ik")
    check("Einsum", [noise(3, 2, 4), noise(4)], equation="i...j,...j", against=standard)


def test_integers_are_exact():
    operands = [integers(-99999, 99999, 3, 40), integers(-99999, 99999, 40, 5)]
    check("Einsum", operands, equation="ij,jk")


def test_a_chain_takes_its_cheap_order():
    """From left to right, this would need a matrix of 360 GB."""
    x = np.ones(300_000, np.float64)
    assert run("Einsum", [x, x, x], equation="i,j,j->i")[0][0] == 300_000


@pytest.mark.parametrize("equation", ["ij,jk", "i", "ii", "ij->k", "ij->ii", "i.j", "ijk..."])
def test_bad_equations(equation):
    with pytest.raises(lw.LoopwiseError, match="Einsum"):
        run("Einsum", [noise(2, 3)], equation=equation)
