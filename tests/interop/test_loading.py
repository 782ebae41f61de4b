"""PyTorch's files and Composer's checkpoints into a run, and back."""

import copy
import datetime
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import jcomposer
from jcomposer import JComposerError, JComposerWarning, interop
from tests.interop import twins
from tests.reference import load_arrays
from tests.support import StopAt, assert_close, assert_same_bits, losses, points, tiny
from tests.trainer.test_composer_trace import TRACE, replay

CHECKPOINT = Path(__file__).parents[1] / "reference" / "trainer_trace" / "checkpoint.pt"
MODEL = {"mlp": {"num_classes": 10}}


@pytest.mark.parametrize(
    ("name", "prefix", "holder"),
    [
        ("a.pt", "", None),
        ("a.pth", "module._orig_mod.", "state_dict"),
        ("a.bin", "model.", "model"),
        ("a.safetensors", "module.", None),
    ],
)
def test_a_file_gives_a_run_its_weights_under_the_usual_wrappers(name, prefix, holder):
    module = twins.MLP(6)
    state = {prefix + key: x.half() for key, x in module.state_dict().items()}
    save = safetensors.torch.save_file if "safe" in name else torch.save
    save({holder: state, "epoch": 3} if holder else state, name)
    trainer = jcomposer.Trainer(tiny(model=MODEL, load_path=name))
    assert_same_bits(trainer.state.params["fc1.kernel"], module.fc1.weight.half().float().detach().numpy().T)
    assert trainer.state.step == 0


def test_loading_is_strict_and_a_new_head_can_replace_the_old():
    torch.save((module := twins.MLP(6)).state_dict(), "a.pt")
    with pytest.raises(
        JComposerError, match=r"(?s)Wrong shape or type: fc2.weight \(found float32\[10,128\].*load_ignore_keys"
    ):
        jcomposer.Trainer(tiny(model="mlp", load_path="a.pt"))
    trainer = jcomposer.Trainer(tiny(model="mlp", load_path="a.pt", load_ignore_keys="fc2"))
    assert_same_bits(trainer.state.params["fc1.bias"], module.fc1.bias.detach().numpy())
    with pytest.warns(JComposerWarning, match="Missing: fc2.weight"):
        interop.from_torch(trainer.model, {"fc1.bias": module.fc1.bias, "fc1.weight": module.fc1.weight}, strict=False)


def test_a_finished_run_notices_that_the_file_has_changed():
    config = tiny(model=MODEL, load_path="a.pt", save_interval="1dur", run_name="run")
    torch.save(twins.MLP(6).state_dict(), "a.pt")
    jcomposer.train(config)
    torch.save(twins.MLP(6).state_dict(), "a.pt")
    with pytest.raises(JComposerError, match="started from other weights"):
        jcomposer.train(config)


def test_composer_s_checkpoint_goes_on_with_its_losses_and_is_written_back_the_same():
    result = jcomposer.train(replay(load_path=CHECKPOINT, parallelism={"fsdp": 2}))
    assert [step for step, _ in result.history["loss/train/total"]] == list(range(7, 13))
    np.testing.assert_allclose(losses(result), TRACE["loss"][6:], **TRACE["tolerance"])
    expected = load_arrays("trainer_trace/final_weights.npz")["module.conv2.weight"]
    np.testing.assert_allclose(interop.to_numpy(result)["conv2.weight"], expected, **TRACE["tolerance"])

    halfway = jcomposer.train(replay(callbacks=[StopAt(6)]))
    written = interop.export(halfway.run_dir, "ours.pt.gz", format="composer")
    ours, theirs = (interop.formats.read(path)["state"] for path in (written.path, CHECKPOINT))
    assert ours["model"].keys() == theirs["model"].keys()
    assert all(
        theirs["timestamp"]["Timestamp"][key] == x
        for key, x in ours["timestamp"]["Timestamp"].items()
        if "wct" not in key
    )
    ours, theirs = (state["optimizers"]["DecoupledSGDW"] for state in (ours, theirs))
    for name, held in theirs["state"].items():
        assert_close(np.asarray(ours["state"][name]["momentum_buffer"]), np.asarray(held["momentum_buffer"]), 1e-4)
    (ours,), (theirs,) = ours["param_groups"], theirs["param_groups"]
    assert sorted(ours.pop("params")) == sorted(theirs["params"])
    assert ours.pop("lr") == pytest.approx(TRACE["lr"][5])  # a function from Python cannot be asked for the next
    assert ours == pytest.approx({key: theirs[key] for key in ours})


