"""A user's own layers against PyTorch's, both ways."""

import jax
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn

from jcomposer import JComposerError, JComposerWarning, functional, interop
from jcomposer.core.model.variables import split
from tests.support import assert_close, assert_same_bits

rng = np.random.default_rng(0)


def noise(*shape):
    return rng.normal(size=shape).astype(np.float32)


def drawn(build):
    """With every variable at random, and no initializer compiled."""
    graphdef, state = nnx.split(nnx.eval_shape(lambda: build(nnx.Rngs(0))))
    return nnx.merge(graphdef, jax.tree.map(lambda like: (0.2 + abs(noise(*like.shape))) * 0.5, state))


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)[0]


def conv(kind, window, **options):
    return lambda rngs: kind(4, 6, window, **options, rngs=rngs)


PAIRS = {
    "linear": (lambda r: nnx.Linear(4, 4, rngs=r), lambda: nn.Linear(4, 4), (4,)),
    "conv1d": (conv(nnx.Conv, (3,), kernel_dilation=2), lambda: nn.Conv1d(4, 6, 3, 1, 2, 2), (7, 4)),
    "conv2d": (
        conv(nnx.Conv, (3, 1), feature_group_count=2),
        lambda: nn.Conv2d(4, 6, (3, 1), 1, "same", 1, 2),
        (5, 5, 4),
    ),
    "conv3d": (conv(nnx.Conv, (1, 2, 3), padding=0), lambda: nn.Conv3d(4, 6, (1, 2, 3)), (3, 4, 5, 4)),
    "transposed": (
        conv(nnx.ConvTranspose, (3, 2), strides=2, padding="VALID"),
        lambda: nn.ConvTranspose2d(4, 6, (3, 2), 2),
        (3, 3, 4),
    ),
    "transposed kernel": (
        conv(nnx.ConvTranspose, (3,), padding="VALID", transpose_kernel=True),
        lambda: nn.ConvTranspose1d(4, 6, 3),
        (5, 4),
    ),
    "batch norm": (lambda r: nnx.BatchNorm(4, rngs=r), lambda: nn.BatchNorm2d(4), (3, 3, 4)),
    "layer norm": (lambda r: nnx.LayerNorm(4, rngs=r), lambda: nn.LayerNorm(4, 1e-6), (3, 4)),
    "rms norm": (lambda r: nnx.RMSNorm(4, rngs=r), lambda: nn.RMSNorm(4, 1e-6), (3, 4)),
    "group norm": (lambda r: nnx.GroupNorm(4, 2, rngs=r), lambda: nn.GroupNorm(2, 4, 1e-6), (3, 3, 4)),
    "instance norm": (
        lambda r: nnx.InstanceNorm(4, rngs=r),
        lambda: nn.InstanceNorm2d(4, 1e-6, affine=True),
        (3, 3, 4),
    ),
    "embed": (lambda r: nnx.Embed(5, 4, rngs=r), lambda: nn.Embedding(5, 4), None),
    "attention": (
        lambda r: nnx.MultiHeadAttention(2, 8, decode=False, keep_rngs=False, rngs=r),
        lambda: SelfAttention(8, 2, batch_first=True),
        (3, 8),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_each_type_of_layer_matches_and_comes_back_bit_for_bit(name):
    build, twin, shape = PAIRS[name]
    model, sample = drawn(build), noise(2, *shape) if shape else np.array([[0, 4, 2]])
    module = interop.to_torch_module(model, into=twin(), sample=sample)
    assert_same_bits(split(interop.from_torch(drawn(build), module))[1], split(model)[1])
    module.register_forward_hook(lambda module, inputs, y: y * 1.001)
    with pytest.raises(interop.MismatchError):
        interop.to_torch_module(model, into=module, sample=sample)


class Flattening(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.head = nnx.Conv(3, 4, (3, 3), padding=0, rngs=rngs), nnx.Linear(4 * 2 * 3, 5, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.relu(self.conv(x)).reshape(len(x), -1))


def sequential():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(24, 5))


def test_rules_for_names_and_the_flatten_order():
    model, sample, rename = drawn(Flattening), noise(2, 4, 5, 3), {"^conv": "0", "^head": "3"}
    with pytest.raises(interop.MismatchError, match="first layer that diverges is 'head'.*flattened"):
        interop.to_torch_module(model, sequential(), sample=sample, rename=rename)
    with pytest.raises(JComposerError, match="'head' seems to read flattened feature maps"):
        interop.to_torch(model)
    rules = {"rename": rename, "flatten": {"head": (2, 3, 4)}}
    module = interop.to_torch_module(model, sequential(), sample=sample, **rules)
    assert_same_bits(split(interop.from_torch(drawn(Flattening), module, **rules))[1], split(model)[1])


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"rename": {"^hed": "fc"}}, "changes no name"),
        ({"rename": {"conv|head": "fc"}}, "the same name"),
        ({"rename": {"(": ""}}, "cannot replace"),
        ({"flatten": {"haed": 4}}, "Did you mean 'head'"),
        ({"flatten": {"head": 5}}, "cannot come from 5 channels"),
        ({"keep": ["token"]}, "matches no variable"),
    ],
)
def test_a_rule_that_does_nothing_or_cannot_work_is_refused(rules, message):
    with pytest.raises(JComposerError, match=message):
        interop.to_numpy(drawn(Flattening), **rules)


