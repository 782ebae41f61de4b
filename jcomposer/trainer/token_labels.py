"""Labels that a language model's default task would misread."""

from collections.abc import Mapping

import numpy as np

from ..core.batch import Batch
from ..core.errors import ConfigError
from ..core.task import Task
from ..models import LanguageModeling, MaskedLanguageModeling

__all__ = ["check_token_labels"]

_ROWS = 256
_FEWEST = 4  # labels, to tell anything from


def check_token_labels(examples: Batch, task: Task, key: str) -> None:
    """Only for a task that the user did not name, so that naming it overrules this."""
    if not isinstance(task, LanguageModeling | MaskedLanguageModeling) or not isinstance(examples, Mapping):
        return
    ids, labels = (np.asarray(examples.get(name, [])[:_ROWS]) for name in ("input_ids", "labels"))
    if ids.ndim != 2 or ids.shape != labels.shape:
        return
    counted = (labels >= 0) & (np.asarray(examples.get("attention_mask", ids + 1)[:_ROWS]) != 0)
    if (changed := counted & (labels != ids)).sum() < _FEWEST:
        return
    name = "language_modeling" if isinstance(task, LanguageModeling) else "masked_language_modeling"
    otherwise = f"If they are right as they are, set task: {name}."
    ahead = counted[:, :-1] & counted[:, 1:]
    if name == "language_modeling" and ahead.any() and (labels[:, :-1] == ids[:, 1:])[ahead].all():
        problem = "has labels that are the next tokens, and the task would shift them again. Leave them out."
        raise ConfigError(f"{problem} {otherwise}", (key,))
    # Masking puts one token in the place of many. Tags put a few small numbers on many tokens.
    _, counts = np.unique(ids[changed], return_counts=True)
    is_masked = 2 * counts.max() >= counts.sum() or len(counts) <= len(np.unique(labels[changed]))
    if not is_masked and labels[changed].max() < ids.max():
        problem = "has labels that look like a tag for each token, but this model predicts tokens of its vocabulary."
        raise ConfigError(f"{problem} Token classification needs a model of your own. {otherwise}", (key,))
