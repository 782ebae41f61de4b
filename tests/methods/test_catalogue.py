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
from tests.methods.contract import CONTRACTS
from tests.methods.stubs import stubs
from tests.support import tiny

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(("name", "method"), METHODS.entries.items())
def test_a_method_has_a_name_functions_a_contract_and_a_card(name, method):
    assert getattr(jcomposer.methods, method.__name__) is getattr(jcomposer.algorithms, method.__name__) is method
    assert name in CONTRACTS, "Give it a line in tests/methods/contract.py."
    modules = {getattr(functional, function).__module__ for function in functional.__all__}
    assert method.__module__ in modules or name == "dummy"
    card = (DOCS / "methods" / f"{name}.md").read_text()
    assert all(part in card for part in ("**When it pays.**", "**Paper", "**Against Composer.**"))
    assert "**Measured.**" in card or name in ("channels_last", "dummy", "no_op_model")
    assert not [field.name for field in dataclasses.fields(method) if f"`{field.name}`" not in card]
    assert inspect.getdoc(method)


def test_no_method_hides_another_of_its_name():
    built_in = {cls for cls in subclasses(jcomposer.Method) if cls.__module__.startswith("jcomposer.methods.")}
    assert {cls for cls in built_in if not cls.__name__.startswith("_")} == set(METHODS.entries.values())


def subclasses(cls):
    return {each for child in cls.__subclasses__() for each in (child, *subclasses(child))}


def test_type_checkers_see_every_method_and_function():
    assert all(path.read_text() == text for path, text in stubs().items()), "Run: make names"


def test_the_guide_s_method_runs_from_a_file_of_its_own():
    source = re.search(r"```python\n(.*?)```", (DOCS / "methods.md").read_text(), re.DOTALL)[1]
    assert source.count("\n") < 30
    Path("noise.py").write_text(source)
    Path("job.yaml").write_text("methods: [{noise:InputNoise: {std: 0.2}}]\n")
    result = jcomposer.train("job.yaml", **tiny(train_dataset="digits", max_duration="4ba"))
    del sys.modules["noise"]
    assert [std for _, std in result.history["input_noise/std"]] == pytest.approx([0.2, 0.15, 0.1, 0.05])
