"""`microbatch_size: auto`: the largest microbatches, and evaluation batches, that fit in a device's memory."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ..config.resolve import RunConfig
from ..core.model.layout import Layout
from ..core.step.step import Step
from ..core.task.batch import count_rows
from ..models import DiceSegmentation
from ..parallel import World
from ..parallel.memory import (
    bytes_a_device,
    capacity,
    compiled_bytes,
    describe_out_of_memory,
    is_of_the_host,
    is_out_of_memory,
    pool_advice,
    traced_bytes,
    tuning_bytes,
)
from ..storage import Location
from ..utils.errors import ConfigError, format_bytes, warn
from .checks import couples_rows
from .evaluators import EvalRunner, zeros
from .own_code import has_own_code
from .plan import Plan
from .process import release_freed_memory

__all__ = [
    "fit_to_memory",
    "is_automatic",
    "large_phases",
    "memory_budget",
    "microbatch_size",
    "note_out_of_memory",
    "ran_out_with",
    "state_bytes",
]

_SURELY_FITS = 1 / 4  # of the budget; a program whose every value fits in that at once is not measured


def is_automatic(config: RunConfig) -> bool:
    return config.microbatch_size == "auto" and config.microbatches is None


def memory_budget(plan: Plan, world: World) -> int | None:
    """The same in every process."""
    limits = [*world.exchange(capacity(plan.step.layout)), plan.config.memory_limit]
    return min((int(limit) for limit in limits if limit), default=None)


def microbatch_size(plan: Plan) -> int:
    """The most rows on one device at a time."""
    program = plan.step.program
    return math.ceil(count_rows(plan.loader.sample()) / program.job.microbatches / program.layout.batch_shards)


def state_bytes(step: Step) -> dict[str, int]:
    """On one device."""
    state = step.abstract_state
    parts = {"parameters": state.params, "optimizer state": state.opt_state, "method state": state.methods}
    sizes = {name: bytes_a_device(part) for name, part in parts.items()}
    return sizes | {"buffers and counters": bytes_a_device(state) - sum(sizes.values())}


def large_phases(step: Step, plan: Plan) -> dict[int, jax.stages.Traced]:
    """Of the phases still to come, those that may need the most memory: each one's program, by one of its steps."""
    steps = step.phases(plan.resume.clock.batch).values()
    traced = {done: step.trace(step.layout.as_put(plan.loader.sample(done)), done) for done in steps}
    sizes = {done: traced_bytes(program) for done, program in traced.items()}
    return {done: traced[done] for done, size in sizes.items() if 2 * size >= max(sizes.values())}


def fit_to_memory(plan: Plan, budget: int | None, world: World | None = None, more_than: int = 0) -> Plan:
    """`plan`, with as few microbatches as fit. A size that the user gave is only checked, against `memory_limit`.

    Args:
        world: Whose devices confirm each size with a trial. With none, the compiler's word is taken.
        more_than: A number of microbatches that has run out of memory.
    """
    _check_batch(plan, budget)
    automatic = is_automatic(plan.config)
    if not automatic and plan.config.memory_limit is None:
        return plan
    rows, layout, first = count_rows(plan.loader.sample()), plan.step.layout, plan.step.job.microbatches
    search = functools.partial(_Search, budget or math.inf, world, layout)
    step_with = functools.cache(lambda count: plan.step if count == first else plan.step_with(count))
    phases_of = functools.cache(lambda count: large_phases(step_with(count), plan))

    def try_step(count: int) -> None:
        for done in phases_of(count):
            step_with(count).try_out(zeros(plan.loader.sample(done), layout), done)

    counts = [first, *(count for count in _counts(rows, layout) if count > first and automatic)]
    counts = [count for count in counts if count >= 2 * more_than] or counts[-1:]
    state = state_bytes(plan.step)
    training = search(lambda count: list(phases_of(count).values()), try_step, fixed=sum(state.values()))
    if (count := training.fewest(counts)) is None:
        rows = math.ceil(rows / counts[-1] / layout.batch_shards)
        raise _too_large(plan.config, f"A step with {rows} example(s) a device", training, counts[-1], state)

    step = step_with(count)
    eval_runners = [
        _fit_eval_runner(each, step, plan.config, search, limit=more_than and count) for each in plan.eval_runners
    ]
    is_split = count > first or any(
        new.rows < old.rows for new, old in zip(eval_runners, plan.eval_runners, strict=True)
    )
    if is_split and _may_couple_rows(plan) and couples_rows(step, plan.loader.source.known()):
        raise ConfigError(
            "would split a batch that does not fit in memory, but this loss relates the rows of a batch, so "
            f"microbatches would change it. Lower batch_size, or accept that with microbatches: {count}.",
            ("microbatch_size",),
        )
    return dataclasses.replace(
        plan, step=step, eval_runners=eval_runners, manifest=dataclasses.replace(plan.manifest, microbatches=count)
    )


