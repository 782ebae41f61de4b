"""Finds a config, and reads it with all that it inherits."""

import dataclasses
import io
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..utils.errors import ConfigError, JComposerError, require, suggest
from ..utils.run_files import CONFIG
from ..utils.text import decode
from .composer.releases import as_release_read, release_of
from .inheritance import Document, Inheritance
from .overrides import with_settings
from .schema import Config, Provenance, canonical_key
from .text import parse_yaml

__all__ = ["load", "recipes"]

_RECIPES = Path(__file__).parents[1] / "recipes"
_MAX_BYTES = 2**20


def recipes() -> dict[str, Path]:
    """The shipped configs, by name."""
    return {path.stem: path for path in sorted(_RECIPES.glob("*.yaml"))}


def load(source: str | os.PathLike[str] | Mapping[str, Any] | Config) -> Config:
    """A `Config` from a recipe's name, a YAML or JSON file, a run's folder or a dict; or a copy of one."""
    if isinstance(source, Config):
        return dataclasses.replace(source)
    if isinstance(source, Mapping):
        return _config(_document(source, {}, None), "run")
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"a config is a recipe's name, a path, a dict or a Config, not a {type(source).__name__}.")
    document = _read(os.fspath(source), Path())
    assert document.file
    if document.file.parent == Path(source):  # a run's folder, wherever it has moved to
        document.content["run_dir"] = str(document.file.parent)
    return _config(document, document.file.stem)


def _config(document: Document, stem: str) -> Config:
    whole = Inheritance(_read).applied(document)
    settings = whole.content
    if release := settings.get("composer_version", release_of(whole.spellings, settings)):
        settings = as_release_read(Inheritance(_read, null_is_unset=True).applied(document).content, release)
    return with_settings(Config(provenance=Provenance(stem, whole.places)), settings)


def _read(name: str, folder: Path) -> Document:
    path = _find(name, folder)
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise JComposerError(f"{path} cannot be read: {error.strerror}.") from None
    if len(raw) > _MAX_BYTES or raw.startswith(b"\x1f\x8b"):
        raise JComposerError(f"{path} is compressed or over 1 MiB, so it is unlikely to be a config. Check the path.")
    content, places = parse_yaml("".join(decode(io.BytesIO(raw).read, str(path))), str(path))
    if not isinstance(content, Mapping):
        raise ConfigError("expected keys and values, such as 'model: mlp'.", origin=str(path))
    if path.parent != _RECIPES and (beside := str(path.absolute().parent)) not in sys.path:
        sys.path.append(beside)  # for the module:attribute names in it
    return _document(content, {(): str(path), **places}, path)


def _document(content: Mapping[str, Any], places: dict[Any, str], file: Path | None) -> Document:
    """With one spelling for each key."""
    spellings: dict[str, str] = {}
    with Config(provenance=Provenance(places=places)).locating_errors():
        for key in content:
            if (name := key if key == "inherits" else canonical_key(str(key))) in spellings:
                raise ConfigError(f"is given as both {spellings[name]} and {key}. Keep one.", (name,))
            spellings[name] = key
        has_both = all(content.get(key) is not None for key in ("val_dataset", "evaluators"))
        require(not has_both, "val_dataset", "and evaluators are both given. Keep one.")
    return Document({name: content[key] for name, key in spellings.items()}, places, file, frozenset(content))


def _find(name: str, folder: Path) -> Path:
    path = folder / os.path.expanduser(name)  # noqa: PTH111  (pathlib's raises for an unknown user)
    recipe = next((file for known, file in recipes().items() if _letters(known) == _letters(name)), None)
    for candidate in (path, recipe, path / CONFIG):
        if candidate and os.path.exists(candidate) and not candidate.is_dir():  # noqa: PTH110  (likewise, for a long name)
            return candidate
    has_folder = os.path.isdir(path.parent)  # noqa: PTH112
    nearby = [str(file) for pattern in ("*.yaml", "*.yml") if has_folder for file in path.parent.glob(pattern)]
    hint = suggest(name, [*recipes(), *nearby[:20]])
    hint = hint if hint.endswith("?") else "See: jcomposer list recipes"
    raise JComposerError(f"'{name}' is neither a config file nor a recipe. {hint}")


def _letters(name: str) -> str:
    """Composer spells its recipes like `bert-base`, `glue/sst-2` and `gpt2_1,3b`, which is not `gpt2_13b`."""
    joined = re.sub(r"(?<=\w)[-/,](?=\w)", "_", name.lower())
    return re.sub(r"(?<=[a-z])_(?=\w)|(?<=\w)_(?=[a-z])", "", joined)
