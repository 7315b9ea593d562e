"""Reads a model's generation config, and finds the settings that ``generate`` does not support."""

import math
from collections.abc import Callable
from typing import Any

from torch import nn

from ..passes.errors import ModelError
from ..passes.notices import notify
from ..runtime.extras import require
from . import logits_processors as lp
from . import sampling
from .generator import Opening
from .pretrained import Pretrained


class Settings(dict[str, Any]):
    """The settings in which a model differs from transformers' defaults. Any other reads as None."""

    def __init__(self, pretrained: Pretrained) -> None:
        config = pretrained.model.generation_config
        defaults = config._get_default_generation_params() | {"guidance_scale": 1}
        # Where a model leaves these open, generate has its own defaults.
        defaults |= {"max_length": None, "top_k": None}
        for name, value in vars(config).items():
            if not (value is None or value is False or value in ([], {}, defaults.get(name))):
                self[name] = value
        self._vocabulary = pretrained.model.get_output_embeddings().weight.size(0)

    def __missing__(self, name: str) -> None:
        return None

    def tokens(self, name: str) -> list[int]:
        """A setting's tokens, less any that the model cannot give."""
        listed = [self[name]] if isinstance(self[name], int) else self[name] or []
        return [token for token in listed if 0 <= token < self._vocabulary]

    def biases(self, biases: Any) -> dict[tuple[int, ...], float]:
        """From a dict or from pairs, less any sequence that the model cannot end."""
        pairs = biases.items() if isinstance(biases, dict) else biases
        return {
            tuple(tokens): bias for tokens, bias in pairs if tokens and 0 <= tokens[-1] < self._vocabulary
        }


def _bad_words(words: list[list[int]], settings: Settings) -> nn.Module:
    ends = [[token] for token in settings.tokens("eos_token_id")]
    return lp.SequenceBias(settings.biases([(word, -math.inf) for word in words if word not in ends]))


# These two tables are in the order in which transformers applies them.
_PROCESSORS: dict[str, Callable[[Any, Settings], nn.Module]] = {
    "sequence_bias": lambda biases, s: lp.SequenceBias(s.biases(biases)),
    "encoder_repetition_penalty": lambda penalty, _: lp.SourcePenalty(1 / penalty),
    "repetition_penalty": lambda *_: lp.RepetitionPenalty(),
    "no_repeat_ngram_size": lambda size, _: lp.NoRepeatNGram(size),
    "encoder_no_repeat_ngram_size": lambda size, _: lp.NoRepeatNGram(size, of_source=True),
    "bad_words_ids": _bad_words,
    "min_length": lambda length, _: lp.MinLength(length, counts_prompt=True),
    "min_new_tokens": lambda count, _: lp.MinLength(count, counts_prompt=False),
    "forced_bos_token_id": lambda _, s: lp.ForcedToken(s.tokens("forced_bos_token_id"), is_last=False),
    "forced_eos_token_id": lambda _, s: lp.ForcedToken(s.tokens("forced_eos_token_id"), is_last=True),
    "remove_invalid_values": lambda *_: lp.FiniteScores(),
    "exponential_decay_length_penalty": lambda pair, _: lp.ExponentialDecay(*pair),
    "suppress_tokens": lambda _, s: lp.SuppressTokens(s.tokens("suppress_tokens")),
    "begin_suppress_tokens": lambda _, s: lp.SuppressFirstTokens(
        s.tokens("begin_suppress_tokens"), has_forced_token="forced_bos_token_id" in s
    ),
}
_CUTOFFS: dict[str, Callable[[float], nn.Module]] = {
    "typical_p": sampling.TypicalCutoff,
    "epsilon_cutoff": sampling.EpsilonCutoff,
    "eta_cutoff": sampling.EtaCutoff,
}
# Each is the default of the argument of ``generate`` that has its name.
ARGUMENTS = {"top_k": int, "top_p": float, "min_p": float, "num_beams": int, "repetition_penalty": float}

_SUPPORTED = frozenset({
    *_PROCESSORS, *_CUTOFFS, *ARGUMENTS,
    "max_length", "max_new_tokens", "length_penalty", "early_stopping", "renormalize_logits",
    "bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id",
    "language", "task", "forced_decoder_ids", "lang_to_id", "task_to_id", "no_timestamps_token_id",
})  # fmt: skip

