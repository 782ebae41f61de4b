from pathlib import Path

import grain
import numpy as np
import pytest

from jcomposer import JComposerError, load
from jcomposer.config.resolve import resolve
from jcomposer.core.timeline.clock import Clock
from jcomposer.trainer.plan import plan_run
from jcomposer.tuning.held_out import hold_out
from tests.support import long, tiny

ROWS = {"x": np.arange(300, dtype=np.float32)[:, None], "y": np.arange(300) // 100}
GPT2 = {"gpt2": {"n_layer": 1, "n_head": 1, "n_embd": 8, "n_positions": 16}}
BERT = {"bert_classification": {"num_hidden_layers": 1, "num_attention_heads": 1, "hidden_size": 8}}


def job_of(kind):
    Path("text.txt").write_text("".join(f"{number:07} " for number in range(400)) + "end")
    Path("rows.csv").write_text("text,label\n" + "".join(f"{n}{'!' * (n % 40)},{n % 2}\n" for n in range(300)))
    table = {"files": "rows.csv", "text": "text", "label": "label", "tokenizer": "bytes", "val_fraction": 0.1}
    return {
        "arrays": tiny(train_dataset=ROWS),
        "digits": tiny(train_dataset="digits", val_dataset="digits"),
        "text": tiny(model=GPT2, train_dataset={"lm": {"files": "text.txt", "seq_len": 16}}),
        "split text": tiny(model=GPT2, train_dataset={"lm": {"files": "text.txt", "seq_len": 16, "val_fraction": 0.2}}),
        "table": tiny(model=BERT, train_dataset={"table": table}, val_dataset={"table": table}),
    }[kind]


def rows_of(loader, epochs):
    batches = [item.batch for epoch in range(epochs) for item in loader.epoch(Clock(epoch=epoch))]
    inputs = (next(batch[key] for key in ("x", "image", "input_ids") if key in batch) for batch in batches)
    inputs = (rows * batch.get("attention_mask", 1) for rows, batch in zip(inputs, batches, strict=True))
    return {np.trim_zeros(row.ravel(), "b").tobytes() for rows in inputs for row in rows}


@pytest.mark.parametrize("kind", ["arrays", "digits", long("text"), long("split text"), long("table")])
def test_the_held_out_rows_are_training_rows_that_no_epoch_trains_on(kind):
    job = load(job_of(kind))
    held_out = hold_out(job, resolve(job), None, None)
    whole = plan_run(resolve(job), "run", checks_step=False)
    plan = plan_run(resolve(held_out.applied_to(job)), "run", checks_step=False)
    trained, scored, known = rows_of(plan.loader, 8), rows_of(plan.eval_runners[0].loader, 1), rows_of(whole.loader, 8)
    assert not trained & scored
    assert len(scored & known) == held_out.rows > 0.1 * len(known)
    assert known <= trained | scored


@pytest.mark.long
@pytest.mark.parametrize(
    ("change", "reason"), [(lambda rows: rows.shuffle(0), "shuffles itself"), (lambda x: x.to_iter_dataset(), "stream")]
)
def test_rows_without_a_lasting_number_need_other_data_to_choose_on(change, reason):
    rows = grain.MapDataset.source([{"x": x, "y": y} for x, y in zip(*ROWS.values(), strict=True)])
    job = load(tiny(train_dataset=change(rows)))
    with pytest.raises(JComposerError, match=f"{reason}.*--held-out"):
        hold_out(job, resolve(job), None, None)
    assert hold_out(job, resolve(job), None, ROWS).rows == 300
