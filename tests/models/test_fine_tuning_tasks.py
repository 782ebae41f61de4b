"""Tags, targets, embeddings, preferences, a teacher and frozen weights, each against a plain PyTorch loop."""

import copy

import numpy as np
import pytest
import torch
import transformers
from flax import linen
from torch import nn

import jcomposer
from jcomposer import JComposerError
from jcomposer.data.conventions import check_targets
from jcomposer.interop import export, to_torch
from tests.interop.architectures import TEXT, tokens
from tests.interop.test_any_pretrained import T5, saved, tagged
from tests.support import ConvNet, StopAt, assert_close, assert_same_bits, images, losses, tiny

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore:No tokenizer is written")]
F, RATE, STEPS = nn.functional, 0.1, 4
DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def run(model, batch, **changes):
    data = {key: x.numpy() for key, x in batch.items()}
    config = tiny(model=model, train_dataset=data, val_dataset=data, batch_size=4, max_duration=f"{STEPS}ba")
    return jcomposer.train(config | {"optimizer": {"sgd": {"lr": RATE}}, "eval_interval": "1dur"} | changes)


def assert_same_losses(result, module, loss):
    """In training, and then in the evaluation."""
    optimizer, expected = torch.optim.SGD([x for x in module.parameters() if x.requires_grad], RATE), []
    for _ in range(STEPS + 1):
        optimizer.zero_grad()
        (value := loss(module)).backward()
        optimizer.step()
        expected.append(value.item())
    assert abs(expected[0] - expected[-1]) > 2e-3
    assert_close([*losses(result), result.metrics["loss/eval/total"]], expected, 2e-4)


def loaded(head):
    return getattr(transformers, f"AutoModel{head}").from_pretrained("base")


def test_tags():
    model, batch = saved("bert", "ForTokenClassification", **TEXT, num_labels=5), tagged()
    result = run(model, batch, microbatches=2)
    assert_same_losses(result, loaded("ForTokenClassification"), lambda module: module(**batch).loss)


def test_targets():
    model, batch = saved("t5", "ForSeq2SeqLM", **T5), tokens("labels")
    batch["labels"][1, 3:] = -100
    result = run(model, batch, task="sequence_to_sequence", microbatches=2)
    assert_same_losses(result, loaded("ForSeq2SeqLM"), lambda module: module(**batch).loss)


