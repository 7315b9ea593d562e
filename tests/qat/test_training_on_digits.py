"""Real data: the UCI handwritten digits that ship inside scikit-learn. Run with -s for the figures."""

import pytest
import torch
from sklearn import datasets
from support import feed
from torch import nn

import jitquant
from jitquant import FakeQuantize, QConfig
from jitquant.passes import torchscript

# 8 bits lose nothing on a task this easy, so use 2 for weights and 4 for activations.
ACTIVATION = jitquant.MovingAverageMinMaxObserver.with_args(quant_max=15)
WEIGHT = jitquant.MovingAverageMinMaxObserver.with_args(
    dtype=torch.qint8, qscheme=torch.per_tensor_symmetric, quant_min=-2, quant_max=1
)


def fit(model, images, labels, epochs):
    optimizer = torch.optim.Adam(model.train().parameters(), 5e-3)
    for batch in [batch for _ in range(epochs) for batch in torch.randperm(len(images)).split(50)]:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    return model.eval()


def test_training_wins_back_what_calibration_lost():
    digits = datasets.load_digits()
    images, labels = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
    training = images[:1200], labels[:1200]

    def accuracy(model):
        return 100 * float((model(images[1200:]).argmax(1) == labels[1200:]).float().mean())

    blocks = [(nn.Conv2d(a, b, 3, bias=False), nn.BatchNorm2d(b), nn.ReLU()) for a, b in ((1, 8), (8, 8))]
    network = nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(128, 10))
    model = torchscript.script(fit(network, *training, epochs=8))

    with pytest.warns(jitquant.JitquantWarning, match="far from the float"):
        calibrated = jitquant.quantize_jit(
            model, {"": QConfig(ACTIVATION, WEIGHT)}, feed, [training[0].split(50)]
        )
    simulating = QConfig(FakeQuantize.with_args(observer=ACTIVATION), FakeQuantize.with_args(observer=WEIGHT))
    prepared = fit(jitquant.prepare_qat_jit(model, {"": simulating}), *training, epochs=3)
    prepared.apply(jitquant.freeze_bn_stats).apply(jitquant.disable_observer)
    trained = jitquant.convert_jit(fit(prepared, *training, epochs=3))

    full, after_calibration, simulated, after_training = map(accuracy, (model, calibrated, prepared, trained))
    print(f"float {full:.1f}%, calibrated {after_calibration:.1f}%, trained {after_training:.1f}%")
    assert full - after_calibration > 3
    assert after_training - after_calibration > (full - after_calibration) / 2
    assert abs(after_training - simulated) < 1
