import pytest
import torch
from support import noise, reload, samples, script, sqnr
from torch import nn

import jitquant
from jitquant.reports.summary import plan_of

EVERYTHING = {"cost_model": False, "repair": False}


def fragile():
    """Layer 2 passes on the small difference of two large, nearly equal weight columns."""
    model = nn.Sequential(nn.Conv1d(4, 8, 1), nn.ReLU(), nn.Conv1d(8, 8, 1), nn.ReLU(), nn.Conv1d(8, 4, 1))
    with torch.no_grad():
        model[0].weight[1], model[0].bias[1] = model[0].weight[0], model[0].bias[0]
        model[2].weight[:, 0] += 60
        model[2].weight[:, 1] -= 60
    return script(model)


def floats(model):
    return [d.name for d in plan_of(model).decisions.values() if d.weight_bytes and d.scheme == "float"]


def quality(model, result, data):
    return sqnr([model(x) for x in data], [result(x) for x in data])


def test_min_sqnr_raises_only_the_layer_that_needs_it():
    model, data = fragile(), samples(2, 4, 16)
    plain = jitquant.quantize(model, data, **EVERYTHING)
    result = jitquant.quantize(model, data, min_sqnr=36, **EVERYTHING)
    assert quality(model, plain, data) < 30
    assert quality(model, reload(result), data) >= 36
    assert floats(result) == ["2:conv1d"]
    assert "budget" in str(plan_of(result).decisions["2:conv1d"].reason)


@pytest.mark.parametrize("calibrated", [True, False])
def test_max_drop_holds_the_users_metric(calibrated):
    model, data = script(nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))), samples(8, 16)
    expected = [model(x) for x in data]

    def score(candidate):
        return -max(
            float((candidate(x) - y).detach().abs().max()) for x, y in zip(data, expected, strict=True)
        )

    options = {"calibration": data if calibrated else None, **EVERYTHING}
    allowed = -score(jitquant.quantize(model, **options)) / 4
    result = jitquant.quantize(
        model,
        evaluate=score,
        max_drop=allowed,
        target="x86" if "x86" in torch.backends.quantized.supported_engines else "portable",
        **options,
    )
    assert score(result) >= -allowed


def test_a_budget_that_holds_changes_nothing():
    model, data = fragile(), samples(2, 4, 16)
    result = jitquant.quantize(model, data, min_sqnr=5, **EVERYTHING)
    assert torch.equal(result(data[0]), jitquant.quantize(model, data, **EVERYTHING)(data[0]))


def test_an_impossible_budget_says_so():
    model, data = fragile(), samples(2, 4, 16)
    with pytest.raises(jitquant.BudgetError, match=r"cannot be met.*max_drop=-1"):
        jitquant.quantize(model, data, evaluate=lambda m: 1.0, max_drop=-1, **EVERYTHING)
    with pytest.warns(jitquant.JitquantWarning, match="cannot be met with any layer quantized"):
        result = jitquant.quantize(model, data, min_sqnr=90, **EVERYTHING)
    assert quality(model, result, data) >= 90


def test_a_saved_recipe_replays_the_result(tmp_path):
    model, data, recipe = fragile(), samples(2, 4, 16), tmp_path / "recipe.json"
    searched = jitquant.quantize(model, data, min_sqnr=36, save_recipe=recipe, **EVERYTHING)
    replayed = jitquant.quantize(model, data, config=recipe)
    x = noise(3, 4, 9)
    assert floats(replayed) == floats(searched)
    assert torch.equal(replayed(x), searched(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_drop": 1.0}, "go together"),
        ({"evaluate": lambda m: 0.0}, "go together"),
        ({"min_sqnr": float("nan")}, "finite number"),
        ({"evaluate": lambda m: "good", "max_drop": 1}, "one number"),
        ({"distributed": True, "min_sqnr": 30}, "on one rank"),
        ({"distributed": True, "tune": True}, "on one rank"),
        ({"effort": "max"}, "normal or high"),
        ({"skip_passes": ["lower"]}, "cannot be skipped"),
        ({"save_recipe": "/no/such/folder/recipe.json"}, "no such folder"),
        ({"target": "portable", "quantized_dtypes": False}, "Only the server target"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(jitquant.ConfigError, match=message):
        jitquant.quantize(fragile(), samples(2, 4, 16), **options)


def test_min_sqnr_needs_data():
    with pytest.raises(jitquant.CalibrationError, match="min_sqnr needs calibration data"):
        jitquant.quantize(fragile(), min_sqnr=30)


class Labels(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores = nn.Linear(4, 4)

    def forward(self, x):
        return self.scores(x).argmax(1)


def test_min_sqnr_needs_float_outputs():
    with pytest.raises(jitquant.ConfigError, match="nothing to measure"):
        jitquant.quantize(Labels().eval(), samples(2, 4), min_sqnr=30, **EVERYTHING)


class TwoMethods(nn.Module):
    def __init__(self):
        super().__init__()
        self.sturdy, self.fragile = nn.Conv1d(4, 4, 1), fragile()

    def forward(self, x):
        return self.sturdy(x)

    @torch.jit.export
    def other(self, x):
        return self.fragile(x)


def test_layers_are_ranked_on_samples_of_every_method():
    data = {"forward": samples(2, 4, 16), "other": samples(2, 4, 16)}
    result = jitquant.quantize(script(TwoMethods()), data, min_sqnr=36, **EVERYTHING)
    assert floats(result) == ["other/fragile.2:conv1d"]
