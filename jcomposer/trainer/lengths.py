"""Finds a way to pad the user's own rows that changes no result, by trying some on a few of them."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.model.abstract_model import AbstractModel
from ..core.model.modes import pass_mode, set_mode
from ..core.model.variables import Variables
from ..core.paths import path_name
from ..core.step.evaluation import Evaluation
from ..core.task.batch import TARGET_NAMES, Batch
from ..core.task.calling import arguments_by_name
from ..core.task.losses import IGNORE_INDEX
from ..core.task.task import Task
from ..data import Dataset
from ..data.datasets import LM, Examples
from ..data.pipeline.loader import Loader
from ..data.pipeline.padding import Lengths, Padding, is_ragged, planned_lengths, probe_for, rounded_up, varying_axes
from ..data.pipeline.source import ArraySource
from ..models import Classification, LanguageModeling, MaskedLanguageModeling
from ..models.language import context_length
from ..utils.errors import ConfigError, warn
from .checks import checked, explaining_mismatches, is_plain

__all__ = ["as_rows", "with_padding"]

_SURVEYED_BATCHES, _SURVEYED_ROWS = 32, 2048
_FEWEST_BATCHES = 4  # for data that may be slow to read
_MOST_LENGTHS = 3
_TOKEN_ENTRIES = {"input_ids", "attention_mask", "token_type_ids", "special_tokens_mask", "labels"}

Metrics = Mapping[str, Any] | None


def as_rows(dataset: Dataset, task: Task | None) -> Dataset:
    """A tokenised Hugging Face data set is taken for a language model's, until the task says otherwise."""
    classifies = isinstance(task, Classification) and not isinstance(task, LanguageModeling | MaskedLanguageModeling)
    columns = getattr(getattr(dataset, "files", None), "column_names", ())
    if classifies and isinstance(dataset, LM) and {"input_ids", "labels"} <= {*columns}:
        return Examples(dataset.files, shuffle=dataset.shuffle, limit=dataset.limit, drop_last=dataset.drop_last)
    return dataset


def with_padding(
    loader: Loader,
    dataset: Dataset,
    key: str,
    model: Callable[[Loader], AbstractModel],
    metrics: Metrics,
    *,
    warns: bool = True,
) -> Loader:
    """The first process decides for all. Nothing that it looks at changes as the run goes on, so a resume agrees.

    Args:
        model: For a loader's batches. It is called only if their rows vary in length.
        metrics: Those that must stay the same beside the loss. None where there are no targets, and so no loss.
    """
    if not isinstance(dataset, Examples) or isinstance(loader.source, ArraySource):
        return loader
    trials: list[_Trial] = []

    def decide() -> dict[str, Any] | None:
        count = _batches_to_survey(loader)
        batches = loader.survey(count) if count else []
        most = _MOST_LENGTHS if len(batches) == count else 1  # so little data would not pay for more compiles
        batches += [loader.source.known()] * is_ragged(loader.source.known())
        if not (axes := varying_axes(batches)):
            return None
        own = _with_zeros(loader, axes, batches)
        trials.append(trial := _Trial(model(own), metrics, own.padding, batches, training=key == "train_dataset"))
        if padding := trial.plan(most):
            return {name: x for name, x in vars(padding).items() if name != "beyond"}
        problem = "has rows that differ in length, and padding them further would change this model's results."
        fix = "Make the model and its loss ignore padding, as by an attention_mask"
        if trial.is_ragged:
            with explaining_mismatches(key, own.sample()):
                checked(own, trial.model.job, key)  # a wrong label is the likelier cause
            raise ConfigError(f"{problem} {fix}, or pad them yourself.", (key,))
        if warns:
            warn(f"{key} {problem} So each new length is compiled. {fix}, or use a collator's pad_to_multiple_of.")
        return {"axes": axes}

    if not (settings := loader.world.first(decide)):
        return loader

    def beyond(lengths: Lengths) -> Lengths:
        return loader.world.first(lambda: trials[0].beyond(padding, lengths))

    padding = Padding(**settings)
    return dataclasses.replace(
        loader, padding=dataclasses.replace(padding, beyond=beyond) if padding.fills else padding
    )


