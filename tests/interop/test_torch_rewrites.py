"""Methods, optimizers and losses on a PyTorch module, against PyTorch itself."""

import copy
import functools

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import jcomposer
from jcomposer import JComposerError
from jcomposer.interop import export, from_torch_module, to_torch_module
from jcomposer.prompting.encoding import Limits
from tests.interop.architectures import ARCHITECTURES
from tests.support import assert_close, losses, tiny

F = nn.functional


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def network():
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding="same"), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 16, 3, 2, 1), nn.GroupNorm(2, 16), nn.Flatten(), nn.Linear(64, 32)),
        *(nn.LayerNorm(32), nn.Dropout(0.1), nn.Linear(32, 4)),
    )


def pictures():
    labels = torch.arange(32) % 4
    return TensorDataset(torch.randn(32, 3, 8, 8) + labels[:, None, None, None] / 2, labels)


def run(module, data, **changes):
    config = tiny(model=module, train_dataset=DataLoader(data, 16), batch_size=16, optimizer={"sgd": {"lr": 0.05}})
    return jcomposer.train(config | changes)


def torch_losses(module, data, optimizer, criterion=F.cross_entropy):
    found = []
    for x, y in [*DataLoader(data, 16)] * 2:
        optimizer.zero_grad()
        (loss := criterion(module(x), y)).backward()
        optimizer.step()
        found.append(loss.item())
    return found


REWRITES = {
    "lora": {"methods": [{"lora": {"r": 2}}]},
    "blurpool": {"methods": ["blurpool"]},
    "squeeze_excite": {"methods": [{"squeeze_excite": {"min_channels": 16, "latent_channels": 4}}]},
    "factorize": {"methods": [{"factorize": {"min_channels": 16, "min_features": 32, "latent_features": 4}}]},
    "weight_standardization": {"methods": ["weight_standardization"]},
    "ghost_batchnorm": {"methods": [{"ghost_batchnorm": {"ghost_batch_size": 4}}]},
    "gyro_dropout": {"methods": ["gyro_dropout"]},
    "adaptive": {"methods": [{"gradient_clipping": {"clipping_type": "adaptive", "clipping_threshold": 0.01}}]},
    "muon": {"optimizer": "muon"},
    "freeze": {"freeze": ["0.weight", "1"]},
}


@pytest.mark.long
@pytest.mark.parametrize("name", REWRITES)
def test_a_method_changes_the_run_and_the_module_comes_back_with_it(name):
    module, data = network(), pictures()
    result = run(
        module,
        data,
        **REWRITES[name],
        val_dataset=data,
        save_interval="1ep",
        activation_checkpointing={"blocks": "[047]"},
    )
    assert abs(losses(result)[-1] - losses(run(module, data))[-1]) > 1e-3
    trained = to_torch_module(result.run_dir, into=module)
    x, y = data.tensors
    assert_close(F.cross_entropy(trained(x), y).item(), result.metrics["loss/eval/total"], 1e-4)


@pytest.mark.long
def test_low_precision_norms_fp8_and_the_tensor_axis_reach_its_layers():
    module, data = network(), pictures()
    plain, narrow = (losses(run(module, data, precision=precision)) for precision in ("fp32", "bf16"))
    lowered = losses(
        run(module, data, precision="bf16", methods=["low_precision_layernorm", "low_precision_groupnorm"])
    )
    for other in (lowered, losses(run(module, data, precision="fp8"))):
        assert other != narrow
        assert_close(other, narrow, 0.1)
    split = run(module, data, parallelism={"tensor": 2, "layer_plan": {"7": "colwise", "10": "rowwise"}})
    assert split.state.params["7.kernel"].addressable_shards[0].data.shape[1] == 16
    assert_close(losses(split), plain, 1e-4)


class Peeking(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 4)

    def forward(self, x):
        return self.second(F.linear(x, self.first.weight))


