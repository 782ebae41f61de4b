"""Dotted names for the leaves of pytrees, the globs that pick among them, and names that a file can have."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import jax

__all__ = ["TORCH_NAMES", "as_file_name", "matches", "path_name"]

TORCH_NAMES = dict.fromkeys(("kernel", "scale", "embedding"), "weight") | {"mean": "running_mean", "var": "running_var"}
_IN_A_SEQUENTIAL = re.compile(r"(?<![^.])layers\.(?=\d)")


def path_name(path: jax.tree_util.KeyPath[Any]) -> str:
    """`blocks.0.conv1.kernel`, for a flat dict, a Linen tree and an `nnx.State` alike."""
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator=".")


def matches(name: str, globs: Iterable[str]) -> bool:
    """Whether a glob matches the name itself, its name in PyTorch, or a module that holds it."""
    path, dot, last = name.rpartition(".")
    renamed = path + dot + TORCH_NAMES.get(last, last)
    forms = {name, renamed, _IN_A_SEQUENTIAL.sub("", renamed)}
    return any(fnmatchcase(form, glob) or fnmatchcase(form, f"{glob}.*") for glob in globs for form in forms)


def as_file_name(name: str) -> str:
    """Without control characters either, which would reach the terminal in any listing."""
    return "".join(c if c.isprintable() and c not in '/\\:*?"<>|' else "_" for c in name)
