"""Trains a small residual network on handwritten digits, quantizes it and compares the two.

The data is the UCI optical digits set (Alpaydin and Kaynak), which ships inside scikit-learn.
"""

import argparse
import io
import statistics
import time
import warnings

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import jitquant
from jitquant.passes import torchscript


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = convolution(channels, channels)
        self.second = convolution(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x + self.second(torch.relu(self.first(x))))


def network() -> nn.Module:
    features = [
        convolution(1, 64),
        nn.ReLU(),
        Residual(64),
        convolution(64, 128, 2),
        nn.ReLU(),
        Residual(128),
    ]
    return nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def digits() -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Training images and labels, then test images and labels."""
    data = load_digits()
    images, labels = torch.tensor(data.images, dtype=torch.float32)[:, None] / 16, torch.tensor(data.target)
    return images[:1200], labels[:1200], images[1200:], labels[1200:]


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int, rate: float = 3e-3) -> None:
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(images)).split(50)]
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=len(batches))
    model.train()
    for batch in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    model.eval()


def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    with torch.no_grad():
        return 100 * float((model(images).argmax(1) == labels).float().mean())


def megabytes(model: torch.jit.ScriptModule) -> float:
    archive = io.BytesIO()
    model.save(archive)
    return archive.tell() / 1e6


def milliseconds(models: list[torch.jit.ScriptModule], batch: Tensor) -> list[float]:
    """Medians, taken in turns so that a busy machine slows all alike."""
    times: list[list[float]] = [[] for _ in models]
    with torch.no_grad():
        for _ in range(30):
            for model, taken in zip(models, times, strict=True):
                start = time.perf_counter()
                model(batch)
                taken.append(time.perf_counter() - start)
    return [1e3 * statistics.median(taken[5:]) for taken in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    epochs = parser.parse_args().epochs
    warnings.filterwarnings("ignore", r".*torch\.jit.*deprecated")
    torch.manual_seed(0)
    images, labels, test_images, test_labels = digits()
    print(f"Training on {len(images)} digits...", flush=True)
    model = network()
    train(model, images, labels, epochs)
    scripted = torchscript.script(model)
    models = [torchscript.freeze(scripted), jitquant.quantize(scripted, images[:256].split(32))]

    torch.set_num_threads(1)
    print(f"{'':8}{'size':>10}{'batch of 32':>14}{f'accuracy on {len(test_images)}':>18}")
    for name, each, latency in zip(
        ("float", "int8"), models, milliseconds(models, test_images[:32]), strict=True
    ):
        score = accuracy(each, test_images, test_labels)
        print(f"{name:8}{megabytes(each):7.2f} MB{latency:11.1f} ms{score:17.1f}%")


if __name__ == "__main__":
    main()