@pytest.mark.long
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer": "adam"}, "optimizer: is Adam, but .* has the state of DecoupledSGDW"),
        ({"optimizer": {"decoupled_sgdw": {"lr": 0.1}}}, "keeps nothing, but .* kept .'momentum_buffer'."),
        ({"batch_size": 4}, "does not fit 8 batches of 4 an epoch"),
        ({"max_duration": "1ep"}, "at or past max_duration"),
    ],
)
def test_a_run_that_would_not_continue_composer_s_is_refused(changes, message):
    with pytest.raises(JComposerError, match=message):
        jcomposer.Trainer(replay(load_path=CHECKPOINT, val_dataset=None) | changes)


OPTIMIZERS = {
    "AdamW": {"adamw": {"amsgrad": True, "param_groups": [{"params": "*.bias", "lr": 0.01}]}},
    "RMSprop": {"rmsprop": {"lr": 0.01, "momentum": 0.5, "centered": True}},
}


@pytest.mark.long
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_moments_and_averages_survive_the_way_there_and_back_and_pytorch_steps_alike(name):
    data = points(8) | {"shuffle": False}
    config = tiny(model=MODEL, train_dataset=data, optimizer=OPTIMIZERS[name], max_duration="4ba", save_interval="1dur")
    config |= {"methods": [{"ema": {"half_life": "1ba"}}], "schedulers": ["linear"]}
    with pytest.warns(JComposerWarning, match="ema's average"):
        interop.export(jcomposer.train(config, callbacks=[StopAt(3)]), "run.pt", format="composer", verify=False)
        unbroken, resumed = jcomposer.train(config), jcomposer.train(config, load_path="run.pt")
    assert_same_bits(resumed.state, unbroken.state)

    with torch.serialization.safe_globals([datetime.timedelta]):
        state = torch.load("run.pt")["state"]
    (wrapper := torch.nn.ModuleDict({"module": twins.MLP(6)})).load_state_dict(state["model"])
    saved = state["optimizers"][name]
    groups = [{"params": [wrapper.get_parameter(key) for key in group["params"]]} for group in saved["param_groups"]]
    (optimizer := getattr(torch.optim, name)(groups)).load_state_dict(copy.deepcopy(saved))
    torch.nn.functional.cross_entropy(wrapper["module"](torch.tensor(data["x"])), torch.tensor(data["y"])).backward()
    optimizer.step()
    assert_close(wrapper["module"].fc1.weight.detach().numpy().T, unbroken.state.params["fc1.kernel"])
    assert_close(wrapper["module"].fc2.bias.detach().numpy(), unbroken.state.params["fc2.bias"])

    # Composer saves with the average in the model, and the trained weights beside it.
    ema = state["algorithms"][0][1]
    ema["ema_model"]["named_parameters_dict"], state["model"] = (
        state["model"],
        ema["ema_model"]["named_parameters_dict"],
    )
    ema["ema_weights_active"] = True
    torch.save({"state": state}, "swapped.pt")
    with pytest.warns(JComposerWarning, match="ema's average"):
        assert_same_bits(jcomposer.train(config, load_path="swapped.pt").state, unbroken.state)

    # Under DDP, only those beside the model keep the wrapper's prefix.
    held = ema["ema_model"]["named_parameters_dict"]
    ema["ema_model"]["named_parameters_dict"] = {f"module.{name}": x for name, x in held.items()}
    torch.save({"state": state}, "ddp.pt")
    with pytest.warns(JComposerWarning, match="ema's average"):
        assert_same_bits(jcomposer.train(config, load_path="ddp.pt").state, unbroken.state)
