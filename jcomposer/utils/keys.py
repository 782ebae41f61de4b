"""What the key of a logged value says of it, as in `metrics/<label>/<name>`."""

import re
from collections.abc import Collection

__all__ = ["is_evaluated", "is_result", "keys_called", "label_of", "lower_is_better", "short_name"]

_LOWER_IS_BETTER = re.compile(r"loss|error|entropy|perplexity|(^|_)(r?mse|mae|wer|cer)($|_)")


def is_result(key: str) -> bool:
    """Whether it is a loss or a metric, of training or of an evaluator."""
    return key.startswith(("loss/", "metrics/"))


def is_evaluated(key: str) -> bool:
    return is_result(key) and "/train/" not in key


def label_of(key: str) -> str:
    """Its evaluator's label, which may hold slashes; or else `train`."""
    return key.partition("/")[2].rpartition("/")[0] if is_result(key) else "train"


def short_name(key: str) -> str:
    return "loss" if re.fullmatch("loss/.*/total", key) else key.rpartition("/")[2]


def keys_called(name: str, keys: Collection[str]) -> list[str]:
    """By the whole key, by its end, or by the name of Composer's metric."""
    found = [name] if name in keys else [key for key in keys if key.endswith(f"/{name}")]
    return found or [key for key in keys if _bare(short_name(key)) == _bare(name)]


def lower_is_better(key: str) -> bool:
    """A guess from the name alone: an evaluator's label says nothing."""
    return key.startswith("loss/") or bool(_LOWER_IS_BETTER.search(short_name(key).lower()))


def _bare(name: str) -> str:
    return re.sub(r"^(multiclass|binary|language|incontextlearning(lm|multiplechoice|qa)?)|_|score$", "", name.lower())
