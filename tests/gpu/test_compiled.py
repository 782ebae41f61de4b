"""Small jobs as XLA compiles them for H100s, on a machine with no GPU. Counts are for one device and one step."""

import importlib.util
import json
from unittest import mock

import jax
import numpy as np
import pytest
from flax import nnx

import jcomposer
from jcomposer import JComposerError, JComposerWarning, Task
from jcomposer.parallel.costs import Costs
from tests.support import finish, images, python

pytestmark = [
    pytest.mark.compiled,
    pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs the extra cuda13"),
]

LENGTH, WIDTH, INNER, WORDS = 2560, 1024, 3584, 4096  # no other size equals the length
SIZES = {"num_hidden_layers": 2, "hidden_size": WIDTH, "intermediate_size": INNER, "vocab_size": WORDS}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2}
PACKED = ("attention_mask", "segment_ids")
SHARDED = {"parallelism": {"fsdp": 8, "reshard_after_forward": True}}
MIB = 2**20


def llama(**changes):
    return {"llama": SIZES | changes}


def job(model, columns=PACKED, length=LENGTH, rows=8, **settings):
    data = dict.fromkeys(["input_ids", *columns], np.ones((rows, length), np.int32))
    config = {"model": model, "train_dataset": data, "batch_size": rows, "max_duration": "9ba", "optimizer": "adamw"}
    return config | settings


def compiled(config, devices=8, target="h100"):
    seen = []
    with mock.patch("jcomposer.trainer.forecast.Costs", lambda program: seen.append(Costs(program)) or seen[0]):
        figures = jcomposer.plan(config, devices, target)
    return figures, seen[0]


def arrays(costs):
    return {x for each in costs.instructions if not each.is_fused for x in each.results}


def ideal_bytes(figures):
    """Two gathers and a reduce-scatter of every weight, in 16 bits."""
    return 3 * 2 * figures["parameters"] * 7 / 8


def six_n_d(figures):
    return 6 * (figures["parameters"] - WORDS * WIDTH) * LENGTH


