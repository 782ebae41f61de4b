"""Sequence-length warm-up: short sequences first (Li et al. 2021, arXiv:2108.06084)."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

import jax
import jax.numpy as jnp

from ..core.arguments import PositiveInt, Range, checked
from ..core.model.job import Job
from ..core.step.method import Context, Method, SearchSpace, Stage
from ..core.task.batch import Batch, Key, count_rows, find_target, with_entry
from ..core.timeline.timeline import Timeline
from ..utils.errors import ConfigError, at, require, warn
from ..utils.time import Time
from .sequences import is_sequence, reflow, require_only_sequences, sequence_length

__all__ = ["SeqLengthWarmup", "apply_seq_length_warmup", "set_batch_sequence_length"]


@checked
def set_batch_sequence_length(
    batch: Batch,
    curr_seq_len: int,
    truncate: bool = True,
    preserve_end_of_sequence: bool = False,
    *,
    input_key: Key | None = None,
) -> Batch:
    """`batch` with sequences of at most `curr_seq_len`, which must be a Python number.

    `truncate` drops the end of each row, and leaves alone entries that are no sequences, such as classes.
    Without it, the tokens are dealt into more rows.
    """
    _check_cut(truncate, preserve_end_of_sequence)
    length = sequence_length(batch, input_key)
    if length <= curr_seq_len:
        return batch
    if not truncate:
        require_only_sequences(batch, length, "Set truncate: true.")
        return reflow(batch, curr_seq_len)

    def cut(entry: jax.Array) -> jax.Array:
        if not is_sequence(entry, length):
            return entry
        if not preserve_end_of_sequence:
            return entry[:, :curr_seq_len]
        entry, ends = jnp.asarray(entry), jnp.maximum(_last_attended(batch, length), curr_seq_len - 1)
        return entry[:, :curr_seq_len].at[:, -1].set(jax.vmap(lambda row, end: row[end])(entry, ends))

    return jax.tree.map(cut, batch)


apply_seq_length_warmup = set_batch_sequence_length


def _last_attended(batch: Batch, length: int) -> jax.Array:
    if isinstance(batch, Mapping) and "attention_mask" in batch:
        return jnp.where(batch["attention_mask"] != 0, jnp.arange(length), 0).max(1)
    return jnp.full(count_rows(batch), length - 1)


def _target_of_whole_rows(job: Job) -> Key | None:
    """A target such as a row's labels, which is no sequence even if it is as long as one."""
    with contextlib.suppress(ConfigError):  # a language model's batch may have no target
        key = find_target(job.batch, job.task.target_key)
        if job.task.criterion and getattr(job.outputs, "ndim", 0) == 2 and job.batch[key].shape == job.outputs.shape:
            shorter = jax.eval_shape(lambda b: set_batch_sequence_length(b, 1, input_key=job.task.input_key), job.batch)
            return key if dataclasses.replace(job, sample=shorter).outputs.shape == job.outputs.shape else None
    return None


def _check_cut(truncate: bool, preserve_end_of_sequence: bool) -> None:
    require(truncate or not preserve_end_of_sequence, "preserve_end_of_sequence", "needs truncate: true.")


@dataclass(frozen=True)
class SeqLengthWarmup(Method):
    """Trains on short sequences first, and grows them to full length."""

    # A bare number is a fraction of the run, as in Composer, and not epochs.
    duration: Annotated[float, Range(0, 1, advice="Or give a time, such as 500ba.")] | str = 0.3
    min_seq_length: PositiveInt = 8
    max_seq_length: int | None = None
    step_size: PositiveInt = 8
    truncate: bool = True
    preserve_end_of_sequence: bool = False
    buckets: Annotated[int, Range(2, advice="Or give null, for every length.")] | None = 4

    stage = Stage.RESIZE

    def __post_init__(self) -> None:
        with at("duration"):
            self._duration()
        grows = self.max_seq_length is None or self.max_seq_length >= self.min_seq_length
        require(grows, "max_seq_length", "must be at least min_seq_length.")
        _check_cut(self.truncate, self.preserve_end_of_sequence)

    @classmethod
    def search_space(cls, job: Job) -> SearchSpace | None:
        full = sequence_length(job.batch, job.task.input_key)
        if full < 512 or job.outputs.ndim != 3:  # attention is then little of a step
            return None
        return {"min_seq_length": (full // 4,), "duration": (0.3, 0.6), "truncate": (False,), "buckets": (2, 3)}

    def length(self, step: int, timeline: Timeline, full: int) -> int:
        """The length after `step` updates, for data whose sequences have the length `full`."""
        longest, ramp = min(self.max_seq_length or full, full), self._ramp(timeline)
        if step >= ramp or longest <= self.min_seq_length:
            return longest
        increments = math.ceil((longest - self.min_seq_length) / self.step_size)
        if self.buckets:
            taken = round(round(step / ramp * (self.buckets - 1)) / (self.buckets - 1) * increments)
        else:  # increment i comes at step floor(i * ramp / increments), but never at the first
            taken = ((step + 1) * increments - 1) // ramp if step else 0
        return min(self.min_seq_length + taken * self.step_size, longest)

    def check(self, job: Job) -> None:
        full, total = sequence_length(job.batch, job.task.input_key), job.timeline.planned_steps
        if not self.truncate:
            require_only_sequences(job.batch, full, "Set truncate: true.")
        longest, ramp = min(self.max_seq_length or full, full), self._ramp(job.timeline)
        if longest <= self.min_seq_length:
            better = max(2, longest // 4)
            warn(f"seq_length_warmup starts at its final length, {longest}. Try min_seq_length: {better}.")
        elif ramp == 0:
            warn("seq_length_warmup is over before the first step. Try duration: 0.3, in a run of 4 steps or more.")
        elif total is not None and ramp > total:
            warn(f"seq_length_warmup takes {ramp} steps, and this run has {total}. Try duration: 0.3.")

    def phase(self, step: int, job: Job) -> int:
        return self.length(step, job.timeline, sequence_length(job.batch, job.task.input_key))

    def batch(self, context: Context, batch: Batch) -> Batch:
        key = context.job.task.input_key
        # A loop of one's own may bring longer batches than its first, and only a given maximum cuts those.
        if self.max_seq_length is not None or context.phase < sequence_length(context.job.batch, key):
            cut = self.truncate, self.preserve_end_of_sequence
            whole, batch = batch, set_batch_sequence_length(batch, context.phase, *cut, input_key=key)
            if (target_key := _target_of_whole_rows(context.job)) is not None:
                batch = with_entry(batch, target_key, whole[target_key])
        context.log("seq_length_warmup/curr_seq_len", sequence_length(batch, key))
        context.log("seq_length_warmup/curr_bs", count_rows(batch))
        return batch

    def _duration(self) -> Time:
        return Time(self.duration, "dur") if isinstance(self.duration, int | float) else Time.parse(self.duration)

    def _ramp(self, timeline: Timeline) -> int:
        with at("duration"):
            return timeline.steps(self._duration())
