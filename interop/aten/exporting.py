"""A module's functional graph, for each mode and each set of input shapes."""

import contextlib
import copy
import os
import re
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import torch
from torch._decomp import get_decompositions
from torch.utils import _pytree as pytree

from jcomposer.utils.errors import JComposerError, first_line

from .pruning import mark_read_tokens, prune_tokens

__all__ = ["NO_AUTOCAST", "Exporter", "copy_of", "is_array", "refusal", "stored_tensors", "torch_dtype", "user_line"]

aten = torch.ops.aten
_stop = torch.library.custom_op("jcomposer::stop_gradient", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor")
_stop.register_fake(torch.empty_like)

# These have rules of their own. PyTorch would unroll the recurrent layers, and lose the dropout between them.
_WHOLE = (
    *(aten.linear.default, aten.addmm.default, aten.scaled_dot_product_attention.default, aten.silu.default),
    *(aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input),
    aten.bernoulli.default,
)
_DECOMPOSED = (
    *(aten.grid_sampler_2d, aten.col2im, aten.roll, aten.diagonal),
    *(aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d, aten.upsample_bicubic2d),
    *(aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d, aten.select_scatter),
    *(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d),
    *(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d),
)
_NOT_THE_MODEL = ("<", contextlib.__file__, *(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__)))
_DEPENDS_ON_DATA = re.compile("data-dependent|unbacked|\\.item\\(\\)|\\.numpy\\(\\)|specializ", re.IGNORECASE)
NO_AUTOCAST = "\n(autocast is off)"  # in a node's stack trace, which alone survives the decompositions
_STATIC = "Use torch.where or a mask in place of a branch or a shape that depends on a tensor's values."
_CURES = {
    "layerdrop": "Set layerdrop=0 in the model's config.",
    "skip_the_layer": "Set layerdrop=0 in the model's config.",
    "num_batches_tracked": "Give the batch norm a momentum.",
    "pack_": "Pass padded sequences, and mask the outputs.",
    "_mask_indices": "Set apply_spec_augment=False in the model's config.",
}


class Exporter:
    """Holds a copy of the module that shares its tensors, so that the user's own is never changed.

    Attributes:
        standard_layers: By path, the class of each submodule that has a counterpart in Flax.
        tied_weights: For each further name of a tensor that several layers hold, its first.
        recipe: The `Component` that the module can be built from again, if there is one.
    """

    standard_layers: dict[str, str]
    recipe: Any = None

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = copy_of(module, {id(x): _on_the_cpu(x) for x in (*module.parameters(), *module.buffers())})
        self.tied_weights = _tied(self.module)
        self._programs: dict[Any, Any] = {}
        self._in_eval = _kept_in_eval(self.module)
        for config in (part.config for part in self.module.modules() if hasattr(part, "config_class")):
            config.use_cache = False
            if getattr(config, "_experts_implementation", None) in ("auto", "grouped_mm"):
                config._experts_implementation = "batched_mm"

    @property
    def inner(self) -> torch.nn.Module:
        """The module inside PEFT's or `torch.compile`'s wrapper, whose `forward` passes all its arguments on."""
        module: Any = getattr(self.module, "_orig_mod", self.module)
        return (
            module.get_base_model() if hasattr(module, "peft_config") and hasattr(module, "get_base_model") else module
        )

    def in_mode(self, training: bool) -> torch.nn.Module:
        self.module.train(training)
        for part in self._in_eval:
            part.training = False
        return self.module

    def program(self, training: bool, args: Any, kwargs: Any) -> Any:
        """It reads only the shapes and types of the arrays, so it can run while JAX traces."""
        leaves, tree = pytree.tree_flatten((args, kwargs))
        key = training, str(tree), *((x.shape, torch_dtype(x)) if is_array(x) else x for x in leaves)
        if key not in self._programs:
            empty = [torch.empty(x.shape, dtype=torch_dtype(x)) if is_array(x) else x for x in leaves]
            # A copy, since tracing leaves fake tensors in the attributes that the module sets.
            module = copy_of(self.in_mode(training), {id(x): x for x in self.module.parameters()})
            with _refusing(), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
                program = torch.export.export(module, *pytree.tree_unflatten(empty, tree), strict=False)
                self._programs[key] = program = _decomposed(_with_stops(program))
                prune_tokens(program.graph)
                mark_read_tokens(program.graph)
        return self._programs[key]


