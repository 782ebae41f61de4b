import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_an_example_learns_the_digits(path):
    assert runpy.run_path(str(path))["accuracy"] > 0.93


def test_the_linen_loop_changes_in_at_most_15_lines():
    assert (EXAMPLES / "linen_loop.py").read_text().count("  # +\n") <= 15
