"""Callbacks run on the host, between steps, and may steer the run."""

from ..utils.components import Registry
from .activation_monitor import ActivationMonitor
from .benchmarker import Benchmarker
from .callback import EVENTS, Callback
from .early_stopper import EarlyStopper
from .export_for_inference import ExportForInferenceCallback
from .generate import Generate
from .image_visualizer import ImageVisualizer
from .lr_monitor import LRMonitor
from .memory_monitor import MemoryMonitor
from .monitor import Monitor, Seen
from .nan_monitor import NaNMonitor
from .oom_observer import OOMObserver
from .optimizer_monitor import GradMonitor, OptimizerMonitor
from .profiler import Profiler
from .run import Run
from .run_directory_uploader import RunDirectoryUploader
from .runtime_estimator import RuntimeEstimator
from .speed_monitor import SpeedMonitor
from .system_metrics import SystemMetricsMonitor
from .threshold_stopper import ThresholdStopper

__all__ = [
    "CALLBACKS",
    "EVENTS",
    "ActivationMonitor",
    "Benchmarker",
    "Callback",
    "EarlyStopper",
    "ExportForInferenceCallback",
    "Generate",
    "GradMonitor",
    "ImageVisualizer",
    "LRMonitor",
    "MemoryMonitor",
    "Monitor",
    "NaNMonitor",
    "OOMObserver",
    "OptimizerMonitor",
    "Profiler",
    "Run",
    "RunDirectoryUploader",
    "RuntimeEstimator",
    "Seen",
    "SpeedMonitor",
    "SystemMetricsMonitor",
    "ThresholdStopper",
]

CALLBACKS = Registry(
    "callback",
    {
        "speed_monitor": SpeedMonitor,
        "run_directory_uploader": RunDirectoryUploader,
        "export_for_inference": ExportForInferenceCallback,
        "generate": Generate,
        "grad_monitor": GradMonitor,
        "optimizer_monitor": OptimizerMonitor,
        "activation_monitor": ActivationMonitor,
        "image_visualizer": ImageVisualizer,
        "nan_monitor": NaNMonitor,
        "benchmarker": Benchmarker,
        "early_stopper": EarlyStopper,
        "lr_monitor": LRMonitor,
        "memory_monitor": MemoryMonitor,
        "oom_observer": OOMObserver,
        "profiler": Profiler,
        "runtime_estimator": RuntimeEstimator,
        "system_metrics": SystemMetricsMonitor,
        "threshold_stopper": ThresholdStopper,
    },
    {"system_metrics_monitor": "system_metrics", "torch_profiler": "profiler", "pytorch_profiler": "profiler"},
)
