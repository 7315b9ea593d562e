import batches
import pytest
import torch
from batches import (
    MEAN,
    TARGETS,
    WIDTH,
    assert_same,
    encoder,
    groups,
    images,
    in_float,
    odd_texts,
    shapes_given_to,
    texts,
)
from sources import define, eager, listed
from support import drop_in, noise, ops, reload, script
from torch import nn

import jitquant
from jitquant.passes import torchscript

small_groups = batches.small_groups
pytestmark = pytest.mark.usefixtures("small_groups")

SCORES = "q @ k.transpose(-1, -2) * 0.5"


def checked(ending, attention=batches.ATTENTION, target="turbo", **members):
    """The parts in which one batch runs, and the plan's notes, once the result is seen to be right."""
    scripted, model = encoder(ending, attention, **members)
    result, notes = in_float(scripted, [texts(5, 3)], target)
    assert_same(result, model, odd_texts())
    return groups(result, *texts(3, 12, 2, 11, 6, 3)), notes


TRIMMED = [(2, 12), (2, 6), (2, 3)]
UNTRIMMED = [(3, 12), (3, 12)]


@pytest.mark.parametrize(
    "ending",
    [
        MEAN,
        *listed("""
            self.head(x)[:, 0] | x[:, :2].flatten(1) | x.masked_fill(~keep.unsqueeze(-1), 0.0).sum(1)
            (x * mask.unsqueeze(-1).to(x.dtype)).sum(1) | (x * weights.expand(x.size())).sum([1, 2])
            (x * weights.expand_as(x)).sum(1) / x.size(1) | x[:, 0] * x.size(0) + x.numel()
            x.gather(1, (keep.sum(1) - 1).clamp(min=0).view(-1, 1, 1).expand(-1, 1, 8))
            s = self.head(x)[:, :, :1].masked_fill(~keep.unsqueeze(-1), -1e9); (s.softmax(1) * x).sum(1)
            x[:, 0].softmax(0) | y = x[:, 0]; y @ y.t()
        """),
    ],
)
def test_padding_that_reaches_no_output_is_not_computed(ending):
    parts, notes = checked(ending)
    assert parts == TRIMMED and "skips trailing padding" in notes


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "attention",
    listed(f"""
        F.scaled_dot_product_attention(q, k, v, (~mask) * -10000.0) | ({SCORES} + (~mask) * -3e38).softmax(-1) @ v
        ({SCORES}).masked_fill(~mask, -1e9).softmax(-1) @ v | F.scaled_dot_product_attention(q, k, v, is_causal=True)
        ({SCORES} + self.bias[:mask.size(-1), :mask.size(-1)] + (~mask) * -1e9).softmax(-1) @ v
    """),
)
def test_each_way_to_mask_attention(attention, target):
    assert checked(MEAN, attention, target, bias=noise(32, 32))[0] == TRIMMED


def test_one_padded_position_stands_for_all_in_a_maximum():
    assert checked("x.masked_fill(weights.expand_as(x) == 0, 1.0).max(1)[0]")[0] == [(2, 12), (2, 7), (2, 4)]


@pytest.mark.parametrize(
    "ending",
    listed("""
        x | x * weights | x[:, 0], x | x.mean(1) | x.sum(1) | (x * weights).mean(1) | (x * weights + 1.0).sum(1)
        self.head(x * weights).sum(1) | (x * weights).amax(1) + x.amin(1) | x[:, -1] | x.roll(1, 1)[:, 0]
        x.flip(1)[:, 0] | x.softmax(1)[:, 0] | x.flip(1).cumsum(1)[:, 0] | self.conv(x.transpose(1, 2))[:, :, 0]
        (self.conv(x.transpose(1, 2)).transpose(1, 2) * weights).sum(1) | F.group_norm(x.transpose(1, 2), 2)[:, :, 0]
        x[:, x.size(1) // 2] | x.flatten(1)[:, -8:] | x.masked_fill(weights == 0, 1.0).sum(1)
        (x * weights).argmax(1) | (x.unsqueeze(1) * weights.unsqueeze(2)).sum(2)[:, 0]
    """),
)
def test_padding_that_may_reach_an_output_is_computed(ending):
    parts, notes = checked(ending, conv=nn.Conv1d(WIDTH, WIDTH, 3, padding=1))
    assert parts == UNTRIMMED and "computes any padding, as " in notes


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "attention",
    listed(f"""
        F.scaled_dot_product_attention(q, k, v) | ({SCORES} + (~mask) * -5.0).softmax(-1) @ v
        ({SCORES} + mask).softmax(-1) @ v | ({SCORES} * mask).softmax(-1) @ v | ({SCORES}).softmax(-1) * mask @ v
        ({SCORES}).masked_fill(~mask, -5.0).softmax(-1) @ v | (({SCORES} + (~mask) * -1e4) * 1e-4).softmax(-1) @ v
        ({SCORES} + (~mask) * -1e4).softmax(-2) @ v | ({SCORES} + (~mask).transpose(-1, -2) * -1e4).softmax(-1) @ v
        ({SCORES} + (~mask) * 1e4 + (~mask) * -1e4).softmax(-1) @ v | ({SCORES} - (~mask) * -1e4).softmax(-1) @ v
        ({SCORES} + (~mask) * -1e4).masked_fill(mask, -1e9).softmax(-1) @ v
        F.scaled_dot_product_attention(q, k, v, mask.transpose(-1, -2))
    """),
)
def test_attention_that_sees_padding_gets_it(attention, target):
    parts, _ = checked(MEAN, attention, target)
    assert {length for _, length in parts} == {12}


