"""Compiles a run's programs side by side. One at a time, as each is first called, they would leave most cores idle."""

import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax

from .plan import Plan

__all__ = ["compile_ahead"]

_MOST_PROGRAMS, _MOST_THREADS = 16, 4
_FEWEST_STEPS = 4  # for each shape; a shorter run may never meet some


def compile_ahead(plan: Plan) -> None:
    """JAX keeps the results for the calls that follow.

    Only on one CPU process: a GPU's compiler times kernels on the device, and processes must compile in one order.
    """
    if plan.step.layout.device.platform != "cpu" or plan.loader.world.size > 1:
        return
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), "compile")
    try:
        # Tracing runs the user's code, and so stays on this thread.
        traces = itertools.islice(_traces(plan), _MOST_PROGRAMS)
        for compiling in [pool.submit(lambda traced: traced.lower().compile(), each) for each in traces]:
            compiling.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _traces(plan: Plan) -> Iterator[jax.stages.Traced]:
    step, loader, start = plan.step, plan.loader, plan.resume.clock.batch
    phases, shapes = step.phases(start).values(), loader.shapes()
    is_long = (plan.last_step or 0) - start >= _FEWEST_STEPS * len(shapes)
    if len(shapes) == 1 or (len(phases) == 1 and is_long and not loader.plan.ramp):
        for shape, done in itertools.product(reversed(shapes), phases):
            yield step.trace(step.layout.as_put(shape), done)
    for runner in plan.eval_runners:
        if runner.interval:
            yield from runner.traces(of_all_shapes=True)
