import re
import runpy
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "docs" / "operators.py"


def test_the_table_of_operators_is_current():
    """The installed ONNX may know more or fewer operators than the page does."""
    script = runpy.run_path(str(SCRIPT))
    generated = script["PAGE"].read_text().partition(script["MARK"])[2]
    listed, actual = dict(re.findall(r"\| (\w+) \| (.+) \|", generated)), script["table"]()
    names = [name for name in actual if name in listed or actual[name] == "native"]
    assert len(names) > 150
    assert {name: listed.get(name) for name in names} == {name: actual[name] for name in names}
