"""A PyTorch module's weights as Flax variables, and its graph as their `__call__`."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from jcomposer.core.model.layout import Sharded
from jcomposer.core.model.variables import Frozen

from . import layers
from .comparison import compare
from .exporting import Exporter, is_array, refusal, stored_tensors
from .nodes import compute, follows_autocast, in_torch_order, is_skipped, padding_of, refusal_at
from .operators import Call
from .tasks import adapted, head_layers, task_of_head

__all__ = ["Outputs", "TorchLayer", "TorchModel"]

Values = dict[str, Any]  # by the name of their node


@jax.tree_util.register_pytree_node_class
class Outputs(dict[str, Any]):
    """Named outputs, such as transformers' models give. Each is also an attribute."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def tree_flatten(self) -> tuple[list[Any], tuple[str, ...]]:
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Any) -> "Outputs":
        return cls(zip(names, values, strict=True))


class TorchLayer(nnx.Module):
    """A submodule that is no standard layer. Its own weights keep PyTorch's names and layouts."""

    def __call__(self, run: Callable[..., Values], values: Values) -> Values:
        """Runs its nodes of the graph. A step wraps this call, to recompute the layer or to gather its weights."""
        return run(self, values)


class TorchModel(Sharded):
    """Called as the module is, with arrays in place of tensors.

    Args:
        copy: Whether to copy the weights. Otherwise its variables are views of the module's tensors.
    """

    def __init__(self, module: torch.nn.Module | Exporter, *, copy: bool = True) -> None:
        self.torch_exporter, self.torch_rngs = module if isinstance(module, Exporter) else Exporter(module), nnx.Rngs(0)
        self.deterministic, self.dtype = False, None  # `eval` and the step set these
        self.lora_trained = head_layers(self.torch_exporter.module)
        self.torch_exporter.standard_layers = _mirror(self.torch_exporter, self, jnp.array if copy else lambda x: x)

    @property
    def argument_names(self) -> list[str]:
        taken = inspect.signature(self.torch_exporter.inner.forward).parameters.values()
        return [each.name for each in taken if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]

    @property
    def tied_weights(self) -> dict[str, str]:
        return self.torch_exporter.tied_weights

    @property
    def default_task(self) -> Any:
        return task_of_head(self.torch_exporter.inner)

    @property
    def settings(self) -> dict[str, Any]:
        """The sizes of a transformers language model, against which a run checks its text."""
        config = getattr(self.torch_exporter.inner, "config", None)
        sizes = {name: getattr(config, name, None) for name in ("vocab_size", "max_position_embeddings")}
        return {name: size for name, size in sizes.items() if isinstance(size, int) and size > 0}

    @property
    def can_continue_text(self) -> bool:
        module = self.torch_exporter.inner
        return not hasattr(module, "can_generate") or (module.can_generate() and not module.config.is_encoder_decoder)

    def adapted_task(self, task: Any, sample: Any) -> Any:
        forward = self.torch_exporter.inner.forward
        is_open = any(each.kind == each.VAR_KEYWORD for each in inspect.signature(forward).parameters.values())
        takes_others = is_open and not forward.__module__.startswith("transformers.")  # whose **kwargs are options
        return adapted(task, sample, self.argument_names, takes_others=takes_others)

    def verify(self, *args: Any, **kwargs: Any) -> None:
        """Refuses a module whose outputs, gradients or buffers on these inputs differ from PyTorch's."""
        compare(TorchModel(self.torch_exporter, copy=False), args, kwargs)  # this one may have trained since

    def tensor(self, name: str) -> jax.Array:
        """The weight or buffer that PyTorch calls so, in PyTorch's layout."""
        return _read(self, self.tied_weights.get(name, name))

    def set_tensor(self, name: str, value: Any) -> None:
        held, order = _variable(self, self.tied_weights.get(name, name))
        held.set_value(_in_flax_order(value, order).astype(jax.typeof(held.get_value()).dtype))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for name in kwargs.keys() & {"segment_ids"} - {*self.argument_names}:  # its **kwargs would drop it
            raise refusal(f"takes no {name}, so packed documents would attend to each other. Turn packing off.")
        recipe, mask = self.torch_exporter.recipe, kwargs.get("attention_mask")
        if recipe and recipe.args.get("head", "").endswith("SequenceClassification") and args and mask is not None:
            # A decoder looks for its last token by this id, and rows are padded with 0 if the tokenizer has none.
            args = (
                jnp.where((mask != 0) | (args[0] != 0), args[0], self.torch_exporter.module.config.pad_token_id or 0),
                *args[1:],
            )
        return self.run_graph(self.torch_rngs(), args, kwargs)

    def run_graph(self, key: jax.Array | None, args: Any, kwargs: Any) -> Any:
        program = self.torch_exporter.program(not self.deterministic, args, kwargs)
        signature, given = program.graph_signature, iter(pytree.tree_leaves((args, kwargs)))
        values, stored = Values(), dict[str, str]()
        for spec in signature.input_specs:
            if spec.kind == InputKind.USER_INPUT:
                values[spec.arg.name] = jnp.asarray(x) if is_array(x := next(given)) else x
            elif spec.kind == InputKind.PARAMETER or spec.persistent:
                stored[spec.arg.name] = self.tied_weights.get(spec.target, spec.target)
            else:
                values[spec.arg.name] = jnp.asarray(program.constants[spec.target].detach().numpy())

        nodes = [node for node in program.graph.nodes if not is_skipped(node)]
        padding = {each.name for node in nodes for each in padding_of(node)}
        for path, group in itertools.groupby(enumerate(nodes), lambda pair: self._block_of(pair[1])):
            run = _Run(self, path, list(group), stored, padding, key)
            values |= _at(self, path)(run, run.inputs(values)) if path else run(self, values)

        outputs = []
        for spec, node in zip(signature.output_specs, program.graph.output_node().args[0], strict=True):
            name = getattr(node, "name", None)
            value = self.tensor(stored[name]) if name in stored else in_torch_order(values[name]) if name else node
            if spec.kind == OutputKind.USER_OUTPUT:
                outputs.append(value)
            elif (
                spec.kind == OutputKind.BUFFER_MUTATION
                and self.tied_weights.get(spec.target, spec.target) in stored.values()
            ):
                self.set_tensor(spec.target, jax.lax.stop_gradient(value))
            elif spec.kind != OutputKind.USER_INPUT_MUTATION:
                raise refusal(
                    f"changes {spec.target} as it runs. Make that a persistent buffer, or leave it unchanged."
                )
        return _as_jax_tree(pytree.tree_unflatten(outputs, program.call_spec.out_spec))

    def _block_of(self, node: Any) -> str:
        """The path of the layer around it that the step wraps, if there is one."""
        paths = (path for path, _ in _modules_around(node) if path and path not in self.torch_exporter.standard_layers)
        return next((path for path in paths if hasattr(_at(self, path, None), "handling")), "")


