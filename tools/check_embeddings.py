"""Checks a quantized embedding model, served as the docs show, against sentence-transformers."""

import argparse

import torch
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

import jitquant

LEAST_COSINE = 0.995
TEXTS = (
    "How do I reset my password?",
    "The ferry leaves the harbour at six, unless the wind is too strong.",
    40 * "Bees visit the orchard in spring. " + 40 * "The committee has postponed its vote on the budget. ",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", help="a file from jitquant quantize --hf")
    parser.add_argument("name", help="the model that it was made from")
    options = parser.parse_args()
    files: dict[str, bytes] = {}
    model = jitquant.load(options.result, extra_files=files)
    tokenizer, original = Tokenizer.from_buffer(files["tokenizer.json"]), SentenceTransformer(options.name)
    for text in TEXTS:
        served = model(torch.tensor([tokenizer.encode(text).ids]))["sentence_embedding"]
        cosine = float(torch.cosine_similarity(served, original.encode([text], convert_to_tensor=True).cpu()))
        print(f"{len(text.split())} words: a cosine of {cosine:.4f}")
        if not cosine >= LEAST_COSINE:
            raise SystemExit(f"That is under {LEAST_COSINE}.")


if __name__ == "__main__":
    main()
