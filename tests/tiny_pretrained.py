"""Folders as ``save_pretrained`` writes them, for a tiny random model of each family, and data for them."""

import json

import numpy as np
import soundfile
import tokenizers
import torch
import transformers as hf
from PIL import Image

WORDS = "the a cat dog bird sat ran flew on under over mat log tree sky and but quickly slowly home".split()
SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<|en|>", "<|de|>", "<|transcribe|>", "<|notimestamps|>"]
VOCABULARY = len(SPECIAL) + len(WORDS)

TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 64}
# Wide weights make each token depend on those before it.
LIVELY = {"initializer_range": 0.3}
BOTH_STACKS = {
    "d_model": 32,
    **{f"{stack}_layers": 1 for stack in ("encoder", "decoder")},
    **{f"{stack}_attention_heads": 4 for stack in ("encoder", "decoder")},
    **{f"{stack}_ffn_dim": 64 for stack in ("encoder", "decoder")},
    "init_std": 0.3,
    "decoder_start_token_id": 1,
}


def sentences(count, seed=0, longest=12):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS, random.integers(3, longest))) for _ in range(count)]


def tokenizer(*inputs, pad_token="<pad>"):
    vocabulary = {word: index for index, word in enumerate(SPECIAL + WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    names = ["input_ids", *inputs, "attention_mask"]
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token=pad_token, eos_token="</s>", model_input_names=names
    )


def word_pieces(**options):
    """BERT's tokenizer, which transformers builds from its options and not from its file."""
    special = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", "query", ":", "passage"]
    vocabulary = {word: index for index, word in enumerate(special + WORDS)}
    return hf.BertTokenizer(vocab=vocabulary, do_lower_case=False, **options)


def byte_pairs(**options):
    """As GPT-2's, it joins a space to the word after it. It ends each text with the token that it pads with."""
    pairs = tokenizers.ByteLevelBPETokenizer()
    pairs.train_from_iterator(
        [*sentences(50), "query: "] * 2, 330, show_progress=False, special_tokens=SPECIAL
    )
    pairs.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    backend = tokenizers.Tokenizer.from_str(pairs.to_str())
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="</s>", eos_token="</s>", **options)


def stored_tokenizers(files, folder):
    """A result's tokenizer as ``tokenizers`` loads it, and as transformers does."""
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return tokenizers.Tokenizer.from_buffer(files["tokenizer.json"]), hf.AutoProcessor.from_pretrained(folder)


def classifier():
    config = hf.BertConfig(**TOKENS, **LAYERS, **LIVELY, num_labels=3)
    return hf.BertForSequenceClassification(config), tokenizer("token_type_ids")


def embedder():
    return hf.BertModel(hf.BertConfig(**TOKENS, **LAYERS, **LIVELY)), tokenizer("token_type_ids")


def bare_encoder():
    return hf.BertModel(hf.BertConfig(**TOKENS, **LAYERS, **LIVELY, output_hidden_states=True)), tokenizer()


def tagger():
    config = hf.BertConfig(**TOKENS, **LAYERS, **LIVELY, num_labels=3)
    return hf.BertForTokenClassification(config), word_pieces()


def filler():
    return hf.BertForMaskedLM(hf.BertConfig(**TOKENS, **LAYERS, **LIVELY)), word_pieces()


def answerer():
    return hf.BertForQuestionAnswering(hf.BertConfig(**TOKENS, **LAYERS, **LIVELY)), word_pieces()


def vit():
    model = hf.ViTForImageClassification(hf.ViTConfig(**LAYERS, image_size=16, patch_size=4, num_labels=5))
    return model, hf.ViTImageProcessorPil(size={"height": 16, "width": 16})


def wav2vec2():
    convolutions = {"conv_dim": (16, 16), "conv_stride": (40, 8), "conv_kernel": (40, 8)}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    model = hf.Wav2Vec2ForSequenceClassification(hf.Wav2Vec2Config(**LAYERS, **convolutions, **positions))
    return model, hf.Wav2Vec2FeatureExtractor()


def llama():
    config = hf.LlamaConfig(**TOKENS, **LAYERS | {"num_hidden_layers": 2}, **LIVELY, num_key_value_heads=2)
    model = hf.LlamaForCausalLM(config)
    model.generation_config.repetition_penalty = 1.3
    return model, tokenizer()


def chatting():
    model, words = llama()
    words.chat_template = "{% for m in messages %}<s> {{ m.content }} </s> {% endfor %}<s>"
    return model, words


def windowed():
    config = hf.MistralConfig(**TOKENS, **LAYERS, **LIVELY, num_key_value_heads=2, sliding_window=4)
    return hf.MistralForCausalLM(config), tokenizer()


