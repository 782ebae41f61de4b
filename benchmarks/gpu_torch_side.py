"""PyTorch's side of `gpu.py`: a bare loop over one batch on the GPU, with fused kernels and `torch.compile`."""

import json
import sys
import time

import torch
from gpu_jobs import JOBS, TINY, ResNet50
from torch import nn
from torch.nn import functional
from turns import Turns

DROPOUT = {"gpt2": 0.1, "llama": 0.0}


class Block(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.heads, self.is_llama, width = job.heads, job.family == "llama", job.width
        self.dropout = nn.Dropout(DROPOUT[job.family])
        norm, bias = nn.RMSNorm if self.is_llama else nn.LayerNorm, not self.is_llama
        self.first_norm, self.second_norm = norm(width), norm(width)
        self.into_heads, self.from_heads = nn.Linear(width, 3 * width, bias), nn.Linear(width, width, bias)
        self.up, self.down = nn.Linear(width, job.inner * (1 + self.is_llama), bias), nn.Linear(job.inner, width, bias)
        half = width // job.heads // 2
        angles = torch.arange(job.length)[:, None] * 10_000 ** -(torch.arange(half) / half)
        self.register_buffer("turns", torch.stack([angles.cos(), angles.sin()]))

    def rotated(self, x):
        (first, second), (cos, sin) = x.chunk(2, -1), self.turns
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    def forward(self, x):
        query, key, value = (
            self.into_heads(self.first_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        if self.is_llama:
            query, key = self.rotated(query), self.rotated(key)
        attended = functional.scaled_dot_product_attention(query, key, value, dropout_p=self.dropout.p, is_causal=True)
        x = x + self.dropout(self.from_heads(attended.transpose(1, 2).flatten(2)))
        inner = self.up(self.second_norm(x))
        if self.is_llama:
            gate, inner = inner.chunk(2, -1)
            return x + self.down(functional.silu(gate) * inner)
        return x + self.dropout(self.down(functional.gelu(inner, approximate="tanh")))


class Head(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.norm = (nn.RMSNorm if job.family == "llama" else nn.LayerNorm)(job.width)
        self.linear = nn.Linear(job.width, job.vocab_size, bias=False)

    def forward(self, x, targets):
        return functional.cross_entropy(self.linear(self.norm(x)).flatten(0, 1).float(), targets.flatten())


class Decoder(nn.Module):
    """Its parts are compiled one by one, as torchtitan does, so that like blocks share one program."""

    def __init__(self, job, compiled):
        super().__init__()
        self.tokens, head = nn.Embedding(job.vocab_size, job.width), Head(job)
        self.positions = nn.Parameter(torch.zeros(job.length, job.width)) if job.family == "gpt2" else 0
        if job.family == "gpt2":
            self.tokens.weight = head.linear.weight
        self.blocks, self.head = nn.Sequential(*(compiled(Block(job)) for _ in range(job.layers))), compiled(head)
        self.dropout = nn.Dropout(DROPOUT[job.family])

    def forward(self, ids, targets):
        return self.head(self.blocks(self.dropout(self.tokens(ids) + self.positions)), targets)


def conv_bn(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        layers = conv_bn(inputs, width, 1), nn.ReLU(), conv_bn(width, width, 3, stride), nn.ReLU()
        self.branch = nn.Sequential(*layers, conv_bn(width, 4 * width, 1))
        self.shortcut = conv_bn(inputs, 4 * width, 1, stride) if inputs != 4 * width else nn.Identity()

    def forward(self, x):
        return torch.relu(self.shortcut(x) + self.branch(x))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        layers, inputs = [conv_bn(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
        for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
            for index in range(count):
                layers.append(Bottleneck(inputs, width, 2 if index == 0 and width > 64 else 1))
                inputs = 4 * width
        self.layers = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))

    def forward(self, images, labels):
        return functional.cross_entropy(self.layers(images.permute(0, 3, 1, 2).float()).float(), labels)


def main(name, tiny):
    job, device = (TINY if tiny else JOBS)[name], "cpu" if tiny else "cuda"
    began, data = time.monotonic(), job.data()
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")

    def compiled(module):
        return torch.compile(module, backend="eager" if tiny else "inductor")  # a CPU's would need a C++ compiler

    with torch.device(device):
        if isinstance(job, ResNet50):
            model, inputs, targets = compiled(ResNet().to(memory_format=torch.channels_last)), data["x"], data["y"]
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)
        else:
            model, inputs, targets = Decoder(job, compiled), data["input_ids"], data["input_ids"][:, ::-1].copy()
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    inputs, targets = torch.from_numpy(inputs).to(device), torch.from_numpy(targets).long().to(device)

    def add_gradients():
        for microbatch in zip(inputs.chunk(job.microbatches), targets.chunk(job.microbatches), strict=True):
            with torch.autocast(device, torch.bfloat16, enabled=not tiny):
                loss = model(*microbatch) / job.microbatches
            loss.backward()

    add_gradients()
    optimizer.zero_grad()
    torch.cuda.empty_cache()  # for the jobs whose turn comes first
    summary = f"in {time.monotonic() - began:.0f} s, with PyTorch {torch.__version__}."
    print(json.dumps({"parameters": sum(x.numel() for x in model.parameters()), "summary": summary}), flush=True)
    turns = Turns(job)
    while True:
        add_gradients()
        optimizer.step()
        optimizer.zero_grad()
        turns.after_step(torch.cpu.synchronize if tiny else torch.cuda.synchronize)


if __name__ == "__main__":
    main(sys.argv[1], "tiny" in sys.argv)