# These change no token, or none without a setting or an argument that is not followed.
_WITHOUT_EFFECT = frozenset({
    "transformers_version", "use_cache", "cache_implementation", "cache_config", "max_cache_len",
    "compile_config", "disable_compile", "prefill_chunk_size", "continuous_batching_config",
    "output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate",
    "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold",
    "prompt_lookup_num_tokens", "max_matching_ngram_size",
    "is_multilingual", "alignment_heads", "max_initial_timestamp_index", "prev_sot_token_id",
})  # fmt: skip


def check(pretrained: Pretrained) -> None:
    """Warn of each setting that ``generate`` does not support, and raise for an invalid one."""
    settings = Settings(pretrained)
    if pretrained.model.config.is_encoder_decoder:
        decoder_prefix(pretrained)
    if settings["do_sample"]:
        temperature = float(settings["temperature"] or 1)
        notify(
            f"{pretrained.name} asks for do_sample, but the TorchScript model's own generate is greedy "
            "unless it is given a temperature. To sample as the model does, use load_pretrained, or pass "
            f"temperature={temperature}."
        )
    left = settings.keys() - _SUPPORTED - _WITHOUT_EFFECT - {"do_sample", "temperature"}
    if names := sorted(name for name in left if not name.startswith("_")):
        notify(f"{pretrained.name} asks for {', '.join(names)}, which the result's generate does not follow.")


def processors(pretrained: Pretrained) -> lp.Chain:
    settings = Settings(pretrained)
    names = {*settings, "repetition_penalty"}
    if "min_new_tokens" in settings:
        names -= {"min_length"}
    if pretrained.model.main_input_name != "input_ids":
        names -= {"encoder_repetition_penalty", "encoder_no_repeat_ngram_size"}
    return lp.Chain([make(settings[name], settings) for name, make in _PROCESSORS.items() if name in names])


def sampler(settings: Settings) -> sampling.Sampler:
    return sampling.Sampler([make(settings[name]) for name, make in _CUTOFFS.items() if settings[name]])


def decoder_prefix(pretrained: Pretrained) -> Opening:
    settings, config = Settings(pretrained), pretrained.model.config
    if not (start := (settings.tokens("decoder_start_token_id") or settings.tokens("bos_token_id"))[:1]):
        raise ModelError(f"{pretrained.name} has no decoder_start_token_id to generate from.")
    if config.model_type == "whisper":
        return _whisper_prefix(pretrained, settings, start)
    # Donut starts with a token for its task instead.
    return Opening(start, completes="donut" not in pretrained.model.get_encoder().config.model_type)


def _whisper_prefix(pretrained: Pretrained, settings: Settings, start: list[int]) -> Opening:
    """Whisper's prefix continues with its language, its task, and the no-timestamps token."""
    language, task = settings["language"], settings["task"]
    languages, tasks = settings["lang_to_id"] or {}, settings["task_to_id"] or {}
    later: list[int | None]
    if language or task:
        later = [_language_token(pretrained.name, language, languages) if language else None]
        if (task := task or "transcribe") in tasks:
            later.append(tasks[task])
        elif settings["task"]:
            raise ModelError(f"{pretrained.name} asks for the task {task!r}, which is not in its task_to_id.")
    else:
        later = _forced_tokens(pretrained, settings) or [None]
    tokens = start + [token for token in later if token is not None]
    if (last := settings["no_timestamps_token_id"]) not in (None, tokens[-1]):
        tokens.append(last)
    return Opening(tokens, languages=sorted(languages.values()) if later[0] is None else [])


def _forced_tokens(pretrained: Pretrained, settings: Settings) -> list[int | None]:
    forced = settings["forced_decoder_ids"] or getattr(pretrained.model.config, "forced_decoder_ids", None)
    if not forced or forced[0][0] != 1:
        return []
    if [position for position, _ in forced] != list(range(1, len(forced) + 1)):
        raise ModelError(f"The forced_decoder_ids of {pretrained.name} leave out a position: {forced}.")
    return [token for _, token in forced]


def _language_token(name: str, language: Any, languages: dict[str, int]) -> int:
    """``language`` is a name such as "german", a code or a token, alone or in a list."""
    codes = require("transformers.models.whisper.tokenization_whisper", "hf").TO_LANGUAGE_CODE
    only = language[0] if isinstance(language, list | tuple) and len(language) == 1 else language
    spelled = str(only).lower()
    for token in (spelled, f"<|{codes.get(spelled, spelled)}|>"):
        if token in languages:
            return languages[token]
    raise ModelError(f"{name} asks for the language {language!r}, which is not one of its lang_to_id.")
