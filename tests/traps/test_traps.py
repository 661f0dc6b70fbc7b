"""Small models on which other optimizers change the result, break the file or bloat it."""

from pathlib import Path

import onnx.parser
import pytest

import loopwise as lw
from tests.rewrite.checks import checked, feeds_for
from tests.support import assert_close, reference

TRAPS = sorted(Path(__file__).parent.glob("*.onnxtxt"))


def test_the_traps_are_all_here():
    assert len(TRAPS) == 51


@pytest.mark.parametrize("path", TRAPS, ids=lambda path: path.stem)
def test_trap(path):
    model = onnx.parser.parse_model(path.read_text())
    result = checked(model)
    assert result.ByteSize() <= model.ByteSize() + 4096


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("path", TRAPS, ids=lambda path: path.stem)
def test_trap_compiles_natively(path):
    model = onnx.parser.parse_model(path.read_text())
    feeds = feeds_for(model, 3)
    assert_close(lw.compile(model, seed=0).run(feeds), reference(model, feeds))
