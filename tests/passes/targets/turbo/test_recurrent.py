import pytest
import torch
from support import EVERY_LAYER, ops, reload, script, sqnr
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import jitquant
from jitquant.passes import torchscript


def quantized(model):
    result = reload(jitquant.quantize(model, target="turbo", **EVERY_LAYER))
    assert not [kind for kind in ops(result) if "lstm" in kind or "gru" in kind or "rnn" in kind]
    return result


def states(kind, *shape):
    hidden = torch.randn(shape).tanh()
    return (hidden, torch.randn(shape)) if kind in (nn.LSTM, nn.LSTMCell) else hidden


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_layers": 2, "bidirectional": True, "batch_first": True}, {"num_layers": 3, "bias": False}],
    ids=["plain", "both ways", "no bias"],
)
@torch.no_grad()
def test_a_stack_runs_on_the_kernel_at_any_shape(kind, options):
    model = kind(21, 37, **options).eval()
    count = model.num_layers * (1 + model.bidirectional)

    def arguments(steps, batch):
        x = torch.randn(batch, steps, 21) if model.batch_first else torch.randn(steps, batch, 21)
        return x, states(kind, count, batch, 37)

    result = quantized(torchscript.trace(model, arguments(4, 2)))
    assert ops(result)["jitquant_turbo::recurrent"] == count
    for args in (arguments(1, 1), arguments(30, 1), arguments(5, 70)):
        expected, actual = model(*args), result(*args)
        assert sqnr(expected, actual) > 35
        assert actual[0].is_contiguous() == expected[0].is_contiguous()
    assert result(*arguments(3, 0))[0].shape == model(*arguments(3, 0))[0].shape


@pytest.mark.parametrize(
    "model",
    [nn.LSTMCell(21, 37), nn.GRUCell(21, 37, False), nn.RNNCell(21, 37), nn.RNNCell(21, 37, True, "relu")],
    ids=repr,
)
@torch.no_grad()
def test_a_cell_runs_on_the_kernel_and_leaves_its_states_alone(model):
    result = quantized(script(model))
    for batch in ((), (1,), (9,)):
        args = torch.randn(*batch, 21), states(type(model), *batch, 37)
        actual = result(*args)
        assert sqnr(model(*args), actual) > 35


@torch.no_grad()
def test_an_outlier_sample_spares_the_others():
    model, x = nn.GRU(16, 16).eval(), torch.randn(6, 2, 16)
    result, quiet = quantized(torchscript.trace(model, x)), x[:, :1].clone()
    x[:, 1] *= 1e4
    assert torch.equal(result(x)[0][:, :1], result(quiet)[0])


@pytest.mark.parametrize("shape", [(1, 3, 8), (1, 2, 9), (2, 2, 8)])
def test_a_state_of_the_wrong_shape_is_an_error(shape):
    x = torch.randn(5, 2, 4)
    result = quantized(torchscript.trace(nn.GRU(4, 8).eval(), (x, torch.zeros(1, 2, 8))))
    with pytest.raises(RuntimeError, match=r"state|elements in a list"):
        result(x, torch.zeros(shape))


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 8)

    def forward(self, x, lengths):
        return pad_packed_sequence(self.lstm(pack_padded_sequence(x, lengths))[0])[0]


def test_a_packed_sequence_stays_float_with_a_reason():
    plan = jitquant.explain(script(Packed()), target="turbo", cost_model=False)
    assert "the turbo kernel takes no packed sequence" in [op.reason for op in plan.ops]
