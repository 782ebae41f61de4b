"""Arrays by name, on disk. The only module that talks to Orbax, which is slow to import."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.errors import JComposerError

__all__ = ["begin_writing", "named_leaves", "read_arrays", "signature"]


def named_leaves(tree: Any) -> dict[str, Any]:
    """Leaves under names such as `opt_state.inner.0.mu.fc.kernel`, in the tree's order."""
    leaves = jax.tree.leaves_with_path(tree)
    named = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
    if len(named) != len(leaves):
        raise JComposerError("Two arrays of the state have the same dotted name. Rename a key that holds a dot.")
    return named


def signature(array: Any) -> str:
    return f"{array.dtype}[{','.join(map(str, array.shape))}]"


def begin_writing(folder: Path, arrays: Mapping[str, jax.Array]) -> Callable[[], None]:
    """Copies the arrays to the host, so that they may be donated. The result waits until they are written."""
    import orbax.checkpoint as ocp

    stored = {name: jax.random.key_data(x) if _is_key(x) else x for name, x in arrays.items() if x.size}
    checkpointer = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler())
    with jax.transfer_guard("allow"):
        checkpointer.save(folder, args=ocp.args.PyTreeSave(stored))
    return checkpointer.close


def read_arrays(folder: Path, wanted: Mapping[str, jax.ShapeDtypeStruct | None]) -> dict[str, Any]:
    """Each array straight into the shards that its description asks for, or for None into NumPy."""
    import orbax.checkpoint as ocp

    def how(like: jax.ShapeDtypeStruct | None) -> Any:
        return (
            ocp.RestoreArgs(restore_type=np.ndarray) if like is None else ocp.ArrayRestoreArgs(sharding=like.sharding)
        )

    # Orbax cannot store an array without elements.
    empty = {name: like for name, like in wanted.items() if like is not None and not like.size}
    requests = {name: how(like) for name, like in wanted.items() if name not in empty}
    with (
        jax.transfer_guard("allow"),
        _quiet(),
        ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer,
    ):
        try:
            args = ocp.args.PyTreeRestore(dict.fromkeys(requests, 0), restore_args=requests, partial_restore=True)
            arrays = checkpointer.restore(folder, args=args)
        except Exception as error:  # Orbax raises a bare Exception for a truncated file
            raise JComposerError(
                f"{folder.parent} cannot be read ({str(error)[:160]}). Move it away to use an earlier checkpoint."
            ) from error
        arrays |= {name: jnp.zeros(like.shape, like.dtype, device=like.sharding) for name, like in empty.items()}
        return {
            name: jax.random.wrap_key_data(arrays[name]) if _is_key(like) else arrays[name]
            for name, like in wanted.items()
        }


def _is_key(array: Any) -> bool:
    return array is not None and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Orbax logs pages about an error that it then raises."""
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
