"""A converted model against the module itself, in outputs, gradients and buffers. Both have random draws fixed."""

import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from jcomposer.core.model.variables import Variables, split
from jcomposer.utils.errors import first_line

from .exporting import copy_of, is_array, refusal, torch_dtype

__all__ = ["compare"]

Results = dict[str, np.ndarray]  # by what each is, in words

_TOLERANCE = 1e-3  # of each array's norm
_OVER_ROUNDING = 30  # where 32 bits are not enough for that: how many times PyTorch's own error to accept
_UNSEEN = "Its graph leaves out backward hooks and a custom backward; write those with detach. Integers have 32 bits."


def compare(model: Any, args: Any, kwargs: Any) -> None:
    inputs, exporter = (
        pytree.tree_map(lambda x: np.asarray(x) if is_array(x) else x, (args, kwargs)),
        model.torch_exporter,
    )
    with ThreadPoolExecutor(1) as compiler:  # works while this thread exports, and runs PyTorch
        # First, since an export's refusals say more than PyTorch's errors would.
        modes = {training: compiler.submit(_in_jax(model, inputs, training)) for training in (True, False)}
        weights = _copied_weights(exporter.module, torch.float32)
        try:
            results = {training: _in_torch(exporter.in_mode(training), weights, inputs, training) for training in modes}
        except IndexError as error:
            raise refusal(f"fails on its inputs: {first_line(error)}. Check the range of their ids.") from error
    for training, expected in results.items():
        if not (
            gaps := {name: x for name, x in _gaps(modes[training].result(), expected).items() if not x <= _TOLERANCE}
        ):
            continue
        try:
            exact = _in_torch(
                exporter.in_mode(training),
                _copied_weights(exporter.module, torch.float64),
                inputs,
                training,
                torch.float64,
            )
        except RuntimeError:  # the module does not take 64 bits
            exact = expected
        rounding = max(_gaps(expected, exact).values())
        for name, gap in gaps.items():
            if not gap <= min(_OVER_ROUNDING * rounding, 0.1):
                mode = "training" if training else "eval"
                raise refusal(f"would compute something else here: in {mode} mode, {name} is {gap:.1%} off. {_UNSEEN}")


def _gaps(actual: Results, expected: Results) -> dict[str, float]:
    """A gradient or a running mean may be zero but for rounding, so each has a least norm."""
    norms = {name: _norm(x) for name, x in expected.items()}
    norms |= {name: _norm(x[np.isfinite(x)]) for name, x in expected.items() if not np.isfinite(norms[name])}
    floor = 1e-3 * max((norm for name, norm in norms.items() if "gradient" in name), default=0)

    def gap(name: str) -> float:
        got, wanted = np.asarray(actual[name], np.float32), expected[name]
        with np.errstate(invalid="ignore"):
            if not np.isfinite(error := _norm(got - wanted)):
                error = _norm(np.where((got == wanted) | (np.isnan(got) & np.isnan(wanted)), 0, got - wanted))
        least = floor if "gradient" in name else 1e-2 * wanted.size**0.5 if "buffer" in name else 0
        return error / max(norms[name], least, 1e-6)

    return {name: gap(name) for name in expected}


def _norm(x: np.ndarray) -> float:
    return float(np.linalg.norm(np.ravel(x)))


def _direction(shape: tuple[int, ...]) -> np.ndarray:
    """In which the outputs' gradient is taken."""
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _nonzero(weight: Any) -> Any:
    """A layer that starts at zero would hide the gradients of all those before it."""
    return weight if np.any(weight) else np.asarray(0.02 * _direction(weight.shape))


def _in_jax(model: Any, inputs: Any, training: bool) -> Callable[[], Results]:
    """Traces the model now. The result compiles and runs it."""
    module, model = model.torch_exporter.module, nnx.clone(model)
    trained = {name: x.detach().numpy() for name, x in module.named_parameters() if x.requires_grad}
    for name, weight in trained.items():
        if not weight.any():
            model.set_tensor(name, _nonzero(weight))
    skeleton, variables = split(model)
    leaves, tree = pytree.tree_flatten(inputs)

    def outputs(params: Any, buffers: Any, arrays: Any) -> tuple[Any, Any]:
        own: Any = skeleton.merge(Variables(params, buffers), jax.random.key(0))
        own.deterministic = not training
        given = pytree.tree_unflatten([arrays.get(index, x) for index, x in enumerate(leaves)], tree)
        outputs = [x for x in pytree.tree_leaves(_as_dicts(own.run_graph(None, *given))) if is_array(x)]
        total = sum(jnp.vdot(x, _direction(x.shape)) for x in outputs if jnp.issubdtype(x.dtype, jnp.floating))
        return total * 1.0, (outputs, {name: own.tensor(name) for name in _stored_buffers(module)})

    def run(params: Any, buffers: Any, arrays: Any) -> Any:
        if not training:
            return {}, outputs(params, buffers, arrays)[1]
        grads, found = jax.grad(outputs, has_aux=True)(params, buffers, arrays)
        as_model: Any = skeleton.merge(Variables(grads, buffers), jax.random.key(0))
        return {name: as_model.tensor(name) for name in trained}, found

    def compile_and_run() -> Results:
        options: Any = {"xla_backend_optimization_level": 1, "xla_gpu_shard_autotuning": False}
        with jax.transfer_guard("allow"):
            grads, (found, buffers) = jax.device_get(lowered.compile(options)(*operands))
        return _named(found, grads, buffers)

    operands = *variables, {index: x for index, x in enumerate(leaves) if is_array(x)}
    with jax.default_matmul_precision("highest"), jax.transfer_guard("allow"):
        operands = jax.device_put(operands, jax.local_devices()[0])
        lowered = jax.jit(run).lower(*operands)
    return compile_and_run


