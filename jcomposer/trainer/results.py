"""What a run hands back, gathered from its batches and its processes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils

from ..core.step.state import TrainState
from ..core.step.step import Step
from ..data.pipeline.padding import widened

__all__ = ["Result", "joined", "whole_here"]

_MOST_BYTES_GATHERED = 2**30


@dataclass(frozen=True, eq=False)
class Result:
    """A finished run.

    Attributes:
        model: The model in eval mode, with the weights to evaluate: the averaged ones under EMA. With several
            processes each gets a whole copy, unless it is over 1 GiB: then its arrays stay sharded.
        metrics: The last value of every key.
        history: Every key's `(step, value)` pairs, from the run's first step, across resumes.
        config: The resolved config as plain data, as in `config.yaml`.
    """

    model: nnx.Module = field(repr=False)
    metrics: dict[str, float]
    history: dict[str, list[tuple[int, float]]] = field(repr=False)
    state: TrainState = field(repr=False)
    run_dir: Path
    train_step: Step = field(repr=False)
    config: Mapping[str, Any] = field(default_factory=dict, repr=False)


def joined(*parts: np.ndarray) -> np.ndarray:
    """Outputs for each token may differ in length from batch to batch. The shorter ones get zeros."""
    shape = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    return np.concatenate([widened(part, [len(part), *shape]).data for part in parts])


def whole_here(model: nnx.Module) -> nnx.Module:
    """A model whose arrays span processes works only in programs that all of them call."""
    state = nnx.state(model, nnx.Not(nnx.RngState))
    if jax.process_count() > 1 and sum(x.nbytes for x in jax.tree.leaves(state)) <= _MOST_BYTES_GATHERED:

        def whole(x: jax.Array) -> jax.Array:
            return x if x.is_fully_addressable else jax.numpy.asarray(multihost_utils.process_allgather(x, tiled=True))

        with jax.transfer_guard("allow"):
            nnx.update(model, jax.tree.map(whole, state))
    return model
