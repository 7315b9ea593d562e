"""What a traced model takes and gives, what its stored tokenizer does, and what calibration is fed."""

import json

import pytest
import tiny_pretrained as tiny
import tokenizers
import torch
import transformers
from support import reload, sqnr

from jitquant import CalibrationError, hf
from jitquant.hf import encoders, inputs

TEXTS = ["the cat", "a dog ran home slowly"]
SIZES = tiny.TOKENS | tiny.LAYERS | tiny.LIVELY


def loaded(folder, model, *processors):
    tiny.save(lambda: (model, *processors), folder / "model")
    return hf.load(str(folder / "model"))


def test_the_mask_and_the_types_of_pairs_come_from_the_ids(tmp_path):
    model, tokenizer = tiny.classifier()[0], tiny.word_pieces()
    result = reload(encoders.trace_encoder(loaded(tmp_path, model, tokenizer)))
    for texts in ([TEXTS], [TEXTS, TEXTS[:1] * 2]):
        batch = tokenizer(*texts, padding=True, return_tensors="pt")
        assert sqnr(model(**batch).logits, result(batch.input_ids)["logits"]) > 80
    # What is given is obeyed.
    ones, zeros = torch.ones_like(batch.input_ids), torch.zeros_like(batch.input_ids)
    assert sqnr(model(batch.input_ids).logits, result(batch.input_ids, ones, zeros)["logits"]) > 80


def test_types_that_the_ids_do_not_show_are_required_if_calibration_had_some(tmp_path):
    model, tokenizer = tiny.classifier()
    pairs = tokenizer(TEXTS, TEXTS, padding=True, return_tensors="pt")
    result = reload(encoders.trace_encoder(loaded(tmp_path, model, tokenizer), [pairs]))
    assert sqnr(model(**pairs).logits, result(**pairs)["logits"]) > 80
    with pytest.raises(RuntimeError, match="missing value for argument 'token_type_ids'"):
        result(pairs.input_ids, pairs.attention_mask)


@pytest.mark.parametrize("pad", [None, 0])
def test_a_classifier_whose_tokenizer_has_no_pad_token_takes_batches(pad, tmp_path):
    config = transformers.LlamaConfig(**SIZES | {"pad_token_id": pad})
    model = transformers.LlamaForSequenceClassification(config)
    pretrained = loaded(tmp_path, model, tiny.tokenizer(pad_token=None))
    _, processor = tiny.stored_tokenizers(pretrained.files, tmp_path / "unpacked")
    result, texts = reload(encoders.trace_encoder(pretrained)), [*TEXTS, "the mat </s>"]
    rows = [processor(text, return_tensors="pt").input_ids for text in texts]
    expected = torch.cat([model(ids).logits for ids in rows])
    assert sqnr(expected, result(**processor(texts, padding=True, return_tensors="pt"))["logits"]) > 80
    assert sqnr(expected, torch.cat([result(ids)["logits"] for ids in rows])) > 80


@pytest.mark.parametrize(
    "cls, length",
    [("BertModel", 20), ("RobertaModel", 19), ("BartForConditionalGeneration", 20), ("LlamaForCausalLM", 40)],
)
def test_the_stored_tokenizer_cuts_where_the_model_must(cls, length, tmp_path):
    cls, tokenizer = getattr(transformers, cls), tiny.tokenizer()
    tokenizer.backend_tokenizer.enable_padding(length=64)
    tokenizer.backend_tokenizer.enable_truncation(8)
    sizes = tiny.TOKENS | (tiny.BOTH_STACKS if "Bart" in cls.__name__ else tiny.LAYERS)
    pretrained = loaded(tmp_path, cls(cls.config_class(**sizes, max_position_embeddings=20)), tokenizer)
    backend, processor = tiny.stored_tokenizers(pretrained.files, tmp_path / "unpacked")
    for text, count in (("the cat", 2), ("the cat " * 20, length)):
        ids = backend.encode(text).ids
        assert len(ids) == count and ids == processor(text, truncation=True).input_ids
    assert pretrained.model(torch.tensor([ids]))[0].size(1) == length
    assert [each.attention_mask for each in backend.encode_batch(["a", "a cat"])] == [[1, 0], [1, 1]]


