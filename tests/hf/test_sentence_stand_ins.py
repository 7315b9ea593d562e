"""With every layer in float, a stand-in gives what its model gives in sentence-transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import sentence_transformers as st
import tiny_pretrained as tiny
import transformers
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sparse_encoder.modules import SpladePooling
from stand_ins import IN_FLOAT, in_float, same, with_files
from tiny_sentence_models import CHAT, PROMPTS, TEXTS, decoder, encoder, pooled, static

import jitquant
from jitquant import ConfigError, JitquantWarning, ModelError
from jitquant.hf import sentence_models

pytestmark = pytest.mark.usefixtures("kernel_library")
OPTIONS = {"prompts": PROMPTS, "default_prompt_name": "query"}


def without_prompts_in_pooling(folder):
    steps = [
        encoder(folder, do_lower_case=True),
        modules.Pooling(32, include_prompt=False),
        modules.Dense(32, 8),
    ]
    return st.SentenceTransformer(modules=steps, device="cpu", similarity_fn_name="dot", **OPTIONS)


@pytest.mark.parametrize(
    "make, target",
    [
        (without_prompts_in_pooling, "turbo"),
        (lambda folder: pooled(decoder(folder, chat_template=CHAT), mode="lasttoken", **OPTIONS), "auto"),
        (static, "auto"),
    ],
    ids=["prompts", "a chat template", "no encoder"],
)
def test_encode(make, target, tmp_path):
    model = make(tmp_path)
    stand_in = jitquant.quantize_pretrained(model, target=target, **IN_FLOAT)
    assert isinstance(stand_in, st.SentenceTransformer) and not list(stand_in.parameters())
    calls = [
        lambda m: m.encode(TEXTS),
        lambda m: m.encode(TEXTS[0], prompt="a bird flew ", normalize_embeddings=True),
        lambda m: m.encode(TEXTS, prompt="", truncate_dim=4, batch_size=2),
        lambda m: m.similarity(m.encode_query(TEXTS), m.encode_document(TEXTS)),
        lambda m: (m.get_embedding_dimension(), m.similarity_fn_name),
    ]
    with ThreadPoolExecutor(4) as pool:
        assert same(
            [call(model) for call in calls] * 3, list(pool.map(lambda call: call(stand_in), calls * 3))
        )


def test_a_sparse_encoder(tmp_path):
    first = encoder(tmp_path, cls=transformers.BertForMaskedLM, transformer_task="fill-mask")
    model = st.SparseEncoder(modules=[first, SpladePooling()], device="cpu")
    stand_in = jitquant.quantize_pretrained(model, **IN_FLOAT)
    for options in ({}, {"max_active_dims": 9}):
        assert same(model.encode(TEXTS, **options).to_dense(), stand_in.encode(TEXTS, **options).to_dense())


def test_a_reranker_with_modules_of_its_own(tmp_path):
    steps = [encoder(tmp_path), modules.Pooling(32, "cls"), modules.Dense(32, 1, module_output_name="scores")]
    model = st.CrossEncoder(modules=steps, device="cpu", **OPTIONS)
    stand_in, pairs = jitquant.quantize_pretrained(model, **IN_FLOAT), [(text, "a mat") for text in TEXTS]
    assert same(model.predict(pairs, prompt_name="document"), stand_in.predict(pairs, prompt_name="document"))
    assert same(model.rank("the dog", TEXTS), stand_in.rank("the dog", TEXTS))


def test_a_classifier_that_was_trained_as_a_reranker(tmp_path):
    def reranker():
        config = transformers.BertConfig(**tiny.TOKENS, **tiny.LAYERS, **tiny.LIVELY, num_labels=1)
        config.sbert_ce_default_activation_function = "torch.nn.modules.linear.Identity"
        return transformers.BertForSequenceClassification(config), tiny.word_pieces(model_max_length=40)

    tiny.save(reranker, tmp_path)
    stand_in = jitquant.quantize_pretrained(tmp_path, target="turbo", **IN_FLOAT)
    assert same(st.CrossEncoder(str(tmp_path)).rank("the dog", TEXTS), stand_in.rank("the dog", TEXTS))
    classifier = jitquant.load_pretrained(with_files(stand_in, dict), library="transformers")
    assert isinstance(classifier, transformers.BertForSequenceClassification)

    def with_function(files):
        config = json.loads(files["config.json"]) | {"sentence_transformers": {"activation_fn": "torch.seed"}}
        return files | {"config.json": json.dumps(config).encode()}

    with pytest.raises(ModelError, match="no layer of"):
        jitquant.load_pretrained(with_files(stand_in, with_function))


def test_any_classifier_can_be_a_cross_encoder():
    model, stand_in = in_float(tiny.classifier)
    scorer = jitquant.load_pretrained(with_files(stand_in, dict), library="sentence-transformers")
    expected = model(**stand_in.tokenizer("the cat", "a mat", return_tensors="pt")).logits.detach()
    assert same(expected, scorer.predict([("the cat", "a mat")]))


def test_what_the_result_cannot_give_is_refused(tmp_path):
    routes = [[encoder(tmp_path / name), modules.Pooling(32)] for name in ("query", "document")]
    model = st.SentenceTransformer(modules=[modules.Router.for_query_document(*routes)], truncate_dim=8)
    with pytest.warns(JitquantWarning, match="several routes"):
        stand_in = jitquant.quantize_pretrained(model, **IN_FLOAT)
    assert same(model.encode_document(TEXTS), stand_in.encode_document(TEXTS))
    for call, message in (
        (lambda: stand_in.encode_query(TEXTS), "route 'document'"),
        (lambda: stand_in.encode(TEXTS, output_value="token_embeddings"), "no token_embeddings"),
        (lambda: stand_in.encode(TEXTS, truncate_dim=16), "truncate_dim of 8"),
        (lambda: stand_in.set_pooling_include_prompt(False), "Pooling is a part"),
        (lambda: stand_in.half(), "float32 on the CPU"),
        (
            lambda: jitquant.load_pretrained(with_files(stand_in, dict), library="transformers"),
            "encoder alone",
        ),
    ):
        with pytest.raises(ConfigError, match=message):
            call()


@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["no settings", "a default prompt"])
def test_a_file_of_an_earlier_release_serves_its_default_prompt(options, tmp_path):
    model = pooled(encoder(tmp_path), **options)
    newer = [sentence_models.INPUT_FILE, *([] if options else [sentence_models.SETTINGS_FILE])]
    file = with_files(
        jitquant.quantize_pretrained(model, **IN_FLOAT),
        lambda files: {name: content for name, content in files.items() if name not in newer},
    )
    stand_in = jitquant.load_pretrained(file)
    assert same(model.encode(TEXTS), stand_in.encode(TEXTS))
    with pytest.raises(ConfigError, match="Quantize the model again"):
        stand_in.encode_document(TEXTS)
