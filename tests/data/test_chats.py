"""What a chat teaches. The text is that of transformers' `apply_chat_template`, with «» around what is learnt."""

import itertools
import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import transformers

from jcomposer import JComposerError
from jcomposer.data import LM, load_tokenizer
from jcomposer.data.language.tokenizer import Tokenizer
from tests.data.texts import tokenizer_folder, trained, write_rows

CONTENT = "{{ m.content }}"
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
# As Qwen 3 does, it keeps only the last reply's reasoning.
THINKS = (
    "{% set parts = m.content.split('</think>') %}{% if loop.last %}<think>"
    "{{ m.reasoning_content or (parts[0].replace('<think>', '') if parts[1:] else '') }}</think>{% endif %}"
    "{{ parts[-1] }}"
)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def template(reply=CONTENT, opening="", other=CONTENT):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<s>{{ m.role }}\n"
        f"{{% if m.role == 'assistant' %}}{reply}{{% else %}}{other}{{% endif %}}</s>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<s>assistant\n{opening}{{% endif %}}"
    )


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name="lamp", arguments=None):
    return {"type": "function", "function": {"name": name, "arguments": arguments or {"on": True}}}


ASK = said("user", "Hi.")


def taught(chat_template, messages, files=None, **columns):
    folder = tokenizer_folder("llama3", chat_template=chat_template, eos_token="<unk>")  # as a base model's
    files = files or write_rows("a.jsonl", [{"messages": messages, **columns}])
    batch = LM(files, folder, 4096, pack=False).read(True).known()
    ids, labels = (batch[key][0][batch["attention_mask"][0] == 1] for key in ("input_ids", "labels"))
    runs = itertools.groupby(zip(ids, labels, strict=True), lambda pair: pair[1] >= 0)
    decode = load_tokenizer(folder).decode
    texts = ((is_learnt, decode([id for id, _ in run], special=True)) for is_learnt, run in runs)
    return "".join(f"«{text}»" if is_learnt else text for is_learnt, text in texts)


def assert_teaches(chat_template, messages, learnt, usual=None, **columns):
    """`usual` are the messages as transformers needs them."""
    text = taught(chat_template, messages, **columns)
    assert re.findall("«(.*?)»", text, re.DOTALL) == learnt
    variables = {"tools": columns.get("tools"), **columns.get("chat_template_kwargs", {})}
    theirs = transformers.AutoTokenizer.from_pretrained("llama3")
    assert re.sub("[«»]", "", text) == theirs.apply_chat_template(usual or messages, tokenize=False, **variables)


@pytest.mark.parametrize(("opening", "rest"), [("", "<think>Hm.</think>"), ("<think>", "Hm.</think>")])
@pytest.mark.parametrize(
    "reply",
    [{"reasoning_content": "Hm."}, {"thinking": "Hm."}, {"content": "<think>Hm.</think><b>Six</b>"}],
    ids=["own field", "other name", "inline"],
)
def test_all_after_the_generation_prompt_is_learnt(reply, opening, rest):
    reply = said("assistant", "<b>Six</b>") | reply
    learnt = ["<b>Six</b></s>", f"{rest}<b>Six</b></s>"]
    assert_teaches(template(THINKS, opening), [ASK, reply, ASK, reply], learnt)


def test_a_row_s_own_variables_reach_the_template():
    chat_template = template("{{ 'Well: ' if slow }}" + CONTENT, "{{ 'Well: ' if slow }}")
    assert_teaches(chat_template, [ASK, said("assistant", "1")], ["1</s>"], chat_template_kwargs={"slow": True})


@pytest.mark.parametrize("switch", [{"weight": 0}, {"label": False}, {"train": False}, {"masked": True}])
def test_a_reply_that_is_switched_off_is_only_read(switch):
    messages = [ASK, said("assistant", "Oak.", **switch), ASK, said("assistant", "Tin.", weight=1.0)]
    assert_teaches(template(), messages, ["Tin.</s>"])


