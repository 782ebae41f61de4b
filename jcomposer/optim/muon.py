"""Muon: momentum, orthogonalised matrix by matrix (Jordan et al. 2024), on Optax's."""

import dataclasses
import glob
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import optax

from ..core.arguments import BelowOne, NonNegative, PositiveInt
from ..core.paths import matches, path_name
from ..core.timeline.timeline import Timeline
from ..layers.experts import holds_experts
from ..utils.components import Registry, as_list
from ..utils.errors import ConfigError, at, require, suggest
from .optimizers import SGD, Adam, AdamW, DecoupledAdamW, DecoupledSGDW, Optimizer
from .orthogonal import orthogonalize

__all__ = ["Muon"]

_FALLBACKS = Registry(
    "fallback",
    {"adamw": AdamW, "adam": Adam, "decoupled_adamw": DecoupledAdamW, "sgd": SGD, "decoupled_sgdw": DecoupledSGDW},
)
_HEADS = ("head", "lm_head", "fc", "classifier")
_NUMBERED_HEAD = re.compile(r"(?:fc|Dense_)(\d+)")
# Tables and vectors, some of which have several axes: an attention's bias is (heads, head size).
_NO_MATRIX = re.compile(r"(embed[^.]*(\.[^.]+)?|bias|scale|tokens?|(^|[._])pos(itions?)?)$", re.IGNORECASE)
_INTO_HEADS = re.compile(r"(^|\.)(query|key|value)\.kernel$")


@dataclass(frozen=True)
class Muon(Optimizer):
    """Muon for hidden matrices and convolution kernels, and `fallback` for every other parameter.

    `lr`, `weight_decay` and `param_groups` concern the former alone. The fallback has its own.

    Attributes:
        adjust_lr_fn: How the rate follows a matrix's shape, under the names of `torch.optim.Muon`.
        ns_dtype: The type of the iterations. By default it is bf16 in a run that computes in bf16, and else fp32.
        renormalize: Whether to rescale each matrix to the norm √outputs before its update.
        fallback: The optimizer of embeddings, the head, norms and biases, such as `{"sgd": {"lr": 0.1}}`.
        head: Globs for the output layer. By default it is found by call order, or else by its name.
    """

    lr: NonNegative = 0.02
    momentum: BelowOne = 0.95
    nesterov: bool = True
    ns_steps: PositiveInt = 5
    _: KW_ONLY
    adjust_lr_fn: Literal["original", "match_rms_adamw"] = "original"
    ns_dtype: Literal["fp32", "bf16"] | None = None
    renormalize: bool = False
    fallback: Any = "adamw"
    head: str | Sequence[str] | None = None

    usual: ClassVar[dict[str, str]] = {"ns_dtype": "fp32"}  # left out, it follows the precision

    def __post_init__(self) -> None:
        self._fallback()
        super().__post_init__()
        shared = not any({"fallback", "head"} & set(group) for group in self.param_groups)
        require(shared, "param_groups", "cannot set fallback or head. The fallback takes param_groups of its own.")

    def for_model(self, layers: Mapping[str, tuple[str, ...]], spared: Sequence[str] = ()) -> "Muon":
        """With the head that `layers`, each layer's parameters in call order, end in.

        A model whose head is tied to its embedding ends in a norm, and has no head of its own. The parameters in
        `spared` go to the fallback too.
        """
        last = next(reversed(list(layers.values())), ())
        kernels = tuple(glob.escape(name) for name in last if name.rpartition(".")[2] == "kernel")
        head = (*(kernels if self.head is None else as_list(self.head)), *map(glob.escape, spared))
        return dataclasses.replace(self, head=head) if head else self

    def check(self, timeline: Timeline) -> None:
        with at("fallback"):
            self._fallback().check(timeline)

    def rule(self) -> optax.GradientTransformation:
        momentum = optax.contrib.scale_by_muon(
            ns_steps=0,
            beta=self.momentum,
            nesterov=self.nesterov,
            weight_dimension_numbers=lambda updates: jax.tree.map_with_path(_axes, updates),
        )
        return self._with_decay(optax.chain(momentum, optax.stateless(self._orthogonalized)))

    def transformation(self) -> optax.GradientTransformation:
        rules = {"muon": super().transformation(), "fallback": self._fallback().transformation()}
        return optax.partition(rules, self._sides)

    def scheduled(self, schedule: optax.Schedule) -> optax.GradientTransformation:
        optimizer = super().scheduled(schedule)
        groups = {f"group{index}": group for index, (_, group) in enumerate(self.groups())} | {"rest": self}
        rescaled = {label for label, group in groups.items() if isinstance(group, Muon) and group._rescales}
        if not rescaled:
            return optimizer

        def chosen(params: optax.Params) -> Any:
            sides, labels = self._sides(params), self._labels(params)
            return jax.tree.map(lambda side, label: side == "muon" and label in rescaled, sides, labels)

        # After the schedule, which scales the step but must not scale this.
        rescale = optax.stateless(lambda updates, params: jax.tree.map_with_path(_from_unit_norm, updates, params))
        return optax.chain(optimizer, optax.masked(rescale, chosen))

    @property
    def _rescales(self) -> bool:
        return self.renormalize and self.lr > 0  # a rate of 0 is how a group is frozen

    def _fallback(self) -> Optimizer:
        with at("fallback"):
            fallback: Optimizer = _FALLBACKS.build(self.fallback, Optimizer)
        require(isinstance(fallback, Adam | SGD), "fallback", "must be a kind of Adam or SGD.")
        return fallback

    def _sides(self, params: optax.Params) -> Any:
        """`muon` or `fallback` for each parameter."""
        leaves = {path_name(path): (path, leaf) for path, leaf in jax.tree.leaves_with_path(params)}
        head = _usual_head(list(leaves)) if self.head is None else as_list(self.head)
        for pattern in head:
            if not any(matches(name, [pattern]) for name in leaves):
                raise ConfigError(f"'{pattern}' matches no parameter. {suggest(pattern, list(leaves)[:40])}", ("head",))
        own = {name for name, leaf in leaves.items() if _is_matrix(*leaf) and not matches(name, head)}
        require(own, "muon", "found no matrix besides embeddings and the head. Use adamw or sgd for this model.")
        for index, (patterns, _) in enumerate(self.groups()):
            for pattern in patterns:
                matched = {name for name in leaves if matches(name, [pattern])}
                if matched and not matched & own:
                    problem = f"'{pattern}' matches none of Muon's matrices. Move it to the fallback's param_groups."
                    raise ConfigError(problem, ("param_groups", index))
        return jax.tree.map_with_path(lambda path, _: "muon" if path_name(path) in own else "fallback", params)

    def _orthogonalized(self, updates: optax.Updates, params: optax.Params | None) -> optax.Updates:
        dtype = jnp.bfloat16 if self.ns_dtype == "bf16" else None
        whole = orthogonalize(updates, _fans, self.ns_steps, dtype)
        return jax.tree.map_with_path(self._scaled_by_shape, whole)

    def _scaled_by_shape(self, path: Any, update: jax.Array) -> jax.Array:
        inputs, outputs = _fans(path, update)
        if self.adjust_lr_fn == "match_rms_adamw":
            return update * (0.2 * math.sqrt(max(inputs, outputs)))
        return update * math.sqrt(max(1, outputs / inputs))


