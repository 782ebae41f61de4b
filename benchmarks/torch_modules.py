"""A run of a PyTorch module here, beside eager PyTorch, and beside the built-in model if there is one.

    python benchmarks/torch_modules.py [JOB...]

All sides run in one process, and take turns at a step. Inputs are synthetic. The start is the time that planning a run
takes, with an evaluator: for a module, that includes its exports and the comparison with PyTorch.
"""

import argparse
import statistics
import time

from jcomposer.trainer.process import keep_freed_memory

keep_freed_memory()

import jax  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
import transformers as hub  # noqa: E402

import jcomposer  # noqa: E402
from jcomposer.config.resolve import resolve  # noqa: E402
from jcomposer.trainer.plan import plan_run  # noqa: E402

ENCODER = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
DECODER = {"n_embd": 256, "n_layer": 4, "n_head": 4, "vocab_size": 2048}
RESNET = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}


def images(side):
    return {"pixel_values": torch.randn(32, 3, side, side), "labels": torch.arange(32) % 2}


def texts(rows):
    mask = torch.arange(128) < torch.randint(64, 129, (rows, 1))
    return {
        "input_ids": torch.randint(999, (rows, 128)),
        "attention_mask": mask.long(),
        "labels": torch.arange(rows) % 2,
    }


# Each gives the module, a batch, and the built-in model.
JOBS = {
    "cnn": lambda: (hub.ResNetForImageClassification(hub.ResNetConfig(**RESNET)), images(64), "resnet18"),
    "vit": lambda: (hub.ViTForImageClassification(hub.ViTConfig(image_size=128, **ENCODER)), images(128), None),
    "encoder": lambda: (
        hub.BertForSequenceClassification(hub.BertConfig(**ENCODER)),
        texts(16),
        {"bert_classification": ENCODER},
    ),
    "decoder": lambda: (
        hub.GPT2LMHeadModel(hub.GPT2Config(**DECODER)),
        dict.fromkeys(("input_ids", "labels"), torch.randint(999, (8, 256))),
        {"gpt2": DECODER},
    ),
    "bert": lambda: (hub.BertForSequenceClassification(hub.BertConfig()), texts(4), "bert_classification"),
}


def seconds(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def ours(model, data):
    """A function that takes a step, and the seconds of the start."""
    config = {"train_dataset": data, "val_dataset": data, "batch_size": len(data["labels"]), "max_duration": "100ba"}
    began = time.perf_counter()
    plan = plan_run(resolve(jcomposer.load(config | {"model": model, "optimizer": {"adamw": {"lr": 1e-4}}})), "run")
    start = time.perf_counter() - began
    state, batch = plan.step.init(0), jax.device_put(next(plan.loader.epoch()).batch)

    def step():
        nonlocal state
        state, _ = jax.block_until_ready(plan.step(state, batch))

    return step, start


def eager(module, batch):
    if "pixel_values" in batch:
        batch = batch | {"pixel_values": batch["pixel_values"].to(memory_format=torch.channels_last)}
        module = module.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(module.parameters(), 1e-4, fused=True)

    def step():
        optimizer.zero_grad()
        module(**batch).loss.backward()
        optimizer.step()

    return step


def measure(name, rounds=9):
    module, batch, built_in = JOBS[name]()
    data = {key: x.numpy() for key, x in batch.items()}
    for_flax = {key: np.moveaxis(x, 1, -1) if x.ndim == 4 else x for key, x in data.items()}
    native, native_start = ours(built_in, for_flax) if built_in else (None, 0)
    converted, start = ours(module, data)
    sides = [converted, eager(module, batch), *filter(None, [native])]
    _, *times = [list(map(seconds, sides)) for _ in range(rounds + 1)]
    own, *others = (statistics.median(side) for side in zip(*times, strict=True))
    against_native = f"{own / others[1]:.2f} | {start - native_start:.0f}" if native else " | "
    print(f"| {name} | {1e3 * own:.0f} | {others[0] / own:.2f} | {against_native} | {start:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    print("| Job | Step, ms | Speed-up over PyTorch | Time over the built-in's | Added to the start, s | Start, s |")
    print("|---|---|---|---|---|---|")
    for job in parser.parse_args().jobs:
        measure(job)