@pytest.mark.parametrize(
    "messages",
    [
        [said("human", "Hi."), said("gpt", "Elm.")],
        [said("User", "Hi."), said("model ", "Elm.")],
        [{"from": "human", "value": "Hi."}, {"from": "gpt", "value": "Elm."}],
        [ASK, said("assistant", [{"type": "text", "text": "El"}, {"type": "text", "text": "m."}])],
        json.dumps([ASK, said("assistant", "Elm.", tool_calls=float("nan"))]),
    ],
)
def test_other_forms_of_a_chat(messages):
    assert_teaches(template(), messages, ["Elm.</s>"], usual=[ASK, said("assistant", "Elm.")])


@pytest.mark.parametrize("content", [None, "", "On it."])
@pytest.mark.parametrize("arguments", [{"on": True}, '{"on": true}'])
def test_calls_are_learnt_and_their_results_are_not(content, arguments):
    def chat(arguments):
        calls = said("assistant", content, tool_calls=[call(arguments=arguments)])
        return [ASK, calls, said("tool", "lit"), said("assistant", "Done."), ASK, calls]

    calls = f'{content or ""}lamp({{"on": true}})</s>'
    tools = [{"type": "function", "function": {"name": "lamp"}}]
    assert_teaches(template(CONTENT + CALLS), chat(arguments), [calls, "Done.</s>", calls], chat(None), tools=tools)


@pytest.mark.parametrize(
    "reply",
    [
        "{% if m.content is none %}" + CALLS + "{% endif %}",
        "{{ '' + m.content }}" + CALLS,
        CALLS.replace("| tojson", ""),
        CALLS.replace("| tojson", "+ ''"),
    ],
    ids=["needs null", "needs a content", "prints the arguments", "joins them"],
)
@pytest.mark.parametrize("content", [None, ""])
def test_a_call_takes_the_form_that_its_template_needs(reply, content):
    messages = [ASK, said("assistant", content, tool_calls=[call(arguments='{"on": true}')])]
    assert taught(template(reply), messages).endswith('«lamp({"on": true})</s>»')


def test_no_question_is_learnt_where_the_tools_move_to_the_last_one():
    """As under Mistral's template, which also drops the content beside a call."""
    mistral = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ tools | tojson if loop.revindex < 3 }}<s>{{ m.content }}<s>"
        "{% else %}{% if m.tool_calls %}" + CALLS + "{% else %}{{ m.content }}{% endif %}</s>{% endif %}{% endfor %}"
    )
    messages = [ASK, said("assistant", "On it.", tool_calls=[call()]), ASK, said("assistant", "No.")]
    assert_teaches(mistral, messages, ['lamp({"on": true})</s>', "No.</s>"], tools=[{"name": "lamp"}])


def test_what_a_template_looks_for_in_a_message_is_left_as_it_is():
    other = "{{ 'result' if m.content.startswith('<out>') }}{{ 'quick' if m.content.endswith('/fast') }}" + CONTENT
    messages = [said("user", "<out>1</out>"), said("assistant", ""), said("user", "go /fast"), said("assistant", "?!")]
    assert_teaches(template(other=other), messages, ["</s>", "?!</s>"])


def test_an_end_of_turn_that_is_not_marked_as_special():
    folder = tokenizer_folder("llama3", chat_template=template().replace("</s>", "<end>\n"))
    (backend := trained("llama3")).add_tokens(["<end>"])
    backend.save(f"{folder}/tokenizer.json")
    labels = (
        LM(write_rows("a.jsonl", [{"messages": [ASK, said("assistant", "1")]}]), folder).read(True).known()["labels"]
    )
    assert backend.decode(labels[labels >= 0].tolist()) == "1<end>"


