"""Installs the package as users do, and runs a job outside the checkout. It needs uv and a package index.

    python tests/installs.py [--python 3.11 3.12] [--lowest] [EXTRA ...]

The last commit is installed from its wheel, bare and with each extra alone, and from its git URL.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
TRAIN = "jcomposer train digits max_duration=3ba run_name=a --methods mixup"
# What each extra is for. The clients of stores and trackers are only loaded here, and work under `make test-slow`.
JOBS = {
    "bare": [TRAIN, "jcomposer export runs/a model.safetensors", "jcomposer report runs/a"],
    "torch": [TRAIN, "jcomposer export runs/a model.pt"],
    "onnx": [TRAIN, "jcomposer export runs/a model.onnx"],
    "archives": [f"{TRAIN} save_filename=a.tar.zst", "python -c 'import lz4.frame'"],
    "tensorboard": [f"{TRAIN} loggers=[tensorboard]"],
}
CLIENTS = {
    "cuda12": "jax_plugins.xla_cuda12",
    "cuda13": "jax_plugins.xla_cuda13",
    "text": "tokenizers, huggingface_hub, pyarrow.parquet",
    "streaming": "pyarrow, xxhash",
    "s3": "s3fs",
    "gcs": "gcsfs",
    "azure": "adlfs",
    "oci": "ocifs",
    "databricks": "databricks.sdk",
    "wandb": "wandb",
    "mlflow": "mlflow",
    "neptune": "neptune",
    "comet": "comet_ml",
    "slack": "slack_sdk",
    "nvml": "pynvml",
    "medical": "nibabel, scipy.ndimage",
}
JOBS |= {extra: [TRAIN, f"python -c 'import jcomposer.trainer, {client}'"] for extra, client in CLIENTS.items()}
JOBS["git"] = JOBS["bare"]
NO_TELEMETRY = {
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "NO_GCE_CHECK": "true",
}


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, **options)


def install(job, wheel, venv, lowest):
    """Leaves nothing in `venv` that this extra does not ask for."""
    into, extras = ["uv", "pip", "install", "--python", venv], [job] if job in EXTRAS else []
    if job == "git":
        run(*into, "--exact", "--reinstall-package", "jcomposer", f"git+{ROOT.as_uri()}")
    elif lowest:
        wanted = ["-r", ROOT / "pyproject.toml", *(f"--extra={extra}" for extra in extras)]
        run(*into, "--exact", "--upgrade", "--resolution=lowest-direct", *wanted)
        run(*into, "--no-deps", wheel)
    else:
        run(*into, "--exact", "--upgrade", f"{wheel}[{','.join(extras)}]")


def works(job, wheel, venv, lowest):
    variables = {"PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}", "XDG_CACHE_HOME": str(venv / "cache")}
    try:
        install(job, wheel, venv, lowest)
        with tempfile.TemporaryDirectory() as folder:
            for line in JOBS[job]:
                run(*shlex.split(line), cwd=folder, env=os.environ | NO_TELEMETRY | variables)
    except subprocess.CalledProcessError as error:
        print(shlex.join(error.cmd), error.stderr[-2000:], sep="\n")
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("jobs", nargs="*", metavar="EXTRA", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--python", nargs="+", default=["3.11", "3.12"])
    parser.add_argument("--lowest", action="store_true", help="take the oldest release that each bound allows")
    args, failures = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as name:
        run("git", "clone", ROOT, source := Path(name, "source"))  # so that only what is committed gets in
        run("uv", "build", "--out-dir", name, source)
        (wheel,) = Path(name).glob("*.whl")
        for index, python in enumerate(args.python):
            run("uv", "venv", "--python", python, venv := Path(name, f"venv{index}"))
            for job in args.jobs:
                failures += not (is_well := works(job, wheel, venv, args.lowest))
                print(f"{python} {job}: {'works' if is_well else 'FAILS'}", flush=True)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
