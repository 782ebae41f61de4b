"""PyTorch models written from Composer's description of them, sharing nothing with the Flax ones."""

import torch.nn.functional as F
from torch import nn


class MLP(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(inputs, 128), nn.Linear(128, 10)

    def forward(self, x):
        return self.fc2(self.fc1(x.flatten(1)).relu())


class MnistClassifier(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv1, self.conv2, self.bn = nn.Conv2d(channels, 16, 3), nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32)
        self.fc1, self.fc2 = nn.Linear(512, 32), nn.Linear(32, 10)

    def forward(self, x):
        x = self.bn(self.conv2(self.conv1(x).relu())).relu()
        return self.fc2(self.fc1(F.adaptive_avg_pool2d(x, 4).flatten(1)).relu())


class ConvNet(nn.Module):
    """Of the one in `tests.support`. At even sizes, Flax's SAME pads only the far side for a stride of 2."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16)
        self.pool, self.down, self.classify = nn.MaxPool2d(2), SameConv(16, 16, 3, 2), nn.Linear(16, 4)

    def forward(self, x):
        x = self.pool(F.gelu(self.norm(self.stem(x)), approximate="tanh"))
        return self.classify(F.gelu(self.down(x), approximate="tanh").mean((2, 3)))


class SameConv(nn.Conv2d):
    def forward(self, x):
        return super().forward(F.pad(x, (0, 1, 0, 1)))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16))

    def forward(self, x):
        return x + self.layers(x)


class ResidualNet(ConvNet):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(self.down, Residual())


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class NormedNet(ConvNet):
    def __init__(self):
        super().__init__()
        self.norm, self.down = nn.GroupNorm(4, 16, 1e-6), nn.Sequential(self.down, ChannelNorm(16, 1e-6))
