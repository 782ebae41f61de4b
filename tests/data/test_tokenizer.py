import json
import sys
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from jcomposer import JComposerError
from jcomposer.data.language.tokenizer import load_tokenizer
from jcomposer.storage.hub import full_name
from tests.data.texts import CHATML, from_hub, prose, tokenizer_folder, trained

TEXTS = [
    "",
    " x",
    "Steps:\n\n1.  2024",
    "<|endoftext|> [MASK] <mask> <s> <|im_end|> <|end|> <new>",
    *map(prose, range(1, 14)),
]
CHAT = [{"role": "user", "content": "Hi <é> & 1"}, {"role": "assistant", "content": " Yes.\n"}]


def assert_same(ours, theirs):
    assert ours.encode(TEXTS) == theirs(TEXTS).input_ids
    assert ours.encode(TEXTS, special=False) == theirs(TEXTS, add_special_tokens=False).input_ids
    for role in "bos", "eos", "pad", "mask":
        assert getattr(ours, f"{role}_id") == getattr(theirs, f"{role}_token_id")
    assert ours.vocab_size == len(theirs) and ours.special_ids >= set(theirs.all_special_ids)
    for length in 12, 13, 40:
        for seconds in None, TEXTS[::-1], TEXTS:
            expected = theirs(TEXTS, seconds, truncation=True, max_length=length, return_token_type_ids=True)
            assert ours.encode_pairs(TEXTS, seconds, length) == (expected.input_ids, expected.token_type_ids)
    for special in False, True:
        ids = ours.encode(TEXTS)[3]
        expected = theirs.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)
        assert ours.decode(ids, special=special) == expected
    for prompt in (False, True) if theirs.chat_template else ():
        expected = theirs.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=prompt)
        assert ours.render_chat(CHAT, add_generation_prompt=prompt) == expected


def oracle(folder, model_type):
    Path(folder, "config.json").write_text(json.dumps({"model_type": model_type}))
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "bert-base-uncased", "roberta-base", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_hub_s_tokenizers_are_transformers_own(name, monkeypatch):
    ours = from_hub(name, monkeypatch)
    assert_same(ours, AutoTokenizer.from_pretrained(full_name(name)))
    ours.save("saved")
    assert_same(ours, oracle("saved", "llama"))


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
@pytest.mark.parametrize("only_vocabulary", [False, True])
def test_it_knows_what_only_transformers_classes_say(kind, only_vocabulary):
    Path("it").mkdir()
    if only_vocabulary:
        trained(kind).model.save("it")
        config = {"add_bos_token": True, "add_prefix_space": True} if kind == "gpt2" else {"do_lower_case": False}
        Path("it/added_tokens.json").write_text(json.dumps({"<new>": trained(kind).get_vocab_size()}))
    else:
        backend, config = trained(kind), {"add_bos_token": True}  # which a tokenizer.json overrules
        backend.enable_padding(length=30, pad_token="[PAD]") if kind == "bert" else backend.enable_truncation(5)
        backend.save("it/tokenizer.json")
    Path("it/tokenizer_config.json").write_text(json.dumps(config))
    assert_same(load_tokenizer("it"), oracle("it", kind))


@pytest.mark.long
@pytest.mark.parametrize("model_type", ["gpt2", "bert", "llama"])
@pytest.mark.parametrize("kind", ["bytes", "bert", "llama3"])
def test_transformers_loads_what_is_saved(kind, model_type):
    ours = load_tokenizer(kind if kind == "bytes" else tokenizer_folder(kind, chat_template=CHATML))
    ours.save("saved")
    assert_same(ours, oracle("saved", model_type))
    assert load_tokenizer("saved").encode(TEXTS) == ours.encode(TEXTS)
    assert kind == "bytes" or load_tokenizer("saved").fingerprint == ours.fingerprint


def test_the_generic_class_has_only_the_special_tokens_that_it_names():
    tokenizer_folder("llama3", tokenizer_class="PreTrainedTokenizerFast", eos_token="<new>")
    assert_same(load_tokenizer("llama3"), oracle("llama3", "llama"))


