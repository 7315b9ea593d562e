"""What macOS, Windows and a full disk do differently, acted out here."""

import os
import platform
import shutil
from pathlib import Path

import pytest
import torch
from networks import cnn, mlp
from support import decided, feed, needs_engine, noise, samples, sqnr

import jitquant
from jitquant.passes import flatten, run, torchscript
from jitquant.runtime.files import write

QNNPACK = 2
DYNAMIC = {"": jitquant.default_dynamic_qconfig}


@pytest.fixture
def selected(monkeypatch):
    """Torch starts with no engine, as on Apple Silicon. Gives the engines that were selected since."""
    select, earlier, chosen = torch._C._set_qengine, torch._C._get_qengine(), []
    monkeypatch.setattr(torch._C, "_set_qengine", lambda engine: (select(engine), chosen.append(engine)))
    monkeypatch.setattr(torch._C, "_get_qengine", lambda: chosen[-1] if chosen else 0)
    monkeypatch.setattr(torch._C, "_supported_qengines", lambda: [QNNPACK, 0])
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    yield chosen
    select(earlier)


def static(model, inputs):
    return jitquant.quantize_jit(model, {"": jitquant.get_default_qconfig("qnnpack")}, feed, [inputs])


def trained(model, inputs):
    prepared = jitquant.prepare_qat_jit(model, {"": jitquant.get_default_qat_qconfig("qnnpack")})
    feed(prepared, inputs)
    return jitquant.convert_jit(prepared)


def on_device(model, inputs):
    result = jitquant.quantize_ondevice_dynamic_jit(model, DYNAMIC)
    result.observe_forward(inputs[0])
    result.quantize_forward(inputs[0])
    return result.quantized_forward


ENTRY_POINTS = {
    "auto": lambda model, inputs: jitquant.quantize(model, inputs, cost_model=False),
    "portable": lambda model, inputs: jitquant.quantize(model, inputs, target="portable", cost_model=False),
    "budget": lambda model, inputs: jitquant.quantize(model, inputs, min_sqnr=25, tune=True),
    "dynamic": lambda model, inputs: jitquant.quantize_dynamic_jit(model, DYNAMIC),
    "static": static,
    "trained": trained,
    "on_device": on_device,
}


@needs_engine("qnnpack")
@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_quantizing_needs_no_engine_at_the_start(name, selected):
    model, inputs = mlp(), samples(8, 16)
    result = ENTRY_POINTS[name](model, inputs)
    assert set(selected) == {QNNPACK}
    assert sqnr(model(inputs[0]), result(inputs[0])) > 20


@needs_engine("qnnpack")
def test_reading_a_result_needs_no_engine_at_the_start(selected, tmp_path):
    model, inputs, path = cnn(), samples(1, 3, 8, 8), tmp_path / "q.pt"
    jitquant.quantize(model, inputs, target="portable", cost_model=False).save(path)
    selected.clear()
    assert jitquant.compare(model, path, inputs).sqnr > 20
    selected.clear()
    assert "quantized::add_relu" in jitquant.export_mobile(path, tmp_path / "q.ptl", inputs).operators


def test_a_file_is_synced_while_writable_and_renamed_once_closed(tmp_path, monkeypatch):
    descriptors, rename = [], Path.replace

    def sync(descriptor):
        os.write(descriptor, b"")
        descriptors.append(descriptor)

    def rename_if_closed(source, destination):
        with pytest.raises(OSError, match="Bad file descriptor"):
            os.fstat(descriptors[0])
        return rename(source, destination)

    monkeypatch.setattr(os, "fsync", sync)
    monkeypatch.setattr(Path, "replace", rename_if_closed)
    write(tmp_path / "file", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]


def test_a_full_scratch_folder_does_not_stop_quantizing(monkeypatch):
    full = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    monkeypatch.setattr(
        torch.jit.RecursiveScriptModule, "save", lambda *_: pytest.fail("torch would abort on this disk")
    )
    model, inputs = mlp(), samples(8, 16)
    assert sqnr(model(inputs[0]), jitquant.quantize(model, inputs, cost_model=False)(inputs[0])) > 20


@needs_engine("fbgemm")
@pytest.mark.parametrize("scheme", ["dynamic", "dynamic-per-row"])
def test_portable_keeps_channel_scales_out_of_the_dynamic_kernel(scheme):
    """On Arm, oneDNN would misapply them."""
    model = mlp()
    portable, plain = (
        jitquant.quantize(model, target=target, config=[jitquant.Rule(scheme)], cost_model=False)
        for target in ("portable", "fbgemm")
    )
    packs = [
        slot.value for slot in flatten(portable).state.values() if isinstance(slot.value, torch.ScriptObject)
    ]
    assert [pack.unpack()[0].qscheme() for pack in packs] == [torch.per_tensor_affine] * 2
    for x in (noise(8, 16), noise(1, 16)):
        assert sqnr(plain(x), portable(x)) > 60


@pytest.mark.parametrize(("target", "scales"), [("portable", 1), ("qnnpack", 32)])
def test_a_portable_recurrent_layer_has_one_scale_for_each_weight(target, scales):
    model, x = torch.nn.LSTMCell(8, 8), torch.randn(3, 8)
    program, _ = decided(torchscript.script(model), target=target)
    run(program, ["quantize_weights"])
    (weights,) = program.weights.values()
    assert [len(weight.scale) for weight in weights] == [scales] * 2
    assert sqnr(model(x), jitquant.quantize(model, target=target)(x)) > 35
