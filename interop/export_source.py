"""What is converted: a checkpoint, a run or a model, with weights that are read one at a time."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils

from jcomposer.checkpoint import Checkpoint, open_checkpoint
from jcomposer.checkpoint.rebuild import rebuild_job
from jcomposer.core.model.job import Job
from jcomposer.core.model.linen import LinenModel
from jcomposer.core.model.modes import set_mode
from jcomposer.core.model.reference import drop_reference
from jcomposer.core.model.variables import Skeleton, Variables, split
from jcomposer.core.task.batch import Batch
from jcomposer.data.conventions import Conventions, heritage_of
from jcomposer.layers.description import describe_layers
from jcomposer.storage import Location
from jcomposer.utils.errors import JComposerError
from jcomposer.utils.validation import written_arguments

from .bases import with_base
from .families.preprocessing import exact_share
from .hazards import check_hazards, input_of
from .mapping import Layers, Rules
from .torch_models import as_flax

__all__ = ["ExportSource", "export_source_of", "saved_export_source"]


@dataclass(frozen=True, eq=False)
class ExportSource:
    """A model's weights, and what is known of it.

    Attributes:
        like: Each variable's shape and type.
        rebuild: Gives the model without its arrays. A checkpoint's may need code that it does not have.
        inputs: The shape and type of the model's one input, if that is known.
        config: Gives the resolved config of the run that trained it, or an empty one.
        conventions: Of the data that it was trained on, where they are known.
        batch: The shapes and types of a batch of that data, likewise.
    """

    layers: Layers
    like: Mapping[str, jax.ShapeDtypeStruct]
    read: Callable[[str], np.ndarray]
    rebuild: Callable[[], tuple[Skeleton, Variables]]
    inputs: jax.ShapeDtypeStruct | None = None
    config: Callable[[], Mapping[str, Any]] = dict
    conventions: Conventions = dataclasses.field(default_factory=dict)
    batch: Batch = None

    @classmethod
    def outline(cls, job: Job) -> "ExportSource":
        """Of a model that has no values yet."""
        like: dict[str, Any] = job.variables.params | job.variables.buffers
        inputs = input_of(job.batch, job.task.input_key)
        return cls(job.inspect(describe_layers), like, like.__getitem__, lambda: (job.skeleton, job.variables), inputs)

    @property
    def model_class(self) -> str:
        """The name of the model's class, or of its nearest ancestor in Flax or jcomposer."""
        return self.layers[""]["type"]

    @property
    def is_torch_model(self) -> bool:
        """Whether it came as a PyTorch module, so that its weights need no conversion."""
        return self.model_class == "TorchModel"

    @property
    def new_layers(self) -> list[str]:
        """The paths of those that a method put in the place of others."""
        kinds = ("BlurConv", "BlurMaxPool", "Factorized", "SqueezeExciteConv2d")
        return [path for path, layer in self.layers.items() if layer["type"] in kinds]

    @property
    def exporter(self) -> Any:
        """Of one that came as a PyTorch module. It holds that module, with other weights than these."""
        return self.outline_model().torch_exporter  # type: ignore[attr-defined]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: like.shape for name, like in self.like.items()}

    @property
    def served(self) -> Conventions:
        """Its conventions, with the size of its images, and the share of each that its run's evaluation kept."""
        sides, size = list(self.inputs.shape[1:-1] if self.inputs else ()), self.conventions.get("crop_size")
        if len(sides) == 2 and sides[0] == sides[1] != size:
            return {**self.conventions, "crop_size": sides[0], "crop_pct": 1}
        if not size or not (evaluators := self.config().get("val_dataset")):
            return self.conventions
        settings = written_arguments(evaluators[0]["dataset"])
        if (shorter_side := settings.get("resize_size") or 0) > 0:
            share = exact_share(settings.get("crop_size") or size, shorter_side)
            return {**self.conventions, "crop_pct": share, "crop_mode": settings.get("crop_mode") or "center"}
        return {**self.conventions, **{key: settings[key] for key in ("crop_pct", "crop_mode") if settings.get(key)}}

    def check_hazards(self, rules: Rules) -> None:
        check_hazards(self.layers, self.shapes, rules, self.inputs.shape if self.inputs else ())

    @property
    def pretrained(self) -> str | None:
        """The name of the model that its run started from."""
        model = self.config().get("model")
        return model["pretrained"]["name"] if isinstance(model, Mapping) and "pretrained" in model else None

    def outline_model(self) -> nnx.Module:
        """The Flax model with shapes in place of its arrays."""
        with jax.transfer_guard("allow"):
            return self.model(self.like.__getitem__)

    def model(self, value: Callable[[str], Any]) -> nnx.Module:
        """The Flax model in eval mode, with `value(name)` in each variable."""
        skeleton, names = self._rebuilt
        model = skeleton.merge(Variables(*({n: value(n) for n in group} for group in names)), jax.random.key(0))
        set_mode(model, train=False)
        drop_reference(model)
        return model

    @functools.cached_property
    def _rebuilt(self) -> tuple[Skeleton, Variables]:
        return self.rebuild()


