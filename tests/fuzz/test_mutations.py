import pytest

from fuzz.campaign import FAULTS
from fuzz.mutations import FORMS, ORIGINS, try_mutant
from fuzz.worker import Worker


@pytest.mark.parametrize("form", FORMS)
def test_seeded_mutants_are_refused_or_run(form, tmp_path):
    with Worker() as worker:
        verdicts = [try_mutant(worker, form, ORIGINS, seed, tmp_path) for seed in range(8)]
    assert not [verdict for verdict in verdicts if verdict.kind in FAULTS]
    assert "rejected" in [verdict.kind for verdict in verdicts]
