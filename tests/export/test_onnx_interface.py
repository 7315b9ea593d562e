"""The inputs, outputs, metadata and warnings of ONNX files."""

import base64
import itertools
from typing import NamedTuple

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from export.onnx_files import in_onnx_runtime, input_shapes, reference
from support import noise, script, sqnr
from torch import Tensor, nn

import jitquant
from jitquant import CalibrationError, JitquantWarning, VerificationError, export_onnx
from jitquant.export import onnx as onnx_export
from jitquant.export import onnx_speed
from jitquant.export.onnx_interface import keyed_outputs
from jitquant.export.onnx_session import Session

ONE, ZERO = torch.tensor(1), torch.tensor(0)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.kinds, self.head = nn.Embedding(50, 16), nn.Embedding(2, 16), nn.Linear(16, 8)

    def forward(self, input_ids: Tensor, attention_mask: Tensor = ONE, token_type_ids: Tensor = ZERO):
        mask = attention_mask.expand_as(input_ids)
        if not bool(mask[:, 0].all()):
            raise ValueError("It is padded on the left.")
        x = (self.words(input_ids) + self.kinds(token_type_ids.expand_as(input_ids))) * mask.unsqueeze(2)
        return {"logits": self.head(x.sum(1)), "hidden.0": x}


def tokenized(batch, length):
    mask = (torch.arange(length) < length - 1).long().repeat(batch, 1)
    return {"input_ids": torch.randint(50, mask.shape), "attention_mask": mask, "token_type_ids": 1 - mask}


def test_a_model_with_defaults_a_guard_and_a_dict(tmp_path):
    model, path = script(Classifier()), tmp_path / "m.onnx"
    result, files = reference(model), {"tokenizer.json": "{é}".encode(), "spiece.model": b"\xff\x00"}
    report = export_onnx(result, path, [tokenized(1, 6)], named_outputs=True, extra_files=files)
    assert report.outputs == ("logits", "hidden.0")
    assert input_shapes(path) == {name: [None, None] for name in tokenized(1, 6)}
    feed = tokenized(3, 9)
    assert sqnr(list(model(**feed).values()), in_onnx_runtime(path, **feed)) > 35

    stored = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    assert stored["tokenizer.json"].encode() == files["tokenizer.json"]
    assert base64.b64decode(stored["spiece.model;base64"]) == files["spiece.model"]

    feed["attention_mask"][1, 0] = 0
    with pytest.raises(Exception, match="out of data bounds"):
        in_onnx_runtime(path, **feed)
    with pytest.raises(CalibrationError, match="every sample or in none"):
        export_onnx(result, path, [tokenized(1, 6), {"input_ids": feed["input_ids"]}])


class Pair(NamedTuple):
    scores: Tensor
    x: Tensor


class Flagged(nn.Linear):
    def forward(self, x: Tensor, scale: float):
        if scale != 2.0:
            raise ValueError("It was traced with 2.0.")
        return Pair(F.linear(x, self.weight) * 2.0, -x)


def test_fields_name_outputs_and_a_plain_argument_is_guarded(tmp_path):
    model, path, x = script(Flagged(16, 8)), tmp_path / "m.onnx", noise(2, 16)
    report = export_onnx(reference(model), path, [(x, 2.0)], named_outputs=True)
    assert (report.inputs, report.outputs) == (("x", "scale"), ("scores", "output_x"))
    assert sqnr(list(model(x, 2.0)), in_onnx_runtime(path, x=x, scale=torch.tensor(2.0).double())) > 35
    with pytest.raises(Exception, match="out of data bounds"):
        in_onnx_runtime(path, x=x, scale=torch.tensor(3.0).double())


def test_outputs_without_a_usable_key_are_numbered():
    assert keyed_outputs(ONE, []) == ["output"]
    result = (ONE, {"a": [ONE, ONE], 3: ONE})
    assert keyed_outputs(result, []) == ["output_0", "output_1.a.0", "output_1.a.1", "output_3"]


class Pooled(nn.Linear):
    def forward(self, x):
        return F.linear(F.adaptive_avg_pool1d(x, 4), self.weight)


def test_an_axis_that_the_exporter_needs_to_know_stays_fixed(tmp_path):
    model, path = script(Pooled(4, 8)), tmp_path / "m.onnx"
    export_onnx(reference(model), path, [noise(1, 5, 12)])
    assert input_shapes(path) == {"x": [None, None, 12]}
    x = noise(2, 7, 12)
    assert sqnr([model(x)], in_onnx_runtime(path, x=x)) > 35


def test_an_image_keeps_its_size_unless_the_samples_differ(tmp_path):
    model, path = script(nn.Conv2d(3, 8, 3)), tmp_path / "m.onnx"
    images = [noise(1, 3, 8, 8), noise(1, 3, 8, 12)]
    result = jitquant.quantize(model, images, target="reference", cost_model=False)
    export_onnx(result, path, images[:1])
    assert input_shapes(path) == {"input": [None, 3, 8, 8]}
    export_onnx(result, path, images)
    assert input_shapes(path) == {"input": [None, 3, 8, None]}


