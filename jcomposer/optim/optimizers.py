"""Composer's optimizers. Each is written at its initial rate; the schedule multiplies the whole update."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import optax

from ..core.arguments import NonNegative, Share, TakesSettings
from ..core.paths import matches, path_name
from ..core.timeline.timeline import Timeline
from ..utils.components import as_list
from ..utils.errors import ConfigError, at, require, suggest, warn
from ..utils.validation import validate_arguments
from . import transforms

__all__ = ["SGD", "Adam", "AdamW", "DecoupledAdamW", "DecoupledSGDW", "Optimizer", "RAdam", "RMSprop"]


@dataclass(frozen=True)
class Optimizer(metaclass=TakesSettings):
    """An update rule and its settings.

    Attributes:
        param_groups: Each holds `params`, one or more globs over dotted paths, and the settings that
            differ for those parameters. The first group that matches wins.
    """

    lr: NonNegative
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    param_groups: Sequence[Mapping[str, Any]] = ()

    _most_decay: ClassVar[float] = math.inf  # the largest sound `weight_decay / lr`, where decay is decoupled

    def __post_init__(self) -> None:
        self.groups()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            advice = " It holds settings. For a loop of your own, jcomposer.optim.make_optimizer turns it into Optax's."
            is_habit = name in ("init", "update", "step", "zero_grad")
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.{advice if is_habit else ''}")

    def check(self, timeline: Timeline) -> None:
        """Refuses settings that would spoil a run of this length."""
        is_halved = self.weight_decay * (timeline.planned_steps or math.inf) > math.log(2)
        require(not (self._decays_too_fast(10) and is_halved), "weight_decay", self._decay_advice())
        for index, (_, group) in enumerate(self.groups()):
            with at("param_groups", index):
                group.check(timeline)

    def rule(self) -> optax.GradientTransformation:
        """The update at the initial rate, for one group."""
        raise NotImplementedError

    def transformation(self) -> optax.GradientTransformation:
        if not self.param_groups:
            return self.rule()
        rules = {f"group{index}": group.rule() for index, (_, group) in enumerate(self.groups())}
        return optax.partition(rules | {"rest": self.rule()}, self._labels)

    def scheduled(self, schedule: optax.Schedule) -> optax.GradientTransformation:
        return transforms.scheduled(self.transformation(), schedule, self.lr)

    def groups(self) -> list[tuple[list[str], "Optimizer"]]:
        """Each group's globs, and this optimizer with its settings."""
        groups = []
        for index, group in enumerate(self.param_groups):
            with at("param_groups", index):
                settings = dict(group)
                globs = as_list(settings.pop("params", None))
                named = globs and all(isinstance(glob, str) for glob in globs)
                require(named, "params", "must name the group's parameters, such as '*.bias'.")
                settings = validate_arguments(type(self), settings) | {"param_groups": ()}
                groups.append((globs, dataclasses.replace(self, **settings)))
        return groups

    def _labels(self, params: optax.Params) -> Any:
        names = [path_name(path) for path, _ in jax.tree.leaves_with_path(params)]
        labels: dict[str, str] = {}
        for index, (globs, _) in enumerate(self.groups()):
            for glob in globs:
                if not any(matches(name, [glob]) for name in names):
                    problem = f"'{glob}' matches no parameter. {suggest(glob, names[:40])}"
                    raise ConfigError(problem, ("param_groups", index))
            taken = {name: f"group{index}" for name in names if name not in labels and matches(name, globs)}
            if not taken:
                problem = "all of this group's parameters belong to earlier groups. List it before them."
                raise ConfigError(problem, ("param_groups", index))
            labels |= taken
        return jax.tree.map_with_path(lambda path, _: labels.get(path_name(path), "rest"), params)

    # The three ways to decay weights.

    def _with_l2(self, direction: optax.GradientTransformation) -> optax.GradientTransformation:
        return optax.chain(self._decay(), direction, _scale(-self.lr))

    def _with_decay(self, direction: optax.GradientTransformation) -> optax.GradientTransformation:
        return optax.chain(direction, self._decay(), _scale(-self.lr))

    def _with_decoupled_decay(self, direction: optax.GradientTransformation) -> optax.GradientTransformation:
        if self._decays_too_fast(1):
            warn(f"weight_decay {self._decay_advice()}")
        sign = -1.0 if self.lr else 0.0  # a rate of 0 is how a group is frozen
        return optax.chain(direction, _scale(self.lr), self._decay(), optax.scale(sign))

    def _decays_too_fast(self, margin: float) -> bool:
        """Composer warns from 1e-3 on, whatever the rate."""
        return bool(self.lr and self.weight_decay >= 1e-3 and self.weight_decay > margin * self._most_decay * self.lr)

    def _decay_advice(self) -> str:
        return (
            f"{self.weight_decay:g} takes that fraction off every weight each step, whatever lr is. If it is a value "
            f"for adamw or sgd, use that optimizer, or multiply it by lr: {self.weight_decay * self.lr:g}."
        )

    def _decay(self) -> optax.GradientTransformation:
        decay = optax.add_decayed_weights(self.weight_decay) if self.weight_decay else optax.identity()
        return transforms.with_tunable_numbers(decay)


