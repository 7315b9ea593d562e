import weakref

import pytest
import torch
from sources import define
from support import noise, python, reload, samples, script
from torch import nn

import jitquant
from jitquant.passes import torchscript
from jitquant.reports.summary import plan_of


def network():
    torch.manual_seed(0)
    return script(
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(128, 4))
    )


def growing():
    torch.manual_seed(1)
    return [x * 1.25**index for index, x in enumerate(samples(2, 3, 8, 8))]


def finished(model, data=None):
    return jitquant.quantize(model, data, cost_model=False)


def calibrated(data):
    prepared = jitquant.prepare(network())
    jitquant.calibrate(prepared, data)
    return prepared


def assert_same(first, second):
    x = noise(2, 3, 8, 8)
    assert plan_of(first).tensors and plan_of(first).tensors == plan_of(second).tensors
    torch.testing.assert_close(first(x), second(x))


def test_calibration_can_be_saved_and_resumed():
    data = growing()
    prepared = calibrated(data[:3])
    resumed = reload(prepared)
    jitquant.calibrate(resumed, data[3:])
    assert_same(finished(resumed), finished(network(), data))
    assert_same(finished(prepared, data[3:]), finished(network(), data))
    assert_same(finished(prepared), finished(network(), data[:3]))


def test_the_order_of_samples_does_not_matter():
    assert_same(finished(network(), growing()), finished(network(), growing()[::-1]))


@pytest.mark.parametrize("saved", [False, True])
def test_merged_shards_equal_one_calibration(saved):
    """A shard that is not saved may be of any size."""
    data = growing()
    parts = [data[:5], data[5:]] if saved else [[x] for x in data]
    shards = [jitquant.prepare(network()), *map(calibrated, parts)]
    shards = list(map(reload, shards)) if saved else shards
    jitquant.merge_calibration(*shards)
    assert_same(finished(shards[0]), finished(network(), data))
    assert_same(finished(reload(shards[0])), finished(network(), data))


def test_unlike_models_do_not_merge():
    other = jitquant.prepare(nn.Linear(4, 4))
    with pytest.raises(jitquant.CalibrationError, match="models differ"):
        jitquant.merge_calibration(jitquant.prepare(network()), other)
    with pytest.raises(jitquant.ModelError, match="Only prepared"):
        jitquant.merge_calibration(other, network())
    with pytest.raises(jitquant.CalibrationError, match="no process group"):
        jitquant.sync_calibration(other)


RANK = """
import sys, torch, torch.distributed as dist, jitquant
dist.init_process_group("gloo")
data = torch.load(sys.argv[1] + "/data.pt")[dist.get_rank() :: dist.get_world_size()]
result = jitquant.quantize(sys.argv[1] + "/model.pt", data, cost_model=False, distributed=True)
result.save(f"{sys.argv[1]}/rank{dist.get_rank()}.pt")
# Only the last rank's samples show the harm.
data = torch.load(sys.argv[1] + "/uneven.pt")[dist.get_rank()]
options = {"cost_model": False, "skip_passes": ["protect_inputs"], "distributed": True}
result = jitquant.quantize(sys.argv[1] + "/frail.pt", data, **options)
result.save(f"{sys.argv[1]}/repaired{dist.get_rank()}.pt")
dist.destroy_process_group()
"""


def test_two_gloo_processes_give_the_qparams_of_one_and_one_repair(tmp_path):
    branches = {name: nn.Conv1d(4, 4, 1, bias=False) for name in "ab"}
    define("def forward(self, x, y):\n  return self.a(x), self.b(y)", **branches).save(tmp_path / "frail.pt")
    uneven = [[(noise(2, 4, 16), gain * noise(2, 4, 16)) for _ in range(4)] for gain in (300, 1)]
    torch.save(uneven, tmp_path / "uneven.pt")
    network().save(tmp_path / "model.pt")
    torch.save(growing(), tmp_path / "data.pt")
    (tmp_path / "rank.py").write_text(RANK)
    launch = [
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    done = python(
        "-m", "torch.distributed.run", *launch, tmp_path / "rank.py", tmp_path, GLOO_SOCKET_IFNAME="lo"
    )
    assert done.returncode == 0, done.stderr
    for rank in range(2):
        assert_same(torchscript.load(tmp_path / f"rank{rank}.pt"), finished(network(), growing()))
    first, second = (plan_of(torchscript.load(tmp_path / f"repaired{rank}.pt")) for rank in range(2))
    assert first == second and "repair" in str(first.decisions["b:conv1d"].reason)


def test_samples_are_streamed():
    alive, most = weakref.WeakSet(), 0

    def stream():
        nonlocal most
        for _ in range(30):
            sample = noise(2, 3, 8, 8)
            alive.add(sample)
            most = max(most, len(alive))
            yield sample

    finished(network(), stream())
    assert most <= 3


def test_a_bad_sample_is_named_by_its_index():
    data = growing()
    with pytest.raises(jitquant.CalibrationError, match=r"raised on calibration sample 3 .*2, 5, 8, 8"):
        finished(network(), [*data[:3], noise(2, 5, 8, 8)])
    with pytest.raises(jitquant.CalibrationError, match="NaN on calibration sample 5"):
        finished(network(), [*data[:5], data[5] * torch.nan])
