"""Any PyTorch module, trained here, against PyTorch itself."""

import copy
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers
from flax import nnx
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import jcomposer
from jcomposer import JComposerError, Task, make_step
from jcomposer.core.model.variables import split
from jcomposer.interop import from_torch_module, to_torch, to_torch_module
from jcomposer.interop.aten import TorchModel
from jcomposer.interop.aten.comparison import _FixedDraws
from tests.interop.architectures import ARCHITECTURES, UNet
from tests.support import StopAt, assert_close, assert_same_bits, case, command, losses, points, tiny


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def as_call(inputs):
    return ((), inputs) if isinstance(inputs, dict) else (inputs, {})


def main_output(outputs):
    return outputs["logits"] if isinstance(outputs, dict) else outputs[0] if isinstance(outputs, tuple) else outputs


@pytest.mark.parametrize("name", [case(name, is_quick=name == "cnn") for name in ARCHITECTURES])
def test_three_steps_of_sgd_end_where_pytorch_s_do(name):
    # A random MobileNet has huge gradients, on which PyTorch's own 32 and 64 bits disagree by 1%.
    assert_trains_as_in_pytorch(*ARCHITECTURES[name](), *(1e-7, 0.05, 1e-3) if name == "mobilenet" else ())


def assert_trains_as_in_pytorch(module, inputs, rate=0.02, tolerance=0.02, of_the_loss=1e-4):
    """With dropout's draws fixed on both sides."""
    args, kwargs = as_call(inputs)
    arrays = jax.tree.map(lambda x: x.numpy(), (args, kwargs))
    task = Task(loss=lambda model, batch, key: jnp.sin(main_output(model.run_graph(None, *batch))).mean())
    step, state = make_step(TorchModel(module), task, optax.sgd(rate))
    optimizer = torch.optim.SGD(module.parameters(), rate)
    before = copy.deepcopy(module.state_dict())
    for _ in range(3):
        state, metrics = step(state, arrays)
        optimizer.zero_grad()
        with _FixedDraws():
            (loss := main_output(module(*args, **kwargs)).sin().mean()).backward()
        optimizer.step()
        assert_close(metrics["loss/train/total"], loss.item(), of_the_loss)

    ours, theirs = to_torch(step.model(state)), module.state_dict()
    assert ours.keys() == theirs.keys()
    for names in (dict(module.named_parameters()), [name for name in theirs if "running" in name]):
        moved, error = (sum((theirs[n] - other[n]).double().square().sum() for n in names) for other in (before, ours))
        assert error <= tolerance**2 * moved


def probe(function, *shape):
    class Probe(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(shape))

        def forward(self, x):
            return function(x + self.weight)

    return Probe(), torch.randint(-2, 3, shape).float()  # with ties, zeros and values at bounds


F = nn.functional
PROBES = {
    "abs": torch.abs,
    "clamp": lambda x: x.clamp(-1, 1),
    "hardtanh": F.hardtanh,
    "relu6": lambda x: F.relu6(3 * x),
    "leaky_relu": F.leaky_relu,
    "max": lambda x: x.max(-1).values + x.amax(-1) + x.min(),
    "maximum": lambda x: torch.maximum(x, x.flip(0)),
    "normalize": lambda x: F.normalize(x * (x[..., :1] > 0), dim=-1),
    "square": lambda x: x**2.0,
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "avg_pool": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True) + F.avg_pool2d(x, 3, 2, 1, True, False),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (4, 5)) + F.adaptive_max_pool2d(x, (4, 5)),
    "masked_row": lambda x: F.scaled_dot_product_attention(x, x, x, torch.ones(6, 6).tril(-1).bool()),
    "detach": lambda x: x * x.detach() + torch.no_grad()(torch.exp)(x),
    "write_through_view": lambda x: (y := x.clone(), y.view(-1)[::2].mul_(3))[0],
    "integers": lambda x: x * (x.long() // 2 + torch.div(x.long(), 2, rounding_mode="trunc") + x.long() % 2),
    "sort": lambda x: x.sort(stable=True, descending=True).values,
    "unfold": lambda x: F.unfold(F.pad(x, (1, 0, 2, -1), value=2.0), 2),
    "antialias": lambda x: sum(F.interpolate(x, (9, 4), mode=mode, antialias=True) for mode in ("bicubic", "bilinear")),
    "resize": lambda x: F.interpolate(x, size=(9, 4), mode="bicubic") + F.interpolate(x, size=(9, 4)),
}


