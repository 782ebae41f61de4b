import os

import jax
import pytest
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

from jcomposer import JComposerError, JComposerWarning
from jcomposer.parallel import cuda, gpus, memory
from jcomposer.parallel.mesh import devices_of
from tests.support import finish, python


@pytest.fixture(autouse=True)
def _with_a_driver(monkeypatch, tmp_path):
    monkeypatch.setattr(cuda, "_DRIVER", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_wheels_that_overwrite_each_other_are_named(monkeypatch, tmp_path, recwarn):
    for version in (13, 12):
        devices_of("auto")
        assert not recwarn
        (folder := tmp_path / str(version) / f"nvidia_nccl_cu{version}-2.0.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: nvidia-nccl-cu{version}\nVersion: 2.0\n")
        monkeypatch.syspath_prepend(folder.parent)
    with pytest.warns(JComposerWarning, match="nvidia-nccl-cu12 and -cu13"):
        devices_of("auto")


@pytest.mark.parametrize(
    ("platforms", "visible", "device", "warns"),
    [
        *((None, visible, "auto", visible == "0,1") for visible in ("0,1", "", "-1")),
        ("cpu", "0", "auto", False),
        (None, "0", "cpu", False),
    ],
)
def test_a_gpu_that_jax_cannot_see_is_warned_of_unless_the_user_hid_it(
    platforms, visible, device, warns, monkeypatch, recwarn
):
    jax.devices()  # before the setting changes
    monkeypatch.setattr(cuda, "_chosen_platforms", lambda: platforms or "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    devices_of(device)
    assert ["JAX sees no GPU" in str(warning.message) for warning in recwarn] == [True] * warns


@pytest.fixture
def smi(monkeypatch, tmp_path):
    """Makes `nvidia-smi` print these lines."""

    def answering(*lines):
        (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in lines))
        program.chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    return answering


@pytest.mark.parametrize(
    ("cards", "extra"),
    [
        (["7.5, 580.65.06"], "cuda13"),
        (["12.0, 590.44"], "cuda13"),
        (["7.0, 580.65.06"], "cuda12"),
        (["9.0, 570.86.15"], "cuda12"),
        (["8.0, 580.1", "6.1, 580.1"], "cuda12"),
    ],
)
def test_the_extra_that_is_advised_suits_the_driver_and_every_card(cards, extra, smi):
    smi(*cards)
    with pytest.warns(JComposerWarning, match=rf"jcomposer\[{extra}\]'$"):
        devices_of("gpu")


def test_under_wsl_the_driver_is_asked(monkeypatch, tmp_path, smi):
    monkeypatch.setattr(cuda, "_DRIVER", tmp_path / "nvidiactl")
    (tmp_path / "dxg").touch()
    smi()  # a GPU of another make
    assert not cuda.has_nvidia_driver()
    smi("0", "1")
    assert cuda.has_nvidia_driver()
    assert gpus.visible_gpus({}, tmp_path) == ["0", "1"]


@pytest.mark.long
def test_device_cpu_starts_no_other_platform():
    script = """
import jax, jcomposer
from jax._src.xla_bridge import register_backend_factory
from jcomposer.trainer.process import set_up_process
register_backend_factory("stand_in", lambda: exit(3), priority=500)
set_up_process(jcomposer.load({"device": "cpu"}))
jax.random.key(0)
"""
    finish(python("-c", script, variables={"JAX_PLATFORMS": ""}))


def test_gpus_that_several_processes_see_are_dealt_out():
    near, far = list("abcd"), list("efgh")
    seen = [near, far, near[::-1], far, ["i"], []]
    assert ["".join(gpus.own_gpus(seen, rank)) for rank in range(6)] == ["ab", "ef", "cd", "gh", "i", ""]
    with pytest.raises(JComposerError, match=r"processes \[0, 1, 2\] see the same 2 GPU"):
        gpus.own_gpus([["a", "b"]] * 3, 0)
    with pytest.raises(JComposerError, match="0 and 1 share only some"):
        gpus.own_gpus([["a", "b"], ["b", "c"]], 0)


def test_processes_that_are_granted_other_gpus_each_have_a_first(monkeypatch, tmp_path):
    def names(granted, visible):
        (dev := tmp_path / granted).mkdir()
        for number in granted:
            (dev / f"nvidia{number}").touch()
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return gpus.name_gpus(dev)

    assert names("0", "0") != names("1", "0") == names("01", "1")


@pytest.fixture
def environ(monkeypatch):
    """As before JAX has started, on a host with 1,000 GiB and four GPUs."""
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": "0,1,2,3"})
    monkeypatch.setattr(memory, "visible_gpus", lambda: gpus.visible_gpus(os.environ))
    monkeypatch.setattr(memory, "backends_are_initialized", bool)
    monkeypatch.setattr(memory, "_host_bytes", lambda: 1000 * 2**30)
    return os.environ


def test_xla_s_pools_are_widened(environ):
    memory.widen_pools()
    options = generate_pjrt_gpu_plugin_options()
    assert options.get("memory_fraction") == 0.9 or options["memory_fraction_policy"].endswith("+")
    assert environ["XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"] == "237"


@pytest.mark.parametrize("name", ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_pools_that_the_user_has_sized_are_left(name, environ):
    environ |= {name: "0.4", "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB": "10"}
    memory.widen_pools()
    assert generate_pjrt_gpu_plugin_options()["memory_fraction"] == 0.4
    assert environ["XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"] == "10"
