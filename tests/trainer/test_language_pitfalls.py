"""Settings that would run, and mislead."""

import json
from pathlib import Path

import numpy as np
import pytest
from flax import nnx

import jcomposer
from jcomposer import JComposerError, JComposerWarning
from jcomposer.models import LanguageModeling
from tests.interop.hub_models import padded_tokens, saved
from tests.support import tiny

SIZES = {"num_hidden_layers": 1, "num_attention_heads": 1, "hidden_size": 8, "max_position_embeddings": 32}
TEXT = {"files": "text.txt", "seq_len": 16}


def planned(**changes):
    Path("text.txt").write_text("abcdefgh" * 200)
    Path("rows.jsonl").write_text((json.dumps({"prompt": "a long question", "response": "yes"}) + "\n") * 40)
    return jcomposer.Trainer(tiny(model={"llama": SIZES}, train_dataset={"lm": TEXT}) | changes)


@pytest.mark.long
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"val_dataset": {"lm": TEXT}}, "is the training text"),
        ({"train_dataset": {"lm": TEXT | {"seq_len": 64}}}, "the model was made for 32"),
        (
            {"train_dataset": {"lm": {"files": "rows.jsonl", "seq_len": 32}}, "methods": "seq_length_warmup"},
            "cuts responses off",
        ),
    ],
)
def test_they_get_a_warning(changes, message):
    with pytest.warns(JComposerWarning, match=message):
        planned(**changes)


@pytest.mark.long
@pytest.mark.filterwarnings("error::jcomposer.JComposerWarning")
def test_a_proper_split_gets_none():
    split = {"lm": TEXT | {"val_fraction": 0.2}}
    assert planned(train_dataset=split, val_dataset=split).state.step == 0


@pytest.mark.long
def test_a_method_that_changes_a_pretrained_model_says_so():
    saved("gpt2")
    with pytest.warns(JComposerWarning, match="gated_linear_units changes the pretrained model.*lora then freezes"):
        model, listed = {"pretrained": {"name": "gpt2"}}, ["gated_linear_units", "lora"]
        planned(model=model, train_dataset=padded_tokens(), batch_size=4, methods=listed)


def test_two_tables_or_two_runs_do_not_share_a_file():
    with pytest.raises(JComposerError, match="'generations' is taken"):
        planned(callbacks=[{"generate": {"prompts": text, "interval": "1ep", "max_new_tokens": 2}} for text in "ab"])
    jcomposer.train(tiny(run_name="a/b", save_interval="1dur"))
    with pytest.raises(JComposerError, match="has the same folder as the run 'a/b'"):
        jcomposer.train(tiny(run_name="a_b"))


@pytest.mark.parametrize("model", ["bert", "llama"])
def test_tags_are_not_taken_for_tokens_to_predict(model):
    rows = padded_tokens(8) | {"labels": np.tile(np.arange(12) % 3, (8, 1))}
    with pytest.raises(JComposerError, match="train_dataset: has labels that look like a tag for each token"):
        planned(model={model: SIZES}, train_dataset=rows)


def test_labels_are_not_shifted_twice():
    ids = padded_tokens(8)["input_ids"]
    with pytest.raises(JComposerError, match="the task would shift them again"):
        planned(train_dataset={"input_ids": ids[:, :-1], "labels": ids[:, 1:]})


def test_a_token_task_passes_the_columns_that_a_model_names_and_never_drops_a_mask():
    class Tagged(nnx.Module):
        def __call__(self, input_ids, language, train):
            return input_ids + language

    batch = {"input_ids": np.ones((2, 3)), "language": np.ones((2, 1)), "source": np.ones(2)}
    assert (LanguageModeling().outputs(Tagged(), batch) == 2).all()
    with pytest.raises(TypeError, match="attention_mask"):
        LanguageModeling().outputs(Tagged(), batch | {"attention_mask": np.ones((2, 3))})
