"""Their values are held against PyTorch's."""

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from PIL import Image

import jcomposer
from jcomposer import ConfigError, interop
from jcomposer.callbacks import Monitor
from jcomposer.models import MLP, Mixtral
from tests.support import ONE_DEVICE, assert_same_bits, images, points, tiny


@pytest.mark.long
@pytest.mark.parametrize("mesh", [ONE_DEVICE, {"fsdp": 4, "replicas": 2}])
def test_norms_and_activations_equal_pytorch_s(mesh):
    model, data = MLP(hidden=[256], num_classes=3, in_features=6, rngs=nnx.Rngs(0)), points(16)
    callbacks = [
        {"grad_monitor": {"log_layer_grad_norms": True, "interval": "2ba"}},
        {"optimizer_monitor": {"batch_log_interval": 2}},
        {"activation_monitor": {"interval": "2ba", "ignore_module_types": "FC1"}},
    ]
    config = {"model": model, "batch_size": 16, "microbatches": 2, "max_duration": "3ba", "parallelism": mesh}
    trainer = jcomposer.Trainer(
        tiny(train_dataset=data | {"shuffle": False}, optimizer={"adam": {"lr": 0.1}}, callbacks=callbacks, **config)
    )
    with jax.transfer_guard("disallow"):
        history = trainer.fit().history

    module, (x, y) = interop.to_torch_module(model), map(torch.tensor, data.values())
    optimizer = torch.optim.Adam(module.parameters(), 0.1)
    for _ in range(2):
        before, hidden = module.fc1.weight.detach().clone(), module.fc1(x[::2]).relu().detach()
        logits = module.fc2(hidden).detach()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(x), y).backward()
        optimizer.step()
    weight, centred = module.fc1.weight, hidden - hidden.mean(-1, keepdim=True)
    expected = {
        **dict.fromkeys(
            ["grad_l2_norm/step", "l2_norm/grad/global"],
            torch.cat([p.grad.ravel() for p in module.parameters()]).norm(),
        ),
        **dict.fromkeys(["layer_grad_l2_norm/fc1.kernel", "l2_norm/grad/fc1.kernel"], weight.grad.norm()),
        "l2_norm/param/fc1.kernel": weight.norm(),
        "l2_norm/moment/fc1.kernel": optimizer.state[weight]["exp_avg"].norm(),
        "l2_norm/update/fc1.kernel": (weight - before).norm(),
        "activations/l2_norm/fc2_input.0": hidden.norm(dim=-1).mean(),
        "activations/kurtosis/fc2_input.0": ((centred**4).mean(-1) / (centred**2).mean(-1) ** 2).mean(),
        "activations/average/fc2_output.0": logits.mean(),
        "activations/max/fc2_output.0": logits.amax(-1).mean(),
    }
    for key, value in expected.items():
        assert history[key] == [(2, pytest.approx(value.item(), rel=1e-3))], key
    assert not [key for key in history if "/fc1_" in key]


def test_a_monitor_runs_only_on_its_steps_and_changes_nothing():
    ran = []

    class Counting(Monitor):
        def measure(self, seen):
            jax.debug.callback(lambda step: ran.append(int(step) + 1), seen.before.step)
            return {"rows": len(seen.batch["x"])}

    watched = jcomposer.train(tiny(callbacks=[Counting("1ep")], log_interval="3ba"))
    assert (ran, watched.history["rows"]) == ([5, 10], [(5, 8), (10, 8)])
    assert_same_bits(watched.state.params, jcomposer.train(tiny()).state.params)


@pytest.mark.long
def test_activations_are_seen_inside_scanned_blocks():
    model = Mixtral(2, 1, 8, vocab_size=8, num_local_experts=4, rngs=nnx.Rngs(0))
    callbacks = [{"activation_monitor": {"interval": "1ba", "ignore_module_types": ["attn", "norm"]}}]
    data = {"input_ids": np.arange(64).reshape(8, 8) % 7}
    config = tiny(model=model, train_dataset=data, max_duration="1ba", scan_layers=True, callbacks=callbacks)
    metrics = jcomposer.train(config).metrics
    first, second = (metrics[f"activations/max/model.layers.{name}.0"] for name in ("0_output", "1_input"))
    assert first == second > 0


def test_images_are_logged_as_the_methods_left_them():
    data = {"image": np.ones((8, 8, 8, 3), np.float32), "label": np.random.default_rng(0).integers(2, size=(8, 8, 8))}
    callbacks = [{"image_visualizer": {"interval": "2ba", "mode": "segmentation", "num_images": 2}}]
    config = {"model": nnx.Linear(3, 2, rngs=nnx.Rngs(0)), "task": "segmentation", "eval_interval": "1dur"}
    result = jcomposer.train(
        tiny(train_dataset=data, val_dataset=data, methods=["cutout"], callbacks=callbacks, **config)
    )
    train, held_out = (
        np.asarray(Image.open(next(result.run_dir.glob(f"images/*{name}/2-0.png")))) for name in ("Train", "Eval")
    )
    assert (set(np.unique(train)), set(np.unique(held_out))) == ({0, 255}, {255})
    assert len(list(result.run_dir.glob("images/*/*.png"))) == 2 * 2 * 3
    with pytest.raises(ConfigError, match="image_visualizer.mode: is segmentation"):
        jcomposer.Trainer(tiny(train_dataset=images(8), callbacks=callbacks))
