"""What a target declares: its namespaces, library, packing, weight limits and formats."""

import dataclasses
import os

import grouped_target
import pytest
import torch
from grouped_target import FOUR_BITS
from support import EVERY_LAYER, ROOT, needs_engine, op_library, ops, python, reload, samples, sqnr
from torch import nn

import jitquant
from jitquant import ConfigError, ModelError, extend, passes
from jitquant.passes import torchscript
from jitquant.passes.analysis import effects
from jitquant.passes.bridge import holders
from jitquant.passes.choosing.candidates import higher_precisions
from jitquant.passes.ir import signatures, types
from jitquant.passes.ops import table
from jitquant.passes.quant.precision import Precision, Scheme
from jitquant.passes.quant.request import Request
from jitquant.passes.quant.weight_limits import pair_bound
from jitquant.passes.targets import server
from jitquant.passes.targets.rewrites.merge_linears import merge_linears
from jitquant.passes.targets.rewrites.reuse_memory import reuse_memory
from jitquant.reports.summary import plan_of
from jitquant.testing import graph_text


def ask_for(weight_format, layers=lambda name: True):
    def ask_for_a_format(program):
        for name, request in program.requests.items():
            if name.endswith("linear") and layers(name):
                dynamic = {"precision": Precision.PER_ROW}
                program.requests[name] = dataclasses.replace(request, **dynamic, weight_format=weight_format)
        return False

    extend.register_pass(ask_for_a_format, after="choose_schemes")


def mlp():
    return nn.Sequential(nn.Linear(32, 48), nn.Tanh(), nn.Linear(48, 8)).eval()


def in_four_bits(model, received=None, **changes):
    extend.register_target(dataclasses.replace(grouped_target.target(received), **changes))
    ask_for(FOUR_BITS)
    return jitquant.quantize(model, target="grouped", **EVERY_LAYER)


def run_python(source, *arguments):
    done = python("-c", source, *arguments, PYTHONPATH=os.pathsep.join([str(ROOT), str(ROOT / "tests")]))
    assert done.returncode == 0, done.stderr


def test_four_bit_groups_reach_a_kernel_quantized_and_match_the_reference_graph():
    model, received, x = mlp(), [], torch.randn(2, 5, 32)
    result = reload(in_four_bits(model, received))
    groups = model[0].weight.detach().view(48, 2, 16)
    scale = groups.abs().amax(2, keepdim=True) / 7
    assert torch.equal(received[0].scale, scale.squeeze(2))
    assert torch.equal(received[0].levels.view(48, 2, 16), (groups / scale).round().to(torch.int8))
    assert [d.weight_format for d in plan_of(result).decisions.values()] == [FOUR_BITS, None, FOUR_BITS]
    reference = jitquant.quantize(model, target="reference", **EVERY_LAYER)
    assert sqnr(reference(x), result(x)) > 40
    assert 15 < sqnr(model(x), result(x)) < 30


@needs_engine("x86")
def test_a_format_that_a_kernel_lacks_stays_float_with_a_reason():
    ask_for(FOUR_BITS)
    first = jitquant.explain(mlp(), target="x86", **EVERY_LAYER).ops[0]
    assert first.scheme == "float"
    assert str(first.reason) == "the x86 target has no dynamic kernel for 4-bit weights in groups of 16"


@pytest.mark.parametrize("bounds_pairs", [False, True])
def test_error_compensation_works_on_groups(bounds_pairs):
    """The gain is a mean over several layers, as it varies by 2 dB from one to the next."""
    received, gains = [], []
    extend.register_target(dataclasses.replace(grouped_target.target(received), bounds_pairs=bounds_pairs))
    ask_for(FOUR_BITS)
    for _ in range(6):
        model, mixing = nn.Sequential(nn.Linear(32, 48)).eval(), torch.randn(8, 32)
        model[0].weight.data[:, 16:] *= 4
        data = [x @ mixing + 0.1 * torch.randn(64, 32) for x in samples(64, 8)]
        plain, compensated = (
            jitquant.quantize(model, data, target="grouped", effort=effort, **EVERY_LAYER)(data[0])
            for effort in ("normal", "high")
        )
        gains.append(sqnr(model(data[0]), compensated) - sqnr(model(data[0]), plain))
    assert sum(gains) / len(gains) > 4
    assert received[-1].levels.abs().max() == 7


class Siblings(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(32, 8) for _ in range(3))

    def forward(self, x):
        return self.a(x), self.b(x), self.c(x)


def test_only_layers_of_one_format_are_merged():
    reference = extend.find_target("reference")
    extend.register_target(dataclasses.replace(reference, name="merging", before_planning=[merge_linears]))
    ask_for(FOUR_BITS, lambda name: not name.startswith("b"))
    plan = plan_of(jitquant.quantize(Siblings().eval(), target="merging", **EVERY_LAYER))
    assert {d.name: d.weight_format.bits for d in plan.quantized()} == {"a:linear": 4, "b:linear": 8}


def test_a_budget_first_raises_a_narrow_layer_to_eight_bits():
    program = passes.flatten(torchscript.script(mlp()))
    layer = next(node for node in program.walk() if node.kind == "aten::linear")
    program.target = extend.find_target("reference")
    higher = higher_precisions(layer, Request(Precision.PER_ROW, weight_format=FOUR_BITS), program)
    assert [str(request.format) for request in higher] == [
        "8-bit weights",
        "float16 weights",
        "None",
    ]