def test_a_layer_without_a_rule_is_named_and_can_be_kept():
    model = nnx.Sequential(drawn(PAIRS["linear"][0]), nnx.PReLU())
    with pytest.raises(JComposerError, match=r"'layers\.1' \(PReLU\)"):
        interop.to_torch(model)
    assert list(interop.to_torch(model, keep=["layers.1"])) == ["0.weight", "0.bias", "1.negative_slope"]


def test_padding_that_pytorch_cannot_express_warns():
    with pytest.warns(JComposerWarning, match="SAME padding with a stride"):
        interop.to_numpy(drawn(conv(nnx.Conv, (3, 3), strides=2)))


def test_shared_layers_and_weights_stay_tied():
    def build(rngs):
        first, other = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)
        other.kernel = first.kernel
        return nnx.Sequential(first, nnx.relu, first, other)

    model = drawn(build)
    module = interop.to_torch_module(model, sample=noise(2, 4))
    assert module[0].weight is module[2].weight is module[3].weight
    assert module[0].bias is module[2].bias is not module[3].bias
    state = module.state_dict()
    assert_same_bits(split(interop.from_torch(drawn(build), state))[1], split(model)[1])
    with pytest.raises(JComposerError, match="3.weight and 0.weight differ"):
        interop.from_torch(model, state | {"3.weight": torch.zeros(4, 4)})


def test_alibi_goes_into_pytorch_s_own_attention():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.add_module("0", nn.MultiheadAttention(8, 2, batch_first=True))

        def forward(self, x):
            return self.get_submodule("0")(x, x, x)[0]

    model, x = functional.apply_alibi(nnx.Sequential(drawn(PAIRS["attention"][0]))), noise(2, 5, 8)
    module = interop.apply_rewrites(Encoder(), model)
    with pytest.warns(JComposerWarning, match="apply_rewrites"):
        module.load_state_dict(interop.to_torch(model))
    assert_close(module(torch.tensor(x)).detach().numpy(), jax.jit(lambda model: model(x))(model), 1e-4)


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        x = linen.BatchNorm(use_running_average=not train)(linen.Conv(4, (3, 3))(x))
        x = linen.ConvTranspose(4, (2, 2), (2, 2), "VALID", name="up")(x).reshape(len(x), -1, 4)
        return linen.Dense(2)(linen.MultiHeadDotProductAttention(2, name="attend")(x))


