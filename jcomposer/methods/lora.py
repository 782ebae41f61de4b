"""LoRA: low-rank updates beside frozen weights (Hu et al. 2021, arXiv:2106.09685)."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from ..core.arguments import BelowOne, Positive, PositiveInt, checked
from ..core.model.job import Job
from ..core.model.modules import extend, layers_by_path
from ..core.model.precision import storage_type
from ..core.model.variables import Frozen, retype
from ..core.random import named_key
from ..core.step.method import Method, Stage
from ..layers import Dropout
from ..layers.surgery import returns_copy
from ..utils.components import as_list
from ..utils.errors import ConfigError, require, suggest

__all__ = ["Adapted", "LoRA", "apply_lora", "merge_lora"]

Names = str | Sequence[str] | None


class Adapted(nnx.Module):
    """Mixed into a linear layer, which keeps its path: adds `lora_scale * lora_dropout(x) @ lora_A @ lora_B`."""

    lora_A: nnx.Param[jax.Array]
    lora_B: nnx.Param[jax.Array]
    lora_dropout: Dropout
    lora_scale: float
    stock_class: type

    def __call__(self, x: jax.Array, *args: Any, **options: Any) -> jax.Array:
        y = super().__call__(x, *args, **options)
        down, up = self.lora_A[...].astype(y.dtype), (self.lora_scale * self.lora_B[...]).astype(y.dtype)
        rows = self.lora_dropout(x).astype(y.dtype).reshape(*x.shape[: x.ndim - _input_axes(self)], -1)
        return y + (rows @ down @ up).reshape(y.shape)


@returns_copy
@checked
def apply_lora(
    model: nnx.Module,
    r: PositiveInt = 8,
    lora_alpha: Positive = 8,
    lora_dropout: BelowOne = 0.0,
    target_modules: Names = None,
    bias: Literal["none", "all", "lora_only"] = "none",
    modules_to_save: Names = None,
    base_dtype: Literal["fp32", "bf16"] = "fp32",
    *,
    key: jax.Array | None = None,
) -> nnx.Module:
    """A copy of `model` that computes the same, in which only what LoRA trains is an `nnx.Param`."""
    model, root = nnx.clone(model), jax.random.key(0) if key is None else key
    layers = layers_by_path(model)
    saved = getattr(model, "lora_trained", ()) if modules_to_save is None else modules_to_save
    saved = tuple(f"{path}." for path in _named(layers, saved, "modules_to_save"))
    targets = _targets(model, layers, target_modules, saved)

    for path, held in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        owner, _, name = ".".join(map(str, path)).rpartition(".")
        is_trained_bias = name == "bias" and (bias == "all" or (bias == "lora_only" and owner in targets))
        if not is_trained_bias and not f"{owner}.".startswith(saved):
            _retype(held, Frozen, jnp.bfloat16 if base_dtype == "bf16" and held.ndim > 1 else held.dtype)
    for target in targets:
        _adapt(layers[target], r, lora_alpha / r, lora_dropout, named_key(root, target))
    return model


@returns_copy
@checked
def merge_lora(model: nnx.Module) -> nnx.Module:
    """A copy of `model` with each update added to its kernel, and all weights trainable again, in float32."""
    model = nnx.clone(model)
    for _, held in nnx.to_flat_state(nnx.state(model, Frozen)):
        _retype(held, nnx.Param, jnp.promote_types(held.dtype, jnp.float32))
    layer: Any
    for layer in (layer for layer in layers_by_path(model).values() if isinstance(layer, Adapted)):
        update = jnp.matmul(layer.lora_A[...], layer.lora_B[...], precision="highest")
        layer.kernel[...] += layer.lora_scale * update.reshape(layer.kernel.shape)
        object.__setattr__(layer, "__class__", layer.stock_class)
        del layer.lora_A, layer.lora_B, layer.lora_dropout, layer.lora_scale, layer.stock_class
    return model


def _targets(model: nnx.Module, layers: dict[str, Any], names: Names, saved: tuple[str, ...]) -> list[str]:
    if any(isinstance(layer, Adapted) for layer in layers.values()):
        raise ConfigError("the model has adapters already. Merge them first, with jcomposer.functional.merge_lora.")
    linears = [path for path, layer in layers.items() if _input_axes(layer) and not f"{path}.".startswith(saved)]
    names = getattr(model, "lora_targets", "all-linear") if names is None else names
    if names == "all-linear":  # as in PEFT, neither a language model's head nor a router
        targets = [path for path in linears if path != "lm_head" and not path.endswith("mlp.gate")]
    else:
        targets = _named(linears, names, "target_modules")
    require(targets, "target_modules", "found no nnx.Linear to adapt." if names else "names no layer.")
    return targets


def _named(paths: Iterable[str], names: Names, key: str) -> list[str]:
    """As in PEFT: the ends of paths, or one regular expression for whole ones."""
    paths, found = list(paths), set()
    for name in as_list(names):
        try:
            own = {path for path in paths if f".{path}".endswith(f".{name}") or re.fullmatch(name, path)}
        except re.error as error:
            raise ConfigError(f"{name!r} is not a regular expression: {error}.", (key,)) from None
        ends = {end for path in paths if (end := path.rpartition(".")[2]).isidentifier()}
        is_tied = (key, name) == ("modules_to_save", "lm_head") and not own
        require(not is_tied, key, "has lm_head, and this model has none: a tied head is its embedding. Leave it out.")
        kind = "linear layer" if key == "target_modules" else "layer"
        require(own, key, f"{name!r} names no {kind}. {suggest(name, ends)}")
        found |= own
    return sorted(found)


def _input_axes(layer: Any) -> int:
    """How many last axes a linear layer reads. Any other layer has none."""
    if isinstance(layer, nnx.LinearGeneral) and not layer.batch_axis:
        return len(layer.axis) * (tuple(layer.axis) == tuple(range(-len(layer.axis), 0)))
    return int(isinstance(layer, nnx.Linear))


def _retype(held: Any, kind: type, dtype: Any) -> None:
    retype(held, kind)
    held.set_value(held[...].astype(dtype))


def _adapt(layer: Any, rank: int, scale: float, dropout: float, key: jax.Array) -> None:
    shape, axes, stock_class = layer.kernel.shape, _input_axes(layer), type(layer)
    inputs, outputs = math.prod(shape[:axes]), math.prod(shape[axes:])
    adapted, bound = extend(layer, Adapted), inputs**-0.5
    adapted.lora_A = nnx.Param(jax.random.uniform(key, (inputs, rank), minval=-bound, maxval=bound))
    adapted.lora_B = nnx.Param(jnp.zeros((rank, outputs)))
    adapted.lora_dropout = Dropout(dropout, rngs=nnx.Rngs(named_key(key, "dropout")))
    adapted.lora_scale, adapted.stock_class = scale, stock_class


@dataclass(frozen=True)
class LoRA(Method):
    """Freezes the model, and trains a low-rank update to some of its linear layers."""

    r: PositiveInt = 8
    lora_alpha: Positive = 8
    lora_dropout: BelowOne = 0.0
    target_modules: Names = None
    bias: Literal["none", "all", "lora_only"] = "none"
    modules_to_save: Names = None
    base_dtype: Literal["fp32", "bf16"] | None = None
    adapter_only: bool | None = None

    name = "lora"
    stage = Stage.REWRITE + 80  # after the rewrites that build layers, which it then freezes too
    by_hand = "nnx.LoRA layers"
    usual: ClassVar[dict[str, str]] = {"base_dtype": "fp32"}  # left out, it follows the precision
    renamed: ClassVar[dict[str, str]] = {"should_save_peft_only": "adapter_only"}

    def __post_init__(self) -> None:
        for name in ("target_modules", "modules_to_save"):
            if isinstance(names := getattr(self, name), list):
                object.__setattr__(self, name, tuple(names))

    def rewrite(self, model: nnx.Module, key: jax.Array, job: Job) -> nnx.Module:
        choice = self.target_modules, self.bias, self.modules_to_save, self.base_dtype or storage_type(job.precision)
        return apply_lora(model, self.r, self.lora_alpha, self.lora_dropout, *choice, key=key)
