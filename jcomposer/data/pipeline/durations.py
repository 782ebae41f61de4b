"""Plans a duration in tokens from the very rows that the run will take, without reading them."""

import dataclasses

import numpy as np

from ...core.timeline.clock import Clock
from ...core.timeline.timeline import Timeline
from ...utils.errors import warn
from .loader import Loader
from .source import is_padded

__all__ = ["with_tokens_counted"]

_ROWS_AT_ONCE = 2**20
_MOST_EPOCHS = 1000  # over more, the mean of a row is as good


def with_tokens_counted(timeline: Timeline, loader: Loader) -> Timeline:
    """`timeline`, with the steps of a `max_duration` in tokens made exact. Rows without padding need no counting."""
    if not (tokens := timeline.last_token) or not is_padded(loader.source.known()):
        return timeline
    if not loader.source.counts_tokens:
        warn(
            f"This data's tokens cannot be counted ahead of training. The run still ends after {tokens:,} tokens, but "
            f"schedules and methods assume {timeline.total_steps:,} steps, an estimate from the first examples."
        )
    if not loader.source.counts_tokens or timeline.total_steps > timeline.steps(_MOST_EPOCHS):
        return timeline
    planned = dataclasses.replace(loader, plan=timeline.batches or loader.plan)
    samples = loader.world.first(lambda: _samples_for(tokens, planned))
    return dataclasses.replace(timeline, counted=(tokens, samples)).lasting(timeline.max_duration)


def _samples_for(tokens: int, loader: Loader) -> int:
    clock = Clock()
    while True:
        groups = loader.groups(clock)
        end = groups.end
        for start in range(0, end, _ROWS_AT_ONCE):
            rows = groups.between(start, min(start + _ROWS_AT_ONCE, end))
            reached = clock.token + np.cumsum(loader.count_tokens(rows, clock.epoch), dtype=np.int64)
            if reached[-1] >= tokens:
                return clock.sample + int(np.searchsorted(reached, tokens)) + 1
            clock = clock._replace(sample=clock.sample + len(rows), token=int(reached[-1]))
        clock = clock._replace(batch=clock.batch + len(groups)).after_epoch()
