"""The tutorials' jobs beside transformers' Trainer and TRL, each as a whole process with an empty compile cache.

    python benchmarks/fine_tuning.py PYTHON_WITH_TRL DATA [JOB...] [--rows N] [--rounds N]

DATA holds `glue/SST-2/train.tsv` and `icl/piqa.jsonl`, of which the reviews, chats and pairs are made. Both sides train
the same weights on the same rows for as many epochs, evaluate after each, and save. The peers batch rows by length
where they can. `python benchmarks/fine_tuning.py --steps` times what freezing and a teacher do to a step.
"""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA = {"r": 16, "lora_alpha": 32, "target_modules": ["q_proj", "v_proj"]}
REVIEWS = {"rows": 2000, "epochs": 2, "batch": 16, "lr": 5e-5}
JOBS = {
    "reviews": {"model": "distilbert/distilbert-base-uncased", **REVIEWS},
    "reviews_minilm": {"model": "sentence-transformers/all-MiniLM-L6-v2", **REVIEWS},
    "chats": {"model": CHAT, "rows": 360, "epochs": 2, "batch": 4, "lr": 5e-4},
    "pairs": {"model": CHAT, "rows": 180, "epochs": 1, "batch": 4, "lr": 1e-4},
}
CHATS_IN_A_ROW = 3  # of 256 tokens, as jcomposer packs them


