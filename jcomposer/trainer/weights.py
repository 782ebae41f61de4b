"""Where a run's weights come from: its own checkpoint, `load_path`, a pretrained model, or the seed."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from ..checkpoint import Checkpoint, Manifest, open_checkpoint
from ..checkpoint.pieces import named_leaves
from ..checkpoint.rebuild import refuse_foreign
from ..checkpoint.selection import Selection
from ..config.kinds import name_of
from ..config.resolve import RunConfig
from ..core.model.reference import REFERENCE
from ..core.model.variables import Variables
from ..core.paths import matches
from ..core.step.method import Method
from ..core.step.state import TrainState
from ..core.step.step import Step
from ..core.timeline.clock import Clock
from ..core.timeline.timeline import Timeline
from ..data.conventions import Heritage, heritage_of
from ..data.pipeline.source import Source
from ..interop import formats
from ..interop.bases import with_base
from ..interop.composer import ComposerRun
from ..interop.donors import find_donor
from ..interop.families import FAMILIES
from ..interop.importing import read_content
from ..interop.pretrained import Pretrained
from ..interop.torch_models import around, is_torch_model, makes_torch
from ..interop.weights import Weights
from ..methods import Freeze, LoRA, LowPrecisionGroupNorm, LowPrecisionLayerNorm
from ..models import (
    MODELS,
    MaskedLanguageModeling,
)
from ..models.building import task_for
from ..storage import Location, locate
from ..utils.components import Component
from ..utils.errors import ConfigError, JComposerError, at, require, warn
from ..utils.validation import written_arguments
from .heads import check_head, classes_for, head_for
from .resume import ResumePlan

__all__ = ["WeightSource", "load_path_of", "may_replace_head", "open_source"]

# These change what a language model computes, and none of its shapes.
_UNSEEN_IN_WEIGHTS = (
    *("n_head", "num_attention_heads", "activation_function", "hidden_act", "sliding_window", "num_experts_per_tok"),
    *("layer_norm_epsilon", "layer_norm_eps", "rms_norm_eps", "rope_theta", "rope_scaling"),
)
_KEEP_THE_WEIGHTS = (Freeze, LoRA, LowPrecisionLayerNorm, LowPrecisionGroupNorm)
# Weights compute the same without these.
_OPTIONAL_REWRITES = {"freeze", "ghost_batchnorm", "gyro_dropout", "low_precision_groupnorm", "low_precision_layernorm"}
_LOADING_ADVICE = "To load it in part, name layers in load_ignore_keys, or set load_strict_model_weights: false."


def open_source(config: RunConfig, resumed: Checkpoint | None = None) -> "WeightSource":
    """Chooses the weights. Beside one of our checkpoints, a pretrained model gives only the architecture."""
    load_path, hub = load_path_of(config), _pretrained(config.model)
    if resumed:
        return FromCheckpoint(hub, with_base(resumed), is_own=True)
    if isinstance(load_path, Location) and not formats.recognizes(load_path):
        return FromCheckpoint(hub, with_base(open_checkpoint(load_path)), is_own=False)
    if load_path:
        require(not hub, "load_path", "and model: pretrained both give the initial weights. Keep one.")
        weights = ComposerRun.of(str(load_path), read_content(load_path), weights_only=config.load_weights_only)
        name = load_path if isinstance(load_path, str) else load_path.local
        return FromStateDict(weights, find_donor(name) if name else None)
    return FromHub(hub) if hub else WeightSource(heritage_of(config.model))


def load_path_of(config: RunConfig) -> Location | str | None:
    """A name on the hub stays text."""
    if isinstance(config.load_path, str) and formats.is_hub_name(config.load_path):
        return config.load_path
    return locate(config.load_path, "load_path") if config.load_path else None


class WeightSource:
    """Weights that are drawn from the seed, or came with the model. Its subclasses read theirs.

    Attributes:
        heritage: The tokenizer, classes and preprocessing that the weights expect.
        hub: The model that `model: pretrained` names. Nothing of it is fetched until it is asked for.
        resumed: The run's own checkpoint, if it goes on from one.
        saved: The manifest of the weights, if they are from one of jcomposer's checkpoints.
        new_layers: Those of a pretrained model that start afresh, such as a head for other classes.
    """

    hub: Pretrained | None = None
    resumed: Checkpoint | None = None
    saved: Manifest | None = None
    new_layers: tuple[str, ...] = ()

    def __init__(self, heritage: Heritage) -> None:
        self.heritage = heritage

    def continued(self, config: RunConfig) -> Manifest | None:
        """Of the checkpoint whose clock, precision and microbatches the run takes over."""
        return None

    def is_masked(self, config: RunConfig) -> bool:
        """Whether the model learns masked tokens, which the data must know before the model is built."""
        return isinstance(task_for(config.model, config.task), MaskedLanguageModeling)

    def is_pytorch(self, config: RunConfig) -> bool:
        """Whether the model is a PyTorch module, whose own images have their channels first."""
        return is_torch_model(config.model) or makes_torch(config.model)

    def pooling(self) -> Any:
        """How the weights were trained to make one vector of a text."""
        return "mean"

    def architecture(self, model: Any, config: RunConfig, data: Source, *, trains: bool) -> Any:
        """`model`; or for `pretrained`, the model that it is, with a head for the task and the data."""
        return model

    def resume_plan(self, config: RunConfig, identity: Mapping[str, Any], planned: Timeline) -> ResumePlan:
        return ResumePlan.at(Clock(), planned)

    def check(self, config: RunConfig, manifest: Manifest) -> None:
        """Points out where the weights would load without an error, and no longer compute what they did."""

    def adapter_base(self, step: Step) -> dict[str, Any] | None:
        """The frozen weights that checkpoints leave out, and the model that has them."""
        _refuse_adapter_only(step, "needs model: pretrained, and no load_path")
        return None

    def train_state(self, config: RunConfig, step: Step, resume: ResumePlan) -> TrainState:
        return step.init(config.seed)

    def describe(self, resume: ResumePlan, manifest: Manifest) -> str | None:
        """What to tell the user as the run starts."""
        return None


class FromCheckpoint(WeightSource):
    """The run's own checkpoint, or the one that `load_path` names."""

    saved: Manifest

    def __init__(self, hub: Pretrained | None, checkpoint: Checkpoint, *, is_own: bool) -> None:
        super().__init__(Heritage(checkpoint.manifest.conventions, checkpoint.manifest.tokenizer))
        self.hub, self.resumed = hub, checkpoint if is_own else None
        self._checkpoint, self.saved = checkpoint, checkpoint.manifest

    def continued(self, config: RunConfig) -> Manifest | None:
        return self.saved if self.resumed or not config.load_weights_only else None

    def is_masked(self, config: RunConfig) -> bool:
        if config.task or not self.hub:
            return super().is_masked(config)
        is_native = any(family.is_masked and family.model in self.saved.model for family in FAMILIES.values())
        return is_native or written_arguments(self.saved.model).get("head", "").endswith("MaskedLM")

    def is_pytorch(self, config: RunConfig) -> bool:
        return self.saved.layers[""]["type"] == "TorchModel" if self.hub else super().is_pytorch(config)

    def pooling(self) -> Any:
        return written_arguments(self.saved.config["task"]).get("pooling") or "mean"

    def architecture(self, model: Any, config: RunConfig, data: Source, *, trains: bool) -> Any:
        saved = self.saved.model
        arguments = written_arguments(saved)
        if not self.hub:
            _check_settings(model, {} if self.resumed else arguments)
            return model
        if self.saved.identity["model"] == model.plain():  # so a run that has begun needs no hub
            refuse_foreign("model", saved, self.hub.trust_remote_code)
            return MODELS.parse(saved)
        count: dict[str, Any] = {"num_classes": arguments.get("num_classes", arguments.get("num_labels"))}
        if "transformers" in saved:
            count = {"num_classes": arguments["config"]["num_labels"], "head": arguments["head"]}
        component = dataclasses.replace(self.hub, **count | _beside_the_name(model)).component
        return component.given(new_layers=arguments.get("new_layers", ()))

    def resume_plan(self, config: RunConfig, identity: Mapping[str, Any], planned: Timeline) -> ResumePlan:
        if not self.continued(config):
            return super().resume_plan(config, identity, planned)
        resume = ResumePlan.of(self._checkpoint, config, identity, planned, is_own=bool(self.resumed))
        is_whole = self.resumed or not self.saved.weights_only
        require(is_whole, "load_path", "holds only weights. Set load_weights_only: true.")
        return resume

    def check(self, config: RunConfig, manifest: Manifest) -> None:
        if self.resumed:
            return
        saved, own = ({*map(name_of, each.rewrites)} for each in (self.saved, manifest))
        if (missing := sorted(map(str, saved - own - _OPTIONAL_REWRITES))) and config.load_strict_model_weights:
            problem = f"has weights for a model that {' and '.join(missing)} rewrote. List that under methods too."
            fix = "To load what fits without it, set load_strict_model_weights: false."
            raise ConfigError(f"{problem} {fix}", ("load_path",))
        for path, layer in manifest.layers.items():
            old, new = self.saved.layers.get(path, {}).get("lora_scale"), layer.get("lora_scale")
            if old and new and old != new:
                warn(f"The adapter in load_path had lora_alpha / r = {old:g}, and now has {new:g}. Its outputs change.")
                break

    def adapter_base(self, step: Step) -> dict[str, Any] | None:
        if not self.resumed:
            return super().adapter_base(step)
        base = self.saved.base if _may_save_adapter_only(step) else None
        return base and base | {"weights": sorted(step.job.skeleton.frozen.intersection(base["weights"]))}

    def train_state(self, config: RunConfig, step: Step, resume: ResumePlan) -> TrainState:
        advice = "To start a new run from it, use load_path and load_weights_only."
        selection = Selection(advice=advice) if self.resumed else _selection(config)
        selection = dataclasses.replace(selection, optional=resume.optional_arrays)
        if resume.saved and not self.saved.weights_only:
            return _restored(self._checkpoint, step, config.seed, selection)
        model = step.abstract_model
        if {*map(name_of, self.saved.rewrites)} - {"freeze"} or self.resumed or model.stock is model.job:
            params, buffers = step.abstract_state.variables  # a new run is its own reference
            buffers = {name: x for name, x in buffers.items() if self.resumed or not name.startswith(REFERENCE)}
            return step.init(config.seed, self._checkpoint.variables(Variables(params, buffers), selection))
        stock = step.layout.abstract(model.stock.variables)  # weights without a rewrite go in before this run's
        return step.init(config.seed, stock=self._checkpoint.variables(stock, selection))

    def describe(self, resume: ResumePlan, manifest: Manifest) -> str | None:
        if not resume.saved:
            return None
        changes = resume.describe(self.saved, manifest) if self.resumed else [*resume.changes.values()]
        heading = f"Resuming from {self._checkpoint.source}." + (" These settings have changed:" if changes else "")
        return "\n  ".join([heading, *changes])