def test_parquet_adds_no_keys_of_other_rows_to_a_tool():
    rows = [
        {"messages": [ASK, said("assistant", "", tool_calls=[call(name, {key: 1})])], "tools": [{"name": name, key: 2}]}
        for name, key in [("kettle", "heat"), ("lamp", "glow")]
    ]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    assert taught(template(CALLS), None, "a.parquet") == taught(template(CALLS), **rows[0])


def test_a_long_chat_is_rendered_as_often_as_a_short_one(monkeypatch):
    counts, render = [], Tokenizer.render_chat
    monkeypatch.setattr(Tokenizer, "render_chat", lambda *args, **kwargs: counts.append(1) or render(*args, **kwargs))
    assert taught(template(THINKS, "<think>"), [ASK, said("assistant", "1")] * 100).count("«") == 100
    assert len(counts) <= 4


REPLY = said("assistant", "Yes.")
CALLING = said("assistant", "I use the lamp.", tool_calls=[call(), call()])


@pytest.mark.parametrize(
    ("chat_template", "messages", "problem"),
    [
        (template(), [ASK, said("asistant", "1"), ASK, REPLY], "no role 'asistant'. Did you mean 'assistant'"),
        (template(), [ASK, REPLY | {"weight": 0.5}], "the weight 0.5"),
        (template(), [ASK | {"weight": 1}, REPLY], "only the assistant's turns"),
        (template(), [ASK, REPLY | {"weight": 0}], "every reply has a weight"),
        (template(), [ASK, REPLY | {"content": float("nan")}], "needs a role and a content"),
        (template(), [said("user", [{"type": "image", "text": "a"}]), REPLY], "needs a role and a content"),
        (template(), [ASK, REPLY | {"reasoning_content": "Hm."}], "leaves out the reasoning"),
        (template("{{ m.content.split('>')[-1] }}"), [ASK, said("assistant", "<think>Hm.</think>1")], "the reasoning"),
        (template(), [ASK, CALLING], "leaves out a call of the tool 'lamp'"),
        (template(CALLS.replace("calls", "calls[:1]")), [ASK, CALLING], "leaves out a call"),
        (template(CALLS.replace("| tojson", "")), [ASK, CALLING], "Give them as JSON text"),
        (template(CALLS), [ASK, CALLING | {"tool_calls": [call(arguments="{on")]}], "arguments are not valid JSON"),
        (template(other="{{ m.content if m.role == 'user' }}"), [said("system", "1"), ASK, REPLY], "message 1, whose"),
        (template(other="{{ m.content[:2] }}"), [ASK, REPLY], "cuts or rewrites a message"),
        (template(), [ASK, REPLY] * 2049, "more than 4,096 messages"),
    ],
)
def test_what_would_teach_something_else_is_refused(chat_template, messages, problem):
    with pytest.raises(JComposerError, match=f"a.jsonl, line 1: .*{problem}"):
        taught(chat_template, messages)


def test_tools_that_the_model_would_not_see_are_refused():
    with pytest.raises(JComposerError, match="leaves out the tool 'lamp'"):
        taught(template().replace("if tools", "if false"), [ASK, REPLY], tools=[{"function": {"name": "lamp"}}])


@pytest.mark.parametrize("prompt", ["a colour:\n", "a colour: ", "a col"])
def test_a_response_gets_no_space_of_its_own_from_sentencepiece(prompt):
    pieces = ["<unk>", "<s>", "</s>", "▁", *"\n:abcdefghijklmnopqrstuvwxyz"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: id for id, x in enumerate(pieces)}, [], unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.save("tokenizer.json")
    rows = write_rows("a.jsonl", [{"prompt": prompt, "completion": "teal"}])
    expected = [*backend.encode(prompt + "teal").ids, 2]
    batch = LM(rows, Path("tokenizer.json"), len(expected)).read(True).known()
    np.testing.assert_array_equal(batch["input_ids"], [expected])
    np.testing.assert_array_equal(batch["labels"], [[-100] * (len(expected) - 5) + expected[-5:]])