def gpt2():
    config = hf.GPT2Config(**TOKENS, **LIVELY, n_embd=32, n_layer=1, n_head=4, n_positions=48)
    return hf.GPT2LMHeadModel(config), tokenizer(pad_token=None)


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
    config = hf.T5Config(**TOKENS, **sizes, decoder_start_token_id=0, initializer_factor=3.0)
    return hf.T5ForConditionalGeneration(config), tokenizer()


def bart():
    model = hf.BartForConditionalGeneration(hf.BartConfig(**TOKENS, **BOTH_STACKS))
    model.generation_config.forced_bos_token_id = 9
    return model, tokenizer()


def whisper():
    sizes = {"num_mel_bins": 16, "max_source_positions": 50, "max_target_positions": 40}
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(**TOKENS, **BOTH_STACKS, **sizes))
    model.generation_config = hf.GenerationConfig(
        decoder_start_token_id=1,
        eos_token_id=2,
        pad_token_id=0,
        is_multilingual=True,
        lang_to_id={"<|en|>": 4, "<|de|>": 5},
        task_to_id={"transcribe": 6},
        no_timestamps_token_id=VOCABULARY - 1,
        forced_decoder_ids=[[1, None], [2, 6]],
        suppress_tokens=[0, 1, 3, 4, 5, 6, 7],
        begin_suppress_tokens=[2, 10, 11],
    )
    return model, hf.WhisperFeatureExtractor(feature_size=16, chunk_length=1), tokenizer()


def timed_whisper():
    """It has Whisper's own tokenizer, and a token for each time in its window of one second."""
    special = [
        "<|endoftext|>",
        "<|startoftranscript|>",
        "<|en|>",
        "<|de|>",
        "<|translate|>",
        "<|transcribe|>",
    ]
    special += ["<|startofprev|>", "<|nospeech|>", "<|notimestamps|>"]
    words = hf.WhisperTokenizer(vocab={f"Ġ{word}": index for index, word in enumerate(WORDS)}, merges=[])
    words.add_special_tokens({"additional_special_tokens": special, "pad_token": special[0]})
    words.add_tokens([f"<|{index / 50:.2f}|>" for index in range(51)])
    end, start, english, german, _, transcribe, previous, _, untimed = words.convert_tokens_to_ids(special)
    tokens = {"decoder_start_token_id": start, "eos_token_id": end, "pad_token_id": end, "bos_token_id": end}
    sizes = {"num_mel_bins": 16, "max_source_positions": 50, "max_target_positions": 40}
    model = hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(**BOTH_STACKS | tokens, **sizes, vocab_size=len(words))
    )
    model.generation_config = hf.GenerationConfig(
        **tokens,
        max_length=12,
        is_multilingual=True,
        lang_to_id={"<|en|>": english, "<|de|>": german},
        task_to_id={"transcribe": transcribe},
        no_timestamps_token_id=untimed,
        prev_sot_token_id=previous,
        suppress_tokens=list(range(start, untimed)),
        begin_suppress_tokens=[end],
    )
    return model, hf.WhisperFeatureExtractor(feature_size=16, chunk_length=1), words


def save(family, folder):
    """The model and its processor, both saved in the folder."""
    torch.manual_seed(0)
    model, *processors = family()
    for part in (model.eval(), *processors):
        part.save_pretrained(folder)
    if family is embedder:
        save_pooling(folder, {"pooling_mode_mean_tokens": True}, "Normalize")
    return model, processors[0]


def save_pooling(folder, config, *later):
    kinds = ["Transformer", "Pooling", *later]
    paths = ["", *kinds[1:]]
    steps = [
        {"type": f"sentence_transformers.models.{k}", "path": p} for k, p in zip(kinds, paths, strict=True)
    ]
    (folder / "modules.json").write_text(json.dumps(steps))
    (folder / "Pooling").mkdir(exist_ok=True)
    (folder / "Pooling" / "config.json").write_text(json.dumps(config))


def pictures(count, seed=0):
    random = np.random.default_rng(seed)
    return [Image.fromarray(random.integers(256, size=(20, 24, 3), dtype=np.uint8)) for _ in range(count)]


def waves(count, seed=0, length=12000):
    random = np.random.default_rng(seed)
    return [np.sin(np.arange(length) * random.uniform(0.02, 2)).astype(np.float32) / 2 for _ in range(count)]


def save_data(folder):
    """Calibration data of each medium, by the name of the input that it is for."""
    (folder / "lines.txt").write_text("\n".join(sentences(12)))
    for name in ("images", "audio"):
        (folder / name).mkdir()
    for index, (picture, wave) in enumerate(zip(pictures(6), waves(6), strict=True)):
        picture.save(folder / "images" / f"{index}.png")
        soundfile.write(folder / "audio" / f"{index}.wav", wave, 16000)
    names = {"input_ids": "lines.txt", "pixel_values": "images", "input_values": "audio"}
    return {key: folder / name for key, name in (names | {"input_features": "audio"}).items()}
