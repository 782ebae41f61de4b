"""Full-size jobs as XLA compiles them for H100s: memory, bytes sent, FLOPs and waits, for one GPU and one step.

    python benchmarks/compiled.py [JOB...]

It needs the extra cuda13, and no GPU or data. Nothing runs, so these are the compiler's figures.
"""

import argparse
import os

os.environ |= {"JAX_PLATFORMS": "cpu", "TF_CPP_MIN_LOG_LEVEL": "2"}

import numpy as np

import jcomposer

LLAMA_8B = {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
TWO_LAYERS = LLAMA_8B | {"num_hidden_layers": 2, "vocab_size": 8192}
FULL = {"activation_checkpointing": "full"}


def packed(model, rows=8, **settings):
    data = dict.fromkeys(["input_ids", "attention_mask", "segment_ids"], np.ones((rows, 8192), np.int32))
    config = {"model": model, "train_dataset": data, "batch_size": rows, "max_duration": "100ba"}
    return config | {"optimizer": "adamw", "grad_clip_norm": 1.0} | settings


def gpt2():
    rows = {"input_ids": np.ones((512, 1024), np.int32)}
    return jcomposer.load("gpt2_125m").to_dict() | {"train_dataset": rows, "val_dataset": None, "microbatch_size": 32}


JOBS = {
    "8b": lambda: (8, packed({"llama": LLAMA_8B})),
    "8b-full": lambda: (8, packed({"llama": LLAMA_8B}, **FULL)),
    "8b-fp8": lambda: (8, packed({"llama": LLAMA_8B}, precision="fp8", activation_checkpointing="dots")),
    "8b-lora": lambda: (1, packed({"llama": LLAMA_8B}, 1, methods=["lora"], memory_limit="20.5GiB")),
    "gpt2": lambda: (8, gpt2()),
    "adamw": lambda: (8, packed({"llama": TWO_LAYERS}, **FULL)),
    "muon": lambda: (8, packed({"llama": TWO_LAYERS}, optimizer="muon", **FULL)),
    "sequence": lambda: (8, packed({"llama": TWO_LAYERS}, 2, parallelism={"sequence": 4}, **FULL)),
    "tensor": lambda: (8, packed({"llama": TWO_LAYERS}, 2, parallelism={"tensor": 4}, **FULL)),
    "mixtral": lambda: (8, packed({"mixtral": TWO_LAYERS}, parallelism={"expert": 8}, **FULL)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    print("| Job | Recomputes | Peak, GiB | Sent, GiB | TFLOP | Fused attention | Host waits | Estimate, s |")
    print("|---|---|---|---|---|---|---|---|")
    for name in parser.parse_args().jobs:
        devices, config = JOBS[name]()
        plan = jcomposer.plan(config, devices, "h100")
        sizes = plan["peak_bytes"] / 2**30, plan["wire_bytes"] / 2**30, sum(plan["product_flops"].values()) / 1e12
        cells = [name, plan["activation_checkpointing"] or "nothing", *(f"{size:.2f}" for size in sizes)]
        cells += ["yes" if plan["fused_attention"] else "no", plan["host_waits"], f"{plan['step_seconds']:.2f}"]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
