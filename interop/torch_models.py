"""Where a PyTorch module is given in place of a Flax one. Nothing here imports torch before it meets such a module."""

import sys
from typing import Any

import jax
import numpy as np
from flax import nnx

from jcomposer.core.model.job import Job
from jcomposer.core.model.modes import set_mode
from jcomposer.core.model.modules import extend
from jcomposer.core.task.batch import Batch
from jcomposer.utils.components import Component
from jcomposer.utils.errors import JComposerError
from jcomposer.utils.validation import arguments_of

__all__ = ["as_flax", "from_torch_module", "is_torch_model", "verify_on"]

_ROWS = 4  # that are compared with PyTorch before a run


def from_torch_module(module: Any, sample: Any) -> nnx.Module:
    """An nnx module that computes what `module` does, with a copy of its weights under the same names.

    Args:
        sample: Inputs on which both must agree, in outputs and gradients: a tensor, a tuple of them, or a dict of
            keyword arguments. The result takes other shapes too.
    """
    if not _is_torch_module(module):
        raise JComposerError(f"Expected a torch.nn.Module, not a {type(module).__name__}.")
    from .aten import TorchModel

    model = TorchModel(module)
    inputs = dict(sample) if hasattr(sample, "keys") else sample if isinstance(sample, tuple) else (sample,)
    inputs = jax.tree.map(lambda x: x.detach().cpu().numpy() if hasattr(x, "detach") else x, inputs)
    model.verify(**inputs) if isinstance(inputs, dict) else model.verify(*inputs)
    set_mode(model, train=any(part.training for part in module.modules()))
    return model


def as_flax(model: Any, seed: int = 0) -> Any:
    """A PyTorch module, or a named function that makes one, as a Flax module. Anything else is returned as it is."""
    module = model
    if isinstance(model, Component) and ":" in model.name and "torch" in sys.modules:
        taken = arguments_of(model.factory)
        if "rngs" not in taken and all(name in model.args for name, x in taken.items() if x.default is x.empty):
            with sys.modules["torch"].random.fork_rng([]):
                sys.modules["torch"].manual_seed(seed)
                module = model.build()
    if not _is_torch_module(module):
        return model
    from .aten import TorchModel

    return TorchModel(module, copy=False)


def is_torch_model(model: Any) -> bool:
    return hasattr(model, "torch_exporter")


def verify_on(model: Any, job: Job, batch: Batch) -> None:
    """Holds a converted model against its module, on the inputs that the job's loss gives it for a few real rows."""
    calls = []

    def first_call(batch: Batch) -> Any:
        extend(own := nnx.clone(model), _Noting).note = lambda *call: calls.append(call)
        job.task.losses(own, batch, jax.random.key(0))
        return [x for x in jax.tree.leaves(calls[:1]) if isinstance(x, jax.Array)]

    with jax.transfer_guard("allow"):
        rows = jax.tree.map(lambda x: np.resize(x, (_ROWS, *x.shape[1:])), batch)
        arrays = iter(jax.device_get(jax.jit(first_call)(rows)))
        for args, kwargs in jax.tree.map(lambda x: next(arrays) if isinstance(x, jax.Array) else x, calls[:1]):
            model.verify(*args, **kwargs)


class _Noting(nnx.Module):
    note: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.note(args, kwargs)
        return super().__call__(*args, **kwargs)


def _is_torch_module(model: Any) -> bool:
    return any(kind.__module__ == "torch.nn.modules.module" for kind in type(model).__mro__)
