"""jcomposer's side of `gpu.py`: the trainer, with its batches coming from the host."""

import collections
import json
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
from gpu_jobs import JOBS, TINY, ResNet50, Transformer
from turns import Turns

import jcomposer
from jcomposer.callbacks.memory_page import compiled_step
from jcomposer.callbacks.speed_monitor import peak_flops
from jcomposer.kernels.gpu.validation import refused
from jcomposer.parallel.costs import Costs
from jcomposer.parallel.memory import compiled_bytes
from jcomposer.parallel.targets import TARGETS
from jcomposer.utils.errors import format_bytes

GPT2_SIZES = "n_layer", "n_embd", "n_head", "n_inner", "n_positions"
LLAMA_SIZES = "num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "max_position_embeddings"


def config(job):
    shared = {"train_dataset": job.data(), "batch_size": job.batch_size, "max_duration": "1e9ba"}
    shared |= {"parallelism": {"fsdp": 1}, "activation_checkpointing": False, "loggers": [], "save_interval": None}
    if isinstance(job, ResNet50):
        model, optimizer = {"resnet50": {"num_classes": 1000}}, {"sgd": {"lr": 0.01, "momentum": 0.9}}
        return shared | {"model": model, "optimizer": optimizer}
    names = GPT2_SIZES if job.family == "gpt2" else LLAMA_SIZES
    sizes = dict(zip(names, (job.layers, job.width, job.heads, job.inner, job.length), strict=True))
    shared |= {"model": {job.family: sizes | {"vocab_size": job.vocab_size}}, "scan_layers": False}
    return shared | {"optimizer": {"adamw": {"lr": 1e-4}}} | job.settings


class TakeTurns(jcomposer.Callback):
    def __init__(self, name, job, out):
        self.name, self.job, self.out, self.began = name, job, Path(out), time.monotonic()

    def init(self, run):
        """Compiles, and waits for its turn before the state takes any memory."""
        step, kind = run.train_step, jax.devices()[0].device_kind
        step._init.lower(*step._first_arguments(0), None, None).compile()
        self.compiled = compiled_step(run, step.job.batch, 0)
        self.target = next((each for each in TARGETS.values() if each.kind == kind), TARGETS["h100"])
        summary = f"in {time.monotonic() - self.began:.0f} s, with JAX {jax.__version__} on {kind}."
        facts = {
            "summary": summary + "".join(f" {kernel} FAILED its self-test." for kernel in refused()),
            "parameters": sum(like.size for like in step.job.variables.params.values()),
            "peak_flops": peak_flops(kind, "bf16") or self.target.flops,
        }
        print(json.dumps(facts), flush=True)
        self.turns = Turns(self.job)
        # The pool grows by doubling. Left to grow in small pieces, it may have none that holds the step's temporaries.
        jnp.zeros((compiled_bytes(self.compiled) * 3 // 4 // 2**20, 2**20), jnp.uint8).block_until_ready()

    def batch_end(self, run):
        if self.turns.mode == "profile":
            jax.block_until_ready(run.state)
            jax.profiler.stop_trace()
            recording = shutil.move(next(run.folder.rglob("*.xplane.pb")), self.out / f"{self.name}.xplane.pb")
            print(f"{self.name}: the plan says {1000 * Costs(self.compiled).seconds(self.target):.0f} ms.", flush=True)
            print(f"{self.name}: its kernels take {longest_kernels(recording)}.", flush=True)
            sys.exit()
        self.turns.after_step(lambda: jax.block_until_ready(run.state))
        if self.turns.mode == "profile":
            peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
            sizes = format_bytes(peak) if peak else "unknown", format_bytes(compiled_bytes(self.compiled))
            print(f"{self.name}: the peak memory is {sizes[0]}; the plan says {sizes[1]}.", flush=True)
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0
            jax.profiler.start_trace(run.folder, profiler_options=options)


def longest_kernels(recording):
    times = collections.Counter()
    for plane in jax.profiler.ProfileData.from_file(str(recording)).planes:
        for event in (event for line in plane.lines for event in line.events):
            is_kernel = plane.name.startswith("/device:GPU") or jax.default_backend() == "cpu"
            if is_kernel and dict(event.stats).keys() & {"hlo_op", "kernel_details"}:
                times[re.sub(r"[._\d]+$", "", event.name)[:40]] += event.duration_ns / 1e6
    return ", ".join([f"{times.total():.1f} ms", *(f"{name} {each:.1f}" for name, each in times.most_common(6))])


def check_microbatching(tiny, folder):
    """The chosen size must run, and twice that size must not."""
    job = Transformer("gpt2", *((1, 32, 2, 128, 64, 64, 64) if tiny else (12, 768, 12, 3072, 50304, 1024, 512)), 1, 1)
    settings = config(job) | {"max_duration": "2ba", "memory_limit": "3MiB" if tiny else None, "scan_layers": True}
    result = jcomposer.train(settings, run_dir=f"{folder}/auto")
    step, stats = result.train_step, jax.devices()[0].memory_stats() or {}
    count, batch = step.job.microbatches, step.layout.as_put(step.job.batch)
    figures = {"the compiler's figure": compiled_bytes(step.trace(batch).lower().compile())}
    figures |= {"the real peak": stats.get("peak_bytes_in_use"), "the limit": stats.get("bytes_limit")}
    sizes = ", ".join(f"{name} {format_bytes(size)}" for name, size in figures.items() if size)
    print(f"Auto microbatching split {job.batch_size} rows in {count}, and they ran: {sizes}.", flush=True)
    del result
    if count < 2:
        sys.exit("The whole batch fits, so this checks nothing.")
    try:
        jcomposer.train(settings, run_dir=f"{folder}/double", microbatches=count // 2)
    except jcomposer.JComposerError as error:
        if "memory" not in str(error):
            raise
        print(f"Split in {count // 2}, they do not fit.")
    else:
        sys.exit(f"Split in {count // 2} they fit too, so it chose too small a size.")


if __name__ == "__main__":
    name, out, *tiny = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        if name == "microbatching":
            check_microbatching(tiny, folder)
        else:
            job = (TINY if tiny else JOBS)[name]
            timed = {
                "microbatches": job.microbatches,
                "callbacks": [TakeTurns(name, job, out)],
                "compile_cache": bool(tiny),
            }
            timed["fast_paths"] = not tiny  # a CPU's own are slow to compile, and a GPU does not take them
            jcomposer.train(config(job), run_dir=folder, **timed)
