"""The Python examples in the docs run as written."""

import re

import pytest
from conftest import ROOT


@pytest.mark.parametrize("page", ["python.md", "episodes.md"])
def test_a_pages_examples_run(page, no_curve):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {"__name__": "__main__"})
