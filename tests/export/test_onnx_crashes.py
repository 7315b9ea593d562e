"""The writes on which torch's exporter crashes, and crashes of any other cause."""

import ctypes
import os

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from export.onnx_files import in_onnx_runtime, reference
from support import noise, script, sqnr
from torch import nn

from jitquant import ModelError, VerificationError, export_onnx
from jitquant.export.isolation import Worker, WorkerError

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")


class Shifted(nn.Linear):
    """As BART makes its decoder's tokens."""

    def forward(self, x):
        shifted = x.new_zeros(x.shape)
        shifted[:, 1:] = x[:, :-1].clone()
        shifted[:, 0] = 2
        return F.linear(shifted, self.weight)


class Boxes(nn.Linear):
    def forward(self, x):
        y = F.linear(x, self.weight)
        y[..., 0:2] = y[..., 0:2] * 2 - 0.5
        y[:, 2::3] += 1
        y.t()[5].mul_(-3)
        y[:, 6:].zero_()
        y[:, 7] = x[:, 0] > 0
        return y


class Masked(nn.Linear):
    def forward(self, x):
        y = F.linear(x, self.weight)
        y[:, :4][x[:, :4] > 0] = 3.0
        y[:, torch.tensor([5, 7])] = x[:, :2]
        return y


class EarlierView(nn.Linear):
    def forward(self, x):
        y = F.linear(x, self.weight)
        column = y[:, 1]
        y[:, :3] = x[:, :3]
        y += 1
        return y * column.unsqueeze(1)


class Copied(nn.Linear):
    def forward(self, x):
        y = F.linear(x, self.weight)
        copy = y[:, ::2].contiguous()
        copy[:, 0] = 5.0
        return torch.cat([y, copy], 1)


class InLoop(nn.Linear):
    def forward(self, x):
        y = F.linear(x, self.weight)
        for row in range(1, y.size(0)):
            if row != 2:
                y[row] = y[row] + y[row - 1]
        return y


@pytest.mark.parametrize("kind", [Shifted, Boxes, Masked, EarlierView, Copied, InLoop])
def test_a_write_through_a_view_is_kept(kind, tmp_path):
    model, path, x = script(kind(16, 8)), tmp_path / "m.onnx", noise(7, 16)
    export_onnx(reference(model), path, [noise(4, 16)])
    assert sqnr([model(x)], in_onnx_runtime(path, x=x)) > 35


def crash(*args, **options):
    ctypes.string_at(0)


@needs_fork
@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (torch.onnx, "export", ModelError),
        (onnxruntime.InferenceSession, "__init__", VerificationError),
        (onnxruntime.InferenceSession, "run", VerificationError),
    ],
    ids=["exporter", "loading", "running"],
)
@pytest.mark.filterwarnings("ignore:.*other sizes")
def test_a_crash_is_an_error(owner, name, error, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(owner, name, crash)
    with pytest.raises(error, match=r"ONNX.*it crashed \(Segmentation fault"):
        export_onnx(reference(script(nn.Linear(16, 8))), tmp_path / "m.onnx", [noise(2, 16)])
    assert not list(tmp_path.iterdir()) and capfd.readouterr() == ("", "")


@needs_fork
def test_an_abort_reports_its_last_line_of_stderr():
    def abort():
        os.write(2, b"Out of memory.\n")
        os.abort()

    with pytest.raises(WorkerError, match=r"\(Abort.*Out of memory"):
        Worker(abort)()


@needs_fork
def test_a_dropped_worker_leaves_no_process():
    pid = Worker(os.getpid)()
    assert pid != os.getpid()
    with pytest.raises(ChildProcessError):
        os.waitpid(pid, os.WNOHANG)


@needs_fork
def test_a_worker_computes_after_its_parent_has_used_threads():
    torch.set_num_threads(2)
    try:
        x = torch.ones(512, 512)
        expected = float((x @ x).exp().log1p().isinf().sum())
        assert Worker(lambda: float((x @ x).exp().log1p().isinf().sum()))() == expected
    finally:
        torch.set_num_threads(1)
