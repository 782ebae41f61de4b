"""jcomposer's side of `speed.py`: the trainer, its evaluation, its step in a bare loop, or `generate`."""

import json
import sys
import tempfile
import time
from pathlib import Path

import jax
from flax import nnx
from turns import Turns
from workloads import GPT2, NEW_TOKENS, workload

import jcomposer


class OwnCNN(nnx.Module):
    """As a user would write it, with nothing of jcomposer's."""

    def __init__(self, rngs):
        self.first, self.second = nnx.Conv(3, 24, (5, 5), rngs=rngs), nnx.Conv(24, 50, (3, 3), rngs=rngs)
        self.norm, self.third = nnx.BatchNorm(50, rngs=rngs), nnx.Conv(50, 100, (3, 3), 2, padding=1, rngs=rngs)
        self.head = nnx.Linear(100, 10, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.first(x)), (2, 2), (2, 2))
        x = nnx.avg_pool(nnx.gelu(self.norm(self.second(x))), (2, 2), (2, 2))
        return self.head(nnx.relu(self.third(x)).mean((1, 2)))


def config(work, folder):
    adamw = {"optimizer": {"decoupled_adamw": {"lr": 1e-4}}}
    if work.model == "bert":
        rows = [f"{sentence}\t{index % 2}\n" for index, sentence in enumerate(work.sentences(16))]
        (folder / "train.tsv").write_text("".join(["sentence\tlabel\n", *rows]))
        data = {"glue": {"task": "sst2", "datadir": folder, "max_seq_length": work.shape[0]}}
        return adamw | {"model": {"pretrained": {"name": work.pretrained}}, "train_dataset": data}
    if work.model == "lora":
        (folder / "chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in work.chats()))
        data = {"lm": {"files": str(folder / "chats.jsonl"), "seq_len": work.shape[0], "pack": False, "buckets": 4}}
        lora = {"lora": {"r": 16, "lora_alpha": 32, "target_modules": ["q_proj", "v_proj"]}}
        return adamw | {"model": {"pretrained": {"name": work.pretrained}}, "train_dataset": data, "methods": [lora]}
    if work.model == "gpt2":
        own = {"gpt2": {**GPT2, "vocab_size": work.vocab_size, "dropout": work.dropout}}
        model = {"pretrained": {"name": work.pretrained, "dropout": work.dropout}} if work.pretrained else own
        return adamw | {"model": model, "train_dataset": {"input_ids": work.data()}}
    data, rows = work.data(), work.batch_size * work.steps_per_block
    return {
        "model": OwnCNN(nnx.Rngs(0)) if work.model == "own_cnn" else {work.model: {"num_classes": 10}},
        "task": "segmentation" if work.model == "unet" else "classification",
        "train_dataset": data,
        **(
            {} if work.model == "mlp" else {"val_dataset": tuple(x[:rows][::-1] for x in data), "eval_interval": "1dur"}
        ),
        "optimizer": {"decoupled_sgdw": {"lr": 0.01, "momentum": 0.9, "weight_decay": 1e-4}},
    }


class TakeTurns(jcomposer.Callback):
    """All modes share one process, since two processes that do the same differ by several percent."""

    def __init__(self, turns):
        self.turns, self.compiled = turns, None

    def batch_end(self, run):
        if self.turns.mode != "eval":
            self.turns.after_step(lambda: jax.block_until_ready(run.state))
        if self.turns.mode == "bare":
            self.compiled = self.compiled or run.train_step.trace(run.batch).lower().compile()
            state, batch = run.state, jax.device_put(run.batch)
            while self.turns.mode == "bare":
                state = self.compiled(state, batch)[0]
                self.turns.after_step(lambda state=state: jax.block_until_ready(state))
            run.adopt(state)
        if self.turns.mode == "eval":
            jax.block_until_ready(run.state)
            run.request_eval()

    def eval_before_all(self, run):
        self.turns.began = time.perf_counter()

    def eval_after_all(self, run):
        for _ in range(self.turns.block):
            self.turns.after_step()


def generate(work, turns):
    model, prompts = jcomposer.interop.from_pretrained(work.pretrained), work.data()[: work.batch_size]
    while True:
        turns.after_step(jcomposer.models.generate(model, prompts, max_new_tokens=NEW_TOKENS).block_until_ready)


if __name__ == "__main__":
    work = workload(sys.argv[1])
    turns = Turns(work)
    if work.model == "generate":
        generate(work, turns)
    with tempfile.TemporaryDirectory() as folder:
        jcomposer.train(
            config(work, Path(folder)),
            batch_size=work.batch_size,
            precision="bf16" if work.bf16 else "fp32",
            max_duration="1e9ba",
            callbacks=[TakeTurns(turns)],
            # Like its peers, it neither draws a bar nor saves.
            **{"run_dir": f"{folder}/run", "loggers": [], "save_interval": None},
        )