class LinenTwin(nn.Module):
    def __init__(self):
        super().__init__()
        self.Conv_0, self.BatchNorm_0, self.Dense_0 = nn.Conv2d(3, 4, 3, 1, 1), nn.BatchNorm2d(4), nn.Linear(4, 2)
        self.up, self.attend = nn.ConvTranspose2d(4, 4, 2, 2), SelfAttention(4, 2, batch_first=True)

    def forward(self, x):
        return self.Dense_0(self.attend(self.up(self.BatchNorm_0(self.Conv_0(x))).flatten(2).mT))


def test_linen_variables():
    x = noise(2, 3, 3, 3)
    variables = jax.tree.map(
        lambda like: abs(noise(*like.shape)) / 4, jax.eval_shape(LinenNet().init, jax.random.key(0), x)
    )
    module = interop.to_torch_module(variables, LinenTwin(), LinenNet(), x)
    assert_close(module(torch.tensor(x).movedim(-1, 1)).detach().numpy(), jax.jit(LinenNet().apply)(variables, x), 1e-4)
    with pytest.raises(JComposerError, match="Pass the Linen module as model="):
        interop.to_torch(variables)
    plain = {kind: {name: x for name, x in held.items() if name[0].isupper()} for kind, held in variables.items()}
    assert all(x.equal(module.state_dict()[name]) for name, x in interop.to_torch(plain).items())


def test_a_decoder_s_linear_layer_is_unflattened():
    def build(rngs):
        return nnx.Sequential(
            nnx.Linear(3, 24, rngs=rngs), lambda x: x.reshape(-1, 2, 3, 4), conv(nnx.Conv, (1, 1))(rngs)
        )

    twin = nn.Sequential(nn.Linear(3, 24), nn.Unflatten(1, (4, 2, 3)), nn.Conv2d(4, 6, 1))
    with pytest.raises(interop.MismatchError):
        interop.to_torch_module(drawn(build), twin, sample=noise(2, 3))
    interop.to_torch_module(drawn(build), twin, sample=noise(2, 3), unflatten={"layers.0": 4})


def test_a_module_that_cannot_run_still_has_its_layer_named():
    twin, rules = sequential(), {"rename": {"^conv": "0", "^head": "3"}, "flatten": {"head": 4}}
    twin[0].padding = (1, 1)
    with pytest.raises(interop.MismatchError, match="fails on the Flax model's input.*diverges is 'conv'"):
        interop.to_torch_module(drawn(Flattening), twin, sample=noise(2, 4, 5, 3), **rules)


def test_composer_s_raw_kernel_goes_only_into_a_standardized_convolution():
    model = drawn(conv(nnx.Conv, (3, 3), use_bias=False))
    state = {"module.parametrizations.weight.original": torch.ones(6, 4, 3, 3)}
    with pytest.raises(JComposerError, match="add weight_standardization"):
        interop.from_torch(model, state)
    assert interop.from_torch(functional.apply_weight_standardization(model), state).kernel[...].min() == 1


def test_an_import_is_compared_with_its_module_or_says_that_it_is_not():
    """Flax's SAME pads one side at a stride of 2, where PyTorch pads both."""
    theirs, sample = nn.Conv2d(4, 6, 3, 2, 1), noise(2, 8, 8, 4)
    right, wrong = (drawn(conv(nnx.Conv, (3, 3), strides=2, padding=padding)) for padding in (1, "SAME"))
    interop.from_torch(right, theirs, sample=sample)
    with pytest.raises(interop.MismatchError, match="padding"):
        interop.from_torch(wrong, theirs, sample=sample)
    with pytest.warns(JComposerWarning, match="not verified.*sample="):
        interop.from_torch(right, theirs)
    with pytest.raises(JComposerError, match="'head' seems to read flattened feature maps"):
        interop.from_torch(drawn(Flattening), sequential().state_dict(), rename={"^conv": "0", "^head": "3"})
