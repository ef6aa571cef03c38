"""Ordinary training loops. This file's lines are the steps that are explained."""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

LEAD_IN = 4


def cnn():
    stages = [
        (nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2))
        for before, after in [(3, 16), (16, 32), (32, 64)]
    ]
    model = nn.Sequential(*(layer for stage in stages for layer in stage), nn.Flatten(), nn.Linear(1024, 10))
    return model, torch.randn(64, 3, 32, 32)


def transformer():
    layers = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(1000, 128), *layers, nn.Flatten(), nn.Linear(64 * 128, 10))
    return model, torch.randint(1000, (16, 64))


def perceptron():
    model = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
    return model, torch.randn(128, 784)


CASES = {"cnn": cnn, "transformer": transformer, "perceptron": perceptron}


def train(case, device, batches):
    """Milliseconds a batch, after a lead-in."""
    torch.manual_seed(0)
    model, batch = CASES[case]()
    inputs = torch.cat([batch] * (LEAD_IN + batches))
    loader = DataLoader(TensorDataset(inputs, torch.randint(10, (len(inputs),))), len(batch), shuffle=True)
    optimizer = torch.optim.AdamW(model.to(device).parameters(), foreach=True)
    ends, total = [], 0.0
    for x, y in loader:
        x, y = x.to(device), y.to(device)
        loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
        ends.append(time.perf_counter())
    return 1000 * (ends[-1] - ends[LEAD_IN - 1]) / batches