def copy_of(module: torch.nn.Module, replaced: dict[int, Any]) -> Any:
    """With these tensors, by the ids of those that they replace. PyTorch would not copy a computed weight."""
    attributes = (x for part in module.modules() for x in pytree.tree_leaves(list(vars(part).values())))
    computed = {id(x): x.detach() for x in attributes if isinstance(x, torch.Tensor) and not x.is_leaf}
    return copy.deepcopy(module, computed | replaced)


def stored_tensors(part: torch.nn.Module) -> dict[str, Any]:
    """Its own entries of a state dict."""
    held = part._parameters | part._buffers
    return {name: x for name, x in held.items() if x is not None and name not in part._non_persistent_buffers_set}


def _tied(module: torch.nn.Module) -> dict[str, str]:
    first, tied = dict[int, tuple[Any, str, str]](), {}
    for path, part in module.named_modules(remove_duplicate=False):
        for name, x in stored_tensors(part).items():
            *holder, stored = first.setdefault(id(x), (part, name, whole := f"{path}.{name}".lstrip(".")))
            if holder != [part, name]:
                tied[whole] = stored
    return tied


def _kept_in_eval(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The parts that came in eval mode, except where that says nothing: a loaded model always does."""
    if not any(part.training for part in module.modules()):
        return []
    loaded = (part for part in module.modules() if hasattr(part, "config_class") and not part.training)
    learning = {id(x) for part in loaded if any(w.requires_grad for w in part.parameters()) for x in part.modules()}
    return [
        part for part in module.modules() if id(part) not in learning and not any(x.training for x in part.modules())
    ]


def is_array(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype")


def torch_dtype(x: Any) -> Any:
    """JAX has 32 bits where PyTorch code expects 64-bit integers."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        return torch.float32
    return torch.int64 if jnp.issubdtype(x.dtype, jnp.signedinteger) else getattr(torch, jnp.dtype(x.dtype).name)


def user_line(frames: list[tuple[str, int, str]]) -> str:
    """Of these files, line numbers and sources, the innermost outside PyTorch itself."""
    own = [frame for frame in frames if not frame[0].startswith(_NOT_THE_MODEL)]
    return "at {}:{} (`{}`)".format(*(own or frames)[-1]) if frames else "in its forward"


def refusal(problem: str) -> JComposerError:
    return JComposerError(f"This PyTorch module {problem}")


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frames = [(x.filename, x.lineno or 0, x.line or "") for x in traceback.extract_tb(error.__traceback__)]
        if not _DEPENDS_ON_DATA.search(f"{type(error).__name__} {error}"):
            raise refusal(f"fails {user_line(frames)}: {first_line(error)}.") from error
        cure = next((cure for word, cure in _CURES.items() if any(word in line for *_, line in frames)), _STATIC)
        raise refusal(f"cannot be compiled, since it reads a tensor's values {user_line(frames)}. {cure}") from None


def _on_the_cpu(x: Any) -> Any:
    if torch.nn.parameter.is_lazy(x) or x.is_meta:
        raise refusal("has weights with no values yet. Call it once, or load its weights, before you hand it over.")
    if x._backward_hooks or x._post_accumulate_grad_hooks:
        raise refusal("has a hook on a weight's gradient, which would not run. Remove it.")
    own = x.detach().to("cpu", torch.float32 if x.is_floating_point() else x.dtype)
    return torch.nn.Parameter(own, x.requires_grad) if isinstance(x, torch.nn.Parameter) else own.clone()


def _with_stops(program: Any) -> Any:
    """PyTorch's decompositions drop `detach` and `no_grad`, and gradients would then flow through both.

    They also drop `autocast(enabled=False)`, so its nodes are marked.
    """
    stop = torch.ops.jcomposer.stop_gradient.default
    for part in program.graph_module.modules():
        for node in list(part.graph.nodes):
            if node.target in (aten.detach.default, aten.detach_.default):
                node.target = stop
            elif node.target is torch.ops.higher_order.wrap_with_autocast and not node.args[2]:
                node.meta["stack_trace"] = f"{node.meta.get('stack_trace', '')}{NO_AUTOCAST}"
            elif node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]:
                graph = getattr(part, node.args[1].target).graph
                with graph.inserting_before(end := graph.output_node()):
                    end.args = torch.fx.map_arg(end.args, lambda x, graph=graph: graph.call_function(stop, (x,)))
    for part in program.graph_module.modules():
        part.recompile()
    return program


def _decomposed(program: Any) -> Any:
    table = torch.export.default_decompositions()
    table.update(get_decompositions(_DECOMPOSED))
    for operator in _WHOLE:
        table.pop(operator, None)
    return program.run_decompositions(table)