def _check_batch(plan: Plan, budget: int | None) -> None:
    """A batch goes to the devices whole, however many microbatches it is then split into."""
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(plan.loader.sample()))
    share, state = size // plan.step.layout.mesh.size, sum(state_bytes(plan.step).values())
    if budget and state <= budget < share:  # a state that is too large has its own refusal
        problem = f"takes {format_bytes(share)} on each device for the batch alone, and {format_bytes(budget)} fit."
        raise ConfigError(f"{problem} Lower it, or make the examples smaller.", ("batch_size",))


def note_out_of_memory(plan: Plan, file: Location) -> None:
    file.write(json.dumps({"job": _memory_key(plan), "microbatches": plan.manifest.microbatches}).encode())


def ran_out_with(plan: Plan, file: Location) -> int:
    """The number of microbatches with which this job has run out of memory, or 0."""
    try:
        record = json.loads(file.read())
        return int(record["microbatches"]) if record["job"] == _memory_key(plan) else 0
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return 0


def _memory_key(plan: Plan) -> list[Any]:
    """What an out-of-memory error was true of."""
    manifest, device = plan.manifest, plan.step.layout.device
    settings = [manifest.config[key] for key in ("model", "batch_size", "parallelism", "activation_checkpointing")]
    return [device.device_kind, manifest.mesh, manifest.precision, *settings]


def _may_couple_rows(plan: Plan) -> bool:
    return isinstance(plan.step.job.task, DiceSegmentation) or has_own_code(plan.manifest.identity["task"])


def _fit_eval_runner(
    runner: EvalRunner, step: Step, config: RunConfig, search: Callable[..., "_Search"], limit: int
) -> EvalRunner:
    """Metrics do not depend on the size of a batch, so even one that the user gave may be split."""
    layout, state = step.layout, state_bytes(step)
    is_free = is_automatic(config) and not runner.loader.plan.drop_last
    whole = runner.resized(runner.asked_size or config.batch_size or 1) if is_free else runner
    rows = whole.rows
    counts = _counts(rows, layout) if is_free else [1]

    def split(count: int) -> EvalRunner:
        return whole.resized(math.ceil(rows / count)) if count > 1 else whole

    def try_batch(count: int) -> None:
        made = step.init(0)
        split(count).try_out(step.eval_variables(made), made.seed)

    idle = sum(state.values()) - bytes_a_device(step.abstract_state.variables)
    found = search(lambda count: split(count).traces(), try_batch, sum(state.values()), idle)
    if (count := found.fewest([count for count in counts if count >= limit] or counts[-1:])) is None:
        raise _too_large(config, f"The evaluator '{runner.label}'", found, counts[-1], state)
    return split(count)


def _counts(rows: int, layout: Layout) -> list[int]:
    """The ways to split a batch, each into a smaller size. On a mesh, an uneven one would move rows between devices."""
    share = math.ceil(rows / layout.batch_shards)
    few = range(1, math.isqrt(share) + 2)  # a count or its size is among these
    sizes = {*few, *(math.ceil(share / count) for count in few)}
    counts = sorted({math.ceil(share / size) for size in sizes})
    return [count for count in counts if layout.batch_shards == 1 or share % count == 0]


