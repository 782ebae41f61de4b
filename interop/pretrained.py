"""Models from the hub, or from a folder in its layout, as built-in ones where a family fits, and else as PyTorch's."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Mapping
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
from .hub_modules import Loaded, fills_masks, image_processor, is_read, kind_of_head, load_module, transformers_spec
from .matching import weights_in
from .sentences import pooling_in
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
    """The arguments are those of the model `pretrained`.

    Attributes:
        head: The kind that the task needs, as `transformers_spec` takes it. By default it is `classes` if there is a
            number of them, and else its own.
    """

    name: str | os.PathLike[str]
    num_classes: int | None = None
    dropout: float | None = None
    config: Mapping[str, Any] | None = None
    trust_remote_code: bool = False
    head: str | None = None

    @functools.cached_property
    def is_module(self) -> bool:
        """Whether it runs as the module of transformers or timm, since no built-in family has it with that head."""
        is_special = self.config or self._config.get("auto_map") or self._config.get("quantization_config")
        native = ("classes", *{True: ("masked tokens",), False: ("next tokens",)}[self.is_masked])
        return bool(is_special) or self.head not in (None, *native) or self._match is None

    def load(self, seed: int, architecture: Any = None) -> Loaded:
        """As a module: its `component`, or the one that a run has stored."""
        return load_module(architecture or self.component, self._folder, self.own_classes, seed)

    @functools.cached_property
    def component(self) -> Any:
        """The model, not built yet."""
        if self.is_module:
            return MODELS.parse(self._timm() if self._is_timm else self._transformers())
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
        return bool({"vocab_size", "text_config"} & self._config.keys()) or self._config.get("model_type") in FAMILIES

    @property
    def is_masked(self) -> bool:
        if family := FAMILIES.get(str(self._config.get("model_type"))):
            return family.is_masked
        return self.is_language_model and fills_masks(self._config)

    @property
    def own_head(self) -> str | None:
        """The kind that it comes with, or for a bare language model the one that it was trained with."""
        if self._is_timm:
            return "classes"
        if own := kind_of_head(self._config):
            return own
        is_bare = self.is_language_model and not any("For" in name for name in self._config.get("architectures") or ())
        return None if not is_bare else "masked tokens" if self.is_masked else "next tokens"

    @property
    def writes_targets(self) -> bool:
        return bool(self._config.get("is_encoder_decoder"))

    @functools.cached_property
    def own_classes(self) -> int | None:
        """How many outputs its head for classes has, if it comes with one."""
        if not (self.config or (stock := Pretrained(self.name)).is_module):
            return stock._found.arguments.get("num_classes", stock._found.arguments.get("num_labels"))
        if self._is_timm:
            return self._config.get("num_classes", self._config.get("pretrained_cfg", {}).get("num_classes")) or None
        count = len(self._config.get("id2label") or range(self._config.get("num_labels", 2)))
        return count if self.own_head in ("classes", "tags") else None

    @property
    def pooling(self) -> str:
        """How sentence-transformers makes one vector of its tokens'."""
        return pooling_in(self._folder, str(self.name))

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
            if self._is_timm:
                return told | of_timm(self._config)
            if self._is_resnet:
                return told | of_transformers(read_settings(self._folder / "preprocessor_config.json"))
            return told | (of_transformers(processor) if (processor := image_processor(self._folder)) else {})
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

    def _timm(self) -> dict[str, Any]:
        if self.head not in (None, "classes"):
            raise JComposerError(f"{self.name} classifies images, and cannot give {self.head}. Choose another model.")
        if not (count := self.num_classes or self.own_classes):
            raise JComposerError(f"{self.name} has no head. Set num_classes to add one.")
        given = {key: self._config[key] for key in ("global_pool",) if key in self._config}
        recorded = self._config.get("model_args") or {}
        given |= {
            key: x for key, x in recorded.items() if not key.startswith(("num_classes", "pretrained", "checkpoint"))
        }
        given |= self.config or {}
        arguments = given | ({} if self.dropout is None else {"drop_rate": self.dropout})
        if (own := self._config.get("pretrained_cfg", {})).get("fixed_input_size") and "input_size" in own:
            arguments = {"img_size": own["input_size"][1:]} | arguments
        return {"timm": {"name": self._config["architecture"], "num_classes": count, "arguments": arguments}}

    def _transformers(self) -> dict[str, Any]:
        changes: dict[str, Any] = {"num_labels": self.num_classes} if self.num_classes else {}
        if self.num_classes not in (None, self.own_classes):
            changes["problem_type"] = None
        if self.is_language_model and self._config.get("pad_token_id") is None and self.num_classes:
            tokenizer = load_tokenizer(self.address)  # a decoder finds its last token by the padding's id
            changes["pad_token_id"] = tokenizer.eos_id if tokenizer.pad_id is None else tokenizer.pad_id
        head = self.head or (None if self.num_classes in (None, self.own_classes) else "classes")
        trusted = self.address if self.trust_remote_code else None
        changes |= self.config or {}
        return {"transformers": transformers_spec(str(self.name), self._config, changes, head, self.dropout, trusted)}

    @property
    def _found(self) -> ModelMatch:
        assert self._match
        return self._match

    @functools.cached_property
    def _match(self) -> ModelMatch | None:
        find = find_resnet if self._is_timm or self._is_resnet else find_language_model
        try:
            return find(self._config, lambda: self.tensors, self.num_classes)
        except Unsupported as problem:
            if problem.key and not is_read(self._config, problem.key):
                fix = "If that key has no effect, copy the model and delete it from config.json."
                raise JComposerError(f"{self.name} {problem}, which is not implemented. {fix}") from None
            return None

    @property
    def _is_timm(self) -> bool:
        return "architecture" in self._config

    @property
    def _is_resnet(self) -> bool:
        return self._config.get("model_type") == "resnet"

    @property
    def _is_on_the_hub(self) -> bool:
        return isinstance(self.name, str) and formats.is_hub_name(self.name)

    @functools.cached_property
    def _folder(self) -> Path:
        return formats.fetch(self.name)

    @functools.cached_property
    def _config(self) -> dict[str, Any]:
        return read_settings(formats.fetch(self.name, weights=False) / "config.json")
