"""Settings that would run, and mislead."""

import json
from pathlib import Path

import pytest

import jcomposer
from jcomposer import JComposerError, JComposerWarning
from jcomposer.data.tokenizer import load_tokenizer
from jcomposer.trainer.standalone import evaluate
from tests.data.texts import CHATML, tokenizer_folder, trained, write_rows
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
        ({"val_dataset": {"lm": TEXT | {"val_fraction": 0.2}}}, "is the training text, or part of it"),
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
def test_evaluation_with_another_tokenizer_is_refused_also_from_a_checkpoint():
    model = {"llama": SIZES | {"vocab_size": 512}}
    trainer = planned(model=model, max_duration="1ba", save_interval="1dur")
    run, other = trainer.fit().run_dir, {"tokenizer": tokenizer_folder("gpt2")}
    questions = {"dataset_uri": write_rows("q.jsonl", [{"context": "a", "continuation": "b"}])}
    for dataset in ({"lm": TEXT | other}, {"icl": questions | other}):
        for scores in (trainer.eval, lambda dataset: evaluate(run, [("val_dataset", dataset)])):
            with pytest.raises(JComposerError, match="val_dataset: has another tokenizer"):
                scores(dataset)
    with pytest.raises(JComposerError, match="val_dataset: has another tokenizer"):
        planned(model=model, val_dataset={"lm": TEXT | other})
    load_tokenizer("bytes").save("copy")
    assert evaluate(run, [("val_dataset", {"lm": TEXT | {"tokenizer": "copy"}})])


def test_a_tokenizer_s_signature_follows_what_its_ids_mean():
    assert load_tokenizer("bytes").signature == "5c8fd22f68b868025dae4083"  # which checkpoints hold
    plain = load_tokenizer(tokenizer_folder("bert")).signature
    assert load_tokenizer(tokenizer_folder("bert", chat_template=CHATML)).signature == plain
    cased = trained("bert")
    cased.normalizer = None
    cased.save("cased.json")
    assert load_tokenizer("cased.json").signature != plain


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