def export_source_of(
    source: Any,
    model: Any = None,
    sample: Any = None,
    *,
    into: Any = None,
    raw: bool = False,
    allow_imports: bool = False,
) -> ExportSource:
    """`raw` takes the weights that training goes on from, where an average is kept beside them."""
    if isinstance(source, str | os.PathLike | Location):
        manifest = (checkpoint := open_checkpoint(source)).manifest
        is_own_module = manifest.layers[""]["type"] == "TorchModel" and not {"timm", "transformers"} & {*manifest.model}
        model = into if is_own_module and model is None else model
        return saved_export_source(checkpoint, model, raw=raw, allow_imports=allow_imports)
    if isinstance(source, Mapping) and "params" in source:
        source = LinenModel.around(source, model, sample)
    if isinstance(source, nnx.Module):
        conventions, tokenizer = heritage_of(source)
        return dataclasses.replace(_live(source), config=lambda: {"tokenizer": tokenizer}, conventions=conventions)
    if not hasattr(source, "train_step"):
        raise JComposerError(
            f"Expected a run's folder, a checkpoint, a result, an nnx model or Linen variables, "
            f"not a {type(source).__name__}."
        )
    job = source.train_step.job
    evaluated = source.model
    live = job.skeleton.merge(source.state.variables, jax.random.key(0)) if raw else evaluated
    exported = _live(live, input_of(job.batch, job.task.input_key))
    exported = dataclasses.replace(exported, conventions=heritage_of(evaluated).conventions, batch=job.batch)
    return dataclasses.replace(exported, config=lambda: getattr(source, "resolved_config", source.config))


def saved_export_source(
    checkpoint: Checkpoint, model: Any = None, *, raw: bool = False, allow_imports: bool = False
) -> ExportSource:
    checkpoint, manifest = with_base(checkpoint), checkpoint.manifest
    stored = manifest.weights
    if raw and manifest.weights_only:
        raise JComposerError(f"{checkpoint.source} was saved with only the weights for evaluation. Leave out raw.")
    if raw:
        stored = {name: f"{'params' if f'params.{name}' in manifest.arrays else 'buffers'}.{name}" for name in stored}
    reader = functools.cache(lambda: checkpoint.reader(stored.values()))

    def rebuild() -> tuple[Skeleton, Variables]:
        job = rebuild_job(checkpoint, model, allow_imports=allow_imports, convert=as_flax)
        return job.skeleton, job.variables

    like = {name: checkpoint.shape_of(array) for name, array in stored.items()}
    inputs = input_of(manifest.sample_shapes(), written_arguments(manifest.config["task"]).get("input_key"))
    return ExportSource(
        manifest.layers,
        like,
        lambda name: reader()(stored[name]),
        rebuild,
        inputs,
        config=lambda: manifest.config,
        conventions=manifest.conventions,
        batch=manifest.sample_shapes(),
    )


def _live(model: nnx.Module, inputs: jax.ShapeDtypeStruct | None = None) -> ExportSource:
    skeleton, variables = split(model)
    arrays = {
        name: x if getattr(x, "is_fully_addressable", True) else multihost_utils.process_allgather(x, tiled=True)
        for name, x in (variables.params | variables.buffers).items()
    }
    like = {name: jax.ShapeDtypeStruct(np.shape(x), jax.typeof(x).dtype) for name, x in arrays.items()}
    return ExportSource(
        describe_layers(model), like, lambda name: jax.device_get(arrays[name]), lambda: (skeleton, variables), inputs
    )
