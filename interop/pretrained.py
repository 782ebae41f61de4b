"""Models from the hub, or from a folder in its layout, as the built-in ones that they are."""

import contextlib
import functools
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jcomposer.core.paths import matches
from jcomposer.data.conventions import Conventions
from jcomposer.data.language.tokenizer import load_tokenizer
from jcomposer.models import MODELS
from jcomposer.utils.errors import ConfigError, JComposerError
from jcomposer.utils.validation import expand_path

from . import formats
from .families import FAMILIES, ModelMatch, Unsupported, arguments_for, classes_in, find_language_model, find_resnet
from .families.preprocessing import of_timm, of_transformers
from .formats.hub import read_settings
from .matching import weights_in
from .weights import Weights

__all__ = ["Pretrained", "find_pretrained"]


def find_pretrained(source: Any) -> "Pretrained | None":
    """Unless `source` is a run or a checkpoint. A name such as `runs/old` is taken for a path if `runs` is a folder."""
    if not isinstance(source, str | os.PathLike):
        return None
    is_name = isinstance(source, str) and formats.is_hub_name(source) and not Path(source).parent.is_dir()
    return Pretrained(source) if is_name or Path(os.path.expanduser(source), "config.json").is_file() else None  # noqa: PTH111


@dataclass(frozen=True, eq=False)
class Pretrained:
    name: str | os.PathLike[str]
    num_classes: int | None = None
    dropout: float | None = None

    @functools.cached_property
    def component(self) -> Any:
        """The built-in model, not built yet."""
        model, arguments = self._found.model, self._found.arguments
        if None in (arguments.get("num_classes", 0), arguments.get("num_labels", 0)):
            raise JComposerError(f"{self.name} has no head. Set num_classes to add one.")
        if self.dropout is not None:
            if not any(name.endswith("dropout") for name in arguments):
                raise JComposerError(f"{self.name} has no dropout to set. Leave dropout out.")
            arguments = arguments | {name: self.dropout for name in arguments if name.endswith("dropout")}
        try:
            return MODELS.parse({model: arguments})
        except ConfigError as error:
            raise JComposerError(f"{self._folder / 'config.json'}: {error}") from None

    @property
    def address(self) -> str:
        """Its name, or a folder's absolute path."""
        return str(self.name if self._is_on_the_hub else expand_path(self.name, "name"))

    @property
    def is_language_model(self) -> bool:
        return not self._is_resnet

    @property
    def is_masked(self) -> bool:
        family = FAMILIES.get(str(self._config.get("model_type")))
        return family is not None and family.is_masked

    @functools.cached_property
    def own_classes(self) -> int | None:
        """How many outputs its head for classes has, if it comes with one."""
        arguments = Pretrained(self.name)._found.arguments
        return arguments.get("num_classes", arguments.get("num_labels"))

    @functools.cached_property
    def conventions(self) -> Conventions:
        """As much as its files tell of the data that it was trained on."""
        with contextlib.suppress(JComposerError):  # it may come without a tokenizer
            if self.is_language_model:
                return {**self.told, "tokenizer": load_tokenizer(self.address).signature}
        return self.told

    @functools.cached_property
    def told(self) -> Conventions:
        """The conventions in its settings: its classes, and how its images are prepared."""
        try:
            told: dict[str, Any] = {"classes": classes} if (classes := classes_in(self._config)) else {}
            if self.is_language_model:
                return told
            if "architecture" in self._config:
                return told | of_timm(self._config)
            return told | of_transformers(read_settings(self._folder / "preprocessor_config.json"))
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            problem = (
                f"The labels or the preprocessing in the JSON files of {self.name} cannot be read ({error!r:.100})."
            )
            raise JComposerError(f"{problem} Correct them, or download them again.") from None

    @property
    def described(self) -> dict[str, Any]:
        """The arguments of a language model of a known family, as its config gives them."""
        model_type = str(self._config.get("model_type"))
        try:
            return arguments_for(model_type, self._config) if model_type in FAMILIES else {}
        except JComposerError as error:
            raise JComposerError(f"{self.name} {error}") from None

    def weights(self) -> Weights:
        fresh, unused = self._found.fresh, self._found.unused
        used = {name: x for name, x in self.tensors.items() if not matches(name, unused)}
        return Weights(str(self.name), used, fresh, tuple(name for name in unused if name not in fresh))

    def identity(self) -> dict[str, str]:
        """A name that finds these very weights again, and their hash."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.tensors.items()):
            digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
            digest.update(np.asarray(tensor).reshape(-1).view(np.uint8).data)
        pinned = f"{self.address.partition('@')[0]}@{self._folder.name}" if self._is_on_the_hub else self.address
        return {"name": pinned, "hash": f"sha256:{digest.hexdigest()}"}

    @functools.cached_property
    def tensors(self) -> dict[str, Any]:
        return weights_in(formats.read(self._folder), self.name)

    @functools.cached_property
    def _found(self) -> ModelMatch:
        find = find_resnet if self._is_resnet else find_language_model
        try:
            return find(self._config, lambda: self.tensors, self.num_classes)
        except Unsupported as problem:
            fix = problem.fix or (
                f"The built-in families are resnet, {', '.join(FAMILIES)}. "
                "For another model, build its layers yourself and call jcomposer.interop.from_torch."
            )
            raise JComposerError(f"{self.name} {problem}, which is not implemented. {fix}") from None

    @property
    def _is_resnet(self) -> bool:
        return "architecture" in self._config or self._config.get("model_type") == "resnet"

    @property
    def _is_on_the_hub(self) -> bool:
        return isinstance(self.name, str) and formats.is_hub_name(self.name)

    @functools.cached_property
    def _folder(self) -> Path:
        return formats.fetch(self.name)

    @functools.cached_property
    def _config(self) -> dict[str, Any]:
        return read_settings(formats.fetch(self.name, weights=False) / "config.json")
