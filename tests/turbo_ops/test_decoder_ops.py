"""The ops that run large parts of a decoder refuse, or decline, what does not fit."""

import pytest
import torch
import torch.nn.functional as F
from support import noise, sqnr

pytestmark = pytest.mark.usefixtures("kernel_library")

OPS = torch.ops.jitquant_turbo


def packed(outputs, inputs):
    levels = (noise(outputs, inputs) * 30).round().clamp(-128, 127).to(torch.int8)
    return OPS.pack(levels, torch.full([outputs], 0.01), torch.zeros(outputs), 1)


def attention_arguments():
    heads = {"query": noise(2, 4, 1, 8), "key": noise(2, 2, 1, 8), "value": noise(2, 2, 1, 8)}
    caches = {"key_cache": noise(2, 2, 5, 8), "value_cache": noise(2, 2, 5, 8)}
    settings = {"mask": None, "scale": None, "enable_gqa": True, "repeats": 1, "shape": None}
    return heads | {f"{name}_view": [] for name in heads} | caches | settings | {"is_quantized_next": False}


def layer_arguments():
    """One layer of 32 features, with four heads of queries and two of keys."""
    packs = [packed(64, 32), packed(32, 32), packed(128, 32), packed(32, 64)]
    tensors = {"x": noise(2, 1, 32), "tensors": [*packs, noise(2, 2, 5, 8), noise(2, 2, 5, 8)]}
    tensors |= {"factors": torch.ones(1, 160), "norm_weights": torch.ones(1, 2, 32), "norm_biases": None}
    settings = {"eps": 1e-5, "is_centred": False, "activation": "silu", "alpha": 0.0, "beta": 0.0}
    return (
        tensors | settings | {"gated": True, "head_dim": 8} | dict.fromkeys(["mask", "scale", "cos", "sin"])
    )


def test_cached_attention_declines_what_does_not_fit_and_leaves_the_caches_alone():
    given = attention_arguments()
    before = given["key_cache"].clone()
    y, keys, values = OPS.cached_attention(**given)
    assert torch.equal(keys, torch.cat([before, given["key"]], 2))
    assert sqnr(F.scaled_dot_product_attention(given["query"], keys, values, enable_gqa=True), y) > 100
    for change in (
        {"query": noise(2, 3, 1, 8)},
        {"query": noise(2, 4, 1, 8).double()},
        {"key": noise(2, 2, 1, 6)},
        {"value": noise(2, 2, 2, 8)},
        {"key_cache": noise(1, 2, 5, 8)},
        {"value_cache": noise(2, 2, 4, 8)},
        {"value_cache": noise(2, 5, 8)},
        {"key_view": [1, 2, 3]},
        {"mask": torch.ones(2, 1, 1, 5, dtype=torch.bool)},
        {"repeats": 0},
        {"shape": [3, -1]},
        {"cos": torch.ones(8)},
        {"cos": torch.ones(7), "sin": torch.ones(7)},
    ):
        assert OPS.cached_attention(**given | change)[0] is None, change
    assert torch.equal(given["key_cache"], before)


def test_decoder_layers_refuses_what_does_not_fit():
    given = layer_arguments()
    y, caches = OPS.decoder_layers(**given)
    assert y.shape == (2, 1, 32) and [x.shape for x in caches] == [(2, 2, 6, 8)] * 2

    def with_tensor(index, tensor):
        return {"tensors": [*given["tensors"][:index], tensor, *given["tensors"][index + 1 :]]}

    for change in (
        *({"x": x} for x in (noise(2, 32), noise(2, 0, 32), noise(2, 1, 31), noise(3, 1, 32))),
        *({"tensors": given["tensors"][:count]} for count in (1, 5)),
        *(with_tensor(index, packed(48, 48)) for index in range(4)),
        *(with_tensor(0, packed(outputs, 32)) for outputs in (16, 32, 56, 65)),
        *(with_tensor(index, noise(2, 2, 5, 4)) for index in range(6)),
        with_tensor(5, noise(2, 2, 4, 8)),
        *({name: torch.ones(1, 2, 31)} for name in ("factors", "norm_weights", "norm_biases")),
        *({"head_dim": size} for size in (0, -8, 5, 16)),
        {"gated": False},
        {"activation": "swish"},
        {"mask": torch.ones(2, 1, 1, 5, dtype=torch.bool)},
        {"cos": torch.ones(8)},
        {"cos": torch.ones(7), "sin": torch.ones(7)},
    ):
        with pytest.raises((RuntimeError, ValueError), match="jitquant: "):
            OPS.decoder_layers(**given | change)
            pytest.fail(f"It took {change}")
