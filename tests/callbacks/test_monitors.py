"""The monitors on the host. Time is a clock that the tests move, so every figure is known beforehand."""

import mmap
import sys
import time
import types

import jax
import numpy as np
import optax
import psutil
import pytest

import jcomposer
from jcomposer.callbacks import MemoryMonitor, SystemMetricsMonitor, memory_monitor, system_metrics
from jcomposer.callbacks.speed_monitor import peak_flops
from jcomposer.core.step.method import Method
from jcomposer.core.step.step import Step
from jcomposer.core.timeline.clock import Clock
from jcomposer.trainer.evaluators import EvalRunner
from jcomposer.utils.errors import ConfigError, JComposerWarning
from tests.support import StopAt, points, saved_steps, tiny

FLOPS_A_ROW = 2 * (2 * 6 * 8 + 3 * 8 * 3)  # the first layer's input needs no gradient


class Pace(jcomposer.Callback):
    """Step n takes n seconds, and an evaluation 100."""

    def __init__(self, patch):
        self.now = 0.0
        patch.setattr(time, "perf_counter", lambda: self.now)
        patch.setattr(jax.monitoring, "register_event_time_span_listener", lambda listener: None)
        patch.setattr(jax.monitoring, "unregister_event_time_span_listener", lambda listener: None)

    def after_dataloader(self, run):
        self.now += run.step + 1


@pytest.fixture
def pace(monkeypatch):
    clock, examine = Pace(monkeypatch), EvalRunner.__call__

    def slowly(*args):
        clock.now += 100
        return examine(*args)

    monkeypatch.setattr(EvalRunner, "__call__", slowly)
    return clock


@pytest.mark.parametrize("devices", [pytest.param(1, marks=pytest.mark.slow), 4])
def test_the_usual_monitors_agree_with_sums_by_hand_and_read_nothing_between_logs(pace, devices, monkeypatch):
    speed = {"window_size": 4, "gpu_flops_available": 1e3, "time_unit": "seconds", "old_keys": True}
    monitors = [{"speed_monitor": speed}, {"runtime_estimator": {"time_unit": "minutes"}}, "lr_monitor"]
    trainer = jcomposer.Trainer(
        tiny(train_dataset=points(44), val_dataset=points(8), parallelism={"fsdp": devices}),
        max_duration="12ba",
        log_interval="2ba",
        eval_interval="4ba",
        optimizer={"adamw": {"lr": 0.1, "param_groups": [{"params": "*.bias", "lr": 0.3}]}},
        schedulers={"linear": {}},
        callbacks=[pace, *monitors, "memory_monitor", "system_metrics_monitor"],
    )
    reads, device_get = set(), jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda x: reads.add(trainer._own.run.step) or device_get(x))
    with jax.transfer_guard("disallow"):
        history = {key: dict(series) for key, series in trainer.fit().history.items()}
    assert reads - {0} <= {2, 4, 5, 6, 8, 10, 12}  # 5 logs an epoch's throughput

    rate = 4 / (7 + 8 + 9 + 10)  # with an evaluation in the window
    expected = {
        "throughput/batches_per_sec": rate,
        "throughput/samples_per_sec": 8 * rate,
        "throughput/step": 8 * rate,
        "throughput/epoch": 40 / (6 + 7 + 8 + 9 + 10),
        "throughput/device/samples_per_sec": 8 * rate / devices,
        "throughput/flops_per_sec": 8 * FLOPS_A_ROW * rate,
        "throughput/device/mfu": 8 * FLOPS_A_ROW * rate / devices / 1e3,
        "time/train": 55,
        "wall_clock_train": 55,
        "time/val": 200,
        "time/total": 255,
        "time/remaining_estimate": (2 * (55 - 1) / 9 + 100) / 60,
        "lr-AdamW/group0": 0.3 * (1 - 9 / 12),
        "lr-AdamW/group1": 0.1 * (1 - 9 / 12),
    }
    assert {key: history[key][10] for key in expected} == pytest.approx(expected)
    assert history["throughput/batches_per_sec"][2] == 1 / 2  # the first step, with its compile, is left out
    assert (history["time/val"][12], history["time/remaining_estimate"][12]) == (300, 0)
    assert "throughput/tokens_per_sec" not in history
    assert history["cpu_memory_total"][2] == psutil.virtual_memory().total
    assert history["memory/current_allocated_mem"][12] == pytest.approx(psutil.Process().memory_info().rss / 1e9, 0.1)
    assert list(history["memory/peak_allocated_mem"]) == [2, 4, 6, 8, 10, 12]


