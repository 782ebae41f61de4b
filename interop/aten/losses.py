"""Losses that are written in PyTorch: a loss module, a function, or a `ComposerModel`'s own."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from jcomposer.core.task.batch import Batch
from jcomposer.core.task.losses import cross_entropy
from jcomposer.core.task.task import Task, widened
from jcomposer.models import Classification
from jcomposer.utils.errors import require, warn

from .exporting import copy_of, torch_dtype
from .model import TorchModel
from .tasks import channels_first

__all__ = ["ComposerModel", "task_of_loss"]

_OF_CLASSES = {nn.functional.cross_entropy: nn.CrossEntropyLoss, nn.functional.nll_loss: nn.NLLLoss}
_OUR_METRICS = {"MulticlassAccuracy", "CrossEntropy"}


def task_of_loss(loss: Any) -> Task:
    """`loss(outputs, targets)` is PyTorch code."""
    loss = _OF_CLASSES[loss]() if loss in _OF_CLASSES else loss
    has_weights = isinstance(loss, nn.Module) and any(x.requires_grad for x in loss.parameters())
    require(not has_weights, "task", "is a loss with weights to train. Move them and their use into the model.")
    if not isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss):
        return Task(criterion=TorchCriterion(loss))

    def weights(batch: Batch) -> jax.Array:
        """Those by which PyTorch divides, so that microbatches add up to the batch's loss."""
        labels = task.targets(batch)
        if jnp.issubdtype(labels.dtype, jnp.floating):
            return jnp.ones(labels.shape[:-1])
        own = 1.0 if loss.weight is None else jnp.asarray(loss.weight.cpu().numpy())[labels]
        return own * (labels != loss.ignore_index)

    is_weighted = loss.reduction == "mean" and (loss.weight is not None or loss.ignore_index != -100)
    criterion = TorchCriterion(loss, of_classes=True)
    task = _Classes(criterion=criterion, weights=weights if is_weighted else None, ignored=loss.ignore_index)
    return task


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Classes(Classification):
    ignored: int

    def outputs(self, model: Any, batch: Batch) -> Any:
        """A sequence's logits have their classes on the second axis too, since PyTorch's loss takes them there."""
        outputs = super().outputs(model, batch)
        return outputs.mT if outputs.ndim == 3 and not self.predict else outputs

    def check(self, examples: Batch, outputs: Any, rows: Any) -> None:
        super().check(self._as_usual(examples), outputs, rows)

    def examine(self, model: Any, batch: Batch, key: jax.Array, metrics: Mapping[str, Any]) -> Any:
        return self.loss_sums(model, batch, key), super().examine(model, self._as_usual(batch), key, metrics)[1]

    def _as_usual(self, batch: Batch) -> Batch:
        """With -100 for the label to ignore."""
        labels = self.targets(batch)
        usual = labels + (labels == self.ignored) * (-100 - self.ignored) if labels.dtype.kind in "iu" else labels
        return jax.tree.map(lambda x: usual if x is labels else x, batch)


class TorchCriterion:
    """A task's criterion that runs PyTorch code, which gets channels and classes on its second axis."""

    def __init__(self, loss: Callable[..., Any], *, of_classes: bool = False) -> None:
        self._module, self._of_classes = _Loss(loss), of_classes

    def __call__(self, outputs: Any, targets: Any) -> Any:
        return _as_parts(self._model.run_graph(None, self._operands(outputs, targets), {}))

    def verify(self, outputs: Any, targets: Any) -> None:
        self._model.verify(*(operands := self._operands(outputs, targets)))
        nodes = self._model.torch_exporter.program(True, operands, {}).graph.nodes
        draws = any(torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in nodes)
        require(not draws, "task", "is a loss that draws random numbers. Draw them in the model.")

    @functools.cached_property
    def _model(self) -> TorchModel:
        with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
            return TorchModel(self._module, copy=False)

    def _operands(self, outputs: Any, targets: Any) -> tuple[Any, Any]:
        outputs = widened(dict(outputs) if isinstance(outputs, dict) else outputs)
        if self._of_classes and outputs.ndim == 3:
            return outputs.mT, targets.mT if targets.ndim == 3 else targets
        return channels_first((outputs, targets))


class _Loss(nn.Module):
    def __init__(self, loss: Callable[..., Any]) -> None:
        super().__init__()
        loss = copy.deepcopy(loss).cpu() if isinstance(loss, nn.Module) else loss
        self.loss = lambda *operands: loss(*operands)  # not a submodule, whose buffers would be variables
        self.outputs = nn.Parameter(torch.ones(()))  # a factor, whose gradient lets `verify` compare the loss's own

    def forward(self, outputs: Any, targets: Any) -> Any:
        scaled = pytree.tree_map(lambda x: x * self.outputs if x.is_floating_point() else x, outputs)
        return self.loss(scaled, targets)