@pytest.mark.parametrize(
    "mixing",
    listed("""
        y.softmax(0) | y - y.mean(0) | y.roll(1, 0) | y.flip(0) | y.cumsum(0) | y + y[:1] | y / y.abs().max()
        F.batch_norm(y.transpose(1, 2), None, None, training=True).transpose(1, 2) | torch.cat([y, y])[1::2]
        y.transpose(0, 1).reshape(y.size()) | (y.flatten(1) @ y.flatten(1).t() @ y.flatten(1)).view(y.size()) / 99.0
        y.view(-1, 4).flip(0).view(y.size()) | y[torch.arange(y.size(0)) // 2] | F.pad(y, [0, 0, 0, 0, 1, -1])
        F.scaled_dot_product_attention(y.transpose(0, 1), y.transpose(0, 1), y.transpose(0, 1)).transpose(0, 1)
        y * 2.0 if bool(y[0, 0, 0] > 0) else y | y.as_strided(y.size(), [0, 8, 1]) | F.layer_norm(y, y.size())
    """),
)
def test_a_batch_whose_samples_mix_runs_whole(mixing):
    source = (
        f"def forward(self, x):\n  y = self.a(x)\n  y = self.b({mixing}) + y\n  return self.c(y.softmax(0))"
    )
    layers = {name: nn.Linear(WIDTH, WIDTH) for name in "abc"}
    result, notes = in_float(define(source, **layers), [noise(4, 5, 8)])
    # Along the second axis, some of these do keep samples apart.
    assert "runs a batch whole, as " in notes or "in groups" in notes
    assert_same(
        result, eager(source, **layers), [(noise(*shape, 8),) for shape in ((40, 9), (8, 8), (1, 300))]
    )


def test_explain_names_the_op_that_mixes_samples():
    model = nn.Sequential(nn.Linear(8, 8), nn.Softmax(0), nn.Linear(8, 8), nn.Softmax(0), nn.Linear(8, 8))
    explanation = jitquant.explain(script(model), [noise(4, 8)], target="turbo")
    assert "forward runs a batch whole, as 1:softmax mixes samples" in explanation.summary


def test_one_range_for_the_whole_batch_mixes_samples():
    model, config = script(nn.Sequential(nn.Linear(8, 8))), [jitquant.Rule("dynamic")]
    summary = jitquant.explain(model, [noise(4, 8)], target=TARGETS[-1], config=config).summary
    assert TARGETS[-1] == "turbo" or "0:linear has one range for the whole batch" in "".join(summary)


@pytest.mark.parametrize(
    "ending",
    listed("""
        F.dropout(x, 0.5, True)[:, 0] | (x + torch.randn_like(x))[:, 0] | self.head(x + torch.rand(8))[:, 0]
        y = torch.rand_like(x[:, 0]); z = torch.rand(3); self.head(x)[:, 0] + y + z.sum()
        self.total.add_(x[:, 0].sum(0)); self.head(x)[:, 0] + self.total
        y = x + self.total; self.total.add_(1.0); self.head(y)[:, 0]
        y = x * weights; weights.fill_(1.0); (self.head(y) * weights).sum(1)
        y = self.head(x); mask.zero_(); y[:, 0] + mask.sum() | y = x[:, 0]; x.mul_(2.0); y
    """),
)
def test_random_numbers_state_and_writes_are_as_they_were(ending):
    scripted, model = encoder(ending, total=torch.zeros(WIDTH))
    result, _ = in_float(scripted, [texts(5, 3)])
    model.total = getattr(result, "total", model.total).clone()
    for ids, mask in odd_texts()[:3]:
        outputs = []
        for each in (result, model):
            torch.manual_seed(1)
            with torch.no_grad():
                outputs.append(each(ids, mask.clone()))
        torch.testing.assert_close(*outputs, rtol=2e-4, atol=2e-4)