def test_times_go_on_after_a_resume(pace):
    config = tiny(val_dataset=points(8), save_interval="1ep", eval_interval="1ep", run_name="run")
    monitor = {"speed_monitor": {"time_unit": "seconds"}}
    jcomposer.train(config, callbacks=[pace, monitor, StopAt(5)])
    metrics = jcomposer.train(config, callbacks=[pace, monitor]).metrics
    assert (metrics["time/train"], metrics["time/val"]) == (55, 200)
    assert metrics["throughput/batches_per_sec"] == pytest.approx(4 / (7 + 8 + 9 + 10))


def test_peaks_go_by_the_names_that_gpus_give():
    assert peak_flops("NVIDIA H100 80GB HBM3", "bf16") == peak_flops("NVIDIA H200", "fp16") == 989.5e12
    assert peak_flops("NVIDIA H100 PCIe", "bf16") == 756.5e12
    assert peak_flops("NVIDIA A100-SXM4-40GB", "fp32") == 156e12
    assert peak_flops("Tesla V100S-PCIE-32GB", "fp16") == 130e12
    assert peak_flops("Tesla V100-SXM2-16GB", "fp32") == 15.7e12
    assert not any(peak_flops(name, "bf16") for name in ("Tesla T4", "NVIDIA A10G", "NVIDIA RTX A1000", "cpu"))
    with jax.default_matmul_precision("highest"):
        assert peak_flops("NVIDIA A100 80GB PCIe", "fp32") == 19.5e12


@pytest.mark.slow
def test_rates_of_a_frozen_base_and_of_optax_s_own():
    def rates(optimizer, **changes):
        config = tiny(optimizer=optimizer, max_duration="2ba", callbacks="lr_monitor", **changes)
        return {key: value for key, value in jcomposer.train(config).metrics.items() if key.startswith("lr-")}

    only_biases = {"sgd": {"lr": 0, "param_groups": [{"params": "*.bias", "lr": 0.5}]}}
    assert rates(only_biases, schedulers="linear") == {"lr-SGD/group0": 0.25, "lr-SGD/group1": 0}
    assert rates(optax.inject_hyperparams(optax.sgd)(0.5)) == {"lr-Optax/group0": 0.5}
    with pytest.warns(JComposerWarning, match="inject_hyperparams"):
        jcomposer.Trainer(tiny(optimizer=optax.sgd(0.5), callbacks="lr_monitor"))


def on_gpus(devices, peers):
    """As much of a run as a monitor of hardware sees, at a step that logs."""
    run = types.SimpleNamespace(step=4, has_logged=True, metrics={"time/batch": 4}, clock=Clock())
    run.world = types.SimpleNamespace(size=1 + len(peers), exchange=lambda own: [own, *peers])
    mesh = types.SimpleNamespace(local_devices=[types.SimpleNamespace(platform="gpu", **own) for own in devices])
    run.train_step = types.SimpleNamespace(layout=types.SimpleNamespace(mesh=mesh))
    run.log = run.metrics.update
    return run


def logged(monitor, run):
    for event in ("init", "after_load", "batch_end"):
        getattr(monitor, event)(run)
    return run.metrics


def test_memory_is_the_fullest_device_s_and_is_compared_over_processes():
    stats = [{"bytes_in_use": used, "pool_bytes": 8e9, "num_allocs": 7} for used in (1e9, 2_345_678_901)]
    run = on_gpus([{"memory_stats": own.copy} for own in stats], [{"memory/current_allocated_mem": 4.0}])
    found = logged(MemoryMonitor(), run)
    assert [found[f"memory/current_allocated_mem{end}"] for end in ("", "_min", "_max")] == [2.3457, 2.3457, 4.0]
    assert found["memory/current_allocated_mem_avg"] == pytest.approx(3.17285)
    assert (found["memory/current_reserved_mem"], found["memory/current_inactive_mem"]) == (8, 5.6543)

    with pytest.warns(JComposerWarning, match="leaves out num_alloc_retries"):
        assert logged(MemoryMonitor({"num_allocs": "n", "num_alloc_retries": "r"}), run)["memory/n"] == 7
    with pytest.raises(ConfigError, match="Did you mean 'bytes_in_use'"):
        logged(MemoryMonitor({"bytes_inuse": "n"}), run)


