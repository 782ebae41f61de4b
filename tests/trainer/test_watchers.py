"""What a run says of bad steps, of compiles and of its time."""

import json
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

import jcomposer
from jcomposer import DivergenceError, Task
from jcomposer.trainer import stopwatch, watchers
from tests.support import StopAt, images, points, saved_steps, tiny


@pytest.mark.long
@pytest.mark.parametrize(("flaw", "named"), [(np.nan, "loss/train/root"), (0, "the gradient of fc1.bias")])
def test_a_bad_step_is_named_with_its_part(flaw, named):
    def loss(model, batch, key):
        fit, root = model(batch["x"]).mean(-1) ** 2, jnp.sqrt(batch["flaw"] * (1 + model(batch["x"])[:, 0] ** 2))
        return (
            {"fit": fit, "root": root, "shown": jnp.nan * fit * (flaw == 0), "total": fit + root}
            if flaw == 0
            else {"fit": fit, "root": root}
        )

    data = points() | {"flaw": np.where(np.arange(40) == 20, flaw, 1), "shuffle": False}
    config = tiny(train_dataset=data, task=Task(loss), log_interval="9ba", save_interval="2ba", run_name="bad")
    with pytest.raises(DivergenceError, match=f"At step 3, {named} was not finite"):
        jcomposer.train(config, model={"mlp": {"hidden": [8], "num_classes": 3, "in_features": 6}})
    assert saved_steps("runs/bad") == [2]


def test_nan_monitor_stops_at_the_very_step():
    data = points()
    data["x"][20] = np.nan
    trainer = jcomposer.Trainer(
        tiny(train_dataset=data | {"shuffle": False}, log_interval="9ba", callbacks=["nan_monitor"])
    )
    with pytest.raises(DivergenceError):
        trainer.fit()
    assert trainer.state.step == 3


def test_only_an_unplanned_compile_is_told(capsys):
    class Shorten(jcomposer.Callback):
        def batch_start(self, run):
            if run.step == 7:
                run.batch = {name: x[:3] for name, x in run.batch.items()}

    jcomposer.train(tiny(train_dataset=points(44) | {"drop_last": False}, callbacks=[Shorten()]))
    (told,) = [line for line in capsys.readouterr().err.splitlines() if "compiled" in line]
    assert told.startswith("Step 8 compiled again, for x: float32[3,6], y: int32[3]. Expected x: float32[8,6]")


@pytest.mark.long
def test_a_run_ends_with_its_time_and_keeps_it_over_resumes_with_its_phases(capsys):
    model = {"mnist_classifier": {}}
    methods = [{"progressive_resizing": {"delay_fraction": 0.3, "finetune_fraction": 0.7}}]
    config = tiny(model=model, train_dataset=images(40), methods=methods, run_name="timed", save_interval="1ep")
    folder = jcomposer.train(config, callbacks=[StopAt(5)]).run_dir
    first = json.loads((folder / "logs/time.json").read_text())
    result = jcomposer.train(config)
    second = json.loads((folder / "logs/time.json").read_text())
    assert all(second[kind] > first[kind] > 0 for kind in ("starting", "compiling", "saving"))
    assert capsys.readouterr().err.count("Took ") == 2
    phases = [str(result.train_step.phase_at(step)[0]) for step in range(10)]
    changes = [step for step in range(10) if not step or phases[step] != phases[step - 1]]
    noted = json.loads((folder / "logs/phases.json").read_text())
    assert [(each["step"], each["value"]) for each in noted] == [(step, phases[step]) for step in changes]
    assert len(changes) > 1


@pytest.mark.parametrize(("reading", "waited"), [(0.5, 0), (1.5, 0.5), (3, 2)])
def test_reading_counts_as_waiting_only_where_the_device_is_idle(monkeypatch, reading, waited):
    """On a made-up clock, with steps of one second and one of them in flight."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    for module in (stopwatch, watchers):
        monkeypatch.setattr(module, "time", clock)

    def items():
        while True:
            clock.now += reading
            yield None

    def output(end):
        return SimpleNamespace(
            is_ready=lambda: clock.now >= end, block_until_ready=lambda: setattr(clock, "now", max(clock.now, end))
        )

    watch, source, end = stopwatch.Stopwatch(), items(), 0.0
    starvation = watchers.Starvation(watch)
    with watch.running("steps"):
        for _ in range(1000):
            starvation.next(source)
            clock.now = max(clock.now, end)
            starvation.dispatched(output(end := clock.now + 1))
    assert watch.spent["waiting for data"] / 1000 == pytest.approx(waited, abs=0.03)
    text = stopwatch.summarize(watch.spent)
    assert ("Hint: waiting for data" in text) == bool(waited)
    assert max(map(len, text.splitlines())) < 80
