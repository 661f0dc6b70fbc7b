"""Random graphs give the same results before and after."""

import pytest

from tests.rewrite.checks import checked
from tests.rewrite.random_models import random_model


@pytest.mark.parametrize("first", range(0, 400, 50))
def test_random_graphs(first):
    for seed in range(first, first + 50):
        try:
            checked(random_model(seed), sizes=(1, 3))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