def test_the_peak_on_a_cpu_outlasts_the_array():
    before = memory_monitor.memory_stats(jax.devices())
    size = before["peak_bytes_in_use"] - before["bytes_in_use"] + 2**26
    if size > 2**30:
        pytest.skip("an earlier test's peak is too high to pass")
    with mmap.mmap(-1, size) as fresh:  # malloc might hand out pages that are resident already
        np.frombuffer(fresh, np.uint8)[::4096] = 1
    after = memory_monitor.memory_stats(jax.devices())
    assert after["peak_bytes_in_use"] > before["peak_bytes_in_use"]
    assert after["peak_bytes_in_use"] - after["bytes_in_use"] > 2**25


def test_gpus_are_read_through_nvml_by_their_visible_positions(monkeypatch):
    class NVMLError(Exception): ...

    def no_sensor(gpu, sensor):
        raise NVMLError

    nvml = types.SimpleNamespace(
        NVMLError=NVMLError,
        NVML_TEMPERATURE_GPU=0,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetHandleByUUID={"GPU-abc": 7}.get,
        nvmlDeviceGetUtilizationRates=lambda gpu: types.SimpleNamespace(gpu=10 * gpu, memory=gpu),
        nvmlDeviceGetTemperature=no_sensor,
        nvmlDeviceGetPowerUsage=lambda gpu: 1000 * gpu + 500,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr(system_metrics, "_host", lambda run: {})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-abc")
    gpus = [{"id": index, "local_hardware_id": index} for index in range(2)]
    found = logged(SystemMetricsMonitor(), on_gpus(gpus, [[["gpu_percentage", 2, 5]]]))
    assert {key: x for key, x in found.items() if "gpu_percentage" in key} == {
        "min_gpu_percentage_rank_2": 5,
        "max_gpu_percentage_rank_1": 70,
    }
    assert not any("temperature" in key for key in found)
    assert logged(SystemMetricsMonitor(log_all_data=True), on_gpus(gpus, []))["gpu_power_usage_W_rank_0"] == 3.5

    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.warns(JComposerWarning, match=r"pip install 'jcomposer\[nvml\]'"):
        logged(SystemMetricsMonitor(), on_gpus(gpus, []))


class Stages(Method):
    def phase(self, step, job):
        return step >= 30


@pytest.mark.long
def test_the_benchmarker_projects_each_phase_and_leaves_nothing_to_resume(monkeypatch):
    clock, call = Pace(monkeypatch), Step.__call__

    def timed(step, state, batch):
        clock.now += 5 if int(state.step) >= 30 else 2
        return call(step, state, batch)

    config = tiny(max_duration="100ba", save_interval="1ba", methods=[Stages()], run_name="run")
    with monkeypatch.context() as patch:
        patch.setattr(Step, "__call__", timed)
        benchmarker = {"benchmarker": {"min_steps": 3, "epoch_list": [0, 1]}}
        result = jcomposer.train(config, callbacks=[benchmarker, "export_for_inference"])
    assert not list(result.run_dir.glob("*.safetensors"))
    assert result.metrics == {"wall_clock_train": 30 * 2 + 70 * 5, "throughput/step": 800 / 410}
    assert not saved_steps(result.run_dir)
    assert int(jcomposer.Trainer(config).state.step) == 0


@pytest.mark.slow
def test_the_benchmarker_counts_compiles_and_keeps_to_the_transfer_guard():
    trainer = jcomposer.Trainer(tiny(parallelism={"fsdp": 4}, callbacks={"benchmarker": {"min_steps": 2}}))
    with jax.transfer_guard("disallow"):
        metrics = trainer.fit().metrics
    spent = trainer._own.run.spent
    fixed = metrics["wall_clock_train"] - 80 / metrics["throughput/step"]
    assert fixed == pytest.approx(spent["starting"] + spent["compiling"]) and spent["compiling"] > 0


@pytest.mark.slow
def test_tokens_are_counted_and_end_the_estimate(pace):
    ids = np.random.default_rng(0).integers(30, size=(40, 8), dtype=np.int32)
    model = {"gpt2": {"n_layer": 1, "n_head": 1, "n_embd": 8, "n_positions": 8, "vocab_size": 30}}
    config = tiny(model=model, train_dataset={"input_ids": ids}, max_duration="256tok")
    monitors = ["speed_monitor", {"runtime_estimator": {"time_unit": "seconds"}}]
    history = jcomposer.train(config, callbacks=[pace, *monitors]).history
    assert dict(history["throughput/tokens_per_sec"])[3] == pytest.approx(2 * 64 / (2 + 3))
    assert history["time/remaining_estimate"] == [(2, 2 * 2), (3, 2.5), (4, 0)]
