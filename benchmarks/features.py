"""The seconds of each feature beside training, on a small and a large input, as a command and from Python.

python benchmarks/features.py TEXT_FILE [FEATURE...]

A command's time is that of its whole process. A call's is taken in this one, after the imports. Each side starts with
empty caches of its own, so the large input may find programs that the small one compiled.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch  # noqa: F401  (so that no call is charged for it)
from PIL import Image

import jcomposer.trainer
from jcomposer import interop, report
from jcomposer.data import LM

GPT2, RESNET = "distilbert/distilgpt2", "timm/resnet18.a1_in1k"


def flags(settings):
    return [f"{key}={json.dumps(value)}" for key, value in settings.items()]


def write_photos(folder, count):
    noise = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
    photo = Image.fromarray(noise).resize((500, 375))
    for number in range(count):
        (home := Path(folder, "train", str(number % 10))).mkdir(parents=True, exist_ok=True)
        photo.save(home / f"{number}.jpg")
    return folder


def write_text(text, size):
    (file := Path(f"{size}.txt")).write_text((text * (1 + size // len(text)))[:size])
    return str(file)


def tokenising(text):
    for megabytes in (1, 10):
        data = {"files": write_text(text, megabytes * 10**6), "tokenizer": GPT2, "seq_len": 128}
        command = ["plan", "gpt2_tiny", *flags({"train_dataset": {"lm": data}, "val_dataset": None})]
        yield f"{megabytes} MB", command, lambda data=data: LM(**data).read(True).known()


def images(text):
    for count in (100, 3000):
        data = {"image_folder": {"datadir": write_photos(f"photos{count}", count), "crop_size": 64}}
        job = {"train_dataset": data, "val_dataset": None, "max_duration": "1ep", "loggers": []}
        command = ["train", "digits", *flags(job)]
        yield f"{count:,} photos", command, lambda job=job: jcomposer.train("digits", restart=True, **job)


def icl(text):
    words = text.split()
    for count in (4, 60):
        with Path(file := f"questions{count}.jsonl").open("w") as lines:
            for at in range(0, 60 * count, 60):
                query, choices = " ".join(words[at + 4 : at + 24 + at % 29]), words[at : at + 2]
                print(json.dumps({"query": query, "choices": choices, "gold": 0}), file=lines)
        job = {"val_dataset": {"icl": {"dataset_uri": file}}}
        yield f"{count} questions", ["eval", GPT2, *flags(job)], lambda job=job: jcomposer.evaluate(GPT2, **job)


def export(text):
    job = {"val_dataset": None, "max_duration": "1ba", "batch_size": 1, "optimizer": {"sgd": {"lr": 0.01}}}
    job |= {"train_dataset": {"lm": {"files": write_text(text, 1000), "seq_len": 8}}, "schedulers": []}
    for label, changes in {"0.8M weights": {}, "82M weights": {"model": {"pretrained": {"name": GPT2}}}}.items():
        run = jcomposer.train("gpt2_tiny", **job, **changes, loggers=[]).run_dir
        yield label, ["export", run, "out.safetensors"], lambda run=run: interop.export(run, "out.safetensors")


def importing(text):
    """The command also scores a few examples, as none does less with a model."""
    photos = {"image_folder": {"datadir": write_photos("few", 2), "split": "train", "class_index": {"0": 0, "1": 999}}}
    tokens = {"lm": {"files": write_text(text, 30), "seq_len": 32}}
    for label, name, data in (("12M weights", RESNET, photos), ("82M weights", GPT2, tokens)):
        yield label, ["eval", name, *flags({"val_dataset": data})], lambda name=name: interop.from_pretrained(name)


def reporting(text):
    source = jcomposer.train("digits", max_duration="1ba", loggers=[]).run_dir
    row = json.loads((source / "metrics.jsonl").read_text().partition("\n")[0])
    for runs, steps in ((1, 1000), (30, 10_000)):
        lines = "".join(json.dumps(row | {"step": n, "loss/train/total": 1 / n}) + "\n" for n in range(1, steps + 1))
        for run in range(runs):
            (folder := Path(top := f"report{runs}", str(run))).mkdir(parents=True)
            (folder / "config.yaml").write_text((source / "config.yaml").read_text())
            (folder / "metrics.jsonl").write_text(lines)

        def call(top=top):
            report.write_page(Path("report.html"), "Runs", report.sections(report.read_runs([top])))

        yield f"{runs} x {steps:,} steps", ["report", top], call


FEATURES = {"tokenising": tokenising, "images": images, "icl": icl, "export": export}
FEATURES |= {"import": importing, "report": reporting}


def timed(function, *args, **options):
    began, used = time.perf_counter(), sum(os.times()[:4])
    function(*args, **options)
    return f"{time.perf_counter() - began:.1f} ({sum(os.times()[:4]) - used:.1f})"


def main(path, *names):
    text = Path(path).read_text()
    os.environ.setdefault(
        "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface").expanduser())
    )
    for name in (GPT2, RESNET):
        interop.formats.fetch(name)
    print("| Feature | Input | Command, s (CPU s) | Python, s (CPU s) |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        env = os.environ | {"XDG_CACHE_HOME": f"{folder}/commands"}
        os.environ["XDG_CACHE_HOME"] = f"{folder}/calls"
        for name in names or FEATURES:
            for label, words, call in FEATURES[name](text):
                command = [sys.executable, "-m", "jcomposer", *words]
                seconds = timed(subprocess.run, command, env=env, stdout=sys.stderr, check=True), timed(call)
                print(f"| {name} | {label} | {' | '.join(seconds)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
