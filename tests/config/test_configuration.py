import inspect
import json
import operator

import pytest
import torch
import torch.ao.quantization as tq
import torch.nn.functional as F
from support import EVERY_LAYER, feed, needs_engine, noise, ops, reload, samples, script, sqnr
from torch import nn

import jitquant
from jitquant import ConfigError, JitquantWarning, QConfig, Rule
from jitquant.cli import main
from jitquant.passes import torchscript

pytestmark = needs_engine("x86")

STATIC, DYNAMIC, HALF, FLOAT = (
    "quantized::linear",
    "quantized::linear_dynamic",
    "quantized::linear_dynamic_fp16",
    "aten::linear",
)
QCONFIG = jitquant.default_qconfig


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.down(self.up(x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, 8)
        self.blocks = nn.Sequential(Block(), Block())
        self.drop = nn.Dropout()
        self.head = nn.Linear(8, 8)

    def forward(self, x):
        return self.head(self.drop(self.blocks(self.stem(x))))


class TwoMethods(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x):
        return self.fc(x)

    @torch.jit.export
    def embed(self, x):
        return self.fc(x) * 2


def layers(model, method="forward"):
    """The kernel of each linear layer, in order."""
    return [
        node.kind()
        for node in getattr(model, method).graph.nodes()
        if node.kind() in (STATIC, DYNAMIC, HALF, FLOAT)
    ]


def quantize(model, config, calibration=None, target="x86"):
    return jitquant.quantize(model, calibration, config=config, target=target, **EVERY_LAYER)


def never_run(model):
    pytest.fail("calibration started")


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return script(Net())


@pytest.mark.parametrize(
    ("selectors", "floats"),
    [
        ({"path": "head"}, [5]),
        ({"path": "blocks.1"}, [3, 4]),
        ({"path": "blocks.*.up"}, [1, 3]),
        ({"regex": r"blocks\.\d\.down|stem"}, [0, 2, 4]),
        ({"module_type": Block}, [1, 2, 3, 4]),
        ({"module_type": "Block", "path": "*.0"}, [1, 2]),
        ({"module_type": "torch.nn.Linear"}, range(6)),
        ({"op": "linear"}, range(6)),
        ({"op": F.linear, "path": "stem"}, [0]),
        ({"name": "blocks.0.down:linear"}, [2]),
        ({"path": "drop"}, []),
    ],
)
def test_selectors(net, selectors, floats):
    result = quantize(reload(net), [Rule("dynamic"), Rule(None, **selectors)])
    assert layers(result) == [FLOAT if index in floats else DYNAMIC for index in range(6)]


def test_the_last_match_wins(net):
    rules = [
        Rule(None, path="blocks.0.up"),
        Rule("dynamic"),
        Rule(None, path="blocks"),
        Rule("float16", path="*.down"),
    ]
    assert layers(quantize(net, rules)) == [DYNAMIC, FLOAT, HALF, FLOAT, HALF, DYNAMIC]


def test_rule_by_method():
    model, x = script(TwoMethods()), noise(4, 8)
    result = quantize(model, [Rule("dynamic"), Rule(None, method="embed")])
    assert (layers(result), layers(result, "embed")) == ([DYNAMIC], [FLOAT])
    assert torch.equal(result.embed(x), model.embed(x))


def test_auto_takes_back_an_earlier_rule(net):
    x = noise(4, 8)
    assert torch.equal(quantize(net, [Rule(None), Rule("auto")])(x), quantize(net, None)(x))


MIXED = [STATIC, DYNAMIC, DYNAMIC, HALF, FLOAT, STATIC]
MIXED_RULES = [
    Rule("static"),
    Rule("dynamic", path="blocks.0"),
    Rule("float16", path="blocks.1"),
    Rule(None, path="blocks.1.down"),
]
MIXED_DICT = {
    "blocks.1.down": None,
    "blocks.1": jitquant.float16_dynamic_qconfig,
    "blocks.0": jitquant.default_dynamic_qconfig,
    "": QCONFIG,
}
MIXED_MAPPING = (
    tq.QConfigMapping()
    .set_module_name("blocks.1.down", None)
    .set_module_name_regex(r"blocks\.1", tq.float16_dynamic_qconfig)
    .set_module_name_regex(r"blocks\.1\.up", None)
    .set_object_type(Block, tq.default_dynamic_qconfig)
    .set_global(tq.default_qconfig)
)


@pytest.mark.parametrize("config", [MIXED_RULES, MIXED_DICT, MIXED_MAPPING, MIXED_MAPPING.to_dict()])
@pytest.mark.parametrize("drop_in", [False, True])
def test_four_schemes_mix_in_every_form_of_configuration(net, config, drop_in):
    data = samples(4, 8)
    result = jitquant.quantize_jit(net, config, feed, [data]) if drop_in else quantize(net, config, data)
    assert layers(result) == MIXED
    assert sqnr(net(data[0]), reload(result)(data[0])) > 30


class Varied(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.fc = nn.Conv2d(3, 4, 3), nn.LayerNorm(16), nn.Linear(16, 4)

    def forward(self, x):
        x = self.conv(x).relu()
        x = (x + x) + x
        return torch.sigmoid(self.fc(self.norm(x.reshape(-1, 16))))


def test_torchs_default_mapping():
    model, data = script(Varied()), samples(4, 3, 4, 4)
    result = jitquant.quantize_jit(model, tq.get_default_qconfig_mapping("x86"), feed, [data])
    counts = ops(result)
    assert (
        counts["quantized::conv2d_relu"] == counts["quantized::layer_norm"] == counts["aten::dequantize"] == 1
    )
    assert sqnr(model(data[0]), result(data[0])) > 25


def test_mapping_by_call_order():
    mapping = (
        tq.QConfigMapping().set_global(QCONFIG).set_module_name_object_type_order("", operator.add, 1, None)
    )
    counts = ops(jitquant.quantize_jit(script(Varied()), mapping, feed, [samples(4, 3, 4, 4)]))
    assert counts["quantized::add"] == counts["aten::add"] == 1


@pytest.mark.parametrize(("bits", "least", "most"), [(8, 35, 60), (4, 15, 30)])
def test_weight_only_bits(bits, least, most):
    model, indices = script(nn.Sequential(nn.Embedding(20, 32))), torch.arange(20)
    assert least < sqnr(model(indices), quantize(model, [Rule("weight-only", bits=bits)])(indices)) < most


@pytest.mark.parametrize(
    ("rule", "hint"),
    [
        (Rule(None, path="blocks.0.dwon"), "nearest names are: blocks.0.down"),
        (Rule(None, regex="haed.*"), "nearest names are: head"),
        (Rule(None, module_type="Lineer"), "nearest names are: Linear"),
        (Rule(None, path="head", op="lineer"), "nearest names are: linear"),
        (Rule(None, op=""), "nearest names are: linear"),
        (Rule(None, method="froward"), "nearest names are: forward"),
        (Rule(None, name="head:lin"), "nearest names are: head:linear"),
        (Rule(None, path="head", module_type=Block), "all its selectors at once"),
    ],
)
def test_a_rule_that_matches_nothing_is_an_error(net, rule, hint):
    with pytest.raises(ConfigError, match=f"matches nothing.*{hint}"):
        quantize(net, [rule], never_run)


def test_a_key_that_matches_nothing_warns_in_the_drop_in_functions(net):
    with pytest.warns(JitquantWarning, match="matches nothing. The nearest names are: head") as caught:
        result = jitquant.quantize_dynamic_jit(net, {"": QCONFIG, "haed": None})
    assert caught.pop(JitquantWarning).filename == __file__
    assert layers(result) == [DYNAMIC] * 6


def test_a_frozen_model_has_no_paths(net):
    with pytest.raises(ConfigError, match="no submodules"):
        quantize(torchscript.freeze(net), {"head": None})


@pytest.mark.parametrize(
    ("qconfig", "message"),
    [
        (QConfig(jitquant.PerChannelMinMaxObserver, QCONFIG.weight), "one scale per activation"),
        (
            QConfig(jitquant.PerChannelMinMaxObserver.with_args(ch_axis=-1), QCONFIG.weight),
            "one scale per activation",
        ),
        (
            QConfig(QCONFIG.activation, jitquant.default_per_channel_weight_observer.with_args(ch_axis=1)),
            "axis 0 only",
        ),
        (
            QConfig(QCONFIG.activation, jitquant.default_per_channel_weight_observer.with_args(ch_axis=2)),
            "no ch_axis 2",
        ),
        (QConfig(jitquant.RecordingObserver, QCONFIG.weight), "no scale and zero point"),
        (QConfig(tq.MinMaxObserver.with_args(dtype=torch.qint32), QCONFIG.weight), "8-bit"),
    ],
)
def test_what_the_target_cannot_run_is_refused_before_calibration(net, qconfig, message):
    with pytest.raises(ConfigError, match=f"stem:linear.*{message}"):
        quantize(net, {"": qconfig}, never_run)
    with pytest.raises(ConfigError, match=message):
        jitquant.prepare_jit(net, {"": qconfig})


@needs_engine("qnnpack")
@pytest.mark.parametrize(
    ("use", "notice", "kernel"),
    [
        ("float16", "cannot run float16", FLOAT),
        (
            QConfig(jitquant.MinMaxObserver.with_args(dtype=torch.qint8), QCONFIG.weight),
            "shifted to quint8",
            STATIC,
        ),
    ],
)
def test_what_is_adapted_gets_a_notice_before_calibration(net, use, notice, kernel):
    def calibrate(model):
        assert any(notice in str(warning.message) for warning in caught)
        feed(model, samples(4, 8))

    with pytest.warns(JitquantWarning, match=notice) as caught:
        result = quantize(net, [Rule(use)], calibrate, "qnnpack")
    assert layers(result) == [kernel] * 6


def test_a_qconfig_that_can_saturate_is_reported_before_calibration(net):
    with pytest.warns(JitquantWarning, match="can saturate"):
        jitquant.prepare_jit(net, {"": jitquant.get_default_qconfig("qnnpack")})


def test_the_command_line_takes_a_recipe(net, tmp_path):
    net.save(tmp_path / "in.pt")
    jitquant.save_recipe([Rule("dynamic"), Rule(None, path="blocks")], tmp_path / "r.json")
    paths = {name: str(tmp_path / name) for name in ("in.pt", "r.json", "out.pt")}
    assert not main(
        ["quantize", paths["in.pt"], "--target", "x86", "--config", paths["r.json"], "-o", paths["out.pt"]]
    )
    assert layers(torchscript.load(paths["out.pt"])) == [DYNAMIC, *[FLOAT] * 4, DYNAMIC]


@pytest.mark.parametrize("target", ["auto", "x86"])
def test_a_named_scheme_outranks_the_cost_model(net, target):
    result = jitquant.quantize(
        net, samples(4, 8), config=MIXED_RULES, target=target, skip_passes="keep_scores_apart"
    )
    schemes = [op.scheme for op in jitquant.explain(result).ops if op.name.endswith("linear")]
    assert schemes == ["static", "dynamic", "dynamic", "float16", "float", "static"]


def test_a_range_per_row_spares_quiet_rows():
    model, x = script(nn.Linear(8, 8, bias=False)), noise(2, 8) * torch.tensor([[100.0], [0.1]])
    whole, per_row = (
        sqnr(model(x)[1], quantize(model, [Rule(use)])(x)[1]) for use in ("dynamic", "dynamic-per-row")
    )
    assert whole < 15 < 30 < per_row


@pytest.mark.parametrize("use", ["static", QCONFIG])
def test_static_needs_data(net, use):
    with pytest.raises(ConfigError, match="needs calibration data"):
        quantize(net, [Rule(use, path="head")])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Rule("int8"), "cannot use 'int8'"),
        (lambda: Rule(None, regex="("), "not valid"),
        (lambda: Rule(None, path=3), "must be a string"),
        (lambda: Rule("static", bits=4), "weight-only"),
        (lambda: jitquant.quantize(nn.Linear(2, 2), config=[("head", None)]), "list of jitquant.Rule"),
        (lambda: jitquant.quantize(nn.Linear(2, 2), config={nn.Linear: None}), "as strings"),
    ],
)
def test_bad_rules(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_file_gives_what_its_rules_give(net, tmp_path, encoding):
    rules, path, data = (
        [*MIXED_RULES, Rule(jitquant.default_per_channel_qconfig, path="head")],
        tmp_path / "r.json",
        samples(4, 8),
    )
    jitquant.save_recipe(rules, path)
    assert json.loads(path.read_text())["format"] == 1
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert jitquant.load_recipe(path)[:-1] == MIXED_RULES
    assert torch.equal(quantize(net, str(path), data)(data[0]), quantize(net, rules, data)(data[0]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "must have the form"),
        ('{"format": "1", "rules": []}', "whole number"),
        ('{"format": 1, "rules": [{"use": null, "op": null}]}', "'op' is null"),
        ('{"format": 1, "rules": [{"use": "weight-only", "bits": 4.0}]}', "bits is 8"),
        (
            '{"format": 1, "rules": [{"use": {"activation": {"observer": "PercentileObserver", "percentile": "N/A"}, "weight": 1}}]}',
            "percentile must be a number",
        ),
        (
            '{"format": 1, "rules": [{"use": {"activation": {"observer": "MinMaxObserver", "eps": NaN}, "weight": 1}}]}',
            "eps must be a finite number",
        ),
        ('{"rules": []}', "must have the form"),
        ('{"format": 2, "rules": []}', "Upgrade"),
        ('{"format": 1, "rules": [{"path": "a"}]}', 'rule 1.*"use"'),
        ('{"format": 1, "rules": [{"use": null, "pth": "a"}]}', "nearest are: path"),
        ('{"format": 1, "rules": [{"use": null, "path": "a", "path": "b"}]}', "twice"),
        (
            '{"format": 1, "rules": [{"use": {"activation": {"observer": "os"}, "weight": 1}}]}',
            "The observers are",
        ),
    ],
)
def test_bad_recipe_files(tmp_path, text, message):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(ConfigError, match=message):
        jitquant.load_recipe(tmp_path / "r.json")


def test_a_failed_save_keeps_the_old_recipe(tmp_path):
    path = tmp_path / "r.json"
    jitquant.save_recipe(MIXED_RULES, path)
    with pytest.raises(ConfigError, match="own observers"):
        jitquant.save_recipe([Rule(None), Rule(tq.default_qconfig)], path)
    assert jitquant.load_recipe(path) == MIXED_RULES
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(ConfigError, match="cannot be read"):
        jitquant.load_recipe(tmp_path / "missing.json")


@pytest.mark.parametrize("function", [jitquant.quantize, jitquant.explain])
def test_a_signature_lists_each_option_with_its_default(function):
    parameters = inspect.signature(function).parameters
    assert list(parameters)[:3] == ["model", "calibration", "target"]
    assert (parameters["repair"].default, parameters["weight_bits"].default) == (True, 8)
