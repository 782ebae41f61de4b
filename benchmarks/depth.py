"""What scanning a GPT-2's blocks saves in compile time, and what stacking their weights costs in memory.

    python benchmarks/depth.py [DEPTH ...]

Nothing is allocated: the memory is the compiler's figure for one step, under Adam and activation checkpointing.
"""

import sys
import time

import jax
import optax

from jcomposer import Timeline, models
from jcomposer.core.step.step import Step
from jcomposer.parallel import Checkpointing
from jcomposer.parallel.memory import bytes_a_device, compiled_bytes

BATCH = {"input_ids": jax.ShapeDtypeStruct((4, 256), "int32")}


def measure(depth, scan):
    began = time.perf_counter()
    step = Step(
        lambda rngs: models.GPT2(depth, 8, 512, 256, 8192, rngs=rngs),
        models.LanguageModeling(),
        optax.adam(1e-3),
        [],
        Timeline.of(4, None),
        sample=BATCH,
        scan_layers=scan,
        activation_checkpointing=Checkpointing(),
    )
    compiled = step.trace(BATCH).lower().compile()
    return time.perf_counter() - began, compiled_bytes(compiled), bytes_a_device(step.abstract_state.params)


def main():
    measure(1, False)  # so that neither side pays for the imports
    print("| Blocks | Compile, s | Scanned, s | Memory unrolled, GiB | Scanned, GiB | Added, over the weights |")
    print("|---|---|---|---|---|---|")
    for depth in map(int, sys.argv[1:] or (6, 12, 24, 48)):
        (slow, less, weights), (quick, more, _) = measure(depth, False), measure(depth, True)
        sizes = f"{less / 2**30:.2f} | {more / 2**30:.2f} | {(more - less) / weights:.2f}"
        print(f"| {depth} | {slow:.1f} | {quick:.1f} | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
