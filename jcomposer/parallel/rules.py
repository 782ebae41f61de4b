"""Which axis of each array the `tensor`, `expert` and `fsdp` axes of the mesh split."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jax.sharding import PartitionSpec

from ..core.model.layout import Placement, Shape
from ..core.paths import matches
from ..layers.experts import holds_experts
from ..utils.errors import ConfigError, require, suggest, warn

__all__ = ["ShardingRules", "parse_style"]

_STYLES = ("colwise", "rowwise", "replicate")
_MIN_SHARDED_SIZE = 1024  # below this, gathering an array costs more than its memory is worth
_ATTENTION = ("query", "key", "value", "out")  # Flax's projections, whose heads are an axis of their own


def parse_style(glob: str, style: Any) -> str:
    """Also from PyTorch's `ColwiseParallel` and `RowwiseParallel`, or their names."""
    name = (style if isinstance(style, str) else type(style).__name__).lower().removesuffix("parallel")
    if name not in _STYLES:
        raise ConfigError(f"{style!r} is unknown. {suggest(name, _STYLES)}", (glob,))
    return name


@dataclass(frozen=True, eq=False)
class ShardingRules:
    """The first glob that matches a variable gives its tensor axis. FSDP takes the largest other that divides."""

    fsdp: int
    tensor: int
    layer_plan: Mapping[str, str]
    expert: int = 1

    def for_model(self, shapes: Mapping[str, Shape], tensor_plan: Mapping[str, str]) -> dict[str, Placement]:
        for glob in self.layer_plan:
            if not any(matches(name, [glob]) for name in shapes):
                layers = {name.rpartition(".")[0] for name in list(shapes)[:200]}
                raise ConfigError(f"matches no layer. {suggest(glob, layers)}", ("layer_plan", glob))
        plan = [*self.layer_plan.items(), *tensor_plan.items()] if self.tensor > 1 else []
        placements, uneven, stacked = {}, [], self._experts(shapes)
        for name, shape in shapes.items():
            glob, style = next((rule for rule in plan if matches(name, rule[:1])), ("", "replicate"))
            axis, why = _tensor_axis(name, shape, style), f"{glob} is {style}"
            if axis is not None and shape[axis] % self.tensor:
                uneven.append(f"{name} ({shape[axis]})")
                why, axis = f"{why}, but {self.tensor} does not divide {shape[axis]}", None
            placements[name] = self._place(shape, axis, why if glob else "", stacked.get(name))
        if self.tensor > 1 and not any("tensor" in placement.stored for placement in placements.values()):
            advice = f"Make it divide {', '.join(uneven[:3])}." if uneven else ""
            advice = advice or "Name some in layer_plan, as in {'*.up': colwise, '*.down': rowwise}."
            raise ConfigError(f"is {self.tensor}, but splits no layer of this model. {advice}", ("tensor",))
        if uneven:
            names = ", ".join(uneven[:3]) + (f" and {len(uneven) - 3} more" if uneven[3:] else "")
            warn(f"tensor: {self.tensor} does not divide {names}, so every device of a tensor group holds it whole.")
        return placements

    def for_shape(self, shape: Shape) -> Placement:
        return self._place(shape, None, "")

    def _experts(self, shapes: Mapping[str, Shape]) -> dict[str, int]:
        """The experts' kernels, each with the axis of its hidden units."""
        if self.expert == 1:
            return {}
        axes = {name: 1 if ".down_proj." in name else 2 for name, shape in shapes.items() if holds_experts(name, shape)}
        require(axes, "expert", f"is {self.expert}, but this model has no mixture of experts.")
        return axes

    def _place(
        self, shape: Shape, tensor_axis: int | None, tensor_rule: str, expert_axis: int | None = None
    ) -> Placement:
        if expert_axis is not None and shape[expert_axis] % (self.expert * self.tensor):
            expert_axis = 0 if shape[0] % self.expert == 0 else None
        taken = {"tensor": tensor_axis, "expert": expert_axis}
        free = [axis for axis, size in enumerate(shape) if axis not in taken.values() and size % self.fsdp == 0]
        if self.fsdp == 1:
            fsdp_axis, fsdp_rule = None, ""
        elif math.prod(shape) < _MIN_SHARDED_SIZE:
            fsdp_axis, fsdp_rule = None, "too small for fsdp"
        elif not free:
            fsdp_axis, fsdp_rule = None, f"fsdp: {self.fsdp} divides no free axis"
        else:
            fsdp_axis, fsdp_rule = max(free, key=lambda axis: shape[axis]), "fsdp takes the largest free axis"
        rule = (
            "; ".join(filter(None, ["" if expert_axis is None else "split over expert", tensor_rule, fsdp_rule]))
            or "no axis shards weights"
        )
        return Placement(shape, _spec(**taken, fsdp=fsdp_axis), _spec(**taken), rule)


def _tensor_axis(name: str, shape: Shape, style: str) -> int | None:
    """`colwise` splits a layer's outputs, and `rowwise` its inputs, or an embedding's vocabulary."""
    *_, layer, variable = f".{name}".split(".")
    if style == "replicate" or not shape:
        return None
    if (variable, style) in (("lora_A", "colwise"), ("lora_B", "rowwise")):  # that would split the rank
        return None
    if variable == "bias" or len(shape) == 1:
        return 0 if style == "colwise" else None
    if len(shape) == 3 and layer in _ATTENTION:
        return 1 if style == "colwise" else 0
    return len(shape) - (1 if style == "colwise" else 2)


def _spec(**axes: int | None) -> PartitionSpec:
    last = max((axis for axis in axes.values() if axis is not None), default=-1)
    return PartitionSpec(*(tuple(name for name in axes if axes[name] == axis) or None for axis in range(last + 1)))
