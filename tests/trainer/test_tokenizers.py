"""Ids mean something only under the tokenizer that the model was trained with."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest

import jcomposer
from jcomposer import JComposerError, JComposerWarning, interop
from jcomposer.data import load_tokenizer
from jcomposer.data.conventions import has_other_tokenizer
from tests.data.texts import CHATML, prose, tokenizer_folder, trained, write_rows
from tests.support import long, tiny

pytestmark = [pytest.mark.filterwarnings("error::jcomposer.JComposerWarning"), pytest.mark.xdist_group("tokenizers")]

MODEL = {"llama": {"num_hidden_layers": 1, "num_attention_heads": 1, "hidden_size": 8, "vocab_size": 512}}
OTHER = "val_dataset: has another tokenizer"


def text(tokenizer=None, seed=0):
    (file := Path(f"{seed}.txt").absolute()).write_text(prose(200, seed))
    return {"lm": {"files": file, "seq_len": 16, "tokenizer": tokenizer}}


def questions(tokenizer=None):
    return {"icl": {"dataset_uri": [{"context": "a", "continuation": "cat"}], "tokenizer": tokenizer}}


def planned(dataset, **changes):
    return jcomposer.Trainer(tiny(model=MODEL, train_dataset=dataset, max_duration="1ba") | changes)


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("tokenizers"))
        trainer = planned(text(tokenizer_folder("gpt2")), save_interval="1dur")
        trainer.fit()
    return trainer


@pytest.fixture
def exported(trainer):
    interop.export(trainer.run_dir, "hf", format="hf", verify=False)
    return "hf"


def test_a_signature_follows_what_the_ids_mean():
    def differ(own, theirs):
        return has_other_tokenizer({"tokenizer": own}, {"tokenizer": theirs})

    def signature(change):
        change(tokenizer := trained("bert"))
        tokenizer.save(file := f"{len(list(Path().iterdir()))}.json")
        return load_tokenizer(file).signature

    load_tokenizer("bytes").save("copy")
    assert load_tokenizer("copy").signature == load_tokenizer("bytes").signature
    assert load_tokenizer("bytes").signature == {"digest": "5c8fd22f68b868025dae4083", "appended": {}}  # in checkpoints
    changes = [
        lambda tokenizer: None,
        lambda tokenizer: setattr(tokenizer, "normalizer", None),
        lambda tokenizer: tokenizer.add_tokens(["<a>", "<b>"]),
        lambda tokenizer: tokenizer.add_tokens(["<b>", "<a>"]),
    ]
    plain, *others = map(signature, changes)
    assert all(differ(*pair) for pair in itertools.combinations([plain, *others], 2))
    assert load_tokenizer(tokenizer_folder("bert", chat_template=CHATML)).signature == plain

    def with_special(*tokens):
        return signature(lambda tokenizer: tokenizer.add_special_tokens(list(tokens)))

    assert not differ(plain, with_special("<a>")) and not differ(with_special("<a>", "<b>"), with_special("<a>"))
    assert differ(with_special("<a>"), with_special("<b>")) and differ(with_special("<a>"), with_special("<b>", "<a>"))


@pytest.mark.parametrize("way", ["trainer", "run", long("untaught"), long("export")])
def test_evaluation_refuses_another_and_then_takes_the_model_s(way, trainer, exported):
    scores = {
        "trainer": trainer.eval,
        "run": lambda dataset: jcomposer.evaluate(trainer.run_dir, val_dataset=dataset),
        "untaught": jcomposer.Trainer(model=MODEL, load_path=trainer.run_dir).eval,
        "export": lambda dataset: jcomposer.evaluate(exported, val_dataset=dataset),
    }[way]
    for dataset in (questions("bytes"), text("bytes", seed=1)):
        with pytest.raises(JComposerError, match=OTHER):
            scores(dataset)
    assert scores(text(seed=1)) == pytest.approx(trainer.eval(text(exported, seed=1)), rel=1e-4)


@pytest.mark.long
def test_a_trainer_without_data_takes_questions(trainer):
    untaught = jcomposer.Trainer(model=MODEL, load_path=trainer.run_dir)
    assert untaught.eval(questions()) == pytest.approx(trainer.eval(questions()), rel=1e-4)


def test_a_run_has_one_and_never_guesses_it():
    other = tokenizer_folder("gpt2")
    with pytest.raises(JComposerError, match="tokenizer: differs from the one that train_dataset names"):
        planned(text("bytes"), tokenizer=other)
    with pytest.raises(JComposerError, match=OTHER):
        planned(text(), val_dataset=text(other, seed=1))
    ids = {"lm": {"files": write_rows("ids.jsonl", [{"input_ids": [1] * 16}] * 8), "seq_len": 16}}
    with pytest.raises(JComposerError, match="val_dataset.tokenizer: is needed"):
        planned(ids, val_dataset=text())
    with pytest.warns(JComposerWarning, match="read as bytes, since no tokenizer is named, but the model has 2,000"):
        planned(text(), model=(large := {"llama": MODEL["llama"] | {"vocab_size": 2000}}))
    planned(text("bytes"), model=large)


def test_bare_ids_are_those_of_the_run_s_or_the_model_s(trainer):
    ids = {"input_ids": np.ones((8, 16), np.int32)}
    for start in ({"tokenizer": tokenizer_folder("gpt2")}, {"load_path": trainer.run_dir, "load_weights_only": True}):
        with pytest.raises(JComposerError, match=OTHER):
            planned(ids, val_dataset=text("bytes"), **start)


@pytest.mark.long
def test_fine_tuning_with_another_warns(trainer, exported):
    own = pytest.approx(trainer.eval(text(seed=1)), rel=1e-4)
    loaded = [{"load_path": path, "load_weights_only": True} for path in (trainer.run_dir, exported)]
    for start in (*loaded, {"model": {"pretrained": {"name": exported}}}):
        assert planned(text(), **start).eval(text(seed=1)) == own
        with pytest.warns(JComposerWarning, match="another tokenizer than the loaded weights"):
            planned(text("bytes"), **start)


def test_an_export_notices_that_the_file_has_changed(trainer):
    own, other = trainer.config.train_dataset["lm"]["files"].with_name("gpt2"), tokenizer_folder("llama3")
    with pytest.warns(JComposerWarning, match="not the one that the model was trained with"):
        interop.export(trainer.run_dir, "named", format="hf", tokenizer=other, verify=False)
    shutil.copytree(own, "kept")
    shutil.copytree(other, own, dirs_exist_ok=True)
    try:
        with pytest.raises(JComposerError, match="was trained with any more"):
            interop.export(trainer.run_dir, "hf", format="hf", verify=False)
    finally:
        shutil.copytree("kept", own, dirs_exist_ok=True, copy_function=shutil.copy)


def test_loaded_weights_are_not_fed_bytes_unasked(exported):
    start = {"load_path": shutil.copy(f"{exported}/model.safetensors", "weights.safetensors")}
    with pytest.raises(JComposerError, match="tokenizer: Text would be read as bytes.* 512 tokens"):
        planned(text(), **start)
    planned(text("bytes"), **start)
    assert planned(text(), load_path=f"{exported}/model.safetensors").eval(text(exported, seed=1))


def test_an_export_stops_at_the_end_of_a_turn_and_keeps_its_base_s_sampling(exported):
    from transformers import GenerationConfig

    tokenizer = load_tokenizer(tokenizer_folder("llama3", chat_template=CHATML, eos_token="<unk>"))
    tokenizer.save(exported)
    GenerationConfig(do_sample=True, temperature=0.6, eos_token_id=7).save_pretrained(exported)
    interop.export(interop.from_pretrained(exported), "tuned", format="hf", verify=False)
    written = GenerationConfig.from_pretrained("tuned")
    assert (written.eos_token_id, written.temperature) == ([0, 2, 7], 0.6)

    interop.export(planned(text(exported)), "borrowed", format="hf", verify=False)
    assert not GenerationConfig.from_pretrained("borrowed").do_sample
