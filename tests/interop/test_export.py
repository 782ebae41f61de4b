import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
from flax import nnx

import jcomposer
from jcomposer import JComposerError, interop
from jcomposer.models import LanguageModeling
from tests.interop import twins
from tests.reference import nchw
from tests.support import assert_close, tiny


def state_dicts(result):
    yield interop.to_torch(result.model)
    yield interop.to_torch(result.run_dir)
    yield torch.load(interop.export(result.run_dir, "model.pt"), weights_only=True)
    yield safetensors.torch.load_file(interop.export(result.run_dir, "model.safetensors"))


@pytest.mark.parametrize(
    ("model", "shape", "methods", "twin"),
    [
        ("mlp", (4, 5, 3), [{"ema": {"half_life": "1ba", "ema_start": "0ba"}}], lambda: twins.MLP(60)),
        ("mnist_classifier", (28, 28, 1), [], twins.MnistClassifier),
        ("resnet20_cifar10", (16, 16, 3), ["blurpool"], lambda: twins.ResNet20(blur=True)),
    ],
)
def test_vision_models_load_strictly_and_agree(model, shape, methods, twin):
    data = {"synthetic": {"shape": shape, "num_samples": 32}}
    result = jcomposer.train(tiny(model=model, train_dataset=data, methods=methods, save_interval="1dur"))
    images = np.random.default_rng(0).normal(size=(4, *shape)).astype(np.float32)
    logits = jax.jit(lambda model: model(images))(jcomposer.load_model(result.run_dir))
    for state in state_dicts(result):
        (module := twin().eval()).load_state_dict(state, strict=True)
        assert_close(module(torch.tensor(nchw(images))).detach().numpy(), logits, 1e-4)


def test_gpt2_trained_on_a_mesh_equals_transformers_with_its_head_tied():
    import transformers

    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 32, "n_positions": 12, "vocab_size": 50}
    ids = np.random.default_rng(0).integers(50, size=(16, 12))
    config = tiny(model={"gpt2": sizes}, train_dataset={"input_ids": ids}, optimizer={"adam": {"lr": 0.03}})
    result = jcomposer.train(config, save_interval="1dur", parallelism={"fsdp": 4})
    mask = (np.arange(12) < np.arange(2, 18)[:, None]).astype(int)
    mask[0] = mask[3, ::-1]  # padded on the left
    batch, task = {"input_ids": ids, "attention_mask": mask}, LanguageModeling()
    logits = np.asarray(result.model(ids, mask))
    loss = task.losses(result.model, batch, None).sum() / task.loss_weights(batch).sum()
    labels = np.where(mask & np.roll(mask, 1, axis=1), ids, -100)
    for state in state_dicts(result):
        module = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
        module.load_state_dict(state, strict=True)
        theirs = module(torch.tensor(ids), attention_mask=torch.tensor(mask), labels=torch.tensor(labels))
        assert_close(theirs.logits.detach().numpy()[mask == 1], logits[mask == 1], 1e-4)
        assert_close(theirs.loss.item(), loss, 1e-4)
    state = torch.load("model.pt", weights_only=True)
    assert state["lm_head.weight"].data_ptr() == state["transformer.wte.weight"].data_ptr()


def test_a_layer_without_a_rule_is_named():
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.PReLU())
    with pytest.raises(JComposerError, match=r"'layers\.1' \(PReLU\)"):
        interop.to_torch(model)


def test_bf16_weights_convert_and_safetensors_needs_no_torch(monkeypatch):
    model = nnx.Linear(2, 3, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    expected = interop.to_torch(model)["weight"]
    np.testing.assert_array_equal(expected.float(), model.kernel[...].astype("float32").T)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", None)
        path = interop.export(model, "model.safetensors")
        with pytest.raises(JComposerError, match="pip install torch"):
            interop.export(model, "model.pt")
    assert safetensors.torch.load_file(path)["weight"].equal(expected)


def test_padding_that_pytorch_cannot_express_warns():
    with pytest.warns(jcomposer.JComposerWarning, match="SAME padding with a stride"):
        interop.to_numpy(nnx.Conv(3, 4, (3, 3), 2, rngs=nnx.Rngs(0)))
