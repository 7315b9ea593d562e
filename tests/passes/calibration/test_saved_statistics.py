"""A prepared model's file and state dict hold statistics of many rows, and never the rows."""

import io
import zipfile

import pytest
import torch
from support import feed, noise, reload, saved, script, sqnr
from torch import nn

import jitquant
from jitquant import JitquantWarning, PercentileObserver
from jitquant.observers.merging import records_of
from jitquant.passes.calibration.observe import read_observers

QCONFIG = jitquant.get_default_qconfig(torch.backends.quantized.engine)
PERCENTILE = PercentileObserver.with_args(reduce_range=True)


def dense():
    return script(nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)))


def calibrated(model, records, effort="high"):
    prepared = jitquant.prepare(model, effort=effort)
    jitquant.calibrate(prepared, list(records.split(8)))
    return prepared


def stored_tensors(prepared):
    """The recorders' tensors in the state dict, and in the loaded file."""
    loaded = [x for record in records_of(reload(prepared)).values() for x in record.values()]
    return [*prepared.state_dict().values(), *loaded]


def count_in_file(prepared, records):
    """How many of the records' numbers lie anywhere in the file, as float32."""
    with zipfile.ZipFile(io.BytesIO(saved(prepared))) as archive:
        parts = [archive.read(name) for name in archive.namelist() if "/data/" in name]
    numbers = [torch.frombuffer(bytearray(p[: len(p) // 4 * 4]), dtype=torch.float32) for p in parts if p[3:]]
    return int(torch.isin(records, torch.cat(numbers)).sum())


@pytest.mark.parametrize("effort", ["normal", "high"])
@pytest.mark.parametrize(
    ("make", "shape"), [(dense, (256, 32)), (lambda: script(nn.Conv2d(3, 4, 3)), (4, 3, 6, 6))]
)
def test_of_the_records_numbers_a_file_has_only_each_channels_extremes(make, shape, effort):
    records = torch.randn(shape)
    assert count_in_file(calibrated(make(), records, effort), records) <= 2 * shape[1]


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("repeats", [1, 40])
@pytest.mark.parametrize("drop_in", [False, True])
def test_a_few_records_leave_nothing_but_the_extremes_of_whole_tensors(count, repeats, drop_in):
    """Other records with those extremes give the same file, so no transform of it can tell which were seen."""
    model, stored = script(nn.Linear(32, 32)), []
    model.weight.data.copy_(torch.eye(32)), model.bias.data.zero_()
    for _ in range(2):
        records = noise(count, 32)
        records[0, :2] = torch.tensor([-3.0, 3.0])
        if drop_in:
            prepared = jitquant.prepare_jit(model, {"": QCONFIG})
            feed(prepared, [records] * repeats)
        else:
            prepared = calibrated(model, records.repeat(repeats, 1))
        stored.append(stored_tensors(prepared))
    torch.testing.assert_close(*stored, rtol=0, atol=0)


def test_one_record_is_one_row_whatever_axes_follow_its_channels():
    prepared = calibrated(script(nn.Conv2d(32, 8, 1)), noise(1, 32, 1, 1))
    counts = [x for name, x in prepared.state_dict().items() if name.endswith("counts")]
    assert counts and not any(x.any() for x in counts)


@pytest.mark.parametrize(("count", "is_saved"), [(31, False), (32, True)])
@pytest.mark.filterwarnings("ignore:A saved prepared model left out")
def test_a_gram_matrix_is_saved_only_if_it_spans_more_than_its_rows(count, is_saved):
    prepared = calibrated(script(nn.Linear(32, 8)), torch.randn(count, 32).repeat(3, 1))
    assert read_observers(prepared).statistics.grams
    evidence = read_observers(reload(prepared)).statistics
    assert evidence.channel_stats and bool(evidence.grams) == is_saved


def test_rows_of_few_values_are_saved_once_they_are_many():
    masks = (torch.rand(2, 1, 8, 8) > 0.5).float()
    prepared = reload(calibrated(script(nn.Conv2d(1, 4, 3)), masks, "normal"))
    torch.testing.assert_close(
        read_observers(prepared).statistics.channel_stats["conv2d<0"].mean, masks.mean()[None]
    )


@pytest.mark.parametrize("config", [(), {"": QCONFIG._replace(activation=PERCENTILE)}])
def test_shards_that_left_their_statistics_out_still_give_an_accurate_result(config):
    model, records = dense(), noise(24, 32)
    shards = [jitquant.prepare(model, config=config) for _ in range(6)]
    for shard, part in zip(shards, records.split(4), strict=True):
        jitquant.calibrate(shard, [part])
    first, *others = map(reload, shards)
    jitquant.merge_calibration(first, *others)
    if config:
        result = jitquant.convert_jit(first)
    else:
        with pytest.warns(JitquantWarning, match="left out 4 of its 4 statistics"):
            result = jitquant.quantize(first, cost_model=False)
    assert jitquant.explain(result).weight_share == 1 and sqnr(model(records), result(records)) > 30


class Delayed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 8)
        self.register_buffer("last", torch.zeros(8, 32))

    def forward(self, x):
        y = self.layer(x + self.last)
        self.last = x
        return y


def test_a_model_that_remembers_its_input_is_left_as_it_was():
    records = torch.randn(64, 32)
    prepared = calibrated(script(Delayed()), records)
    assert not prepared.last.any() and count_in_file(prepared, records) <= 2 * 32


def test_a_saved_prepared_model_smooths_as_one_call_does():
    model, gains = script(nn.Linear(128, 128)), torch.ones(128)
    gains[:4] = 60
    model.weight.data /= gains
    data, options = [noise(64, 128) * gains for _ in range(4)], {"target": "turbo", "cost_model": False}
    prepared = jitquant.prepare(model)
    jitquant.calibrate(prepared, data)
    results = [
        jitquant.quantize(reload(prepared), **options),
        jitquant.quantize(model, data, **options),
        jitquant.quantize(model, data, skip_passes=["smooth_rotated_inputs"], repair=False, **options),
    ]
    stored, one_call, unsmoothed = (result(data[0]) for result in results)
    assert torch.equal(stored, one_call)
    assert sqnr(model(data[0]), stored) > sqnr(model(data[0]), unsmoothed) + 6
