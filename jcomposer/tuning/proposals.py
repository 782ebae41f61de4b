"""The next recipe to try: the best one so far with one change that often pays, and then with changes from Optuna."""

import random
from collections.abc import Iterator
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from .scores import Scores
from .space import Dimension, Recipe, Space, Span

__all__ = ["propose"]

_DRAWS = 50  # in search of a recipe that has not been tried
_RANDOM_TRIALS = 3  # of a span of the user's
_FAILED = 1e30


def propose(space: Space, scores: Scores) -> Recipe | None:
    """None once there is nothing left to try."""
    tried = [each.recipe for each in scores.trials if each.stage != "baseline"]
    recipes = (space.recipe(scores.best.recipe | changes) for changes in _changes(space, scores))
    return next((recipe for recipe in recipes if recipe not in tried and (recipe or space.pins)), None)


def _changes(space: Space, scores: Scores) -> Iterator[Recipe]:
    best, tried = space.start | scores.best.recipe, [space.start | each.recipe for each in scores.trials]
    given = {name: values for name, values in space.dimensions.items() if name.startswith("=")}

    def untried(name: str, value: Any, **along: Any) -> Iterator[Recipe]:
        if value in space.dimensions.get(name, ()) and all(each.get(name, ...) != value for each in tried):
            yield {name: value, **along}

    def onward(name: str, factor: float) -> Iterator[Recipe]:
        """In one direction for as long as that gains."""
        if values := space.dimensions.get(name):
            value, seen = best[name] * factor, [each[name] for each in tried if each["optimizer"] == best["optimizer"]]
            is_allowed = values.low <= value <= values.high if isinstance(values, Span) else value in values
            if is_allowed and best[name] == (max if factor > 1 else min)(seen):
                yield {name: value}

    for name, values in given.items():
        if not isinstance(values, Span):
            yield from (changes for value in values for changes in untried(name, value))
        elif sum(name in each for each in tried) < _RANDOM_TRIALS:
            yield _sampled(space, scores, [name], len(tried))
    if space.survey.is_pretrained:
        yield from onward("rate", 2)
    else:
        yield from untried("optimizer", "muon", rate=1, schedule="cool_down")
    if best["schedule"] == "own" and not space.has_decay:
        yield from untried("schedule", "linear")
    for name in ("bf16", "freeze", "progressive_resizing", *space.offered):
        yield from untried(name, True)
    for name, factor in (("rate", 2), ("rate", 0.5), ("batch", 2), ("batch", 0.5)):
        yield from onward(name, factor)
    for name in ("muon", "adamw"):
        yield from untried("optimizer", name, rate=1, schedule="cool_down")
    for name in space.methods:
        yield from untried(name, not best[name])

    names = [name for name in space.dimensions if best.get(name.partition(".")[0], True) or "." not in name]
    for seed in range(len(tried) * _DRAWS, (len(tried) + 1) * _DRAWS):
        freed = random.Random(seed).sample(names, min(len(names), 2))
        yield _sampled(space, scores, [*freed, *given], seed)


def _sampled(space: Space, scores: Scores, names: list[str], seed: int) -> Recipe:
    """Values for these dimensions, from a study of all trials. It is made anew, since their estimates change."""
    dimensions = {name: space.dimensions[name] for name in names}
    distributions = {name: _distribution(values) for name, values in dimensions.items()}
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed))
    optuna.logging.set_verbosity(verbosity)
    for trial in (each for each in scores.trials if each.outcome):
        values, estimate = space.start | trial.recipe, scores.estimate_for(trial.recipe)
        params = {
            name: values[name] if isinstance(own, Span) else own.index(values[name])
            for name, own in dimensions.items()
            if name in values
        }
        if params and trial.stage != "baseline":
            own = {name: distributions[name] for name in params}
            cost = scores.cost(estimate) if estimate else _FAILED
            study.add_trial(optuna.trial.create_trial(params=params, distributions=own, value=cost))

    def chosen(values: Dimension, x: Any) -> Any:
        if not isinstance(values, Span):
            return values[x]
        return x if isinstance(x, int) else min(max(float(f"{x:.3g}"), values.low), values.high)

    return {name: chosen(dimensions[name], x) for name, x in study.ask(distributions).params.items()}


def _distribution(values: Dimension) -> BaseDistribution:
    if not isinstance(values, Span):
        return CategoricalDistribution(range(len(values)))
    if isinstance(values.low, int) and isinstance(values.high, int):
        return IntDistribution(values.low, values.high, log=values.is_wide)
    return FloatDistribution(values.low, values.high, log=values.is_wide)