def _stored_buffers(module: Any) -> dict[str, Any]:
    stored = module.state_dict().keys()
    return {name: x for name, x in module.named_buffers() if name in stored}


def _as_dicts(tree: Any) -> Any:
    """PyTorch's trees take a subclass of dict for a leaf."""
    return pytree.tree_map(lambda x: _as_dicts(dict(x)) if isinstance(x, dict) else x, tree)


def _copied_weights(module: Any, dtype: Any) -> dict[int, Any]:
    """By the ids of the originals, which a module that changes its weights must not reach."""
    values = {x: torch.from_numpy(_nonzero(x.detach().numpy())) if x.requires_grad else x for x in module.parameters()}
    return {id(x): torch.nn.Parameter(y.detach().to(dtype, copy=True), x.requires_grad) for x, y in values.items()}


def _in_torch(module: Any, weights: dict[int, Any], inputs: Any, training: bool, dtype: Any = torch.float32) -> Results:
    module = copy_of(module, weights).to(dtype)

    def tensor(x: np.ndarray) -> Any:
        return (
            torch.tensor(x.astype(np.float32), dtype=dtype)
            if torch_dtype(x) == torch.float32
            else torch.tensor(x).to(torch_dtype(x))
        )

    def call() -> list[Any]:
        args, kwargs = pytree.tree_map_only(np.ndarray, tensor, inputs)
        return [x for x in pytree.tree_leaves(module(*args, **kwargs)) if isinstance(x, torch.Tensor)]

    before = _python_state(module), [x._version for x in module.parameters()]
    # With gradients on in both modes, since without them some layers take a path that zeroes padding.
    with _FixedDraws(), torch.enable_grad(), torch.random.fork_rng([]):
        outputs = call()
        totals = [(x * torch.from_numpy(_direction(x.shape))).sum() for x in outputs if x.requires_grad]
        if training and totals:
            sum(totals).backward()  # type: ignore[union-attr]

    trained = {name: x for name, x in module.named_parameters() if x.requires_grad and training}
    grads = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in trained.items()}
    found = outputs, grads, {name: x.clone() for name, x in _stored_buffers(module).items()}
    _refuse_python_state(module, call, *before)
    return _named(*pytree.tree_map(lambda x: x.detach().float().numpy(), found))


def _named(outputs: Any, grads: Any, buffers: Any) -> Results:
    return {
        **{f"output {index}": x for index, x in enumerate(outputs)},
        **{f"the gradient of {name}": x for name, x in grads.items()},
        **{f"the buffer {name}": x for name, x in buffers.items()},
    }


def _refuse_python_state(module: Any, call: Callable[[], Any], first: dict[str, Any], versions: list[int]) -> None:
    """After one call. What only that call sets, such as a size, does no harm."""
    states = [first, _python_state(module)]
    if states[0] != states[1]:
        with torch.no_grad(), torch.random.fork_rng([]):
            call()
        states.append(_python_state(module))
    for (name, x), version in zip(module.named_parameters(), versions, strict=True):
        if x._version != version:
            raise refusal(f"changes the weight {name} as it runs, as max_norm does. Leave it to the optimizer.")
    for name in (name for name, value in states[-1].items() if states[-2].get(name) != value):
        raise refusal(f"changes {name} in each call, which a compiled step would freeze. Use buffers and torch.rand.")


def _python_state(module: Any) -> dict[str, Any]:
    def value(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return x.detach().float().numpy().tobytes()
        return repr(x) if type(x) in (int, float, bool) else None

    plain = {
        f"{path}.{name}".lstrip("."): list(map(value, pytree.tree_leaves(x)))
        for path, part in module.named_modules()
        for name, x in vars(part).items()
        if name not in ("_parameters", "_buffers", "_modules")
    }
    numpy: Any = np.random.get_state()
    return plain | {"Python's random state": random.getstate(), "NumPy's random state": (bytes(numpy[1]), numpy[2])}


class _FixedDraws(TorchDispatchMode):
    """Gives the values that the rules give without a key."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operator(*args, **kwargs or {}), operator._opname.removesuffix("_like").rstrip("_")
        if name == "native_dropout" and args[2] is not False:
            return args[0] * (1 / (1 - args[1])), torch.ones_like(result[1])
        if name == "uniform":
            return result.fill_(sum([*args[1:3], *(0.0, 1.0)[len(args) - 1 :]]) / 2)
        if name == "normal" and operator._opname.endswith("_"):
            return result.fill_(args[1] if args[1:] else 0)
        fixed = {"bernoulli": 1, "rand": 0.5, "randn": 0}.get(name)
        return result if fixed is None else result.fill_(fixed)
