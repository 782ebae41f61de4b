"""Working PyTorch modules, held against the Flax model."""

import copy
from typing import Any

import jax

from jcomposer.checkpoint.selection import Selection
from jcomposer.utils.errors import JComposerError, warn

from .export_source import ExportSource, export_source_of
from .mapping import Rules, torch_path
from .module_exports import check_rewrites, own_module
from .state_dict import StateDict, as_tensor, import_torch
from .verification import Trial, made_up_inputs

__all__ = ["apply_rewrites", "loaded_module", "streaming_twin", "to_torch_module"]


def to_torch_module(
    source: Any,
    into: Any = None,
    model: Any = None,
    sample: Any = None,
    *,
    raw: bool = False,
    allow_imports: bool = False,
    **rules: Any,
) -> Any:
    """A `torch.nn.Module` in eval mode with the source's weights and rewrites, whose outputs match the Flax model's.

    Args:
        source: As for `to_torch`.
        into: Your own module, which is rewritten and loaded in place. Built-in models need none.
        model: Your own Flax model, as for `load_model`; or the module of Linen's variables.
        sample: An input to compare on, in Flax's layout, or a tuple of them. By default, noise shaped like the data.
        **rules: The fields of `Rules`.

    Raises:
        MismatchError: With the first layer that diverges.
    """
    import_torch()
    exported = export_source_of(source, model, sample, into=into, raw=raw, allow_imports=allow_imports)
    state = StateDict(exported, Rules(**rules), "float32")
    module = loaded_module(state, into)
    if exported.is_torch_model:
        check_rewrites(module, exported, sample)
        return module
    if (inputs := made_up_inputs(exported) if sample is None else sample) is None:
        exported.check_hazards(state.rules)
        warn("Not verified: the model's input is not known. Pass one as sample=.")
    else:
        like = next(module.parameters())
        is_plain = like.device.type == "cpu" and like.dtype == import_torch().float32
        Trial(state, inputs).check(module if is_plain else _widened(module, state))
    return module


def apply_rewrites(module: Any, source: Any, model: Any = None, *, allow_imports: bool = False, **rules: Any) -> Any:
    """Makes in a stock PyTorch module the changes that methods made in the source's model, so that its export loads."""
    import_torch()
    _rewrite(module, export_source_of(source, model, into=module, allow_imports=allow_imports), Rules(**rules))
    return module


def loaded_module(state: StateDict, into: Any = None) -> Any:
    """`into`, or else the built-in counterpart, rewritten, strictly loaded and in eval mode."""
    torch = import_torch()
    if into is not None and not isinstance(into, torch.nn.Module):
        raise JComposerError(f"into: expected a torch.nn.Module, not a {type(into).__name__}.")
    if into is None and state.exported.is_torch_model:
        into = own_module(state.exported)
    if into is None:
        module = _twin(state)
    else:
        fits = state.exported.is_torch_model and (not state.exported.new_layers or into.state_dict().keys() == {*state})
        module = into if fits else _rewrite(into, state.exported, state.rules)
    _check_names(module, state)
    tensors = state.tensors()
    if into is None:  # it has no memory of its own, and tied weights must be one parameter
        trained = {id(tensors[name]) for name, _ in module.named_parameters()}
        held = {id(x): torch.nn.Parameter(x) if id(x) in trained else x for x in tensors.values()}
        tensors = {name: held[id(x)] for name, x in tensors.items()}
    module.load_state_dict(tensors, assign=into is None)
    return module.eval()


def streaming_twin(state: StateDict) -> Any:
    """The built-in counterpart, in which a layer holds its weights only while it runs."""
    module = _twin(state).eval().requires_grad_(False)
    _check_names(module, state)
    for path, layer in module.named_modules():
        empty = {name: x for name, x in layer.state_dict().items() if "." not in name}

        def load(layer: Any, *_: Any, path: str = path, empty: Any = empty) -> None:
            own = {name: as_tensor(state[f"{path}.{name}".lstrip(".")]) for name in empty}
            layer.load_state_dict(own, strict=False, assign=True)

        def drop(layer: Any, *_: Any, empty: Any = empty) -> None:
            layer.load_state_dict(empty, strict=False, assign=True)

        if empty:
            layer.register_forward_pre_hook(load)
            layer.register_forward_hook(drop)
    return module


def _twin(state: StateDict) -> Any:
    from .twins import NoCounterpart, build_twin

    if state.rules.rename:
        raise NoCounterpart("renamed weights have no built-in PyTorch counterpart. Pass your module as into=.")
    try:
        return build_twin(state.exported.outline_model())
    except NoCounterpart as error:
        raise NoCounterpart(f"{error}. Pass your module as into= (--into).") from None


def _rewrite(module: Any, exported: ExportSource, rules: Rules) -> Any:
    from .twins import rewrite_in_place

    def name_of(path: str) -> str:
        return rules.renamed(f"{torch_path(path, exported.layers)}.weight".lstrip(".")).rpartition(".")[0]

    rewrite_in_place(module, exported.outline_model(), name_of)
    return module


def _check_names(module: Any, state: StateDict) -> None:
    """PyTorch's own check would come after it had loaded a part."""
    ours = {name: f"float32[{','.join(map(str, link.shape))}]" for name, link in state.links.items()}
    theirs = {name: jax.ShapeDtypeStruct(tuple(x.shape), "float32") for name, x in module.state_dict().items()}
    advice = "Use rename= where only the names differ."
    Selection(advice=advice, target="the PyTorch module").choose(ours, theirs, "The Flax model")


def _widened(module: Any, state: StateDict) -> Any:
    """A copy to compare with, which has lost nothing to 16 bits or to a GPU's faster products."""
    module = copy.deepcopy(module).to("cpu", import_torch().float32)
    module.load_state_dict(state.tensors())
    return module
