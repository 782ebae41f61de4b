import threading

import jax
import numpy as np
import pytest

import jcomposer


@pytest.fixture
def compiles():
    """Each program that reaches the compiler, with whether the training thread waited for it."""
    seen = []

    def listen(event, start, end, fun_name="", **_):
        if "backend_compile" in event:
            seen.append((fun_name, threading.current_thread() is threading.main_thread()))

    jax.monitoring.register_event_time_span_listener(listen)
    yield seen
    jax.monitoring.unregister_event_time_span_listener(listen)


@pytest.mark.parametrize("changes", [{}, {"parallelism": {"fsdp": 1}}])
def test_each_shape_is_compiled_once_and_ahead(compiles, changes):
    data = np.ones((40, 3), np.float32), np.arange(40) % 2
    train = jcomposer.data.Examples(data, drop_last=False)
    settings = {"model": {"mlp": {"hidden": [5]}}, "batch_size": 16, "max_duration": "3ep", "loggers": []}
    jcomposer.train(settings, train_dataset=train, val_dataset=data, **changes)
    for name in ("jit(train_step)", "jit(_observations)"):
        assert [is_waited_for for each, is_waited_for in compiles if each == name] == [False, False]
