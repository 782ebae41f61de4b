"""A module that PyTorch itself runs, for a question that is not worth an export and a compile."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from torch.utils import _pytree as pytree

from .exporting import copy_of, is_array, torch_dtype
from .model import TorchModel, _as_jax_tree

__all__ = ["EagerModel"]


class EagerModel(TorchModel):
    """In eval mode. Weights that start at zero get values, or else a new head would hide what the rest computes."""

    def run_graph(self, key: Any, args: Any, kwargs: Any) -> Any:
        module = self.torch_exporter.in_mode(False)
        weights = {id(x): x if x.any() else _wave(x) for x in module.parameters()}
        args, kwargs = pytree.tree_map(_as_tensor, (args, kwargs))
        with torch.no_grad(), torch.random.fork_rng([]):
            outputs = copy_of(module, weights)(*args, **kwargs)
        return _as_jax_tree(pytree.tree_map_only(torch.Tensor, lambda x: jnp.asarray(x.numpy()), outputs))


def _wave(like: torch.Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(0.1 * torch.arange(like.numel()).sin().view(like.shape).to(like.dtype))


def _as_tensor(x: Any) -> Any:
    return torch.tensor(np.asarray(x), dtype=torch_dtype(x)) if is_array(x) else x