@pytest.mark.parametrize(
    ("pooling", "layout"), [("mean", {"microbatches": 3}), ("cls", {"microbatches": 2, "parallelism": {"fsdp": 2}})]
)
def test_embeddings_see_the_whole_batch_however_it_is_split(pooling, layout):
    model, batch, other = saved("bert", **TEXT, initializer_range=0.2), tokens(), tokens()
    batch |= {"positive_ids": other["input_ids"][:, :9], "positive_mask": other["attention_mask"][:, :9].flip(0)}

    def embedded(module, ids, mask):
        x = module(ids, mask).last_hidden_state
        return F.normalize(x[:, 0] if pooling == "cls" else (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    def loss(module):
        texts = embedded(module, batch["input_ids"], batch["attention_mask"])
        positives = embedded(module, batch["positive_ids"], batch["positive_mask"])
        return F.cross_entropy(texts @ positives.T / 0.5, torch.arange(4))

    result = run(model, batch, task={"contrastive": {"pooling": pooling, "temperature": 0.5}}, **layout)
    assert_same_losses(result, loaded(""), loss)


def preferences():
    def side(ids, mask):
        return ids, mask, ids.masked_fill((mask == 0) | (torch.arange(ids.shape[1]) < 3), -100)

    chosen, rejected = side(*tokens().values()), side(*(x[:, :10] for x in tokens().values()))
    names = "input_ids", "attention_mask", "labels", "rejected_ids", "rejected_mask", "rejected_labels"
    return dict(zip(names, chosen + rejected, strict=True))


def dpo_loss(batch, reference):
    def log_probability(module, ids, mask, labels):
        return -F.cross_entropy(module(ids, mask).logits[:, :-1].mT, labels[:, 1:], reduction="none").sum(1)

    def margin(module):
        return log_probability(module, *[*batch.values()][:3]) - log_probability(module, *[*batch.values()][3:])

    first = margin(reference).detach()
    return lambda module: -F.logsigmoid(0.3 * (margin(module) - first)).mean()


DPO = {"dpo": {"beta": 0.3}}


@pytest.mark.parametrize("kind", ["llama", "gpt_neox"])
def test_preferences(kind):
    model, batch = saved(kind, "ForCausalLM", **TEXT), preferences()
    settings = {"task": DPO, "microbatches": 2, "save_interval": "2ba"}
    result, module = run(model, batch, **settings), loaded("ForCausalLM")
    assert_same_losses(result, module, dpo_loss(batch, module))

    run(model, batch, **settings, run_name="run", callbacks=[StopAt(2)])
    assert_close(losses(run(model, batch, **settings, run_name="run", parallelism={"fsdp": 2})), losses(result), 1e-4)
    scores = jcomposer.evaluate(result.run_dir, val_dataset={key: x.numpy() for key, x in batch.items()})
    assert_close(scores["loss/eval/total"], result.metrics["loss/eval/total"])
    assert export(result.run_dir, "tuned", format="hf").difference < 1e-4
    again = run(model, batch, task=DPO, load_path=result.run_dir, load_weights_only=True)
    assert_close(losses(again)[0], np.log(2))


def test_preferences_under_lora_start_from_a_trained_adapter():
    peft = pytest.importorskip("peft")
    model, batch = saved("llama", "ForCausalLM", **TEXT, initializer_range=0.3), preferences()
    lora = {"methods": [{"lora": {"r": 2, "lora_alpha": 8}}], "save_interval": "1dur"}
    tuned = run(model, {key: batch[key] for key in [*batch][:3]}, **lora)
    export(tuned.run_dir, "adapter", format="peft")
    result = run(model, batch, task=DPO, load_path=tuned.run_dir, load_weights_only=True, **lora)
    module = peft.PeftModel.from_pretrained(loaded("ForCausalLM"), "adapter", is_trainable=True)
    assert_same_losses(result, module, dpo_loss(batch, module))
    assert sum(x.size for name, x in result.state.buffers.items() if "reference" in name) == 2 * 2 * 2 * 2 * 16
    assert export(result.run_dir, "aligned", format="peft").difference < 1e-4


def classifier(width):
    return nn.Sequential(nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.Flatten(), nn.Linear(4 * width, 3))


def test_a_teacher_composes_with_smoothing():
    torch.manual_seed(0)
    student, teacher = nn.Sequential(nn.Flatten(), nn.Linear(48, 3)), classifier(8)
    x, y = torch.randn(4, 3, 4, 4), torch.tensor([0, 1, 2, 1])

    def loss(module):
        taught = F.softmax(copy.deepcopy(teacher).eval()(x) / 3, 1).detach()
        soft = F.kl_div(F.log_softmax(module(x) / 3, 1), taught, reduction="batchmean")
        return 0.3 * F.cross_entropy(module(x), y, label_smoothing=0.1) + 0.7 * 9 * soft

    methods = ["label_smoothing", {"distillation": {"teacher": teacher, "temperature": 3, "weight": 0.7}}]
    result = run(student, {"x": x, "y": y}, methods=methods, microbatches=2)
    result.metrics["loss/eval/total"] = loss(jcomposer.interop.to_torch_module(result, copy.deepcopy(student))).item()
    assert_same_losses(result, student, loss)


def test_a_teacher_from_the_hub_teaches_each_token_and_one_from_a_run_resumes():
    saved("gpt_neox", "ForCausalLM", **TEXT, initializer_range=0.5)
    model, batch = {"gpt2": {"n_layer": 1, "n_head": 2, "n_embd": 16, "vocab_size": 50, "dropout": 0.0}}, tokens()
    settings = {"methods": [{"distillation": {"teacher": "base", "temperature": 1}}], "save_interval": "2ba"}
    result = run(model, batch, **settings, optimizer={"sgd": {"lr": 0}}, max_duration="1ba")
    own, taught = np.asarray(result.model(batch["input_ids"].numpy())), loaded("ForCausalLM")(**batch).logits
    soft = F.kl_div(torch.tensor(own).log_softmax(-1), taught.softmax(-1), reduction="none").sum(-1)
    assert_close(
        result.metrics["loss/train/distillation"], soft[:, :-1][batch["attention_mask"][:, 1:] == 1].mean().item(), 1e-4
    )

    settings["methods"] = [{"distillation": {"teacher": str(result.run_dir)}}]
    run(model, batch, **settings, run_name="run", callbacks=[StopAt(2)])
    assert_same_bits(run(model, batch, **settings, run_name="run").state, run(model, batch, **settings).state)
    with pytest.raises(JComposerError, match=r"teacher.*gives outputs of shape \(4, 12, 50\).*same classes"):
        run({"gpt2": model["gpt2"] | {"vocab_size": 64}}, batch, **settings)


def test_what_is_frozen_has_no_moments_and_does_not_change():
    config = tiny(model=ConvNet(), train_dataset=images(16), optimizer="adamw", methods=["ema"])
    before = to_torch(config["model"])
    frozen = [name for name in before if name.startswith("norm.") or name == "down.weight"]
    result = jcomposer.train(config, freeze=["norm", "down.weight"])
    after = to_torch(result)
    assert {name for name in before if torch.equal(before[name], after[name])} == set(frozen)
    assert "down.kernel" not in str(result.state.opt_state)
    with pytest.raises(JComposerError, match="'dwon' matches no weight"):
        jcomposer.Trainer(config, freeze="dwon")


def test_a_linen_module_s_weights_are_frozen_too():
    model = linen.Sequential([linen.Dense(8), linen.relu, linen.Dense(4)])
    first, last = (jcomposer.train(tiny(model=model, freeze="layers_0", max_duration=f"{n}ba")).state for n in (1, 3))
    assert sorted(last.params) == ["layers_2.bias", "layers_2.kernel"]
    assert_same_bits(first.buffers, last.buffers)


def test_a_run_with_frozen_weights_is_the_start_of_one_with_lora():
    first = jcomposer.train(tiny(freeze="fc1", save_interval="1dur"))
    second = jcomposer.train(tiny(methods=["lora"], load_path=first.run_dir, load_weights_only=True))
    assert_same_bits(second.state.buffers["fc2.kernel"], first.state.params["fc2.kernel"])


def test_a_teacher_that_numbers_the_classes_otherwise_is_refused_in_any_letter_case():
    with pytest.raises(JComposerError, match="numbers the class 'YES' as 1"):
        check_targets({"classes": {"YES": 0, "NO": 1}}, {"classes": {"yes": 1, "no": 0}})


@pytest.mark.parametrize(("kind", "head", "sizes"), [("roberta", "ForMaskedLM", TEXT), ("t5", "ForSeq2SeqLM", T5)])
def test_embeddings_under_lora_open_again_whatever_head_the_model_came_with(kind, head, sizes):
    batch = tokens()
    batch |= {"positive_ids": batch["input_ids"], "positive_mask": batch["attention_mask"]}
    result = run(saved(kind, head, **sizes), batch, task="contrastive", methods=["lora"], save_interval="1dur")
    assert export(result.run_dir, "tuned", format="hf").difference < 1e-4


def test_a_decoder_classifies_by_its_last_token_whatever_pads_the_rows():
    model, batch = saved("gpt2", "ForSequenceClassification", **TEXT | {"pad_token_id": 2}), tokens()
    batch["labels"] = torch.tensor([0, 1, 1, 0])
    padded = batch | {"input_ids": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, 2)}
    batch["input_ids"] *= batch["attention_mask"]
    assert_same_losses(run(model, batch), loaded("ForSequenceClassification"), lambda module: module(**padded).loss)


def test_a_module_that_has_trained_teaches_and_trains_on():
    model, batch = saved("roberta", "ForMaskedLM", **TEXT), tokens() | {"labels": torch.tensor([0, 1, 1, 0])}
    first = run(model, batch, methods=["lora"], save_interval="1dur")
    methods = [{"distillation": {"teacher": str(first.run_dir)}}]
    second = run(jcomposer.load_model(first.run_dir), batch, methods=methods, max_duration="1ba")
    assert_close(
        [second.metrics[f"loss/train/{x}"] for x in ("labels", "distillation")], [first.metrics["loss/eval/total"], 0]
    )
    with pytest.raises(JComposerError, match="task.*first weights, which only a run of that task keeps"):
        jcomposer.evaluate(first.run_dir, task="dpo", val_dataset={key: x.numpy() for key, x in batch.items()})
