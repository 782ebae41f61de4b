"""PyTorch models written from Composer's description of them, sharing nothing with the Flax ones."""

import torch.nn.functional as F
from torch import nn, zeros


class MLP(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(inputs, 128), nn.Linear(128, 10)

    def forward(self, x):
        return self.fc2(self.fc1(x.flatten(1)).relu())


class MnistClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2, self.bn = nn.Conv2d(1, 16, 3), nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32)
        self.fc1, self.fc2 = nn.Linear(512, 32), nn.Linear(32, 10)

    def forward(self, x):
        x = self.bn(self.conv2(self.conv1(x).relu())).relu()
        return self.fc2(self.fc1(F.adaptive_avg_pool2d(x, 4).flatten(1)).relu())


class BlurConv(nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv
        self.register_buffer("blur_filter", zeros(conv.in_channels, 1, 3, 3))

    def forward(self, x):
        return self.conv(F.conv2d(x, self.blur_filter, padding=1, groups=x.shape[1]))


class Block(nn.Module):
    def __init__(self, inputs, outputs, blur):
        super().__init__()
        wrap = BlurConv if blur and outputs > inputs else lambda conv: conv
        self.conv1 = wrap(nn.Conv2d(inputs, outputs, 3, outputs // inputs, 1, bias=False))
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential()
        if outputs > inputs:
            self.shortcut.extend([wrap(nn.Conv2d(inputs, outputs, 1, 2, bias=False)), nn.BatchNorm2d(outputs)])

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.shortcut(x)).relu()


class ResNet20(nn.Module):
    def __init__(self, blur):
        super().__init__()
        widths = [16, 16, 16, 16, 32, 32, 32, 64, 64, 64]
        self.conv, self.bn = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16)
        self.blocks = nn.Sequential(*(Block(*widths[i : i + 2], blur) for i in range(9)))
        self.fc = nn.Linear(64, 10)

    def forward(self, x):
        return self.fc(self.blocks(self.bn(self.conv(x)).relu()).mean((2, 3)))
