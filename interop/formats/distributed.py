"""PyTorch's distributed checkpoints, which are Composer's sharded ones.

`.metadata` is a pickle that says where each chunk of each tensor lies. A chunk is a `torch.save` file within a
`.distcp` file, and so is each value that is not a tensor.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jcomposer.storage import Location
from jcomposer.utils.pickles import Opaque, parse, resolve

from .spans import damaged, open_span, parsing, refusal
from .tensor import DTYPES, Tensor, allocate, counts
from .torch_save import read_torch_save

__all__ = ["METADATA", "read_distributed"]

METADATA = ".metadata"

_MAX_OPEN_FILES = 128


class _Chunk(NamedTuple):
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    load: Callable[[], Any]

    @property
    def region(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.shape, strict=True))


def read_distributed(folder: Location) -> dict[str, Any]:
    """Nested as it was saved, but for empty dicts, which the format drops, and with strings for all keys."""
    file = open_span(folder / METADATA)
    with parsing(file.name):
        metadata = resolve(parse(file.open())).state
        loaders = _loaders(folder, metadata["storage_data"])
        paths = metadata.get("planner_data") or {}
        content: dict[str, Any] = {}
        for name, entry in metadata["state_dict_metadata"].items():
            is_tensor = entry.name.endswith(".TensorStorageMetadata")
            value = _tensor(folder, name, entry.state, loaders) if is_tensor else loaders[name, None]()
            _place(content, paths.get(name, (name,)), value, len(metadata["state_dict_metadata"]))
    # Under older releases of PyTorch, Composer had to save the optimizers beside the state.
    if "optimizers" in content and isinstance(state := content.get("state"), dict) and "model" in state:
        state.setdefault("optimizers", content.pop("optimizers"))
    return content


def _loaders(folder: Location, places: dict[Opaque, Opaque]) -> dict[Any, Callable[[], Any]]:
    """What reads each chunk, by its tensor's name and its offsets."""
    # A download lasts only while it is open, whereas a local file can be opened again.
    opened = functools.lru_cache(_MAX_OPEN_FILES if folder.local else None)(lambda name: open_span(folder / name))

    @functools.cache
    def size_of(name: str) -> int:
        try:
            return (folder / name).size()
        except FileNotFoundError:
            raise refusal(folder, f"lacks {name[:200]}. Gather the files of all ranks in this folder.") from None

    def loader(place: dict[str, Any]) -> Callable[[], Any]:
        name, (start, size) = place["relative_path"], counts([place["offset"], place["length"]])
        if place.get("transform_descriptors"):
            raise refusal(folder, "was saved through an extension, such as ZStandard. Save it without one.")
        if start + size > size_of(name):
            raise damaged(folder / name)
        return lambda: read_torch_save(opened(name).part(start, size))

    return {(index.state["fqn"], index.state.get("offset")): loader(place.state) for index, place in places.items()}


def _tensor(folder: Location, name: str, entry: dict[str, Any], loaders: dict[Any, Callable[[], Any]]) -> Any:
    properties = entry["properties"].state
    kind = properties["dtype"] if isinstance(properties, dict) else properties[0]
    if (dtype := DTYPES.get(kind.name.removeprefix("torch."))) is None:
        return kind
    shape = counts(entry["size"])
    boxes = [(counts(chunk.state["offsets"]), counts(chunk.state["sizes"])) for chunk in entry["chunks"]]
    chunks = [_Chunk(offsets, sizes, loaders[name, offsets]) for offsets, sizes in dict.fromkeys(boxes) if all(sizes)]
    if not _tiles(shape, chunks):
        raise damaged(folder / METADATA, f"the chunks of {name} do not add up to it")

    def read(chunk: _Chunk) -> np.ndarray:
        found = chunk.load()
        if not isinstance(found, Tensor) or (found.shape, found.dtype) != (chunk.shape, dtype):
            raise damaged(folder, f"a chunk of {name} is not what {METADATA} says")
        return np.asarray(found)

    def load() -> np.ndarray:
        if len(chunks) == 1:
            return read(chunks[0])
        array = allocate(shape, dtype, folder)
        for chunk in chunks:
            array[chunk.region] = read(chunk)
        return array

    return Tensor(shape, dtype, object(), load)


def _tiles(shape: tuple[int, ...], chunks: list[_Chunk]) -> bool:
    """Whether each element lies in exactly one chunk. It counts over the grid that the chunks' edges draw."""
    regions = [chunk.region for chunk in chunks]
    edges = [
        sorted({0, size, *(edge for region in regions for edge in (region[axis].start, region[axis].stop))})
        for axis, size in enumerate(shape)
    ]
    cells = [{edge: cell for cell, edge in enumerate(axis)} for axis in edges]
    covers = np.zeros([len(axis) - 1 for axis in edges], np.int32)
    for region in regions:
        covers[tuple(slice(cell[part.start], cell[part.stop]) for cell, part in zip(cells, region, strict=True))] += 1
    return tuple(axis[-1] for axis in edges) == shape and bool(np.all(covers == 1))


def _place(node: Any, path: tuple[str | int, ...], value: Any, max_length: int) -> None:
    """Strings in `path` are keys of dicts, and integers positions in lists."""
    key, *rest = path
    if isinstance(node, list):
        if not (isinstance(key, int) and 0 <= key <= max_length + 2**16):
            raise ValueError("not a position in a list")
        node.extend([None] * (key + 1 - len(node)))
    else:
        node.setdefault(key, None)
    if not rest:
        node[key] = value
        return
    if node[key] is None:
        node[key] = [] if isinstance(rest[0], int) else {}
    _place(node[key], tuple(rest), value, max_length)