class Decoder(nnx.Module):
    """Stock Flax layers, with no annotation and no list of blocks."""

    def __init__(self, rngs):
        self.embed, self.norm = nnx.Embed(WORDS, WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(8, WIDTH, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(WIDTH, INNER, rngs=rngs), nnx.Linear(INNER, WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, WORDS, rngs=rngs)

    def __call__(self, ids):
        x = self.embed(ids)
        x += self.attend(self.norm(x), is_causal=True)
        return self.head(x + self.down(nnx.gelu(self.up(x))))


GPT2 = {"n_layer": 2, "n_embd": WIDTH, "n_head": 8, "n_positions": LENGTH, "vocab_size": WORDS}
CHUNKED = {"task": {"language_modeling": {"chunks": 5}}}


@pytest.mark.parametrize(
    "config",
    [
        job(llama(), activation_checkpointing="full", **CHUNKED),
        job(llama(num_hidden_layers=4), scan_layers=True, **CHUNKED),
        job({"gpt2": GPT2}, (), activation_checkpointing="dots", **CHUNKED),
        job(Decoder, (), task="language_modeling"),
    ],
    ids=["recomputed", "scanned", "tied head", "own"],
)
def test_a_decoder_sends_little_more_than_the_ideal_and_never_waits_for_the_host(config):
    figures, costs = compiled(config | SHARDED)
    assert 0.6 < figures["wire_bytes"] / ideal_bytes(figures) < 1.1
    assert (figures["fused_attention"], figures["host_waits"]) == (True, 0)
    assert not [x for x in arrays(costs) if x.shape == (4, WIDTH, INNER)]  # gathered weights are not kept


@pytest.mark.parametrize(
    ("model", "columns", "length", "settings"),
    [
        (llama(), PACKED, LENGTH, {"parallelism": {"sequence": 4}, "microbatches": 2}),
        (llama(), ("attention_mask",), LENGTH, {"parallelism": {"tensor": 2, "sequence": 2}}),
        (llama(model_type="mistral", sliding_window=512), (), LENGTH, SHARDED),
        (llama(model_type="mistral", sliding_window=512), PACKED, LENGTH, {}),
        (llama(), (), LENGTH - 1, {}),
        ({"gpt2": GPT2}, (), LENGTH, {"methods": [{"alibi": {"train_sequence_length_scaling": 1}}]}),
        (Decoder, (), LENGTH - 1, {"task": "language_modeling"}),
        (Decoder, (), LENGTH, {"task": "language_modeling", "parallelism": {"sequence": 2}}),
    ],
    ids=["packed", "padded", "window", "packed window", "odd", "alibi and dropout", "own odd", "own split"],
)
def test_attention_is_fused_with_no_array_over_all_pairs(model, columns, length, settings):
    figures, costs = compiled(job(model, columns, length, **settings))
    assert figures["fused_attention"]
    assert not [x for x in arrays(costs) if sum(size in (LENGTH, LENGTH - 1) for size in x.shape) > 1]
    assert sum(figures["product_flops"].values()) < 1.15 * 6 * figures["parameters"] * LENGTH


def test_without_the_fast_paths_the_same_check_finds_such_an_array():
    figures, costs = compiled(
        job({"bert": {"num_hidden_layers": 1, "max_position_embeddings": LENGTH}}, ["labels"], fast_paths=False)
    )
    assert not figures["fused_attention"]
    assert [x for x in arrays(costs) if x.shape.count(LENGTH) > 1]


def test_auto_recomputes_as_little_as_fits():
    config = job(llama(num_hidden_layers=8), rows=1)
    free, _ = compiled(config, 1)
    dots, _ = compiled(config | {"memory_limit": int(0.97 * free["peak_bytes"])}, 1)
    full, costs = compiled(config | {"memory_limit": int(0.97 * dots["peak_bytes"])}, 1)
    assert [each["activation_checkpointing"] for each in (free, dots, full)] == [False, "dots", "full"]
    assert [round(each["product_flops"]["bf16"] / six_n_d(free), 1) for each in (free, dots, full)] == [1, 1, 1.2]
    assert [x.dtype for x in arrays(costs) if x.shape == (1, LENGTH, WIDTH)].count("bf16")


def test_full_recomputation_keeps_little_beside_the_state():
    figures, costs = compiled(job(llama(num_hidden_layers=16), activation_checkpointing="full", **CHUNKED, **SHARDED))
    assert {x.dtype for x in arrays(costs) if x.shape == (16, 1, LENGTH, WIDTH)} == {"bf16"}  # the blocks' inputs
    assert figures["estimated"]["activations"] < 450 * MIB
    assert (
        1.5 < figures["step_seconds"] / (figures["product_flops"]["bf16"] / 989e12) < 6
    )  # narrow layers wait for memory


def test_lora_holds_its_frozen_weights_once_and_in_16_bits(monkeypatch):
    monkeypatch.setattr("jcomposer.core.model.blocks._MOST_FROZEN_STACKED", 2**27)
    config = job(llama(num_hidden_layers=13), length=256, rows=1, methods=["lora"], activation_checkpointing="full")
    frozen = 13 * (3 * WIDTH * INNER + 2.5 * WIDTH**2) + 2 * WORDS * WIDTH
    assert 2 * frozen < compiled(config, 1)[0]["peak_bytes"] < 1.25 * 2 * frozen


def test_gpt2_as_shipped_is_fused_replicated_and_not_transposed():
    figures, costs = compiled(job({"gpt2": {"n_layer": 2}}, (), 1024, rows=256, microbatch_size=32))
    assert (figures["fused_attention"], figures["host_waits"], figures["mesh"]["replicas"]) == (True, 0, 8)
    assert figures["peak_bytes"] < 4096 * MIB  # the scores alone would take 3 GiB more
    assert not [x for x in arrays(costs) if x.shape == (1024, 768, 32)]


def test_muon_sends_little_more_than_adamw_and_iterates_in_16_bits():
    muon, adamw = (compiled(job(llama(), optimizer=name, **SHARDED))[0] for name in ("muon", "adamw"))
    assert 1 < muon["wire_bytes"] / adamw["wire_bytes"] < 1.25
    assert list(muon["product_flops"]) == ["bf16"]


@pytest.mark.parametrize("axis", ["expert", "fsdp"])
def test_a_mixture_has_no_branch_and_computes_little_but_the_chosen_experts(axis):
    figures, _ = compiled(job({"mixtral": SIZES}, parallelism={axis: 8}))
    chosen = six_n_d(figures) - 6 * 2 * 6 * 3 * WIDTH * INNER * LENGTH  # less 6 of 8 experts in 2 layers
    assert 1 < figures["product_flops"]["bf16"] / chosen < (1.05 if axis == "expert" else 1.2)
    assert figures["host_waits"] == 0


def test_tensor_parallelism_sums_activations_in_16_bits():
    _, costs = compiled(job(llama(), parallelism={"tensor": 4}))
    sums = [x for each in costs.collectives if each.kind == "all-reduce" for x in each.results]
    assert {x.dtype for x in sums if x.shape[-2:] == (LENGTH, WIDTH)} == {"bf16"}


def test_microbatches_around_a_scan_repeat_no_work():
    figures, _ = compiled(job(llama(num_hidden_layers=4), rows=32, microbatches=4, scan_layers=True, **SHARDED))
    assert figures["product_flops"]["bf16"] == pytest.approx(4 * six_n_d(figures), rel=0.01)
    assert figures["host_waits"] == 0


def test_under_fp8_every_product_but_the_head_s_is_in_8_bits():
    figures, _ = compiled(job(llama(), precision="fp8", **CHUNKED, **SHARDED))
    flops = figures["product_flops"]
    assert flops["bf16"] == 6 * WIDTH * WORDS * LENGTH
    assert flops["f8e4m3fn"] + flops["f8e5m2"] + flops["bf16"] == pytest.approx(six_n_d(figures), rel=0.01)


def test_a_small_network_is_replicated_and_convolves_in_16_bits():
    config = {"model": "resnet20_cifar10", "train_dataset": images(256, size=32), "batch_size": 256}
    figures, costs = compiled(config | {"max_duration": "9ba", "methods": ["blurpool", "mixup", "ema"]})
    assert list(figures["product_flops"]) == ["bf16"]
    assert not [each for each in costs.collectives if each.kind == "all-gather" and each.bytes > 2**16]
    assert "jcomposer_" not in "".join(each.text.partition("metadata")[0] for each in costs.instructions)


def test_a_gradient_penalty_compiles_without_cudnn():
    def penalty(model, batch, key):
        x = model.embed(batch["input_ids"])
        return jax.grad(lambda x: model.attend(x).astype(float).sum())(x).var((1, 2))

    with pytest.warns(JComposerWarning, match="only a first derivative"):
        assert not compiled(job(Decoder, (), 64, task=Task(loss=penalty)))[0]["fused_attention"]


def test_the_command_plans_for_each_gpu(tmp_path):
    (tmp_path / "text.txt").write_text("x" * 2**14)
    config = {"model": llama(vocab_size=257), "train_dataset": {"lm": {"files": "text.txt", "seq_len": 512}}}
    (tmp_path / "job.yaml").write_text(json.dumps(config | {"batch_size": 16, "max_duration": "9ba"}))

    def plan(*flags):
        return finish(python("-m", "jcomposer", "plan", "job.yaml", "--devices", 2, *flags, cwd=tmp_path))

    a100, h200 = (json.loads(plan("--json", "--target", target)) for target in ("a100", "H200"))
    assert a100["step_seconds"] > 1.5 * h200["step_seconds"] > 0
    assert a100["fused_attention"] is h200["fused_attention"] is True
    assert 12 * a100["parameters"] < a100["peak_bytes"] < a100["memory_budget"] < h200["memory_budget"]
    assert 3.4 < a100["wire_bytes"] / a100["parameters"] * 2 < 4.5  # one all-reduce in 16 bits
    assert " s (estimate)" in plan("--target", "h100")


def test_a_version_of_jax_whose_insides_differ_is_refused_in_one_line(monkeypatch):
    monkeypatch.delattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version")
    with pytest.raises(JComposerError, match=r"^JAX \S+ cannot compile for a GPU without one\. [^\n]+$"):
        jcomposer.plan(job(llama()), target="h100")


def test_it_plans_from_python_after_jax_has_started_without_its_gpu():
    script = "import jax, jcomposer; jax.numpy.ones(1); print(jcomposer.plan('digits', 2, 'h100')['target'])"
    assert "H100" in finish(python("-c", script, variables={"JAX_PLATFORMS": ""}))


def test_watching_activations_leaves_attention_fused():
    assert compiled(job(llama(num_hidden_layers=1), length=256, callbacks=["activation_monitor"]), 1)[0][
        "fused_attention"
    ]


def test_cudnn_puts_no_pointer_into_the_program_so_that_the_compile_cache_finds_it_again(monkeypatch):
    texts, compile = [], jax.stages.Lowered.compile
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda self, *x: texts.append(self.as_text()) or compile(self, *x)
    )
    compiled(job(llama(num_hidden_layers=1), (), 256))
    assert "cudnn$fmha" in texts[-1]
    assert "CustomSPMDPartitioning" not in texts[-1]
