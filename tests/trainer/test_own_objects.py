"""A user's own models, losses and optimizers train as they would in a plain Flax loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jcomposer
from jcomposer import ConfigError, DivergenceError, Task, make_step
from jcomposer.methods import LabelSmoothing, MixUp
from jcomposer.models import Classification
from tests.support import assert_close, long, losses, points, saved_steps, tiny


def linear():
    return nnx.Linear(6, 3, rngs=nnx.Rngs(0))


def stepped(model, task, optimizer, steps=2, **options):
    step, state = make_step(model, task, optimizer, **options)
    for _ in range(steps):
        state, metrics = step(state, points(16))
    return state, metrics


class Distilled(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.student, self.teacher = (
            nnx.Sequential(nnx.BatchNorm(6, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)) for _ in range(2)
        )


def distillation(model, batch, key):
    own, taught = model.student(batch["x"]), jax.lax.stop_gradient(model.teacher(batch["x"]))
    return {"total": (own - taught) ** 2, "student": own == 0, "teacher": taught == 0}


@pytest.mark.parametrize("in_eval", [lambda model: model.teacher, lambda model: model], ids=["teacher", "all"])
def test_a_teacher_stays_in_eval_mode_and_is_not_decayed(in_eval):
    in_eval(model := Distilled()).eval()
    state, metrics = stepped(model, Task(distillation), optax.adamw(0.1, weight_decay=0.5))
    assert metrics["loss/train/teacher"] == 0 < metrics["loss/train/student"]
    assert not state.buffers["teacher.layers.0.mean"].any() and state.buffers["student.layers.0.mean"].all()
    np.testing.assert_array_equal(state.params["teacher.layers.0.scale"], 1)


def test_a_part_in_eval_mode_that_the_optimizer_freezes_keeps_its_statistics():
    model = nnx.Sequential(*(nnx.BatchNorm(6, rngs=nnx.Rngs(0)) for _ in range(2)))
    model.eval()
    labels = {f"layers.{index}.{name}": index for index in range(2) for name in ("scale", "bias")}
    optimizer = optax.chain(
        optax.clip_by_global_norm(1), optax.partition({0: optax.set_to_zero(), 1: optax.sgd(1)}, labels)
    )
    state, _ = stepped(model, Classification(), optimizer)
    assert not state.buffers["layers.0.mean"].any() and state.buffers["layers.1.mean"].all()


def test_a_mask_under_another_name_is_refused():
    class Masked(ModeAsField):
        def __call__(self, x, mask=None):
            return self.layer(x)

    with pytest.raises(ConfigError, match="takes 'mask', which it would never get"):
        jcomposer.Trainer(tiny(model=Masked(), train_dataset=points() | {"attention_mask": np.ones((40, 6))}))


class ModeAsField(nnx.Module):
    def __init__(self):
        self.layer, self.training = linear(), True

    def __call__(self, x):
        return self.layer(x) * self.training


class ModeAsArgument(ModeAsField):
    def __call__(self, x, train=False):
        return self.layer(x) * train


@pytest.mark.parametrize("model", [ModeAsField, ModeAsArgument, lambda: nnx.Sequential(ModeAsArgument())])
def test_a_mode_of_the_models_own_is_set(model):
    result = jcomposer.train(tiny(model=model(), val_dataset=points(8), max_duration="2ba"))
    assert losses(result) == losses(jcomposer.train(tiny(model=linear(), max_duration="2ba")))
    assert result.metrics["loss/eval/total"] == pytest.approx(np.log(3))


def test_small_updates_reach_weights_that_were_made_in_bfloat16():
    model = nnx.RMSNorm(6, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    state, _ = stepped(model, Classification(), optax.adam(1e-3), steps=1)
    assert_close(np.abs(state.params["scale"] - 1), np.full(6, 1e-3))


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.polyak_sgd(),
        optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.05), opaque_mode=True),
        long(optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5))),
        long(optax.contrib.sophia(0.01)),
    ],
    ids=["lbfgs", "polyak", "sam", "backtracking", "sophia"],
)
def test_an_optimizer_gets_the_extra_arguments_that_it_asks_for(optimizer):
    def loss(params):
        logits = points(16)["x"] @ params["kernel"] + params["bias"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, points(16)["y"]).mean()

    def extras(value, grads):
        if isinstance(opt_state, optax.contrib.SAMState):
            return {"grad_fn": lambda params, _: jax.grad(loss)(params)}
        is_sophia = "Sophia" in str(type(opt_state[0]))
        return {"obj_fn": loss} if is_sophia else {"value": value, "grad": grads, "value_fn": loss}

    @jax.jit
    def update(params, opt_state):
        value, grads = jax.value_and_grad(loss)(params)
        updates, opt_state = optimizer.update(grads, opt_state, params, **extras(value, grads))
        return optax.apply_updates(params, updates), opt_state

    params = {"bias": linear().bias[...], "kernel": linear().kernel[...]}
    opt_state = optimizer.init(params)
    for _ in range(2):
        params, opt_state = update(params, opt_state)
    assert_close(stepped(linear(), Classification(), optimizer, microbatches=2)[0].params, params, 1e-4)


@pytest.mark.parametrize(
    ("optimizer", "cause"),
    [(optax.lookahead(optax.sgd(0.1), 2, 0.5), "two sets"), (optax.contrib.dpsgd(0.1, 1.0, 0.1, 0), "each example")],
)
def test_an_optimizer_that_needs_more_than_a_step_has_is_refused(optimizer, cause):
    with pytest.raises(ConfigError, match=cause):
        stepped(linear(), Classification(), optimizer)


def test_make_step_takes_methods_as_a_config_names_them():
    named, built = ["mixup", {"label_smoothing": {"smoothing": 0.2}}], [MixUp(), LabelSmoothing(0.2)]
    first, second = (stepped(linear(), Classification(), optax.sgd(0.1), methods=each)[1] for each in (named, built))
    assert first == second


def test_a_column_of_weights_that_nothing_reads_is_refused():
    data = points() | {"sample_weight": np.arange(40.0)}
    with pytest.raises(ConfigError, match="'sample_weight', which nothing would read"):
        jcomposer.Trainer(tiny(train_dataset=data))
    jcomposer.Trainer(tiny(train_dataset=data, task=Classification(weights=lambda batch: batch["sample_weight"])))


@pytest.mark.long
def test_automatic_microbatches_split_only_a_loss_whose_rows_are_independent():
    def contrastive(model, batch, key):
        similarities = model(batch["x"]) @ model(batch["x"] + 0.1).T
        return optax.softmax_cross_entropy_with_integer_labels(similarities, jnp.arange(len(similarities)))

    def denoising(model, batch, key):
        outputs = jnp.tile(model(batch["x"]), 400)
        return jnp.cos(outputs + jax.random.normal(key, outputs.shape)).cumsum(-1).mean()

    config = tiny(model=linear(), train_dataset=points(1024), batch_size=1024, memory_limit="1MiB")
    assert jcomposer.Trainer(config, task=Task(denoising)).fit().train_step.job.microbatches > 1

    def root_mean(model, batch, key):
        return jnp.sqrt(jnp.mean(jnp.cos(jnp.tile(model(batch["x"]), 400)).cumsum(-1) ** 2))

    for loss in (
        contrastive,
        root_mean,
        lambda model, batch, key: jnp.cos(jnp.tile(model(batch["x"]), 400)).cumsum(-1).sum(),
    ):
        with pytest.raises(ConfigError, match="this loss relates the rows"):
            jcomposer.Trainer(config, task=Task(loss))

    def paired(model, batch, key):
        outputs = jnp.cos(jnp.tile(model(batch["x"]), 400)).cumsum(-1)
        return jnp.square(outputs[:512] - outputs[512:]).mean()

    with pytest.raises(ConfigError, match=r"microbatch_size: .* fails on a part of a batch: .*shapes"):
        jcomposer.Trainer(config, task=Task(paired))


@pytest.mark.parametrize("interval", [None, "1ba"])
def test_weights_that_a_finite_gradient_spoils_are_neither_returned_nor_saved(interval):
    optimizer = optax.sgd(lambda step: 0.1 * jnp.sqrt(1 - step / 2.5))
    with pytest.raises(DivergenceError, match=r"After step 4, \S+ is not finite"):
        jcomposer.train(tiny(optimizer=optimizer, max_duration="4ba", save_interval=interval, run_name="run"))
    assert max(saved_steps("runs/run"), default=None) == (interval and 3)
