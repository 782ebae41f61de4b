"""The task of a PyTorch module, and how a task's batches reach it."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from torch.utils import _pytree as pytree

from jcomposer.core.task.batch import Batch
from jcomposer.core.task.metrics import Metric
from jcomposer.core.task.task import Task
from jcomposer.data.vision.channels import has_channels
from jcomposer.utils.errors import ConfigError, require

__all__ = ["adapted", "channels_first", "head_layers", "task_of_head"]

_SHIFTS = re.compile("(ForCausalLM|LMHeadModel)$")
_HEADS = {
    _SHIFTS.pattern: "language_modeling",
    "ForMaskedLM$": "masked_language_modeling",
    "ForTokenClassification$": "token_classification",
    "For(Image|Audio|Video)Classification$|ForMultipleChoice$": "classification",
}


def task_of_head(module: Any) -> Any:
    """That of a transformers model's head. Any other module classifies."""
    name = next((cls.__name__ for cls in type(module).__mro__ if cls.__module__.startswith("transformers.models.")), "")
    if not name:
        inner = next((own for part in module.modules() if _SHIFTS.search(own := type(part).__name__)), None)
        require(not inner, "task", f"is needed, since the module wraps a {inner}. Set task: language_modeling.")
        return "classification"
    config = module.config
    problem = "is needed, since no built-in one adds this model's router loss. Give a Task that adds outputs.aux_loss."
    require(not getattr(config, "output_router_logits", False), "task", problem)
    if getattr(config, "problem_type", None) == "multi_label_classification":
        return "multi_label"
    if getattr(config, "problem_type", None) == "regression":
        return "regression"
    if name.endswith("ForSequenceClassification"):
        return {"sequence_classification": {"num_labels": config.num_labels}}
    if name.endswith("ForConditionalGeneration") and config.is_encoder_decoder:
        return "sequence_to_sequence"
    if task := next((task for pattern, task in _HEADS.items() if re.search(pattern, name)), None):
        return task
    raise ConfigError(f"is needed, since none is built in for {name}. Give a Task with your own loss.", ("task",))


def head_layers(module: Any) -> tuple[str, ...]:
    """The paths of what a transformers or timm classifier has on top of its body. LoRA trains these whole."""
    if hasattr(module, "get_classifier"):
        heads = [module.get_classifier()]
    else:
        classifies = re.search("Classification$|MultipleChoice$|QuestionAnswering$", type(module).__name__)
        body = getattr(module, "base_model", module)
        heads = [part for part in module.children() if part is not body] if classifies and body is not module else []
    heads = [part for part in pytree.tree_leaves(heads) if list(part.parameters())]
    return tuple(path for path, part in module.named_modules() if part in heads)


def adapted(task: Task, sample: Batch, names: Sequence[str], *, takes_others: bool) -> Task:
    """`task`, for a module with these arguments. A run's images have their channels last, and PyTorch code's first."""
    if task.input_key is None and isinstance(sample, Mapping) and names and names[0] in sample:
        task = dataclasses.replace(task, input_key=names[0])
    for name in task.columns(sample) if takes_others and not (task.loss or task.predict) else ():
        problem = (
            f"has the entry {name!r}, which would not reach the module's **kwargs. Name it in its forward, or drop it."
        )
        require(name in names, "train_dataset", problem)
    if all(x.ndim < 4 for x in jax.tree.leaves(sample)):
        return task

    def on_a_batch(function: Any) -> Any:
        return functools.wraps(function)(lambda model, batch, *rest: function(model, channels_first(batch), *rest))

    changes: dict[str, Any] = {
        "predict": lambda model, batch: _channels_last(task.outputs(model, channels_first(batch))),
        "metrics": {name: x if _takes_outputs(x) else on_a_batch(x) for name, x in task.metrics.items()},
    }
    if task.loss:
        changes["loss"] = on_a_batch(task.loss)
    if (criterion := task.criterion) and not getattr(criterion, "__module__", "").startswith("jcomposer."):
        changes["criterion"] = lambda *operands: criterion(*channels_first(operands))
    if weights := task.weights:
        changes["weights"] = lambda batch: weights(channels_first(batch))
    return dataclasses.replace(task, **changes)


def _takes_outputs(metric: Any) -> bool:
    return isinstance(metric, Metric) or hasattr(metric, "update")


def channels_first(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 1) if has_channels(x, tree) else x, tree)


def _channels_last(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.moveaxis(x, 1, -1) if has_channels(x, tree) else x, tree)
