"""Every type of task against transformers, and in-context learning inside a run."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import jcomposer
from jcomposer import JComposerError, JComposerWarning
from jcomposer.cli import main
from jcomposer.data import ICL
from tests.prompting.reference import Reference, prompt, words
from tests.prompting.tasks import CODE, choices, icl, on_bytes, phrases, pretrained, saved, under
from tests.support import assert_close, counting_compiles, saved_steps, tiny

STYLE = {
    "num_fewshot": 2,
    "fewshot_random_seed": 5,
    "prompt_string": "up",
    "example_delimiter": "\n\n",
    "question_prelimiter": "Q: ",
    "continuation_delimiter": "\nA: ",
}


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def is_even(program, row):
    assert program.startswith(row["prompt"])
    return len(program) % 2 == 0


@pytest.fixture(scope="module")
def trainer(tiny_gpt2, tmp_path_factory):
    return jcomposer.Trainer(pretrained(tiny_gpt2, run_dir=tmp_path_factory.mktemp("run"), eval_batch_size=5))


def test_language_modeling_counts_a_token_that_equals_the_padding(trainer, reference):
    rows = [{"context": text, "continuation": reference.generate(text, 2)} for text in phrases(12, 1, most=9)]
    for row in rows[::3]:
        row["continuation"] += "<|endoftext|>"
    expected = reference.results(rows)
    assert 0.3 < expected["accuracy"] < 0.7
    assert_close(under("lambada", trainer.eval(icl(saved("lambada.jsonl", rows)))), expected)


def test_multiple_choice_with_categories_compiles_once_a_length(trainer, reference):
    import datasets

    rows = choices()
    with counting_compiles() as compiles:
        results = trainer.eval(icl(datasets.Dataset.from_list(rows), has_categories=True))
    assert compiles.count("sweep") == 2
    assert_close(under("eval", results), reference.results(rows))
    for name in "ab":
        expected = reference.results([row for row in rows if row["category"] == name])
        assert_close(under(f"eval/{name}", results) | {"total": expected["total"]}, expected)


def test_schema_with_shots_is_cut_from_the_left(trainer, reference):
    rows = [
        {"context_options": phrases(2 + n % 2, n), "continuation": text, "gold": n % 2}
        for n, text in enumerate(phrases(9, 9))
    ]
    with pytest.warns(JComposerWarning, match=r"\d+ of \d+ prompts lose their beginning"):
        results = trainer.eval(icl(rows, icl_task_type="schema", max_seq_len=32, limit=7, **STYLE))
    assert_close(under("eval", results), reference.results(rows, limit=7, max_seq_len=32, **STYLE))


@pytest.mark.long
def test_question_answering(trainer, reference):
    rows = [{"context": text, "answer": "sun moon"} for text in phrases(9, 2)]
    style = {"num_fewshot": 1, "continuation_delimiter": ": "}
    said = [reference.generate(prompt(rows, n, row["context"], **style), 4) for n, row in enumerate(rows)]
    for row, text in zip(rows[::2], said[::2], strict=True):
        row["aliases"] = [text.split()[0].upper()[:-1], text.split()[0]]  # the first is only part of a word
    rows[0]["aliases"].pop()
    settings = {"generation_kwargs": {"max_new_tokens": 4}, "early_stopping_criteria": [" cold"]}
    results = trainer.eval(icl(rows, samples_path="said.jsonl", **settings, **style))

    said = [text.split(" cold")[0] for text in said]
    answers = [[words(answer) for answer in [row["answer"], *row.get("aliases", [])]] for row in rows]
    right = [any(words(text)[: len(a)] == a for a in some) for text, some in zip(said, answers, strict=True)]
    assert [(row["completion"], row["passed"]) for row in lines("said.jsonl")] == list(zip(said, right, strict=True))
    assert 0 < np.mean(right) < 1
    assert_close(
        under("eval", results), {"accuracy": np.mean(right), "total": reference.results(rows, **style)["total"]}
    )


def test_an_answer_follows_the_last_delimiter_of_a_chain_of_thought(trainer, reference):
    said = reference.generate("red cat", 14).split()
    delimiter = next(word for word in said if word != said[-1])
    answer = " ".join(said).rpartition(delimiter)[2].strip()
    rows = [{"context": "red cat", "chain_of_thought": "up", "answer": text} for text in (answer, said[0])]
    results = trainer.eval(
        icl(rows, cot_delimiter=f" {delimiter} ", generation_kwargs={"max_new_tokens": 14}, samples_path="said.jsonl")
    )
    assert [row["passed"] for row in lines("said.jsonl")] == [True, False]
    assert results["metrics/eval/accuracy"] == 0.5


@pytest.mark.long
def test_code_is_only_written_unless_there_is_a_runner(trainer, reference):
    results = trainer.eval(icl(CODE, samples_path="code.jsonl", generation_kwargs={"do_sample": False}))
    count = len(reference.ids("return 1\n")) + 10
    assert lines("code.jsonl") == [
        {"task_id": row["task_id"], "completion": reference.generate(row["prompt"], count), "passed": None}
        for row in CODE
    ]
    loss = -np.mean([reference.judge(row["prompt"], "return 1\n")[0] for row in CODE])
    assert_close(results, {"loss/eval/total": loss})


@pytest.mark.long
def test_a_sharded_run_gives_what_one_device_does_at_another_batch_size(trainer, tiny_gpt2, capsys):
    sampled = {"generations_per_sample": 4, "pass_at_k": [1, 4], "generation_kwargs": {"temperature": 3.0}}
    task = icl(saved("code.jsonl", CODE), runner=f"{__name__}:is_even", **sampled)
    alone = trainer.eval(task)
    config = pretrained(tiny_gpt2, val_dataset=task, eval_first=True, eval_interval="1ba", eval_batch_size=3)
    config |= {"parallelism": {"fsdp": 2, "tensor": 2}, "save_interval": "1ba", "keep_last": 1, "max_duration": "3ba"}
    generate = {"generate": {"prompts": ["red", "up"], "interval": "2ba", "max_new_tokens": 1}}
    with jax.transfer_guard("disallow"):
        result = jcomposer.train(config, keep_best="pass@1", callbacks=[generate])
    assert sorted(path.stem for path in (result.run_dir / "tables/generations").iterdir()) == ["2", "3"]
    assert_close({key: result.history[key][0][1] for key in alone}, alone, 1e-4)
    best, _ = max(result.history["metrics/code/pass@1"][1:], key=lambda pair: pair[1])
    assert saved_steps(result.run_dir) == sorted({best, 3})

    passed = np.reshape([row["passed"] for row in lines(result.run_dir / "tables/code_samples/0.jsonl")], (3, 4))
    assert (alone["metrics/code/pass@1"], alone["metrics/code/pass@4"]) == (passed.mean(), passed.any(1).mean())
    assert 0 < passed.mean() < passed.any(1).mean()

    with pytest.raises(JComposerError, match="is_even, and loading a checkpoint imports no code"):
        jcomposer.trainer.evaluate(result.run_dir)
    capsys.readouterr()
    with pytest.raises(SystemExit):
        main(["eval", str(result.run_dir), "val_dataset={icl: {dataset_uri: code.jsonl}}", "parallelism.fsdp=1"])
    printed = capsys.readouterr()
    assert float(printed.out.split()[-1]) == pytest.approx(result.metrics["loss/code/total"], 1e-3)


@pytest.mark.slow
def test_auto_splits_its_batches_to_fit_in_memory():
    class Sizes(jcomposer.Callback):
        rows = 0

        def eval_batch_start(self, run):
            self.rows = max(self.rows, len(run.batch["input_ids"]))

    rows = [{"context": f"{n}", "continuation": "x"} for n in range(64)]
    config = on_bytes(val_dataset=icl(rows, tokenizer="bytes"), eval_batch_size=64, batch_size=1)
    jcomposer.Trainer(config, memory_limit="1MiB", callbacks=[sizes := Sizes()]).eval()
    assert 1 < sizes.rows <= 2**20 / (32 * 256 * 4)


def test_shots_are_other_rows_of_the_same_category():
    rows = [{"context": f"{n % 2}-{n}", "continuation": "x", "Category": n % 2} for n in range(8)]
    questions = ICL(rows, tokenizer="bytes", num_fewshot=3, has_categories=True).source(0, training=False).data
    for n, question in enumerate(questions):
        assert sorted(re.findall(r"\d-(\d)", question.options[0][0])) == [str(k) for k in range(n % 2, 8, 2)]


ROW = {"query": "a", "choices": ["b", "c"], "gold": 0}


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        (ROW | {"gold": 2}, {}, "rows.jsonl, line 2: .* 2 as 'gold'. Its 2 options are numbered 0 to 1"),
        (ROW | {"gold": True}, {}, "True as 'gold'"),
        (ROW | {"choices": "bc"}, {}, "line 2: .*'choices'. Give a list"),
        (ROW | {"choices": ["b", " "]}, {}, "line 2: .*Put text there"),
        ({"context": "a"}, {}, "line 2: the row has no 'choices'"),
        (ROW, {"has_categories": True}, "line 1: the row has no 'category'"),
        (ROW, {"num_fewshot": 2}, "num_fewshot: must be below the 2 row"),
        (ROW, {"cot_delimiter": "#"}, "cot_delimiter: is for question_answering"),
        (ROW, {"pass_at_k": 2}, "pass_at_k: must lie between 1 and generations_per_sample"),
        (ROW, {"tokenizer": None}, "tokenizer: is required"),
    ],
)
def test_bad_rows_and_settings_are_named(row, settings, message):
    with pytest.raises(JComposerError, match=message):
        ICL(saved("rows.jsonl", [ROW, row]), **{"tokenizer": "bytes"} | settings).source(0, training=False)


@pytest.mark.parametrize("answer", [float("nan"), float("inf")])
def test_an_empty_cell_of_a_data_frame_is_no_answer(answer):
    rows = saved("quiz.jsonl", [{"context": "2+2?", "answer": 4}, {"context": "3+3?", "answer": answer}])
    with pytest.raises(JComposerError, match=r"line 2: .*'answer'"):
        ICL(rows, tokenizer="bytes").source(0, training=False)


def test_outputs_that_are_no_numbers_are_not_scored_as_right():
    """The first of them counts as the least, and here the first choice is right."""
    model = jcomposer.models.GPT2(n_layer=1, n_head=1, n_embd=4, n_positions=8, vocab_size=256, rngs=nnx.Rngs(0))
    nnx.update(model, jax.tree.map(lambda x: x * 1e30, nnx.state(model, nnx.Param)))
    task = ICL([{"query": "a", "choices": ["b", "c"], "gold": 0}], tokenizer="bytes")
    assert np.isnan(jcomposer.Trainer(model=model, val_dataset=task, batch_size=2).eval()["metrics/eval/accuracy"])


def test_what_cannot_work_is_refused(trainer):
    for task, message in [
        (icl([ROW], max_seq_len=65), "max_seq_len: is more than the model's 64"),
        (icl([ROW | {"choices": ["b", "red " * 64]}]), r"dataset_uri\[0\]: a continuation has 64 tokens"),
        (icl(CODE, generation_kwargs={"num_beams": 2}), "generation_kwargs.num_beams: is not a known key"),
        (icl(CODE, samples_path=saved("mine.jsonl", CODE)), "holds something other than samples"),
        ({"dataset": icl([ROW]), "metric_names": ["f1"]}, "matches no metric"),
    ]:
        with pytest.raises(JComposerError, match=message):
            trainer.eval(task)
    with pytest.raises(JComposerError, match="need a language model"):
        jcomposer.Trainer(tiny(val_dataset=icl([ROW], tokenizer="bytes")))
    with pytest.raises(JComposerError, match="Put it under val_dataset"):
        jcomposer.Trainer(on_bytes(train_dataset=icl([ROW], tokenizer="bytes")))


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("name", ["lambada_openai", "piqa", "arc_easy", "copa"])
def test_gpt2_scores_as_it_does_in_transformers(name, shared_data, monkeypatch):
    import huggingface_hub

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    path = shared_data / "icl" / f"{name}.jsonl"
    style = {"continuation_delimiter": "\nAnswer: "} if name in ("piqa", "arc_easy") else {}
    settings = {"zero": style, "few": style | {"num_fewshot": 2, "limit": 10}}
    tasks = [{"label": label, "dataset": icl(path, **each)} for label, each in settings.items()]
    results = jcomposer.Trainer(pretrained("openai-community/gpt2", val_dataset=tasks)).eval()
    reference = Reference("openai-community/gpt2")
    for label, each in settings.items():
        ours, theirs = under(label, results), reference.results(lines(path), **each)
        print(name, label, ours, theirs)
        assert_close(ours, theirs)
