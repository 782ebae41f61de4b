"""Which platform JAX starts, and faults of an installation that would show only as a slow run or an obscure error."""

import importlib.metadata
import os
import re
from pathlib import Path

import jax
from jax._src.xla_bridge import backends_are_initialized

from ..utils.errors import warn
from .gpus import ask_driver

__all__ = ["has_nvidia_driver", "may_use_gpus", "stay_on_the_cpu", "warn_of_a_hidden_gpu", "warn_of_mixed_wheels"]

_DRIVER = Path("/dev/nvidiactl")
_SHARE_THEIR_FILES = ("cudnn", "nccl")  # both CUDA versions' wheels unpack to the same paths
_CUDA_13_NEEDS = (7, 5), (580,)  # compute capability, and driver

_has_hidden_the_gpus = False


def has_nvidia_driver() -> bool:
    """Told without starting JAX."""
    return _DRIVER.exists() or (_DRIVER.with_name("dxg").exists() and bool(ask_driver("index")))  # WSL's, of any make


def may_use_gpus() -> bool:
    return not _chosen_platforms().startswith("cpu") and has_nvidia_driver()


def stay_on_the_cpu() -> None:
    """Keeps JAX from starting a GPU, on which it would make every key, and so reserve most of the memory."""
    global _has_hidden_the_gpus
    if not backends_are_initialized():
        _has_hidden_the_gpus |= may_use_gpus()
        jax.config.update("jax_platforms", "cpu")


def warn_of_mixed_wheels() -> None:
    if has_nvidia_driver():
        for library in _SHARE_THEIR_FILES:
            if all(_is_installed(f"nvidia-{library}-cu{version}") for version in (12, 13)):
                warn(
                    f"nvidia-{library}-cu12 and -cu13 are both installed, and overwrite each other. Make a new "
                    "environment with jcomposer[cuda13], or with jcomposer[cuda12] and PyTorch's CPU build."
                )
                return


def warn_of_a_hidden_gpu(*, is_asked_for: bool = False) -> None:
    """Unless the user hid it. A config that was written for a GPU still runs without one."""
    sees_none = re.fullmatch(r"\s*(-.*)?", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    if _has_hidden_the_gpus:
        warn("An earlier device: cpu has kept JAX off the GPUs, so this runs on the CPU too. Start a new process.")
    elif is_asked_for and (backend := jax.default_backend()) != "gpu":
        warn(
            f"device is gpu, but JAX sees none, so this runs on the {backend.upper()}. "
            f"If there is one, run: {_install_advice()}"
        )
    elif not sees_none and may_use_gpus() and jax.default_backend() == "cpu":
        warn(
            "This machine has an NVIDIA driver, but JAX sees no GPU, so this runs on the CPU. "
            f"Run: {_install_advice()}. To silence this, set device: cpu."
        )


def _install_advice() -> str:
    cards = ask_driver("compute_cap", "driver_version")
    versions = [[tuple(map(int, re.findall(r"\d+", field))) for field in card] for card in cards]
    if not versions:
        return "pip install 'jcomposer[cuda13]' (or cuda12, for a driver older than 580 or a card older than Turing)"
    is_new = all(has >= needs for card in versions for has, needs in zip(card, _CUDA_13_NEEDS, strict=False))
    return f"pip install 'jcomposer[cuda{13 if is_new else 12}]'"


def _chosen_platforms() -> str:
    return jax.config.values["jax_platforms"] or ""


def _is_installed(package: str) -> bool:
    return next(iter(importlib.metadata.distributions(name=package)), None) is not None