@pytest.mark.parametrize("name", [case(name, is_quick=name in ("clamp", "detach")) for name in PROBES])
def test_operators_have_pytorch_s_gradients_at_ties_and_bounds(name):
    module, x = probe(PROBES[name], 2, 3, 6, 6)
    model = TorchModel(module)
    module(x).sin().sum().backward()
    grads = nnx.grad(lambda model: jnp.sin(model(x.numpy())).sum())(model)
    np.testing.assert_allclose(grads["weight"][...], module.weight.grad, rtol=1e-4, atol=1e-4)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda x: x if x.sum() > 0 else -x,
            r"reads a tensor's values at .*test_torch_modules.py:\d+ \(.*if x.sum.*torch.where",
        ),
        (lambda x: x[x > 0], r"depends on a tensor's values, at .*test_torch_modules.py:\d+"),
        (
            lambda x: torch.lgamma(x.exp()),
            r"calls aten.lgamma.default, which has no rule, at .*test_torch_modules.py:\d+",
        ),
        (Reversed.apply, "the gradient of weight is 200.0% off.*custom backward"),
        (lambda x: x * np.random.rand(), "changes NumPy's random state"),
        (lambda x: x + (x.long() * 2**20 * 2**20 > 0), "output 0 is .* off"),
    ],
    ids=["branch", "mask", "operator", "backward", "numpy", "overflow"],
)
def test_what_would_be_wrong_is_refused_with_its_cause(function, message):
    with pytest.raises(JComposerError, match=message):
        from_torch_module(*probe(function, 4, 3))


def test_a_python_counter_is_refused_before_a_run():
    with pytest.raises(JComposerError, match="changes calls in each call"):
        jcomposer.Trainer(tiny(model=Counting(6, 4)))


def test_modes_ties_and_frozen_weights_are_pytorch_s():
    module = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 8))
    module[4].weight, x = module[0].weight, torch.randn(64, 8)
    module[1].eval().requires_grad_(False)
    model = from_torch_module(module, x)
    assert sorted(split(model)[1].params) == ["0.bias", "0.weight", "2.bias", "2.scale", "4.bias"]
    first, second = model(x.numpy()), model(x.numpy())
    assert abs(first - second).mean() > 0.1
    weights = to_torch(model)
    assert weights["0.weight"] is weights["4.weight"]
    assert (weights["1.num_batches_tracked"], weights["2.num_batches_tracked"]) == (0, 2)
    assert module.training and not module[2].num_batches_tracked
    model.eval()
    assert_close(model(x.numpy()), to_torch_module(model, into=copy.deepcopy(module))(x).detach())


def network():
    blocks = [nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(2)]
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), *blocks, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8 * 3 * 4, 16), nn.Linear(16, 4)
    )


def pictures():
    labels = torch.arange(48) % 4
    return TensorDataset(torch.randn(48, 3, 8, 10) + labels[:, None, None, None] / 2, labels)


def run(module, data, **changes):
    config = tiny(model=module, train_dataset=DataLoader(data, 16), batch_size=16, optimizer={"sgd": {"lr": 0.05}})
    return jcomposer.train(config | changes)


@pytest.mark.long
def test_a_run_has_pytorch_s_losses_and_gives_the_module_back(capsys):
    module, data = network(), pictures()
    before = copy.deepcopy(module.state_dict())
    result = run(module, data, save_interval="1ep", val_dataset=data, run_name="run")
    assert all(torch.equal(x, before[name]) for name, x in module.state_dict().items())

    reference, expected = copy.deepcopy(module), []
    optimizer = torch.optim.SGD(reference.parameters(), 0.05)
    for x, y in [*DataLoader(data, 16)] * 2:
        optimizer.zero_grad()
        (loss := F.cross_entropy(reference(x), y)).backward()
        optimizer.step()
        expected.append(loss.item())
    assert_close(losses(result), expected, 1e-4)
    x, y = data.tensors
    assert_close(result.metrics["loss/eval/total"], F.cross_entropy(reference.eval()(x), y).item(), 1e-4)
    assert to_torch_module(result.run_dir, into=module) is module
    assert_close(module(x).detach(), reference(x).detach(), 1e-4)
    assert_close(jcomposer.load_model(result.run_dir, network())(x.numpy()), result.model(x.numpy()))

    assert command(capsys, "export", "runs/run", "weights.pt")[0] == 0
    network().load_state_dict(torch.load("weights.pt"))


