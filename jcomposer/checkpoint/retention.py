"""Which checkpoints stay."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from ..utils.errors import ConfigError, require, suggest
from ..utils.keys import is_evaluated, keys_called, lower_is_better
from .manifest import Manifest

__all__ = ["Best", "Retention"]


@dataclass(frozen=True)
class Best:
    """The `count` best checkpoints by a logged key.

    Attributes:
        metric: The key, or its end if that is unique, such as `accuracy`.
        mode: By default `min` for a loss, error, entropy or perplexity, and else `max`.
    """

    metric: str
    count: int = 1
    mode: Literal["min", "max"] | None = None

    def __post_init__(self) -> None:
        require(self.count >= 1, "count", "must be 1 or more.")

    def among(self, keys: Collection[str]) -> "Best":
        """With the whole key and the mode spelled out."""
        found = keys_called(self.metric, keys)
        found = list(filter(is_evaluated, found)) or found
        if len(found) > 1:
            raise ConfigError(f"'{self.metric}' could be {' or '.join(found)}. Give the whole key.", ("keep_best",))
        if not found:
            names = {*keys, *(key.rpartition("/")[2] for key in keys if key.startswith("metrics/"))}
            raise ConfigError(f"the run logs no '{self.metric}'. {suggest(self.metric, names)}", ("keep_best",))
        return Best(found[0], self.count, self.mode or ("min" if lower_is_better(found[0]) else "max"))

    def choose(self, scores: Mapping[int, float | None]) -> list[int]:
        """The best steps, from the very best down. Of two that tie the earlier wins, and NaN never does."""
        sign = 1 if self.mode == "min" else -1
        ranked = sorted((sign * x, step) for step, x in scores.items() if x is not None and math.isfinite(x))
        return [step for _, step in ranked[: self.count]]

    def rank(self, manifests: Mapping[int, Manifest]) -> list[int]:
        """Of those that were evaluated on the same data as the newest."""
        newest = _evaluated_on(manifests[max(manifests)])
        return self.choose({s: m.scores.get(self.metric) for s, m in manifests.items() if _evaluated_on(m) == newest})


def _evaluated_on(manifest: Manifest) -> int:
    """The first step whose scores compare with this checkpoint's."""
    return manifest.start.get("scores_from", 0)


@dataclass(frozen=True)
class Retention:
    keep_last: int | None = None
    keep_best: Best | None = None

    def expired(self, manifests: Mapping[int, Manifest]) -> list[int]:
        if self.keep_last is None:
            return []
        groups = [
            {s: m for s, m in manifests.items() if _evaluated_on(m) == key}
            for key in {*map(_evaluated_on, manifests.values())}
        ]
        best = [step for group in groups for step in self.keep_best.rank(group)] if self.keep_best else []
        return [step for step in sorted(manifests)[: -self.keep_last] if step not in best and not manifests[step].kept]
