import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jcomposer
from jcomposer import Callback, DivergenceError, JComposerError
from tests.support import ConvNet, assert_close, counting_compiles, images, long, losses, points, tiny


def test_the_record_of_a_run():
    config = tiny(val_dataset=points(8), log_interval="4ba", schedulers="linear", optimizer={"sgd": {"lr": 0.5}})
    result = jcomposer.train(config, save_interval="3ba")
    rows = [json.loads(line) for line in (result.run_dir / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [4, 5, 8, 10]
    assert rows[-1] == {"step": 10, **result.metrics}
    assert_close(result.history["lr"], [(4, 0.35), (8, 0.15), (10, 0.05)])
    assert [result.metrics[f"time/{unit}"] for unit in ("epoch", "batch", "sample")] == [2, 10, 80]
    assert sorted(path.name for path in result.run_dir.iterdir()) == [
        ".progress.json",
        "checkpoints",
        "config.yaml",
        "logs",
        "metrics.jsonl",
    ]
    assert sorted(path.name for path in (result.run_dir / "checkpoints").iterdir()) == ["10", "9"]


@pytest.mark.long
def test_the_rate_of_an_optax_optimizer_is_logged_where_it_can_be_known():
    injected = optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(1.0, 0.0, 10))
    assert jcomposer.train(tiny(optimizer=injected)).metrics["lr"] == pytest.approx(0.1)
    metrics = jcomposer.train(tiny(optimizer=optax.lion(0.01), schedulers="linear")).metrics
    assert "lr" not in metrics
    assert metrics["lr_multiplier"] == pytest.approx(0.1)


@pytest.mark.long
@pytest.mark.parametrize(
    "optimizer", [optax.MultiSteps(optax.sgd(0.5), 2), optax.chain(optax.sgd(0.5), optax.contrib.reduce_on_plateau())]
)
def test_optax_s_wrappers_and_those_that_read_the_loss_train(optimizer):
    values = losses(jcomposer.train(tiny(optimizer=optimizer, max_duration="6ep")))
    assert np.mean(values[-5:]) < 0.8 * np.mean(values[:5])


@pytest.mark.parametrize("devices", [long(1), 4])
def test_the_loop_makes_no_implicit_transfer_and_reads_only_to_log_evaluate_and_save(devices, monkeypatch):
    class Steps(Callback):
        now = 0

        def batch_end(self, run):
            pass

        def batch_start(self, run):
            Steps.now = run.step + 1

    config = tiny(model=ConvNet(), train_dataset=images(), val_dataset=images(10), parallelism={"fsdp": devices})
    listed = [{"ema": {"half_life": "1ba"}}, {"progressive_resizing": {"buckets": 2}}]
    trainer = jcomposer.Trainer(
        config,
        log_interval="5ba",
        save_interval="8ba",
        methods=listed,
        callbacks=[Steps(), "speed_monitor"],
        loggers=["progress_bar"],
    )
    reads, device_get = set(), jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda x: reads.add(Steps.now) or device_get(x))
    with jax.transfer_guard("disallow"):
        result = trainer.fit()
    assert reads == {1, 5, 6, 8, 10, 12}  # the first step asks which phase it is in
    assert result.metrics["throughput/samples_per_sec"] == pytest.approx(
        8 * result.metrics["throughput/batches_per_sec"]
    )


def test_nothing_compiles_after_the_first_epoch():
    class Mark(Callback):
        def epoch_checkpoint(self, run):
            counts.append(len(compiles))

    counts = []
    config = tiny(train_dataset=points(43) | {"drop_last": False}, val_dataset=points(11), schedulers="cosine_decay")
    with counting_compiles() as compiles:
        result = jcomposer.train(config, max_duration="3ep", microbatches=2, save_interval="1ep", callbacks=[Mark()])
    assert counts[0] == counts[2]
    assert compiles.count("train_step") == 2
    assert result.metrics["time/sample"] == 3 * 43


def test_a_callback_can_evaluate_save_replace_the_state_log_and_stop():
    class Steer(Callback):
        def batch_end(self, run):
            if run.step == 2:
                run.request_eval()
            if run.step == 3:
                run.state = run.state.replace(params=jax.tree.map(jnp.zeros_like, run.state.params))
                run.log({"mine": jnp.float32(7)})
                run.request_save()
            if run.step == 4:
                run.stop()

    result = jcomposer.train(tiny(val_dataset=points(8), callbacks=[Steer()]))
    assert [step for step, _ in result.history["metrics/eval/accuracy"]] == [2, 4]
    assert [path.name for path in (result.run_dir / "checkpoints").iterdir()] == ["3"]
    assert losses(result)[3:] == [pytest.approx(np.log(3))]
    assert result.history["mine"] == [(3, 7)]


def test_a_callback_for_an_event_inside_the_step_is_refused():
    class Old(Callback):
        def after_backward(self, run): ...

    with pytest.raises(JComposerError, match="Write a Method"):
        jcomposer.Trainer(tiny(callbacks=[Old()]))


def test_a_logger_gets_every_value():
    class Collect(jcomposer.Logger):
        def log_metrics(self, metrics, step):
            for key, value in metrics.items():
                history.setdefault(key, []).append((step, value))

    history = {}
    assert jcomposer.train(tiny(val_dataset=points(8), loggers=[Collect()])).history == history


def test_a_run_that_diverges_names_the_step_and_saves_nothing_after_it(tmp_path):
    data = points() | {"shuffle": False}
    data["x"][25] = np.nan
    with pytest.raises(DivergenceError, match="step 4"):
        jcomposer.train(tiny(train_dataset=data, log_interval="1ep", save_interval="2ba", run_dir=tmp_path))
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["2"]


def test_without_a_terminal_progress_is_plain_lines(capsys):
    jcomposer.train(tiny(val_dataset=[{"label": "a\x1b[2Jb", "dataset": points(8)}], loggers=["progress_bar"]))
    lines = capsys.readouterr().err.splitlines()
    assert any(line.startswith("step 10/10  loss ") and "samples/s" in line and "left" in line for line in lines)
    assert any(line.startswith(r"step 10  a\x1b[2Jb/accuracy") for line in lines)
    assert all(line.isprintable() for line in lines)
