"""Composer's side of `speed.py`: its Trainer on tensors in memory.

With `--tuned` it has its fastest settings: channels_last, PyTorch's fused optimizers in place of its own, and each
batch indexed at once. Like our side, it computes no training metrics.
"""

import logging
import sys
import warnings
from functools import partial

import composer
import torch
from composer.algorithms import ChannelsLast
from composer.models import ComposerClassifier, HuggingFaceModel
from composer.optim import DecoupledAdamW, DecoupledSGDW
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, StackDataset, TensorDataset
from torchmetrics import MetricCollection
from turns import Turns
from workloads import GPT2, workload


def conv_bn(inputs, outputs, size, stride):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(conv_bn(inputs, outputs, 3, stride), nn.ReLU(), conv_bn(outputs, outputs, 3, 1))
        self.shortcut = conv_bn(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return torch.relu(self.shortcut(x) + self.branch(x))


def resnet20():
    widths = [16] * 4 + [32] * 3 + [64] * 3
    blocks = map(Block, widths, widths[1:])
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(conv_bn(3, 16, 3, 1), nn.ReLU(), *blocks, *head)


def classifier(net):
    model = ComposerClassifier(net, 10)
    model.train_metrics = MetricCollection([])
    return model


def job(name, tuned):
    work = workload(name)
    fused = (partial(kind, fused=True) for kind in (torch.optim.AdamW, torch.optim.SGD))
    adamw, sgd = fused if tuned else (DecoupledAdamW, DecoupledSGDW)
    if work.dropout is not None:
        import transformers

        transformers.logging.set_verbosity_error()
        rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], work.dropout)
        kind, config = (
            transformers.GPT2LMHeadModel,
            transformers.GPT2Config(**GPT2 | {"vocab_size": work.vocab_size}, **rates),
        )
        model = HuggingFaceModel(kind.from_pretrained(work.pretrained, **rates) if work.pretrained else kind(config))
        ids = torch.from_numpy(work.data()).long()
        return model, StackDataset(input_ids=ids, labels=ids), adamw(model.parameters(), 1e-4)
    inputs, labels = map(torch.from_numpy, work.data())
    net = resnet20() if work.model != "mlp" else nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = sgd(net.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4)
    return classifier(net), TensorDataset(inputs.movedim(-1, 1).contiguous(), labels.long()), optimizer


class TakeTurns(composer.Callback):
    def __init__(self, turns):
        self.turns = turns

    def batch_end(self, state, logger):
        self.turns.after_step()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    name, tuned = sys.argv[1], "--tuned" in sys.argv
    callback = TakeTurns(Turns(workload(name)))
    model, dataset, optimizer = job(name, tuned)
    if workload(name).bf16:  # Composer refuses `amp_bf16` on a CPU. This is what it does on a GPU.
        model.forward, model.loss = map(torch.autocast("cpu"), (model.forward, model.loss))
    size = workload(name).batch_size
    rows = BatchSampler(RandomSampler(dataset), size, drop_last=True)
    composer.Trainer(
        model=model,
        train_dataloader=DataLoader(dataset, None, sampler=rows) if tuned else DataLoader(dataset, batch_sampler=rows),
        device_train_microbatch_size=size,
        optimizers=optimizer,
        max_duration="1000000000ba",
        algorithms=[ChannelsLast()] if tuned and name.startswith("resnet20") else [],
        callbacks=[callback],
        compile_config={} if "--compile" in sys.argv else None,
        progress_bar=False,
    ).fit()
