"""`tune` on five jobs of four kinds, each with a budget of about ten of its runs.

    python benchmarks/tuning.py DATA [JOB...] [--out DIR]

DATA holds `mnist/`, `text/wikitext-2/`, `glue/SST-2/` and `cifar10/cifar-10-binary-subset.tar.gz`. The budget is
worked out from one run of the job as `tune`'s confirmation would run it, unless `--budget` gives it.
"""

import argparse
import dataclasses
import shutil
from pathlib import Path

import jcomposer
from jcomposer.compare.processes import Launch
from jcomposer.compare.trials import SETTINGS


def jobs(data, out):
    def both(name, **arguments):
        return {"train_dataset": {name: arguments}, "val_dataset": {name: arguments}}

    shutil.unpack_archive(data / "cifar10/cifar-10-binary-subset.tar.gz", out / "cifar10", filter="data")
    reviews = {"files": str(data / "glue/SST-2/train.tsv"), "text": "sentence", "label": "label", "val_fraction": 0.2}
    return {
        "arrays": both("mnist", datadir=str(data / "mnist"))
        | {"model": {"mlp": {"hidden": [512, 512]}}, "optimizer": "adam", "batch_size": 64, "max_duration": "10ep"},
        # The settings that nanoGPT's README gives for a CPU.
        "text": both("lm", files=str(data / "text/wikitext-2"), tokenizer="bytes", seq_len=64, val_fraction=0.1)
        | {"model": {"gpt2": {"n_layer": 4, "n_head": 4, "n_embd": 128, "n_positions": 64, "dropout": 0}}}
        | {"optimizer": {"adamw": {"lr": 1e-3, "betas": [0.9, 0.99], "weight_decay": 0.1}}, "grad_clip_norm": 1.0}
        | {"schedulers": [{"cosine_decay": {"t_warmup": "100ba", "alpha_f": 0.1}}], "eval_interval": "1dur"}
        | {"batch_size": 12, "max_duration": "2000ba"},
        "tuned_text": {"inherits": "gpt2_tiny", "datadir": str(data / "text/wikitext-2"), "max_duration": "1200ba"},
        "images": both("cifar10", datadir=str(out / "cifar10"))
        | {"model": "resnet20_cifar10", "batch_size": 64, "max_duration": "20ep", "schedulers": ["cosine_decay"]}
        | {"optimizer": {"sgd": {"lr": 0.1, "momentum": 0.9, "weight_decay": 5e-4}}},
        "pretrained": both("table", **reviews, limit=4000)
        | {"model": {"pretrained": {"name": "sentence-transformers/all-MiniLM-L6-v2"}}, "schedulers": ["linear"]}
        | {"optimizer": {"adamw": {"lr": 5e-5}}, "batch_size": 16, "max_duration": "3ep"},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=lambda path: Path(path).absolute())
    parser.add_argument("jobs", nargs="*", default=["arrays", "text", "tuned_text", "images", "pretrained"])
    parser.add_argument("--out", type=lambda path: Path(path).absolute(), default="runs/tuning")
    parser.add_argument("--budget")
    options = parser.parse_args()
    for name in options.jobs:
        job = jcomposer.load(jobs(options.data, options.out)[name])
        once = Launch(dataclasses.replace(job, **SETTINGS, run_name=name), options.out / f"{name}-once")
        tuned = jcomposer.tune(job, budget=options.budget or 10 * once.run().process, out=options.out / name)
        print(f"{name}: {tuned.summary}\n{tuned.changes}", flush=True)
