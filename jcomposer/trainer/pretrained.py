"""What follows from `model: pretrained` or an earlier run: the built-in model, the tokenizer, an adapter's base."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..checkpoint import Checkpoint, Manifest
from ..config import Config
from ..core.components import Component
from ..core.errors import at, require, warn
from ..core.interop import interop
from ..core.job import Job
from ..core.method import Method
from ..core.paths import matches
from ..core.step import Step
from ..data.conventions import Conventions
from ..data.source import Source
from ..data.tokenizer import load_tokenizer
from ..data.tokenizer_files import absolute_name
from ..methods import LoRA, LowPrecisionGroupNorm, LowPrecisionLayerNorm
from ..models import MODELS, MaskedLanguageModeling
from .assembly import task_for, vocabulary_of
from .foreign import Foreign, load_path_of

__all__ = ["Ancestry"]

_KEEP_THE_WEIGHTS = (LoRA, LowPrecisionLayerNorm, LowPrecisionGroupNorm)
_MOST_TOKENS_FOR_BYTES = 1024  # a larger vocabulary is more than padding


@dataclass(frozen=True, eq=False)
class Ancestry:
    """Where a run's model comes from. One that has begun needs no hub.

    Attributes:
        earlier: The run's own checkpoint, or else the one that it loads.
        hub: The pretrained model. Nothing of it is fetched until it is asked for.
        donor: The one whose weights `load_path` names, for a model that the config describes by itself.
    """

    earlier: Manifest | None
    hub: Any
    donor: Any = None

    @classmethod
    def of(cls, config: Config, own: Checkpoint | None, loaded: Checkpoint | None) -> "Ancestry":
        earlier = checkpoint.manifest if (checkpoint := own or loaded) else None
        if not _is_pretrained(config.model):
            return cls(earlier, None, None if earlier else _donor(config))
        with at("model", "pretrained"):
            require("name" in config.model.args, "name", "is required. For example, openai-community/gpt2")
        hub = interop("pretrained").Pretrained(config.model.args["name"])
        return cls(earlier, hub)

    @property
    def conventions(self) -> Conventions:
        """Of the data that the first weights were trained on."""
        origin = self.earlier or self.hub or self.donor
        return origin.conventions if origin else {}

    @property
    def tokenizer(self) -> str | None:
        """The name of the first weights' own."""
        if self.earlier:
            return self.earlier.tokenizer
        if self.hub:
            return self.hub.address if self.hub.is_language_model else None
        return self.donor.address if "tokenizer" in self.conventions else None

    def learnt(self, source: Source, config: Config) -> Conventions:
        """After training on `source`. Bare ids are taken to be those of the run's tokenizer."""
        conventions = source.conventions(training=True)
        if "tokenizer" in conventions or not config.tokenizer:
            return conventions
        if self.tokenizer and config.tokenizer == absolute_name(self.tokenizer):
            return {**conventions, **{key: x for key, x in self.conventions.items() if key == "tokenizer"}}
        with at("tokenizer"):
            return {**conventions, "tokenizer": load_tokenizer(config.tokenizer).signature}

    def settle(self, config: Config, *, trains: bool = True) -> Config:
        """`config`, with a model's folder absolute, and one tokenizer for its data, callbacks and checkpoints."""
        if self.hub:
            model = dataclasses.replace(config.model, args={**config.model.args, "name": self.hub.address})
            config = dataclasses.replace(config, model=model)
        own = getattr(config.train_dataset, "tokenizer", None) if trains else None
        if own and config.tokenizer:
            with at("tokenizer"):
                is_same = load_tokenizer(own).signature == load_tokenizer(config.tokenizer).signature
            require(is_same, "tokenizer", "is not the one that train_dataset names. Keep one.")
        name = config.tokenizer or own or self.tokenizer
        dataset = config.train_dataset.for_model(name, self._is_masked(config))
        name = name or (getattr(dataset, "tokenizer", None) if trains else None)
        return dataclasses.replace(config, train_dataset=dataset, tokenizer=name and absolute_name(name))

    def model(self, model: Any, config: Config, *, trains: bool) -> tuple[Any, Foreign | None]:
        """For `pretrained`, the built-in model that it is, and the weights to start from."""
        if not self.hub:
            return model, None
        if self.earlier and self.earlier.identity["model"] == model.plain():
            return MODELS.parse(self.earlier.model), None
        hub = dataclasses.replace(self.hub, **{key: x for key, x in model.args.items() if key != "name"})
        if self.earlier:  # only its architecture: the weights are the checkpoint's
            return hub.component, None
        require(not config.load_path, "load_path", "and model: pretrained both give the first weights. Keep one.")
        component, weights = hub.component, hub.weights()
        if weights.fresh and not trains:
            fix = "Fine-tune it first; or, for images of its own classes, give the class_index of them all."
            warn(f"{hub.name} has no weights for {weights.fresh[0]} that fit this data, so they are random. {fix}")
        return component, weights

    def base(self, step: Step, config: Config, weights: Any, *, is_own: bool) -> dict[str, Any] | None:
        """The frozen weights that checkpoints leave out, and the model that has them."""
        methods, frozen = step.program.methods, step.program.job.skeleton.frozen
        lora = next((method for method in methods if isinstance(method, LoRA)), None)
        if lora is None or lora.adapter_only is False:
            return None
        if is_own and self.earlier:
            base = self.earlier.base
            return base and base | {"weights": sorted(frozen.intersection(base["weights"]))}
        others = _changing_weights(methods)
        if others or not self.hub or self.earlier or config.load_path:
            problem = f"cannot be kept beside {others[0]}" if others else "needs model: pretrained, and no load_path"
            with at("methods", "lora"):
                require(not lora.adapter_only, "adapter_only", f"{problem}. Leave it out, to save all weights.")
            return None
        return self.hub.identity() | {"weights": sorted(name for name in frozen if not matches(name, weights.fresh))}

    def warn_of_changed_weights(self, manifest: Manifest, config: Config, *, is_loading: bool) -> None:
        """Where weights load without an error, but no longer compute what they did."""
        for path, layer in manifest.layers.items() if is_loading and self.earlier else ():
            old, new = self.earlier and self.earlier.layers.get(path, {}).get("lora_scale"), layer.get("lora_scale")
            if old and new and old != new:
                warn(
                    f"The adapter in load_path had lora_alpha / r = {old:g}, and now {new:g}, which changes its model."
                )
                break
        if is_loading and self.hub and not self.earlier and (changing := _changing_weights(config.methods)):
            frozen = " lora then freezes them." * any(isinstance(method, LoRA) for method in config.methods)
            warn(f"{' and '.join(changing)} changes the pretrained model, and new layers start untrained.{frozen}")

    def warn_of_guessed_tokenizer(self, given: Config, settled: Config, job: Job) -> None:
        named = given.tokenizer or getattr(given.train_dataset, "tokenizer", None) or self.tokenizer
        if settled.tokenizer and not named and (size := vocabulary_of(job) or 0) > _MOST_TOKENS_FOR_BYTES:
            warn(
                f"Text is read as bytes, since no tokenizer is named, but the model has {size:,} tokens. Name its own."
            )

    def _is_masked(self, config: Config) -> bool:
        if self.hub and not config.task:
            return "bert" in self.earlier.model if self.earlier else self.hub.is_masked
        return isinstance(task_for(config.model, config.task), MaskedLanguageModeling)


def _changing_weights(methods: Iterable[Method]) -> list[str]:
    return [each.name for each in methods if each.overrides("rewrite") and not isinstance(each, _KEEP_THE_WEIGHTS)]


def _donor(config: Config) -> Any:
    path = load_path_of(config)
    name = path if isinstance(path, str | None) else path.local
    return name and interop("pretrained").find_pretrained(name)


def _is_pretrained(model: Any) -> bool:
    return isinstance(model, Component) and model.name == "pretrained"
