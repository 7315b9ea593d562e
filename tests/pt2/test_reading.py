"""What survives when a program of torch.export is read: its interface, its guards, its state and its branches."""

import collections
import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from exported_programs import FORMS, FREE, assert_same, both_forms, exported, read
from formats.custom_layers import CLASSES, Custom
from sources import eager
from support import EVERY_LAYER, batch_norm, noise, ops, reload, samples, script, sqnr
from torch import nn
from torch.export import Dim

import jitquant
from jitquant import ModelError, Rule
from jitquant.passes.pt2 import read_ops
from jitquant.runtime import models

Pair = collections.namedtuple("Pair", ["low", "high"])


def returning(expression, parameters="x", **members):
    return eager(f"def forward(self, {parameters}):\n  return {expression}", **members)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1), batch_norm(nn.BatchNorm2d, 8)

    def forward(self, x):
        return F.relu(self.norm(self.conv(x)) + x, inplace=True)


def network():
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(8, 4)]
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.Hardswish(), nn.MaxPool2d(2), Block(), Block(), *head).eval()


def plan(result):
    return [(op["name"], op["scheme"], op["kernel"]) for op in jitquant.explain(result).to_json()["ops"]]


@both_forms
def test_the_plan_the_rules_and_the_result_are_those_of_an_archive(form):
    model, data = network(), samples(2, 3, 12, 12)
    program = exported(model, data[0], form=form, free=[{0: FREE, 2: FREE, 3: FREE}])
    for config in (
        [],
        [Rule(None, path="3")],
        [Rule(None, module_type=Block), Rule(None, module_type=nn.Linear)],
    ):
        ours, archives = (
            jitquant.quantize(m, data, config=config, **EVERY_LAYER) for m in (program, script(model))
        )
        assert plan(ours) == plan(archives)
        x = noise(1, 3, 17, 14)
        assert torch.equal(reload(ours)(x), archives(x))


def test_every_function_takes_a_program_or_its_module():
    model, data = network(), samples(2, 3, 12, 12)
    program = exported(model, data[0])
    result = jitquant.quantize(copy.deepcopy(program.module()), data, **EVERY_LAYER)
    assert "3.conv:conv2d" in str(plan(result))
    prepared = jitquant.prepare(program)
    jitquant.calibrate(prepared, data)
    assert torch.equal(jitquant.quantize(prepared, **EVERY_LAYER)(data[0]), result(data[0]))
    comparison = jitquant.compare(program, result, data)
    assert comparison.sqnr == pytest.approx(
        sqnr(model(torch.cat(data)), torch.cat([*map(result, data)])), abs=0.1
    )
    assert comparison.layers


def test_training_simulates_the_same_model_in_both_forms():
    model, x, outputs = network(), noise(2, 3, 12, 12), []
    for form in FORMS:
        with pytest.warns(jitquant.JitquantWarning, match="no effect on"):
            trained = jitquant.prepare_qat_jit(
                exported(model, x, form=form), {"": jitquant.get_default_qat_qconfig()}
            )
        outputs.append(trained(x))
        outputs[-1].sum().backward()
        assert dict(trained.named_parameters())["3.conv.weight"].grad.any()
    assert torch.equal(*outputs)
    assert all(weight.grad is None for weight in model.parameters())


def test_a_custom_module_that_was_exported_is_reported():
    with pytest.warns(jitquant.JitquantWarning, match="one flat graph.*Block is quantized as its ops are"):
        jitquant.quantize(exported(network(), noise(2, 3, 12, 12)), custom_modules={Block: CLASSES[Custom]})


@both_forms
def test_nested_and_keyword_arguments_keep_their_names(form):
    model = returning(
        "pair[0] * scale + rest[1] - extra['b'][0] + extra['a'][0] * (mode == 'on')",
        "pair, rest, nothing, *, extra, scale, mode",
    )
    a, b, c, d = samples(3, count=4)
    extra = {"a": [a], "b": [d]}
    module = read(model, (noise(3), 7), [b, c], None, form=form, extra=extra, scale=2.0, mode="on")
    expected = model((c, 7), [a, b], None, extra=extra, scale=2.0, mode="on")
    assert_same(expected, module((c, 7), rest=[a, b], nothing=None, extra=dict(reversed(extra.items()))))
    good = {"pair": (c, 7), "rest": [a, b], "nothing": None, "extra": extra}
    for change, message in [
        ({"scale": 3.0}, "2.0 in scale"),
        ({"mode": "off"}, "'on' in mode"),
        ({"pair": (c, 8)}, r"7 in pair\[1\]"),
        ({"rest": [a]}, "2 item"),
        ({"extra": {"a": [a]}}, "the keys"),
    ]:
        with pytest.raises(torch.jit.Error, match=message):
            module(**good | change)