class _Run:
    """Consecutive nodes of one layer. It reads that layer's weights from the layer that it is called with.

    Args:
        kept: The names of nodes whose values later runs need, though the graph does not show that.
    """

    def __init__(
        self,
        model: TorchModel,
        path: str,
        nodes: Sequence[tuple[int, Any]],
        stored: dict[str, str],
        kept: set[str],
        key: Any,
    ) -> None:
        self.model, self.prefix, self.nodes, self.stored, self.key = model, path and f"{path}.", nodes, stored, key
        self.kept = kept
        self.standard = model.torch_exporter.standard_layers

    def inputs(self, values: Values) -> Values:
        read = (each.name for _, node in self.nodes for each in (*node.all_input_nodes, *padding_of(node)))
        return {name: values[name] for name in read if name in values}

    def __call__(self, block: nnx.Module, values: Values) -> Values:
        def place(name: str) -> tuple[nnx.Module, str]:
            return (block, name.removeprefix(self.prefix)) if name.startswith(self.prefix) else (self.model, name)

        def read(node: Any, user: Any, called: str | None) -> Any:
            if (name := self.stored.get(node.name)) is None:
                return values[node.name]
            if called:  # the layer reads its own weights
                return None
            path = name.rpartition(".")[0]
            if path in self.standard and layers.is_rewritten(_at(*place(path))) and name.endswith("weight"):
                raise refusal_at(user, f"reads {name} itself, past the method that changed it", "Leave that layer out.")
            return _read(*place(name))

        values, own = dict(values), {node for _, node in self.nodes}
        for index, node in self.nodes:
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            key = jax.random.fold_in(self.key, index) if is_random and self.key is not None else None
            called = None if is_random and key is None else self._called_layer(node)
            args, kwargs = _with_values((node.args, node.kwargs), functools.partial(read, user=node, called=called))
            call = Call(node, key, self.model, tuple(in_torch_order(read(x, node, None)) for x in padding_of(node)))
            values[node.name] = compute(call, args, kwargs, called and _at(*place(called)))
        return {
            node.name: values[node.name] for node in own if node.name in self.kept or not own.issuperset(node.users)
        }

    def _called_layer(self, node: Any) -> str | None:
        """The path of the standard layer that does its work in this node."""
        if getattr(node.target, "_opname", None) not in layers.RULES or not follows_autocast(node):
            return None
        path, kind = _modules_around(node)[-1]
        weights = [self.stored[each.name] for each in node.all_input_nodes if each.name in self.stored]
        owners = [name.removesuffix(".weight") for name in weights if name.endswith(".weight")]
        path = owners[0] if owners else path if node.target._opname in layers.WITHOUT_WEIGHTS else ""
        takes_a_weight = any(x.name in self.stored for x in node.args[node.target._opname == "addmm" :][:1])
        return path if self.standard.get(path) == kind and not takes_a_weight else None