def _scale(rate: float) -> optax.GradientTransformation:
    return transforms.with_tunable_numbers(optax.scale(rate))


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent with momentum and L2 decay."""

    momentum: Share = 0.0
    dampening: Share = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        sound = not self.nesterov or (self.momentum and not self.dampening)
        require(sound, "nesterov", "needs momentum, and no dampening.")
        super().__post_init__()

    def rule(self) -> optax.GradientTransformation:
        return self._with_l2(self._direction())

    def _direction(self) -> optax.GradientTransformation:
        if self.momentum and self.dampening:
            return transforms.damped_trace(self.momentum, self.dampening)
        return optax.trace(self.momentum, self.nesterov) if self.momentum else optax.identity()


@dataclass(frozen=True)
class DecoupledSGDW(SGD):
    """SGD whose weight decay follows the schedule but not the rate."""

    _most_decay = 0.1

    def rule(self) -> optax.GradientTransformation:
        return self._with_decoupled_decay(self._direction())


@dataclass(frozen=True)
class _Moments(Optimizer):
    lr: NonNegative = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: NonNegative = 1e-8

    def __post_init__(self) -> None:
        is_pair = len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas)
        require(is_pair, "betas", "must be two numbers, each at least 0 and below 1.")
        super().__post_init__()


@dataclass(frozen=True)
class Adam(_Moments):
    """Adam with L2 decay."""

    amsgrad: bool = False

    def rule(self) -> optax.GradientTransformation:
        return self._with_l2(self._direction())

    def _direction(self) -> optax.GradientTransformation:
        return (transforms.scale_by_amsgrad if self.amsgrad else optax.scale_by_adam)(*self.betas, self.eps)


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam whose weight decay is multiplied by the rate."""

    _: KW_ONLY
    weight_decay: NonNegative = 0.01

    def rule(self) -> optax.GradientTransformation:
        return self._with_decay(self._direction())


@dataclass(frozen=True)
class DecoupledAdamW(Adam):
    """Adam whose weight decay follows the schedule but not the rate."""

    betas: tuple[float, float] = (0.9, 0.95)
    _: KW_ONLY
    weight_decay: NonNegative = 1e-5

    _most_decay = 1.0

    def rule(self) -> optax.GradientTransformation:
        return self._with_decoupled_decay(self._direction())


@dataclass(frozen=True)
class RAdam(_Moments):
    """Rectified Adam, which needs no warm-up."""

    def rule(self) -> optax.GradientTransformation:
        # torch.optim.RAdam, which Composer uses, adds the decay to the gradient.
        return self._with_l2(transforms.scale_by_radam(*self.betas, self.eps))


@dataclass(frozen=True)
class RMSprop(Optimizer):
    """RMSprop with PyTorch's epsilon and momentum."""

    alpha: Share = 0.99
    eps: NonNegative = 1e-8
    momentum: Share = 0.0
    centered: bool = False

    def rule(self) -> optax.GradientTransformation:
        scale = optax.scale_by_stddev if self.centered else optax.scale_by_rms
        momentum = optax.trace(self.momentum) if self.momentum else optax.identity()
        return self._with_l2(optax.chain(scale(self.alpha, self.eps, eps_in_sqrt=False), momentum))
