"""Tiny encoders from transformers, which build their masks and positions in many ways."""

import batches
import pytest
import tiny_pretrained as tiny
import torch
import transformers as hf
from batches import TARGETS, assert_same, in_float, odd_texts, shapes_given_to, texts
from support import EVERY_LAYER, ops, reload

import jitquant
from jitquant.hf import encoders, loading

small_groups = batches.small_groups
pytestmark = pytest.mark.usefixtures("small_groups")

# As in real models, there are more words than positions.
VOCABULARY = 600
SETTINGS = {
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 32},
    "modernbert": {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2},
}


def traced(family, folder):
    sizes = tiny.LAYERS | {"num_hidden_layers": 2} | SETTINGS.get(family, {})
    config = hf.AutoConfig.for_model(
        family, **tiny.TOKENS | {"vocab_size": VOCABULARY}, **tiny.LIVELY, **sizes
    )
    hf.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return encoders.trace_encoder(loading.load(str(folder)))


def as_words(ids, mask):
    return ids % len(tiny.WORDS) + len(tiny.SPECIAL), mask


def parts(result, *inputs):
    lookups = shapes_given_to("aten::embedding", result, *inputs)
    return [ids for table, ids in lookups if table[0] == VOCABULARY]


@pytest.mark.parametrize(
    "family, target, is_trimmed",
    [
        ("bert", TARGETS[-1], True),
        ("roberta", "turbo", True),
        ("mpnet", "turbo", True),
        ("modernbert", TARGETS[-1], True),
        ("roformer", "turbo", True),
        ("deberta-v2", "turbo", False),
    ],
)
def test_a_classifier_gives_what_it_gave(family, target, is_trimmed, tmp_path):
    model = traced(family, tmp_path)
    result, _ = in_float(model, [as_words(*texts(5, 3))], target)
    lengths = [length for _, length in parts(result, *as_words(*texts(3, 12, 7)))]
    assert lengths == ([12, 7, 3] if is_trimmed else [12] * 3)
    with torch.no_grad():
        assert_same(result, model, [as_words(*call) for call in odd_texts()])


def test_a_text_has_the_same_bits_in_any_batch_with_any_padding_and_threads(tmp_path):
    samples = [as_words(*texts(9, 7))]
    result = reload(jitquant.quantize(traced("bert", tmp_path), samples, target="turbo", **EVERY_LAYER))
    lengths = [7, 70, 18, 9, 17, 70, 8, 1, 68, 33]
    ids, mask = as_words(*texts(*lengths, width=90))

    def logits(rows, width):
        return result(ids[rows, :width], mask[rows, :width])["logits"]

    alone = torch.cat([logits([row], length) for row, length in enumerate(lengths)])
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            assert torch.equal(logits(slice(None), 90), alone)
            assert torch.equal(logits(slice(2, 5), 20), alone[2:5])
            assert torch.equal(logits([0], 15), alone[:1])
    finally:
        torch.set_num_threads(1)


def test_attention_gets_the_mask_as_it_came(tmp_path):
    result, _ = in_float(traced("bert", tmp_path), [as_words(*texts(5, 3))], TARGETS[-1])
    call = as_words(*texts(9))
    assert not ops(result)["aten::index"] and not shapes_given_to("aten::cumsum", result, *call)
    assert torch.equal(result(call[0])["logits"], result(*call)["logits"])