@pytest.mark.parametrize(
    ("module", "method", "message"),
    [
        (Peeking, "lora", r"reads first.weight itself, .*test_torch_rewrites.py:\d+"),
        (Peeking, "stochastic_depth", "stochastic_depth.*found nothing"),
        (Peeking, "alibi", "alibi.*found nothing"),
    ],
)
def test_a_method_that_cannot_reach_a_layer_is_refused_by_name(module, method, message):
    with pytest.raises(JComposerError, match=message):
        jcomposer.Trainer(tiny(model=module(), methods=[method]))


def plain_network():
    return nn.Sequential(*(part for part in network() if not isinstance(part, nn.Dropout)))


OPTIMIZERS = {
    "groups": lambda m: torch.optim.AdamW(
        [{"params": m[4:].parameters()}, {"params": m[1].parameters(), "lr": 0.03, "weight_decay": 0}], 0.003, eps=1e-4
    ),
    "sgd": lambda m: torch.optim.SGD(m.parameters(), 0.05, 0.9, weight_decay=0.01, nesterov=True),
}


@pytest.mark.long
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_torch_optimizer_and_loss_give_pytorch_s_losses(name):
    module, data = plain_network(), pictures()
    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 5, 0.2, 2]), ignore_index=3, label_smoothing=0.1)
    result = run(module, data, optimizer=OPTIMIZERS[name](module), task=criterion, val_dataset=data)
    assert_close(losses(result), torch_losses(module, data, OPTIMIZERS[name](module), criterion), 2e-4)
    x, y = data.tensors
    assert_close(result.metrics["metrics/eval/accuracy"], (module.eval()(x).argmax(1) == y)[y != 3].float().mean())


@pytest.mark.long
def test_weighted_classes_add_up_over_microbatches():
    module, data = nn.Linear(6, 4), TensorDataset(torch.randn(32, 6), torch.arange(32) % 4)
    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 5, 0.2, 2]))
    result = run(module, data, task=criterion, microbatches=4)
    assert_close(
        losses(result), torch_losses(module, data, torch.optim.SGD(module.parameters(), 0.05), criterion), 1e-4
    )


@pytest.mark.long
def test_a_function_in_pytorch_is_a_loss_on_images_as_pytorch_has_them():
    def criterion(outputs, targets):
        return F.smooth_l1_loss(outputs[:, 0], targets[:, 1]) + outputs.diff(dim=3).abs().mean()

    module, data = nn.Conv2d(3, 2, 1), TensorDataset(torch.randn(32, 3, 4, 5), torch.randn(32, 2, 4, 5))
    result = run(module, data, task=criterion)
    assert_close(
        losses(result), torch_losses(module, data, torch.optim.SGD(module.parameters(), 0.05), criterion), 1e-4
    )


@pytest.mark.long
@pytest.mark.parametrize("criterion", [nn.CrossEntropyLoss(), functools.partial(F.cross_entropy, label_smoothing=0.1)])
def test_a_loss_in_pytorch_takes_a_sequence_s_classes_second(criterion):
    module, data = nn.Conv1d(3, 5, 1), TensorDataset(torch.randn(32, 3, 5), torch.randint(5, (32, 5)))
    result = run(module, data, task=criterion, microbatches=2)
    expected = torch_losses(module, data, torch.optim.SGD(module.parameters(), 0.05), criterion)
    assert_close(losses(result), expected, 1e-4)


@pytest.mark.long
@pytest.mark.parametrize("ignored", [-100, 0])
def test_a_function_that_ignores_a_label_of_a_later_batch_is_not_split(ignored):
    def criterion(outputs, targets):
        return F.cross_entropy(outputs, targets, ignore_index=ignored)

    labels = 1 + torch.arange(32) % 3
    labels[17:20] = ignored
    module, data = nn.Linear(6, 4), TensorDataset(torch.randn(32, 6), labels)
    with pytest.raises(JComposerError, match=f"not a mean over the rows where a label is {ignored}"):
        run(module, data, task=criterion, microbatches=2)
    expected = torch_losses(own := copy.deepcopy(module), data, torch.optim.SGD(own.parameters(), 0.05), criterion)
    assert_close(
        losses(run(module, data, task=nn.CrossEntropyLoss(ignore_index=ignored), microbatches=2)), expected, 1e-4
    )


