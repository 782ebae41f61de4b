"""What `auto` chooses to fit a device's memory: recomputation, microbatches and evaluation batches."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from ..config.resolve import RunConfig
from ..core.model.blocks import Policy, default_blocks
from ..core.model.layout import Layout
from ..core.model.modules import layers_by_path
from ..core.step.step import Step
from ..core.task.batch import count_rows
from ..interop.torch_checks import checked_for_microbatches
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
from ..utils.errors import ConfigError, format_bytes, warn
from .checks import couples_rows, explaining_splits
from .evaluators import EvalRunner, zeros
from .own_code import has_own_code
from .plan import Plan
from .process import release_freed_memory

__all__ = [
    "Size",
    "can_recompute_more",
    "fit_to_memory",
    "is_automatic",
    "large_phases",
    "memory_budget",
    "microbatch_size",
    "size_of",
    "state_bytes",
]

_SURELY_FITS = 1 / 4  # of the budget; a program whose every value fits in that at once is not measured
_NEEDS_NO_TRIAL = 1 / 2  # of the budget, by the compiler's figure
_POLICIES: tuple[Policy | None, ...] = (None, "dots", "full")  # each saves more memory, and takes more time


class Size(NamedTuple):
    """What `auto` chooses."""

    microbatches: int
    recomputation: Policy | None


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


@explaining_splits()
def fit_to_memory(plan: Plan, budget: int | None, world: World | None = None, failed: Size | None = None) -> Plan:
    """`plan`, with the least recomputation that fits, and then as few microbatches.

    What the user chose is only checked, and only against `memory_limit`.

    Args:
        world: Whose devices confirm each size with a trial. With none, the compiler's word is taken.
        failed: A size that has run out of memory.
    """
    _check_batch(plan, budget)
    sizes = _sizes(plan, failed)
    if len(sizes) == 1 and not is_automatic(plan.config) and plan.config.memory_limit is None and not failed:
        return plan
    layout, first, state = plan.step.layout, size_of(plan), state_bytes(plan.step)
    search = functools.partial(_Search, budget or math.inf, world, layout)
    step_with = functools.cache(lambda *size: plan.step if size == first else plan.step_with(*size))
    phases_of = functools.cache(lambda *size: large_phases(step_with(*size), plan))

    def traces(policy: Policy | None, count: int) -> list[jax.stages.Traced]:
        return list(phases_of(count, policy).values())

    def try_step(policy: Policy | None, count: int) -> None:
        for done in phases_of(count, policy):
            step_with(count, policy).try_out(zeros(plan.loader.sample(done), layout), done)

    @functools.cache
    def changes_the_loss() -> bool:
        return _may_couple_rows(plan) and couples_rows(plan.step, plan.loader.known())

    fitting: list[Size] = []
    for policy, counts in sizes.items():
        training = search(functools.partial(traces, policy), functools.partial(try_step, policy), sum(state.values()))
        if count := training.fewest(counts):
            fitting.append(Size(count, policy))
            if count == first.microbatches or not changes_the_loss():
                break
    if not fitting:
        rows = math.ceil(count_rows(plan.loader.sample()) / counts[-1] / layout.batch_shards)
        raise _too_large(plan.config, f"A step with {rows} example(s) per device", training, counts[-1], state)

    count, policy = fitting[-1]
    step = step_with(count, policy)
    eval_runners = [
        _fit_eval_runner(each, step, plan.config, search, limit=count if failed else 0) for each in plan.eval_runners
    ]
    is_split = count > first.microbatches or any(
        new.rows < old.rows for new, old in zip(eval_runners, plan.eval_runners, strict=True)
    )
    if is_split and changes_the_loss():
        raise ConfigError(
            "would split a batch that does not fit in memory, but this loss relates the rows of a batch, so "
            f"microbatches would change it. Lower batch_size, or accept that with microbatches: {count}.",
            ("microbatch_size",),
        )
    manifest = dataclasses.replace(plan.manifest, microbatches=count, recomputation=policy)
    loader = checked_for_microbatches(plan.loader, step.job) if count > first.microbatches else plan.loader
    return dataclasses.replace(plan, loader=loader, step=step, eval_runners=eval_runners, manifest=manifest)


def size_of(plan: Plan) -> Size:
    return Size(plan.manifest.microbatches, plan.manifest.recomputation)  # type: ignore[arg-type]


def can_recompute_more(plan: Plan) -> bool:
    return len(_policies(plan)) > 1


def _policies(plan: Plan) -> Sequence[Policy | None]:
    """From the plan's own on."""
    is_free = plan.config.activation_checkpointing == "auto"
    is_free = is_free and plan.step.job.inspect(lambda model: bool(default_blocks(layers_by_path(model))))
    return _POLICIES[_POLICIES.index(size_of(plan).recomputation) :] if is_free else [None]