def _modules_around(node: Any) -> list[tuple[str, str]]:
    """The path and the class of each, from the outermost."""
    return list(node.meta.get("nn_module_stack", {}).values()) or [("", "")]


def _with_values(x: Any, read: Callable[[Any], Any]) -> Any:
    if isinstance(x, dict):
        return {name: _with_values(each, read) for name, each in x.items()}
    if isinstance(x, list | tuple):
        return (tuple if isinstance(x, tuple) else list)(_with_values(each, read) for each in x)
    return read(x) if isinstance(x, torch.fx.Node) else x


def _at(layer: Any, path: str, *default: Any) -> Any:
    for name in path.split("."):
        layer = getattr(layer, name, *default)
    return layer


def _variable(root: nnx.Module, name: str) -> tuple[Any, tuple[int, ...]]:
    path, _, name = name.rpartition(".")
    layer = _at(root, path) if path else root
    own, order = layers.variable_of(layer, name)
    return getattr(layer, own), order


def _read(root: nnx.Module, name: str) -> jax.Array:
    held, order = _variable(root, name)
    x = jnp.asarray(held.get_value())
    return x.transpose(order) if order else x


def _in_flax_order(x: Any, order: tuple[int, ...]) -> Any:
    return x.transpose(np.argsort(order).tolist()) if order else x


def _mirror(exporter: Exporter, model: nnx.Module, convert: Callable[[Any], Any]) -> dict[str, str]:
    """Gives `model` the module's tree, with its shared submodules. Returns the standard layers' PyTorch classes."""
    made, rngs, tied = dict[int, Any](), nnx.Rngs(0), exporter.tied_weights

    def fill(layer: nnx.Module, part: Any, prefix: str) -> None:
        for name, x in (stored_tensors(part) | part._modules).items():
            if x is None or prefix + name in tied:
                continue
            own, order = layers.variable_of(layer, name)
            if isinstance(layer, TorchLayer | TorchModel) and (hasattr(type(layer), name) or name in vars(layer)):
                raise refusal(f"has a member called {name!r}, which a Flax module needs. Rename it.")
            if isinstance(x, torch.Tensor):
                made[id(x)] = _kind_of(name, x)(convert(_in_flax_order(x.detach().numpy(), order)))
            elif id(x) not in made:
                names = {f"{prefix}{name}.{each}" for each in stored_tensors(x)}
                is_tied, is_alias = not names.isdisjoint(tied.values()), not names.isdisjoint(tied)
                made[id(x)] = layers.flax_layer(x, rngs, is_tied=is_tied, is_alias=is_alias) or TorchLayer()
                fill(made[id(x)], x, f"{prefix}{name}.")
            setattr(layer, own, made[id(x)])

    fill(model, exporter.module, "")
    parts = {path: part for path, part in exporter.module.named_modules(remove_duplicate=False) if path}
    kinds = {path: type(part) for path, part in parts.items() if not isinstance(made[id(part)], TorchLayer)}
    return {path: f"{kind.__module__}.{kind.__qualname__}" for path, kind in kinds.items()}


def _kind_of(name: str, tensor: Any) -> Any:
    if isinstance(tensor, torch.nn.Parameter):
        return nnx.Param if tensor.requires_grad else Frozen
    return nnx.BatchStat if name in ("running_mean", "running_var") else nnx.Variable


def _as_jax_tree(x: Any) -> Any:
    if isinstance(x, dict):
        return Outputs({name: _as_jax_tree(each) for name, each in x.items()})
    if isinstance(x, tuple) and hasattr(x, "_fields"):
        return type(x)(*map(_as_jax_tree, x))
    return (list if isinstance(x, list) else tuple)(map(_as_jax_tree, x)) if isinstance(x, list | tuple) else x