class FromStateDict(WeightSource):
    """PyTorch's, Composer's or the hub's file in `load_path`. `donor` is the model in whose folder it lies."""

    def __init__(self, weights: Weights, donor: Any) -> None:
        conventions = donor.conventions if donor else {}
        super().__init__(Heritage(conventions, donor.address if "tokenizer" in conventions else None))
        self._weights, self._donor = weights, donor

    def architecture(self, model: Any, config: RunConfig, data: Source, *, trains: bool) -> Any:
        if self._donor and isinstance(model, Component):
            _check_settings(model, self._donor.described)
        return model

    def resume_plan(self, config: RunConfig, identity: Mapping[str, Any], planned: Timeline) -> ResumePlan:
        return ResumePlan.at(self._weights.clock(planned) or Clock(), planned)

    def train_state(self, config: RunConfig, step: Step, resume: ResumePlan) -> TrainState:
        return self._weights.first_state(step, config.seed, _selection(config), config.optimizer)

    def describe(self, resume: ResumePlan, manifest: Manifest) -> str | None:
        if isinstance(self._weights, ComposerRun):
            return f"Resuming from {self._weights.source}."
        return f"Starting from the weights of {self._weights.source}. {self._weights.remark}".strip()


class FromHub(FromStateDict):
    """A pretrained model's state dict, which is read once `architecture` knows what head the data needs."""

    hub: Pretrained

    def __init__(self, hub: Pretrained) -> None:
        self.hub, self.heritage = hub, Heritage(hub.conventions, hub.address if hub.is_language_model else None)

    def is_masked(self, config: RunConfig) -> bool:
        return super().is_masked(config) if config.task else self.hub.is_masked

    def is_pytorch(self, config: RunConfig) -> bool:
        return (not self.hub.is_language_model and self.hub.is_module) or self.hub.writes_targets

    def pooling(self) -> Any:
        return self.hub.pooling

    def architecture(self, model: Any, config: RunConfig, data: Source, *, trains: bool) -> Any:
        arguments: dict[str, Any] = _beside_the_name(model) | {"head": head_for(self.hub, config, data)}
        if not trains and self.hub.own_classes:
            check_head(self.hub, config.train_dataset, data)
            arguments["num_classes"] = _beside_the_name(config.model).get("num_classes")
        elif "num_classes" not in arguments and arguments["head"] in ("classes", "tags"):
            arguments["num_classes"] = classes_for(config.train_dataset, data, self.hub, arguments["head"])
        sized = dataclasses.replace(self.hub, **arguments)
        if sized.is_module:
            module, fresh, unused = sized.load(config.seed)
            model = around(module, sized.component.given(new_layers=list(fresh)))
            self._weights = Weights(str(sized.name), {}, fresh, unused)
        else:
            model, self._weights = sized.component, sized.weights()
        self.new_layers = self._weights.fresh
        if self.new_layers and not trains:
            raise JComposerError(f"{sized.name} has no weights for {self.new_layers[0]}. Fine-tune it first.")
        return model

    def train_state(self, config: RunConfig, step: Step, resume: ResumePlan) -> TrainState:
        return step.init(config.seed) if step.abstract_model.given else super().train_state(config, step, resume)

    def check(self, config: RunConfig, manifest: Manifest) -> None:
        if changing := _changing_weights(config.methods):
            frozen = " lora then freezes them." if any(isinstance(method, LoRA) for method in config.methods) else ""
            warn(f"{' and '.join(changing)} changes the pretrained model, and new layers start untrained.{frozen}")

    def adapter_base(self, step: Step) -> dict[str, Any] | None:
        if self.hub.trust_remote_code:  # which would have to run whenever a checkpoint is read
            _refuse_adapter_only(step, "cannot be kept beside trust_remote_code")
            return None
        if not _may_save_adapter_only(step) or _changing_weights(step.program.methods):
            return super().adapter_base(step)
        own = (*self.new_layers, REFERENCE, "*.lora_[AB]")  # frozen or not, the base does not have these
        frozen = (name for name in step.job.skeleton.frozen if not matches(name, own))
        return self.hub.identity() | {"weights": sorted(frozen)}


