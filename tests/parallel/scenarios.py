"""What each of two processes runs for `test_processes.py`. Each scenario's outcome goes to `<name>.<rank>.json`."""

import json
import os
import signal
import sys
from pathlib import Path

import grain
import jax
import numpy as np
from flax import nnx

import jcomposer
from jcomposer.checkpoint import arrays as stored_arrays
from jcomposer.data import Examples
from tests.support import StopAt, points, tiny


class Tokens:
    """Rows with padding, which notes the ones that are read."""

    def __init__(self):
        self.read = set()

    def __len__(self):
        return 203

    def __getitem__(self, row):
        self.read.add(row)
        return {"input_ids": (np.arange(8) * (1 + row % 3) + row) % 32, "attention_mask": np.arange(8) < 3 + row % 5}


def language(**changes):
    model = {"gpt2": {"n_layer": 1, "n_head": 2, "n_embd": 32, "n_positions": 8, "vocab_size": 32}}
    config = tiny(model=model, train_dataset=Tokens(), val_dataset={"input_ids": np.arange(24).reshape(3, 8)})
    return (
        config | {"max_duration": "4ba", "methods": [{"ema": {"half_life": "1ba"}}], "run_name": "language"} | changes
    )


def resumable(**changes):
    methods = [{"ema": {"half_life": "1ba"}}, {"sam": {"interval": 2}}]
    config = tiny(model={"mlp": {"hidden": [512]}}, methods=methods, optimizer={"sgd": {"lr": 0.1, "momentum": 0.9}})
    return config | {"save_interval": "1ep", "run_name": "resumable"} | changes


def stream(start, stop):
    data = points(96)
    rows = grain.MapDataset.range(start, stop).map(lambda row: {"x": data["x"][row], "y": data["y"][row]})
    return rows.to_iter_dataset(grain.ReadOptions(0, 0))


def outcome(result):
    weights = [np.asarray(x).tolist() for x in jax.tree.leaves(nnx.state(result.model, nnx.Param))]
    return {"history": result.history, "weights": weights}


def sharded_language(rank):
    config = language(parallelism={"fsdp": 2, "tensor": 2})
    trainer = jcomposer.Trainer(config)
    config["train_dataset"].read.clear()
    return outcome(trainer.fit()) | {"read": sorted(config["train_dataset"].read)}


def tensor_across_processes(rank):
    config = resumable(
        train_dataset=stream(0, 40), val_dataset=stream(0, 13), run_name="tensor", parallelism={"tensor": 4}
    )
    return outcome(jcomposer.train(config, model={"mlp": {"hidden": [512], "num_classes": 3}}, save_interval=None))


def unequal_streams(rank):
    """Of 5 and 7 batches, and the second with a ragged end."""
    own = Examples(stream(*[(0, 20), (20, 49)][rank]), per_process=True)
    config = tiny(
        model={"mlp": {"num_classes": 3}}, train_dataset=own, val_dataset=own, parallelism={}, save_interval="1ep"
    )
    jcomposer.train(config, run_name="streams", callbacks=[StopAt(3)])
    trainer = jcomposer.Trainer(config, run_name="streams")
    result, singly = trainer.fit(), trainer.eval({"dataset": own, "eval_batch_size": 1})
    return outcome(result) | {"predicted": len(trainer.predict()), "singly": singly["loss/eval/total"]}


def sentences(rows):
    return [{"input_ids": [(row * place) % 32 for place in range(2 + row * 5 % 7)]} for row in rows]


def unequal_lengths(rank):
    """Each process's rows have lengths of their own, and its stream has an end of its own."""
    own = grain.MapDataset.source(sentences([range(4), range(4, 11)][rank])).to_iter_dataset()
    data = {"train_dataset": sentences(range(24)), "val_dataset": Examples(own, per_process=True)}
    return outcome(jcomposer.train(language(**data, parallelism={}, batch_size=4, run_name="lengths")))


def one_process_asks(rank):
    class Talks(jcomposer.Logger):
        def log_metrics(self, metrics, step):
            Path(f"logged.{rank}").touch()

    config = resumable(parallelism={}, callbacks=[StopAt(*[4] * rank)], loggers=[Talks()], save_interval=["1ep", "1s"])
    return int(jcomposer.train(config).state.step)


def no_shared_disk(rank):
    """Each process has a folder of its own, and another for the second start."""
    config = resumable(parallelism={}, save_folder=f"{sys.argv[1]}/run")
    jcomposer.train(config, run_dir=f"first{rank}", callbacks=[StopAt(7)])
    parts, read = [], stored_arrays.read_arrays
    stored_arrays.read_arrays = lambda folder, names: parts.append((folder.name, names)) or read(folder, names)
    return outcome(jcomposer.train(config, run_dir=f"second{rank}")) | {"parts": parts}


def refusals(rank):
    def refusal(**changes):
        try:
            jcomposer.Trainer(tiny(parallelism={}, run_name="refused") | changes)
        except jcomposer.JComposerError as error:
            return str(error)

    return [refusal(train_dataset=points(seed=rank)), refusal(seed=rank), refusal(save_folder=f"own{rank}")]


def crash(rank):
    class Crash(jcomposer.Callback):
        def batch_end(self, run):
            if rank and run.step == 3:
                os.kill(os.getpid(), signal.SIGKILL)

    jcomposer.train(resumable(parallelism={}, run_name="crash", callbacks=[Crash()]))


if __name__ == "__main__":
    world = jcomposer.parallel.initialize(timeout=10)
    for scenario in (
        sharded_language,
        tensor_across_processes,
        unequal_streams,
        unequal_lengths,
        one_process_asks,
        no_shared_disk,
        refusals,
        crash,
    ):
        Path(f"{scenario.__name__}.{world.rank}.json").write_text(json.dumps(scenario(world.rank)))
