"""NumPy arrays by name, as one Orbax checkpoint. The only module that talks to Orbax, which is slow to import."""

import asyncio
import contextlib
import functools
import logging
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..utils.errors import JComposerError

__all__ = ["read_arrays", "write_arrays"]


def write_arrays(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """By this process alone, whatever the others do."""
    import orbax.checkpoint as ocp

    with _checkpointer() as checkpointer, _plainly(folder) as path:
        checkpointer.save(path, args=ocp.args.PyTreeSave(dict(arrays)), force=True)
    if not (folder / "manifest.ocdbt").exists():
        raise JComposerError(f"Orbax has left {folder} without its index. Choose a folder with a plainer name.")
    for marker in folder.glob("commit_success*"):
        marker.write_text("Complete.")  # Orbax puts this machine's path there


def read_arrays(folder: Path, names: Iterable[str]) -> dict[str, np.ndarray]:
    import orbax.checkpoint as ocp

    requests = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names}
    with _checkpointer() as checkpointer, _plainly(folder) as path:
        args = ocp.args.PyTreeRestore(dict.fromkeys(requests, 0), restore_args=requests, partial_restore=True)
        return checkpointer.restore(path, args=args)


@contextlib.contextmanager
def _plainly(folder: Path) -> Iterator[Path]:
    """Another way to the folder, if Orbax would take its path for a glob or a bucket, or a backslash for a slash."""
    if not re.search(r"[\[\]\\]|^/(gs|s3|az|hf)/", folder.as_posix()):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        (link := Path(scratch, "parent")).symlink_to(folder.parent.absolute())
        yield link / folder.name


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    rank = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(
        primary_host=rank, active_processes={rank}, barrier_sync_key_prefix=f"{rank}"
    )
    # Weights hardly compress.
    handler = ocp.PyTreeCheckpointHandler(
        use_compression=False, multiprocessing_options=alone, type_handler_registry=_handlers()
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


@functools.cache
def _handlers() -> Any:
    import tensorstore
    from orbax.checkpoint import type_handlers

    # Orbax logs pages about an error that it then raises.
    logging.getLogger("absl").addFilter(lambda record: "orbax" not in record.pathname)

    class OwnArrays(type_handlers.NumpyHandler):
        """Orbax's own takes NumPy arrays to be the same in all processes, and writes only the first one's."""

        async def serialize(self, values: Sequence[np.ndarray], infos: Sequence[Any], args: Any = None) -> list[Any]:
            # A write that outlived the first failure would report to a closed loop, with a traceback each.
            for error in filter(None, await asyncio.gather(*map(self.write, values, infos), return_exceptions=True)):
                raise error
            return []

        async def write(self, value: np.ndarray, info: Any) -> None:
            shapes = {"global_shape": value.shape, "local_shape": value.shape}
            spec = type_handlers.get_json_tspec_write(info, True, **shapes, dtype=value.dtype, process_index=0)
            stored = await tensorstore.open(spec, create=True, open=True, context=info.ts_context)
            await stored.write(value, can_reference_source_data_indefinitely=True)

    return type_handlers.create_type_handler_registry((np.ndarray, OwnArrays()))