def _sizes(plan: Plan, failed: Size | None) -> dict[Policy | None, list[int]]:
    """The numbers of microbatches to try with each policy. After a failure, the step needs half as much or less."""
    first, rows = plan.manifest.microbatches, count_rows(plan.loader.sample())
    more = [count for count in _counts(rows, plan.step.layout) if count > first and is_automatic(plan.config)]
    sizes = {policy: [first, *more] for policy in _policies(plan)}
    if failed is None or failed.recomputation not in sizes:
        return sizes
    counts, later = sizes[failed.recomputation], _POLICIES[_POLICIES.index(failed.recomputation) + 1 :]
    left = [count for count in counts if count > failed.microbatches and count >= min(2 * failed[0], counts[-1])]
    sizes = {failed.recomputation: left} | {policy: counts for policy in later if policy in sizes}
    return {policy: own for policy, own in sizes.items() if own} or {failed.recomputation: counts[-1:]}


def _check_batch(plan: Plan, budget: int | None) -> None:
    """A batch goes to the devices whole, however many microbatches it is then split into."""
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(plan.loader.sample()))
    share, state = size // plan.step.layout.mesh.size, sum(state_bytes(plan.step).values())
    if budget and state <= budget < share:  # a state that is too large has its own refusal
        problem = f"takes {format_bytes(share)} on each device for the batch alone, and {format_bytes(budget)} fit."
        raise ConfigError(f"{problem} Lower it, or make the examples smaller.", ("batch_size",))


def _may_couple_rows(plan: Plan) -> bool:
    task = plan.step.job.task
    is_the_model_s = task.loss or hasattr(task.criterion, "verify")  # a ComposerModel's
    return bool(is_the_model_s or isinstance(task, DiceSegmentation) or has_own_code(plan.manifest.identity["task"]))


def _fit_eval_runner(
    runner: EvalRunner, step: Step, config: RunConfig, search: Callable[..., "_Search"], limit: int
) -> EvalRunner:
    """Metrics do not depend on the size of a batch, so even one that the user gave may be split."""
    layout, state = step.layout, state_bytes(step)
    is_free = is_automatic(config) and not runner.loader.plan.drop_last and not step.job.task.over_microbatches(1)
    whole = runner.resized(runner.asked_size or config.batch_size or 1) if is_free else runner
    rows = whole.rows
    counts = _counts(rows, layout) if is_free else [1]

    def split(count: int) -> EvalRunner:
        return whole.resized(math.ceil(rows / count)) if count > 1 else whole

    def try_batch(count: int) -> None:
        made = step.blank_state()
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
    trace: Callable[[int], Iterable[jax.stages.Traced]]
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

        is_close = self._need(count) > _NEEDS_NO_TRIAL * self.budget
        return not (self.world and is_close) or bool(self._unless_out_of_memory(trial))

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
        "activation_checkpointing: auto": has_room and config.activation_checkpointing is None,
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
