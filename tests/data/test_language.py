"""What the rows of `lm` hold."""

import collections
import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import jcomposer
from jcomposer import JComposerError, JComposerWarning
from jcomposer.data import LM
from jcomposer.data.datasets import as_dataset
from jcomposer.data.language import long_text
from jcomposer.data.language.chats import encode_chat
from jcomposer.data.language.tokenizer import load_tokenizer
from jcomposer.storage.hub import full_name
from tests.data.texts import CHATML, KINDS, from_hub, prose, tokenizer_folder, trained, write_rows
from tests.support import StopAt, assert_close, losses, tiny

END = 255


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def everything(dataset, training=False, epoch=0, seed=0):
    source = dataset.source(seed, training=training)
    batch = source.take(rows := np.arange(source.size), epoch)
    mask = batch.get("attention_mask", np.ones_like(batch["input_ids"]))
    np.testing.assert_array_equal(source.count_tokens(rows, epoch), mask.sum(1))
    assert {array.dtype for array in batch.values()} == {np.dtype(np.int32)}
    return batch


def pieces(batch, key="input_ids"):
    """Each document's part of each row."""
    mask = batch.get("attention_mask", np.ones_like(batch[key]))
    segments = batch.get("segment_ids", mask)
    return [
        values[kept == 1][ids[kept == 1] == segment].tolist()
        for values, kept, ids in zip(batch[key], mask, segments, strict=True)
        for segment, _ in itertools.groupby(ids[kept == 1])
    ]


def spelled(batch, key="input_ids"):
    return ["".join({END: "$", -100: "_"}.get(id) or chr(id) for id in piece) for piece in pieces(batch, key)]


