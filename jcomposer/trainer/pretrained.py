"""What follows from `model: pretrained` or an earlier run: the built-in model, the tokenizer, an adapter's base."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from flax import nnx

from ..checkpoint import Checkpoint, Manifest
from ..config import Config
from ..core.batch import find_target
from ..core.components import Component
from ..core.errors import ConfigError, JComposerError, at, require, warn
from ..core.interop import interop
from ..core.job import Job
from ..core.method import Method
from ..core.paths import matches
from ..core.step import Step
from ..core.validation import plain
from ..data import Dataset
from ..data.conventions import PREPROCESSING, Conventions, Heritage, check_fine_tuning, heritage_of, names_classes
from ..data.own_classes import count_classes
from ..data.source import Source
from ..data.tokenizer import load_tokenizer
from ..data.tokenizer_files import absolute_name
from ..methods import LoRA, LowPrecisionGroupNorm, LowPrecisionLayerNorm
from ..models import MODELS, LanguageModeling, MaskedLanguageModeling
from .assembly import task_for, vocabulary_of
from .foreign import Foreign, load_path_of
from .token_labels import check_token_labels

__all__ = ["Ancestry", "check_head"]

_KEEP_THE_WEIGHTS = (LoRA, LowPrecisionLayerNorm, LowPrecisionGroupNorm)
_MOST_TOKENS_FOR_BYTES = 1024  # a larger vocabulary is more than padding
# These change what a language model computes, and none of its shapes.
_UNSEEN_IN_WEIGHTS = (
    *("n_head", "num_attention_heads", "activation_function", "hidden_act", "sliding_window", "num_experts_per_tok"),
    *("layer_norm_epsilon", "layer_norm_eps", "rms_norm_eps", "rope_theta", "rope_scaling"),
)


@dataclass(frozen=True, eq=False)
class Ancestry:
    """Where a run's model comes from. One that has begun needs no hub.

    Attributes:
        earlier: The run's own checkpoint, or else the one that it loads.
        hub: The pretrained model. Nothing of it is fetched until it is asked for.
        donor: The one whose weights `load_path` names, for a model that the config describes by itself.
        given: What came with a model that was handed over from Python.
        resumes: Whether `earlier` is the run's own.
    """

    earlier: Manifest | None
    hub: Any
    donor: Any
    given: Heritage
    resumes: bool

    @classmethod
    def of(cls, config: Config, own: Checkpoint | None, loaded: Checkpoint | None) -> "Ancestry":
        earlier = checkpoint.manifest if (checkpoint := own or loaded) else None
        given = heritage_of(None if config.load_path else config.model)
        if not _is_pretrained(config.model):
            return cls(earlier, None, None if earlier else _donor(config), given, bool(own))
        with at("model", "pretrained"):
            require("name" in config.model.args, "name", "is required. For example, openai-community/gpt2")
        return cls(earlier, interop("pretrained").Pretrained(config.model.args["name"]), None, given, bool(own))

    @property
    def conventions(self) -> Conventions:
        """Of the data that the first weights were trained on."""
        return (self.earlier or self.hub or self.donor or self.given).conventions

    @property
    def tokenizer(self) -> str | None:
        """The name of the first weights' own."""
        if self.earlier:
            return self.earlier.tokenizer
        if self.hub:
            return self.hub.address if self.hub.is_language_model else None
        if self.donor:
            return self.donor.address if "tokenizer" in self.conventions else None
        return self.given.tokenizer

    def learnt(self, source: Source, config: Config, pretrained: Any) -> Conventions:
        """After training on `source`. What that does not tell stays as the first weights had it.

        Under `inherited` is what the data set could follow, so that it follows the same when the run resumes.
        """
        first, told = dict(self.conventions), dict(config.train_dataset.conventions(source, training=True))
        if not self.resumes and (_may_replace_head(config) or (pretrained and pretrained.fresh)):
            first.pop("classes", None)
        check_fine_tuning(first, told)
        if "classes" in first and not names_classes(told):
            told["classes"] = first["classes"]
        follows = (*PREPROCESSING, *["classes"] * (getattr(config.train_dataset, "class_index", None) is not None))
        inherited = {key: x for key, x in self._inherited.items() if key in follows}
        kept = {key: x for key, x in first.items() if key in PREPROCESSING}
        return kept | self._tokenizer_of(told, config) | told | ({"inherited": inherited} if inherited else {})

    def settle(self, config: Config, *, trains: bool = True) -> Config:
        """`config`, with a model's folder absolute, one tokenizer throughout, and data that follows the model."""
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
        # Fewer classes than the model has get a head of their own, where that may be replaced.
        of_all = trains and bool(self.hub or _may_replace_head(config)) and not self.resumes
        with at("train_dataset"):
            dataset = dataset.following(self._inherited if trains else self.conventions, training=trains, of_all=of_all)
        name = name or (getattr(dataset, "tokenizer", None) if trains else None)
        return dataclasses.replace(config, train_dataset=dataset, tokenizer=name and absolute_name(name))

    def written(self, written: Mapping[str, Any], config: Config) -> dict[str, Any]:
        """The keys that `settle` has decided, as plain data."""
        dataset, spec = config.train_dataset, written["train_dataset"]
        if dataset.usual and isinstance(spec, dict):
            ((name, args),) = spec.items()
            spec = {name: {key: plain(dataset.setting(key)) if key in dataset.usual else x for key, x in args.items()}}
        model = {"model": config.model.plain()} if self.hub else {}
        return {"tokenizer": config.tokenizer, "train_dataset": spec} | model

    def model(self, model: Any, config: Config, source: Source, *, trains: bool) -> tuple[Any, Foreign | None]:
        """For `pretrained`, the built-in model that it is, and the weights to start from."""
        if not self.hub:
            self._check_settings(model)
            return model, None
        if self.earlier and self.earlier.identity["model"] == model.plain():
            return MODELS.parse(self.earlier.model), None
        args = {key: x for key, x in model.args.items() if key != "name"}
        if self.earlier:  # only its architecture: the weights are the checkpoint's
            sizes = next(iter(self.earlier.model.values()))
            count = {"num_classes": sizes.get("num_classes", sizes.get("num_labels"))}
            return dataclasses.replace(self.hub, **count | args).component, None
        require(not config.load_path, "load_path", "and model: pretrained both give the first weights. Keep one.")
        if not trains and self.hub.own_classes:
            check_head(self.hub, config.train_dataset, source)
            args["num_classes"] = config.model.args.get("num_classes")
        elif "num_classes" not in args and _has_class_labels(source, config):
            args["num_classes"] = _count_classes(config.train_dataset)
        hub = dataclasses.replace(self.hub, **args)
        component, weights = hub.component, hub.weights()
        if weights.fresh and not trains:
            raise JComposerError(f"{hub.name} has no weights for {weights.fresh[0]}. Fine-tune it first.")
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

    def check_tokens(self, given: Config, settled: Config, job: Job, source: Source) -> None:
        """Refuses bytes in place of the tokens that weights were trained on, and labels that the task would misread."""
        if not given.task:
            check_token_labels(source.known(), job.task, "train_dataset")
        if (
            not settled.tokenizer
            or given.tokenizer
            or getattr(given.train_dataset, "tokenizer", None)
            or self.tokenizer
        ):
            return
        predicts_tokens = isinstance(job.task, LanguageModeling | MaskedLanguageModeling)
        size = vocabulary_of(job) or (job.outputs.shape[-1] if predicts_tokens else 0)
        problem = f"Text would be read as bytes, since no tokenizer is named, but the model has {size:,} tokens."
        is_loaded = bool(given.load_path) and size > source.facts.get("vocab_size", size)
        if is_loaded or (size > _MOST_TOKENS_FOR_BYTES and isinstance(given.model, nnx.Module)):
            raise ConfigError(f"{problem} Name the one that its weights were trained with, or bytes.", ("tokenizer",))
        if size > _MOST_TOKENS_FOR_BYTES:
            warn(f"{problem.replace('would be', 'is')} Name its own.")

    @property
    def _inherited(self) -> Conventions:
        """What the training data follows: the same at every start of a run."""
        return self.conventions.get("inherited", {}) if self.resumes else self.conventions

    def _tokenizer_of(self, told: Conventions, config: Config) -> dict[str, Any]:
        """Bare ids are taken to be those of the run's tokenizer."""
        if "tokenizer" in told or not config.tokenizer:
            return {}
        if self.tokenizer and config.tokenizer == absolute_name(self.tokenizer):
            return {key: x for key, x in self.conventions.items() if key == "tokenizer"}
        with at("tokenizer"):
            return {"tokenizer": load_tokenizer(config.tokenizer).signature}

    def _check_settings(self, model: Any) -> None:
        """A setting that was left out must not make the weights of `load_path` compute something else."""
        if self.resumes or not (isinstance(model, Component) and MODELS.built_in(model.name)):
            return
        saved = self.earlier and self.earlier.model
        theirs = next(iter(saved.values())) if isinstance(saved, dict) else self.donor.described if self.donor else {}
        for key, default in model.plain()[model.name].items():
            if key in _UNSEEN_IN_WEIGHTS and key not in model.args and theirs.get(key, default) != default:
                problem = f"is {default} by default, but the weights in load_path were trained with {theirs[key]}."
                raise ConfigError(f"{problem} Set it.", ("model", model.name, key))

    def _is_masked(self, config: Config) -> bool:
        if self.hub and not config.task:
            return "bert" in self.earlier.model if self.earlier else self.hub.is_masked
        return isinstance(task_for(config.model, config.task), MaskedLanguageModeling)