@pytest.mark.long
def test_nor_is_such_a_function_split_to_fit_in_memory():
    labels = torch.arange(2048) % 4
    labels[1500:1600] = -100
    data = DataLoader(TensorDataset(torch.randn(2048, 2), labels), 1024)
    module = nn.Sequential(nn.Linear(2, 512), nn.Tanh(), nn.Linear(512, 4))
    config = tiny(model=module, train_dataset=data, batch_size=1024, memory_limit="2MiB")
    with pytest.raises(JComposerError, match="not a mean over the rows where a label is -100"):
        jcomposer.train(config, task=functools.partial(F.cross_entropy, label_smoothing=0.1))


def test_bernoulli_draws_at_a_tensor_s_rates():
    class Masking(nn.Linear):
        def forward(self, x):
            return super().forward(x) * torch.bernoulli(torch.full_like(x, 0.2))

    x = torch.randn(512, 8)
    assert np.mean(from_torch_module(Masking(8, 8), x[:2])(x.numpy()) != 0) == pytest.approx(0.2, abs=0.03)


def stepped(module):
    optimizer = torch.optim.Adam(module.parameters())
    module(torch.zeros(6)).sum().backward()
    optimizer.step()
    return {"optimizer": optimizer}


def scheduled(module):
    optimizer = torch.optim.SGD(module.parameters(), momentum=0.9)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=4)
    return {"optimizer": optimizer}


class Reversed(torch.autograd.Function):
    forward, backward = staticmethod(lambda ctx, x: x.clone()), staticmethod(lambda ctx, grad: -grad)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (lambda m: {"optimizer": torch.optim.LBFGS(m.parameters())}, "LBFGS, which has no counterpart. Use one of"),
        (lambda m: {"optimizer": torch.optim.SGD(m.parameters(), maximize=True)}, "maximize=True"),
        (lambda m: {"optimizer": torch.optim.SGD(copy.deepcopy(m).parameters())}, "not the model's"),
        (lambda m: {"task": nn.CrossEntropyLoss(reduction="sum"), "microbatches": 2}, "not a mean over the rows"),
        (stepped, "has taken steps"),
        (scheduled, "has a PyTorch scheduler"),
        (lambda m: {"schedulers": torch.optim.lr_scheduler.StepLR(torch.optim.SGD(m.parameters()), 1)}, "StepLR.*step"),
        (lambda m: {"task": lambda x, y: F.cross_entropy(Reversed.apply(x), y)}, "gradient of outputs is 200.0% off"),
        (lambda m: {"task": lambda x, y: F.cross_entropy(x + torch.randn_like(x), y)}, "draws random numbers"),
    ],
)
def test_what_has_no_counterpart_is_refused_with_what_to_write(settings, message):
    with pytest.raises(JComposerError, match=message):
        jcomposer.Trainer(tiny(model=(module := nn.Linear(6, 4)), **settings(module)))


@pytest.mark.long
@pytest.mark.parametrize("name", ["bert", "gpt_neox"])
def test_padding_reaches_attention_without_a_mask_of_every_pair(name, monkeypatch):
    module, inputs = ARCHITECTURES[name]()
    inputs["attention_mask"] = inputs["attention_mask"].flip(1)  # on the left, so that some queries see no key
    model, masks = from_torch_module(module, inputs), []
    call = jcomposer.layers.Attention.__call__
    monkeypatch.setattr(
        jcomposer.layers.Attention, "__call__", lambda *args: masks.append(args[4].shape) or call(*args)
    )
    model(**jax.tree.map(np.asarray, inputs))
    assert masks == [(4, 12)] * 2


