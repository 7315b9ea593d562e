"""A traced model and its stored tokenizer give what sentence-transformers gives, in float."""

import pytest
import sentence_transformers as st
import tiny_pretrained as tiny
import tokenizers
import torch
import transformers
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sparse_encoder.modules import SpladePooling
from support import reload, sqnr
from tiny_sentence_models import CHAT, PROMPTS, TEXTS, decoder, encoder, pooled, static

from jitquant import JitquantWarning, ModelError, hf
from jitquant.hf import encoders, sentence_models


def traced(model, folder, **options):
    model.save(str(folder / "saved"), create_model_card=False, **options)
    pretrained = hf.load(str(folder / "saved"))
    return reload(encoders.trace_encoder(pretrained)), pretrained.files


def assert_same(expected, result, files, folder, texts=TEXTS, key="sentence_embedding"):
    backend, processor = tiny.stored_tokenizers(files, folder / "unpacked")
    batch = processor(texts, padding=True, truncation=True, return_tensors="pt")
    alone = torch.cat([result(torch.tensor([backend.encode(text).ids]))[key] for text in texts])
    for actual in (result(**batch)[key], alone):
        assert actual.shape == expected.shape and sqnr(expected, actual) > 80


def with_fixed_padding(folder):
    first = encoder(folder)
    first.tokenizer.backend_tokenizer.enable_padding(length=16)
    first.tokenizer.backend_tokenizer.enable_truncation(16)
    return pooled(first)


def with_layer_weights(folder):
    first = encoder(folder, config={"output_hidden_states": True})
    steps = [first, modules.WeightedLayerPooling(32, 1, 0), modules.CNN(32, 16, [1, 1]), modules.Pooling(32)]
    return st.SentenceTransformer(modules=[*steps, modules.LayerNorm(32)], device="cpu")


MODELS = {
    "fixed padding": with_fixed_padding,
    "a residual": lambda f: pooled(encoder(f), modules.Dense(32, 8, use_residual=True), modules.Normalize()),
    "fewer values": lambda f: pooled(encoder(f), modules.Normalize(), truncate_dim=8),
    "a prompt": lambda f: pooled(encoder(f), prompts=PROMPTS, default_prompt_name="query"),
    "a prompt of bytes": lambda f: pooled(decoder(f), prompts=PROMPTS, default_prompt_name="query"),
    "a prompt with a marker": lambda f: pooled(decoder(f), prompts={"q": "<s>a "}, default_prompt_name="q"),
    "a chat template": lambda f: pooled(decoder(f, chat_template=CHAT), mode="lasttoken"),
    "each pooling on the left": lambda f: pooled(decoder(f), mode=modules.Pooling.POOLING_MODES),
    "other modules": with_layer_weights,
    "no encoder": static,
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_embeddings_are_those_of_encode(make, tmp_path):
    model = make(tmp_path)
    result, files = traced(model, tmp_path, safe_serialization=make is not MODELS["a residual"])
    assert_same(model.encode(TEXTS, convert_to_tensor=True), result, files, tmp_path)


def test_text_is_lowered_though_the_tokenizer_s_own_class_would_not(tmp_path):
    pooled(encoder(tmp_path)).save(str(tmp_path / "saved"), create_model_card=False)
    (tmp_path / "saved" / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    model, pretrained = (
        st.SentenceTransformer(str(tmp_path / "saved"), local_files_only=True),
        hf.load(str(tmp_path / "saved")),
    )
    expected = model.encode([text.lower() for text in TEXTS], convert_to_tensor=True)
    assert_same(expected, encoders.trace_encoder(pretrained), pretrained.files, tmp_path)


@pytest.mark.parametrize("first", [encoder, decoder])
def test_a_prompt_is_left_out_of_the_pooling(first, tmp_path):
    pooling = modules.Pooling(32, ("mean", "weightedmean", "cls"), include_prompt=False)
    options = {"prompts": PROMPTS, "default_prompt_name": "query", "device": "cpu"}
    model = st.SentenceTransformer(modules=[first(tmp_path), pooling], **options)
    result, files = traced(model, tmp_path)
    assert_same(model.encode(TEXTS, convert_to_tensor=True), result, files, tmp_path)

    plain = tokenizers.Tokenizer.from_buffer(files["tokenizer_without_prompt.json"])
    for prompt in ("", PROMPTS["document"], "a bird flew "):
        ids = torch.tensor([each.ids for each in plain.encode_batch([prompt + text for text in TEXTS])])
        stated = {}
        if prompt == "a bird flew ":
            stated["prompt_length"] = torch.tensor(model.preprocess(TEXTS, prompt=prompt)["prompt_length"])
        expected = model.encode(TEXTS, prompt=prompt, convert_to_tensor=True)
        assert sqnr(expected, result(ids, **stated)["sentence_embedding"]) > 80


def test_a_router_takes_its_default_route(tmp_path):
    routes = [[encoder(tmp_path / name), modules.Pooling(32)] for name in ("query", "document")]
    model = st.SentenceTransformer(modules=[modules.Router.for_query_document(*routes)], device="cpu")
    with pytest.warns(JitquantWarning, match="takes 'document'"):
        result, files = traced(model, tmp_path)
    assert_same(model.encode(TEXTS, convert_to_tensor=True), result, files, tmp_path)


def test_a_sparse_encoder(tmp_path):
    first = encoder(tmp_path, cls=transformers.BertForMaskedLM, transformer_task="fill-mask")
    model = st.SparseEncoder(modules=[first, SpladePooling()], device="cpu")
    assert_same(model.encode(TEXTS).to_dense(), *traced(model, tmp_path), tmp_path)


def with_dense_scores(folder):
    steps = [encoder(folder), modules.Pooling(32, "cls"), modules.Dense(32, 2, module_output_name="scores")]
    return st.CrossEncoder(modules=steps, device="cpu")


def with_head_and_prompt(folder):
    options = {
        "cls": transformers.BertForSequenceClassification,
        "transformer_task": "sequence-classification",
    }
    return st.CrossEncoder(
        modules=[encoder(folder, **options)], device="cpu", prompts=PROMPTS, default_prompt_name="query"
    )


@pytest.mark.parametrize("make", [with_dense_scores, with_head_and_prompt])
def test_a_cross_encoder_gives_the_scores_of_predict(make, tmp_path):
    model, pairs = make(tmp_path), [(text, "a mat") for text in TEXTS]
    result, files = traced(model, tmp_path)
    expected = model.predict(pairs, activation_fn=torch.nn.Identity(), convert_to_tensor=True)
    backend = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
    assert sqnr(expected, result(torch.tensor([e.ids for e in backend.encode_batch(pairs)]))["logits"]) > 80


def test_a_trace_that_differs_from_encode_is_refused(tmp_path, monkeypatch):
    model, stock = pooled(encoder(tmp_path)), sentence_models.Pipeline.__call__
    monkeypatch.setattr(
        sentence_models.Pipeline, "__call__", lambda *a: {k: -x for k, x in stock(*a).items()}
    )
    with pytest.raises(ModelError, match="does not give what encode gives"):
        traced(model, tmp_path)