def may_replace_head(config: RunConfig) -> bool:
    return bool(config.load_ignore_keys) or not config.load_strict_model_weights


def _pretrained(model: Any) -> Pretrained | None:
    if not (isinstance(model, Component) and model.name == "pretrained"):
        return None
    with at("model", "pretrained"):
        require("name" in model.args, "name", "is required. For example, openai-community/gpt2")
    return Pretrained(**{key: x for key, x in model.args.items() if key in ("name", "config", "trust_remote_code")})


def _beside_the_name(pretrained: Any) -> dict[str, Any]:
    return {key: value for key, value in pretrained.args.items() if key != "name"}


def _selection(config: RunConfig) -> Selection:
    return Selection(config.load_ignore_keys, config.load_strict_model_weights, advice=_LOADING_ADVICE)


def _restored(checkpoint: Checkpoint, step: Step, seed: int, selection: Selection) -> TrainState:
    like = step.abstract_state
    wanted = named_leaves(like)
    saved = {name: signature for name, signature in checkpoint.manifest.arrays.items() if not name.startswith("eval.")}
    chosen = {name: wanted[name] for name in selection.choose(saved, wanted, checkpoint.source)}
    if "step" not in chosen:
        raise JComposerError(
            "load_ignore_keys leaves out the step. To start again from step 0, set load_weights_only: true."
        )
    arrays = {}
    if len(chosen) < len(wanted):  # the rest is made anew around the saved weights, as an average must be
        weights = checkpoint.read({name: x for name, x in chosen.items() if name.startswith(("params.", "buffers."))})
        groups = (
            {name: weights.pop(f"{kind}.{name}") for name in own if f"{kind}.{name}" in weights}
            for kind, own in like.variables._asdict().items()
        )
        made = named_leaves(step.init(seed, Variables(*groups)))
        arrays = {
            name: made.pop(name) for name in wanted if name not in chosen or name.startswith(("params.", "buffers."))
        }
        del made
    arrays |= checkpoint.read({name: x for name, x in chosen.items() if name not in arrays})
    state = jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in wanted])
    return state.replace(seed=step.layout.distribute(np.uint32(seed)))


