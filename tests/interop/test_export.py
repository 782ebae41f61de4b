"""From a checkpoint to files and modules."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from flax import nnx

import jcomposer
from jcomposer import JComposerError, interop
from jcomposer.checkpoint import arrays as stored_arrays
from jcomposer.cli import main
from jcomposer.interop import verification
from jcomposer.interop.twins import models
from jcomposer.models import LanguageModeling
from tests.interop import twins
from tests.reference import nchw
from tests.support import ConvNet, assert_close, assert_same_bits, images, tiny

pytestmark = pytest.mark.xdist_group("export")

SIZES = {"n_layer": 2, "n_head": 2, "n_embd": 32, "n_positions": 12, "vocab_size": 50}
IDS = np.random.default_rng(0).integers(50, size=(16, 12))
MASK = (np.arange(12) < np.arange(2, 18)[:, None]).astype(int)
MASK[0] = MASK[3, ::-1]  # padded on the left


def trained(folder, **changes):
    return jcomposer.train(tiny(run_dir=folder, save_interval="1dur") | changes)


@pytest.fixture(scope="module")
def mlp(tmp_path_factory):
    data = {"synthetic": {"shape": (4, 5, 3), "num_samples": 32}}
    return trained(
        tmp_path_factory.mktemp("mlp"), model="mlp", train_dataset=data, methods=[{"ema": {"half_life": "1ba"}}]
    )


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    config = {"model": {"gpt2": SIZES}, "train_dataset": {"input_ids": IDS}, "optimizer": {"adam": {"lr": 0.03}}}
    return trained(tmp_path_factory.mktemp("gpt2"), **config, parallelism={"fsdp": 2, "tensor": 2})


def state_dicts(result):
    yield interop.to_torch(result.model)
    yield interop.to_torch(result.run_dir)
    yield torch.load(interop.export(result.run_dir, "model.pt", verify=False), weights_only=True)
    yield safetensors.torch.load_file(interop.export(result.run_dir, "model.safetensors").path)


def command(capsys, *args):
    with pytest.raises(SystemExit) as exit:
        main(["export", *map(str, args)])
    return exit.value.code or 0, "".join(capsys.readouterr())


def test_the_average_loads_strictly_into_an_independent_module(mlp):
    x = np.random.default_rng(0).normal(size=(4, 4, 5, 3)).astype(np.float32)
    for state in state_dicts(mlp):
        (module := twins.MLP(60)).load_state_dict(state, strict=True)
        assert_close(module(torch.tensor(nchw(x))).detach().numpy(), mlp.model(x), 1e-4)


def test_raw_weights_and_another_dtype(mlp):
    for source in (mlp, mlp.run_dir):
        assert_same_bits(interop.to_numpy(source, raw=True)["fc1.weight"].T, mlp.state.params["fc1.kernel"])
    average = interop.to_torch(mlp.run_dir)["fc1.weight"]
    assert (mlp.state.params["fc1.kernel"] != average.numpy().T).any()
    assert interop.to_torch(mlp.run_dir, dtype=torch.bfloat16)["fc1.weight"].equal(average.bfloat16())
    large = nnx.Linear(1, 1, kernel_init=nnx.initializers.constant(1e6), rngs=nnx.Rngs(0))
    with pytest.raises(JComposerError, match="weight holds values beyond float16"):
        interop.to_torch(large, dtype="fp16")


@pytest.mark.long
def test_gpt2_trained_on_a_mesh_equals_transformers_with_its_head_tied(gpt2):
    import transformers

    batch, task = {"input_ids": IDS, "attention_mask": MASK}, LanguageModeling()
    logits, loss = jax.jit(
        lambda model: (model(IDS, MASK), task.losses(model, batch, None).sum() / task.loss_weights(batch).sum())
    )(gpt2.model)
    labels = np.where(MASK & np.roll(MASK, 1, axis=1), IDS, -100)
    for state in state_dicts(gpt2):
        module = transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES)).eval()
        module.load_state_dict(state, strict=True)
        theirs = module(torch.tensor(IDS), attention_mask=torch.tensor(MASK), labels=torch.tensor(labels))
        assert_close(theirs.logits.detach().numpy()[MASK == 1], logits[MASK == 1], 1e-4)
        assert_close(theirs.loss.item(), loss, 1e-4)
    state = torch.load("model.pt", weights_only=True)
    assert state["lm_head.weight"].data_ptr() == state["transformer.wte.weight"].data_ptr()
    ours = interop.to_torch_module(gpt2.run_dir)
    assert ours.lm_head.weight is ours.transformer.wte.weight
    assert_close(ours(torch.tensor(IDS), torch.tensor(MASK)).detach().numpy()[MASK == 1], logits[MASK == 1], 1e-4)


@pytest.mark.long
def test_transformers_gpt2_takes_the_rewrites_and_generates_with_its_cache(gpt2):
    import transformers

    functional = jcomposer.functional
    model = functional.apply_gated_linear_units(functional.apply_alibi(gpt2.model, 32))
    stock = transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES | {"n_positions": 32}))
    module = interop.to_torch_module(model, into=stock, sample=IDS)
    logits = jax.jit(lambda model: model(IDS, MASK))(model)
    theirs = module(torch.tensor(IDS), attention_mask=torch.tensor(MASK)).logits
    assert_close(theirs.detach().numpy()[MASK == 1], logits[MASK == 1], 1e-4)

    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    made = module.generate(torch.tensor(IDS[:1, :5]), attention_mask=torch.ones(1, 5), **options)
    assert_close(made.logits[-1].numpy(), module(made.sequences).logits[:, -2].detach().numpy(), 1e-4)


def test_a_large_model_is_read_and_verified_a_tensor_at_a_time(mlp, monkeypatch):
    expected, reads, read = interop.to_numpy(mlp), [], stored_arrays.read_arrays
    monkeypatch.setattr("jcomposer.checkpoint.reader._READ_AT_ONCE", 0)
    monkeypatch.setattr(verification, "_HELD_AT_ONCE", 0)
    monkeypatch.setattr(stored_arrays, "read_arrays", lambda folder, names: reads.append(names) or read(folder, names))
    assert interop.export(mlp.run_dir, "model.safetensors").difference < 1e-5
    assert {len(names) for names in reads} == {1}
    assert_same_bits(safetensors.numpy.load_file("model.safetensors"), expected)


def test_the_command_verifies_and_on_a_mismatch_names_the_layer_and_writes_nothing(mlp, capsys, monkeypatch):
    status, text = command(capsys, mlp.run_dir, "out/model.pt")
    assert (status, "the outputs differ by at most" in text) == (0, True)
    monkeypatch.setattr(models.MLP, "forward", lambda self, x: self.fc2(self.fc1(x.flatten(1)).tanh()))
    status, text = command(capsys, mlp.run_dir, "out/wrong.pt")
    assert (status, "The first layer that diverges is 'fc2'" in text) == (1, True)
    assert [file.name for file in Path("out").iterdir()] == ["model.pt"]


@pytest.mark.filterwarnings("ignore:.*SAME padding")
def test_a_model_of_one_s_own_is_exported_without_its_code_and_verified_with_it(capsys):
    trained("run", model="tests.support:ConvNet", train_dataset=images(8), max_duration="1ba")
    status, text = command(capsys, "run", "model.safetensors")
    assert (status, "not verified" in text, "--allow-imports" in text) == (0, True, True)
    twins.ConvNet().load_state_dict(safetensors.torch.load_file("model.safetensors"))
    status, text = command(capsys, "run", "model.pt", "--into", "tests.interop.twins:ConvNet", "--allow-imports")
    assert (status, "Verified" in text) == (0, True)
    with pytest.raises(JComposerError, match="(?s)does not fit the PyTorch module.*Missing: fc1"):
        interop.to_torch_module("run", twins.MLP(3), ConvNet())


@pytest.mark.parametrize("name", ["model.pt2", "model.onnx"])
@pytest.mark.long
def test_programs_run_at_any_batch_size_and_length(gpt2, name):
    import onnxruntime

    assert interop.export(gpt2.run_dir, name).difference < 1e-4
    ids = IDS[:3, :7]
    if name.endswith("onnx"):
        (logits,) = onnxruntime.InferenceSession(name).run(None, {"input": ids})
    else:
        logits = torch.export.load(name).module()(torch.tensor(ids)).detach().numpy()
    assert_close(logits, jax.jit(lambda model: model(ids))(gpt2.model), 1e-4)


def test_the_callback_exports_at_the_end_and_refuses_at_the_start():
    result = jcomposer.train(tiny(callbacks=["export_for_inference"]))
    assert_same_bits(safetensors.numpy.load_file(result.run_dir / "model.safetensors"), interop.to_numpy(result))
    own = {"model": ConvNet(), "train_dataset": images(8)}
    with pytest.raises(JComposerError, match="export_for_inference: ConvNet has no built-in PyTorch counterpart"):
        jcomposer.Trainer(tiny(**own, callbacks=[{"export_for_inference": {"save_path": "model.onnx"}}]))


def test_bf16_weights_convert_and_safetensors_needs_no_torch(monkeypatch):
    model = nnx.Linear(2, 3, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    expected = interop.to_torch(model)["weight"]
    np.testing.assert_array_equal(expected.float(), model.kernel[...].astype("float32").T)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", None)
        written = interop.export(model, "model.safetensors")
        with pytest.raises(JComposerError, match="pip install torch"):
            interop.export(model, "model.pt")
    assert "not verified: PyTorch is not installed" in str(written)
    assert safetensors.torch.load_file(written.path)["weight"].equal(expected)


def test_a_dense_layer_on_flattened_images_is_exported_only_with_their_channels():
    class Flat(nnx.Module):
        def __init__(self):
            self.head = nnx.Linear(4 * 4 * 3, 4, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.head(x.reshape(len(x), -1))

    own = {"model": Flat(), "train_dataset": images(8, size=4), "max_duration": "1ba"}
    with pytest.raises(JComposerError, match="export_for_inference: 'head' seems to read flattened"):
        jcomposer.Trainer(tiny(**own, callbacks=["export_for_inference"]))
    result, x = trained("run", **own), np.random.default_rng(0).random((2, 4, 4, 3), "f")
    with pytest.raises(JComposerError, match="flatten={'head'"):
        interop.export("run", "model.pt")
    weight, bias = torch.load(interop.export("run", "model.pt", flatten={"head": 3})).values()
    assert_close((torch.tensor(nchw(x)).flatten(1) @ weight.T + bias).numpy(), result.model(x))