def test_plain_bytes_are_joined_and_cut_and_only_training_drops_the_tail():
    Path("a.txt").write_text("abcd")
    Path("b.txt").write_text("fghij")
    data = {"files": "*.txt", "seq_len": 3}
    assert list(batch := everything(LM(**data), training=True)) == ["input_ids"]
    assert spelled(batch) == ["abc", "d\nf", "ghi"]
    assert spelled(everything(LM(**data))) == ["abc", "d\nf", "ghi", "j"]
    assert LM(**data, subsample_ratio=0.5).read(True).size == round(LM(**data).read(True).size / 2)
    assert spelled(everything(LM(**data, limit=2))) == spelled(everything(LM(**data, val_fraction=0.3), training=True))
    assert list(held_out := everything(LM(**data, val_fraction=0.3))) == ["input_ids"]
    assert spelled(held_out) == ["hij"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_read_in_pieces_has_the_ids_of_its_whole_text(kind, monkeypatch):
    monkeypatch.setattr("jcomposer.utils.text.PIECE", 1001)
    monkeypatch.setattr(long_text, "_PIECE", 300)
    content = prose(2000) + "7" * 1000 + " " * 700 + "x" * 900 + prose(500, seed=1)
    Path("a.txt").write_text(content, newline="\r\n")
    batch = everything(LM("a.txt", tokenizer_folder(kind), 50))
    assert np.concatenate(pieces(batch)).tolist() == trained(kind).encode(content).ids and "segment_ids" not in batch
    assert len(list(long_text._cut(load_tokenizer(kind), [content]))) > 25


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "bert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@pytest.mark.parametrize("file", ["wikitext-2/wiki.valid.tokens", "tinyshakespeare/input.txt"])
def test_real_text_has_transformers_ids(name, file, shared_data, monkeypatch):
    from transformers import AutoTokenizer

    from_hub(name, monkeypatch)
    path = shared_data / "text" / file
    expected = AutoTokenizer.from_pretrained(full_name(name))(path.read_text()).input_ids
    assert np.concatenate(pieces(everything(LM(path, name)))).tolist() == expected


def test_each_text_file_is_a_document():
    for name in "ab":
        Path(f"{name}.txt").write_text(f"the cat {name}")
    first, second = (trained("llama3").encode(f"the cat {name}").ids for name in "ab")
    assert pieces(everything(LM("*.txt", tokenizer_folder("llama3"), 64))) == [[*first, 2], second]


def test_documents_are_packed_or_kept_apart_and_no_token_is_lost():
    write_rows("a.jsonl", [{"text": text} for text in ["ab", "", "cdefghi", "j"]])
    assert spelled(batch := everything(LM("a.jsonl", seq_len=5))) == ["ab$", "cd", "efghi", "$", "j$"]
    assert batch["segment_ids"].tolist() == [[1, 1, 1, 2, 2], [1] * 5, [1, 2, 2, 0, 0]]
    assert list(everything(LM("a.jsonl", seq_len=5), training=True)) == ["input_ids", "segment_ids"]
    apart = everything(LM("a.jsonl", seq_len=5, pack=False), training=True)
    assert spelled(apart) == ["ab$", "cdefg", "hi$", "j$"] and list(apart) == ["input_ids", "attention_mask"]


@pytest.mark.parametrize(("share", "held_out"), [(0.01, "j$"), (0.3, "j$"), (0.7, "cdefghi$j$"), (0.99, "cdefghi$j$")])
def test_no_row_of_a_table_is_in_both_splits(share, held_out):
    write_rows("a.jsonl", [{"text": text} for text in ["ab", "cdefghi", "j"]])
    splits = (LM("a.jsonl", val_fraction=share, split=split) for split in ("train", "val"))
    train, val = ("".join(spelled(everything(split))) for split in splits)
    assert (train + val, val) == ("ab$cdefghi$j$", held_out)


@pytest.mark.parametrize("pack", [True, False])
def test_examples_stay_whole_and_only_responses_are_learnt(pack):
    rng = np.random.default_rng(0)
    rows = [{"Q": "p" * rng.integers(1, 20), "completion": "r" * rng.integers(0, 20)} for _ in range(200)]
    batch = everything(LM(write_rows("a.jsonl", rows), seq_len=64, pack=pack, columns={"prompt": "q"}), training=True)
    expected = [(f"{row['Q']}{row['completion']}$", f"{'_' * len(row['Q'])}{row['completion']}$") for row in rows]
    assert sorted(zip(spelled(batch), spelled(batch, "labels"), strict=True)) == sorted(expected)
    assert (batch["labels"][batch["attention_mask"] == 0] == -100).all()
    assert batch["attention_mask"].mean() > 0.98 if pack else len(batch["labels"]) == 200


@pytest.mark.parametrize("mask", ["completion_mask", "assistant_masks", "loss_mask"])
def test_a_mask_says_which_ids_are_learnt(mask):
    row = {"input_ids": [*b"abcde"], mask: [0, 0, 1, 1, 1], "labels": [*b"abc", -100, *b"e"]}
    assert spelled(everything(LM(write_rows("a.jsonl", [row]), seq_len=5)), "labels") == ["__c_e"]


def test_a_column_that_seems_meant_for_training_is_named_unless_others_are_chosen():
    write_rows("a.jsonl", [{"prompt": "a", "response": "b", "weight": 2, "id": 1}])
    with pytest.warns(JComposerWarning, match="the column 'weight'"):
        everything(LM("a.jsonl"))
    assert spelled(everything(LM("a.jsonl", columns={"prompt": "prompt"}))) == ["ab$"]


@pytest.mark.parametrize("column", ["input", "System"])
def test_a_part_of_the_prompt_is_never_left_out_unasked(column):
    rows = [{"prompt": "a c", column: part, "response": "b"} for part in ("", None, "c", "d")]
    assert len(spelled(everything(LM(write_rows("a.jsonl", rows[:3]), pack=False)))) == 3
    with pytest.raises(JComposerError, match=f"line 4: the column '{column}' would not be read"):
        everything(LM(write_rows("a.jsonl", rows)))
    assert len(spelled(everything(LM("a.jsonl", pack=False, columns={"prompt": "prompt"})))) == 4


def test_a_system_prompt_beside_a_chat_and_weights_for_tokens_are_refused():
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    for row, problem in [
        ({"messages": chat, "system": "c"}, "'system' would not be read"),
        ({"input_ids": [1, 2], "loss_weights": [0, 0.5]}, "loss_weights is not supported"),
    ]:
        with pytest.raises(JComposerError, match=problem):
            everything(LM(write_rows("a.jsonl", [row])))


def test_a_table_to_which_an_editor_added_txt():
    assert spelled(everything(LM(write_rows("a.jsonl.txt", [{"prompt": "a", "response": "b"}]))), "labels") == ["_b$"]


def test_examples_that_fill_no_batch_once_packed_are_counted():
    rows = write_rows("a.jsonl", [{"prompt": "a", "response": "b"}] * 40)
    with pytest.raises(JComposerError, match=r"The 40 examples in .* packed into 2 row.* batch of 8.* pack: false"):
        LM(rows, seq_len=64).loader(8, 0, training=True)
    assert LM(rows, seq_len=64, pack=False).loader(8, 0, training=True).plan.drop_last


def test_held_out_text_that_is_trained_on():
    def check(train, val):
        LM(**train, seq_len=4).read(True).check_held_out(LM(**val, seq_len=4).read(False))

    for name, numbers in ("a", range(50)), ("b", range(50, 60)), ("some", range(20, 30)), ("one", [5, 99]):
        write_rows(f"{name}.jsonl", [{"text": f"row {number}"} for number in numbers])
    split = {"files": "a.jsonl", "val_fraction": 0.2}
    for train, val in (split, split), ({"files": "a.jsonl"}, {"files": "one.jsonl"}):
        check(train, val)
    for train in {"files": "a.jsonl"}, split | {"val_fraction": 0.1}:
        with pytest.raises(JComposerError, match="Set the same val_fraction"):
            check(train, split)
    with pytest.raises(JComposerError, match=r"has the text of .*b\.jsonl"):
        check({"files": "?.jsonl"}, {"files": "b.jsonl"})
    with pytest.warns(JComposerWarning, match=r"some\.jsonl are trained on too"):
        check({"files": "a.jsonl"}, {"files": "some.jsonl"})


@pytest.mark.parametrize("kind", ["gpt2", "llama2"])
@pytest.mark.parametrize("letters", ["cat", "1", "日本語"])
def test_text_without_spaces_is_cut_into_pieces_too(kind, letters):
    text = "".join(np.random.default_rng(0).choice([*letters], 120_000))
    tokenizer = load_tokenizer(tokenizer_folder(kind))
    assert max(len(piece) for piece, _ in long_text._cut(tokenizer, [text])) < 40_000
    ids = [id for piece in long_text.encode_long(tokenizer, [text]) for id in piece]
    assert ids == trained(kind).encode(text, add_special_tokens=False).ids


def test_examples_that_are_too_long_are_counted_at_every_start():
    write_rows("a.jsonl", [{"prompt": p, "response": r} for p, r in [("a", "b"), ("cd", "efghi"), ("jklm", "n")]])
    for _ in range(2):
        with pytest.warns(JComposerWarning, match="Of 3 .* 1 lose their end at 4 tokens, and 1 are left out.* of 8 "):
            assert spelled(everything(LM("a.jsonl", seq_len=4)), "labels") == ["_b$", "__ef"]


CHAT = [
    {"role": role, "content": content}
    for role, content in [
        ("system", "mat"),
        ("user", "assistant"),
        ("assistant", " user café 🙂\n"),
        ("user", "s"),
        ("assistant", "assistant"),
        ("user", "unanswered"),
    ]
]
TEMPLATES = {
    "chatml": (CHATML, "user café 🙂</s>assistant</s>"),
    # The system's message moves to the last turn, so a chat's start is not the start of its text.
    "mistral": (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]{{ messages[0].content if loop.last }}"
        "{{ m.content }}[/INST]{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}",
        " user café 🙂\n</s>assistant</s>",
    ),
    "no end token": (
        "{% for m in messages %}{{ m.role }}:{{ m.content | trim }}#{% endfor %}</s>",
        "user café 🙂assistant",
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_chat_s_loss_is_on_the_assistant_s_turns_and_their_end_tokens(name):
    template, learnt = TEMPLATES[name]
    tokenizer = load_tokenizer(tokenizer_folder("llama3", chat_template=template))
    batch = everything(LM(write_rows("a.jsonl", [{"messages": CHAT, "prompt": "unused"}]), "llama3", 256))
    assert pieces(batch) == tokenizer.encode([tokenizer.render_chat(CHAT)], special=False)
    assert tokenizer.decode(batch["labels"][batch["labels"] >= 0], special=True) == learnt


def test_a_prompt_of_messages_is_not_learnt():
    tokenizer = load_tokenizer(tokenizer_folder("llama3", chat_template=CHATML))
    labels = everything(LM(write_rows("a.jsonl", [{"prompt": CHAT[:4], "completion": CHAT[4:5]}]), "llama3"))["labels"]
    assert tokenizer.decode(labels[labels >= 0], special=True) == "assistant</s>"


@pytest.mark.slow
def test_smollm2_s_chats_get_transformers_ids_and_mask(monkeypatch):
    from transformers import AutoTokenizer

    ours = from_hub(name := "HuggingFaceTB/SmolLM2-135M-Instruct", monkeypatch)
    theirs, chat = AutoTokenizer.from_pretrained(name), [m | {"content": m["content"].strip()} for m in CHAT]
    ids, learnt = encode_chat(ours, chat, {})
    marked = (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}"
        "{{ '\n' }}{% endfor %}"
    )
    expected = theirs.apply_chat_template(chat, chat_template=marked, return_assistant_tokens_mask=True)
    assert ids == expected["input_ids"] == theirs.apply_chat_template(chat)["input_ids"]
    assert learnt.tolist() == expected["assistant_masks"]


def test_masks_follow_bert_s_recipe():
    texts = [prose(size, seed=size) + " [SEP] ☃" for size in range(1, 300)]
    plain = LM(write_rows("a.jsonl", [{"text": text} for text in texts]), seq_len=32)
    batch = everything(dataset := plain.for_model(tokenizer_folder("bert"), masked=True), training=True)
    ids, labels = batch["input_ids"], batch["labels"]
    original = np.where(chosen := labels >= 0, labels, ids)
    framed = pieces(batch | {"input_ids": original})
    assert {(piece[0], piece[-1]) for piece in framed} == {(2, 3)}
    inner = [id for piece in framed for id in piece[1:-1]]
    expected = [id for text in texts for id in trained("bert").encode(text, add_special_tokens=False).ids]
    assert inner == expected[: len(inner)] and len(expected) - len(inner) < 32

    assert labels[chosen].min() > 4 and ids[chosen].min() == 4
    assert chosen.sum() / (original > 4).sum() == pytest.approx(0.15, abs=0.005)
    shares = (ids[chosen] == 4).mean(), (ids[chosen] == labels[chosen]).mean()
    assert shares == pytest.approx((0.8, 0.1), abs=0.015)

    def masks(training, seed, epoch, rows=(5, 6)):
        return dataset.source(seed, training=training).take(np.array(rows), epoch)["labels"][-1].tolist()

    assert masks(True, 0, 0) == masks(True, 0, 0, rows=[6]) == labels[6].tolist()
    assert masks(True, 0, 1) != masks(True, 0, 0) != masks(True, 1, 0)
    assert masks(False, 0, 0) == masks(False, 1, 1)


def mix(**settings):
    write_rows("few.jsonl", [{"prompt": "?", "response": f"a{number:02}"} for number in range(7)])
    write_rows("many.jsonl", [{"body": f"b{number:03}"} for number in range(93)])
    sources = [{"files": "few.jsonl", "weight": 3}, {"files": "many.jsonl", "columns": {"text": "body"}}]
    return {"lm": {"mix": sources, "seq_len": 6, "pack": False} | settings}


def test_a_mix_keeps_its_shares_and_repeats_no_row_before_the_others_have_come():
    seen = collections.Counter()
    for epoch in range(5):
        rows = spelled(everything(as_dataset(mix()), training=True, epoch=epoch))
        is_first = np.array([row.startswith("?") for row in rows])
        assert (len(rows), is_first.sum()) == (100, 75) and set(is_first.reshape(-1, 20).sum(1)) <= {14, 15, 16}
        seen.update(rows)
        for mark, size in ("?", 7), ("b", 93):
            counts = [count for row, count in seen.items() if row.startswith(mark)]
            assert max(counts) - min(counts) <= 1 and len(counts) == min(size, sum(counts))
    evaluated = everything(as_dataset(mix()), epoch=3)
    assert sorted(spelled(evaluated)) == sorted(seen)
    assert set(spelled(evaluated, "labels")) == {row.replace("?", "_") for row in seen}


@pytest.mark.long
def test_a_paused_run_on_packed_and_mixed_data_goes_on_with_other_devices_and_moved_files():
    model = {"gpt2": {"n_layer": 1, "n_head": 2, "n_embd": 8, "n_positions": 16, "dropout": 0.0}}
    config = tiny(model=model, train_dataset=mix(seq_len=16, pack=True), run_name="run", save_interval="1ep")
    unbroken = jcomposer.train(config, run_name="unbroken")
    jcomposer.train(config, callbacks=[StopAt(3)])

    sources = config["train_dataset"]["lm"]["mix"]
    sources[1]["weight"] = 2
    with pytest.raises(JComposerError, match="train_dataset.content"):
        jcomposer.train(config)
    sources[1] |= {"weight": 1, "files": str(Path("many.jsonl").rename("moved.jsonl"))}
    resumed = jcomposer.train(config, parallelism={"replicas": 2, "fsdp": 2})
    assert len(losses(resumed)) == 8 and resumed.history["time/token"] == unbroken.history["time/token"]
    assert_close(losses(resumed), losses(unbroken))


@pytest.mark.parametrize(
    ("rows", "settings", "problem"),
    [
        ([{"body": "a"}], {}, r"a.jsonl, line 1: found no column text.*\['body'\].*columns: "),
        ([{"body": "a"}], {"columns": {"text": "bdy"}}, "line 1: there is no column 'bdy'. Did you mean 'body'"),
        ([{"text": "a"}], {"columns": {"txt": "a"}}, "columns.txt: .*Did you mean 'text'"),
        ([{"text": "a"}, {"text": None}], {}, "line 2: the text is None"),
        ([{"text": "a"}, {"text": "\ud83d"}], {}, "line 2: the text holds .*half of a Unicode surrogate"),
        ([{"text": "a"}, {"prompt": "a", "response": "b"}], {}, "line 2: this row is a prompt .* first is a text"),
        ([{"text": ""}], {}, "no text in .*a.jsonl"),
        ([], {}, "a.jsonl has no rows"),
        ([{"text": "a"}], {}, "2 tokens .* Lower seq_len"),
        ([{"text": "a"}], {"val_fraction": 0.5}, "none can be held out"),
        ([{"prompt": "abc", "response": "d"}], {"seq_len": 3}, "No response .* Raise seq_len"),
        ([{"prompt": "a", "response": "b"}], {"mlm_probability": 0.1}, "needs text"),
        ([{"text": "a"}], {"mlm_probability": 0.1, "tokenizer": "gpt2"}, "has no mask token"),
        ([{"messages": CHAT}], {}, "line 1: The tokenizer bytes has no chat template"),
        ([{"messages": CHAT[:2]}], {}, "line 1: no message has the role assistant"),
        ([{"messages": [{"by": "human", "text": "a"}]}], {}, "line 1: a message needs a role and a content"),
        ([{"prompt": "a", "response": " "}] * 2, {}, "Every response in .*a.jsonl is empty"),
        ([{"prompt": "a", "response": float("nan")}], {}, "line 1: the response is nan"),
        ([{"prompt": "a", "completion": "b", "label": False}], {}, "line 1: the label is False"),
        ([{"text": "a", "label": 1}], {"mlm_probability": 0.1}, "has the column 'label'.* To classify"),
        ([{"input_ids": [1, 2], "loss_mask": [0, 0.5]}], {}, "line 1: loss_mask must be a list of whole numbers"),
        ([{"input_ids": [1, 2], "completion_mask": [0, 0]}], {}, "leave no token to learn"),
        ([{"text": "a"}], {"files": "a.txt"}, "a.txt holds a table.* End its name in .jsonl"),
        ([{"input_ids": [1, 256]}], {"tokenizer": "bytes"}, "line 1: 256 is not an id of the tokenizer bytes"),
        ([{"input_ids": [1.5]}], {}, "line 1: input_ids must be a list of whole numbers"),
        ([{"input_ids": [1, 2], "labels": [2, -100]}], {}, "line 1: .*Do not shift"),
        ([], {"files": None}, "files: is required"),
        ([], {"files": [{"text": "a"}]}, "files: expected files"),
        ([], {"files": ["a.jsonl", "a.txt"]}, "a.txt is plain text, but .*a.jsonl is a table"),
        ([], {"files": "a.txt", "columns": {"text": "a"}}, "columns: is for tables"),
        ([], {"files": "a.txt", "cache_dir": "a.txt/cache"}, "Set cache_dir"),
        ([], {"files": None, "mix": [{"files": "a.txt", "wieght": 1}]}, "mix.0.wieght: .*Did you mean 'weight'"),
        ([], {"files": None, "mix": [{"files": "a.txt", "weight": 0}]}, "mix.0.weight: must be above 0"),
    ],
)
def test_bad_input_is_named(rows, settings, problem):
    tokenizer_folder("gpt2")
    Path("a.txt").write_text(json.dumps(rows))
    with pytest.raises(JComposerError, match=problem):
        as_dataset({"lm": {"files": write_rows("a.jsonl", rows)} | settings}).read(True)