def _check_settings(model: Any, trained_with: Mapping[str, Any]) -> None:
    """A setting that was left out must not make the weights of `load_path` compute something else."""
    if not (isinstance(model, Component) and MODELS.built_in(model.name)):
        return
    for key, default in model.plain()[model.name].items():
        if key in _UNSEEN_IN_WEIGHTS and key not in model.args and trained_with.get(key, default) != default:
            problem = f"is {default} by default, but the weights in load_path were trained with {trained_with[key]}."
            raise ConfigError(f"{problem} Set it.", ("model", model.name, key))


def _changing_weights(methods: Iterable[Method]) -> list[str]:
    return [each.name for each in methods if each.overrides("rewrite") and not isinstance(each, _KEEP_THE_WEIGHTS)]


def _may_save_adapter_only(step: Step) -> bool:
    return any(isinstance(method, LoRA) and method.adapter_only is not False for method in step.program.methods)


def _refuse_adapter_only(step: Step, problem: str) -> None:
    methods = step.program.methods
    problem = f"cannot be kept beside {others[0]}" if (others := _changing_weights(methods)) else problem
    if any(isinstance(method, LoRA) and method.adapter_only for method in methods):
        raise ConfigError(f"{problem}. Leave it out, to save all weights.", ("methods", "lora", "adapter_only"))