def _usual_head(names: Sequence[str]) -> list[str]:
    """Only among the model's outermost layers: deeper down, `fc` and `fc2` are hidden layers."""
    paths = [name.split(".") for name in names]
    levels = zip(*(path[:-2] for path in paths), strict=False)
    wrapper = [level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels)]  # Linen's params
    outermost = {path[len(wrapper)] for path in paths}
    numbered = {int(found[1]): layer for layer in sorted(outermost) if (found := _NUMBERED_HEAD.fullmatch(layer))}
    heads = [layer for layer in _HEADS if layer in outermost] or [numbered[n] for n in sorted(numbered)[-1:]]
    return [glob.escape(".".join([*wrapper, layer])) for layer in heads]


def _is_matrix(path: Any, leaf: jax.Array) -> bool:
    return leaf.ndim >= 2 and min(_fans(path, leaf)) > 1 and not _NO_MATRIX.search(path_name(path))


def _axes(path: Any, leaf: jax.Array) -> optax.contrib.MuonDimensionNumbers:
    """Flax's kernels end in their outputs: one axis, or an attention's (heads, head size)."""
    into_heads = leaf.ndim == 3 and leaf.shape[0] >= leaf.shape[2] and _INTO_HEADS.search(path_name(path))
    first_input, first_output = int(holds_experts(path_name(path), leaf.shape)), 1 if into_heads else leaf.ndim - 1
    inputs, outputs = range(first_input, first_output), range(first_output, leaf.ndim)
    return optax.contrib.MuonDimensionNumbers(tuple(inputs), tuple(outputs))


def _fans(path: Any, leaf: jax.Array) -> tuple[int, int]:
    inputs, outputs = (math.prod(leaf.shape[axis] for axis in axes) for axes in _axes(path, leaf))
    return inputs, outputs


def _from_unit_norm(path: Any, update: jax.Array, weight: jax.Array) -> jax.Array:
    """`update`, plus what takes the weights of each output to a mean square norm of 1."""
    norm, wanted = jnp.linalg.norm(weight.ravel()), math.sqrt(weight.size / _fans(path, weight)[0])
    return update + weight * (wanted / jnp.where(norm == 0, wanted, norm) - 1)