class Averaged(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight) / x.size(0)


def test_a_size_that_is_baked_in_is_not_exported_as_dynamic(tmp_path, monkeypatch):
    def bake(*arguments):
        proto = converted(*arguments)
        proto.graph.node[-1].input[1] = "two"
        proto.graph.initializer.add(name="two", data_type=1, float_data=[2.0])
        return proto

    converted, path, result = onnx_export.converted, tmp_path / "m.onnx", reference(script(Averaged(16, 8)))
    monkeypatch.setattr(onnx_export, "converted", bake)
    with pytest.warns(JitquantWarning, match="other sizes of axis 0 of x"):
        export_onnx(result, path, [noise(2, 16)])
    assert input_shapes(path) == {"x": [2, 16]}
    with pytest.raises(VerificationError, match="other sizes of axis 0 of x"):
        export_onnx(result, path, [noise(2, 16), noise(3, 16)])


def test_an_axis_that_is_wrong_at_one_size_is_fixed(tmp_path, monkeypatch):
    def clamp(*arguments):
        """Divides by 2 or more, which is wrong only for a batch of 1."""
        proto = converted(*arguments)
        *_, divide = proto.graph.node
        clamped = onnx.helper.make_node("Max", [divide.input[1], "two"], ["clamped"])
        divide.input[1] = "clamped"
        proto.graph.node.insert(len(proto.graph.node) - 1, clamped)
        proto.graph.initializer.add(name="two", data_type=1, float_data=[2.0])
        return proto

    converted, path, result = onnx_export.converted, tmp_path / "m.onnx", reference(script(Averaged(16, 8)))
    monkeypatch.setattr(onnx_export, "converted", clamp)
    with pytest.warns(JitquantWarning, match="takes only the samples' size"):
        export_onnx(result, path, [noise(4, 16)])
    with pytest.raises(Exception, match="invalid dimensions"):
        in_onnx_runtime(path, x=noise(1, 16))


class Stateful(nn.Linear):
    def forward(self, x, h, c):
        return F.linear(x, self.weight) + torch.cat([h, c], 0).mean(0).view_as(x)


class Flattened(nn.Linear):
    def forward(self, x, rows):
        return F.linear(x, self.weight) + rows.view(x.size(0), 3, 16).sum(1)


@pytest.mark.parametrize(
    ("kind", "feed"),
    [
        (Stateful, lambda n: {"x": noise(n, 16), "h": noise(1, n, 16), "c": noise(1, n, 16)}),
        (Flattened, lambda n: {"x": noise(n, 16), "rows": noise(3 * n, 16)}),
    ],
)
def test_axes_that_change_only_together_are_dynamic(kind, feed, tmp_path):
    model, path, other = script(kind(16, 16)), tmp_path / "m.onnx", feed(5)
    export_onnx(reference(model), path, [feed(1)])
    assert sqnr([model(**other)], in_onnx_runtime(path, **other)) > 35


class Bags(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.bags, self.head = nn.EmbeddingBag(50, 16, **options), nn.Linear(16, 8)

    def forward(self, indices, offsets):
        return self.head(self.bags(indices, offsets))


@pytest.mark.parametrize("mode", ["max", "mean", "sum"])
@pytest.mark.parametrize("has_last", [False, True])
def test_an_empty_bag_gives_zeros(mode, has_last, tmp_path):
    result, path = reference(script(Bags(mode=mode, include_last_offset=has_last))), tmp_path / "m.onnx"
    indices, offsets = torch.randint(50, (12,)), torch.tensor([0, 2, 2, 4, 12, 12])
    export_onnx(result, path, [(indices, torch.tensor([0, 2, 12]))])
    assert sqnr([result(indices, offsets)], in_onnx_runtime(path, indices=indices, offsets=offsets)) > 45


def inject_timings(monkeypatch, quantized, in_float):
    """Each is in milliseconds, for one round after another."""
    times = itertools.chain.from_iterable(zip(itertools.cycle(quantized), itertools.cycle(in_float)))
    monkeypatch.setattr(Session, "seconds", lambda session, feed: next(times) / 1e3)


def test_a_slow_file_is_written_with_a_warning(tmp_path, monkeypatch):
    inject_timings(monkeypatch, [15, 90], [10, 70])
    with pytest.warns(JitquantWarning, match=r"slower than the float model.* 15\.0 ms against 10\.0 ms"):
        export_onnx(reference(script(nn.Linear(16, 8))), tmp_path / "m.onnx", [noise(2, 16)])
    assert (tmp_path / "m.onnx").exists()


@pytest.mark.parametrize(
    ("quantized", "in_float"),
    [([11], [10]), ([0.3], [0.05]), ([30] * 9 + [8], [10])],
    ids=["within the margin", "tiny", "disturbed"],
)
def test_noise_gives_no_warning(quantized, in_float, monkeypatch, recwarn):
    inject_timings(monkeypatch, quantized, in_float)
    onnx_speed.warn_if_slower(*[object.__new__(Session)] * 2, {})
    assert not recwarn
