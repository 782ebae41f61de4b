"""A checkpoint that Composer can go on from."""

import datetime
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jcomposer.checkpoint import Checkpoint, Manifest, open_checkpoint
from jcomposer.checkpoint.selection import Selection
from jcomposer.core.paths import matches
from jcomposer.core.timeline.clock import Clock
from jcomposer.core.timeline.timeline import Timeline
from jcomposer.methods import EMA
from jcomposer.optim import OPTIMIZERS, SCHEDULERS
from jcomposer.optim.scheduling import plan_schedule
from jcomposer.storage import Location
from jcomposer.utils.errors import JComposerError, RunError, warn

from .. import formats
from ..export_source import saved_export_source
from ..families import FAMILY_OF_CLASS
from ..links import Link
from ..mapping import Rules, link_model
from ..matching import Match, weights_in
from ..state_dict import as_tensor, save_torch
from .names import COUNTERS, SHARED_OPTIMIZERS, moment_names, moments_among

__all__ = ["write_composer"]


def write_composer(source: Any, rules: Rules, path: Path) -> None:
    """Nothing is folded, since Composer goes on training with its own algorithms in place."""
    is_saved = isinstance(source, str | os.PathLike | Location)
    if not is_saved and not hasattr(source, "run_dir"):
        raise JComposerError("Composer's format holds a whole run, so it needs a run's folder or a checkpoint.")
    checkpoint = open_checkpoint(source if is_saved else source.run_dir)
    if any("lora_scale" in layer for layer in checkpoint.manifest.layers.values()):
        raise JComposerError("Composer's format is not implemented for LoRA. Use the format peft or hf.")
    content = {"state": _state(checkpoint, rules)}
    plain = path.with_name(f".{path.name}") if formats.is_composer_name(path.name) else path
    save_torch(content, plain)
    _check_written(plain, checkpoint, rules)
    if plain != path:
        formats.write_compressed(plain, path)
        plain.unlink()


def _check_written(file: Path, checkpoint: Checkpoint, rules: Rules) -> None:
    """Read as a run would read it, the file must give back the trained weights bit for bit."""
    exported = saved_export_source(checkpoint, raw=not checkpoint.manifest.weights_only)
    match = Match.of(weights_in(formats.read(file), file.name), exported.layers, exported.shapes, rules)
    chosen = match.choose(Selection(), file.name)
    same = match.read(chosen, lambda name, x: np.array_equal(x, exported.read(name), equal_nan=True))
    if wrong := [name for name, is_same in same.items() if not is_same]:
        raise RunError(f"{wrong[0]} does not read back from Composer's format as it was.")


def _state(checkpoint: Checkpoint, rules: Rules) -> dict[str, Any]:
    manifest = checkpoint.manifest
    read, links = checkpoint.reader(manifest.arrays), _composer_links(checkpoint, rules)

    def tensors(places: Mapping[str, str], *, constants: bool = False) -> dict[str, Any]:
        """`places` names the array for each variable."""
        own = {
            key: link for key, link in links.items() if (link.moves[0].variable in places if link.moves else constants)
        }
        made = {link: as_tensor(link.to_torch(lambda name: read(places[name]))) for link in set(own.values())}
        return {key: made[link] for key, link in own.items()}

    def under(*prefixes: str) -> dict[str, str]:
        return {
            name.removeprefix(start): name for name in manifest.arrays for start in prefixes if name.startswith(start)
        }

    if manifest.weights_only:
        return {"model": tensors(manifest.weights, constants=True)}
    clock, trained = Clock(**manifest.clock), under("params.")
    first = {link: key for key, link in reversed(links.items()) if link.moves and link.moves[0].variable in trained}
    parameters = {key: link for key, link in links.items() if first.get(link) == key}  # a tied weight counts once
    state = {
        "model": tensors(under("params.", "buffers."), constants=True),
        "optimizers": _optimizer_state(checkpoint, parameters, tensors, read),
        "timestamp": {"Timestamp": {name: getattr(clock, name) for name in COUNTERS}},
        "run_name": manifest.config["run_name"],
    }
    state["timestamp"]["Timestamp"]["total_wct"] = datetime.timedelta(seconds=clock.seconds)
    methods = manifest.identity["methods"]
    if "ema" in methods and clock.batch >= EMA(**methods["ema"]).plan(Timeline.from_dict(manifest.timeline))[0]:
        average = tensors(under("methods.ema.params.", "methods.ema.buffers."), constants=True)
        buffers = {key: x for key, x in average.items() if links[key] not in first}
        held = {"named_parameters_dict": {key: average[key] for key in parameters}, "named_buffers_dict": buffers}
        state["algorithms"] = [("EMA", {"ema_model": held, "ema_started": True, "ema_weights_active": False})]
    if "swa" in methods and read("methods.swa.snapshots"):
        warn("SWA's average is left out, since Composer does not restore one.")
    return state


