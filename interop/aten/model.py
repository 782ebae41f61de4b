"""A PyTorch module's weights as Flax variables, and its graph as their `__call__`."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from flax import nnx
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from jcomposer.core.model.layout import Sharded
from jcomposer.core.model.variables import Frozen

from .comparison import compare
from .exporting import Exporter, is_array, refusal
from .nodes import compute, in_torch_order, is_skipped
from .tasks import adapted, task_of_head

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
    """One submodule's weights, under PyTorch's names and in its layouts."""

    def __call__(self, run: Callable[..., Values], values: Values) -> Values:
        """Runs its nodes of the graph. A step wraps this call, to recompute the layer or to gather its weights."""
        return run(self, values)


class TorchModel(Sharded):
    """Called as the module is, with arrays in place of tensors.

    Args:
        copy: Whether to copy the weights. Otherwise its variables are views of the module's tensors.
    """

    def __init__(self, module: torch.nn.Module, *, copy: bool = True, seed: int = 0) -> None:
        self.torch_exporter, self.torch_rngs = Exporter(module), nnx.Rngs(seed)
        self.deterministic, self.dtype = False, None  # `eval` and the step set these
        _mirror(self.torch_exporter.module, self, jnp.array if copy else lambda x: x, {})

    @property
    def argument_names(self) -> list[str]:
        taken = inspect.signature(self.torch_exporter.inner.forward).parameters.values()
        return [each.name for each in taken if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]

    @property
    def default_task(self) -> Any:
        return task_of_head(self.torch_exporter.inner)

    def adapted_task(self, task: Any, sample: Any) -> Any:
        forward = self.torch_exporter.inner.forward
        is_open = any(each.kind == each.VAR_KEYWORD for each in inspect.signature(forward).parameters.values())
        takes_others = is_open and not forward.__module__.startswith("transformers.")  # whose **kwargs are options
        return adapted(task, sample, self.argument_names, takes_others=takes_others)

    def verify(self, *args: Any, **kwargs: Any) -> None:
        """Refuses a module whose outputs, gradients or buffers on these inputs differ from PyTorch's."""
        compare(self, args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for name in kwargs.keys() & {"segment_ids"} - {*self.argument_names}:  # its **kwargs would drop it
            raise refusal(f"takes no {name}, so packed documents would attend to each other. Turn packing off.")
        return self.run_graph(self.torch_rngs(), args, kwargs)

    def run_graph(self, key: jax.Array | None, args: Any, kwargs: Any) -> Any:
        program = self.torch_exporter.program(not self.deterministic, args, kwargs)
        signature, given = program.graph_signature, iter(pytree.tree_leaves((args, kwargs)))
        values, stored = Values(), dict[str, str]()
        for spec in signature.input_specs:
            if spec.kind == InputKind.USER_INPUT:
                values[spec.arg.name] = jnp.asarray(x) if is_array(x := next(given)) else x
            elif spec.kind == InputKind.PARAMETER or spec.persistent:
                stored[spec.arg.name] = spec.target
            else:
                values[spec.arg.name] = jnp.asarray(program.constants[spec.target].detach().numpy())

        nodes = [node for node in program.graph.nodes if not is_skipped(node)]
        for path, group in itertools.groupby(enumerate(nodes), lambda pair: self._block_of(pair[1])):
            run = _Run(self, path, list(group), stored, key)
            values |= _at(self, path)(run, run.inputs(values)) if path else run(self, values)

        outputs = []
        for spec, node in zip(signature.output_specs, program.graph.output_node().args[0], strict=True):
            name = getattr(node, "name", None)
            value = _at(self, stored[name])[...] if name in stored else in_torch_order(values[name]) if name else node
            if spec.kind == OutputKind.USER_OUTPUT:
                outputs.append(value)
            elif spec.kind == OutputKind.BUFFER_MUTATION and spec.target in stored.values():
                held = _at(self, spec.target)
                held.set_value(jax.lax.stop_gradient(value).astype(jax.typeof(held.get_value()).dtype))
            elif spec.kind != OutputKind.USER_INPUT_MUTATION:
                raise refusal(
                    f"changes {spec.target} as it runs. Make that a persistent buffer, or leave it unchanged."
                )
        return _as_jax_tree(pytree.tree_unflatten(outputs, program.call_spec.out_spec))

    def _block_of(self, node: Any) -> str:
        """The path of the layer around it that the step wraps, if there is one."""
        paths = (path for path, _ in node.meta.get("nn_module_stack", {}).values())
        return next((path for path in paths if path and hasattr(_at(self, path, None), "handling")), "")


class _Run:
    """Consecutive nodes of one layer. It reads that layer's weights from the layer that it is called with."""

    def __init__(
        self, model: TorchModel, path: str, nodes: Sequence[tuple[int, Any]], stored: dict[str, str], key: Any
    ) -> None:
        self.model, self.prefix, self.nodes, self.stored, self.key = model, path and f"{path}.", nodes, stored, key

    def inputs(self, values: Values) -> Values:
        read = (each.name for _, node in self.nodes for each in node.all_input_nodes)
        return {name: values[name] for name in read if name in values}

    def __call__(self, layer: nnx.Module, values: Values) -> Values:
        def read(node: Any) -> Any:
            if (name := self.stored.get(node.name)) is None:
                return values[node.name]
            held = _at(layer, name.removeprefix(self.prefix)) if name.startswith(self.prefix) else _at(self.model, name)
            return jnp.asarray(held.get_value())

        values, own = dict(values), {node for _, node in self.nodes}
        for index, node in self.nodes:
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            key = jax.random.fold_in(self.key, index) if is_random and self.key is not None else None
            args, kwargs = _with_values((node.args, node.kwargs), read)
            values[node.name] = compute(node, args, kwargs, key, self.model)
        return {node.name: values[node.name] for node in own if not own.issuperset(node.users)}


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


def _mirror(module: torch.nn.Module, layer: nnx.Module, convert: Callable[[Any], Any], made: dict[int, Any]) -> None:
    """Gives `layer` the module's tree. What the module shares is shared here too."""
    persistent = {name: x for name, x in module._buffers.items() if name not in module._non_persistent_buffers_set}
    for name, part in {**module._parameters, **persistent, **module._modules}.items():
        if part is None:
            continue
        if hasattr(type(layer), name) or name in vars(layer):
            raise refusal(f"has a member called {name!r}, which a Flax module needs. Rename it.")
        if id(part) not in made and isinstance(part, torch.nn.Module):
            _mirror(part, made.setdefault(id(part), TorchLayer()), convert, made)
        elif id(part) not in made:
            made[id(part)] = _kind_of(name, part)(convert(part.detach().numpy()))
        setattr(layer, name, made[id(part)])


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
