"""The kernels of `gpu.py` by themselves, in TFLOP/s: causal attention, and the experts' grouped product.

The shapes are those of the jobs' microbatches. Attention counts half of the pairs of positions, and 2.5 times as much
work backward as forward, as FlashAttention does.
"""

import functools
import json
import sys
import time
import timeit

import jax
import jax.numpy as jnp
from flax import nnx
from gpu_jobs import JOBS, TINY
from jax.experimental import pallas

from jcomposer.core.model.fused_attention import FusedAttention
from jcomposer.core.model.layout import Layout
from jcomposer.layers import Attention, Dropout
from jcomposer.layers.grouped import Blocks, grouped_product
from jcomposer.utils.errors import first_line

EXPERTS = 8


def attention(job):
    shape = job.batch_size // job.microbatches, job.length, job.heads, job.width // job.heads
    flops, layout = 2 * shape[0] * job.length**2 * job.width, Layout.single()

    def with_dropout(*operands):
        seeds = Dropout(0.1, rngs=nnx.Rngs(0)).seeds((shape[0], job.heads, job.length, job.length))
        return FusedAttention(causal=True, dropout=0.1)(*operands, layout, seeds=seeds)

    paths = {name: functools.partial(FusedAttention(True, kernel=name), layout=layout) for name in ("cuDNN", "Pallas")}
    paths |= {"Pallas with dropout": with_dropout, "plain": Attention(causal=True, rngs=nnx.Rngs(0))}
    return {f"attention {list(shape)}, {name}": (path, [shape] * 3, flops, 2.5) for name, path in paths.items()}


def products(job):
    rows = 2 * job.units // job.microbatches
    blocks = Blocks.of(jax.random.randint(jax.random.key(0), (rows,), 0, EXPERTS), EXPERTS, fused=True)
    cases = {}
    for inputs, outputs in ((job.width, job.inner), (job.inner, job.width)):
        name, flops = f"product {[rows, inputs, outputs]}", 2 * rows * inputs * outputs
        shapes = [(EXPERTS, inputs, outputs), (*blocks.rows.shape, inputs)]
        cases[f"{name}, grouped"] = functools.partial(grouped_product, blocks.owners, True), shapes, flops, 2
        cases[f"{name}, dense"] = jnp.matmul, [(rows, inputs), (inputs, outputs)], flops, 2
    return cases


def prepare(function, shapes, flops, backward_factor):
    """Compiles both passes, and returns what times them."""
    inputs = [jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16) for seed, shape in enumerate(shapes)]
    like = jax.eval_shape(function, *inputs)
    grad = jax.random.normal(jax.random.key(9), like.shape, like.dtype)
    forward = jax.jit(function).lower(*inputs).compile()
    both = jax.jit(functools.partial(with_gradients, function)).lower(grad, *inputs).compile()

    def measure():
        first, total = seconds(forward, *inputs), seconds(both, grad, *inputs)
        return f"{flops / first / 1e12:.0f} forward, {backward_factor * flops / (total - first) / 1e12:.0f} backward"

    return measure


def with_gradients(function, grad, *inputs):
    out, pull_back = jax.vjp(function, *inputs)
    return out, pull_back(grad)


def seconds(program, *inputs, calls=30):
    def run():
        for _ in range(calls - 1):
            program(*inputs)
        jax.block_until_ready(program(*inputs))

    return min(timeit.repeat(run, number=1, repeat=3)) / calls


def main(tiny):
    jobs, began = TINY if tiny else JOBS, time.monotonic()
    if tiny:  # JAX's interpreter runs the Pallas kernels, and XLA stands in for cuDNN
        pallas.pallas_call = functools.partial(pallas.pallas_call, interpret=True)
        stock = jax.nn.dot_product_attention
        jax.nn.dot_product_attention = lambda *operands, implementation, **options: stock(*operands, **options)
    cases, ready = attention(jobs["gpt2"]) | attention(jobs["llama"]) | products(jobs["mixtral"]), {}
    for name, case in cases.items():
        try:
            ready[name] = prepare(*case)
        except Exception as error:
            print(f"{name} failed: {first_line(error)}", file=sys.stderr)
    print(json.dumps({"summary": f"in {time.monotonic() - began:.0f} s. Their figures are TFLOP/s."}), flush=True)
    input()
    for name, measure in ready.items():
        print(f"{name}: {measure()}", flush=True)
    sys.exit(len(ready) < len(cases))


if __name__ == "__main__":
    main("tiny" in sys.argv)
