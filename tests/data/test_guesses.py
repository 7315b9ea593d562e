"""A guess at a layout or at labels that could go either way is never silent. Warnings are errors here."""

import pytest
import torch
from support import noise, script
from torch import Tensor, nn

from jitquant import CalibrationError, JitquantWarning, read_samples


@pytest.fixture
def read(tmp_path):
    def read(content, model, **options):
        torch.save(content, tmp_path / "x.pt")
        return list(read_samples(tmp_path / "x.pt", script(model.eval()), **options))

    return read


class LastStep(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4)

    def forward(self, x):
        return self.lstm(x)[0][-1]


class RunningSum(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x.cumsum(0) * self.calls


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


class Ranks(nn.Module):
    def forward(self, x):
        return x.argsort(0)


class Pooled(nn.Module):
    def forward(self, x):
        return x.mean(-2)


@pytest.mark.parametrize("model", [LastStep, Noisy, Ranks])
def test_results_that_cannot_show_the_batch_axis(model, read):
    x = noise(7, 2, 4)
    with pytest.warns(JitquantWarning, match=r"layout samples, as float32\[1, 2, 4\].*also accepts"):
        assert len(read(x, model())) == 7
    assert len(read(x, model(), layout="one-batch")) == 1


def test_state_does_not_hide_a_wrong_layout(read):
    with pytest.raises(CalibrationError, match="does not treat its first axis as a batch axis"):
        read(noise(7, 2, 4), RunningSum())


def test_listed_samples_that_may_lack_their_batch_axis(read):
    with pytest.warns(JitquantWarning, match="layout one-batch.*layout one-sample"):
        read([noise(5, 4) for _ in range(4)], LastStep())


@pytest.mark.parametrize(
    ("content", "model", "count"),
    [
        (lambda: noise(6, 5, 4), Pooled, 6),
        (lambda: [noise(3, 4) for _ in range(4)], lambda: nn.Softmax(1), 4),
        (lambda: [noise(1, 4) for _ in range(4)], lambda: nn.Softmax(1), 4),
        (lambda: noise(3, 6, 6), lambda: nn.Conv2d(3, 4, 3), 1),
        (lambda: noise(2, 5, 3, 6, 6), lambda: nn.Conv2d(3, 4, 3), 2),
    ],
)
def test_a_plain_layout_gives_no_warning(content, model, count, read):
    assert len(read(content(), model())) == count


class Scaled(nn.Module):
    def forward(self, x: Tensor, scale: Tensor | None = None):
        return x if scale is None else x * scale.view(x.size(0), -1)


def test_a_last_value_that_may_be_a_label_or_an_input(read):
    x, classes = noise(5, 4), torch.arange(5)
    with pytest.warns(JitquantWarning, match="passed as scale, but may be a label"):
        assert set(read((x, classes), Scaled())[0]) == {"x", "scale"}
    with pytest.warns(JitquantWarning, match="dropped as a label, since the model refuses it as scale"):
        assert set(read((x, noise(5, 3)), Scaled())[0]) == {"x"}
    with pytest.warns(JitquantWarning, match="dropped as a label, though it is like the first"):
        assert len(read((x, noise(5, 4)), nn.ReLU())) == 5
    with pytest.warns(JitquantWarning, match=r"read as that many samples.*\(x, scale\)"):
        assert len(read([x, noise(5, 4)], Scaled())) == 2
    assert set(read({"x": x, "label": classes}, Scaled())[0]) == {"x"}
    assert set(read((x, noise(5, 4)), Scaled())[0]) == {"x", "scale"}
