"""A session that never trains, for a `Trainer` without training data or a duration.

It is a whole `Session`, and not an `EvalModel`, since callbacks and `Trainer.state` see a step and a training state.
"""

import dataclasses
import tempfile
import weakref
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from ..config import Config, with_overrides
from ..config.resolve import resolve
from ..core.task.task import Task
from ..data import ICL, LM, Dataset
from ..parallel import World
from ..utils.errors import require
from .folder import RunFolder
from .process import set_up_process
from .session import Session

__all__ = ["stand_in"]

_BATCH_SIZE = 32
_ONLY_INPUTS = Task(loss=lambda model, batch, key: jnp.zeros(len(batch["x"])))
_DURATION = "100ep"  # long enough for any method's plan


def stand_in(config: Config, data: Any = None) -> Session:
    """Its weights are those of the named run, of `load_path`, or of the model. It leaves nothing behind."""
    world, changes = set_up_process(config), dict[str, Any]()
    scratch = tempfile.TemporaryDirectory(prefix="jcomposer-")
    with config.locating_errors():
        is_inputs = hasattr(data, "__array__")
        if config.train_dataset is None and config.val_dataset is None and is_inputs:
            changes |= {"train_dataset": {"x": data, "drop_last": False}, "task": _ONLY_INPUTS}
            changes |= {"batch_size": config.eval_batch_size or config.batch_size or _BATCH_SIZE}
        elif config.train_dataset is None:
            held_out = config if data is None or is_inputs else with_overrides(config, {"eval_dataloader": data})
            evaluators = resolve(held_out, ("val_dataset",)).val_dataset
            require(evaluators, "val_dataset", "or train_dataset is needed, to learn the shapes of the inputs.")
            size = evaluators[0].eval_batch_size or held_out.eval_batch_size or config.batch_size or _BATCH_SIZE
            changes |= {"train_dataset": _shapes_from(evaluators[0].dataset, Path(scratch.name)), "batch_size": size}
        load_path = _own_checkpoints(config, world) or config.load_path
    changes |= {
        "load_path": load_path,
        "load_weights_only": bool(load_path),
        "run_dir": scratch.name,
        "save_folder": None,
    }
    changes |= {"max_duration": config.max_duration or _DURATION, "schedulers": [], "loggers": [], "keep_best": None}
    session = Session(dataclasses.replace(config, **changes), trains=config.train_dataset is not None)
    weakref.finalize(session, scratch.cleanup)
    return session


def _shapes_from(dataset: Dataset, scratch: Path) -> Dataset:
    if not isinstance(dataset, ICL):
        return dataclasses.replace(dataset, drop_last=False)
    (text := scratch / "sample.txt").write_text("Questions come in no batches, so any text will do.")
    return LM(text, dataset.tokenizer, seq_len=2, cache_dir=scratch)


def _own_checkpoints(config: Config, world: World) -> str | None:
    if not config.autoresume or not (config.run_name or config.run_dir or config.save_folder):
        return None
    directory = RunFolder.of(config, config.run_name or "run", world).directory
    key = next(key for key in ("save_folder", "run_dir", "run_name") if getattr(config, key))
    problem = f"leads to {directory.folder}, which holds no checkpoint. Correct it, or set autoresume: false"
    require(directory.steps() or config.load_path, key, f"{problem} to use the model as it is.")
    return str(directory.folder) if directory.steps() else None
