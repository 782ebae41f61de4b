"""The time of a training step with each method that is meant to save some, over the plain step's.

    python benchmarks/methods.py [METHOD ...]

Each is timed at the step where it saves the most, taking turns with the plain step.
"""

import statistics
import sys
import time

import jax
import optax
from workloads import GPT2, WORKLOADS

from jcomposer import make_step, models
from jcomposer.methods import METHODS
from jcomposer.trainer.process import keep_freed_memory, use_compile_cache

STEPS, ROUNDS = 100, 15

# The job, the method's arguments, and how many updates are done at the step that is timed.
CASES = {
    "progressive_resizing": ("resnet20", {}, 0),
    "colout": ("resnet20", {}, 0),
    "layer_freezing": ("resnet20", {}, 99),
    "selective_backprop": ("resnet20", {"keep": 0.25, "scale_factor": 0.5}, 50),
    "stochastic_depth": ("resnet20", {"drop_rate": 0.5, "drop_distribution": "uniform"}, 0),
    "seq_length_warmup": ("gpt2", {}, 0),
    "alibi": ("gpt2", {}, 0),
    "factorize": ("gpt2", {"latent_features": 64}, 0),
    "lora": ("gpt2", {}, 0),
}


def timer(job, methods, done):
    """A function that times one step. The counter is set back for each, and only the seed moves."""
    data, size = WORKLOADS[job].data(), WORKLOADS[job].batch_size
    if job == "gpt2":
        model, task, batch = (
            lambda rngs: models.GPT2(**GPT2, rngs=rngs),
            models.LanguageModeling(),
            {"input_ids": data[:size]},
        )
    else:
        model, task = lambda rngs: models.resnet20_cifar10(rngs=rngs), models.Classification()
        batch = tuple(array[:size] for array in data)
    step, state = make_step(
        model, task, optax.sgd(1e-3, 0.9), methods, max_duration=f"{STEPS}ba", batches_per_epoch=STEPS, sample=batch
    )

    def once():
        nonlocal state
        state = jax.block_until_ready(state.replace(step=0 * state.step + done, seed=state.seed + 1))
        began = time.perf_counter()
        state, _ = jax.block_until_ready(step(state, batch))
        return time.perf_counter() - began

    for _ in range(3):
        once()
    return once


def main():
    keep_freed_memory()
    use_compile_cache()
    plain = {}
    print("| Method | Job | Arguments | Time over the plain step |\n|---|---|---|---|")
    for name in sys.argv[1:] or CASES:
        job, arguments, done = CASES[name]
        plain[job] = plain.get(job) or timer(job, [], 0)
        changed = timer(job, [METHODS.build({name: arguments})], done)
        low, median, high = statistics.quantiles([changed() / plain[job]() for _ in range(ROUNDS)], n=4)
        shown = ", ".join(f"{key}: {value}" for key, value in arguments.items())
        print(f"| {name} | {job} | {shown} | {median:.2f} ({low:.2f} to {high:.2f}) |", flush=True)


if __name__ == "__main__":
    main()
