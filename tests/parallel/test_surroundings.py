"""What a run needs of its peers, its disk and XLA."""

import errno
import os
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jcomposer
from jcomposer import JComposerError
from tests.parallel.test_processes import on_one_host, start_two
from tests.support import finish, tiny


@pytest.mark.long
def test_no_process_leaves_before_the_first_one_s_loggers_have_ended():
    script = """
import pathlib, time, jcomposer.trainer.session
from tests.support import tiny
class Slow(jcomposer.Logger):
    def end(self, outcome):
        time.sleep(5)
        pathlib.Path("uploaded").touch()
jcomposer.parallel.initialize()
jcomposer.trainer.session._MOST_BYTES_GATHERED = 0
jcomposer.train(tiny(max_duration="1ba", parallelism={}, loggers=[Slow()]))
assert pathlib.Path("uploaded").exists()
"""
    for process in start_two(on_one_host, "-c", script):
        finish(process)


def test_a_disk_that_renames_no_folder_is_refused_before_the_first_step(monkeypatch):
    def as_under_gcsfuse(source, target, rename=os.rename):
        if Path(source).is_dir() and any(Path(source).iterdir()):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        rename(source, target)

    monkeypatch.setattr(os, "rename", as_under_gcsfuse)
    trainer = jcomposer.Trainer(tiny(save_interval="1ep", save_folder="bucket"))
    with pytest.raises(JComposerError, match="save_folder.*cannot rename a folder.*gs://"):
        trainer.fit()
    assert trainer.state.step == 0
    assert not list(Path().glob("bucket/.*"))


def test_a_full_pool_for_offloading_is_named():
    class Offloads(jcomposer.Callback):
        def batch_start(self, run):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of host memory while trying to allocate 2GiB.")

    with pytest.raises(JComposerError, match="host's memory near step 0.*raise XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"):
        jcomposer.train(tiny(microbatches=1, callbacks=[Offloads()]))


def test_deterministic_reaches_training_evaluation_and_prompting(monkeypatch):
    options, jit = [], jax.jit

    def spy(function, **settings):
        options.append((sys._getframe(1).f_globals["__name__"], settings.get("compiler_options") or {}))
        return jit(function, **settings)

    monkeypatch.setattr(jax, "jit", spy)
    Path("quiz.jsonl").write_text('{"context": "2+2?", "answer": "4"}\n')
    model = {"gpt2": {"n_layer": 1, "n_head": 2, "n_embd": 16, "n_positions": 32, "vocab_size": 300}}
    tokens = {"input_ids": np.ones((8, 8), np.int32)}
    held_out = [tokens, {"icl": {"dataset_uri": "quiz.jsonl", "tokenizer": "bytes"}}]
    jcomposer.Trainer(tiny(model=model, train_dataset=tokens, val_dataset=held_out, deterministic=True))
    wanted = {"xla_gpu_deterministic_ops": True, "xla_gpu_per_fusion_autotune_cache_dir": ""}
    for module in "core.step.step", "core.step.evaluation", "prompting.sweep":
        assert any(name == f"jcomposer.{module}" and wanted.items() <= given.items() for name, given in options)