def test_a_template_in_its_own_file_and_the_ids_that_end_a_generation():
    tokenizer_folder("llama3", chat_template="overruled", bos_token="<s>", eos_token="</s>")
    before = load_tokenizer("llama3")
    template = (
        "{{ bos_token }}\n{% for m in messages %}\n  {% if loop.index > 5 %}{% break %}{% endif %}\n"
        "  {% generation %}{{ m | tojson }}{% endgeneration %}\n{% endfor %}{{ add_generation_prompt }}"
    )
    Path("llama3/chat_template.jinja").write_bytes(b"\xef\xbb\xbf" + template.replace("\n", "\r\n").encode())
    Path("llama3/generation_config.json").write_text('{"eos_token_id": [7, 2]}')
    ours = load_tokenizer(Path("llama3/tokenizer.json"))
    Path("llama3/chat_template.jinja").write_text(template)
    assert ours.render_chat(CHAT) == oracle("llama3", "mixtral").apply_chat_template(CHAT, tokenize=False)
    assert ours.stop_ids == (2, 7) and load_tokenizer("llama3").fingerprint == ours.fingerprint != before.fingerprint


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "fails: Roles must alternate"),
        ("{% for %}", "template of .*llama3 fails"),
        ("{{ messages.clear() }}", "unsafe"),
    ],
)
def test_a_template_s_failure_is_one_line(template, problem):
    with pytest.raises(JComposerError, match=problem):
        load_tokenizer(tokenizer_folder("llama3", chat_template=template)).render_chat(CHAT)


def test_what_cannot_be_loaded_is_named(monkeypatch):
    for folder, file, content in ("spm", "tokenizer.model", ""), ("cut", "tokenizer.json", '{"version": "1'):
        Path(folder).mkdir()
        Path(folder, file).write_text(content)
    Path(tokenizer_folder("bert"), "tokenizer_config.json").write_text("{\n,}")
    for name, problem in {
        "byte": "byte does not exist. Name bytes",
        "spm": "has no tokenizer.json.*save_pretrained",
        "cut": "cut are damaged",
        "bert": "tokenizer_config.json, line 2",
        "nobody/nothing": "unset HF_HUB_OFFLINE",
    }.items():
        with pytest.raises(JComposerError, match=problem):
            load_tokenizer(name)
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(JComposerError, match=r"pip install 'jcomposer\[text\]'"):
        load_tokenizer("cut")


def test_a_vocabulary_that_an_editor_saved():
    Path("VOCAB.TXT").write_text("[UNK] \ncat\t\n\n \n")
    tokenizer = load_tokenizer(Path.cwd())
    assert (tokenizer.encode(["cat dog"]), tokenizer.vocab_size) == ([[1, 0]], 2)


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"vocab.txt": "cat\n"}, r"Missing \[UNK\]"),
        ({"vocab.json": '{"a": 0, "aa": 1}', "merges.txt": "a a \n \na\n"}, "Merges text file invalid at line"),
        ({"vocab.json": '{"a": 0, "aa": 1}', "merges.txt": ""}, "merges.txt is empty"),
    ],
)
def test_a_vocabulary_that_would_fail_on_some_text(files, problem):
    for name, text in files.items():
        Path(name).write_text(text)
    with pytest.raises(JComposerError, match=problem):
        load_tokenizer(Path.cwd())


def test_a_template_s_date_never_moves():
    tokenizer = load_tokenizer(tokenizer_folder("llama3", chat_template="{{ strftime_now('%d %b %Y') }}"))
    assert tokenizer.render_chat(CHAT) == "26 Jul 2024"


def test_splitting_special_tokens_changes_the_ids_and_so_the_fingerprint():
    whole = load_tokenizer(tokenizer_folder("llama3"))
    ids, fingerprint = whole.encode(TEXTS), whole.fingerprint
    split = load_tokenizer(tokenizer_folder("llama3", split_special_tokens=True))
    assert split.encode(TEXTS) != ids and split.fingerprint != fingerprint


def test_a_bare_vocabulary_gains_no_special_token():
    Path("vocab.json").write_text('{"a": 0, "aa": 1}')
    Path("merges.txt").write_text("a a\n")
    tokenizer = load_tokenizer(Path.cwd())
    assert (tokenizer.encode(["aaa"]), tokenizer.vocab_size, tokenizer.stop_ids) == ([[1, 0]], 2, ())


def test_a_model_s_class_splits_text_its_own_way_and_so_does_the_saved_copy():
    """Llama's puts no space after a special token, though its tokenizer.json says to."""
    ours = load_tokenizer(tokenizer_folder("llama2", tokenizer_class="LlamaTokenizer"))
    ours.save("saved")
    assert ours.encode(["<s>cat"]) != [trained("llama2").encode("<s>cat").ids]
    for folder in "llama2", "saved":
        assert ours.encode(TEXTS) == AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids
    assert Path("saved/tokenizer.json").read_text() == Path("llama2/tokenizer.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("bytes", "5c8fd22f68b868025dae4083"),
        ("bert-base-uncased", "98f3d32b9022e9475fef5ce4"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "eabc55cd7c18839699b4a15d"),
    ],
)
def test_the_signatures_that_checkpoints_hold_never_change(name, digest, monkeypatch):
    assert from_hub(name, monkeypatch).signature == {"digest": digest, "appended": {}}
