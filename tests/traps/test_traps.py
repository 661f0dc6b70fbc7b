"""Small models on which other optimizers change the result, break the file or bloat it."""

from pathlib import Path

import onnx.parser
import pytest

from tests.rewrite.checks import checked

TRAPS = sorted(Path(__file__).parent.glob("*.onnxtxt"))


def test_the_traps_are_all_here():
    assert len(TRAPS) == 51


@pytest.mark.parametrize("path", TRAPS, ids=lambda path: path.stem)
def test_trap(path):
    model = onnx.parser.parse_model(path.read_text())
    result = checked(model)
    assert result.ByteSize() <= model.ByteSize() + 4096
