import dataclasses

import pytest
from torch import nn

import jitquant
from jitquant import api


def test_quantize_hands_every_option_to_its_settings(monkeypatch):
    options = {field.name: object() for field in dataclasses.fields(api.Settings) if field.init}

    def settings(**given):
        raise LookupError(given)

    monkeypatch.setattr(api, "Settings", settings)
    with pytest.raises(LookupError) as raised:
        jitquant.quantize(nn.Linear(2, 2), **options)
    assert raised.value.args == (options,)
