"""Tiny random models of sentence-transformers, and their first modules."""

import sentence_transformers as st
import tiny_pretrained as tiny
import transformers
from sentence_transformers.sentence_transformer import modules

TEXTS = ["the cat", "A Dog ran HOME slowly", " ".join(tiny.sentences(9))]
PROMPTS = {"query": "query: ", "document": "passage: the "}
CHAT = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}<s>"


def encoder(folder, tokenizer=None, cls=transformers.BertModel, config=(), **options):
    tokenizer = tokenizer or tiny.word_pieces()
    sizes = tiny.TOKENS | tiny.LAYERS | tiny.LIVELY | {"vocab_size": len(tokenizer)} | dict(config)
    for part in (cls(cls.config_class(**sizes)), tokenizer):
        part.save_pretrained(folder)
    return modules.Transformer(str(folder), max_seq_length=40, **options)


def decoder(folder, **options):
    return encoder(folder, tiny.byte_pairs(padding_side="left", **options), transformers.LlamaModel)


def pooled(first, *later, mode="mean", **options):
    return st.SentenceTransformer(modules=[first, modules.Pooling(32, mode), *later], device="cpu", **options)


def static(_):
    bags = modules.StaticEmbedding(tiny.word_pieces(), embedding_dim=8)
    return st.SentenceTransformer(modules=[bags, modules.Normalize()], device="cpu")
