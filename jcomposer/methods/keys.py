"""Which entries of a batch a method works on: those that its own settings name, or else the task's."""

from ..core.model.job import Job
from ..core.task.batch import Key, find_input, find_target
from ..utils.errors import require

__all__ = ["input_key_of", "require_task_target", "target_key_of"]


def input_key_of(job: Job, given: Key | None) -> Key:
    return find_input(job.batch, job.task.input_key if given is None else given)


def target_key_of(job: Job, given: Key | None) -> Key:
    return find_target(job.batch, job.task.target_key if given is None else given)


def require_task_target(job: Job, given: Key | None) -> None:
    same = given is None or target_key_of(job, given) == target_key_of(job, None)
    require(same, "target_key", "differs from the task's target, which is the one that the loss reads.")
