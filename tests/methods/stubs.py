"""Type checkers cannot follow how the methods are found, so `make names` lists them in stubs."""

import itertools
import subprocess
import sys
from pathlib import Path

import jcomposer
from jcomposer import functional, methods

PACKAGE = Path(jcomposer.__file__).parent
HEADER = "# Written by `make names`.\n\n"


def imports(module, prefix):
    """Each of the module's classes and functions, from the file that defines it."""
    homes = sorted((getattr(module, name).__module__, name) for name in module.__all__ if name != "METHODS")
    for home, names in itertools.groupby(homes, lambda pair: pair[0]):
        relative = home.removeprefix(prefix) if home.startswith(prefix) else f".{home.removeprefix('jcomposer')}"
        yield f"from {relative} import {', '.join(f'{name} as {name}' for _, name in names)}\n"


def stubs():
    registry = "from ..utils.components import Registry\n\nMETHODS: Registry\n"
    texts = {
        PACKAGE / "methods" / "__init__.pyi": "".join([HEADER, *imports(methods, "jcomposer.methods"), registry]),
        PACKAGE / "functional.pyi": "".join([HEADER, *imports(functional, "jcomposer")]),
    }
    return {path: ruff(path, ruff(path, text, "check", "--fix"), "format") for path, text in texts.items()}


def ruff(path, text, *command):
    command = [sys.executable, "-m", "ruff", *command, "--no-cache", "--stdin-filename", path]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


if __name__ == "__main__":
    for path, text in stubs().items():
        path.write_text(text)
