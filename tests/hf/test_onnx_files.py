"""Hugging Face models from the command line to ONNX Runtime."""

import pytest
import tiny_pretrained as tiny
import torch
import transformers as hf
from export.onnx_files import in_onnx_runtime
from support import sqnr
from tokenizers.processors import TemplateProcessing

from jitquant import cli


def exported(family, folder):
    model, _ = tiny.save(family, folder / "model")
    (folder / "lines.txt").write_text("\n".join(tiny.sentences(8)))
    command = ["quantize", folder / "model", "--hf", "--calibration", folder / "lines.txt"]
    assert cli.main([*map(str, command), "-o", str(folder / "m.onnx"), "--min-sqnr", "30"]) == 0
    return model, folder / "m.onnx"


def bart_decoder():
    """It takes no position_ids, and counts positions from 2."""
    return hf.BartForCausalLM(hf.BartConfig(**tiny.TOKENS, **tiny.BOTH_STACKS)), tiny.tokenizer()


@pytest.mark.parametrize("family", [tiny.gpt2, bart_decoder])
@torch.no_grad()
def test_padding_takes_up_no_position_in_a_decoder(family, tmp_path):
    model, path = exported(family, tmp_path)
    tokens = torch.tensor([[0, 0, 0, 9, 10, 11], [12, 13, 14, 15, 0, 0], [0, 16, 0, 0, 17, 18], [9] * 6])
    (logits,) = in_onnx_runtime(path, input_ids=tokens, attention_mask=(tokens > 0).long())
    for row, actual in zip(tokens, logits, strict=True):
        assert sqnr(model(row[row > 0][None]).logits[0], actual[row > 0]) > 22


def bart_classifier():
    config = hf.BartConfig(**tiny.TOKENS, **tiny.BOTH_STACKS, num_labels=8)
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    return hf.BartForSequenceClassification(config), tokenizer


@torch.no_grad()
def test_a_classifier_that_shifts_its_tokens_in_place(tmp_path):
    model, path = exported(bart_classifier, tmp_path)
    tokens = torch.tensor([[9, 10, 11, 2, 0], [12, 13, 14, 15, 2]])
    feed = {"input_ids": tokens, "attention_mask": (tokens > 0).long()}
    assert sqnr([model(**feed).logits], in_onnx_runtime(path, **feed)) > 22