def test_results_have_the_structure_that_a_trace_gives_them():
    model = returning(
        "self.pair(x, -x), [x + 1, x + 2], {'a': {'b': x * 2}, 'none': None}, None, 3, x.size(0)", pair=Pair
    )
    x = noise(5)
    pair, listed, named, nothing, number, size = read(model, noise(3), free=[{0: FREE}])(x)
    assert_same([x, -x, x + 1, x + 2, x * 2], [pair.low, pair.high, listed, named["a.b"]])
    assert (type(listed), list(named), nothing, number.item(), size.item()) == (list, ["a.b"], None, 3, 5)


def test_a_dataclass_is_a_dict_as_a_result_and_is_refused_as_an_argument():
    record = dataclasses.make_dataclass("Record", ["logits"])
    torch.export.register_dataclass(record, serialized_type_name="test_reading.Record")
    x = noise(3)
    assert_same(-x, read(returning("self.record(-x)", record=record), x)(x)["logits"])
    with pytest.raises(ModelError, match="takes a Record in x"):
        read(returning("-x.logits"), record(x))
    with pytest.raises(ModelError, match="several types in x"):
        read(returning("x[0] * x[1]"), [x, 2])


half = Dim("half", min=3, max=6)
GUARDED = {
    "fixed": ("x + y.sum()", None),
    "equal": ("x + y", [{0: FREE}, {0: FREE}]),
    "ranged": ("x + y.sum()", [{0: Dim("n", min=4, max=9)}, {0: FREE}]),
    "even": ("x.view(-1, 2).sum(1) + y.sum()", [{0: 2 * half}, {0: 2 * half}]),
    "branch": ("x + y.sum() if x.size(0) * 2 - y.size(0) // 3 > 11 else -x", [{0: FREE}, {0: FREE}]),
    "least": ("x + y.sum() if min(x.size(0), y.size(0)) % 4 == 0 else -x", [{0: FREE}, {0: FREE}]),
}


@pytest.mark.parametrize("name", GUARDED)
def test_it_takes_just_the_sizes_that_the_program_takes(name):
    expression, free = GUARDED[name]
    model = returning(expression, "x, y")
    program = exported(model, noise(8), noise(8), free=free)
    theirs, ours, taken = program.module(), reload(models.compiled(program)), 0
    for arguments in ((noise(m), noise(n)) for m in range(2, 15) for n in range(2, 15)):
        try:
            expected = theirs(*arguments)
        except (AssertionError, RuntimeError):
            with pytest.raises(torch.jit.Error, match="was exported for inputs with"):
                ours(*arguments)
        else:
            assert_same([expected, expected], [ours(*arguments), model(*arguments)])
            taken += 1
    assert 0 < taken < 13**2


def test_the_guards_do_not_depend_on_who_calls():
    program = exported(returning("x if x.size(0) % 2 else -x"), noise(5), free=[{0: FREE}])
    module = eval(
        compile("read(program)", "executorch.py", "eval"), {"read": models.compiled, "program": program}
    )
    with pytest.raises(torch.jit.Error, match="% 2"):
        module(noise(4))


def test_a_guard_that_divides_by_zero_raises():
    model = returning("x + y.sum() if x.size(0) % (y.size(0) // 3) == 0 else -x", "x, y")
    module = read(model, noise(8), noise(6), free=[{0: FREE}] * 2)
    assert_same(model(x := noise(9), y := noise(10)), module(x, y))
    with pytest.raises((RuntimeError, torch.jit.Error)):
        module(x, noise(2))


def test_a_result_refuses_other_ranks_dtypes_and_sizes():
    data = samples(2, 8)
    program = exported(nn.Linear(8, 8), data[0])
    result = reload(jitquant.quantize(program.module(check_guards=False), data, **EVERY_LAYER))
    for x, message in [
        (noise(8), "2-d"),
        (data[0].double(), "float32"),
        (noise(3, 8), r"size\(\)\[0\] == 2"),
    ]:
        with pytest.raises(torch.jit.Error, match=message):
            result(x)
    with pytest.raises(jitquant.CalibrationError, match="dynamic_shapes"):
        jitquant.quantize(program, samples(3, 8))


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.total, self.labels = (
            nn.Linear(8, 8),
            nn.Buffer(torch.zeros(8)),
            nn.Buffer(torch.arange(3)),
        )

    def forward(self, x):
        before = self.total.clone()
        self.total += self.layer(x).mean(0)
        x[0].mul_(2)
        return self.total + x, before