def test_input_that_lacks_the_assumed_shapes_is_not_cut():
    scripted, model = encoder(MEAN)
    result, _ = in_float(scripted, [texts(5, 3)])
    ids, mask = texts(3, 12, 2, 11)
    odd = [(ids, mask[:1]), (ids[:1], mask), (ids, mask[:, :1]), (ids, mask[:, :5]), (ids, mask[:3])]
    odd += [(ids[0], mask[0]), (ids[:0], mask[:0]), (ids, mask[0]), (ids[None], mask), (ids + 100, mask)]
    assert_same(result, model, odd)


def test_one_text_is_cut_only_if_it_has_a_round_length():
    result, _ = in_float(encoder(MEAN)[0], [texts(5, 3)])
    assert [groups(result, *texts(5, width=width)) for width in (31, 32)] == [[(1, 31)], [(1, 5)]]
    assert not shapes_given_to("aten::sort", result, *texts(5))


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("read", ["script", "trace", "export"])
def test_torchs_encoder_however_it_is_read(read, batch_first):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=batch_first)
            self.words, self.axis = nn.Embedding(batches.WORDS, WIDTH), int(batch_first)
            self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

        def forward(self, ids, mask):
            x = self.words(ids if self.axis else ids.t())
            return self.layers(x, src_key_padding_mask=mask == 0).select(self.axis, 0)

    model, example, free = Model().eval(), texts(5, 3, 4), dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    readers = {
        "script": lambda: script(model),
        "trace": lambda: jitquant.trace(model, example, check_trace=False),
        "export": lambda: torch.export.export(model, example, dynamic_shapes=(free, free)),
    }
    result, _ = in_float(readers[read](), [example])
    parts = groups(result, *texts(3, 12, 2, 11, 6, 3))
    assert [part[:: 1 if batch_first else -1] for part in parts] == TRIMMED
    assert_same(result, model, odd_texts()[:4])


@pytest.mark.parametrize("target", TARGETS)
def test_images_keep_their_values_and_their_layout(target):
    model, options = images(), {"target": target, "cost_model": False, "repair": False}
    samples = [noise(2, 3, 8, 8)]
    grouped, whole = (
        reload(jitquant.quantize(model, samples, skip_passes=skipped, **options))
        for skipped in ([], ["group_samples"])
    )
    batch = noise(19, 3, 8, 12)
    for x in (batch, batch[:1], batch[:0], batch.contiguous(memory_format=torch.channels_last)):
        assert torch.equal(grouped(x), whole(x)) and grouped(x).stride() == whole(x).stride()
    with pytest.raises(RuntimeError, match="heaviside"):
        grouped(batch.requires_grad_()).sum().backward()


def test_groups_are_even_and_smaller_for_larger_images():
    result, _ = in_float(images(), [noise(2, 3, 4, 4)])

    def sizes(*shape):
        return [
            x[0]
            for x, weight, *_ in shapes_given_to("aten::convolution", result, noise(*shape))
            if weight[1] == 3
        ]

    assert [sizes(8, 3, 4, 4), sizes(9, 3, 4, 4), sizes(3, 3, 8, 8), sizes(2, 3, 40, 40)] == [
        [8],
        [5, 4],
        [2, 1],
        [1, 1],
    ]


def test_a_turbo_sample_has_the_same_bits_in_any_batch_with_any_padding_and_threads():
    scripted, _ = encoder("self.head(x[:, 0])")
    result = reload(
        jitquant.quantize(scripted, [texts(9, 7)], target="turbo", cost_model=False, repair=False)
    )
    ids, mask = texts(7, 30, 18, 9, 17, 30, 8, width=40)
    alone = torch.cat(
        [result(row[None, :n], keep[None, :n]) for row, keep, n in zip(ids, mask, mask.sum(1), strict=True)]
    )
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            assert torch.equal(result(ids, mask), alone) and torch.equal(
                result(ids[2:5, :20], mask[2:5, :20]), alone[2:5]
            )
    finally:
        torch.set_num_threads(1)


def test_a_frozen_result_is_right_once_the_optimizer_has_run():
    scripted, model = encoder(MEAN)
    frozen = torchscript.freeze(in_float(scripted, [texts(5, 3)])[0].eval())
    with torch.no_grad():
        assert_same(frozen, model, odd_texts() * 2)


def test_drop_in_functions_and_the_reference_graph_run_a_batch_whole():
    model, samples = images(), [noise(2, 3, 8, 8)]
    assert ops(jitquant.quantize(model, samples, target="turbo"))["prim::Loop"]
    for result in (drop_in(model, samples), jitquant.quantize(model, samples, target="turbo", debug=True)):
        assert not ops(result)["aten::empty_like"]