def check_head(hub: Any, dataset: Dataset, source: Source) -> None:
    """Before a pretrained classifier is scored as it is. Where it names its classes, the names are compared later."""
    count, own = source.facts.get("num_classes"), hub.own_classes
    if count and own and count != own and getattr(dataset, "class_index", None) is None:
        fix = "Fine-tune it first, or give the model's numbers for them as the class_index."
        raise ConfigError(f"has {count} classes, and {hub.name} has {own}. {fix}", ("val_dataset",))


def _has_class_labels(source: Source, config: Config) -> bool:
    examples = source.known()
    try:
        labels = examples[find_target(examples, config.task.target_key if config.task else None)]
    except JComposerError:
        return False
    return isinstance(labels, np.ndarray) and labels.ndim == 1 and labels.dtype.kind in "iu"


def _count_classes(dataset: Dataset) -> int:
    count = count_classes(getattr(dataset, "data", None))
    with at("model", "pretrained"):
        require(count, "num_classes", "is needed, since the data set does not tell how many classes it has.")
    return max(count or 0, 2)


def _may_replace_head(config: Config) -> bool:
    return bool(config.load_ignore_keys) or not config.load_strict_model_weights


def _changing_weights(methods: Iterable[Method]) -> list[str]:
    return [each.name for each in methods if each.overrides("rewrite") and not isinstance(each, _KEEP_THE_WEIGHTS)]


def _donor(config: Config) -> Any:
    path = load_path_of(config)
    name = path if isinstance(path, str | None) else path.local
    return name and interop("donors").find_donor(name)


def _is_pretrained(model: Any) -> bool:
    return isinstance(model, Component) and model.name == "pretrained"