def _with_zeros(loader: Loader, axes: Any, batches: Sequence[Batch]) -> Any:
    """Its batches have all their entries, so that a model can be traced."""
    lacks_mask = isinstance(batches[0], Mapping) and "attention_mask" not in batches[0]
    adds_mask = lacks_mask and any(np.ma.is_masked(batch.get("input_ids")) for batch in batches)
    fills = [0] * len(jax.tree.leaves(batches[0]))
    return dataclasses.replace(loader, padding=Padding(axes, fills=fills, adds_mask=adds_mask))


def _batches_to_survey(loader: Loader) -> int:
    """None of images or a table, whose start should not wait for it."""
    sequences = [x for x in jax.tree.leaves(loader.source.known()) if x.ndim in (2, 3)]
    if is_ragged(sequences) or any(x.dtype.kind == "i" and x.ndim == 2 for x in sequences):
        return int(np.clip(_SURVEYED_ROWS // loader.plan.size, _FEWEST_BATCHES, _SURVEYED_BATCHES))
    return _FEWEST_BATCHES if sequences and loader.is_collated else 0


class _Trial:
    """Compares the results on a few rows with and without padding, in eval mode and with the first weights."""

    def __init__(
        self, model: AbstractModel, metrics: Metrics, zeros: Padding, batches: Sequence[Batch], *, training: bool
    ) -> None:
        self.model, self._zeros, self._axes, self._batches = model, zeros, zeros.axes, batches
        self._evaluation = None if metrics is None else Evaluation(model, "padded", metrics)
        self._probes = [probe_for(own, batches) for own in zeros.axes]
        self._names = [path_name(path) for path, _ in jax.tree.leaves_with_path(batches[0])]
        self.is_ragged = is_ragged(batches)
        self._counts_padding = training and bool(model.job.skeleton.statistics)  # as batch norm does, in training only
        self._exporter = model.job.inspect(lambda own: getattr(own, "torch_exporter", None))
        self._is_known = self._is_built_in(metrics or {})
        self._allowed: dict[tuple[int, ...], bool] = {}
        self._compiled = jax.jit(self._observe_in_flax)

    def plan(self, most: int) -> Padding | None:
        seen = [self._zeros.lengths_of(batch) for batch in self._batches]
        longest = np.max(seen, axis=0).tolist()
        # A length that several batches reach is likely to be where the rows were cut.
        is_cut = (np.equal(seen, longest).sum(0) > 1).tolist()
        roomy = [x if cut else rounded_up(x, self._limits) for x, cut in zip(longest, is_cut, strict=True)]
        for lengths in [roomy, longest][roomy == longest :]:
            if padding := next((each for each in self._ways() if self._is_harmless(each, lengths)), None):
                return dataclasses.replace(padding, planned=planned_lengths(seen, lengths, most))
        return None

    def beyond(self, padding: Padding, lengths: Lengths) -> Lengths:
        """A model may have no position for more than it has been given so far."""
        pairs = zip(lengths, padding.planned[-1], strict=True)
        rounded = tuple(last if own <= last else rounded_up(own, self._limits) for own, last in pairs)
        if rounded not in self._allowed:
            self._allowed[rounded] = self._is_harmless(padding, rounded)
        return rounded if self._allowed[rounded] else lengths

    def _ways(self) -> Iterator[Padding]:
        """With the usual values, and then with what the shortest rows end or begin with."""
        task, arrays = self.model.job.task, jax.tree.leaves(self._batches[0])
        targets = (*TARGET_NAMES, str(task.target_key), str(len(arrays) - 1))
        inputs = ("input_ids", str(task.input_key), "0")
        usual = [
            0 if x.dtype.kind != "i" else self._pad_id if name in inputs else IGNORE_INDEX * (name in targets)
            for name, x in zip(self._names, arrays, strict=True)
        ]
        yield dataclasses.replace(self._zeros, fills=usual)
        for left in () if self.is_ragged else (False, True):
            fills = list(usual)
            for own, probe in zip(self._axes, self._probes, strict=True):
                for place, _ in own:
                    fills[place] = jax.tree.leaves(probe)[place][-1].flat[0 if left else -1].item()
            yield Padding(self._axes, fills=fills, left=left)

    @functools.cached_property
    def _pad_id(self) -> int:
        parts = list(self._exporter.module.modules()) if self._exporter else []
        ids = [getattr(getattr(part, "config", None), "pad_token_id", None) for part in parts]
        ids += [getattr(part, "padding_idx", None) for part in parts]
        return next((own for own in ids if isinstance(own, int) and own >= 0), 0)

    @functools.cached_property
    def _limits(self) -> list[int]:
        """Any table may be one of positions, and a lookup past its end gives NaN where a mask can hide it."""
        job = self.model.job
        config = getattr(self._exporter.inner, "config", None) if self._exporter else None
        stated = getattr(config, "max_position_embeddings", None) or job.inspect(context_length)
        tables = (x.shape[0] for name, x in job.skeleton.weights(job.variables).items() if name.endswith(".embedding"))
        return [*tables, *([stated] if stated else [])]

    def _is_built_in(self, metrics: Mapping[str, Any]) -> bool:
        """Such a model heeds its mask, and may be too large to try out."""

        def is_ours(x: Any) -> bool:
            return type(x).__module__.startswith(("jcomposer.models.", "jcomposer.core."))

        job, varying = self.model.job, {self._names[place] for own in self._axes for place, _ in own}
        has_mask = self._zeros.adds_mask or "attention_mask" in varying
        is_usual = has_mask and len(self._axes) == 1 and varying <= _TOKEN_ENTRIES
        takes_mask = job.inspect(lambda own: is_ours(own) and "attention_mask" in arguments_by_name(own))
        return is_usual and takes_mask and is_plain(job.task) and all(map(is_ours, metrics.values()))

    def _is_harmless(self, padding: Padding, lengths: Lengths) -> bool:
        if self._is_known or self._counts_padding:
            return self._is_known
        with jax.transfer_guard("allow"), jax.default_matmul_precision("highest"):
            measure = functools.partial(self._measure, self._observer())
            return all(_agree(measure(padding.pad(x)), measure(padding.pad(x, lengths))) for x in self._probes)

    def _observer(self) -> Callable[[Batch], Any]:
        """It holds weights, so it is not kept."""
        if not self._exporter:
            return functools.partial(self._compiled, self.model.make(self.model.given, jnp.uint32(0), None))
        from ..interop.aten.eager import EagerModel

        return functools.partial(self._observe, EagerModel(self._exporter.module, copy=False))

    def _measure(self, observe: Callable[[Batch], Any], batch: Batch) -> Any:
        with warnings.catch_warnings(action="ignore"):
            try:
                observed, outputs = jax.device_get(observe(batch))
                return self._evaluation.results([observed]) if self._evaluation else {}, outputs
            except Exception:  # the user's own, for a length or a value that the model does not take
                return None

    def _observe_in_flax(self, variables: Variables, batch: Batch) -> Any:
        def nonzero(x: jax.Array) -> jax.Array:  # a head that starts at zero would hide what the rest computes
            return jnp.where(x == 0, 0.1 * jnp.sin(jnp.arange(x.size, dtype=x.dtype)).reshape(x.shape), x)

        variables = variables._replace(params=jax.tree.map(nonzero, variables.params))
        model = self.model.job.skeleton.merge(variables, jax.random.key(0))
        set_mode(model, train=False)
        pass_mode(model, train=False)
        return self._observe(model, batch)

    def _observe(self, model: Any, batch: Batch) -> Any:
        """What the results are made of, and the first row's outputs."""
        task = self.model.job.task
        observed = self._evaluation.observe(model, batch, jax.random.key(0)) if self._evaluation else None
        has_outputs = not (observed and task.loss)
        return observed, [x[:1] for x in jax.tree.leaves(task.outputs(model, batch)) if x.ndim] if has_outputs else []


def _agree(plain: Any, padded: Any) -> bool:
    """Up to rounding. Outputs for each token are compared as far as the plain ones go."""
    if not (plain and padded):
        return False
    (results, outputs), (new_results, new_outputs) = plain, padded
    for old, new in zip(outputs, new_outputs, strict=True):
        if not np.allclose(old, new[tuple(map(slice, old.shape))], rtol=0, atol=1e-4 * np.abs(old).max()):
            return False
    return all(np.isclose(x, new_results[key], rtol=2e-5, atol=1e-6, equal_nan=True) for key, x in results.items())
