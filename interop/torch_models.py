"""Where a PyTorch module is given in place of a Flax one. Nothing here imports torch before it meets such a module."""

import functools
import inspect
import sys
from typing import Any

import jax
from flax import nnx

from jcomposer.core.model.job import Job
from jcomposer.core.model.modes import set_mode
from jcomposer.core.paths import TORCH_NAMES
from jcomposer.utils.components import Component
from jcomposer.utils.errors import JComposerError
from jcomposer.utils.validation import arguments_of

from .hub_modules import seeded_torch

__all__ = [
    "arguments_in",
    "around",
    "as_flax",
    "as_task",
    "from_torch_module",
    "in_torch_layout",
    "is_torch_model",
    "makes_torch",
]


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
    args, kwargs = arguments_in(sample)
    model.verify(*args, **kwargs)
    set_mode(model, train=any(part.training for part in module.modules()))
    return model


def arguments_in(sample: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tensor, a tuple of them, or a dict of keyword arguments, as a call with arrays."""
    call = ((), dict(sample)) if hasattr(sample, "keys") else (sample if isinstance(sample, tuple) else (sample,), {})
    return jax.tree.map(lambda x: x.detach().cpu().numpy() if hasattr(x, "detach") else x, call)


def as_flax(model: Any, seed: int = 0) -> Any:
    """A PyTorch module, or a named function that makes one, as a Flax module. Anything else is returned as it is."""
    module = model
    if makes_torch(model) or (isinstance(model, Component) and ":" in model.name and _may_make_torch(model)):
        with seeded_torch(seed):
            module = model.build()
    return around(module, model if makes_torch(model) else None) if _is_torch_module(module) else model


def around(module: Any, recipe: Component | None = None) -> Any:
    """A Flax module whose weights are views of the module's."""
    from .aten import ComposerModel, TorchModel

    is_composer_s = any(kind.__name__ == "ComposerModel" for kind in type(module).__mro__)
    model = ComposerModel(module) if is_composer_s else TorchModel(module, copy=False)
    model.torch_exporter.recipe = recipe
    model.lora_trained += tuple(recipe.args.get("new_layers", ())) if recipe else ()
    return model


def as_task(task: Any, model: Any) -> Any:
    """A PyTorch loss as a task. Beside a PyTorch module, any function is taken for one."""
    function = task.func if isinstance(task, functools.partial) else task
    is_torch = _is_torch_module(model) or str(getattr(function, "__module__", "")).startswith("torch.")
    is_function = is_torch and inspect.isroutine(function)
    if not (is_function or _is_torch_module(task)):
        return task
    from .aten import task_of_loss

    return task_of_loss(task)


def makes_torch(model: Any) -> bool:
    return isinstance(model, Component) and model.name in ("transformers", "timm")


def is_torch_model(model: Any) -> bool:
    return hasattr(model, "torch_exporter")


def _may_make_torch(model: Component) -> bool:
    taken = arguments_of(model.factory)
    is_complete = all(name in model.args for name, x in taken.items() if x.default is x.empty)
    return "torch" in sys.modules and "rngs" not in taken and is_complete


def in_torch_layout(model: Any, job: Job) -> list[str]:
    """The parameters of several axes that belong to no standard layer, so that it is not known what their axes are."""
    params = job.variables.params if is_torch_model(model) else {}
    known = (*TORCH_NAMES, "lora_A", "lora_B")
    return [name for name, x in params.items() if x.ndim > 1 and name.rpartition(".")[2] not in known]


def _is_torch_module(model: Any) -> bool:
    return any(kind.__module__ == "torch.nn.modules.module" for kind in type(model).__mro__)
