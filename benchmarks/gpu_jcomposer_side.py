"""jcomposer's side of `gpu.py`: the trainer, with its batches coming from the host."""

import json
import sys
import tempfile

import jax
from gpu_jobs import JOBS, TINY, ResNet50, Transformer
from turns import Turns

import jcomposer
from jcomposer.callbacks.speed_monitor import peak_flops
from jcomposer.parallel.memory import compiled_bytes
from jcomposer.utils.errors import format_bytes


def config(job):
    shared = {"batch_size": job.batch_size, "parallelism": {"fsdp": 1}, "loggers": [], "save_interval": None}
    if isinstance(job, ResNet50):
        model, optimizer = {"resnet50": {"num_classes": 1000}}, {"sgd": {"lr": 0.01, "momentum": 0.9}}
        return shared | {"model": model, "train_dataset": job.data(), "optimizer": optimizer}
    names = {
        "gpt2": ("n_layer", "n_embd", "n_head", "n_inner", "n_positions"),
        "llama": (
            "num_hidden_layers",
            "hidden_size",
            "num_attention_heads",
            "intermediate_size",
            "max_position_embeddings",
        ),
    }
    sizes = dict(zip(names[job.family], (job.layers, job.width, job.heads, job.inner, job.length), strict=True))
    model = {job.family: sizes | {"vocab_size": job.vocab_size} | ({"dropout": 0.0} if job.family == "gpt2" else {})}
    shared["scan_layers"] = job.family == "llama"
    return shared | {"model": model, "train_dataset": {"input_ids": job.data()}, "optimizer": {"adamw": {"lr": 1e-4}}}


class TakeTurns(jcomposer.Callback):
    def __init__(self, job):
        self.turns = Turns(job)

    def batch_end(self, run):
        kind = jax.devices()[0].device_kind
        facts = {"parameters": sum(x.size for x in run.state.params.values()), "device": kind}
        facts["peak"] = peak_flops(kind, run.train_step.job.precision)
        self.turns.after_step(lambda: jax.block_until_ready(run.state), json.dumps(facts))


def check_microbatching(tiny, folder):
    """The chosen size must run, and twice that size must not."""
    job = Transformer("gpt2", *((1, 32, 2, 128, 64, 64, 64) if tiny else (12, 768, 12, 3072, 50304, 1024, 512)), 1, 1)
    settings = config(job) | {"max_duration": "2ba", "memory_limit": "3MiB" if tiny else None}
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
    name, tiny = sys.argv[1], "tiny" in sys.argv
    if not tiny and jax.default_backend() != "gpu":
        sys.exit("JAX sees no GPU. Pass --tiny to try the benchmark on a CPU.")
    with tempfile.TemporaryDirectory() as folder:
        if name == "microbatching":
            check_microbatching(tiny, folder)
        else:
            job = (TINY if tiny else JOBS)[name]
            timed = {"microbatches": job.microbatches, "callbacks": [TakeTurns(job)], "compile_cache": tiny}
            timed["fast_paths"] = not tiny  # a CPU's own are slow to compile, and a GPU does not take them
            jcomposer.train(config(job), max_duration="1e9ba", run_dir=folder, **timed)
