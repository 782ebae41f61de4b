"""The head that a pretrained model needs for a run's task and data."""

import numpy as np

from ..config.resolve import RunConfig
from ..core.task.batch import find_target
from ..data import Dataset
from ..data.own_classes import count_classes
from ..data.pipeline.source import ArraySource, Source
from ..interop.pretrained import Pretrained
from ..models import (
    DPO,
    Classification,
    Contrastive,
    LanguageModeling,
    MaskedLanguageModeling,
    MultiLabel,
    Regression,
    SequenceToSequence,
    TokenClassification,
)
from ..utils.errors import ConfigError, JComposerError, at, require

__all__ = ["check_head", "classes_for", "head_for"]

_HEADS = {
    LanguageModeling: "next tokens",
    DPO: "next tokens",
    MaskedLanguageModeling: "masked tokens",
    TokenClassification: "tags",
    SequenceToSequence: "target tokens",
    Contrastive: "none",
}


def head_for(hub: Pretrained, config: RunConfig, source: Source) -> str | None:
    """The kind that the task asks for, or else the data. A task of the user's gets the model's own."""
    task, examples = config.task, source.known()
    if head := next((head for kind, head in _HEADS.items() if isinstance(task, kind)), None):
        return head
    try:
        labels = examples[find_target(examples, task.target_key if task else None)]
    except JComposerError:
        labels = None
    is_integer = isinstance(labels, np.ndarray) and labels.dtype.kind in "iu"
    if (is_integer and labels.ndim == 1) or isinstance(task, Regression | MultiLabel):
        return "classes"
    if task:
        return "tags" if isinstance(task, Classification) and is_integer and labels.ndim == 2 else None
    if not hub.is_module:
        return None
    if hub.writes_targets and is_integer:
        return "target tokens"
    if hub.own_head == "classes" and not hub.is_language_model:
        return "classes"
    problem = f"is needed, since neither {hub.name} nor the data tells which head to train."
    require(hub.own_head in ("tags", "next tokens", "masked tokens"), "task", f"{problem} Name one, or give a Task.")
    return hub.own_head


def classes_for(dataset: Dataset, source: Source, hub: Pretrained, head: str) -> int:
    if head == "tags" and isinstance(source, ArraySource):
        return max(int(source.data[find_target(source.data)].max()) + 1, hub.own_classes or 2)
    count = count_classes(getattr(dataset, "data", None)) or (head == "tags" and hub.own_classes)
    with at("model", "pretrained"):
        require(count, "num_classes", "is needed, since the data set does not tell how many classes it has.")
    return max(count or 0, 2)


def check_head(hub: Pretrained, dataset: Dataset, source: Source) -> None:
    """Before a pretrained classifier is scored as it is. Where it names its classes, the names are compared later."""
    count, own = source.facts.get("num_classes"), hub.own_classes
    if count and own and count != own and getattr(dataset, "class_index", None) is None:
        fix = "Fine-tune it first, or give the model's numbers for them as the class_index."
        raise ConfigError(f"has {count} classes, and {hub.name} has {own}. {fix}", ("val_dataset",))