def test_no_output_is_dropped(tmp_path):
    model, processor = tiny.wav2vec2()
    model.config.update(
        {"tdnn_dim": (8,), "tdnn_kernel": (1,), "tdnn_dilation": (1,), "xvector_output_dim": 8}
    )
    model.config.output_hidden_states = True
    model, x = transformers.Wav2Vec2ForXVector(model.config), torch.randn(3, 9000)
    actual, expected = encoders.trace_encoder(loaded(tmp_path, model, processor))(x), model(x)
    assert list(actual) == ["logits", "embeddings", "hidden_states.0", "hidden_states.1"]
    assert sqnr(expected.embeddings, actual["embeddings"]) > 80


def test_a_model_that_makes_ints_of_its_sizes_takes_any_image(tmp_path):
    sizes = {"image_size": 8, "patch_size": 4, "out_indices": [1], "reshape_hidden_states": False}
    neck = {
        "reassemble_factors": [1],
        "neck_hidden_sizes": [8],
        "fusion_hidden_size": 8,
        "head_hidden_size": 8,
    }
    backbone = transformers.Dinov2Config(**tiny.LAYERS, **sizes)
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone, patch_size=4, reassemble_hidden_size=32, **neck, **tiny.LIVELY
    )
    model = transformers.DepthAnythingForDepthEstimation(config)
    processor = transformers.ViTImageProcessorPil(size={"height": 8, "width": 8})
    result, x = encoders.trace_encoder(loaded(tmp_path, model, processor)), torch.randn(3, 3, 12, 20)
    assert sqnr(model(x).predicted_depth, result(x)["predicted_depth"]) > 80
    assert "int" not in vars(transformers.models.depth_anything.modeling_depth_anything)


TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    "{{ '<s> ' if loop.first }}{{ 'cat' if m.role == 'user' else 'dog' }} {{ m.content }} </s> {% endfor %}"
    "{{ 'dog' if add_generation_prompt }}"
)


def calibration_texts(pretrained, path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    batches = inputs.read(pretrained, path, [], None)
    return [pretrained.processor.decode(batch["input_ids"][0]) for batch in batches]


def test_conversations_go_through_the_chat_template_with_one_first_token(tmp_path):
    model, tokenizer = tiny.llama()
    first = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.backend_tokenizer.post_processor, tokenizer.bos_token = first, "<s>"
    question, answer = {"role": "user", "content": "the sky"}, {"role": "assistant", "content": "a bird"}
    records, path = [[question], [question, answer], "<s> the mat", "the log"], tmp_path / "a.jsonl"
    pretrained = loaded(tmp_path, model, tokenizer)
    assert calibration_texts(pretrained, path, records)[1] == "<s> the sky a bird"
    pretrained.processor.chat_template = TEMPLATE
    expected = [
        "<s> cat the sky </s> dog",
        "<s> cat the sky </s> dog a bird </s>",
        "<s> the mat",
        "<s> the log",
    ]
    assert calibration_texts(pretrained, path, records) == expected
    with pytest.raises(CalibrationError, match=r"refuses the conversation.*no system role"):
        calibration_texts(pretrained, path, [[question | {"role": "system"}]])


def test_only_the_start_of_a_long_line_is_tokenized(tmp_path, monkeypatch):
    pretrained, lengths = loaded(tmp_path, *tiny.llama()), []
    stock = type(pretrained.processor).__call__

    def spy(self, text, **options):
        lengths.append(len(text))
        return stock(self, text, **options)

    monkeypatch.setattr(type(pretrained.processor), "__call__", spy)
    assert calibration_texts(pretrained, tmp_path / "a.jsonl", ["the cat " * 50_000]) == [
        " ".join(["the cat"] * 128)
    ]
    assert max(lengths) < 10_000