@pytest.mark.long
def test_methods_microbatches_recomputation_and_a_resume_on_a_mesh_work():
    module, data = network(), pictures()
    config = {"methods": ["cutout", "mixup", "label_smoothing", "ema"], "microbatches": 2, "save_interval": "1ba"}
    whole = run(module, data, **config)
    run(module, data, **config, run_name="run", callbacks=[StopAt(2)])
    resumed = run(module, data, **config, run_name="run", parallelism={"fsdp": 4}, activation_checkpointing=True)
    assert "remat" in str(resumed.train_step.trace(resumed.train_step.job.batch).jaxpr).replace("checkpoint", "remat")
    assert_close((losses(resumed), resumed.state.params), (losses(whole), whole.state.params), 1e-4)
    narrow = run(module, data, **config, precision="bf16")
    assert losses(narrow) != losses(whole)
    assert_close(losses(narrow), losses(whole), 0.05)


@pytest.mark.long
def test_a_loss_of_one_s_own_sees_images_as_pytorch_has_them():
    module = UNet().eval()
    module.out[1].p = 0
    x, masks = torch.randn(8, 3, 8, 12), torch.randint(3, (8, 8, 12))

    def own(model, batch, key):
        logits = jax.nn.log_softmax(model(batch["image"]), 1)
        return -jnp.take_along_axis(logits, batch["label"][:, None], 1).mean((1, 2, 3))

    config = tiny(model=module, train_dataset={"image": x.numpy(), "label": masks.numpy()}, max_duration="1ba")
    for task in (Task(loss=own), "segmentation"):
        assert_close(losses(jcomposer.train(config, task=task)), [F.cross_entropy(module(x), masks).item()], 1e-4)


