"""One run of a variant. Each has a process of its own and no cache, so that it pays for its own compiles."""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..config import Config
from ..config.resolve import RunConfig, resolve
from ..utils.errors import JComposerError, warn
from ..utils.run_files import TIME
from ..utils.validation import plain
from .inputs import digest_of_inputs
from .processes import OUTCOME, Launch, Outcome
from .variants import Variant

__all__ = ["SETTINGS", "Trial", "needs_evaluations", "plan_trials"]

# A trial is timed and scored once, at its end. It saves only so that a long one can go on.
SETTINGS: dict[str, Any] = {"compile_cache": False, "loggers": [], "eval_interval": "1dur", "eval_first": False}
SETTINGS |= {"save_interval": "30m", "save_folder": None, "save_filename": None, "save_weights_only": False}
SETTINGS |= {"keep_last": 1, "keep_best": None, "keep_every": None, "autoresume": True}
_SHARE_OF_A_RESTART = 0.05


def needs_evaluations(config: RunConfig) -> bool:
    """Whether those before the end decide its result, as they do for a stopper or the best checkpoint."""
    return bool(config.keep_best) or any(each.steers for each in config.callbacks)


@dataclass(frozen=True)
class Trial:
    variant: Variant
    length: float
    seed: int
    home: Path  # of all the comparison's runs

    def __str__(self) -> str:
        return f"{self.variant.name}, length {self.length:g}, seed {self.seed}"

    @property
    def config(self) -> Config:
        """The job itself, as a user would run it."""
        ratio = resolve(self.variant.config, ("scale_schedule_ratio",)).scale_schedule_ratio
        return dataclasses.replace(self.variant.config, seed=self.seed, scale_schedule_ratio=ratio * self.length)

    @property
    def settings(self) -> dict[str, Any]:
        """Those that it sets itself."""
        config = resolve(self.variant.config, ("callbacks", "keep_best"))
        kept = self.variant.overridden | ({"eval_interval", "keep_best"} if needs_evaluations(config) else set())
        return {key: value for key, value in SETTINGS.items() if key not in kept}

    @property
    def inputs(self) -> str:
        shared = self.variant.config.to_dict() | {"callbacks": [], "loggers": [], "seed": 0}
        return digest_of_inputs(json.dumps(plain(shared)))

    @cached_property
    def folder(self) -> Path:
        """It changes with the settings, so that no earlier result stands in for them."""
        settings = resolve(dataclasses.replace(self.config, **self.settings, run_name=None, run_dir=None)).written
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
        words = re.sub(r"[^\w.]+", "-", self.variant.name, flags=re.ASCII).strip("-.")[:40]
        return self.home / f"{words}-x{self.length:g}-s{self.seed}-{digest}"

    def outcome(self) -> Outcome | None:
        """None unless it has finished on today's data, first weights and code."""
        outcome = Outcome.read(self.folder)
        return outcome if outcome and outcome.inputs == self.inputs else None

    def forget(self) -> None:
        """So that it runs again from its start."""
        for name in (OUTCOME, TIME):
            (self.folder / name).unlink(missing_ok=True)

    def run(self) -> Outcome:
        """A stop by a signal ends this process too, with the same status."""
        config = dataclasses.replace(self.config, **self.settings, run_name=str(self))
        restart = (self.folder / OUTCOME).exists() or not self._is_worth_resuming()
        best = resolve(config, ("keep_best",)).keep_best
        return Launch(config, self.folder, self.inputs, restart=restart, resumable=True, best=best).run()

    def _is_worth_resuming(self) -> bool:
        """A second start compiles again, which would count against the variant."""
        with contextlib.suppress(OSError, ValueError, KeyError):
            spent = json.loads((self.folder / TIME).read_bytes())
            return spent["starting"] + spent["compiling"] < _SHARE_OF_A_RESTART * sum(spent.values())
        return False


def plan_trials(variants: Sequence[Variant], lengths: Sequence[float], seeds: int, home: Path) -> list[Trial]:
    """The variants take turns, each round in another order, so that a machine's drift favours none."""
    _check_apart(variants)
    first = resolve(variants[0].config, ("seed",)).seed
    trials = []
    for turn, (seed, length) in enumerate((s, x) for s in range(first, first + seeds) for x in sorted(set(lengths))):
        start = turn % len(variants)
        trials += [Trial(variant, length, seed, home) for variant in [*variants[start:], *variants[:start]]]
    return trials


def _check_apart(variants: Sequence[Variant]) -> None:
    """A variant must not be the baseline under another name."""
    baseline, *others = (resolve(variant.config).settings for variant in variants)
    for variant, written in zip(variants[1:], others, strict=True):
        changed = [key for key in written if written[key] != baseline[key]]
        if {*changed} <= {*SETTINGS, "seed", "run_name", "run_dir"}:
            raise JComposerError(f"'{variant.name}' changes only {', '.join(changed)}, which every trial sets itself.")
        if "val_dataset" in changed:
            warn(f"'{variant.name}' has another val_dataset than the baseline, so their scores may not be comparable.")
