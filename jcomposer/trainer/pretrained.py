"""What follows from `model: pretrained` or an earlier run: the built-in model, the tokenizer, an adapter's base."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..checkpoint import Checkpoint, Manifest
from ..config import Config
from ..core.components import Component
from ..core.errors import at, require, warn
from ..core.interop import interop
from ..core.method import Method
from ..core.paths import matches
from ..core.step import Step
from ..data.conventions import Conventions, has_other_tokenizer
from ..data.loader import Loader
from ..data.tokenizer import load_tokenizer
from ..data.tokenizer_files import absolute_name
from ..methods import LoRA, LowPrecisionGroupNorm, LowPrecisionLayerNorm
from ..models import MODELS, MaskedLanguageModeling
from .assembly import task_for
from .foreign import Foreign

__all__ = ["Ancestry"]

_KEEP_THE_WEIGHTS = (LoRA, LowPrecisionLayerNorm, LowPrecisionGroupNorm)


@dataclass(frozen=True, eq=False)
class Ancestry:
    """Where a run's model comes from. One that has begun needs no hub.

    Attributes:
        earlier: The run's own checkpoint, or else the one that it loads.
        hub: The pretrained model. Nothing of it is fetched until it is asked for.
    """

    earlier: Manifest | None
    hub: Any

    @classmethod
    def of(cls, config: Config, own: Checkpoint | None, loaded: Checkpoint | None) -> "Ancestry":
        earlier = checkpoint.manifest if (checkpoint := own or loaded) else None
        if not _is_pretrained(config.model):
            return cls(earlier, None)
        with at("model", "pretrained"):
            require("name" in config.model.args, "name", "is required. For example, openai-community/gpt2")
        hub = interop("pretrained").Pretrained(config.model.args["name"])
        return cls(earlier, hub)

    @property
    def conventions(self) -> Conventions:
        """Of the data that the first weights were trained on."""
        return self.earlier.conventions if self.earlier else self.hub.conventions if self.hub else {}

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
        name = config.tokenizer or own
        if self.earlier:
            name = name or self.earlier.tokenizer
        elif self.hub and self.hub.is_language_model:
            name = name or self.hub.address
        dataset = config.train_dataset.for_model(name, self._is_masked(config))
        name = name or (getattr(dataset, "tokenizer", None) if trains else None)
        return dataclasses.replace(config, train_dataset=dataset, tokenizer=name and absolute_name(name))

    def model(self, model: Any, loader: Loader, config: Config) -> tuple[Any, Foreign | None]:
        """For `pretrained`, the built-in model that it is, and the weights to start from."""
        if not self.hub:
            return model, None
        if self.earlier and self.earlier.identity["model"] == model.plain():
            return MODELS.parse(self.earlier.model), None
        hub = dataclasses.replace(self.hub, **{key: x for key, x in model.args.items() if key != "name"})
        if self.earlier:  # only its architecture: the weights are the checkpoint's
            return hub.component, None
        require(not config.load_path, "load_path", "and model: pretrained both give the first weights. Keep one.")
        ours, theirs = getattr(loader.source.prepare, "normalization", None), hub.normalization
        if ours and theirs and not all(np.allclose(a, b, atol=0.02) for a, b in zip(ours, theirs, strict=True)):
            warn(f"{hub.name} was trained on images with the mean and deviation {theirs}, but these have {ours}.")
        return hub.component, hub.weights()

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

    def warn_of_other_tokenizer(self, conventions: Conventions) -> None:
        if "tokenizer" in conventions and has_other_tokenizer(self.conventions, conventions):
            warn("train_dataset has another tokenizer than the loaded weights had, so some ids mean something else.")

    def _is_masked(self, config: Config) -> bool:
        if self.hub and not config.task:
            return "bert" in self.earlier.model if self.earlier else self.hub.is_masked
        return isinstance(task_for(config.model, config.task), MaskedLanguageModeling)


def _changing_weights(methods: Iterable[Method]) -> list[str]:
    return [each.name for each in methods if each.overrides("rewrite") and not isinstance(each, _KEEP_THE_WEIGHTS)]


def _is_pretrained(model: Any) -> bool:
    return isinstance(model, Component) and model.name == "pretrained"
