"""What a classifier got wrong in each evaluator's latest pass, kept for the report."""

import base64
import collections
import json
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from ..core.task.batch import Batch
from ..core.timeline.clock import Clock
from ..data.pipeline.loader import Item, Loader
from ..data.pipeline.source import IndexedSource
from ..data.vision.image_source import ImageSource
from ..loggers.pictures import as_png
from ..storage.credentials import redact
from .showing import Viewer

__all__ = ["MistakesLog", "Review"]

_MOST_CLASSES = 24  # in the matrix
_MOST_MISTAKES = 24
_LONGEST_SIDE = 128  # pixels
_SECONDS_BETWEEN_WRITES = 10


class _Mistake(NamedTuple):
    loss: float
    position: int  # in the pass
    label: int
    predicted: int
    confidence: float
    example: Batch  # None where another process has read it


class Review:
    """Of one pass. It keeps two numbers a row, and copies only the rows that are the worst so far."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._waiting = loader, collections.deque[Item]()
        self._pairs: list[np.ndarray] = []
        self._worst: list[_Mistake] = []
        self._seen = 0

    def noting(self, items: Iterable[Item]) -> Iterator[Item]:
        """Holds each batch on the host until its choices come back."""
        for item in items:
            self._waiting.append(item)
            yield item

    def add(self, choices: np.ndarray) -> None:
        item, (labels, predicted, confidence, losses) = self._waiting.popleft(), choices.T
        self._pairs.append(choices[labels >= 0, :2])
        least = self._worst[-1].loss if len(self._worst) == _MOST_MISTAKES else 0
        rows = np.flatnonzero((labels >= 0) & (labels != predicted) & (losses > least))
        own = range(item.samples)[self._loader.share(item.samples)]
        for row in rows[np.argsort(-losses[rows], kind="stable")[:_MOST_MISTAKES]].tolist():
            example = jax.tree.map(lambda x, at=row - own.start: x[at].copy(), item.batch) if row in own else None
            figures = int(labels[row]), int(predicted[row]), confidence[row].item()
            self._worst.append(_Mistake(losses[row].item(), self._seen + row, *figures, example))
        self._worst = sorted(self._worst, key=lambda each: -each.loss)[:_MOST_MISTAKES]
        self._seen += item.samples

    def summary(self, viewer: Viewer) -> dict[str, Any]:
        """Of many classes, the matrix has those of the commonest confusions. Its last column counts all others."""
        labels, predicted = np.concatenate(self._pairs).astype(np.int64).T
        codes, counts = np.unique(labels << 32 | predicted, return_counts=True)
        pairs = np.stack(np.divmod(codes, 2**32), axis=1)
        ranked = pairs[np.lexsort((-counts, pairs[:, 0] == pairs[:, 1]))].ravel().tolist()
        present = list(dict.fromkeys(ranked))
        places = {number: place for place, number in enumerate(sorted(present[:_MOST_CLASSES]))}
        matrix = np.zeros((len(places), len(places) + 1), int)
        is_shown = np.isin(pairs[:, 0], list(places))
        for (label, choice), count in zip(pairs[is_shown].tolist(), counts[is_shown].tolist(), strict=True):
            matrix[places[label], places.get(choice, -1)] += count
        return {
            "rows": len(labels),
            "wrong": int(np.count_nonzero(labels != predicted)),
            "classes": len(present),
            "names": list(map(viewer.class_name, places)),
            "matrix": matrix.tolist(),
            "worst": [self._described(each, viewer) for each in self._worst],
        }

    def _described(self, mistake: _Mistake, viewer: Viewer) -> dict[str, Any]:
        described = {
            "place": redact(self._place(mistake.position)),
            "label": viewer.class_name(mistake.label),
            "predicted": viewer.class_name(mistake.predicted),
            "confidence": round(mistake.confidence, 4),
        }
        if mistake.example is None:
            return described
        white = getattr(self._loader.source.prepare, "white", None)  # the host's images are not scaled yet
        if (picture := viewer.picture(mistake.example, white and (0, 1 / white))) is None:
            return described | {"text": viewer.text(mistake.example)}
        step = -(-max(picture.shape[:2]) // _LONGEST_SIDE)
        return described | {"image": base64.b64encode(as_png(picture[::step, ::step])).decode()}

    def _place(self, row: int) -> str:
        source = self._loader.source
        if isinstance(source, IndexedSource):
            row = int(self._loader.groups(Clock()).between(row, row + 1)[0])
        if isinstance(source, ImageSource):
            return source.data.path(row)
        return source.places[row] if hasattr(source, "places") else f"row {row}"


class MistakesLog:
    """A run may evaluate many times a second, so it writes only now and then, and when it is flushed."""

    def __init__(self, viewer: Viewer, write: Callable[[str], None]) -> None:
        self._viewer, self._write = viewer, write
        self._latest: dict[str, tuple[int, Review]] = {}
        self._written_at, self._is_due = time.monotonic(), False

    def add(self, label: str, step: int, review: Review, *, at_once: bool) -> None:
        self._latest[label], self._is_due = (step, review), True
        if at_once or time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
            self.flush()

    def flush(self) -> None:
        if self._is_due:
            reviews = {
                label: {"step": step, **review.summary(self._viewer)} for label, (step, review) in self._latest.items()
            }
            self._write(json.dumps(reviews) + "\n")
            self._written_at, self._is_due = time.monotonic(), False
