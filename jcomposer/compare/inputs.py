"""What a job reads beside its settings: its data, its first weights and the user's code."""

import functools
import hashlib
import itertools
import json
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

from ..config import Config, load
from ..config.resolve import resolve
from ..core.fingerprint import fingerprint
from ..data.pipeline.loader import Loader
from ..trainer.data import following
from ..trainer.first_weights import first_weights_trace
from ..trainer.own_code import has_own_code
from ..trainer.weights import load_path_of, open_source
from ..utils.errors import JComposerError

__all__ = ["digest_of", "digest_of_inputs"]

_COMPARED_BATCHES = 256  # of data that is known only as it is read


@functools.cache
def digest_of_inputs(settings: str) -> str:
    """Of a config in JSON. It is empty if they cannot be read, which a run says better."""
    try:
        return digest_of(load(json.loads(settings)))
    except JComposerError:
        return ""


def digest_of(config: Config) -> str:
    with warnings.catch_warnings(action="ignore"):
        return hashlib.sha256(json.dumps(list(_traces(config))).encode()).hexdigest()[:16]


def _traces(config: Config) -> Iterator[str | None]:
    resolved = resolve(config)
    source = open_source(resolved)
    config = following(resolved, source)
    yield first_weights_trace(load_path_of(config), source.hub)
    yield from _content(config.train_dataset.loader(config.batch_size, config.seed, training=True))
    for evaluator in config.val_dataset:
        dataset = evaluator.dataset.for_model(config.tokenizer, False)
        yield from _content(dataset.loader(config.batch_size, config.seed, training=False))
    if has_own_code(resolved.written):
        yield from sorted(hashlib.sha256(file.read_bytes()).hexdigest() for file in _own_modules())


def _content(loader: Loader) -> Iterator[str | None]:
    yield from (loader.source.fingerprint(), loader.source.checksum())
    if loader.source.is_sampled:
        yield from (fingerprint(item.batch) for item in itertools.islice(loader.epoch(), _COMPARED_BATCHES))


def _own_modules() -> set[Path]:
    """Those that are imported by now, and are neither Python's, nor installed, nor ours."""
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    modules = (module for name, module in sys.modules.copy().items() if not name.startswith(("jcomposer", "__")))
    files = {
        Path(file) for module in modules if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
    }
    return {file for file in files if file.is_file() and not any(map(file.is_relative_to, libraries))}