def _composer_links(checkpoint: Checkpoint, rules: Rules) -> dict[str, Link]:
    """Under the wrappers that Composer puts around the model, and around some of its layers."""
    layers = checkpoint.manifest.layers
    shapes = {name: checkpoint.shape_of(stored).shape for name, stored in checkpoint.manifest.weights.items()}
    prefix, links = "model." if layers[""]["type"] in FAMILY_OF_CLASS else "module.", {}
    for name, link in link_model(layers, shapes, rules, fold=False).items():
        path, _, own = (prefix + name).rpartition(".")
        kind = layers[link.layer]["type"]
        own = f"batchnorm.{own}" if kind == "ChunkedBatchNorm" else own
        own = "parametrizations.weight.original" if (kind, own) == ("StandardizedConv", "weight") else own
        links[f"{path}.{own}"] = link
    return links


def _optimizer_state(checkpoint: Checkpoint, parameters: Mapping[str, Link], tensors: Any, read: Any) -> dict[str, Any]:
    arrays, spec = checkpoint.manifest.arrays, checkpoint.manifest.config["optimizer"]
    is_named = isinstance(spec, Mapping) and next(iter(spec)) in OPTIMIZERS.entries
    if not is_named or (kind := type(optimizer := OPTIMIZERS.build(spec)).__name__) not in SHARED_OPTIMIZERS:
        raise JComposerError(
            f"Composer cannot resume with the optimizer {next(iter(spec)) if isinstance(spec, Mapping) else spec}. "
            "Export a state dict, and start a new run from that."
        )
    held: dict[str, dict[str, Any]] = {key: {} for key in parameters}
    for ours, theirs in moment_names(kind).items():
        for key, tensor in tensors(moments_among(arrays).get(ours, {})).items():
            held.get(key, {})[theirs] = tensor
    count = next((name for name in arrays if name.startswith("opt_state.") and name.endswith(".count")), "step")
    for own in held.values() if "SGD" not in kind else ():
        own["step"] = as_tensor(np.array(read(count), np.float32))

    multiplier = _next_multiplier(checkpoint.manifest, read)
    groups, left = [], dict(parameters)
    for globs, group in [*optimizer.groups(), (["*"], optimizer)]:
        names = [key for key, link in left.items() if matches(link.moves[0].variable, globs)]
        left = {key: link for key, link in left.items() if key not in names}
        settings = {name: value for name, value in vars(group).items() if name != "param_groups"}
        groups += [settings | {"lr": group.lr * multiplier, "initial_lr": group.lr, "params": names}] * bool(names)
    return {kind: {"state": {key: own for key, own in held.items() if own}, "param_groups": groups}}


def _next_multiplier(manifest: Manifest, read: Any) -> float:
    """Composer takes its first step at the rate in the file. Of a user's own schedule, only the last is known."""
    specs = manifest.config["schedulers"]
    if not all(isinstance(spec, Mapping) and next(iter(spec)) in SCHEDULERS.entries for spec in specs):
        return float(read("opt_state.lr_multiplier"))
    every_batch = manifest.config["step_schedulers_every_batch"]
    schedule = plan_schedule(
        SCHEDULERS.build_all(specs), Timeline.from_dict(manifest.timeline), every_batch=every_batch
    )
    return float(schedule(manifest.step))