def write_data(job, data, rows):
    if job.startswith("reviews"):
        found = [line.split("\t") for line in (data / "glue/SST-2/train.tsv").read_text().splitlines()[1:]]
    else:
        found = [json.loads(line) for line in (data / "icl/piqa.jsonl").read_text().splitlines()]
    found = [found[index % len(found)] for index in range(rows)]
    for name, part in {"val": found[: rows // 10], "train": found[rows // 10 :]}.items():
        if job.startswith("reviews"):
            with Path(f"{name}.csv").open("w", newline="") as file:
                csv.writer(file).writerows([("review", "label"), *part])
            continue
        with Path(f"{name}.jsonl").open("w") as file:
            for row in part:
                chosen, rejected = ([turn("assistant", row["choices"][x])] for x in (row["gold"], 1 - row["gold"]))
                replies = {"completion": chosen} if job == "chats" else {"chosen": chosen, "rejected": rejected}
                print(json.dumps({"prompt": [turn("user", row["query"])], **replies}), file=file)


def turn(role, content):
    return {"role": role, "content": content.strip()}


def our_config(job):
    def dataset(name):
        return {
            "reviews": {"table": {"files": f"{name}.csv", "text": "review", "label": "label"}},
            "chats": {"lm": {"files": f"{name}.jsonl", "seq_len": 256}},
            "pairs": {"preference": {"files": f"{name}.jsonl"}},
        }[job.partition("_")[0]]

    settings = JOBS[job]
    return {
        "model": {"pretrained": {"name": settings["model"]}},
        "train_dataset": dataset("train"),
        "val_dataset": dataset("val"),
        "methods": [] if job.startswith("reviews") else [{"lora": LORA}],
        "optimizer": {"adamw": {"lr": settings["lr"]}},
        "schedulers": ["linear_decay"],
        "batch_size": settings["batch"],
        "max_duration": f"{settings['epochs']}ep",
        "run_dir": "ours",
    }


def peer(job):
    import datasets
    import transformers

    settings = JOBS[job]
    rows = settings["batch"] * (CHATS_IN_A_ROW if job == "chats" else 1)
    arguments = {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows, "max_grad_norm": 0}
    arguments |= {"num_train_epochs": settings["epochs"], "learning_rate": settings["lr"], "report_to": []}
    arguments |= {"eval_strategy": "epoch", "save_strategy": "epoch", "use_cpu": True, "bf16": False}
    arguments |= {"output_dir": "theirs", "gradient_checkpointing": False}
    arguments |= {} if job == "pairs" else {"train_sampling_strategy": "group_by_length"}
    name = settings["model"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if job.startswith("reviews"):
        parts = (datasets.Dataset.from_csv(f"{part}.csv", cache_dir="cache") for part in ("train", "val"))
        train, val = (part.map(lambda x: tokenizer(x["review"], truncation=True), batched=True) for part in parts)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
        kind, options = transformers.Trainer, {"args": transformers.TrainingArguments(**arguments)}
    else:
        import peft
        import trl

        train, val = (datasets.Dataset.from_json(f"{part}.jsonl", cache_dir="cache") for part in ("train", "val"))
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        kind, config = (trl.SFTTrainer, trl.SFTConfig) if job == "chats" else (trl.DPOTrainer, trl.DPOConfig)
        options = {"args": config(**arguments), "peft_config": peft.LoraConfig(task_type="CAUSAL_LM", **LORA)}
    trainer = kind(model, train_dataset=train, eval_dataset=val, processing_class=tokenizer, **options)
    trainer.train()
    Path("theirs/loss").write_text(str([x["eval_loss"] for x in trainer.state.log_history if "eval_loss" in x][-1]))


def steps(rounds=9):
    from jcomposer.trainer.process import keep_freed_memory

    keep_freed_memory()
    import jax
    import numpy as np
    import optax
    from flax import nnx

    from jcomposer import make_step, models

    model, batch = (
        models.resnet18(num_classes=10, rngs=nnx.Rngs(0)),
        (np.ones((32, 64, 64, 3), "f"), np.arange(32) % 10),
    )
    frozen, taught = {"weights": ["conv1", "bn1", "layer[1-3]"]}, {"teacher": model}
    variants = {"plain": [], "freeze": [{"freeze": frozen}], "distillation": [{"distillation": taught}]}
    sides = {name: make_step(model, models.Classification(), optax.adamw(1e-4), x) for name, x in variants.items()}
    times = {name: [] for name in sides}
    for _ in range(rounds + 1):
        for name, (step, state) in sides.items():
            began = time.perf_counter()
            sides[name] = step, jax.block_until_ready(step(state, batch))[0]
            times[name].append(time.perf_counter() - began)
    for name, own in times.items():
        print(f"{name}: {statistics.median(np.divide(own, times['plain'])[1:]):.2f} of the plain step's time")


def timed(command):
    began, cache = time.perf_counter(), {"XDG_CACHE_HOME": str(Path("cache").absolute())}
    hub = {"HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))}
    with Path("output.txt").open("a") as log:
        if subprocess.run(command, stdout=log, stderr=log, env=os.environ | hub | cache).returncode:
            sys.exit(Path("output.txt").read_text()[-3000:])
    return time.perf_counter() - began


def one_round(job, python, data, rows):
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_data(job, data, rows)
        Path("job.yaml").write_text(json.dumps(our_config(job)))
        theirs = timed([python, __file__, "--peer", job])
        ours = timed([sys.executable, "-m", "jcomposer", "train", "job.yaml"])
        logged = [json.loads(line) for line in Path("ours/metrics.jsonl").read_text().splitlines()]
        loss = [line["loss/eval/total"] for line in logged if "loss/eval/total" in line][-1]
        print(job, Path("ours/logs/time.json").read_text(), file=sys.stderr)
        return ours, theirs, theirs / ours, loss, float(Path("theirs/loss").read_text())


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peer"]:
        sys.exit(peer(sys.argv[2]))
    if sys.argv[1:] == ["--steps"]:
        sys.exit(steps())
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("python", type=lambda path: str(Path(path).absolute()))
    parser.add_argument("data", type=lambda path: Path(path).absolute())
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--rows", type=int)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    print("| Job | Rows | Ours, s | Theirs, s | Speed-up | Our held-out loss | Theirs |\n" + "|---" * 7 + "|")
    for job in options.jobs:
        rows = options.rows or JOBS[job]["rows"]
        rounds = [one_round(job, options.python, options.data, rows) for _ in range(options.rounds)]
        figures = map(statistics.median, zip(*rounds, strict=True))
        print("| {} | {:,} | {:.0f} | {:.0f} | {:.2f} | {:.3f} | {:.3f} |".format(job, rows, *figures), flush=True)
