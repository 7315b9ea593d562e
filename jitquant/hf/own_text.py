"""Has a decoder write calibration text for itself, which is like what it will read when it generates."""

from typing import Any

import torch
from torch.jit import ScriptModule

from ..driver.running import seeded
from ..runtime.calls import inference
from . import generation
from .inputs import Batch
from .pretrained import Pretrained

_TEXTS, _TOKENS, _TOP_K = 24, 128, 50
_QUESTION = "jitquant's question"


def is_useful(pretrained: Pretrained, has_samples: bool) -> bool:
    """A chat model is used through its template, which plain texts do not show."""
    is_decoder = not pretrained.model.config.is_encoder_decoder
    return is_decoder and (not has_samples or bool(pretrained.processor.chat_template))


def written_by(pretrained: Pretrained, core: ScriptModule) -> list[Batch]:
    """Samples that go on past any end token. A chat model writes both the questions and the answers."""
    prompts = torch.tensor([_opening(pretrained.processor)] * _TEXTS)
    # Calibration takes one more step after a text.
    room = (pretrained.most_positions or 2**31) - prompts.size(1) - 1
    with seeded(), inference():
        texts = generation.eager_generator(pretrained, core).generate(
            prompts,
            torch.ones_like(prompts),
            min(_TOKENS, room),
            temperature=1.0,
            top_k=_TOP_K,
            end_tokens=[],
        )
    return [{"input_ids": text, "attention_mask": torch.ones_like(text)} for text in texts.clone().split(1)]


def _opening(tokenizer: Any) -> list[int]:
    """The tokens before a user's first words, or else those that start a document."""
    tokens: list[int] = []
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template([{"role": "user", "content": _QUESTION}], tokenize=False)
        tokens = tokenizer(text.partition(_QUESTION)[0], add_special_tokens=False)["input_ids"]
    starts = (tokenizer.bos_token_id, tokenizer.eos_token_id, 0)
    return tokens or [next(token for token in starts if token is not None)]
