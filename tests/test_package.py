import ast
import importlib.util
import re
import sysconfig
import tomllib
from pathlib import Path

import pytest

import jcomposer
from tests.support import finish, python

ROOT = Path(__file__).parents[1]
SOURCES = sorted([*(ROOT / "jcomposer").rglob("*.py"), *(ROOT / "interop").rglob("*.py")])


# The public registry MODELS holds `pretrained`, which imports the hub's reader when it is called.
UPWARD = {("jcomposer/models/pretrained.py", "interop")}


def packages_used_by(path, package):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("jcomposer."))


def test_a_package_imports_only_from_those_above_it_in_the_architecture():
    order = re.findall(r"^\| `(\w+)/`", (ROOT / "docs" / "architecture.md").read_text(), re.MULTILINE)
    upward = set()
    for path in SOURCES:
        if folders := [part for part in path.relative_to(ROOT).parent.parts if part not in ("jcomposer", "recipes")]:
            used = set(packages_used_by(path, ".".join(["jcomposer", *folders])))
            below = set(order[order.index(folders[0]) + 1 :])
            upward |= {(path.relative_to(ROOT).as_posix(), name) for name in used & below}
    assert upward == UPWARD


def test_only_interop_imports_torch():
    importing = [path for path in SOURCES if re.search(r"^\s*(import|from) torch\b", path.read_text(), re.MULTILINE)]
    assert {path.relative_to(ROOT).parts[0] for path in importing} == {"interop"}


def test_interop_imports_in_a_clone_that_is_not_installed():
    """`-S` leaves out the hook of an editable install."""
    script = f"import sys; sys.path.append({sysconfig.get_path('purelib')!r}); import jcomposer.interop"
    finish(python("-S", "-c", script, cwd=ROOT))


def test_every_module_says_what_is_public_and_every_folder_is_packaged():
    assert not [path for path in SOURCES if "__all__" not in path.read_text()]
    packaged = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert {path.parent.name for path in SOURCES} == {name.rpartition(".")[2] for name in packaged}


@pytest.mark.parametrize("name", dir(jcomposer))
def test_the_public_names_load(name):
    assert getattr(jcomposer, name)


def test_methods_load_without_the_trainer():
    script = "import sys; from jcomposer import functional, make_step, methods; print(*sys.modules)"
    assert not {"jcomposer.trainer", "orbax.checkpoint", "grain", "pydantic", "torch"} & set(
        finish(python("-c", script)).split()
    )
