"""The linear layers inside torch's attention modules, on every path through them."""

import pytest
import torch
from support import drop_in, noise, ops, reload, saved, script, sqnr
from torch import Tensor, nn

import jitquant
from jitquant import passes
from jitquant.driver import phases
from jitquant.passes import torchscript
from jitquant.reports.summary import plan_of

WIDTH = 16
FUSED = {"aten::_native_multi_head_attention", "aten::_transformer_encoder_layer_fwd"}


def layer(width=WIDTH, **options):
    return nn.TransformerEncoderLayer(width, 2, 2 * width, **{"batch_first": True, **options})


class Padded(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        return self.encoder(x, src_key_padding_mask=padding)


class Causal(Padded):
    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        future = torch.ones(x.size(1), x.size(1), dtype=torch.bool).triu(1)
        return self.encoder(x, future, padding)


class SelfAttention(nn.Module):
    def __init__(self, average=True, **options):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True, **options)
        self.average = average

    def forward(self, x: Tensor, padding: Tensor):
        return self.attention(x, x, x, padding, average_attn_weights=self.average)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerDecoderLayer(WIDTH, 2, 32, batch_first=True)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        return self.layer(x[:, :3], x, memory_key_padding_mask=padding)


MODELS = {
    "layer": lambda: Padded(layer()),
    "layer, norm first": lambda: Padded(layer(norm_first=True, activation="gelu")),
    "layer, two masks": lambda: Causal(layer()),
    "nested encoder": lambda: Padded(nn.TransformerEncoder(layer(), 2, nn.LayerNorm(WIDTH))),
    "attention": SelfAttention,
    "attention per head": lambda: SelfAttention(average=False),
    "attention with a key bias": lambda: SelfAttention(add_bias_kv=True),
    "decoder": Decoder,
}


def batch(lengths=(6, 4, 2), size=6):
    return noise(len(lengths), size, WIDTH), torch.arange(size) >= torch.tensor(lengths)[:, None]


def compiled(name, how):
    model = MODELS[name]().eval()
    with torch.no_grad():
        return script(model) if how == "scripted" else torchscript.trace(model, batch(), check_trace=False)


def float_matrices(model):
    constants = (getattr(value, "data", None) for n in phases.simplify(model).walk() for value in n.inputs)
    return [x for x in constants if isinstance(x, Tensor) and x.dim() == 2 and x.is_floating_point()]


@pytest.mark.parametrize("how", ["scripted", "traced"])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_every_linear_is_quantized(name, how):
    model = compiled(name, how)
    tests = [batch(), batch((3, 3, 1)), *([batch((9, 5), 9)] if how == "scripted" else [])]
    opened = phases.simplify(model)
    assert not FUSED & set(ops(opened))
    plain = opened.to_module()
    # A layer in a branch that never ran would be rotated, by a float matrix.
    options = {"target": "portable", "cost_model": False, "skip_passes": ["rotate_rows"]}
    quantized = reload(jitquant.quantize(model, [batch() for _ in range(8)], **options))
    assert plan_of(quantized).quantized_share("weight_bytes") == 1
    assert not float_matrices(quantized)
    for sample in tests:
        torch.testing.assert_close(plain(*sample), model(*sample))
        assert sqnr(model(*sample), quantized(*sample)) > 20


@pytest.mark.parametrize("grad", [False, True])
def test_padding_is_zero_exactly_where_the_float_encoder_makes_it_so(grad):
    model = script(nn.TransformerEncoder(layer(), 1))
    opened = phases.simplify(model).to_module()
    x, padding = batch()
    with torch.set_grad_enabled(grad):
        for mask in (padding, padding.flip(1), None):
            torch.testing.assert_close(opened(x, None, mask), model(x, None, mask))
        assert bool((opened(x, None, padding)[padding] == 0).all()) is not grad
        torch.testing.assert_close(opened(x[0]), model(x[0]))


def test_a_scripted_layer_has_each_linear_once():
    program = phases.simplify(script(layer()))
    assert [node.path for node in program.walk() if node.kind == "aten::linear"] == [
        *("self_attn", "self_attn", "linear1", "linear2")
    ]


@torch.no_grad()
def test_a_packed_projection_is_stored_once_for_all_three_ways_to_use_it():
    width = 256
    model = script(nn.MultiheadAttention(width, 2, batch_first=True))
    quantized = reload(jitquant.quantize(model, target="portable", cost_model=False))
    a, b, c = (noise(2, 5, width) for _ in range(3))
    for inputs in ((a, a, a), (a, b, b), (a, b, c)):
        assert sqnr(model(*inputs), quantized(*inputs)) > 25
    assert len(saved(quantized)) < 0.33 * len(saved(model))


def test_the_parts_of_a_traced_layer_keep_their_module_paths():
    qconfigs = {"": jitquant.default_dynamic_qconfig, "encoder.linear2": None}
    kinds = ops(jitquant.quantize_dynamic_jit(compiled("layer", "traced"), qconfigs))
    assert (kinds["aten::linear"], kinds["quantized::linear_relu_dynamic"]) == (1, 1)


@torch.no_grad()
def test_the_drop_in_functions_quantize_a_scripted_encoder(engine):
    model, sample = compiled("nested encoder", "scripted"), batch()
    quantized = drop_in(model, [batch() for _ in range(8)])
    assert ops(quantized)["quantized::linear"] == 6
    assert sqnr(model(*sample), quantized(*sample)) > 20


@pytest.mark.parametrize("how", ["scripted", "traced"])
@pytest.mark.filterwarnings("ignore:.*nested tensors")
@torch.no_grad()
def test_a_nested_argument_is_refused(how):
    model = script(layer()) if how == "scripted" else torchscript.trace(layer().eval(), batch()[0])
    program = passes.flatten(model)
    passes.run(program, passes.pipelines.SIMPLIFY)
    with pytest.raises((torch.jit.Error, RuntimeError), match=r"(?i)nested ?tensor"):
        program.to_module()(torch.nested.nested_tensor([noise(2, WIDTH), noise(3, WIDTH)]))
