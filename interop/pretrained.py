"""Models from the hub, or from a folder in its layout, as the built-in ones that they are."""

import functools
import json
import os
from dataclasses import dataclass
from typing import Any

from flax import nnx

from jcomposer.core.errors import JComposerError
from jcomposer.models import MODELS

from . import formats
from .importing import Weights, from_torch
from .matching import weights_in

__all__ = ["Pretrained", "from_pretrained"]

_HEAD = "fc"
_TIMM = {
    **{f"resnet{depth}": (f"resnet{depth}", {}) for depth in (18, 34, 50, 101, 152)},
    **{f"wide_resnet{depth}_2": (f"resnet{depth}", {"width_per_group": 128}) for depth in (50, 101)},
    "resnext50_32x4d": ("resnet50", {"groups": 32, "width_per_group": 4}),
    "resnext101_32x8d": ("resnet101", {"groups": 32, "width_per_group": 8}),
}
_DEPTHS = {
    ("basic", (2, 2, 2, 2)): 18,
    ("basic", (3, 4, 6, 3)): 34,
    ("bottleneck", (3, 4, 6, 3)): 50,
    ("bottleneck", (3, 4, 23, 3)): 101,
    ("bottleneck", (3, 8, 36, 3)): 152,
}
_RESNET_OPTIONS = {"hidden_act": "relu", "downsample_in_first_stage": False, "downsample_in_bottleneck": False}


def from_pretrained(name_or_folder: str | os.PathLike[str], num_classes: int | None = None, *, seed: int = 0) -> Any:
    """A model in eval mode. With another number of classes it gets a new head, drawn from `seed`."""
    pretrained = Pretrained(name_or_folder, num_classes)
    build = MODELS.parse(pretrained.architecture)
    weights = pretrained.weights()

    def make() -> Any:
        return build.given(rngs=nnx.Rngs(seed)).build()

    model = nnx.eval_shape(make)
    if weights.head:  # XLA drops the drawing of all the rest
        setattr(model, weights.head, nnx.jit(lambda: getattr(make(), _HEAD))())
    return from_torch(model, weights.weights, ignore=[weights.head] if weights.head else [])


@dataclass(frozen=True, eq=False)
class Pretrained:
    name: str | os.PathLike[str]
    num_classes: int | None = None

    @property
    def architecture(self) -> dict[str, Any]:
        """As a config would name the built-in model."""
        config = self._json("config.json")
        model, arguments = self._of_timm(config) if "architecture" in config else self._of_transformers(config)
        stem = next((x for x in self._tensors.values() if len(x.shape) == 4 and x.shape[2] == 7), None)
        if stem is None or not (self.num_classes or self.own_classes):
            raise JComposerError(f"{self.name} has no {'stem of 7x7' if stem is None else 'head. Give num_classes'}.")
        return {model: {**arguments, "num_classes": self.num_classes or self.own_classes, "in_channels": stem.shape[1]}}

    @property
    def own_classes(self) -> int | None:
        return next((x.shape[0] for name, x in self._tensors.items() if name in ("fc.bias", "classifier.1.bias")), None)

    @property
    def normalization(self) -> tuple[Any, Any] | None:
        """The mean and standard deviation that it was trained with, if it says."""
        said = self._json("config.json").get("pretrained_cfg", {}) | self._json("preprocessor_config.json")
        mean, std = (said.get(key, said.get(f"image_{key}")) for key in ("mean", "std"))
        return (tuple(mean), tuple(std)) if isinstance(mean, list) and isinstance(std, list) else None

    def weights(self) -> Weights:
        is_new = self.num_classes not in (None, self.own_classes)
        return Weights(str(self.name), self._tensors, _HEAD if is_new else None)

    @functools.cached_property
    def _folder(self) -> Any:
        return formats.fetch(self.name)

    @functools.cached_property
    def _tensors(self) -> dict[str, Any]:
        return weights_in(formats.read(self._folder), self.name)

    def _json(self, name: str) -> dict[str, Any]:
        file = self._folder / name
        try:
            return dict(json.loads(file.read_bytes())) if file.exists() else {}
        except (ValueError, TypeError) as error:
            raise JComposerError(f"{file} is not a JSON object: {error}. Mend it, or download it again.") from None

    def _of_timm(self, config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        if (name := str(config["architecture"])) not in _TIMM:
            raise self._refusal(f"is timm's {name}")
        if config.get("model_args") or config.get("global_pool", "avg") != "avg":
            raise self._refusal(f"has timm's options {config.get('model_args') or config['global_pool']}")
        return _TIMM[name]

    def _of_transformers(self, config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        if (kind := config.get("model_type")) != "resnet":
            raise self._refusal(f"is of the type {kind}")
        for option, value in _RESNET_OPTIONS.items():
            if config.get(option, value) != value:
                raise self._refusal(f"has {option}: {config[option]}")
        form = config.get("layer_type", "bottleneck"), tuple(config.get("depths", (3, 4, 6, 3)))
        if form not in _DEPTHS:
            raise self._refusal(f"has {form[0]} blocks in stages of {list(form[1])}")
        return f"resnet{_DEPTHS[form]}", {}

    def _refusal(self, problem: str) -> JComposerError:
        return JComposerError(
            f"{self.name} {problem}, which is not implemented. ResNets are. "
            "For another model, build its layers yourself and call jcomposer.interop.from_torch."
        )