@both_forms
def test_buffers_and_inputs_are_written_as_the_model_writes_them(form):
    model, data = Accumulator().requires_grad_(False), samples(4, 8)
    program = exported(model, noise(4, 8), form=form)
    module, result = reload(models.compiled(program)), jitquant.quantize(program, data, **EVERY_LAYER)
    assert not program.state_dict["total"].any()
    assert result.labels.tolist() == [0, 1, 2]
    for x in data[:3]:
        given = [x.clone() for _ in range(3)]
        expected = model(given[0])
        assert_same([expected, given[0]], [module(given[1]), given[1]])
        assert sqnr(expected, result(given[2])) > 30
        assert torch.equal(given[0], given[2])


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.ReLU())

    def forward(self, x):
        x = torch.cond(x.sum() > 0, lambda x: self.a(x), lambda x: self.b(x), [x])
        return torch.cond(x.size(0) > 4, torch.neg, torch.tanh, [x])


@both_forms
def test_both_branches_of_a_cond_are_quantized(form):
    model, data = Branches(), [noise(size, 8) + shift for size in (3, 6) for shift in (1, -1)]
    program = exported(model, data[0], form=form, free=[{0: FREE}])
    result = reload(jitquant.quantize(program, data, **EVERY_LAYER))
    assert {name for name, scheme, _ in plan(result) if scheme == "static"} >= {"a:linear", "b.0:linear"}
    spared = jitquant.quantize(program, data, config=[Rule(None, module_type=nn.Linear)], **EVERY_LAYER)
    assert ops(spared)["aten::linear"] == 2
    for x in data:
        expected = model.a(x) if x.sum() > 0 else model.b(x)
        assert sqnr(-expected if len(x) > 4 else expected.tanh(), result(x)) > 30


def test_loops_and_contexts():
    source = """
    def forward(self, x, count):
        with torch.no_grad(), torch.autocast("cpu", enabled=self.narrow):
            x = self.layer(x)
        return torch.while_loop(lambda i, y: i < count, lambda i, y: (i + 1, y * 2), (count * 0, x))[1]
    """
    model, x = eager(source, layer=nn.Linear(8, 8).requires_grad_(False), narrow=False), noise(2, 8)
    module = read(model, x, torch.tensor(2))
    assert_same([model.layer(x), model.layer(x) * 32], [module(x, torch.tensor(n)) for n in (0, 5)])
    with pytest.raises(ModelError, match=r"wrap_with_autocast in forward.*without torch.autocast"):
        read(eager(source, layer=model.layer, narrow=True), x, torch.tensor(2))


@both_forms
def test_sizes_that_depend_on_values(form):
    source = """
    def forward(self, x, count, extra):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n <= 4)
        return x[x > 0] * 2, x.new_ones(n + extra), x * x.size(0) ** 0.5 / (x.size(0) / 2)
    """
    model, x = eager(source), noise(9)
    module = read(model, noise(6), torch.tensor(2), 5, form=form, free=[{0: FREE}, None, Dim.DYNAMIC])
    assert_same(model(x, torch.tensor(3), 7), module(x, torch.tensor(3), 7))
    with pytest.raises(torch.jit.Error, match="<= 4"):
        module(x, torch.tensor(5), 7)


@both_forms
@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(8)], ids=["dropout", "norm"])
def test_training_mode_is_refused(layer, form):
    program = torch.export.export(nn.Sequential(nn.Linear(8, 8), copy.deepcopy(layer)), (noise(2, 8),))
    with pytest.raises(ModelError, match=r"in 1 runs in training mode.*model.eval\(\)"):
        jitquant.quantize(program if form == "default" else program.run_decompositions())


def test_other_control_flow_is_refused_by_op_and_path():
    inner = returning("self.map(lambda row: row * 2, x)", map=torch._higher_order_ops.map)
    with pytest.raises(ModelError, match="map_impl in 0 cannot be read"):
        read(nn.Sequential(inner), noise(2, 8))


def test_a_wrong_reading_is_caught(monkeypatch):
    monkeypatch.setitem(read_ops._RENAMED, "aten::sin.", "aten::cos")
    program = exported(returning("x.sin()"), noise(8))
    for model in (program, program.module()):
        with pytest.raises(ModelError, match="reads the exported program wrongly"):
            jitquant.quantize(model)


def test_a_hook_on_the_module_is_not_lost():
    data = samples(2, 8)
    module = exported(nn.Linear(8, 8), data[0]).module()
    module.register_forward_hook(lambda module, arguments, result: -result)
    with pytest.raises(ModelError, match="has a hook"):
        jitquant.quantize(module, data)


def test_tied_weights_stay_one_tensor():
    model = nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 16, bias=False))
    model[1].weight = model[0].weight
    module = read(model, torch.arange(4))
    assert len({x.data_ptr() for x in module.parameters()}) == 1
    assert ops(module)["aten::linear"] == 1
