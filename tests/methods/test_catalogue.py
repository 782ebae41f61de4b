"""Every method can be named, called as plain functions, and read about; and so can a user's own."""

import dataclasses
import inspect
import re
import sys
from pathlib import Path

import pytest

import jcomposer
from jcomposer import functional
from jcomposer.methods import METHODS
from tests.methods.contract import all_methods
from tests.support import tiny

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(("name", "method"), all_methods().items())
def test_a_method_has_a_name_functions_and_a_card(name, method):
    assert METHODS.entries[name] is getattr(jcomposer.methods, method.__name__) is method
    modules = {getattr(functional, function).__module__ for function in functional.__all__}
    assert method.__module__ in modules or name == "dummy"
    card = (DOCS / "methods" / f"{name}.md").read_text()
    assert all(part in card for part in ("**When it pays.**", "**Paper", "**Against Composer.**"))
    assert "**Measured.**" in card or name in ("channels_last", "dummy", "no_op_model")
    assert not [field.name for field in dataclasses.fields(method) if f"`{field.name}`" not in card]
    assert f"(methods/{name}.md)" in (DOCS / "methods.md").read_text()
    assert inspect.getdoc(method)


def test_the_guide_s_method_runs_from_a_file_of_its_own():
    source = re.search(r"```python\n(.*?)```", (DOCS / "methods.md").read_text(), re.DOTALL)[1]
    assert source.count("\n") < 30
    Path("noise.py").write_text(source)
    Path("job.yaml").write_text("methods: [{noise:InputNoise: {std: 0.2}}]\n")
    result = jcomposer.train("job.yaml", **tiny(train_dataset="digits", max_duration="4ba"))
    del sys.modules["noise"]
    assert [std for _, std in result.history["input_noise/std"]] == pytest.approx([0.2, 0.15, 0.1, 0.05])