def _as_parts(losses: Any) -> Any:
    """Under Composer's names."""
    if isinstance(losses, tuple | list):
        return {f"loss{index}": part for index, part in enumerate(losses)} if losses[1:] else losses[0]
    return dict(losses) if isinstance(losses, dict) else losses


class ComposerModel(TorchModel):
    """Composer's: its `forward` takes the whole batch, and its `loss` the outputs and the batch."""

    stock_class = TorchModel

    def __init__(self, module: Any) -> None:
        own = copy.copy(module)
        own.__class__ = type(type(module).__name__, (_WithLoss, type(module)), {})
        super().__init__(own, copy=False)

    @property
    def default_task(self) -> Task:
        return _WHOLE

    def adapted_task(self, task: Task, sample: Batch) -> Task:
        is_own = task is not _WHOLE
        problem = "is set, but a ComposerModel has its own loss. Leave it out, or pass the module inside as the model."
        require(not is_own or task.loss or task.predict, "task", problem)
        if not is_own:
            task = _task_of(self.torch_exporter.in_mode(True), sample)
        return super().adapted_task(task, sample)


class _WithLoss(nn.Module):
    def forward(self, batch: Any, with_loss: bool = False) -> Any:
        outputs = super().forward(batch)
        return _means(self.loss(outputs, batch)) if with_loss else outputs


def _means(losses: Any) -> Any:
    return pytree.tree_map(torch.mean, losses)


def _logits(outputs: Any) -> Any:
    return getattr(outputs, "logits", outputs)


_WHOLE = Task(
    loss=lambda model, batch, key: _as_parts(model(batch, with_loss=True)),
    predict=lambda model, batch: _logits(model(batch)),
)


def _task_of(module: Any, sample: Batch) -> Task:
    """With a criterion where the loss allows one, since methods on labels need that."""
    task, outputs = _WHOLE, _outputs_if_separate(module, sample)
    if outputs is not None:
        is_stock = type(module).loss.__qualname__ == "ComposerClassifier.loss"
        if is_stock and getattr(module._loss_fn, "__name__", "") == "soft_cross_entropy" and outputs.ndim != 3:
            criterion: Any = cross_entropy  # Composer's own branches on the values of smoothed labels
        else:
            criterion = TorchCriterion(lambda outputs, targets: _means(module.loss(outputs, (None, targets))))
        has_classes = sample[1].dtype.kind in "iu" and sample[1].ndim + 1 == getattr(outputs, "ndim", 0) != 3
        kind = Classification if has_classes and outputs.shape[1] > 1 else Task
        task = kind(criterion=criterion, predict=lambda model, batch: model((batch[0], None)))
    if not str(module.eval_forward.__module__).startswith("composer.") and isinstance(task, Classification):
        warn("The model's eval_forward does not run. Its accuracy is that of forward's outputs, in eval mode.")
    theirs = {type(each).__name__ for each in (module.get_metrics(False) or {}).values()}
    if left := sorted(theirs - (_OUR_METRICS if isinstance(task, Classification) else set())):
        warn(f"The model's metrics {', '.join(left)} are PyTorch's, and do not run. Give an evaluator metrics instead.")
    return task


def _outputs_if_separate(module: Any, sample: Batch) -> Any:
    """Those for two rows of noise, if `forward` needs no targets, and `loss` nothing but the outputs and targets."""
    if not (isinstance(sample, tuple) and len(sample) == 2):
        return None
    shapes = jax.eval_shape(channels_first, sample)
    ran, fresh = (copy_of(module, {id(x): x for x in module.parameters()}) for _ in range(2))
    with torch.random.fork_rng([]), torch.enable_grad():
        inputs, targets = jax.tree.map(lambda x: torch.rand(2, *x.shape[1:]).to(torch_dtype(x)), shapes)
        try:
            outputs = pytree.tree_map(torch.detach, ran((inputs, None)))
            losses = [pytree.tree_leaves(each.loss(outputs, (None, targets))) for each in (ran, fresh.eval())]
        except (AttributeError, TypeError, ValueError, RuntimeError):
            return None
    pairs = zip(*losses, strict=True)
    return outputs if all(not x.requires_grad and np.array_equal(x, y.detach()) for x, y in pairs) else None
