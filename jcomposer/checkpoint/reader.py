"""Reading a checkpoint onto any layout. Every file is checked against its checksum before it is used.

JAX is imported only to read arrays, so that `inspect` answers without that wait.
"""

import collections
import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..storage import Location
from ..storage.progress import showing_progress
from ..storage.retries import retrying
from .manifest import DamageError, Manifest, describe_file

if TYPE_CHECKING:
    import jax

    from ..core.model.variables import Variables
    from .pieces import Piece
    from .selection import Selection

__all__ = ["HISTORY", "Checkpoint"]

HISTORY = "metrics.jsonl"
_READ_AT_ONCE = 2**27  # bytes; each call to Orbax has a price

Progress = Callable[[int], None] | None


@dataclass(frozen=True)
class Checkpoint:
    """`open_checkpoint` finds these.

    Attributes:
        folder: Where its files are.
        source: What the user knows it as: the folder, or the archive that was unpacked there.
        checked: A local folder of contents whose files need no further check.
        base_reader: Gives the function that reads the frozen weights which an adapter's checkpoint leaves out.
    """

    folder: Location
    manifest: Manifest
    source: Location
    scratch: Any = field(default=None, compare=False, repr=False)  # keeps temporary files on the disk
    checked: Path | None = None
    base_reader: Callable[["Checkpoint"], Callable[[str], np.ndarray]] | None = None

    @classmethod
    def at(cls, folder: Location) -> "Checkpoint":
        return cls(folder, Manifest.read(folder), folder)

    def variables(self, like: "Variables", selection: "Selection") -> "Variables":
        """The weights to evaluate, sharded as `like` is."""
        wanted = like.params | like.buffers
        saved = {name: self.manifest.arrays[stored] for name, stored in self.manifest.weights.items()}
        chosen = {name: self.manifest.weights[name] for name in selection.choose(saved, wanted, self.source)}
        arrays = self.read({stored: wanted[name] for name, stored in chosen.items()})
        return type(like)(*({name: arrays[chosen[name]] for name in group if name in chosen} for group in like))

    def weights(self) -> dict[str, np.ndarray]:
        """The weights to evaluate, in NumPy, with no model needed."""
        arrays = self.read({stored: self.shape_of(stored) for stored in self.manifest.weights.values()})
        return {name: arrays[stored] for name, stored in self.manifest.weights.items()}

    def reader(self, arrays: Iterable[str]) -> Callable[[str], np.ndarray]:
        """Reads any of these in NumPy, and keeps only small ones. Their files are fetched and checked once."""
        like = {name: self.shape_of(name) for name in arrays}
        sizes = {name: x.size * x.dtype.itemsize for name, x in like.items()}
        parts = [part for part, pieces in self.manifest.parts.items() if any(piece[0] in like for piece in pieces)]
        names, stack = [name for part in parts for name in self._files_of(part)], contextlib.ExitStack()
        with self._progress(names) as progress:
            contents = stack.enter_context(self._fetched(names, progress))
        here = dataclasses.replace(self, checked=contents, scratch=(self.scratch, stack))
        is_small = sum(sizes.values()) < _READ_AT_ONCE
        small = here.read({name: x for name, x in like.items() if is_small or sizes[name] < _READ_AT_ONCE >> 10})
        return lambda name: small[name] if name in small else here.read({name: like[name]})[name]

    def shape_of(self, array: str) -> "jax.ShapeDtypeStruct":
        import jax

        dtype, shape = self.manifest.type_of(array)
        return jax.ShapeDtypeStruct(shape, jax.eval_shape(jax.random.key, 0).dtype if "key<" in dtype else dtype)

    def read(self, wanted: Mapping[str, Any]) -> dict[str, Any]:
        """Arrays by their stored names, each in its sharding or else in NumPy. Other parts stay unread."""
        left = self.manifest.left_to_base
        stored = self._read_stored({name: like for name, like in wanted.items() if name not in left})
        return stored | {name: self._from_base(left[name], like) for name, like in wanted.items() if name in left}

    def _from_base(self, variable: str, like: "jax.ShapeDtypeStruct") -> Any:
        from .pieces import Assembly, Piece

        whole = Piece(variable, tuple((0, size) for size in like.shape), variable)
        assembly = Assembly(like, [whole])
        assembly.add(whole, np.ascontiguousarray(self._read_base(variable), like.dtype))
        return assembly.finish()

    @functools.cached_property
    def _read_base(self) -> Callable[[str], np.ndarray]:
        assert self.base_reader, "An adapter's checkpoint must come through interop.bases.with_base."
        return self.base_reader(self)

    def _read_stored(self, wanted: Mapping[str, Any]) -> dict[str, Any]:
        from .pieces import Assembly, Piece

        homes = {
            Piece(array, tuple(map(tuple, region)), key): part
            for part, pieces in self.manifest.parts.items()
            for array, region, key in pieces
            if array in wanted
        }
        pieces = collections.defaultdict(list)
        for piece in homes:
            pieces[piece.array].append(piece)
        assemblies = {name: Assembly(like, pieces[name]) for name, like in wanted.items()}
        needed = collections.defaultdict(list)
        for piece in (piece for piece in homes if piece in assemblies[piece.array].missing):
            needed[homes[piece]].append(piece)

        arrays = {}
        with self._progress([name for part in needed for name in self._files_of(part)]) as progress:
            for part, own in needed.items():
                with self._fetched(self._files_of(part), progress) as contents:
                    found = self._read_part(contents / part, own)
                for piece in own:
                    assemblies[piece.array].add(piece, found.pop(piece.key))
                    if not assemblies[piece.array].missing:
                        arrays[piece.array] = assemblies.pop(piece.array).finish()
        return arrays | {name: empty.finish() for name, empty in assemblies.items()}

    def history(self) -> bytes:
        """The run's `metrics.jsonl` as it was at this step."""
        with self._fetched([HISTORY]) as contents:
            return (contents / HISTORY).read_bytes()

    def verify(self) -> None:
        """Reads every file, and raises `DamageError` for the first that has changed."""
        with self._progress(list(self.manifest.files)) as progress:
            collections.deque(self.files(progress), maxlen=0)

    def files(self, progress: Progress = None) -> Iterator[tuple[str, Path]]:
        """Each file of the contents, checked, and on the local disk until the next is asked for."""
        for name in self.manifest.files:
            with self._fetched([name], progress) as contents:
                yield name, contents / name

    def _read_part(self, folder: Path, pieces: list["Piece"]) -> dict[str, np.ndarray]:
        from .arrays import read_arrays

        return retrying(lambda: read_arrays(folder, [piece.key for piece in pieces]), f"read {self.source}")

    def _files_of(self, part: str) -> list[str]:
        return [name for name in self.manifest.files if name.startswith(f"{part}/")]

    def _progress(self, names: list[str]) -> contextlib.AbstractContextManager[Progress]:
        total = sum(self.manifest.files[name][0] for name in names)
        if self.checked or (self.folder.local and total < 2**30):
            return contextlib.nullcontext()
        import jax

        return contextlib.nullcontext() if jax.process_index() else showing_progress(f"Loading {self.source}", total)

    @contextlib.contextmanager
    def _fetched(self, names: list[str], progress: Progress = None) -> Iterator[Path]:
        """A local folder that holds these files of the contents."""
        if self.checked:
            yield self.checked
            return
        contents = self.folder / self.manifest.contents

        def fetch(name: str, path: Path) -> list[int] | None:
            try:
                if not contents.local:
                    (contents / name).download(path, progress)
                return describe_file(path)
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                return None

        with contextlib.nullcontext(contents.local) if contents.local else tempfile.TemporaryDirectory() as folder:
            for name in names:
                path, expected = Path(folder, name), self.manifest.files[name]
                found = retrying(lambda: fetch(name, path), f"read {contents / name}")  # noqa: B023
                if found != expected:
                    raise DamageError(self.source, f"{self.manifest.contents}/{name} {_difference(found, expected)}")
                if progress and contents.local:
                    progress(expected[0])
            yield Path(folder)


def _difference(found: list[int] | None, expected: list[int]) -> str:
    if found is None:
        return "is missing"
    return "does not match its checksum" if found[0] == expected[0] else f"has {found[0]} of its {expected[0]} bytes"
