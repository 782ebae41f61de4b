"""The user's own code in a run, which can change while the settings stay the same."""

import dataclasses
import functools
import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flax
import jax
import jax.numpy as jnp
import optax

from ..core.fingerprint import fingerprint_jaxpr, fingerprint_program
from ..core.model.abstract_model import shapes_of
from ..core.model.blocks import Blocks
from ..core.model.job import Job
from ..core.model.layout import Layout
from ..core.model.modes import pass_mode, set_mode
from ..core.model.variables import Variables
from ..core.step.step import Step
from ..core.step.update import first_update
from ..core.task.batch import Batch
from ..core.task.task import weighted_sums
from ..utils.validation import PYTHON_OBJECT

__all__ = ["code_fingerprints", "has_own_code"]


def has_own_code(settings: Any) -> bool:
    return bool(re.search(rf'{PYTHON_OBJECT}|"[\w.]+:\w+"', json.dumps(settings)))


def code_fingerprints(step: Step, optimizer: Any, identity: Mapping[str, Any], sample: Batch) -> dict[str, str]:
    """What the step's parts compute, each with the versions of the code that traced it."""
    abstract, key = step.abstract_model, jax.eval_shape(jax.random.key, 0)

    def loss(job: Job, variables: Any, batch: Any, key: jax.Array) -> Any:
        model = job.skeleton.merge(variables, key)
        set_mode(model, train=True, eval_parts=job.in_eval.chosen)
        pass_mode(model, train=True)
        return job.task.losses(model, batch, key), job.task.loss_weights(batch)

    def total(params: Any, buffers: Any, batch: Any, key: jax.Array) -> jax.Array:
        return weighted_sums(*loss(stock, Variables(params, buffers), batch, key))["total"]

    def update(optimizer: Any) -> str:
        return fingerprint_program(functools.partial(first_update, optimizer), *[job.variables.params] * 2)

    stock, job = abstract.stock, step.job
    program = jax.make_jaxpr(functools.partial(loss, stock))(stock.variables, job.batch, key)
    if "custom_vjp" in str(program):  # its rule shows only in the gradient
        program = jax.make_jaxpr(jax.value_and_grad(total))(*stock.variables, job.batch, key)
    digests = {"model or loss": fingerprint_jaxpr(program)}
    if has_own_code(identity["model"]) and not abstract.given:
        digests["first weights"] = fingerprint_program(lambda seed: abstract.make(None, seed, None), jnp.uint32(0))
    if isinstance(optimizer, optax.GradientTransformation):
        digests["optimizer"] = update(optimizer)
    digests["schedule"] = update(step.program.optimizer)
    if has_own_code(identity["methods"]):
        digests["method"] = _fingerprint_step(step, sample)
    return {f"{part}; {_versions()}": digest for part, digest in digests.items()}


def _fingerprint_step(step: Step, sample: Batch) -> str:
    """Of its first and last phases, without what only places or watches the work."""
    job = dataclasses.replace(step.job, microbatches=1)
    model = dataclasses.replace(step.abstract_model, job=job, layout=Layout.single(), blocks=Blocks(), fast_paths=False)
    plain = dataclasses.replace(step.program, model=model, probes=())
    phases = list(step.phases())

    def train(state: Any, batch: Any) -> Any:
        return [plain.train(state, batch, phase)[0] for phase in dict.fromkeys([phases[0], phases[-1]])]

    return fingerprint_program(train, shapes_of(step.abstract_state), sample)


@functools.cache
def _versions() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    own = zlib.crc32(b"".join(path.read_bytes() for path in sources))
    return f"jcomposer {own:08x}, jax {jax.__version__}, flax {flax.__version__}, optax {optax.__version__}"
