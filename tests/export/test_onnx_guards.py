"""An ONNX file fails on the inputs that its model refuses, and answers on the others."""

import pytest
import torch
import torch.nn.functional as F
from export.onnx_files import in_onnx_runtime, reference
from support import noise, script, sqnr
from torch import nn

from jitquant import ModelError, export_onnx


class Short(nn.Linear):
    def forward(self, x):
        assert x.size(0) <= 8, f"It has {x.size(0)} rows."
        return F.linear(x, self.weight)


class Listed(nn.Linear):
    def forward(self, x):
        if x.size(0) not in [1, 2, 4, 8]:
            raise ValueError("It is no power of two.")
        return F.linear(x, self.weight)


class Shaped(nn.Linear):
    def forward(self, x):
        if x.shape != x[:8].shape or list(x.shape) == [4, 16, 1]:
            raise ValueError("It is too long.")
        return F.linear(x, self.weight)


class Equal(nn.Linear):
    def forward(self, x):
        assert torch.equal(x, x[:8]) and bool(x.isnan().logical_not()._is_all_true())
        return F.linear(x, self.weight)


class InBranch(nn.Linear):
    def forward(self, x):
        y = F.linear(x, self.weight)
        if x.size(0) > 4:
            if x.size(0) % 2 == 1:
                raise ValueError("A long input must be even.")
            y = -y
        return y


class EitherWay(nn.Linear):
    def forward(self, x):
        if x.size(0) <= 8:
            return F.linear(x, self.weight)
        elif x.size(0) > 100:
            raise ValueError("It is far too long.")
        else:
            raise ValueError("It is too long.")


class InLoop(nn.Linear):
    def forward(self, x):
        y = F.linear(x, self.weight)
        for step in range(x.size(0)):
            assert step < 8
            y = y * 0.9
        return y


class LoopThatRaises(nn.Linear):
    def forward(self, x):
        for _ in range(x.size(0) - 8):
            raise ValueError("It is too long.")
        return F.linear(x, self.weight)


@pytest.mark.parametrize("kind", [Short, Listed, Shaped, Equal, InBranch, EitherWay, InLoop, LoopThatRaises])
def test_a_check_of_sizes_is_kept(kind, tmp_path):
    model, path = script(kind(16, 8)), tmp_path / "m.onnx"
    export_onnx(reference(model), path, [noise(4, 16)])
    for x in (noise(1, 16), noise(8, 16)):
        assert sqnr([model(x)], in_onnx_runtime(path, x=x)) > 35
    with pytest.raises(Exception, match="out of data bounds"):
        in_onnx_runtime(path, x=noise(9, 16))


class Deciding(nn.Linear):
    def forward(self, x):
        assert x.size(0) <= 8
        y = F.linear(x, self.weight)
        return x > 0, y


def test_a_first_result_of_booleans_is_guarded(tmp_path):
    path, x = tmp_path / "m.onnx", noise(4, 16)
    export_onnx(reference(script(Deciding(16, 8))), path, [x])
    assert torch.equal(in_onnx_runtime(path, x=x)[0], x > 0)
    with pytest.raises(Exception, match="out of data bounds"):
        in_onnx_runtime(path, x=noise(9, 16))


class Picky(nn.Linear):
    def forward(self, x):
        if bool(torch.special.i0e(x).min() < 0):
            raise ValueError("That cannot be.")
        return F.linear(x, self.weight)


def test_a_check_that_onnx_lacks_an_op_for_is_not_dropped(tmp_path):
    with pytest.raises(ModelError, match="special_i0e"):
        export_onnx(reference(script(Picky(16, 8))), tmp_path / "m.onnx", [noise(2, 16)])
    assert not list(tmp_path.iterdir())


class Rows(nn.Linear):
    def forward(self, x):
        assert x.size(0) <= 8
        return F.linear(x, self.weight).split(8)


def test_a_check_is_not_dropped_when_no_output_can_carry_it(tmp_path):
    with pytest.raises(ModelError, match="one result is a plain tensor"):
        export_onnx(reference(script(Rows(16, 8))), tmp_path / "m.onnx", [noise(2, 16)])
