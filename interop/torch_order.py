"""The order in which a PyTorch `DataLoader` takes its examples."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import BatchSampler, SequentialSampler

from jcomposer.data.pipeline.generators import mixed, seed_generators, seeded
from jcomposer.utils.errors import JComposerError

__all__ = ["Order", "begin_epoch", "chunks", "generators_of", "length_of", "other_size", "samplers_of"]

_SURELY_DRAWN = 2**20
_MOST_CLAIMED = 2**28  # endless samplers often claim a huge length
_DRAWN_AT_ONCE = 1024


class Order:
    """Draws each epoch once and in turn, since a sampler may carry state from one to the next.

    Attributes:
        first: The first epoch's indices, or the start of them if the sampler `is_endless`.
    """

    def __init__(self, loader: Any, seed: int, batch_size: int, key: str) -> None:
        """`key` is the setting that `batch_size` came from."""
        self.seed, self.batch_size, self._key = seed, batch_size, key
        self._samplers, batches = samplers_of(loader), loader.batch_sampler
        self._is_plain = type(batches) is BatchSampler and batches.batch_size == batch_size
        self._rest: Iterator[Any] | None = None
        self.first: Sequence[Any]
        if self._is_plain and type(batches.sampler) is SequentialSampler:
            self.first, self.is_endless = range(len(batches.sampler)), False
        else:
            claimed = [length_of(loader.dataset) or 0, (length_of(batches) or 0) * batch_size]
            most = max([_SURELY_DRAWN, *(2 * length for length in claimed if length < _MOST_CLAIMED)])
            self._rest = self._draw(0)
            self.first = list(itertools.islice(self._rest, most + 1))
            self.is_endless = len(self.first) > most
        self._epoch, self._latest = 0, self.first

    def indices(self, epoch: int) -> Sequence[Any]:
        if epoch == 0 or isinstance(self.first, range):
            return self.first
        if epoch > self._epoch + 1 and _texts(self._listed(0)) != _texts(self.first):  # it has state to catch up on
            for missed in range(self._epoch + 2, epoch):
                self._listed(missed)
        if epoch != self._epoch:
            self._epoch, self._latest = epoch, self._listed(epoch)
        if len(self._latest) != len(self.first):
            raise JComposerError(
                f"The sampler gives {len(self.first)} examples at first, and another number in epoch {epoch}. "
                "Keep its length fixed, and make its __iter__ start afresh."
            )
        return self._latest

    def keeps(self, limit: int) -> bool:
        """Whether the first so many examples are the same ones in the next epoch."""
        return self.indices(1) is self.first or {*_texts(self.first[:limit])} == {*_texts(self.indices(1)[:limit])}

    def endlessly(self, epoch: int) -> Iterator[Any]:
        rest, self._rest = self._rest, None
        return itertools.chain(self.first, rest) if rest and epoch == 0 else self._draw(epoch)

    def _listed(self, epoch: int) -> list[Any]:
        return list(itertools.islice(self._draw(epoch), len(self.first) + 1))

    def _draw(self, epoch: int) -> Iterator[Any]:
        def start() -> Iterator[list[Any]]:
            begin_epoch(self._samplers, self.seed, epoch)
            seed_generators(self.seed, epoch, "order")
            batches = self._samplers[0]
            # A plain one's sampler also has what drop_last would leave out, for batches of other sizes.
            return chunks(batches.sampler if self._is_plain else self._joined(batches), _DRAWN_AT_ONCE)

        return itertools.chain.from_iterable(seeded(start, generators_of(self._samplers)))

    def _joined(self, batches: Iterable[Iterable[Any]]) -> Iterator[Any]:
        before = self.batch_size
        for batch in map(list, batches):
            if before != self.batch_size or len(batch) > self.batch_size:
                raise other_size(len(batch) if before == self.batch_size else before, self.batch_size, self._key)
            before = len(batch)
            yield from batch


def samplers_of(loader: Any) -> list[Any]:
    """Its batch sampler, and those that lie inside it."""
    samplers = [loader.batch_sampler]
    while (inner := getattr(samplers[-1], "sampler", None)) is not None and all(inner is not x for x in samplers):
        samplers.append(inner)
    if any(getattr(sampler, "num_replicas", 1) > 1 for sampler in samplers):
        raise JComposerError("Remove the DistributedSampler: jcomposer already splits each batch among the processes.")
    return samplers


def generators_of(parts: Iterable[Any]) -> list[torch.Generator]:
    return [own for part in parts if isinstance(own := getattr(part, "generator", None), torch.Generator)]


def begin_epoch(parts: Sequence[Any], seed: int, epoch: int) -> None:
    """Seeds the generators of a loader's parts, and tells the epoch to those that ask for it."""
    for own in generators_of(parts):
        own.manual_seed(mixed(seed, epoch, own.initial_seed()))
    for part in parts:
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError, OverflowError):
        return None


def chunks(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    rest = iter(items)
    return iter(lambda: list(itertools.islice(rest, size)), [])


def other_size(found: int, wanted: int, key: str) -> JComposerError:
    advice = "Make them equal. Only an epoch's last batch may be smaller."
    return JComposerError(f"The DataLoader makes a batch of {found}, but {key} is {wanted}. {advice}")


def _texts(indices: Iterable[Any]) -> list[str]:
    """An index may be anything, such as a tensor or a tuple."""
    return list(map(str, indices))