@pytest.mark.long
def test_programs_take_pytorch_s_inputs_and_any_number_of_rows():
    import onnxruntime

    module, data = network(), pictures()
    result = run(module, data, methods=["blurpool"], save_interval="1ep")
    for file in ("model.onnx", "model.pt2"):
        assert export(result.run_dir, file, into=module).difference < 1e-4
    x, expected = data.tensors[0][:5], to_torch_module(result.run_dir, into=module)(data.tensors[0][:5]).detach()
    assert_close(onnxruntime.InferenceSession("model.onnx").run(None, {"input": x.numpy()})[0], expected, 1e-4)
    assert_close(torch.export.load("model.pt2").module()(x).detach(), expected, 1e-4)


@pytest.mark.long
def test_a_causal_model_continues_a_text_as_in_transformers():
    module, inputs = ARCHITECTURES["gpt_neox"]()
    ids = inputs["input_ids"][:, :5]
    ours = jcomposer.models.generate(from_torch_module(module, ids), ids.numpy(), max_new_tokens=4)
    theirs = module.eval().generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, eos_token_id=None)
    np.testing.assert_array_equal(ours, theirs[:, 5:])
    assert Limits.of(from_torch_module(module, ids)).vocab_size == 50


@pytest.mark.long
def test_a_loss_in_pytorch_takes_rows_of_varying_length():
    def collate(rows):
        pad = functools.partial(nn.utils.rnn.pad_sequence, batch_first=True)
        return pad(rows), pad([row % 3 for row in rows], padding_value=-100)

    def criterion(outputs, targets):
        return F.cross_entropy(outputs.flatten(0, 1), targets.flatten())

    module, rows = nn.Embedding(9, 3), [torch.randint(9, (3 + index // 2,)) for index in range(32)]
    result = run(
        module, rows, train_dataset=DataLoader(rows, 16, collate_fn=collate), task=criterion, max_duration="1ba"
    )
    ids, tags = collate(rows[:16])
    assert_close(losses(result), [criterion(module(ids), tags).item()])


@pytest.mark.long
@pytest.mark.parametrize("name", ["vit", "distilbert"])
def test_a_classifier_s_last_feed_forward_runs_on_one_token(name):
    module, inputs = ARCHITECTURES[name]()
    nodes = (
        from_torch_module(module, inputs).torch_exporter.program(True, (), jax.tree.map(np.asarray, inputs)).graph.nodes
    )
    first, *_, last = (node.meta["val"].shape[1] for node in nodes if "gelu" in node.name)
    assert last == 1 < first
    assert any("read" in node.meta for node in nodes) == (name == "distilbert")


class Reader(nn.Module):
    """One layer of attention that heeds a mask, and then `read` of its results."""

    def __init__(self, read):
        super().__init__()
        self.enter, self.leave, self.read = nn.Linear(6, 6, bias=False), nn.Linear(6, 6), read

    def forward(self, x, mask):
        heads = self.enter(x).abs().log().view(4, 6, 2, 3).transpose(1, 2)
        attended = F.scaled_dot_product_attention(heads, heads, heads, mask)
        return self.read(self.leave(attended.transpose(1, 2).reshape(4, 6, 6)))


@pytest.mark.parametrize(
    ("read", "skips"),
    [
        (lambda x: x[:, 0] + x[:, -2], True),
        (lambda x: x[:, 3:5].sum(1), True),
        (lambda x: x, False),
        (lambda x: x.mean(1), False),
        (lambda x: x.transpose(1, 2)[:, 0], False),
        (lambda x: F.linear(x.permute(0, 2, 1), torch.ones(6, 6)).permute(0, -1, -2)[:, 0], False),
        (lambda x: x[:, 0] + x.flip(1)[:, 0], False),
    ],
)
def test_padding_is_skipped_only_where_nothing_reads_it(read, skips):
    mask = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 0, 0, 0, 0], [0, 0, 0, 1, 1, 1], [1, 0, 1, 0, 1, 0]]) > 0
    module, inputs = Reader(read), (torch.randn(4, 6, 6), mask[:, None, None])
    model, arrays = from_torch_module(module, inputs), tuple(map(np.asarray, inputs))
    assert_close(model(*arrays), module(*inputs).detach().numpy(), 1e-3)
    assert any("read" in node.meta for node in model.torch_exporter.program(True, arrays, {}).graph.nodes) == skips
