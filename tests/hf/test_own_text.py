"""A decoder writes calibration text for its 4-bit weights."""

import pytest
import tiny_pretrained as tiny
import torch

from jitquant import hf
from jitquant.hf import own_text
from jitquant.hf.subject import traced


def loaded(family, folder, template=None):
    tiny.save(family, folder)
    pretrained = hf.load(folder)
    pretrained.processor.chat_template = template
    return pretrained


@pytest.mark.usefixtures("kernel_library")
@pytest.mark.parametrize(("bits", "is_measured"), [(4, True), (8, False)])
def test_only_four_bits_get_samples_that_the_user_did_not_give(tmp_path, bits, is_measured):
    subject = traced(loaded(tiny.gpt2, tmp_path), None)
    trial = subject.quantized(target="turbo", cost_model=False, weight_bits=bits)
    assert bool(trial.validator.samples) == bool(trial.program.statistics.grams) == is_measured


def test_a_chat_model_starts_where_its_user_would_and_leaves_the_seed_alone(tmp_path):
    pretrained = loaded(tiny.llama, tmp_path, "<s> the cat {{ messages[0].content }} </s>")
    subject, state = traced(pretrained, tiny.sentences(2)), torch.get_rng_state()
    texts = torch.cat([batch["input_ids"] for batch in own_text.written_by(pretrained, subject.model)])
    assert pretrained.processor.decode(texts[0, :3]) == "<s> the cat" and len(texts.unique(dim=0)) == 24
    assert torch.equal(state, torch.get_rng_state())
    assert len(subject.low_bit_samples()["forward"]) == 2 * (2 + 24)


def test_a_plain_decoder_keeps_to_the_users_samples(tmp_path):
    assert traced(loaded(tiny.llama, tmp_path), tiny.sentences(2)).low_bit_samples is None
