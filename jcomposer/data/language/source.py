"""Batches of tokens, each row a function of its number and the epoch alone."""

import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ...core.task.batch import Batch
from ...core.task.losses import IGNORE_INDEX
from ...utils.errors import ConfigError, JComposerError, printable, warn
from ..conventions import Conventions
from ..mds.samples import fetching_ahead
from ..pipeline.order import Order
from ..pipeline.source import Extreme, IndexedSource, Source
from .masking import Masking
from .mixture import Mixture
from .packing import Rows, RunningRows
from .stored import Stored
from .streamed import Streamed, samples_of
from .tokenizer import Tokenizer

__all__ = ["TokenSource"]


@dataclass(frozen=True, eq=False, kw_only=True)
class TokenSource(IndexedSource):
    """Rows of one corpus or several.

    Attributes:
        frame: The ids before and after each piece of a row.
        seed: Of the masks. Without one they are the same in every epoch and run, as evaluation needs.
    """

    readers: ClassVar[int] = 1  # more would only compete for the GIL

    parts: Sequence[Rows]
    mixture: Mixture
    seq_len: int
    tokenizer: Tokenizer | None
    frame: tuple[list[int], list[int]]
    masking: Masking | None
    seed: int | None
    limit: int | None
    is_training_split: bool

    def extremes(self) -> Sequence[Extreme]:
        def filled(id: int) -> Batch:
            return self.take(np.arange(1), epoch=0) | {"input_ids": np.full((1, self.seq_len), id, np.int32)}

        corpora = [part.corpus for part in self.parts]
        return [Extreme(filled(id), functools.partial(each.place_of, id)) for each in corpora if (id := each.largest)]

    def fingerprint(self) -> str:
        """Of every token. It is the same for training and evaluation, so that the one can be told from the other."""
        mixed = self.mixture.counts if len(self.parts) > 1 else None
        masks = self.masking and [self.masking.probability, self.masking.mask_id, len(self.masking.ordinary)]
        content = [[part.digest for part in self.parts], mixed, self.frame, masks, self.limit]
        tokens = sum(len(part.corpus.tokens) for part in self.parts)
        return f"rows from {tokens} tokens, {hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]}"

    @property
    def is_sampled(self) -> bool:
        stored = (samples_of(part) for part in self.parts if isinstance(part, RunningRows))
        return not all(samples and samples.is_hashed for samples in stored)

    def epoch_order(self, seed: int | None, epoch: int) -> Order | None:
        if isinstance(self.mixture, Streamed):
            return self.mixture.order(seed, epoch)
        return super().epoch_order(seed, epoch)

    def batches(self, groups: Sequence[np.ndarray], share: Callable[[int], slice], epoch: int) -> Iterator[Batch]:
        batches = super().batches(groups, share, epoch)
        for source, part in enumerate(self.parts):
            if samples := samples_of(part):
                rows = len(self.mixture) / max(self.mixture.counts[source], 1) * len(part) / len(samples.shards)
                fetch = functools.partial(self._fetch, source, epoch)
                batches = fetching_ahead(batches, groups, fetch, rows, samples.width)
        return batches

    def _fetch(self, source: int, epoch: int, rows: np.ndarray) -> None:
        (sources, own), part = self._find(rows, epoch), self.parts[source]
        if isinstance(part, RunningRows) and (samples := samples_of(part)):
            samples.fetch(part.starts(own[sources == source]) // part.corpus.width)

    def conventions(self, *, training: bool) -> Conventions:
        return {"tokenizer": self.tokenizer.signature} if self.tokenizer else {}

    def check_held_out(self, other: Source) -> None:
        if not isinstance(other, TokenSource) or other.is_training_split:
            return
        for own, held_out in itertools.product(self.parts, other.parts):
            files = own.corpus.origins
            if own.corpus.digest != held_out.corpus.digest:
                if shared := [files[origin] for origin in held_out.corpus.origins if origin in files]:
                    problem = f"has the text of {shared[0]}, which train_dataset reads too. Leave it out of one."
                    raise ConfigError(printable(problem), ("val_dataset",))
                if own.corpus.repeats(own.span, held_out.corpus, held_out.span):
                    warn(printable(f"The examples in {held_out.corpus.name} are trained on too. Evaluate on others."))
            elif own.is_whole and held_out.is_whole:  # nothing is said to be held out
                warn("The text for evaluation is the training text. Set val_fraction on both data sets.")
            elif own.overlaps(held_out):
                problem = "overlaps the training text. Set the same val_fraction on both data sets."
                raise ConfigError(problem, ("val_dataset",))

    def check_fills(self, batch_size: int) -> None:
        """A batch counts rows, of which packing may leave far fewer than the files have examples."""
        if (rows := self.size or 0) >= batch_size:
            return
        count = sum(1 for part in self.parts for _ in part.corpus.documents(*part.span))
        fix = "Lower batch_size or seq_len"
        made = f"The text in {self.origin} makes"
        if any(part.shares_rows for part in self.parts):
            made, fix = f"The {count:,} examples in {self.origin} are packed into", f"{fix}, set pack: false"
        if rows < len(self.mixture) or rows == self.limit:
            made, fix = f"The limit on {self.origin} leaves", "Raise it, lower batch_size"
        problem = f"{made} {rows} row(s) of {self.seq_len} tokens, too few for one batch of {batch_size}."
        raise JComposerError(printable(f"{problem} {fix}, or set drop_last: false on the data set."))

    @property
    def has_responses(self) -> bool:
        return any(part.corpus.has_responses for part in self.parts)

    def count_tokens(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        sources, own = self._find(rows, epoch)
        counts = np.empty(len(own), np.int64)
        for source, part in enumerate(self.parts):
            counts[sources == source] = part.count_tokens(own[sources == source])
        return counts

    def take(self, rows: np.ndarray, epoch: int) -> Batch:
        shape = len(rows), self.seq_len
        if self._keys == ["input_ids"] and all(isinstance(part, RunningRows) for part in self.parts):
            return {"input_ids": self._whole_rows(rows, epoch)}
        ids, labels = np.full(shape, self._pad_id, np.int32), np.full(shape, IGNORE_INDEX, np.int32)
        segments, (before, after) = np.zeros(shape, np.int32), self.frame
        random = np.random.RandomState(0) if self.masking else None  # reseeding it is cheaper than a new one a row
        for place, (row, source, own) in enumerate(zip(rows, *self._find(rows, epoch), strict=True)):
            corpus, end = self.parts[source].corpus, 0
            for segment, (start, length) in enumerate(self.parts[source][own], 1):
                tokens = corpus.tokens[start : start + length].astype(np.int32)
                if before or after:
                    tokens = np.concatenate([np.asarray(part, np.int32) for part in (before, tokens, after)])
                within = place, slice(end, end := end + len(tokens))
                ids[within], labels[within], segments[within] = tokens, tokens, segment
                if corpus.has_responses:
                    labels[within][~corpus.learnt[start : start + length]] = IGNORE_INDEX
            if self.masking and random:
                # NumPy keeps the legacy generator's draws the same in every release.
                random.seed([row] if self.seed is None else [self.seed, epoch, row, 2])
                ids[place, :end], labels[place, :end] = self.masking(ids[place, :end], random)
        batch = {"input_ids": ids, "attention_mask": np.sign(segments), "segment_ids": segments, "labels": labels}
        return {key: batch[key] for key in self._keys}

    def _whole_rows(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        """Stored ids that need no padding or masking are read many rows at a time."""
        (sources, own), ids = self._find(rows, epoch), np.empty((len(rows), self.seq_len), np.int32)
        for source, part in enumerate(self.parts):
            assert isinstance(part, RunningRows) and isinstance(part.corpus.tokens, Stored)
            ids[sources == source] = part.corpus.tokens.read(part.starts(own[sources == source]), self.seq_len)
        return ids

    def _find(self, rows: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        return self.mixture.find(rows, 0 if self.seed is None else epoch)

    @functools.cached_property
    def _keys(self) -> list[str]:
        """Only those that say something, since a mask slows attention."""
        needed = {
            "input_ids": True,
            "attention_mask": any(part.shortest < self.seq_len for part in self.parts),
            "segment_ids": any(part.shares_rows for part in self.parts),
            "labels": self.masking or self.has_responses,
        }
        return [key for key in needed if needed[key]]

    @property
    def _pad_id(self) -> int:
        known = (self.tokenizer.pad_id, self.tokenizer.eos_id) if self.tokenizer else ()
        return next((id for id in known if id is not None), 0)
