"""GPUs that XLA compiles for although the machine has none. All that this needs of JAX's insides is here."""

import contextlib
import importlib.metadata
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental import topologies

from ..utils.errors import JComposerError, suggest

__all__ = ["TARGETS", "WITHOUT_A_DEVICE", "Target", "simulated"]


@dataclass(frozen=True)
class Target:
    """A GPU, by NVIDIA's data sheet. Rates are a second, and `link` is what NVLink sends in one direction."""

    kind: str
    capability: int  # the major number
    cores: int
    shared_memory: int  # of a core, in KiB
    memory: int  # in MiB, as the driver gives it
    bandwidth: float
    link: float
    flops: float  # of dense products in 16 bits


TARGETS = {
    "a100": Target("NVIDIA A100-SXM4-80GB", 8, 108, 164, 81920, 2.039e12, 300e9, 312e12),
    "h100": Target("NVIDIA H100 80GB HBM3", 9, 132, 228, 81559, 3.35e12, 450e9, 989e12),
    "h200": Target("NVIDIA H200", 9, 132, 228, 143771, 4.8e12, 450e9, 989e12),
}

# By default, XLA runs something on the device for each of these.
WITHOUT_A_DEVICE = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_cub_radix_sort": False,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_mock_custom_calls": True,
}
_BRIDGE = "jax._src.xla_bridge"
_CUDNN = "jax._src.cudnn.fused_attention_stablehlo"


@contextlib.contextmanager
def simulated(name: str, count: int) -> Iterator[list[Any]]:
    """`count` devices that compile programs and cannot run them."""
    from unittest import mock

    if name not in TARGETS:
        raise JComposerError(f"The target {name!r} is unknown. {suggest(name, TARGETS)}")
    plugins = [
        each for each in importlib.metadata.entry_points(group="jax_plugins") if each.name.startswith("xla_cuda")
    ]
    if not plugins:
        raise JComposerError("A target needs XLA's GPU compiler, on Linux. Run: pip install 'jcomposer[cuda13]'")
    target = TARGETS[name]
    with contextlib.ExitStack() as stack:
        try:
            with mock.patch.object(logging.getLogger(_BRIDGE), "disabled", True):  # it logs that it found no GPU
                jax.devices()
            if "cuda" not in importlib.import_module(_BRIDGE)._topology_factories:
                with mock.patch.dict(os.environ, JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1"):
                    plugins[0].load().initialize()
            devices = _devices(target, f"1x1x{count}")
            for path, answer in _answers_for_the_driver(target).items():
                stack.enter_context(mock.patch(path, answer))
        except (AttributeError, ImportError, RuntimeError, TypeError, ValueError) as error:
            raise JComposerError(
                f"JAX {jax.__version__} cannot compile for a GPU without one. Plan with JAX 0.10.2 to 0.12.1."
            ) from error
        yield devices


def _devices(target: Target, topology: str) -> list[Any]:
    features = "feature_extension: ACCELERATED_FEATURES" if target.capability >= 9 else ""
    config = f"""
        platform_name: "CUDA" device_description_str: "{target.kind}"
        dnn_version_info {{ major: 9 minor: 12 }} runtime_version {{ major: 13 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {target.capability} {features} }}
          core_count: {target.cores} fpus_per_core: {128 if target.capability >= 9 else 64}
          clock_rate_ghz: {1.98 if target.capability >= 9 else 1.41}
          device_memory_size: {target.memory << 20} memory_bandwidth: {int(target.bandwidth)} l2_cache_size: {40 << 20}
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
          thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
          block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
          shared_memory_per_block: {48 << 10} shared_memory_per_core: {target.shared_memory << 10}
          shared_memory_per_block_optin: {(target.shared_memory - 1) << 10}
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          device_interconnect_info {{ active_links: {int(target.link / 25e9)} }}
          driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
          dnn_version: "9.12.0"
        }}"""
    return topologies.get_topology_desc(platform="cuda", target_config=config, topology=topology).devices


def _answers_for_the_driver(target: Target) -> dict[str, Any]:
    answers: dict[str, Any] = {
        f"{_CUDNN}.check_cudnn_version": lambda: 91200,
        f"{_CUDNN}.check_compute_capability": lambda least: float(least) <= target.capability,
        f"{_CUDNN}.is_cuda_compute_capability_equal": lambda other: float(other) == target.capability,
    }
    if jax.__version_info__ >= (0, 12):
        # This XLA has cuDNN plan each attention, which needs a driver. Under another name the call is left alone.
        names = importlib.import_module(_CUDNN)._custom_name_maps
        answers[f"{_CUDNN}._custom_name_maps"] = {key: name.removeprefix("__") for key, name in names.items()}
        answers["jax._src.gpu_info.get_device_kind"] = lambda: target.kind
    return answers