@pytest.mark.long
def test_a_named_factory_trains_on_a_built_in_image_set_and_resumes(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mine", mine := types.ModuleType("mine"))
    mine.net = lambda width=4: nn.Sequential(nn.Conv2d(1, width, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36 * width, 10))
    config = jcomposer.load("digits").to_dict() | {
        "model": {"mine:net": {"width": 8}},
        "max_duration": "3ep",
        "loggers": [],
    }
    config |= {"parallelism": {"fsdp": 1}}
    jcomposer.train(config, run_name="run", callbacks=[StopAt(30)])
    resumed = jcomposer.train(config, run_name="run")
    assert resumed.metrics["metrics/eval/accuracy"] > 0.8
    assert_same_bits(resumed.state, jcomposer.train(config, run_name="whole").state)
    assert "--allow-imports" in command(capsys, "eval", "runs/run")[2]
    scores = jcomposer.evaluate("runs/run", allow_imports=True)
    assert scores["metrics/eval/accuracy"] == resumed.metrics["metrics/eval/accuracy"]


@pytest.mark.long
@pytest.mark.parametrize("name", ["gpt_neox", "bert", "distilbert", "roberta", "t5", "whisper", "vit"])
def test_a_transformers_model_gets_the_loss_of_its_head(name):
    module, inputs = ARCHITECTURES[name]()
    for part in module.modules():
        for setting in ("p", "dropout", "attention_dropout"):
            if isinstance(vars(part).get(setting), float):
                setattr(part, setting, 0.0)
    if name in ("distilbert", "vit"):
        inputs["labels"] = torch.tensor([0, 1, 1, 0])
    elif name in ("gpt_neox", "bert", "roberta"):
        labels = inputs["input_ids"] % 2 if name == "roberta" else inputs["input_ids"]
        inputs["labels"] = labels.masked_fill(inputs["attention_mask"] == 0, -100)
    data = {key: x.numpy() for key, x in inputs.items()}
    result = jcomposer.train(tiny(model=module, train_dataset=data, batch_size=4, max_duration="1ba"))
    assert_close(losses(result), [module(**inputs).loss.item()], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("distilbert/distilbert-base-uncased", "SequenceClassification"),
        ("google/vit-base-patch16-224", "ImageClassification"),
        ("google-t5/t5-small", "Seq2SeqLM"),
    ],
)
@pytest.mark.optimized
def test_a_model_from_the_hub_is_fine_tuned_and_loads_in_transformers(name, head, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    auto = getattr(transformers, f"AutoModelFor{head}")
    module, inputs = auto.from_pretrained(name), {"labels": torch.tensor([0, 1, 1, 0])}
    if head == "ImageClassification":
        inputs["pixel_values"] = torch.randn(4, 3, 224, 224)
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        texts = tokenizer(
            ["dull", "a fine film", "I loved every minute", "never again"], padding=True, return_tensors="pt"
        )
        inputs |= {key: texts[key] for key in ("input_ids", "attention_mask")}
        inputs["labels"] = (
            tokenizer(["no", "yes", "yes", "no"], return_tensors="pt").input_ids if "t5" in name else inputs["labels"]
        )
    before, data = module(**inputs).loss.item(), {key: x.numpy() for key, x in inputs.items()}
    config = tiny(
        model=module, train_dataset=data, val_dataset=data, batch_size=4, max_duration="6ba", eval_interval="1dur"
    )
    result = jcomposer.train(config, optimizer={"adamw": {"lr": 1e-4}})
    to_torch_module(result, into=module).save_pretrained("tuned")
    after = auto.from_pretrained("tuned")(**inputs).loss.item()
    assert after == pytest.approx(result.metrics["loss/eval/total"], abs=1e-3)
    assert after < 0.8 * before


@pytest.mark.long
def test_each_voxel_keeps_its_label():
    module, x, y = nn.Conv3d(2, 3, 1), torch.randn(8, 2, 5, 5, 5), torch.randint(3, (8, 5, 5, 5))
    result = jcomposer.train(tiny(model=module, train_dataset=TensorDataset(x, y), max_duration="1ba"))
    assert_close(losses(result), [F.cross_entropy(module(x), y).item()])


@pytest.mark.long
def test_a_language_model_inside_peft_gets_its_own_loss_and_mask():
    peft = pytest.importorskip("peft")
    module, inputs = ARCHITECTURES["gpt_neox"]()
    module = peft.get_peft_model(module, peft.LoraConfig(target_modules=["query_key_value"]))
    data = {key: x.numpy() for key, x in inputs.items()}
    result = jcomposer.train(tiny(model=module, train_dataset=data, batch_size=4, max_duration="1ba"))
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    assert_close(losses(result), [module(**inputs, labels=labels).loss.item()], 1e-4)
    assert all("lora_" in name for name in result.state.params)


def test_a_loaded_backbone_inside_a_new_module_trains_with_its_dropout():
    backbone = ARCHITECTURES["distilbert"]()[0].eval()
    parts = TorchModel(nn.ModuleList([backbone, nn.Dropout(), nn.Dropout().eval()])).torch_exporter.in_mode(True)
    assert [part.training for part in (parts[0].dropout, *parts[1:])] == [True, True, False]


class Averaging(nn.Linear):
    def forward(self, x, **options):
        self.average = getattr(self, "average", torch.zeros(())) + 1
        return super().forward(x) + self.average


def hooked():
    module = nn.Linear(6, 4)
    module.weight.register_hook(torch.neg)
    return module


def reversed_before_zeros():
    head = nn.Linear(6, 4)
    nn.init.zeros_(head.weight)
    return nn.Sequential(probe(Reversed.apply, 6)[0], head)


@pytest.mark.parametrize(
    ("module", "columns", "message"),
    [
        (hooked, (), "has a hook on a weight's gradient"),
        (reversed_before_zeros, (), "the gradient of 0.weight is 200.0% off"),
        (lambda: Averaging(6, 4), (), "changes average in each call"),
        (lambda: Averaging(6, 4), ("mask",), r"has the entry 'mask', which would not reach the module's \*\*kwargs"),
    ],
)
def test_what_a_run_would_silently_lose_is_refused(module, columns, message):
    data = points()
    with pytest.raises(JComposerError, match=message):
        jcomposer.Trainer(tiny(model=module(), train_dataset=data | dict.fromkeys(columns, data["y"])))


def test_what_a_module_keeps_out_of_autocast_stays_in_32_bits():
    def angles(x):
        with torch.autocast("cpu", enabled=False):
            return x @ torch.ones(1, 1)

    model, x = TorchModel(probe(angles, 1024, 1)[0]), np.arange(1024, dtype=np.float32)[:, None]
    model.dtype = jnp.bfloat16
    assert_same_bits(model(x), x)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_computed_weight_is_copied():
    module = nn.utils.weight_norm(nn.Linear(6, 4))
    assert_close(from_torch_module(module, x := torch.randn(4, 6))(x.numpy()), module(x).detach())


def test_a_module_that_changes_its_weights_is_refused_and_left_as_it_was():
    module = nn.Embedding(9, 4, max_norm=0.5)
    before = module.weight.detach().clone()
    with pytest.raises(JComposerError, match="changes the weight weight as it runs"):
        from_torch_module(module, torch.arange(4))
    assert torch.equal(module.weight, before)
