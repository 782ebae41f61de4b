"""A training step of a PyTorch module here, beside the same module in eager PyTorch, and what converting it costs.

    python benchmarks/torch_modules.py [JOB...]

Both sides run in one process, and take turns. Inputs are synthetic.
"""

import argparse
import statistics
import time

from jcomposer.trainer.process import keep_freed_memory

keep_freed_memory()

import jax  # noqa: E402
import optax  # noqa: E402
import torch  # noqa: E402
import transformers as hub  # noqa: E402

import jcomposer  # noqa: E402

ENCODER = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
JOBS = {
    "cnn": lambda: (
        hub.ResNetForImageClassification(
            hub.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
        ),
        torch.randn(32, 3, 64, 64),
    ),
    "vit": lambda: (
        hub.ViTForImageClassification(hub.ViTConfig(image_size=128, **ENCODER)),
        torch.randn(32, 3, 128, 128),
    ),
    "encoder": lambda: (hub.BertForSequenceClassification(hub.BertConfig(**ENCODER)), torch.randint(999, (16, 128))),
    "bert": lambda: (hub.BertForSequenceClassification(hub.BertConfig()), torch.randint(999, (4, 128))),
}


def seconds(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def measure(name, rounds=7):
    module, x = JOBS[name]()
    y, began = torch.arange(len(x)) % 2, time.perf_counter()
    model = jcomposer.interop.from_torch_module(module, x[:4])
    converting = time.perf_counter() - began
    step, state = jcomposer.make_step(model, jcomposer.models.Classification(), optax.adamw(1e-4))
    batch = x.numpy(), y.numpy()
    if x.ndim == 4:
        module, x = module.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(module.parameters(), 1e-4, fused=True)

    def ours():
        nonlocal state
        state, _ = jax.block_until_ready(step(state, batch))

    def theirs():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(x).logits, y).backward()
        optimizer.step()

    (first, _), *times = [(seconds(ours), seconds(theirs)) for _ in range(rounds + 1)]
    ours_ms, theirs_ms = (1e3 * statistics.median(side) for side in zip(*times, strict=True))
    print(
        f"| {name} | {converting:.0f} | {first:.0f} | {ours_ms:.0f} | {theirs_ms:.0f} | {theirs_ms / ours_ms:.2f} |",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    print("| Job | Conversion and check, s | First step, s | Step, ms | PyTorch's, ms | Speed-up |")
    print("|---|---|---|---|---|---|")
    for job in parser.parse_args().jobs:
        measure(job)