@needs_engine("x86")
def test_a_linear_layer_that_may_be_weight_only_is_no_embedding():
    entry = table.named("linear")
    extend.register_op(dataclasses.replace(entry, schemes=(*entry.schemes, Scheme.WEIGHT_ONLY)))
    for config in ([], [jitquant.Rule("dynamic")]):
        assert jitquant.explain(mlp(), target="x86", config=config, **EVERY_LAYER).ops[0].scheme == "dynamic"


@pytest.mark.parametrize("effort", ["normal", "high"])
@pytest.mark.parametrize(
    ("changes", "is_bounded"),
    [({}, True), ({"bounds_pairs": False}, False), ({"bounds_pairs": False, "saturates": True}, True)],
)
def test_weights_get_all_eight_bits_only_where_the_target_allows_it(changes, is_bounded, effort):
    extend.register_target(dataclasses.replace(extend.find_target("reference"), name="mine", **changes))
    qvalues = []

    def note_levels(program):
        qvalues.extend(weight.levels.float() for weight, *_ in program.weights.values())
        return False

    extend.register_pass(note_levels, after="correct_bias")
    jitquant.quantize(mlp(), samples(64, 32), target="mine", effort=effort, **EVERY_LAYER)
    assert (pair_bound(qvalues[0]).max() <= 128) == is_bounded
    assert (qvalues[0].abs().amax(1).min() < 120) == is_bounded


def test_a_targets_ops_are_trusted_and_their_results_reused():
    result = in_four_bits(mlp(), after_lowering=[reuse_memory])
    kernels = [node for node in passes.flatten(result).walk() if node.kind == "grouped::gemm"]
    assert [effects.returns_fresh_tensors(node) for node in kernels] == [True, True]
    assert ops(result)["aten::tanh_"] == 1


def test_a_class_in_a_targets_namespace_is_a_packed_weight():
    packed = signatures.find("sparse::qlinear_prepack").returns[0].type
    assert types.is_mutable(packed)
    extend.register_target(extend.Target("sparse", {}, namespaces=("sparse",)))
    assert types.is_data(packed) and not types.is_mutable(packed)


def test_a_pack_that_can_be_unpacked_is_held_once():
    grouped_target.target().library.load()
    arguments = torch.ones(2, 16, dtype=torch.int8), torch.ones(2, 1)
    keeping, unpacking = (
        holders.packed_on_load("grouped::pack", arguments, unpack).value
        for unpack in (None, "grouped::unpack")
    )
    assert hasattr(keeping, "arguments") and not hasattr(unpacking, "arguments")
    assert all(map(torch.equal, unpacking._get_method("__getstate__")(), arguments))


def test_exports_refuse_a_targets_own_ops(tmp_path):
    result, data = in_four_bits(mlp()), samples(2, 32)
    for model in (result, torchscript.freeze(result.eval())):
        with pytest.raises(ModelError, match=r'A phone cannot run .*grouped.* target="qnnpack"'):
            jitquant.export_mobile(model, tmp_path / "m.ptl", data)
    pytest.importorskip("onnxruntime")
    with pytest.raises(ModelError, match=r'grouped::gemm.* target="reference"'):
        jitquant.export_onnx(result, tmp_path / "m.onnx", data)


def test_a_missing_library_shows_before_calibration():
    library = extend.Library("absent", lambda: torch.ops.load_library("absent.so"))
    extend.register_target(dataclasses.replace(grouped_target.target(), library=library))
    unread = (pytest.fail("it calibrated") for _ in range(1))
    with pytest.raises(ConfigError, match="library absent cannot be loaded"):
        jitquant.quantize(mlp(), unread, target="grouped")


LOADS = """
import sys, pytest, torch, jitquant
import grouped_target

with pytest.raises(jitquant.ModelError, match="Register the target 'grouped'"):
    jitquant.explain(sys.argv[1])
jitquant.extend.register_target(grouped_target.target(version=1))
with pytest.raises(jitquant.ModelError, match="needs version 2 of the kernel library grouped kernels"):
    jitquant.explain(sys.argv[1])
jitquant.extend.register_target(grouped_target.target(version=3))
assert jitquant.explain(sys.argv[1]).ops[0].kernel == "grouped::gemm"
"""


def test_a_result_gets_its_library_in_another_process(tmp_path):
    library = dataclasses.replace(grouped_target.target().library, version=2)
    in_four_bits(mlp(), library=library).save(tmp_path / "m.pt")
    run_python(LOADS, tmp_path / "m.pt")


def test_a_result_checks_its_librarys_version_without_jitquant():
    installed = [2]

    def require(needed):
        assert needed <= installed[0], f"it needs version {needed}"
        return needed

    versioned = op_library("versioned")
    versioned.define("require(int needed) -> int")
    versioned.impl("require", require, "CompositeExplicitAutograd")
    library = extend.Library("grouped kernels", grouped_target.register_ops, 2, "versioned::require")
    result = in_four_bits(mlp(), library=library)
    installed[0] = 3
    again = reload(result)
    installed[0] = 1
    for model in (result, again):
        with pytest.raises(RuntimeError, match="it needs version 2"):
            reload(model)


READS = """
import sys, torch
from torch.jit._serialization import load
from jitquant.testing import graph_text
assert graph_text(load(sys.argv[1])) == sys.argv[2]
"""


@pytest.mark.skipif(not server.is_available(), reason="no server target")
def test_built_in_namespaces_are_known_before_any_target_is_used(tmp_path):
    model = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1)).eval()
    result = jitquant.quantize(model, samples(2, 8, 6, 6), target="server", **EVERY_LAYER)
    result.save(tmp_path / "m.pt")
    text = graph_text(reload(result))
    assert "<level>" in text
    run_python(READS, tmp_path / "m.pt", text)
