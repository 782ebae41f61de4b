"""Sharded arrays as pieces on the host, and back, for any layout."""

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..utils.errors import JComposerError

__all__ = ["Assembly", "Piece", "copy_to_host", "in_parts", "named_leaves", "signature"]

Region = tuple[tuple[int, int], ...]  # the start and stop along each axis

_SMALLEST_PART = 2**26
_MOST_PARTS = 16  # a part is in memory twice while it is written, and on the local disk while it is uploaded


class Piece(NamedTuple):
    array: str
    region: Region
    key: str  # its name in Orbax: the array's, with `@` and its corner unless it is all of it


def named_leaves(tree: Any) -> dict[str, Any]:
    """Leaves under names such as `opt_state.inner.0.mu.fc.kernel`, in the tree's order."""
    leaves = jax.tree.leaves_with_path(tree)
    named = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
    if len(named) != len(leaves):
        raise JComposerError("Two arrays of the state have the same dotted name. Rename a key that holds a dot.")
    return named


def signature(array: Any) -> str:
    return f"{array.dtype}[{','.join(map(str, array.shape))}]"


def copy_to_host(arrays: Mapping[str, jax.Array], *, borrow: bool = False) -> dict[Piece, np.ndarray]:
    """The shards that this process saves: of those that several devices hold, the first.

    The arrays may then go, unless they lie on a CPU and are only borrowed.
    """
    shards = {}
    for name, array in arrays.items():
        array = jax.random.key_data(array) if _is_key(array) else array
        for shard in (shard for shard in array.addressable_shards if shard.replica_id == 0 and array.size):
            region = _region(shard.index, array.shape)
            corner = "" if shard.data.shape == array.shape else "@" + ",".join(str(start) for start, _ in region)
            shards[Piece(name, region, name + corner)] = shard.data

    def copied(data: Any) -> np.ndarray:
        with jax.transfer_guard("allow"):
            # On a CPU, `asarray` is a view of the buffer that the next step writes to.
            return np.array(data) if data.device.platform == "cpu" and not borrow else np.asarray(data)

    with ThreadPoolExecutor(8) as threads:
        return dict(zip(shards, threads.map(copied, shards.values()), strict=True))


def in_parts(pieces: dict[Piece, np.ndarray]) -> Iterator[dict[Piece, np.ndarray]]:
    """Empties `pieces` into groups, so that the memory of each is freed once it is written."""
    limit = max(_SMALLEST_PART, sum(data.nbytes for data in pieces.values()) // _MOST_PARTS)
    part: dict[Piece, np.ndarray] = {}
    size = 0
    for piece in list(pieces):
        if part and size + pieces[piece].nbytes > limit:
            yield part
            part, size = {}, 0
        part[piece] = pieces.pop(piece)
        size += part[piece].nbytes
    if part:
        yield part


class Assembly:
    """Builds one array from the saved pieces that overlap this process's shards; all of it, for no sharding."""

    def __init__(self, like: jax.ShapeDtypeStruct, pieces: Sequence[Piece]) -> None:
        self._like = like
        self._data = jax.eval_shape(jax.random.key_data, like) if _is_key(like) else like
        shape, whole = self._data.shape, (slice(None),) * self._data.ndim
        indices = like.sharding.addressable_devices_indices_map(shape) if like.sharding else {None: whole}
        self._regions = {device: _region(index, shape) for device, index in indices.items()}
        self._shards: dict[Region, np.ndarray] = {}
        self.missing = {piece for piece in pieces if any(_overlap(piece.region, own) for own in self._regions.values())}
        if sum(math.prod(_shape(piece.region)) for piece in pieces) != self._data.size:
            raise ValueError("its pieces do not make up the array")

    def add(self, piece: Piece, data: np.ndarray) -> None:
        self.missing.remove(piece)
        for own in set(self._regions.values()):
            if own == piece.region:
                self._shards[own] = data.astype(self._data.dtype, copy=False)
            elif shared := _overlap(piece.region, own):
                self._shard(own)[_within(shared, own)] = data[_within(shared, piece.region)]

    def finish(self) -> Any:
        shards = {device: self._shard(region) for device, region in self._regions.items()}
        if self._like.sharding is None:
            return shards[None]
        with jax.transfer_guard("allow"):
            buffers = [jax.device_put(data, device, may_alias=False) for device, data in shards.items()]
            array = jax.make_array_from_single_device_arrays(self._data.shape, self._like.sharding, buffers)
            return jax.random.wrap_key_data(array, dtype=self._like.dtype) if _is_key(self._like) else array

    def _shard(self, region: Region) -> np.ndarray:
        if region not in self._shards:
            self._shards[region] = np.empty(_shape(region), self._data.dtype)
        return self._shards[region]


def _region(index: tuple[slice, ...], shape: tuple[int, ...]) -> Region:
    return tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))


def _shape(region: Region) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in region)


def _overlap(first: Region, second: Region) -> Region | None:
    shared = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))
    return (shared or ((0, 1),)) if all(start < stop for start, stop in shared) else None  # scalars always do


def _within(inner: Region, outer: Region) -> tuple[slice, ...]:
    return tuple(slice(start - origin, stop - origin) for (start, stop), (origin, _) in zip(inner, outer, strict=True))


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
