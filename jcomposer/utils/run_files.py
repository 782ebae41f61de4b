"""The names of a run folder's files, for those who write them and those who read them."""

__all__ = [
    "AT_WORK",
    "CHECKPOINTS",
    "CONFIG",
    "CONFIG_HEADER",
    "ENVIRONMENT",
    "LOG",
    "MEDIA",
    "METRICS",
    "MISTAKES",
    "OUTPUTS",
    "PHASES",
    "POINTER",
    "PROGRESS",
    "TIME",
    "TIMING",
]

CONFIG = "config.yaml"
CONFIG_HEADER = "# The resolved config of this run, written by jcomposer.\n"
METRICS = "metrics.jsonl"
CHECKPOINTS = "checkpoints"
POINTER = "save_folder.txt"  # if the checkpoints lie elsewhere
PROGRESS = ".progress.json"  # where the last checkpoint went, and whether `fit_end` has followed it
AT_WORK = "logs/.at-work"  # the run's id, from the start of training to its end, unless it is killed
ENVIRONMENT = "logs/environment.json"
LOG = "logs/run.log"
MEDIA = "logs/media.jsonl"
MISTAKES = "logs/mistakes.json"  # a classifier's, in each evaluator's latest pass
OUTPUTS = "logs/.outputs.json"  # the ledger of what callbacks have written, such as exports
PHASES = "logs/phases.json"
TIME = "logs/time.json"  # seconds, by what they were spent on
TIMING = "logs/timing.jsonl"  # apart from the metrics, since it differs between two runs of one config
