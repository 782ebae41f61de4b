"""Dotted names for the leaves of pytrees, the globs that pick among them, and names that a file can have."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import jax

__all__ = ["as_file_name", "matches", "path_name"]


def path_name(path: jax.tree_util.KeyPath[Any]) -> str:
    """`blocks.0.conv1.kernel`, for a flat dict, a Linen tree and an `nnx.State` alike."""
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator=".")


def matches(name: str, globs: Iterable[str]) -> bool:
    """Whether a glob matches the name itself, or a module that holds it."""
    return any(fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*") for glob in globs)


def as_file_name(name: str) -> str:
    """Without control characters either, which would reach the terminal in any listing."""
    return "".join(c if c.isprintable() and c not in '/\\:*?"<>|' else "_" for c in name)