@dataclasses.dataclass
class _Search:
    """Each measurement is a compile, so the next count is guessed from the last: activations shrink with 1 / count."""

    budget: float
    world: World | None
    layout: Layout
    trace: Callable[[int], list[jax.stages.Traced]]
    try_out: Callable[[int], None]
    fixed: int  # what no split makes smaller
    idle: int = 0  # what lies on the device beside the program's own arrays
    needs: dict[int, float] = dataclasses.field(default_factory=dict)
    refusal: ConfigError | None = None  # a method's, of microbatches that small

    def fewest(self, counts: Sequence[int]) -> int | None:
        if self.fixed > self.budget:
            return None
        if self.idle + max(map(traced_bytes, self.trace(counts[0]))) < _SURELY_FITS * self.budget:
            return counts[0]
        unknown, fitting, count = list(counts), [], counts[0]
        while unknown:
            try:
                if count != counts[-1] and self._may_fail_to_tune(count):
                    self.needs[count] = math.inf
                fits = self._need(count) <= self.budget
                unknown = [other for other in unknown if (other < count if fits else other > count)]
                fitting += [count] * fits
                guess = count * (self._need(count) - self.fixed) / max(self.budget - self.fixed, 1)
            except ConfigError as error:
                self.refusal, guess = error, count
                unknown.remove(count)
            guess = 2 * count if math.isinf(guess) else guess
            count = next((other for other in unknown if other >= guess), max(unknown, default=0))
        return next((count for count in counts if fitting and count >= min(fitting) and self._runs(count)), None)

    def _may_fail_to_tune(self, count: int) -> bool:
        """Processes share the timing of kernels, and the others wait for a day on one that has run out of memory."""
        if not self.world or self.world.size == 1:
            return False
        return max(map(tuning_bytes, self.trace(count))) / self.layout.batch_shards > self.budget

    def _need(self, count: int) -> float:
        if count not in self.needs:
            size = self._unless_out_of_memory(
                lambda: max(compiled_bytes(each.lower().compile()) for each in self.trace(count))
            )
            self.needs[count] = math.inf if size is None else self.idle + size
        return self.needs[count]

    def _runs(self, count: int) -> bool:
        def trial() -> bool:
            self.try_out(count)
            release_freed_memory()
            return True

        return not self.world or bool(self._unless_out_of_memory(trial))

    def _unless_out_of_memory(self, measure: Callable[[], Any]) -> Any:
        """The largest of the processes' results, or None if any ran out, as a GPU's compiler can too."""
        try:
            result = measure()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if is_of_the_host(error):
                warn(describe_out_of_memory(error, "in a trial step"))
            result = None
        results = self.world.exchange(result) if self.world else [result]
        return None if None in results else max(results)


def _too_large(config: RunConfig, what: str, search: _Search, count: int, state: dict[str, int]) -> ConfigError:
    need = search.needs.get(count, min(search.needs.values(), default=math.inf))
    parts = state | ({"activations and gradients": int(need) - search.fixed} if math.isfinite(need) else {})
    lines = [
        f"  {name}: {format_bytes(size)}" for name, size in sorted(parts.items(), key=lambda part: -part[1]) if size
    ]
    has_room = search.fixed < search.budget
    applies = {
        "microbatch_size: auto": not is_automatic(config),
        pool_advice(search.layout) or "": search.budget != config.memory_limit,
        "more devices on the fsdp or tensor axis": True,
        "activation_checkpointing: true": has_room and config.activation_checkpointing is None,
        "shorter or smaller inputs": has_room,
        "an optimizer with less state, such as sgd": state["optimizer state"] > state["parameters"],
        "no ema or swa": bool(state["method state"]),
        "a smaller model": True,
    }
    advice = filter(applies.get, applies)
    problem = f"{what} does not fit in {format_bytes(search.budget)}. Each device would hold:"
    refusal = [f"Smaller microbatches were refused: {search.refusal}"] if search.refusal else []
    text = "\n".join([problem, *lines, *refusal, f"Try {'; '.join(filter(None, advice))}."])
    return ConfigError(text, ("memory_limit" if search.budget == config.memory_limit else "microbatch_size",))
