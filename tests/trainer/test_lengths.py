"""Rows of varying length are padded to a few lengths. The reference is PyTorch, or the same run with no padding."""

import copy
import warnings

import grain
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from tokenizers import Tokenizer, models
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset

import jcomposer
from jcomposer import JComposerError
from jcomposer.data.pipeline.padding import Padding, is_ragged, rounded_up, stacked
from jcomposer.utils.errors import JComposerWarning
from tests.support import ONE_DEVICE, StopAt, assert_same_bits, long, losses

PAD, WORDS = 1, 50
SMALL = {"vocab_size": WORDS, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": PAD}
BERT = SMALL | {"intermediate_size": 16, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
GPT = SMALL | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 2, "eos_token_id": 2}
T5 = SMALL | {"d_kv": 8, "d_ff": 16, "dropout_rate": 0.0, "decoder_start_token_id": PAD}


def sentences(count=24, longest=29, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(3, WORDS, random.integers(3, longest + 1)).tolist() for _ in range(count)]


def rows(kind="class", **sizes):
    labels = {
        "class": lambda ids: {"labels": ids[0] % 2},
        "tags": lambda ids: {"labels": [token % 2 for token in ids]},
        "target": lambda ids: {"labels": ids[: 1 + ids[0] % 3] * (1 + ids[1] % 4)},
        "none": lambda ids: {},
    }
    return [{"input_ids": ids, **labels[kind](ids)} for ids in sentences(**sizes)]


def tokenizer(side="right"):
    words = Tokenizer(models.WordLevel({str(index): index for index in range(WORDS)}, "0"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token=str(PAD), padding_side=side)


def module(head, **settings):
    torch.manual_seed(0)
    kind = getattr(transformers, head)
    return kind(kind.config_class(initializer_range=0.3, **settings))


class Shapes(jcomposer.Callback):
    def __init__(self):
        self.trained, self.evaluated = set(), set()

    def batch_start(self, run):
        self.trained.add(widths(run.batch))

    def eval_batch_start(self, run):
        self.evaluated.add(widths(run.batch))


def widths(batch):
    arrays = [batch[key] for key in ("input_ids", "labels") if key in batch] if isinstance(batch, dict) else batch[:1]
    return tuple(x.shape[1] for x in arrays if x.ndim > 1)


def settings(model, data, **changes):
    usual = {"model": model, "train_dataset": data, "batch_size": 4, "max_duration": "1ep", "log_interval": "1ba"}
    return usual | {"optimizer": {"sgd": {"lr": 0.1}}, "schedulers": [], "parallelism": ONE_DEVICE} | changes


def train(model, data, **changes):
    shapes = Shapes()
    result = jcomposer.train(**settings(model, data, **changes), callbacks=[shapes])
    return result, shapes


def in_pytorch(model, batches, loss=lambda model, batch: model(**batch).loss):
    model = copy.deepcopy(model).train()
    optimizer, found = torch.optim.SGD(model.parameters(), 0.1), []
    for batch in batches:
        optimizer.zero_grad()
        found.append(loss(model, batch))
        found[-1].backward()
        optimizer.step()
    return [each.item() for each in found]


JOBS = {
    "roberta": ("RobertaForSequenceClassification", BERT | {"max_position_embeddings": 31}, "class", "right"),
    "gpt2": ("GPT2ForSequenceClassification", GPT | {"n_positions": 29}, "class", "right"),
    "gpt2 on the left": ("GPT2ForSequenceClassification", GPT, "class", "left"),
    "causal": ("GPT2LMHeadModel", GPT, "none", "right"),
    "tags": ("BertForTokenClassification", BERT, "tags", "right"),
    "t5": ("T5ForConditionalGeneration", T5, "target", "right"),
}
COLLATORS = {
    "class": transformers.DataCollatorWithPadding,
    "none": lambda words: transformers.DataCollatorForLanguageModeling(words, mlm=False),
    "tags": transformers.DataCollatorForTokenClassification,
    "target": transformers.DataCollatorForSeq2Seq,
}


def job(name):
    head, config, kind, side = JOBS[name]
    return module(head, **config), DataLoader(rows(kind), 4, collate_fn=COLLATORS[kind](tokenizer(side)))


@pytest.mark.parametrize("name", list(map(long, JOBS)))
def test_a_collators_batches_share_one_shape_and_keep_their_losses_and_tokens(name):
    model, loader = job(name)
    assert len({widths(dict(batch)) for batch in loader}) > 2
    result, shapes = train(model, loader)
    assert len(shapes.trained) == 1
    np.testing.assert_allclose(losses(result), in_pytorch(model, loader), rtol=1e-4)
    assert result.metrics["time/token"] == sum(map(len, sentences()))


@pytest.mark.parametrize("name", [long("gpt2"), long("tags"), long("t5")])
def test_a_hugging_face_data_set_needs_no_collator(name):
    datasets = pytest.importorskip("datasets")
    model, loader = job(name)
    result, shapes = train(model, jcomposer.data.Examples(loader.dataset, shuffle=False), val_dataset=None)
    np.testing.assert_allclose(losses(result), in_pytorch(model, loader), rtol=1e-4)
    table = datasets.Dataset.from_list(loader.dataset)
    whole = loader.collate_fn(loader.dataset)
    scores = jcomposer.Trainer(**settings(model, table, val_dataset=table)).eval()
    assert scores["loss/eval/total"] == pytest.approx(model(**whole).loss.item(), rel=1e-4)
    assert len(shapes.trained) == 1


@pytest.mark.long
def test_predictions_for_each_token_stay_in_their_places():
    model, loader = job("tags")
    predicted = jcomposer.Trainer(**settings(model, loader)).predict(loader)
    for outputs, ids in zip(predicted, sentences(), strict=True):
        expected = model(torch.tensor([ids])).logits[0].detach()
        np.testing.assert_allclose(outputs[: len(ids)], expected, atol=1e-4)


class Reader(nn.Module):
    """Classifies by its last state, or by the mean over what is no padding. Its head starts at zero."""

    def __init__(self, pool, positions=64):
        super().__init__()
        torch.manual_seed(0)
        self.pool, self.words, self.head = pool, nn.Embedding(WORDS, 8), nn.Linear(8, 2)
        self.places, self.cell = nn.Parameter(torch.randn(positions, 8)), nn.LSTM(8, 8, batch_first=True)
        nn.init.zeros_(self.head.weight)

    def forward(self, ids):
        x, is_word = self.words(ids) + self.places[: ids.shape[1]], (ids != 2)[..., None]
        if self.pool == "state":
            return self.head(self.cell(x)[0][:, -1])
        return self.head(self.words(ids[:, -1]) if self.pool == "last" else (x * is_word).sum(1) / is_word.sum(1))


def by_hand(side="right", **sizes):
    def collate(batch):
        ids = pad_sequence([torch.tensor(ids) for ids in batch], batch_first=True, padding_value=2, padding_side=side)
        return ids, torch.tensor([ids[0] % 2 for ids in batch])

    return DataLoader(sentences(**sizes), 4, collate_fn=collate)


def classified(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


@pytest.mark.parametrize(("pool", "side"), [long("mean", "right"), long("last", "left")])
def test_a_collator_of_ones_own_is_followed_in_its_value_and_its_side(pool, side):
    model, loader = Reader(pool, positions=29), by_hand(side)
    result, shapes = train(model, loader)
    assert len(shapes.trained) == 1
    np.testing.assert_allclose(losses(result), in_pytorch(model, loader, classified), rtol=1e-4)


@pytest.mark.long
def test_a_model_that_padding_would_change_keeps_its_rows_and_is_told_once():
    model, loader = Reader("state"), by_hand(count=12)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", JComposerWarning)
        result, shapes = train(model, loader, val_dataset=loader)
    assert sum("pad_to_multiple_of" in str(each.message) for each in caught) == 1
    assert shapes.trained == shapes.evaluated == set(map(widths, loader))
    np.testing.assert_allclose(losses(result), in_pytorch(model, loader, classified), rtol=1e-4)


class Bag(nnx.Module):
    def __init__(self, *, masks=True, positions=40, norm=False):
        rngs, self.masks = nnx.Rngs(0), masks
        self.words, self.places = nnx.Embed(WORDS, 8, rngs=rngs), nnx.Embed(positions, 8, rngs=rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs) if norm else None
        self.head = nnx.Linear(8, 2, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, ids, attention_mask=None):
        x = jnp.tanh(self.words(ids) + self.places(jnp.arange(ids.shape[1])))
        x = self.norm(x) if self.norm else x
        return self.head(x.mean(1, where=attention_mask[..., None] > 0 if self.masks else None))


def padded_by_hand(examples, length=40):
    ids = np.array([row["input_ids"] + [0] * (length - len(row["input_ids"])) for row in examples])
    arrays = {"input_ids": ids, "attention_mask": np.sign(ids), "labels": np.array([x["labels"] for x in examples])}
    return jcomposer.data.Examples(arrays, shuffle=False)


class Stream(IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return iter(self.examples)


FORMS = {
    "list": lambda rows: jcomposer.data.Examples(rows, shuffle=False),
    "columns": lambda rows: jcomposer.data.Examples({key: [x[key] for x in rows] for key in rows[0]}, shuffle=False),
    "grain": lambda rows: grain.MapDataset.source(rows).to_iter_dataset(),
    "iterable": Stream,
    "iterable with a collator": lambda rows: DataLoader(Stream(rows), 4, collate_fn=COLLATORS["class"](tokenizer())),
    "tensors": lambda rows: DataLoader([{key: torch.tensor(x) for key, x in row.items()} for row in rows], 4),
}


@pytest.mark.parametrize("form", ["list", *map(long, list(FORMS)[1:])])
def test_a_flax_model_takes_rows_of_any_length_in_any_form(form):
    data, plain = FORMS[form](rows()), padded_by_hand(rows())
    (result, shapes), (expected, _) = train(Bag(), data, val_dataset=data), train(Bag(), plain, val_dataset=plain)
    assert len(shapes.trained) == len(shapes.evaluated) == 1
    np.testing.assert_allclose(losses(result), losses(expected), rtol=1e-5)
    for key in ("time/token", "loss/eval/total", "metrics/eval/accuracy"):
        assert result.metrics[key] == pytest.approx(expected.metrics[key], rel=1e-5)


@pytest.mark.parametrize("model", [{"masks": False}, {"norm": True}])
def test_rows_with_no_collator_are_refused_where_padding_would_count(model):
    with pytest.raises(JComposerError, match="padding them further would change this model's results"):
        train(Bag(**model), rows())


def test_a_wrong_label_is_not_blamed_on_the_padding():
    with pytest.raises(JComposerError, match="has 7 as a label"):
        train(Bag(masks=False), [row | {"labels": 7} for row in rows()])


def test_a_width_that_never_varies_stays():
    examples = [{"input_ids": ids[:3], "labels": 1} for ids in sentences()]
    assert train(Bag(masks=False), examples)[1].trained == {(3,)}


@pytest.mark.long
def test_rows_longer_than_the_surveyed_ones_stay_within_the_positions_and_resume_exactly():
    examples = [*rows(count=128, longest=14), *rows(count=40, longest=37, seed=1)]
    config = settings(Bag(positions=37), FORMS["grain"](examples), save_interval="1ep")
    whole, shapes = train(config["model"], config["train_dataset"])
    assert max(shapes.trained) == (37,)
    assert len(shapes.trained) <= 5
    np.testing.assert_allclose(losses(whole), losses(train(Bag(positions=37), padded_by_hand(examples, 37))[0]), 1e-5)
    jcomposer.train(**config, run_name="cut", callbacks=[StopAt(35)])
    assert_same_bits(jcomposer.train(**config, run_name="cut", callbacks=[StopAt(35)]).state.params, whole.state.params)


@pytest.mark.long
def test_a_built_in_model_learns_only_the_rows_own_tokens():
    model = {"gpt2": {"n_layer": 1, "n_head": 2, "n_embd": 16, "n_positions": 30, "vocab_size": WORDS}}
    model["gpt2"] |= {"dropout": 0.0, "embd_dropout": 0.0, "attn_dropout": 0.0}
    plain = {key: x for key, x in padded_by_hand(rows(), 30).data.items() if key != "labels"}
    result, shapes = train(model, FORMS["list"](rows("none")))
    assert max(shapes.trained) <= (30,)
    expected, _ = train(model, jcomposer.data.Examples(plain, shuffle=False))
    np.testing.assert_allclose(losses(result), losses(expected), rtol=1e-5)


def test_lengths_are_rounded_up_to_few_and_past_no_limit():
    assert {rounded_up(length, [100]) for length in range(1, 129)} == {8, 16, 24, 32, 48, 64, 96, 100, 128}


def test_gaps_on_the_right_are_not_filled_for_a_model_that_needs_them_on_the_left():
    batch = {"ids": stacked([5, 6], [7])}
    assert Padding([[(0, 1)]], fills=[2]).pad(batch, [3])["ids"].tolist() == [[5, 6, 2], [7, 2, 2]]
    assert is_ragged(Padding([[(0, 1)]], fills=[2], left=True).pad(batch, [3]))
